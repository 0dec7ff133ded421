"""Integer dot products of a group's packed codes with HEAD_BLOCK heads' int8 levels.

`code_sums(words, quads, mask, levels, out)` reads so many quads of codes, and of each code the bits
in `mask`. `levels` is int32 [quads * HEAD_BLOCK], as `pack_levels` gives them, and `out` is float32
[HEAD_BLOCK, GROUP]. Both versions are exact.
"""

import numpy as np

from .compile import inline
from .lanes import add_quad_products
from .quads import quad_largest
from .simd import (
    LANES,
    Vec,
    add_pairs,
    broadcast,
    convert,
    has_feature,
    larger,
    load,
    multiply_pairs,
    splat,
    store,
    view,
)
from .vector_math import Array

MAX_QUADS = 32  # in one sum; AVX2's int16 pairs hold no more, as 64 * 3 * 127 < 2^15

Four = tuple[Vec, Vec, Vec, Vec]  # a group's cells


@inline
def cells_of_head(values: Array, member: int) -> Four:
    a, b = load(values, (member, 0)), load(values, (member, LANES))
    return a, b, load(values, (member, 2 * LANES)), load(values, (member, 3 * LANES))


@inline
def best_of(sums: Array) -> Vec:
    """Each head's largest."""
    return quad_largest(_best(sums, 0), _best(sums, 1), _best(sums, 2), _best(sums, 3))


@inline
def _best(sums: Array, member: int) -> Vec:
    a, b, c, d = cells_of_head(sums, member)
    return larger(larger(a, b), larger(c, d))


@inline
def _by_pairs(words: Array, quads: int, mask: int, levels: Array, out: Array) -> None:
    """Sixteen cells at a time, which fills the registers of AVX2."""
    _sixteen(words, quads, mask, 0, levels, out)
    _sixteen(words, quads, mask, 1, levels, out)
    _sixteen(words, quads, mask, 2, levels, out)
    _sixteen(words, quads, mask, 3, levels, out)


@inline
def _sixteen(words: Array, quads: int, mask: int, part: int, levels: Array, out: Array) -> None:
    a = b = c = d = view(splat(0, np.int32), np.int16)
    for at in range(quads):
        line = load(words, LANES * at)
        four = (line >> 2 * part) & mask
        a = a + multiply_pairs(four, broadcast(levels, 4 * at))
        b = b + multiply_pairs(four, broadcast(levels, 4 * at + 1))
        c = c + multiply_pairs(four, broadcast(levels, 4 * at + 2))
        d = d + multiply_pairs(four, broadcast(levels, 4 * at + 3))
    store(out, (0, part * LANES), _real(add_pairs(a)))
    store(out, (1, part * LANES), _real(add_pairs(b)))
    store(out, (2, part * LANES), _real(add_pairs(c)))
    store(out, (3, part * LANES), _real(add_pairs(d)))


@inline
def _by_vnni(words: Array, quads: int, mask: int, levels: Array, out: Array) -> None:
    """The whole group in sixteen registers."""
    zero = splat(0, np.int32)
    a = b = c = d = zero, zero, zero, zero
    for at in range(quads):
        line = load(words, LANES * at)
        # Codes are masked where they lie, so their sums come out 4, 16 and 64 times too big.
        parts = line & mask, line & mask << 2, line & mask << 4, line & mask << 6
        a = _add(a, parts, broadcast(levels, 4 * at))
        b = _add(b, parts, broadcast(levels, 4 * at + 1))
        c = _add(c, parts, broadcast(levels, 4 * at + 2))
        d = _add(d, parts, broadcast(levels, 4 * at + 3))
    _scale_back(a, out, 0)
    _scale_back(b, out, 1)
    _scale_back(c, out, 2)
    _scale_back(d, out, 3)


@inline
def _add(sums: Four, parts: Four, levels: Vec) -> Four:
    return (
        add_quad_products(sums[0], parts[0], levels),
        add_quad_products(sums[1], parts[1], levels),
        add_quad_products(sums[2], parts[2], levels),
        add_quad_products(sums[3], parts[3], levels),
    )


@inline
def _scale_back(sums: Four, out: Array, member: int) -> None:
    store(out, (member, 0), _real(sums[0]))
    store(out, (member, LANES), _real(sums[1]) * (1 / 4))
    store(out, (member, 2 * LANES), _real(sums[2]) * (1 / 16))
    store(out, (member, 3 * LANES), _real(sums[3]) * (1 / 64))


@inline
def _real(sums: Vec) -> Vec:
    return convert(sums, np.float32)


code_sums = _by_vnni if has_feature("avx512vnni") else _by_pairs
