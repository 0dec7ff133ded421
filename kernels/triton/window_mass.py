"""The exact mass of a query's window, which shares each softmax with the sketched pages."""

import triton
import triton.language as tl

from .common import GROUP, LOWEST, capped, load_window, sealed_groups, window_cell


@triton.jit
def weigh_window(
    queries: tl.tensor,
    keys: tl.tensor,
    cells: tl.tensor,
    softcap: float,
    L: tl.constexpr,
    CAPPED: tl.constexpr,
) -> tl.tensor:
    # As many cells as keep a product of [heads, cells, width] in registers.
    TILE: tl.constexpr = max(8192 // queries.numel, 1) if queries.numel > 512 else 16
    sealed = sealed_groups(cells)
    peak = tl.full((queries.shape[0],), LOWEST, tl.float32)
    mass = tl.zeros_like(peak)
    start = 0
    while start < cells - sealed * GROUP:
        cell = window_cell(start + tl.arange(0, TILE), sealed)
        tile = load_window(keys, cell, cell < cells, L, queries.shape[1]).to(tl.float32)
        logits = capped(tl.sum(queries[:, None, :] * tile[None, :, :], 2), softcap, CAPPED)
        logits = tl.where(cell[None, :] < cells, logits, LOWEST)
        higher = tl.maximum(peak, tl.max(logits, 1))
        mass = mass * tl.exp2(peak - higher) + tl.sum(tl.exp2(logits - higher[:, None]), 1)
        peak = higher
        start += TILE
    return peak + tl.log2(mass)
