"""Flash attention for tiles. Every tile adds its own pages of each staged piece to a running
softmax. The raw cells come last, and finish it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import layout
from ..buffers import Query, StoreBuffers
from ..tiles import TilePages, Tiles
from .common import (
    FIRST,
    LOG2_E,
    LOWEST,
    before_ampere,
    dot_type,
    pipelined,
    stages,
    tuning,
    value_width,
)
from .latent import row_products
from .launch import entry
from .softmax import narrow, weigh
from .staging import Piece, for_each_piece, piece_pages


def attend_tiles(
    store: StoreBuffers, query: Query, tiles: Tiles, chosen: TilePages, out: Tensor
) -> None:
    shape, (heads, count) = store.layout, chosen.counts.shape
    members, width, dot = out.shape[1] // heads, value_width(shape), dot_type(out.dtype)
    exact = dot == tl.float32
    small = exact or before_ampere()  # those products do not run on tensor cores
    rows = max(min((2048 if small else 16384) // width, 128), 16)  # that fit in registers
    cells = max(min((1024 if small else 4096) // width, 64), 16)
    blocks = -(-max(span.end - span.start for span in tiles.spans) * members // rows)
    # For each query: its sums, then its peak and its mass.
    state = out.new_zeros(heads, count, blocks * rows, shape.width + 2, dtype=torch.float32)
    state[..., shape.width].fill_(LOWEST.value)
    visible = tiles.visible
    strides = (0, 0, 0) if visible is None else visible.expand(heads, -1, -1, -1).stride()[:3]
    logits = query.scale * layout.LOG2_E, query.softcap * layout.LOG2_E
    shared = (query.q, tiles.bounds, visible, state, query.q.stride()[1:], strides, *logits)
    constants = {"L": shape, "MEMBERS": members, "CAPPED": bool(query.softcap), "DOT": dot}
    constants |= {"ROWS": rows, "CELLS": cells, "BLOCK_W": width, **tuning(8, 255)}

    if tiles.pages:
        dtype = torch.float32 if exact else out.dtype
        room = min(piece_pages(store, dtype), tiles.pages)
        splits = _splits(chosen, room, tiles.pages)
        lists = *chosen[:2], splits, chosen.pages.expand(heads, count, -1).stride()[:2]

        def attend(piece: Piece) -> None:
            place = piece.heads.start, piece.number, splits.shape[2], room
            grid = blocks, count, len(piece.heads)
            _attend_pages[grid](
                *shared, piece.staged, *lists, *place, STAGES=stages(1), **constants
            )

        for_each_piece(store, tiles, chosen, dtype, attend)
    raw = tiles.raw, tiles.raw.shape[2], tiles.skipped, tiles.first_cell
    _attend_tiles[(blocks, count, heads)](
        *shared, *raw, query.sinks, out, STAGES=stages(), **constants
    )


def _splits(chosen: TilePages, room: int, pages: int) -> Tensor:
    """int32 [H, tiles, pieces + 1]: where in a tile's list each piece begins."""
    firsts = torch.arange(0, pages + room, room, dtype=torch.int32, device=chosen.pages.device)
    firsts = firsts.repeat(*chosen.pages.shape[:2], 1)
    places = torch.searchsorted(chosen.pages, firsts, out_int32=True)
    return torch.minimum(places, chosen.counts[..., None]).contiguous()


@entry(unaligned=["q"])
def _attend_pages(
    q: tl.tensor,
    bounds: tl.tensor,
    visible: tl.tensor,
    state: tl.tensor,
    q_strides: tl.tuple,
    visible_strides: tl.tuple,
    scale: float,
    softcap: float,
    staged: tl.tensor,
    listed: tl.tensor,
    boosts: tl.tensor,
    splits: tl.tensor,
    list_strides: tl.tuple,
    first_head: int,
    number: int,
    split_count: int,
    room: int,
    L: tl.constexpr,
    MEMBERS: tl.constexpr,
    CAPPED: tl.constexpr,
    DOT: tl.constexpr,
    ROWS: tl.constexpr,
    CELLS: tl.constexpr,
    BLOCK_W: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Adds a tile's pages of one piece. Every query of the tile comes after them all."""
    tile, head = tl.program_id(1), (first_head + tl.program_id(2)).to(tl.int64)
    splits += (head * tl.num_programs(1) + tile) * split_count + number
    first = tl.load(splits)
    end = (tl.load(splits + 1) - first) * L.page
    position, _, real = _rows(bounds, MEMBERS, ROWS)
    if (end == 0) | (tl.max(real.to(tl.int32)) == 0):
        return
    queries = _load_queries(q, q_strides, bounds, head, L, MEMBERS, DOT, ROWS, BLOCK_W)
    sums, peak, mass = _load_state(state, head, L, ROWS, BLOCK_W)
    channel = tl.arange(0, BLOCK_W)[None, :]
    VALUES_AT: tl.constexpr = 0 if L.latent else L.width
    staged += tl.program_id(2) * room * (L.page * (VALUES_AT + L.width))
    own_list = head * list_strides[0] + tile * list_strides[1] + first
    for start in pipelined(0, end, CELLS, num_stages=STAGES):
        index = start + tl.arange(0, CELLS)
        valid, within = index < end, index % L.page
        page = tl.load(listed + own_list + index // L.page, valid, 0)
        place = (page - number * room) * L.page + within
        rows = staged + place * (VALUES_AT + L.width)
        inside = valid[:, None] & (channel < L.width)
        seen = valid[None, :]
        if visible is not None:
            cell = FIRST + page * L.page + within
            seen = _marked(visible, visible_strides, head, cell, position, seen & real[:, None])
        products = _products(queries, q_strides[2], real, rows, valid, L, DOT)
        boost = tl.load(boosts + own_list + index // L.page, valid, 0.0)
        weights, shrink, peak, mass = weigh(
            products, seen, peak, mass, scale, softcap, CAPPED, boost
        )
        values = tl.load(rows[:, None] + (VALUES_AT + channel), inside, 0.0)
        sums = tl.dot(weights.to(DOT), values, sums * shrink, input_precision="ieee")
    tl.debug_barrier()
    own = _state_of(state, head, L, ROWS)
    tl.store(own[:, None] + channel, sums, channel < L.width)
    tl.store(own + L.width, peak)
    tl.store(own + L.width + 1, mass)


@entry(unaligned=["q", "sinks", "out"])
def _attend_tiles(
    q: tl.tensor,
    bounds: tl.tensor,
    visible: tl.tensor,
    state: tl.tensor,
    q_strides: tl.tuple,
    visible_strides: tl.tuple,
    scale: float,
    softcap: float,
    raw: tl.tensor,
    raw_cells: int,
    skipped: int,
    first_cell: int,
    sinks: tl.tensor,
    out: tl.tensor,
    L: tl.constexpr,
    MEMBERS: tl.constexpr,
    CAPPED: tl.constexpr,
    DOT: tl.constexpr,
    ROWS: tl.constexpr,
    CELLS: tl.constexpr,
    BLOCK_W: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Adds the raw cells and the sinks, and writes the result."""
    bound, head = bounds + 4 * tl.program_id(1), tl.program_id(2).to(tl.int64)
    position, member, real = _rows(bounds, MEMBERS, ROWS)
    if tl.max(real.to(tl.int32)) == 0:
        return
    token, stored, end = tl.load(bound) + position, tl.load(bound + 2) * L.page, tl.load(bound + 3)
    if visible is None:
        end = tl.minimum(end, first_cell + tl.max(token) + 1)
    queries = _load_queries(q, q_strides, bounds, head, L, MEMBERS, DOT, ROWS, BLOCK_W)
    sums, peak, mass = _load_state(state, head, L, ROWS, BLOCK_W)
    channel = tl.arange(0, BLOCK_W)[None, :]
    raw += head * 2 * raw_cells * L.width
    raw_values = raw + tl.cast(raw_cells, tl.int64) * L.width
    for start in pipelined(0, end - stored, CELLS, num_stages=STAGES):
        index = start + tl.arange(0, CELLS)
        cell = tl.where(index < FIRST, index, index + stored)
        if visible is None:
            seen = cell[None, :] <= tl.minimum(first_cell + token, end - 1)[:, None]
        else:
            asked = (cell < end) & real[:, None]
            seen = _marked(visible, visible_strides, head, cell, position, asked)
        rows = tl.where(cell < FIRST, cell, cell - skipped) * L.width
        inside = (cell < end)[:, None] & (channel < L.width)
        products = _products(queries, q_strides[2], real, raw + rows, cell < end, L, DOT)
        weights, shrink, peak, mass = weigh(products, seen, peak, mass, scale, softcap, CAPPED)
        values = tl.load(raw_values + (rows[:, None] + channel), inside, 0.0).to(DOT)
        sums = tl.dot(weights.to(DOT), values, sums * shrink, input_precision="ieee")

    tl.debug_barrier()  # so that these are worked out again, and hold no register in the loop
    position, member, real = _rows(bounds, MEMBERS, ROWS)
    token = tl.load(bound) + position
    sink = tl.full((ROWS,), LOWEST, tl.float32)
    if sinks is not None:
        sink = tl.load(sinks + head * MEMBERS + member).to(tl.float32) * LOG2_E
    highest = tl.maximum(peak, sink)
    # With nothing seen, the absent sink takes all the mass and the output is zero.
    share = tl.exp2(peak - highest) / (mass * tl.exp2(peak - highest) + tl.exp2(sink - highest))
    row = (token.to(tl.int64) * tl.num_programs(2) + head) * MEMBERS + member
    out += row[:, None] * L.value_dim
    result = narrow(sums * share[:, None], out.dtype.element_ty)
    tl.store(out + channel, result, real[:, None] & (channel < L.value_dim))


@triton.jit
def _rows(bounds: tl.tensor, MEMBERS: tl.constexpr, ROWS: tl.constexpr) -> tl.tuple:
    """This program's queries: their positions in the tile, their heads, and which exist."""
    bound, row = bounds + 4 * tl.program_id(1), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    return row // MEMBERS, row % MEMBERS, row // MEMBERS < tl.load(bound + 1) - tl.load(bound)


@triton.jit
def _load_queries(
    q: tl.tensor,
    strides: tl.tuple,
    bounds: tl.tensor,
    head: tl.tensor,
    L: tl.constexpr,
    MEMBERS: tl.constexpr,
    DOT: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_W: tl.constexpr,
) -> tl.tensor:
    """A latent's queries are too wide to hold, so for those it gives where each begins."""
    position, member, real = _rows(bounds, MEMBERS, ROWS)
    token, channel = tl.load(bounds + 4 * tl.program_id(1)) + position, tl.arange(0, BLOCK_W)
    queries = q + ((head * MEMBERS + member) * strides[0] + token * strides[1])
    if not L.latent:
        inside = real[:, None] & (channel[None, :] < L.head_dim)
        queries = tl.load(queries[:, None] + channel[None, :] * strides[2], inside, 0.0).to(DOT)
    return queries


@triton.jit
def _products(
    queries: tl.tensor,
    stride: int,
    real: tl.tensor,
    rows: tl.tensor,
    valid: tl.tensor,
    L: tl.constexpr,
    DOT: tl.constexpr,
) -> tl.tensor:
    """[ROWS, CELLS], with the keys that `rows` points at."""
    if L.latent:
        products = row_products(queries, stride, real, rows, valid, L, DOT)
    else:
        channel = tl.arange(0, queries.shape[1])[None, :]
        keys = tl.load(rows[:, None] + channel, valid[:, None] & (channel < L.width), 0.0)
        products = tl.dot(queries, tl.trans(keys.to(DOT)), input_precision="ieee")
    return products


@triton.jit
def _state_of(state: tl.tensor, head: tl.tensor, L: tl.constexpr, ROWS: tl.constexpr) -> tl.tensor:
    task = head * tl.num_programs(1) + tl.program_id(1)
    row = (task * tl.num_programs(0) + tl.program_id(0)) * ROWS + tl.arange(0, ROWS)
    return state + row * (L.width + 2)


@triton.jit
def _load_state(
    state: tl.tensor, head: tl.tensor, L: tl.constexpr, ROWS: tl.constexpr, BLOCK_W: tl.constexpr
) -> tl.tuple:
    """Each query's sums, peak and mass."""
    own, channel = _state_of(state, head, L, ROWS), tl.arange(0, BLOCK_W)[None, :]
    sums = tl.load(own[:, None] + channel, channel < L.width, 0.0)
    return sums, tl.load(own + L.width), tl.load(own + L.width + 1)


@triton.jit
def _marked(
    visible: tl.tensor,
    strides: tl.tuple,
    head: tl.tensor,
    cell: tl.tensor,
    position: tl.tensor,
    valid: tl.tensor,
) -> tl.tensor:
    """[ROWS, CELLS]: the caller's own selection."""
    visible += head * strides[0] + tl.program_id(1) * strides[1]
    return tl.load(visible + cell[None, :] * strides[2] + position[:, None], valid, 0) != 0
