"""The mass of each page of some groups, from integer dot products on all their codes.

A stretch of groups goes through each stage together. Between stages, a group's `line` has a quad
for each of its terms, with a lane for each head of a block.
"""

import numpy as np

from ..layout import GROUP, Layout
from ..rule import MAX_QUADS
from .cells import HEAD_BLOCK
from .code_sums import STRETCH, best_of, cells_of_head, code_sums
from .compile import helper, inline
from .half import from_half
from .quads import add_quads, load_quad, pack_levels, quad_largest, quad_totals
from .simd import (
    LANES,
    Vec,
    absolute,
    add_pairs,
    broadcast,
    convert,
    evens,
    item,
    keep_loops_rolled,
    larger,
    load,
    memory,
    multiply_add,
    multiply_pairs,
    odds,
    prefetch,
    splat,
    store,
    view,
)
from .vector_math import Array, aligned_zeros, capped, exp2, log2, zeros

# A cell's logit is unit * (levels . codes) + offset. The group's best product gives its peak.
_UNIT, _PER_UNIT, _OFFSET, _BEST, _PEAK, _LINE = range(0, 6 * HEAD_BLOCK, HEAD_BLOCK)
_ONE_AS_BITS = (127 - 0.043) * 2**23  # a little less, which centres the rough error


@helper
def weigh_pages(
    layout: Layout,
    groups: Array,
    sketches: Array,
    q: Array,
    softcap: float,
    scores: Array,
) -> None:
    """`sketches` has the groups' addresses, and two stretches more. A mass may be 3% off."""
    keep_loops_rolled()
    codes_at = 4 * layout.width
    quads = np.empty(layout.width // 4, np.int32)
    for quad in range(len(quads)):
        quads[quad] = quad
    levels = np.empty((STRETCH, len(quads) * HEAD_BLOCK), np.int32)
    lines, cells = aligned_zeros((STRETCH, _LINE)), aligned_zeros((STRETCH, 2 * HEAD_BLOCK, GROUP))
    rough = layout.page == LANES and not softcap
    for first in range(0, len(groups), STRETCH):
        count, own = min(STRETCH, len(groups) - first), sketches[first:]
        for block in range(0, len(scores), HEAD_BLOCK):
            for slot in range(count):
                _find_units(memory(own[slot], np.uint16), q, block, lines[slot])
            for slot in range(count):
                _quantise(memory(own[slot], np.uint16), q, block, levels[slot], lines[slot])
            for slot in range(count):
                codes, ahead = own[slot] + codes_at, own[slot + STRETCH] + codes_at
                for at in range(ahead - codes_at, ahead, 64):
                    prefetch(at)
                _multiply(codes, ahead, quads, levels[slot], softcap, lines[slot], cells[slot])
            for slot in range(count):
                if rough:
                    _add_roughly(cells[slot], lines[slot])
                else:
                    _exponentiate(cells[slot], lines[slot], softcap)
                    _add_pages(layout, cells[slot])
            members = min(HEAD_BLOCK, len(scores) - block)
            for slot in range(count):
                start = groups[first + slot] * layout.group_pages
                _write_scores(layout, cells[slot], lines[slot], scores[block:], members, start)


@inline
def weigh_group(
    layout: Layout,
    cells: Array,
    terms: tuple[float, Vec],
    softcap: float,
    line: Array,
    scores: Array,
    start: int,
) -> None:
    """The last stages alone, for one group and block of heads. `terms` is the unit of `cells`, and
    each head's offset."""
    store(line, _UNIT, add_quads(zeros()) + terms[0])
    store(line, _OFFSET, terms[1])
    _find_peak(cells, line, softcap)
    if layout.page == LANES and not softcap:
        _add_roughly(cells, line)
    else:
        _exponentiate(cells, line, softcap)
        _add_pages(layout, cells)
    _write_scores(layout, cells, line, scores, min(HEAD_BLOCK, len(scores)), start)


@inline
def _find_units(header: Array, q: Array, block: int, line: Array) -> None:
    """The largest q * deviation is 127 units. The offset is the mean key's logit, so far."""
    width = q.shape[1]
    a = b = c = d = splat(1e-30, np.float32)
    for at in range(0, width, LANES):
        deviation = from_half(load(header, width + at))
        a = larger(absolute(load(q, (block, at)) * deviation), a)
        b = larger(absolute(load(q, (block + 1, at)) * deviation), b)
        c = larger(absolute(load(q, (block + 2, at)) * deviation), c)
        d = larger(absolute(load(q, (block + 3, at)) * deviation), d)
    unit = quad_largest(a, b, c, d) * (1 / 127)
    store(line, _UNIT, unit)
    store(line, _PER_UNIT, (add_quads(zeros()) + 1) / unit)
    store(line, _OFFSET, mean_logits(header, q, block))


@inline
def mean_logits(header: Array, q: Array, block: int) -> Vec:
    a = b = c = d = zeros()
    for at in range(0, q.shape[1], LANES):
        mean = from_half(load(header, at))
        a = multiply_add(load(q, (block, at)), mean, a)
        b = multiply_add(load(q, (block + 1, at)), mean, b)
        c = multiply_add(load(q, (block + 2, at)), mean, c)
        d = multiply_add(load(q, (block + 3, at)), mean, d)
    return quad_totals(a, b, c, d)


@inline
def _quantise(header: Array, q: Array, block: int, levels: Array, line: Array) -> None:
    """Rounds q * deviation to int8 levels, and moves the offset from codes of 1.5 to codes of 0."""
    width, sums = q.shape[1], view(splat(0, np.int32), np.int16)
    for at in range(0, width, LANES):
        deviation = from_half(load(header, width + at))
        packed = pack_levels(
            load(q, (block, at)) * deviation * broadcast(line, _PER_UNIT),
            load(q, (block + 1, at)) * deviation * broadcast(line, _PER_UNIT + 1),
            load(q, (block + 2, at)) * deviation * broadcast(line, _PER_UNIT + 2),
            load(q, (block + 3, at)) * deviation * broadcast(line, _PER_UNIT + 3),
        )
        store(levels, at, packed)
        sums = sums + multiply_pairs(splat(0x01010101, np.int32), packed)
    middle = convert(add_quads(add_pairs(sums)), np.float32) * -1.5
    store(line, _OFFSET, multiply_add(middle, load_quad(line, _UNIT), load_quad(line, _OFFSET)))


@inline
def _multiply(
    codes: int, ahead: int, quads: Array, levels: Array, softcap: float, line: Array, out: Array
) -> None:
    """Fills out[:HEAD_BLOCK] with levels . codes, and finds the peak. The other rows are spare."""
    for first in range(0, len(quads), MAX_QUADS):
        some, into = quads[first : first + MAX_QUADS], out[HEAD_BLOCK if first else 0 :]
        code_sums(codes, ahead, some, levels[first * HEAD_BLOCK :], into)
        for member in range(HEAD_BLOCK if first else 0):
            for at in range(0, GROUP, LANES):
                store(out, (member, at), load(out, (member, at)) + load(into, (member, at)))
    _find_peak(out, line, softcap)


@inline
def _find_peak(out: Array, line: Array, softcap: float) -> None:
    best = best_of(out)
    peak = multiply_add(best, load_quad(line, _UNIT), load_quad(line, _OFFSET))
    store(line, _BEST, best)
    store(line, _PEAK, capped(peak, softcap))


@inline
def _exponentiate(cells: Array, line: Array, softcap: float) -> None:
    """Leaves each cell's mass over the peak's."""
    for member in range(HEAD_BLOCK):
        unit, offset = broadcast(line, _UNIT + member), broadcast(line, _OFFSET + member)
        for at in range(0, GROUP, LANES):
            logits = capped(multiply_add(load(cells, (member, at)), unit, offset), softcap)
            store(cells, (member, at), exp2(logits - broadcast(line, _PEAK + member)))


@inline
def _add_pages(layout: Layout, masses: Array) -> None:
    """Leaves the pages' masses in row 0, head after head."""
    for member in range(HEAD_BLOCK):
        a, b, c, d = cells_of_head(masses, member)
        if layout.page == LANES:
            store(masses, (0, 4 * member), quad_totals(a, b, c, d))
            continue
        sums, cells = _neighbour_sums(_neighbour_sums(a, b), _neighbour_sums(c, d)), 4
        while cells < layout.page:
            sums, cells = _neighbour_sums(sums, sums), 2 * cells
        store(masses, (0, layout.group_pages * member), sums)


@inline
def _add_roughly(cells: Array, line: Array) -> None:
    """Both steps at once, for pages of LANES cells."""
    for member in range(HEAD_BLOCK):
        slope, best = broadcast(line, _UNIT + member) * 2.0**23, broadcast(line, _BEST + member)
        a, b, c, d = cells_of_head(cells, member)
        a, b = _rough_exp2(a - best, slope), _rough_exp2(b - best, slope)
        c, d = _rough_exp2(c - best, slope), _rough_exp2(d - best, slope)
        store(cells, (0, 4 * member), quad_totals(a, b, c, d))


@inline
def _rough_exp2(x: Vec, slope: Vec) -> Vec:
    """A float's bits are nearly a linear function of its logarithm. No result is subnormal, since
    some processors add those slowly."""
    bits = larger(multiply_add(x, slope, _ONE_AS_BITS), 2.0**23)
    return view(convert(bits, np.int32), np.float32)


@inline
def _write_scores(
    layout: Layout, masses: Array, line: Array, scores: Array, members: int, start: int
) -> None:
    """Fills one group's scores, from column `start` on."""
    pages = layout.group_pages
    for at in range(0, pages * HEAD_BLOCK, LANES):
        store(masses, (0, at), log2(load(masses, (0, at))))
    for member in range(members):
        peak = item(line, _PEAK + member)
        for page in range(0, pages & -4, 4):
            store(
                scores, (member, start + page), load_quad(masses, (0, pages * member + page)) + peak
            )
        for page in range(pages & -4, pages):
            scores[member, start + page] = masses[0, pages * member + page] + peak


@inline
def _neighbour_sums(a: Vec, b: Vec) -> Vec:
    return evens(a, b) + odds(a, b)
