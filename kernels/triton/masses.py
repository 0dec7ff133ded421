"""The parts of a query's softmax: the exact mass of its window, and that of a stretch's pages."""

import triton
import triton.language as tl

from .common import GROUP, LOWEST, load_window, sealed_groups, window_cell
from .softmax import weigh


@triton.jit
def weigh_window(
    queries: tl.tensor,
    keys: tl.tensor,
    cells: tl.tensor,
    scale: float,
    softcap: float,
    L: tl.constexpr,
    CAPPED: tl.constexpr,
) -> tl.tensor:
    ROW_BYTES: tl.constexpr = queries.shape[1] * queries.dtype.primitive_bitwidth // 8
    TILE: tl.constexpr = max(min(2**14 // ROW_BYTES, 64), 16)
    sealed = sealed_groups(cells)
    peak = tl.full((queries.shape[0],), LOWEST, tl.float32)
    mass = tl.zeros_like(peak)
    start = 0
    while start < cells - sealed * GROUP:
        cell = window_cell(start + tl.arange(0, TILE), sealed)
        tile = load_window(keys, cell, cell < cells, L, queries.shape[1]).to(queries.dtype)
        products = tl.dot(queries, tl.trans(tile), input_precision="ieee")
        _, _, peak, mass = weigh(
            products, cell[None, :] < cells, peak, mass, scale, softcap, CAPPED
        )
        start += TILE
    return peak + tl.log2(mass)


@triton.jit
def add_up_stretch(
    scores: tl.tensor,
    real: tl.tensor,
    first: tl.tensor,
    sealed: tl.tensor,
    L: tl.constexpr,
    STRETCH: tl.constexpr,
) -> tl.tensor:
    """log2 of the mass of the groups from `first` on, whose pages this program has just scored.
    `scores` points at each head's."""
    tl.debug_barrier()
    page = first * L.group_pages + tl.arange(0, STRETCH * L.group_pages)[None, :]
    own = tl.load(scores[:, None] + page, real[:, None] & (page < sealed * L.group_pages), LOWEST)
    peak = tl.max(own, 1)
    return peak + tl.log2(tl.sum(tl.exp2(own - peak[:, None]), 1))
