"""Integer dot products of a group's packed codes with HEAD_BLOCK heads' int8 levels.

`code_sums(codes, ahead, quads, first, last, levels)` reads quads[first:last] of the codes at an
address, and prefetches the same quads at `ahead`. `levels` is int32 [HEAD_BLOCK, len(quads)].
It returns each head's sums as float32, a cell to a lane. Both versions are exact.
"""

import numpy as np

from .compile import inline
from .lanes import add_quad_products, four_largest
from .simd import (
    LANES,
    Vec,
    add_pairs,
    broadcast,
    convert,
    has_feature,
    larger,
    load,
    memory,
    multiply_pairs,
    prefetch,
    rounded,
    splat,
    store,
    to_int8,
    view,
)
from .vector_math import Array

STRETCH = 16  # groups that go through each stage together, and are prefetched as far ahead

Four = tuple[Vec, Vec, Vec, Vec]  # a group's cells
Block = tuple[Four, Four, Four, Four]  # for each head


@inline
def store_levels(levels: Array, member: int, channel: int, slopes: Vec) -> Vec:
    whole = rounded(slopes)
    store(levels, (member, channel >> 2), view(to_int8(whole), np.int32))
    return whole


@inline
def best_of(block: Block) -> Vec:
    """Each head's largest, in four lanes."""
    return four_largest(_best(block[0]), _best(block[1]), _best(block[2]), _best(block[3]))


@inline
def _best(cells: Four) -> Vec:
    return larger(larger(cells[0], cells[1]), larger(cells[2], cells[3]))


@inline
def _by_pairs(codes: int, ahead: int, quads: Array, first: int, last: int, levels: Array) -> Block:
    """Sixteen cells at a time, which fills the registers of AVX2."""
    for at in range(first, last):
        prefetch(ahead + 4 * LANES * quads[at])
    a, b = _part(codes, 0, quads, first, last, levels), _part(codes, 2, quads, first, last, levels)
    c, d = _part(codes, 4, quads, first, last, levels), _part(codes, 6, quads, first, last, levels)
    return (
        (a[0], b[0], c[0], d[0]),
        (a[1], b[1], c[1], d[1]),
        (a[2], b[2], c[2], d[2]),
        (a[3], b[3], c[3], d[3]),
    )


@inline
def _part(codes: int, shift: int, quads: Array, first: int, last: int, levels: Array) -> Four:
    words = memory(codes, np.int32)
    a = b = c = d = view(splat(0, np.int32), np.int16)
    for at in range(first, last):
        four = (load(words, LANES * quads[np.uint64(at)]) >> shift) & 0x03030303
        a = a + multiply_pairs(four, broadcast(levels, (0, at)))
        b = b + multiply_pairs(four, broadcast(levels, (1, at)))
        c = c + multiply_pairs(four, broadcast(levels, (2, at)))
        d = d + multiply_pairs(four, broadcast(levels, (3, at)))
    return _real(add_pairs(a)), _real(add_pairs(b)), _real(add_pairs(c)), _real(add_pairs(d))


@inline
def _by_vnni(codes: int, ahead: int, quads: Array, first: int, last: int, levels: Array) -> Block:
    """The whole group in sixteen registers."""
    words, zero = memory(codes, np.int32), splat(0, np.int32)
    a = b = c = d = zero, zero, zero, zero
    for at in range(first, last):
        start = LANES * quads[np.uint64(at)]
        prefetch(ahead + 4 * start)
        line = load(words, start)
        # Codes are masked where they lie, so their sums come out 4, 16 and 64 times too big.
        parts = line & 0x03030303, line & 0x0C0C0C0C, line & 0x30303030, line & 0xC0C0C0C0
        a = _add(a, parts, broadcast(levels, (0, at)))
        b = _add(b, parts, broadcast(levels, (1, at)))
        c = _add(c, parts, broadcast(levels, (2, at)))
        d = _add(d, parts, broadcast(levels, (3, at)))
    return _scaled_back(a), _scaled_back(b), _scaled_back(c), _scaled_back(d)


@inline
def _add(sums: Four, parts: Four, levels: Vec) -> Four:
    return (
        add_quad_products(sums[0], parts[0], levels),
        add_quad_products(sums[1], parts[1], levels),
        add_quad_products(sums[2], parts[2], levels),
        add_quad_products(sums[3], parts[3], levels),
    )


@inline
def _scaled_back(sums: Four) -> Four:
    return (
        _real(sums[0]),
        _real(sums[1]) * (1 / 4),
        _real(sums[2]) * (1 / 16),
        _real(sums[3]) * (1 / 64),
    )


@inline
def _real(sums: Vec) -> Vec:
    return convert(sums, np.float32)


code_sums = _by_vnni if has_feature("avx512vnni") else _by_pairs
