"""Products of a tile of LANES cells with HEAD_BLOCK query heads at a time.

A tile's rows are float32, or else int8 codes with float32 `scales` [LANES, blocks]. Logits and
weights are flat [LANES * HEAD_BLOCK], a quad for each cell. While codes are multiplied, the rows
`ahead` bytes further on are prefetched, a few lines at a time: all at once would stall.
"""

from typing import Any

import numpy as np

from ..layout import SCALE_BLOCK
from .compile import inline
from .quads import load_quad, multiply_words, quad_totals
from .simd import (
    LANES,
    Vec,
    convert,
    has_feature,
    item,
    keep_loops_rolled,
    larger,
    load,
    loader,
    multiply_add,
    prefetch,
    store,
)
from .vector_math import Array, zeros

# Channels whose sums, for a block of heads, fit in the registers.
_WIDE = 4 * LANES if has_feature("avx512f") else LANES
_LEAST_WEIGHT = 2.0**-100  # times the least scale it is still normal, and so costs no assist

_load_words = loader(2 * LANES)


@inline
def key_logits(
    q: Array, head: int, keys: Array, scales: Array, count: int, ahead: int, logits: Array
) -> None:
    """logits[cell, i] = q[head + i] . keys[cell], and 0 from cell `count` on."""
    keep_loops_rolled()
    for cell in range(LANES):
        sums, width = (zeros(), zeros(), zeros(), zeros()), keys.shape[1] if cell < count else 0
        for at in range(0, width & -SCALE_BLOCK, SCALE_BLOCK):
            _prefetch_codes(keys, scales, ahead + cell * width + at)
            sums = _add_products(q, head, keys, scales, cell, at, 0, sums)
            sums = _add_products(q, head, keys, scales, cell, at, LANES, sums)
            sums = _add_products(q, head, keys, scales, cell, at, 2 * LANES, sums)
            sums = _add_products(q, head, keys, scales, cell, at, 3 * LANES, sums)
        for at in range(width & -SCALE_BLOCK, width, LANES):
            _prefetch_codes(keys, scales, ahead + cell * width + at)
            sums = _add_products(q, head, keys, scales, cell, at, 0, sums)
        store(logits, 4 * cell, quad_totals(*sums))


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
def _prefetch_codes(rows: Array, scales: Array, offset: int) -> None:
    if scales is not None:
        prefetch(np.int64(rows.ctypes.data) + offset)


@inline
def integer_logits(
    words: Array, units: Vec, head: int, keys: Array, scales: Array, ahead: int, logits: Array
) -> None:
    """The same in half the instructions, for a full tile of whole blocks of codes. Each head's
    query is int16 `words` times its lane of `units`."""
    keep_loops_rolled()
    for at in range(0, LANES * 4, LANES):
        store(logits, at, zeros())
    for at in range(0, keys.shape[1], SCALE_BLOCK):
        for cell in range(LANES):
            _prefetch_codes(keys, scales, ahead + cell * keys.shape[1] + at)
            low = convert(_load_words(keys, (cell, at)), np.int16)
            high = convert(_load_words(keys, (cell, at + 2 * LANES)), np.int16)
            sums = quad_totals(
                _word_products(words, head, at, low, high),
                _word_products(words, head + 1, at, low, high),
                _word_products(words, head + 2, at, low, high),
                _word_products(words, head + 3, at, low, high),
            )
            scale, earlier = units * item(scales, (cell, at >> 6)), load_quad(logits, 4 * cell)
            store(logits, 4 * cell, multiply_add(convert(sums, np.float32), scale, earlier))


@inline
def _word_products(words: Array, head: int, at: int, low: Vec, high: Vec) -> Vec:
    first = multiply_words(low, _load_words(words, (head, at)))
    return first + multiply_words(high, _load_words(words, (head, at + 2 * LANES)))


@inline
def add_values(
    weights: Array,
    head: int,
    values: Array,
    scales: Array,
    count: int,
    ahead: int,
    shrink: Array,
    sums: Array,
) -> None:
    """sums[head + i] = sums[head + i] * shrink[i] + weights[:, i] @ values. `weights` has room
    for as many again."""
    keep_loops_rolled()
    width = values.shape[1]
    for block in range(0, width, SCALE_BLOCK):
        scaled = weights[_fold_scales(weights, scales, block >> 6) :]
        end = min(block + SCALE_BLOCK, width)
        for at in range(block, end & -_WIDE, _WIDE):
            _add_wide(scaled, head, values, scales, count, ahead, shrink, sums, at)
        for at in range(end & -_WIDE, end, LANES):
            _add_narrow(scaled, head, values, scales, count, ahead, shrink, sums, at)


@inline
def _fold_scales(weights: Array, scales: Array, block: int) -> int:
    """A cell has four weights and 64 codes, so the weights take its scale. Returns where the
    results start."""
    if scales is None:
        return 0
    for cell in range(LANES):
        weight = larger(load_quad(weights, 4 * cell), _LEAST_WEIGHT)
        store(weights, 4 * (LANES + cell), weight * item(scales, (cell, block)))
    return 4 * LANES


def _channel_adder(channels: int) -> Any:
    take = loader(channels)

    @inline
    def add_channels(
        weights: Array,
        head: int,
        values: Array,
        scales: Array,
        count: int,
        ahead: int,
        shrink: Array,
        sums: Array,
        at: int,
    ) -> None:
        keep_loops_rolled()
        a, b = take(sums, (head, at)) * shrink[0], take(sums, (head + 1, at)) * shrink[1]
        c, d = take(sums, (head + 2, at)) * shrink[2], take(sums, (head + 3, at)) * shrink[3]
        for cell in range(count):
            _prefetch_codes(values, scales, ahead + at * LANES + cell * channels)
            value = convert(take(values, (cell, at)), np.float32)
            a = multiply_add(value, item(weights, 4 * cell), a)
            b = multiply_add(value, item(weights, 4 * cell + 1), b)
            c = multiply_add(value, item(weights, 4 * cell + 2), c)
            d = multiply_add(value, item(weights, 4 * cell + 3), d)
        store(sums, (head, at), a)
        store(sums, (head + 1, at), b)
        store(sums, (head + 2, at), c)
        store(sums, (head + 3, at), d)

    return add_channels


_add_wide, _add_narrow = _channel_adder(_WIDE), _channel_adder(LANES)
