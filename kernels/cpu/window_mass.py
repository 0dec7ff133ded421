"""The exact mass of a query's window, which shares each softmax with the sketched pages."""

import numpy as np

from ..layout import GROUP, WINDOW
from .cells import HEAD_BLOCK, Cells, sealed_groups, window_address, window_cell
from .codec import decode_raw
from .compile import helper
from .dot import key_logits
from .simd import LANES, larger, largest, load, splat, store, total
from .vector_math import LOWEST, Array, aligned_zeros, capped, exp2, first_lanes, zeros


@helper
def weigh_window(
    cells: Cells, row: int, head: int, count: int, q: Array, softcap: float, out: Array
) -> None:
    """out[:, -1] gets log2 of the mass, for a query that sees `count` cells."""
    keys = aligned_zeros((LANES, q.shape[1]))
    logits = np.zeros((len(q), WINDOW), np.float32)
    groups = sealed_groups(count)
    size = count - groups * GROUP
    for first in range(0, size, LANES):
        tile = min(LANES, size - first)
        for i in range(tile):
            address = window_address(cells, row, head, 0, window_cell(first + i, groups))
            decode_raw(cells.window_codec, address, keys, i)
        for block in range(0, len(q), HEAD_BLOCK):
            key_logits(q, block, keys, tile, logits, first)
    for member in range(len(out)):
        top, mass = splat(LOWEST, np.float32), zeros()
        for at in range(0, size, LANES):
            part = first_lanes(capped(load(logits, (member, at)), softcap), size - at)
            store(logits, (member, at), part)
            top = larger(part, top)
        for at in range(0, size, LANES):
            mass = mass + exp2(load(logits, (member, at)) - largest(top))
        out[member, -1] = largest(top) + np.log2(total(mass))
