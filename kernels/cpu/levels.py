"""A block of heads' queries as decoding's scan multiplies them: planned, rotated, and in int8."""

from typing import NamedTuple

import numpy as np

from ..layout import CODED_BLOCK, LOW_BITS, WHOLE_CODES, Layout
from .cells import HEAD_BLOCK
from .compile import borrowing, helper, inline
from .plan import Plan
from .quads import add_quads, pack_levels, quad_largest
from .rotation import rotate_rows
from .simd import (
    LANES,
    Vec,
    absolute,
    add_pairs,
    broadcast,
    convert,
    item,
    larger,
    load,
    multiply_pairs,
    splat,
    store,
)
from .vector_math import Array, aligned_zeros, zeros


class Levels(NamedTuple):
    """The terms of the codes come first, and then those of their low bits."""

    words: Array  # int32 [2 * coded / 4 * HEAD_BLOCK]: four terms of one head in each
    units: Array  # [HEAD_BLOCK]: what a level of 1 stands for
    middles: Array  # likewise: minus the product that codes of 1.5 and low bits of 0.5 would give
    slopes: Array  # [HEAD_BLOCK, 2 * coded]: scratch


@helper
def blank_levels(layout: Layout) -> Levels:
    rows = aligned_zeros((HEAD_BLOCK + 3, 2 * layout.coded))
    return Levels(rows[0].view(np.int32), rows[1], rows[2], rows[3:])


@borrowing
def round_levels(layout: Layout, q: Array, plan: Plan, terms: int, out: Levels) -> None:
    """For the first HEAD_BLOCK queries."""
    slopes, units = out.slopes, out.units
    for code in range(layout.coded):
        channel, gain = item(plan.channels, code), item(plan.gains, code)
        for member in range(HEAD_BLOCK):
            slopes[member, np.uint64(code)] = item(q, (member, channel)) * gain
    for code in range(0, terms - layout.coded, LANES):
        twin, gains = item(plan.channels, code) + CODED_BLOCK, load(plan.twin_gains, code)
        for member in range(HEAD_BLOCK):
            low = zeros()
            if item(plan.twin_gains, code):
                low = load(q, (member, twin)) * gains * 2 - load(slopes, (member, code))
            store(slopes, (member, layout.coded + code), low)
    rotate_rows(layout, slopes, terms)
    a, b = _largest(slopes, 0, terms), _largest(slopes, 1, terms)
    unit = quad_largest(a, b, _largest(slopes, 2, terms), _largest(slopes, 3, terms)) * (1 / 127)
    store(units, 0, (add_quads(zeros()) + 1) / unit)  # the reciprocals, for the loop
    most = splat(0, np.int32)
    for at in range(0, terms, LANES):
        packed = pack_levels(
            load(slopes, (0, at)) * broadcast(units, 0),
            load(slopes, (1, at)) * broadcast(units, 1),
            load(slopes, (2, at)) * broadcast(units, 2),
            load(slopes, (3, at)) * broadcast(units, 3),
        )
        store(out.words, at, packed)
        largest_code = splat(WHOLE_CODES if at < layout.coded else LOW_BITS, np.int32)
        most = most + add_pairs(multiply_pairs(largest_code, packed))
    store(units, 0, unit)
    store(out.middles, 0, convert(add_quads(most), np.float32) * -0.5 * unit)


@inline
def _largest(slopes: Array, member: int, terms: int) -> Vec:
    sizes = splat(1e-30, np.float32)
    for at in range(0, terms, LANES):
        sizes = larger(absolute(load(slopes, (member, at))), sizes)
    return sizes
