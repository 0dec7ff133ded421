"""The sketch scan, split along the context so that one sequence fills the card."""

import triton
import triton.language as tl

from .. import layout
from ..buffers import Query, Selection, StoreBuffers
from .common import (
    GROUP,
    LOWEST,
    WINDOW,
    block_width,
    capped,
    digest_address,
    load_queries,
    load_window,
    pointer,
    query_cells,
    rounded,
    sealed_groups,
    tuning,
    window_cell,
)
from .sketch import MINMAX, code_shifts

STRETCH = tl.constexpr(8)  # groups to a program
WINDOW_TILE = tl.constexpr(16)


def scan(store: StoreBuffers, query: Query, selection: Selection) -> None:
    batch, heads, tokens, members, _ = selection.estimate.scores.shape
    groups, width = store.table.shape[1], block_width(store.layout)
    _scan[(triton.cdiv(groups, STRETCH.value) + 1, tokens, batch * heads)](
        query.q,
        store.window,
        store.lengths,
        store.counts,
        store.table,
        selection.estimate.scores,
        query.q.stride(),
        query.scale * layout.LOG2_E,
        query.softcap * layout.LOG2_E,
        selection.rule.budget,
        store.counts.shape[1],
        groups,
        store.layout,
        HEADS=heads,
        MEMBERS=members,
        CAPPED=bool(query.softcap),
        BLOCK_G=triton.next_power_of_2(members),
        BLOCK_W=width,
        **tuning(4 if width <= 128 else 8, 128 if members <= 4 else 255),
    )


@triton.jit(do_not_specialize=["budget", "positions", "groups"])
def _scan(
    q: tl.tensor,
    window: tl.tensor,
    lengths: tl.tensor,
    counts: tl.tensor,
    table: tl.tensor,
    scores: tl.tensor,
    q_strides: tl.tuple,
    scale: float,
    softcap: float,
    budget: int,
    positions: int,
    groups: int,
    L: tl.constexpr,
    HEADS: tl.constexpr,
    MEMBERS: tl.constexpr,
    CAPPED: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_W: tl.constexpr,
) -> None:
    """Program 0 weighs the window, and each of the others a stretch of groups."""
    first, token, tokens = (tl.program_id(0) - 1) * STRETCH, tl.program_id(1), tl.num_programs(1)
    pool = tl.program_id(2).to(tl.int64)
    row, head = pool // HEADS, pool % HEADS
    cells = query_cells(counts + row * positions, tl.load(lengths + pool) - tokens + token)
    sealed = sealed_groups(cells)
    if (cells <= budget) | (first >= sealed):
        return
    q += row * q_strides[0] + head * MEMBERS * q_strides[1] + token * q_strides[2]
    queries = load_queries(q, q_strides[1], q_strides[3], L, MEMBERS, BLOCK_G, BLOCK_W)
    queries = queries.to(tl.float32) * scale
    member, pages = tl.arange(0, BLOCK_G), groups * L.group_pages
    scores += ((pool * tokens + token) * MEMBERS + member) * (pages + 1)
    if first < 0:
        keys = window + pool * 2 * WINDOW * L.width
        weight = _weigh_window(queries, keys, cells, softcap, L, CAPPED)
        tl.store(scores + pages, weight, member < MEMBERS)
        return
    table += row * groups * 2
    for offset in tl.range(STRETCH, num_stages=3):
        # Past the end the last group is read again, so that no load needs a mask.
        group = tl.minimum(first + offset, sealed - 1)
        sketch = digest_address(table, head, group, True, L) + L.sketch_at
        if L.sketch == MINMAX:
            weights = capped(_upper_bounds(queries, sketch, L), softcap, CAPPED)
        else:
            logits = capped(_sketched_logits(queries, sketch, L), softcap, CAPPED)
            paged = tl.reshape(logits, (L.group_pages, L.page, BLOCK_G))
            peak = tl.max(paged, 1)
            weights = peak + tl.log2(tl.sum(tl.exp2(paged - peak[:, None, :]), 1))
        page = (first + offset) * L.group_pages + tl.arange(0, L.group_pages)[:, None]
        wanted = (member[None, :] < MEMBERS) & (page < sealed * L.group_pages)
        tl.store(scores[None, :] + page, weights, wanted)


@triton.jit
def _sketched_logits(queries: tl.tensor, sketch: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """[GROUP, heads]. Cells are the tall side of the dot, so few lanes go to padding heads."""
    BLOCK_W: tl.constexpr = queries.shape[1]
    channel, chunk = tl.arange(0, BLOCK_W)[None, :], tl.arange(0, BLOCK_W // 16)[None, :]
    header = pointer(sketch, tl.float16) + channel
    mean = tl.load(header, channel < L.width, 0.0).to(tl.float32)
    slopes = queries * tl.load(header + L.width, channel < L.width, 0.0).to(tl.float32)
    unit = tl.maximum(tl.max(tl.abs(slopes), 1), 1e-30) * (1 / 127)
    levels = rounded(slopes * (1 / unit)[:, None])  # whole numbers, so fp16 products are exact
    offset = tl.sum(queries * mean - 1.5 * unit[:, None] * levels, 1)

    words = pointer(sketch + 4 * L.width, tl.int32) + chunk * GROUP + tl.arange(0, GROUP)[:, None]
    packed = tl.load(words, chunk < L.width // 16, 0)
    codes = tl.reshape((packed[:, :, None] >> code_shifts()[None, None, :]) & 3, (GROUP, BLOCK_W))
    # 0x6400 is 1024 in fp16, where the last bits count ones: cheaper than a conversion.
    halves = (codes | 0x6400).to(tl.int16).to(tl.float16, bitcast=True) - 1024
    dots = tl.dot(halves, tl.trans(levels.to(tl.float16)))
    return dots * unit[None, :] + offset[None, :]


@triton.jit
def _upper_bounds(queries: tl.tensor, sketch: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """[group_pages, heads]."""
    page, channel = tl.arange(0, L.group_pages)[:, None], tl.arange(0, queries.shape[1])[None, :]
    box = pointer(sketch, tl.float16) + page * 2 * L.width + channel
    low = tl.load(box, channel < L.width, 0.0).to(tl.float32)[:, None, :]
    high = tl.load(box + L.width, channel < L.width, 0.0).to(tl.float32)[:, None, :]
    return tl.sum(tl.maximum(low * queries[None, :, :], high * queries[None, :, :]), 2)


@triton.jit
def _weigh_window(
    queries: tl.tensor,
    keys: tl.tensor,
    cells: tl.tensor,
    softcap: float,
    L: tl.constexpr,
    CAPPED: tl.constexpr,
) -> tl.tensor:
    sealed = sealed_groups(cells)
    peak = tl.full((queries.shape[0],), LOWEST, tl.float32)
    mass = tl.zeros_like(peak)
    start = 0
    while start < cells - sealed * GROUP:
        cell = window_cell(start + tl.arange(0, WINDOW_TILE), sealed)
        tile = load_window(keys, cell, cell < cells, L, queries.shape[1]).to(tl.float32)
        logits = capped(tl.sum(queries[:, None, :] * tile[None, :, :], 2), softcap, CAPPED)
        logits = tl.where(cell[None, :] < cells, logits, LOWEST)
        higher = tl.maximum(peak, tl.max(logits, 1))
        mass = mass * tl.exp2(peak - higher) + tl.sum(tl.exp2(logits - higher[:, None]), 1)
        peak = higher
        start += WINDOW_TILE
    return peak + tl.log2(mass)
