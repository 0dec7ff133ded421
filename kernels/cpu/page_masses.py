"""The mass of each page of some groups, from integer dot products on all their codes."""

from operator import add

import numpy as np

from ..layout import GROUP, Layout
from ..rule import MAX_QUADS
from .cells import HEAD_BLOCK
from .code_sums import STRETCH, Four, best_of, code_sums, store_levels
from .compile import helper, inline
from .half import from_half
from .lanes import copy_quad, four_largest, four_totals
from .simd import (
    LANES,
    Vec,
    absolute,
    broadcast,
    evens,
    halves,
    keep_loops_rolled,
    larger,
    load,
    memory,
    multiply_add,
    odds,
    prefetch,
    splat,
    store,
)
from .vector_math import Array, aligned_zeros, capped, exp2, log2, zeros


@helper
def weigh_pages(
    layout: Layout, groups: Array, sketches: Array, q: Array, softcap: float, scores: Array
) -> None:
    """`sketches` has the groups' addresses, and two stretches more."""
    keep_loops_rolled()
    codes_at = 4 * layout.width
    quads = np.empty(layout.width // 4, np.int32)
    for quad in range(len(quads)):
        quads[quad] = quad
    levels = np.empty((STRETCH, HEAD_BLOCK, len(quads)), np.int32)
    lines = aligned_zeros((STRETCH, 3, LANES))  # what each stage leaves, four lanes a head
    logits = aligned_zeros((STRETCH, HEAD_BLOCK, GROUP))
    for first in range(0, len(groups), STRETCH):
        count = min(STRETCH, len(groups) - first)
        for block in range(0, len(scores), HEAD_BLOCK):
            for slot in range(count):
                header, ahead = (
                    memory(sketches[first + slot], np.uint16),
                    sketches[first + slot + STRETCH],
                )
                _find_units(header, ahead, q, block, lines[slot])
            for slot in range(count):
                header = memory(sketches[first + slot], np.uint16)
                _quantise(header, q, block, levels[slot], lines[slot])
            for slot in range(count):
                codes, ahead = sketches[first + slot] + codes_at, sketches[first + slot + STRETCH]
                _logits(
                    codes, ahead + codes_at, quads, levels[slot], softcap, lines[slot], logits[slot]
                )
            for slot in range(count):
                _exponentiate(logits[slot], lines[slot])
            members = min(HEAD_BLOCK, len(scores) - block)
            for slot in range(count):
                start = groups[first + slot] * layout.group_pages
                _sum_pages(layout, logits[slot], lines[slot], scores[block:], members, start)


@inline
def _find_units(header: Array, ahead: int, q: Array, block: int, line: Array) -> None:
    """line[0]: the logit of a level, such that the largest q * deviation is 127 of them."""
    width = q.shape[1]
    a = b = c = d = splat(1e-30, np.float32)
    for at in range(0, width, LANES):
        prefetch(ahead + 4 * at)
        deviation = from_half(load(header, width + at))
        a = larger(absolute(load(q, (block, at)) * deviation), a)
        b = larger(absolute(load(q, (block + 1, at)) * deviation), b)
        c = larger(absolute(load(q, (block + 2, at)) * deviation), c)
        d = larger(absolute(load(q, (block + 3, at)) * deviation), d)
    unit = four_largest(a, b, c, d) * (1 / 127)
    store(line, (0, 0), unit)
    store(line, (2, 0), splat(1, np.float32) / unit)


@inline
def _quantise(header: Array, q: Array, block: int, levels: Array, line: Array) -> None:
    """Rounds q * deviation to int8 levels. A logit is then line[0] * (levels . codes) + line[1]."""
    a = _quantise_head(header, q, block, 0, levels, line)
    b = _quantise_head(header, q, block, 1, levels, line)
    c = _quantise_head(header, q, block, 2, levels, line)
    d = _quantise_head(header, q, block, 3, levels, line)
    store(line, (1, 0), four_totals(a, b, c, d))


@inline
def _quantise_head(
    header: Array, q: Array, block: int, member: int, levels: Array, line: Array
) -> Vec:
    width, per_unit = q.shape[1], broadcast(line, (2, 4 * member))
    centre = level_sum = zeros()
    for at in range(0, width, LANES):
        query = load(q, (block + member, at))
        slope = query * from_half(load(header, width + at))
        level_sum = level_sum + store_levels(levels, member, at, slope * per_unit)
        centre = multiply_add(query, from_half(load(header, at)), centre)
    return multiply_add(level_sum, broadcast(line, (0, 4 * member)) * -1.5, centre)


@inline
def _logits(
    codes: int, ahead: int, quads: Array, levels: Array, softcap: float, line: Array, out: Array
) -> None:
    """Fills out[HEAD_BLOCK, GROUP], and line[2] with each head's largest."""
    for first in range(0, len(quads), MAX_QUADS):
        sums = code_sums(codes, ahead, quads, first, min(first + MAX_QUADS, len(quads)), levels)
        _accumulate(out, 0, sums[0], line, first)
        _accumulate(out, 1, sums[1], line, first)
        _accumulate(out, 2, sums[2], line, first)
        _accumulate(out, 3, sums[3], line, first)
    for member in range(HEAD_BLOCK if softcap else 0):
        cap_all(out[member], softcap)
    store(line, (2, 0), best_of((_cells(out, 0), _cells(out, 1), _cells(out, 2), _cells(out, 3))))


@inline
def _accumulate(logits: Array, member: int, sums: Four, line: Array, first: int) -> None:
    unit, offset = broadcast(line, (0, 4 * member)), broadcast(line, (1, 4 * member))
    a, b, c, d = _cells(logits, member) if first else (offset, offset, offset, offset)
    store(logits, (member, 0), multiply_add(sums[0], unit, a))
    store(logits, (member, LANES), multiply_add(sums[1], unit, b))
    store(logits, (member, 2 * LANES), multiply_add(sums[2], unit, c))
    store(logits, (member, 3 * LANES), multiply_add(sums[3], unit, d))


@inline
def _cells(values: Array, member: int) -> Four:
    a, b = load(values, (member, 0)), load(values, (member, LANES))
    return a, b, load(values, (member, 2 * LANES)), load(values, (member, 3 * LANES))


@inline
def cap_all(logits: Array, softcap: float) -> None:
    for at in range(0, len(logits), LANES):
        store(logits, at, capped(load(logits, at), softcap))


@inline
def _exponentiate(logits: Array, line: Array) -> None:
    for member in range(HEAD_BLOCK):
        peak = broadcast(line, (2, 4 * member))
        a, b, c, d = _cells(logits, member)
        store(logits, (member, 0), exp2(a - peak))
        store(logits, (member, LANES), exp2(b - peak))
        store(logits, (member, 2 * LANES), exp2(c - peak))
        store(logits, (member, 3 * LANES), exp2(d - peak))


@inline
def _sum_pages(
    layout: Layout, masses: Array, line: Array, scores: Array, members: int, start: int
) -> None:
    """Fills one group's scores, from column `start` on. A cell's mass is masses * 2^line[2]."""
    if layout.page == LANES:  # four pages of four heads make one vector
        left = _neighbour_sums(_quarter_sums(masses, 0), _quarter_sums(masses, 1))
        right = _neighbour_sums(_quarter_sums(masses, 2), _quarter_sums(masses, 3))
        store(line, (0, 0), load(line, (2, 0)) + log2(_neighbour_sums(left, right)))
        target = np.int64(scores.ctypes.data) + 4 * start
        for member in range(members):
            copy_quad(np.int64(line.ctypes.data) + 16 * member, target + member * scores.strides[0])
        return
    for member in range(members):
        a, b, c, d = _cells(masses, member)
        sums, cells = _neighbour_sums(_neighbour_sums(a, b), _neighbour_sums(c, d)), 4
        while cells < layout.page:
            sums, cells = _neighbour_sums(sums, sums), 2 * cells
        store(line, (0, 0), broadcast(line, (2, 4 * member)) + log2(sums))
        for page in range(layout.group_pages):
            scores[member, start + page] = line[0, page]


@inline
def _quarter_sums(masses: Array, member: int) -> Vec:
    """Four partial sums for each page of 16."""
    a, b, c, d = _cells(masses, member)
    return _neighbour_sums(add(*halves(a, b, 8)), add(*halves(c, d, 8)))


@inline
def _neighbour_sums(a: Vec, b: Vec) -> Vec:
    return evens(a, b) + odds(a, b)
