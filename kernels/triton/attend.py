"""Attention over the pool, split along the selection, and the merge of the splits."""

import triton.language as tl
from torch import Tensor

from .. import layout
from ..buffers import PoolBuffers, Query, Selection, StoreBuffers
from .codec import decode
from .common import (
    FIRST,
    GROUP,
    LOG2_E,
    LOWEST,
    WINDOW,
    dot_type,
    header_address,
    load_queries,
    load_window,
    marked_heads,
    page_address,
    power_of_two,
    query_cells,
    read_entry,
    sealed_groups,
    tuning,
    value_width,
    window_cell,
    window_row,
)
from .fetch import fetch_own
from .latent import page_products, row_products
from .launch import entry
from .softmax import narrow, weigh
from .tiling import has_sole_readers, head_block, warps_and_cells


def attend(
    store: StoreBuffers, pool: PoolBuffers, query: Query, selection: Selection, out: Tensor
) -> None:
    batch, heads, tokens, parts, members, _ = selection.partials.shape
    width, block = value_width(store.layout), head_block(store, members)
    warps, tile = warps_and_cells(store, members)
    _attend[(parts, tokens, batch * heads * -(-members // block))](
        query.q,
        store.window,
        selection.step.entries,
        store.table,
        pool.data,
        pool.slot_of,
        selection.choice.visible,
        selection.choice.pages,
        selection.choice.boosts,
        selection.choice.counts,
        selection.misses.pages,
        selection.misses.counts,
        selection.partials,
        query.q.stride(),
        query.scale * layout.LOG2_E,
        query.softcap * layout.LOG2_E,
        store.table.shape[1],
        pool.data.shape[2],
        selection.choice.pages.shape[3],
        int(has_sole_readers(store, selection)),
        store.layout,
        HEADS=heads,
        MARKED=marked_heads(selection.choice),
        MEMBERS=members,
        CAPPED=bool(query.softcap),
        DOT=dot_type(query.q.dtype),
        TILE=tile,
        BLOCK_G=block,
        BLOCK_W=width,
        **tuning(warps, 255),
    )
    _merge[(members, tokens, batch * heads)](
        selection.partials,
        selection.choice.counts,
        query.sinks,
        out,
        store.layout,
        HEADS=heads,
        TILE=tile,
        PARTS=parts,
        BLOCK_P=power_of_two(parts),
        BLOCK_W=width,
        **tuning(4 if width <= 128 else 8),
    )


@entry(unaligned=["q"])
def _attend(
    q: tl.tensor,
    window: tl.tensor,
    entries: tl.tensor,
    table: tl.tensor,
    data: tl.tensor,
    slot_of: tl.tensor,
    visible: tl.tensor,
    chosen: tl.tensor,
    boosts: tl.tensor,
    chosen_counts: tl.tensor,
    missed: tl.tensor,
    missed_counts: tl.tensor,
    partials: tl.tensor,
    q_strides: tl.tuple,
    scale: float,
    softcap: float,
    groups: int,
    slots: int,
    most: int,
    fetches: int,
    L: tl.constexpr,
    HEADS: tl.constexpr,
    MARKED: tl.constexpr,
    MEMBERS: tl.constexpr,
    CAPPED: tl.constexpr,
    DOT: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_W: tl.constexpr,
) -> None:
    """Part 0 of a query is its window. The other parts take tiles of its pages in turn. Only a
    latent has more than one block of heads. If it `fetches`, a part first brings its misses."""
    BLOCKS: tl.constexpr = (MEMBERS + BLOCK_G - 1) // BLOCK_G
    part, token, asked = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64) // BLOCKS
    parts, tokens = tl.num_programs(0), tl.num_programs(1)
    batch, head, query = asked // HEADS, asked % HEADS, asked * tokens + token
    start, paged_cells = (part - 1) * TILE, tl.load(chosen_counts + query) * L.page
    if start >= paged_cells:
        return
    row, counts = read_entry(entries, batch, tokens)
    pool = row * HEADS + head
    q += batch * q_strides[0] + head * MEMBERS * q_strides[1] + token * q_strides[2]
    member = tl.program_id(2) % BLOCKS * BLOCK_G + tl.arange(0, BLOCK_G)
    real = member < MEMBERS
    if L.latent:
        queries = q + member * q_strides[1]
    else:
        queries = load_queries(q, q_strides[1], q_strides[3], L, MEMBERS, BLOCK_G, BLOCK_W).to(DOT)
    if visible is not None:
        visible += ((batch * MARKED + head % MARKED) * tokens + token) * groups * GROUP
    sums = tl.zeros((BLOCK_G, BLOCK_W), tl.float32)
    peak, mass = tl.full((BLOCK_G,), LOWEST, tl.float32), tl.zeros((BLOCK_G,), tl.float32)

    if part == 0:
        end = query_cells(counts, token)
        sealed = sealed_groups(end)
        if visible is not None:  # the caller may name any cell, even a later one
            end = tl.where(end > 0, tl.load(counts + tokens), 0)
        raw = window + pool * 2 * WINDOW * L.width
        first = 0
        while first < end - sealed * GROUP:
            cell = window_cell(first + tl.arange(0, TILE), sealed)
            seen = cell < end
            if visible is not None:
                seen &= tl.load(visible + cell, seen, 0) != 0
            if L.latent:
                rows = raw + window_row(cell) * L.width
                qk = row_products(queries, q_strides[3], real, rows, seen, L, DOT)
            else:
                k = load_window(raw, cell, seen, L, BLOCK_W).to(DOT)
                qk = tl.dot(queries, tl.trans(k), input_precision="ieee")
            p, shrink, peak, mass = weigh(qk, seen[None, :], peak, mass, scale, softcap, CAPPED)
            v = load_window(raw + WINDOW * L.width, cell, seen, L, BLOCK_W).to(DOT)
            sums = tl.dot(p.to(DOT), v, sums * shrink, input_precision="ieee")
            first += TILE
    else:
        table, slot_of = table + row * groups * 2, slot_of + pool * groups * L.group_pages
        first_slot = data.to(tl.int64) + pool * slots * L.page_bytes
        if L.page <= TILE:
            RUN: tl.constexpr = TILE // L.page
            fetch_own(
                missed + asked * most,
                tl.load(missed_counts + asked, fetches != 0, 0),
                chosen + query * most,
                paged_cells // L.page,
                (part - 1) * RUN,
                (parts - 1) * RUN,
                (table, head, slot_of, first_slot),
                L,
                RUN,
            )
        while start < paged_cells:
            index = start + tl.arange(0, TILE)
            valid, within = index < paged_cells, index % L.page
            page = tl.load(chosen + query * most + index // L.page, valid, 0)
            boost = tl.load(boosts + query * most + index // L.page, valid, 0.0)
            if visible is not None:
                valid &= tl.load(visible + FIRST + page * L.page + within, valid, 0) != 0
            # The invariant: only the address depends on the pool, never the order or the maths.
            slot = tl.load(slot_of + page, valid, 0)
            in_pool = first_slot + slot.to(tl.int64) * L.page_bytes
            pages = tl.where(slot >= 0, in_pool, page_address(table, head, page, slot < 0, L))
            headers = pages
            if L.header_bytes > 0:
                headers = header_address(table, head, page // L.group_pages, valid, L)
            if L.latent:
                products = page_products(
                    queries, q_strides[3], real, pages, within, headers, valid, L, DOT
                )
            else:
                keys = narrow(decode(pages, within, headers, valid, 0, L, False, BLOCK_W), DOT)
                products = tl.dot(queries, tl.trans(keys), input_precision="ieee")
            w, fade, peak, mass = weigh(
                products, valid[None, :], peak, mass, scale, softcap, CAPPED, boost
            )
            values = decode(pages, within, headers, valid, 0, L, L.latent == 0, BLOCK_W)
            sums = tl.dot(w.to(DOT), narrow(values, DOT), sums * fade, input_precision="ieee")
            start += (parts - 1) * TILE

    channel = tl.arange(0, BLOCK_W)[None, :]
    out = partials + ((query * parts + part) * MEMBERS + member) * (L.width + 2)
    tl.store(out[:, None] + channel, sums, real[:, None] & (channel < L.width))
    tl.store(out + L.width, peak, real)
    tl.store(out + L.width + 1, mass, real)


@entry(unaligned=["sinks"])
def _merge(
    partials: tl.tensor,
    chosen_counts: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    L: tl.constexpr,
    HEADS: tl.constexpr,
    TILE: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_W: tl.constexpr,
) -> None:
    member, token, asked = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    members, tokens = tl.num_programs(0), tl.num_programs(1)
    batch, head, query = asked // HEADS, asked % HEADS, asked * tokens + token
    part, channel = tl.arange(0, BLOCK_P), tl.arange(0, BLOCK_W)
    ran = (part < PARTS) & ((part - 1) * TILE < tl.load(chosen_counts + query) * L.page)
    partials += ((query * PARTS + part) * members + member) * (L.width + 2)
    peaks = tl.load(partials + L.width, ran, LOWEST)
    sink = LOWEST
    if sinks is not None:
        sink = tl.load(sinks + head * members + member).to(tl.float32) * LOG2_E
    peak = tl.maximum(tl.max(peaks), sink)
    shares = tl.exp2(peaks - peak)
    # With nothing seen, the absent sink takes all the mass and the output is zero.
    mass = tl.sum(tl.load(partials + L.width + 1, ran, 0.0) * shares) + tl.exp2(sink - peak)
    inside = channel < L.value_dim
    sums = tl.load(partials[:, None] + channel[None, :], ran[:, None] & inside[None, :], 0.0)
    result = tl.sum(sums * shares[:, None], 0) / mass
    out += (((batch * tokens + token) * HEADS + head) * members + member) * L.value_dim
    tl.store(out + channel, narrow(result, out.dtype.element_ty), inside)
