"""Products of a tile of LANES cells with HEAD_BLOCK query heads at a time.

A tile's rows are float32, or else int8 codes with float32 `scales` [LANES, blocks]. A code times
its scale is exact, so both give the same bits, on vectors of any width.
"""

from operator import add
from typing import Any

import numpy as np

from ..layout import SCALE_BLOCK
from .compile import inline
from .simd import (
    LANES,
    Vec,
    convert,
    evens,
    halves,
    has_feature,
    item,
    keep_loops_rolled,
    load,
    loader,
    multiply_add,
    odds,
    store,
)
from .vector_math import Array, zeros

# Channels whose sums, for a block of heads, fit in the registers.
_WIDE = 4 * LANES if has_feature("avx512f") else LANES


@inline
def key_logits(
    q: Array, head: int, keys: Array, count: int, logits: Array, first: int, scales: Array = None
) -> None:
    """logits[head + i, first + cell] = q[head + i] . keys[cell], and 0 from cell `count` on."""
    keep_loops_rolled()
    a = b = c = d = zeros()
    for cell in range(0, LANES, 4):
        w = x = y = z = zeros()
        for within in range(cell, cell + 4):
            w, x, y, z = x, y, z, _quarter_sums(q, head, keys, scales, within, count)
        a, b, c, d = b, c, d, add(*halves(add(*halves(w, x, 2)), add(*halves(y, z, 2)), 1))
    # Each of the four is now [4 cells, 4 heads].
    even, odd = (evens(a, b), evens(c, d)), (odds(a, b), odds(c, d))
    store(logits, (head, first), evens(*even))
    store(logits, (head + 1, first), evens(*odd))
    store(logits, (head + 2, first), odds(*even))
    store(logits, (head + 3, first), odds(*odd))


@inline
def _quarter_sums(q: Array, head: int, keys: Array, scales: Array, cell: int, count: int) -> Vec:
    """Four lanes for each head, which add up to its logit."""
    keep_loops_rolled()
    sums, width = (zeros(), zeros(), zeros(), zeros()), keys.shape[1] if cell < count else 0
    for at in range(0, width & -SCALE_BLOCK, SCALE_BLOCK):
        sums = _add_products(q, head, keys, scales, cell, at, 0, sums)
        sums = _add_products(q, head, keys, scales, cell, at, LANES, sums)
        sums = _add_products(q, head, keys, scales, cell, at, 2 * LANES, sums)
        sums = _add_products(q, head, keys, scales, cell, at, 3 * LANES, sums)
    for at in range(width & -SCALE_BLOCK, width, LANES):
        sums = _add_products(q, head, keys, scales, cell, at, 0, sums)
    a, b, c, d = sums
    return add(*halves(add(*halves(a, b, 8)), add(*halves(c, d, 8)), 4))


@inline
def _add_products(
    q: Array, head: int, keys: Array, scales: Array, cell: int, at: int, offset: int, sums: Any
) -> Any:
    key = _scaled(load(keys, (cell, at + offset)), scales, cell, at)
    return (
        multiply_add(key, load(q, (head, at + offset)), sums[0]),
        multiply_add(key, load(q, (head + 1, at + offset)), sums[1]),
        multiply_add(key, load(q, (head + 2, at + offset)), sums[2]),
        multiply_add(key, load(q, (head + 3, at + offset)), sums[3]),
    )


@inline
def _scaled(codes: Vec, scales: Array, cell: int, at: int) -> Vec:
    if scales is None:
        return convert(codes, np.float32)
    return convert(codes, np.float32) * item(scales, (cell, at >> 6))


@inline
def add_values(
    weights: Array,
    head: int,
    values: Array,
    count: int,
    shrink: Array,
    sums: Array,
    scales: Array = None,
) -> None:
    """sums[head + i] = sums[head + i] * shrink[i] + weights[head + i] @ values"""
    keep_loops_rolled()
    width = values.shape[1]
    for at in range(0, width & -_WIDE, _WIDE):
        _add_wide(weights, head, values, scales, count, shrink, sums, at)
    for at in range(width & -_WIDE, width, LANES):
        _add_narrow(weights, head, values, scales, count, shrink, sums, at)


def _channel_adder(channels: int) -> Any:
    take = loader(channels)

    @inline
    def add_channels(
        weights: Array,
        head: int,
        values: Array,
        scales: Array,
        count: int,
        shrink: Array,
        sums: Array,
        at: int,
    ) -> None:
        keep_loops_rolled()
        a, b = take(sums, (head, at)) * shrink[0], take(sums, (head + 1, at)) * shrink[1]
        c, d = take(sums, (head + 2, at)) * shrink[2], take(sums, (head + 3, at)) * shrink[3]
        for cell in range(count):
            value = _scaled(take(values, (cell, at)), scales, cell, at)
            a = multiply_add(value, item(weights, (head, cell)), a)
            b = multiply_add(value, item(weights, (head + 1, cell)), b)
            c = multiply_add(value, item(weights, (head + 2, cell)), c)
            d = multiply_add(value, item(weights, (head + 3, cell)), d)
        store(sums, (head, at), a)
        store(sums, (head + 1, at), b)
        store(sums, (head + 2, at), c)
        store(sums, (head + 3, at), d)

    return add_channels


_add_wide, _add_narrow = _channel_adder(_WIDE), _channel_adder(LANES)
