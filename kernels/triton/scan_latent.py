"""The sketch scan for a latent. So many heads share each key that it pays to decode the sketch."""

import torch
import triton.language as tl

from .. import layout
from ..buffers import Query, Selection, StoreBuffers
from ..rule import stretch_groups
from .common import (
    GROUP,
    LOWEST,
    WINDOW,
    capped,
    digest_address,
    dot_type,
    power_of_two,
    query_cells,
    read_entry,
    sealed_groups,
    tuning,
    window_cell,
    window_row,
)
from .latent import row_products, sketch_products
from .launch import entry
from .masses import add_up_stretch


def scan_latent(store: StoreBuffers, query: Query, selection: Selection) -> None:
    estimate, groups = selection.estimate, store.table.shape[1]
    batch, heads, tokens, members, _ = estimate.scores.shape
    block = min(max(power_of_two(members), 16), 16 if query.q.dtype == torch.float32 else 64)
    grid = estimate.stretch_scores.shape[4], tokens, batch * heads * -(-members // block)
    _scan_latent[grid](
        query.q,
        store.window,
        selection.step.entries,
        store.table,
        estimate.scores,
        estimate.stretch_scores,
        query.q.stride(),
        query.scale * layout.LOG2_E,
        query.softcap * layout.LOG2_E,
        selection.rule.budget,
        groups,
        store.layout,
        HEADS=heads,
        MEMBERS=members,
        CAPPED=bool(query.softcap),
        DOT=dot_type(query.q.dtype),
        BLOCK_G=block,
        STRETCH=stretch_groups(store.layout),
        **tuning(4, 255),
    )


@entry(unaligned=["q"])
def _scan_latent(
    q: tl.tensor,
    window: tl.tensor,
    entries: tl.tensor,
    table: tl.tensor,
    scores: tl.tensor,
    stretch_scores: tl.tensor,
    q_strides: tl.tuple,
    scale: float,
    softcap: float,
    budget: int,
    groups: int,
    L: tl.constexpr,
    HEADS: tl.constexpr,
    MEMBERS: tl.constexpr,
    CAPPED: tl.constexpr,
    DOT: tl.constexpr,
    BLOCK_G: tl.constexpr,
    STRETCH: tl.constexpr,
) -> None:
    """For a block of heads, program 0 weighs the window, and each other a stretch of groups."""
    BLOCKS: tl.constexpr = (MEMBERS + BLOCK_G - 1) // BLOCK_G
    group, token, tokens = (tl.program_id(0) - 1) * STRETCH, tl.program_id(1), tl.num_programs(1)
    asked = tl.program_id(2).to(tl.int64) // BLOCKS
    batch, head = asked // HEADS, asked % HEADS
    row, counts = read_entry(entries, batch, tokens)
    cells = query_cells(counts, token)
    sealed, pages = sealed_groups(cells), groups * L.group_pages
    if (cells <= budget) | (group >= sealed):
        return
    member = tl.program_id(2) % BLOCKS * BLOCK_G + tl.arange(0, BLOCK_G)
    real, rows = member < MEMBERS, (asked * tokens + token) * MEMBERS + member
    q += batch * q_strides[0] + token * q_strides[2]
    queries = q + (head * MEMBERS + member) * q_strides[1]
    scores += rows * (pages + 1)
    stretch_scores += rows * tl.num_programs(0) + tl.program_id(0)
    if group < 0:
        keys = window + (row * HEADS + head) * 2 * WINDOW * L.width
        peak, mass = tl.full((BLOCK_G,), LOWEST, tl.float32), tl.zeros((BLOCK_G,), tl.float32)
        first = 0
        while first < cells - sealed * GROUP:
            cell = window_cell(first + tl.arange(0, GROUP), sealed)
            key_rows = keys + window_row(cell) * L.width
            raw = row_products(queries, q_strides[3], real, key_rows, cell < cells, L, DOT)
            raw = tl.where(cell[None, :] < cells, capped(raw * scale, softcap, CAPPED), LOWEST)
            higher = tl.maximum(peak, tl.max(raw, 1))
            mass = mass * tl.exp2(peak - higher) + tl.sum(tl.exp2(raw - higher[:, None]), 1)
            peak = higher
            first += GROUP
        tl.store(scores + pages, peak + tl.log2(mass), real)
        tl.store(stretch_scores, peak + tl.log2(mass), real)
        return
    table, start = table + row * groups * 2, group
    while group < tl.minimum(start + STRETCH, sealed):
        sketch = digest_address(table, head, group, True, L) + L.sketch_at
        products = sketch_products(queries, q_strides[3], real, sketch, L, DOT)
        logits = capped(products * scale, softcap, CAPPED)
        top = tl.max(logits, 1)
        shares = tl.reshape(tl.exp2(logits - top[:, None]), (BLOCK_G, L.group_pages, L.page))
        masses, page = tl.sum(shares, 2), group * L.group_pages + tl.arange(0, L.group_pages)
        tl.store(scores[:, None] + page[None, :], top[:, None] + tl.log2(masses), real[:, None])
        group += 1
    tl.store(stretch_scores, add_up_stretch(scores, real, start, sealed, L, STRETCH), real)
