"""The exact mass of a query's window, which shares each softmax with the sketched pages."""

import numpy as np

from ..layout import GROUP, WINDOW
from .cells import HEAD_BLOCK, Cells, sealed_groups, window_address, window_cell
from .codec import decode_raw
from .compile import helper
from .dot import key_logits
from .quads import add_quads
from .simd import LANES, halves, larger, load, splat, store
from .vector_math import LOWEST, Array, aligned_zeros, capped, exp2, first_lanes, log2, zeros


@helper
def weigh_window(
    cells: Cells, row: int, head: int, count: int, q: Array, softcap: float, out: Array
) -> None:
    """out[:, -1] gets log2 of the mass, for a query that sees `count` cells."""
    keys = aligned_zeros((LANES, q.shape[1]))
    logits = np.empty((len(q) // HEAD_BLOCK, WINDOW * HEAD_BLOCK), np.float32)
    groups = sealed_groups(count)
    size = count - groups * GROUP
    for first in range(0, size, LANES):
        tile = min(LANES, size - first)
        for i in range(tile):
            address = window_address(cells, row, head, 0, window_cell(first + i, groups))
            decode_raw(cells.window_codec, address, keys, i)
        for block, own in enumerate(logits):
            key_logits(q, block * HEAD_BLOCK, keys, None, tile, 0, own[first * HEAD_BLOCK :])
    for block, own in enumerate(logits):  # in each vector, the block's heads take turns
        top, mass, lanes = splat(LOWEST, np.float32), zeros(), size * HEAD_BLOCK
        for at in range(0, lanes, LANES):
            store(own, at, first_lanes(capped(load(own, at), softcap), lanes - at))
            top = larger(load(own, at), top)
        top = larger(*halves(top, top, 8))
        top = larger(*halves(top, top, 4))
        for at in range(0, lanes, LANES):
            mass = mass + exp2(load(own, at) - top)
        store(own, 0, top)
        store(own, LANES, log2(add_quads(mass)))
        for lane in range(min(HEAD_BLOCK, len(out) - block * HEAD_BLOCK)):
            out[block * HEAD_BLOCK + lane, -1] = own[lane] + own[LANES + lane]
