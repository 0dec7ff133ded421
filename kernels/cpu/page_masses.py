"""The mass of each page of some groups, from integer dot products on all their codes.

A stretch of groups with one plan goes through each stage together. Between stages, a group's `line`
has a quad for each of its figures, with a lane for each head of a block.
"""

import numpy as np

from ..layout import GROUP, LOW_BITS, WHOLE_CODES, Layout
from .cells import HEAD_BLOCK
from .code_sums import MAX_QUADS, best_of, cells_of_head, code_sums
from .compile import helper, inline
from .half import from_half
from .levels import blank_levels, round_levels
from .plan import blank_plan, plans_differ, read_plan
from .quads import load_quad, quad_totals
from .simd import (
    LANES,
    Vec,
    broadcast,
    convert,
    evens,
    item,
    keep_loops_rolled,
    larger,
    load,
    memory,
    multiply_add,
    odds,
    prefetch,
    store,
    view,
)
from .sketch import read_cell_scales
from .vector_math import Array, aligned_zeros, capped, exp2, log2, zeros

STRETCH = 16  # groups that go through each stage together, and are prefetched as far ahead
# A cell's logit is its product plus the mean key's. The group's best product gives its peak.
_OFFSET, _BEST, _PEAK, _LINE = range(0, 4 * HEAD_BLOCK, HEAD_BLOCK)
_ONE_AS_BITS = (127 - 0.043) * 2**23  # a little less, which centres the rough error


@helper
def weigh_pages(
    layout: Layout, first_group: int, sketches: Array, q: Array, softcap: float, scores: Array
) -> None:
    """`sketches` has the addresses of consecutive groups, and of a stretch more, which is only
    prefetched. A mass may be 3% off."""
    keep_loops_rolled()
    plan, levels, groups = blank_plan(layout), blank_levels(layout), len(sketches) - STRETCH
    lines, cells = aligned_zeros((STRETCH, _LINE)), aligned_zeros((STRETCH, 2 * HEAD_BLOCK, GROUP))
    third = (layout.digest_bytes - layout.sketch_at + 191) // 192 * 64
    first = terms = 0
    while first < groups:
        count, own = 1, sketches[first:]
        while count < min(STRETCH, groups - first) and not plans_differ(layout, own[0], own[count]):
            count += 1
        replanned = not first or plans_differ(layout, own[0], sketches[first - 1])
        if replanned:
            terms = read_plan(layout, own[0], plan)
        for head in range(0, len(q), HEAD_BLOCK):
            if replanned or len(q) > HEAD_BLOCK:
                round_levels(layout, q[head:], plan, terms, levels)
            for slot in range(count):
                _prefetch(own[slot + STRETCH], third)
                _multiply(layout, own[slot], terms, levels.words, cells[slot])
                _prefetch(own[slot + STRETCH] + third, third)
                _scale(layout, own[slot], levels.units, levels.middles, cells[slot])
            for slot in range(count):
                offsets = _mean_logits(memory(own[slot], np.uint16), q, head)
                _find_peak(cells[slot], offsets, softcap, lines[slot])
            for slot in range(count):
                _prefetch(own[slot + STRETCH] + 2 * third, third)
                if layout.page == LANES and not softcap:
                    _add_roughly(cells[slot], lines[slot])
                else:
                    _exponentiate(cells[slot], lines[slot], softcap)
                    _add_pages(layout, cells[slot])
            members = min(HEAD_BLOCK, len(scores) - head)
            for slot in range(count):
                start = (first_group + first + slot) * layout.group_pages
                _write_scores(layout, cells[slot], lines[slot], scores[head:], members, start)
        first += count


@inline
def _prefetch(address: int, size: int) -> None:
    for at in range(0, size, 64):
        prefetch(address + at)


@inline
def _mean_logits(header: Array, q: Array, block: int) -> Vec:
    a = b = c = d = zeros()
    for at in range(0, q.shape[1], LANES):
        mean = from_half(load(header, at))
        a = multiply_add(load(q, (block, at)), mean, a)
        b = multiply_add(load(q, (block + 1, at)), mean, b)
        c = multiply_add(load(q, (block + 2, at)), mean, c)
        d = multiply_add(load(q, (block + 3, at)), mean, d)
    return quad_totals(a, b, c, d)


@inline
def _multiply(layout: Layout, sketch: int, terms: int, levels: Array, out: Array) -> None:
    """Fills out[:HEAD_BLOCK] with levels . terms. The other rows are spare."""
    words, quads, first = memory(sketch + layout.sketch_codes_at, np.int32), layout.coded // 4, 0
    while first < terms // 4:
        quad, mask = (first, WHOLE_CODES) if first < quads else (first - quads, LOW_BITS)
        count, into = min(quads - quad, MAX_QUADS), out[HEAD_BLOCK if first else 0 :]
        code_sums(words[LANES * quad :], count, mask, levels[first * HEAD_BLOCK :], into)
        for member in range(HEAD_BLOCK if first else 0):
            for at in range(0, GROUP, LANES):
                store(out, (member, at), load(out, (member, at)) + load(into, (member, at)))
        first += count


@inline
def _scale(layout: Layout, sketch: int, units: Array, middles: Array, cells: Array) -> None:
    """The sums become the queries' products with the cells' gaps."""
    a, b = read_cell_scales(layout, sketch, 0), read_cell_scales(layout, sketch, LANES)
    c, d = read_cell_scales(layout, sketch, 2 * LANES), read_cell_scales(layout, sketch, 3 * LANES)
    for member in range(HEAD_BLOCK):
        unit, middle = broadcast(units, member), broadcast(middles, member)
        w, x, y, z = cells_of_head(cells, member)
        store(cells, (member, 0), multiply_add(w, unit, middle) * a)
        store(cells, (member, LANES), multiply_add(x, unit, middle) * b)
        store(cells, (member, 2 * LANES), multiply_add(y, unit, middle) * c)
        store(cells, (member, 3 * LANES), multiply_add(z, unit, middle) * d)


@inline
def _find_peak(cells: Array, offsets: Vec, softcap: float, line: Array) -> None:
    best = best_of(cells)
    store(line, _OFFSET, offsets)
    store(line, _BEST, best)
    store(line, _PEAK, capped(best + offsets, softcap))


@inline
def _exponentiate(cells: Array, line: Array, softcap: float) -> None:
    """Leaves each cell's mass over the peak's."""
    for member in range(HEAD_BLOCK):
        for at in range(0, GROUP, LANES):
            logits = capped(load(cells, (member, at)) + broadcast(line, _OFFSET + member), softcap)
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
        best = broadcast(line, _BEST + member)
        a, b, c, d = cells_of_head(cells, member)
        a, b = _rough_exp2(a - best), _rough_exp2(b - best)
        c, d = _rough_exp2(c - best), _rough_exp2(d - best)
        store(cells, (0, 4 * member), quad_totals(a, b, c, d))


@inline
def _rough_exp2(x: Vec) -> Vec:
    """A float's bits are nearly a linear function of its logarithm. No result is subnormal, since
    some processors add those slowly."""
    bits = larger(multiply_add(x, 2.0**23, _ONE_AS_BITS), 2.0**23)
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
