"""The sketch's rotation, in place: some signs flip, and each block gets the Hadamard transform."""

import numpy as np

from ..layout import CODED_BLOCK, FLIPS
from .compile import borrowing
from .simd import LANES, broadcast, evens, load, multiply_add, odds, store
from .vector_math import Array

_SIGNS = (1 - 2 * (FLIPS >> np.arange(CODED_BLOCK) & 1)).astype(np.float32)
_PLUS_THEN_MINUS = np.repeat(np.array([1, -1], np.float32), LANES // 2)


@borrowing
def rotate_rows(rows: Array, block: int) -> None:
    """For [vectors, coded]."""
    for row in range(len(rows)):
        for at in range(0, rows.shape[1], LANES):
            x = load(rows, (row, at)) * load(_SIGNS, at & CODED_BLOCK - 1)
            for _ in range(4):
                x = multiply_add(odds(x, x), load(_PLUS_THEN_MINUS, 0), evens(x, x))
            store(rows, (row, at), x)
        span = LANES
        while span < block:
            for at in range(0, rows.shape[1], LANES):
                if not at & span:
                    low, high = load(rows, (row, at)), load(rows, (row, at + span))
                    store(rows, (row, at), low + high)
                    store(rows, (row, at + span), low - high)
            span *= 2


@borrowing
def rotate_lanes(columns: Array, block: int) -> None:
    """For [coded, LANES]."""
    for channel in range(len(columns)):
        sign = broadcast(_SIGNS, channel & CODED_BLOCK - 1)
        store(columns, (channel, 0), load(columns, (channel, 0)) * sign)
    span = 1
    while span < block:
        for pair in range(len(columns) // 2):
            first = pair + (pair & -span)
            low, high = load(columns, (first, 0)), load(columns, (first + span, 0))
            store(columns, (first, 0), low + high)
            store(columns, (first + span, 0), low - high)
        span *= 2
