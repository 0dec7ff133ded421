"""The sketch's rotation, in place: some signs flip, and each block gets the Hadamard transform."""

import numpy as np

from ..layout import CODED_BLOCK, FLIPS, Layout
from .compile import borrowing, inline
from .simd import LANES, broadcast, evens, load, multiply_add, odds, store
from .vector_math import Array

_SIGNS = (1 - 2 * (FLIPS >> np.arange(CODED_BLOCK) & 1)).astype(np.float32)
_PLUS_THEN_MINUS = np.repeat(np.array([1, -1], np.float32), LANES // 2)


@borrowing
def rotate_rows(layout: Layout, rows: Array, terms: int) -> None:
    """For the first `terms` of each row: `coded`, or twice as many."""
    for row in range(len(rows)):
        for at in range(0, terms, LANES):
            x = load(rows, (row, at)) * load(_SIGNS, _in_block(layout, at))
            for _ in range(4):
                x = multiply_add(odds(x, x), load(_PLUS_THEN_MINUS, 0), evens(x, x))
            store(rows, (row, at), x)
        span = LANES
        while span < layout.rotation:
            for at in range(0, terms, LANES):
                if not at & span:
                    low, high = load(rows, (row, at)), load(rows, (row, at + span))
                    store(rows, (row, at), low + high)
                    store(rows, (row, at + span), low - high)
            span *= 2


@borrowing
def rotate_lanes(layout: Layout, columns: Array) -> None:
    """For [terms, LANES]."""
    for channel in range(len(columns)):
        sign = broadcast(_SIGNS, _in_block(layout, channel))
        store(columns, (channel, 0), load(columns, (channel, 0)) * sign)
    span = 1
    while span < layout.rotation:
        for pair in range(len(columns) // 2):
            first = pair + (pair & -span)
            low, high = load(columns, (first, 0)), load(columns, (first + span, 0))
            store(columns, (first, 0), low + high)
            store(columns, (first + span, 0), low - high)
        span *= 2


@inline
def _in_block(layout: Layout, term: int) -> int:
    return (term if term < layout.coded else term - layout.coded) & CODED_BLOCK - 1
