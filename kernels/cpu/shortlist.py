"""The scan's first pass: every group's mass from half of its codes, and the heaviest groups."""

from typing import NamedTuple

import numpy as np
from numba import prange

from .. import rule
from ..buffers import Query, Selection, StoreBuffers
from ..layout import GROUP, Layout
from ..rule import BEST_CELLS, GRADE_SHIFT, GRADES, LOWEST_GRADE, SAMPLES, first_pass_quads
from .cells import (
    HEAD_BLOCK,
    Cells,
    Rows,
    arrays_of,
    cells_of,
    digest_address,
    load_queries,
    queries_of,
    query_cells,
    row_of,
    sealed_groups,
)
from .code_sums import STRETCH, best_of, code_sums
from .compile import helper, inline, threaded_kernel
from .half import from_half
from .page_masses import mean_logits
from .quads import pack_levels, quad_totals
from .ranking import as_rank, softmax_mass, take_top
from .simd import (
    LANES,
    Vec,
    item,
    keep_loops_rolled,
    larger,
    load,
    memory,
    multiply_add,
    prefetch,
    rounded,
    splat,
    square_root,
    store,
    total,
)
from .vector_math import Array, aligned_zeros, capped, exp2, log2, zeros
from .window_mass import weigh_window

listed_groups = inline(rule.listed_groups)


class Estimates(NamedTuple):
    scores: Array
    group_scores: Array
    shortlist: Array


class _Probe(NamedTuple):
    """What the first pass keeps of a query. Heads are padded to whole blocks."""

    q: Array  # [heads, width]
    quads: Array  # those that it reads, ascending
    levels: Array  # int32 [blocks, quads * HEAD_BLOCK]: int8 that follow q * the typical deviation
    middles: Array  # [blocks, LANES]: the sum that codes of 1.5 would give; the heads take turns
    per_length: Array  # likewise: 1 / the length of a head's levels


estimates_of = arrays_of(Estimates)


def shortlist(store: StoreBuffers, query: Query, selection: Selection) -> None:
    sizes = selection.rule.shortlist, first_pass_quads(store.layout.width)
    estimates = estimates_of(selection.estimate)
    cells = cells_of(store, selection.step)
    _shortlist(store.layout, cells, *queries_of(query), *sizes, estimates)


@threaded_kernel
def _shortlist(
    threads: int,
    layout: Layout,
    cells: Cells,
    q: Rows,
    scale: float,
    softcap: float,
    shortest: int,
    quads: int,
    out: Estimates,
) -> None:
    for thread in prange(threads):
        share = np.int64(thread), threads
        _estimate_share(share, layout, cells, q, scale, softcap, shortest, quads, out.group_scores)
    for thread in prange(threads):
        for query in range(np.int64(thread), out.shortlist[..., 0].size, threads):
            _list_heaviest(layout, cells, shortest, out, query)


@helper
def _estimate_share(
    share: tuple[int, int],
    layout: Layout,
    cells: Cells,
    q: Rows,
    scale: float,
    softcap: float,
    shortest: int,
    quads: int,
    scores: Array,
) -> None:
    """Threads split the context, so they are all busy whatever the number of heads."""
    keep_loops_rolled()
    thread, threads = share
    batch, heads, tokens, members, _ = scores.shape
    queries = aligned_zeros((heads, -(-members // HEAD_BLOCK) * HEAD_BLOCK, layout.width))
    lines, sums = aligned_zeros((3, STRETCH * HEAD_BLOCK)), aligned_zeros((HEAD_BLOCK, GROUP))
    sketches = np.empty(2 * STRETCH, np.int64)
    for entry, token in np.ndindex(batch, tokens):
        row, count = row_of(cells, entry), query_cells(cells, entry, token)
        groups, probes = sealed_groups(count), []
        if listed_groups(shortest, groups) == groups:
            continue
        for head, own in enumerate(queries):
            load_queries(q, scale, entry, head * members, token, (members, layout.head_dim), own)
            if head % threads == thread:
                weigh_window(cells, row, head, count, own, softcap, scores[entry, head, token])
            probes.append(_make_probe(layout, cells.table, row, head, groups, own, quads))
        start, end = groups * thread // threads, groups * (thread + 1) // threads
        for first in range(start, end, STRETCH):
            for head in range(heads):  # a group's heads are neighbours in memory
                for at in range(2 * STRETCH):
                    group = min(first + at, groups - 1)
                    digest = digest_address(layout, cells.table, row, head, group)
                    sketches[at] = digest + layout.sketch_at
                out = scores[entry, head, token]
                _estimate(sketches, probes[head], softcap, lines, sums, out, first, end)


@helper
def _make_probe(
    layout: Layout, table: Array, row: int, head: int, groups: int, q: Array, count: int
) -> _Probe:
    """Picks the quads in which the logits vary most, by q^2 * deviation^2."""
    keep_loops_rolled()
    width = layout.width
    variances, spreads = np.zeros(width, np.float32), np.zeros(width, np.float32)
    for sample in range(SAMPLES):
        digest = digest_address(layout, table, row, head, sample * groups // SAMPLES)
        for at in range(0, width, LANES):
            deviation = from_half(load(memory(digest + layout.sketch_at, np.uint16), width + at))
            store(variances, at, load(variances, at) + deviation * deviation * (1 / SAMPLES))
    for member in range(len(q)):
        for at in range(0, width, LANES):
            spread = load(q, (member, at)) * load(q, (member, at)) * load(variances, at)
            store(spreads, at, load(spreads, at) + larger(spread, 0))  # a NaN has no say
    ranks, quads = np.empty(width // 4, np.int32), np.empty(count, np.int32)
    for at in range(0, width, 4):
        ranks[at // 4] = as_rank(spreads[at] + spreads[at + 1] + spreads[at + 2] + spreads[at + 3])
    take_top(ranks, count, 30, quads)

    slopes, blocks = np.empty((len(q), 4 * count), np.float32), len(q) // HEAD_BLOCK
    middles, per_length = np.empty((2, blocks, LANES), np.float32)
    for member, own in enumerate(slopes):
        peak = np.float32(1e-30)
        for at in range(4 * count):
            channel = 4 * quads[at >> 2] + (at & 3)
            own[at] = q[member, channel] * np.sqrt(variances[channel])
            peak = max(peak, abs(own[at]))
        sums = squares = zeros()
        for at in range(0, 4 * count, LANES):
            level = rounded(load(own, at) * (127 / peak))
            store(own, at, level)
            sums, squares = sums + level, squares + level * level
        for lane in range(member & 3, LANES, HEAD_BLOCK):
            middles[member >> 2, lane] = 1.5 * total(sums)
            per_length[member >> 2, lane] = 1 / np.sqrt(max(total(squares), 1))
    levels = np.empty((blocks, count * HEAD_BLOCK), np.int32)
    for block in range(blocks):
        four = slopes[block * HEAD_BLOCK :]
        for at in range(0, 4 * count, LANES):
            a, b = load(four, (0, at)), load(four, (1, at))
            store(levels, (block, at), pack_levels(a, b, load(four, (2, at)), load(four, (3, at))))
    return _Probe(q, quads, levels, middles, per_length)


@inline
def _estimate(
    sketches: Array,
    probe: _Probe,
    softcap: float,
    lines: Array,
    sums: Array,
    out: Array,
    first: int,
    end: int,
) -> None:
    """Fills a stretch of out[:, first:end]. `sketches` has its addresses, and the next one's."""
    q, quads, codes_at = probe.q, probe.quads, 4 * probe.q.shape[1]
    for block, levels in enumerate(probe.levels):
        head = block * HEAD_BLOCK
        for slot in range(STRETCH):
            header, ahead = memory(sketches[slot], np.uint16), sketches[slot + STRETCH]
            store(lines, (0, 4 * slot), mean_logits(header, q, head))
            store(lines, (1, 4 * slot), _variances(header, ahead, q, head))
            code_sums(sketches[slot] + codes_at, ahead + codes_at, quads, levels, sums)
            store(lines, (2, 4 * slot), best_of(sums))
        middle, per_length = load(probe.middles, (block, 0)), load(probe.per_length, (block, 0))
        for at in range(0, STRETCH * HEAD_BLOCK, LANES):
            centre, deviation = load(lines, (0, at)), square_root(load(lines, (1, at)))
            standing = larger(load(lines, (2, at)) - middle, 0) * per_length
            best = capped(multiply_add(standing, deviation, centre), softcap)
            mass = multiply_add(
                exp2(capped(centre, softcap) - best), GROUP - BEST_CELLS, BEST_CELLS
            )
            store(lines, (0, at), best + log2(mass))
        for lane in range(min(HEAD_BLOCK, len(out) - head)):
            scores = out[head + lane, first:]
            for slot in range(min(STRETCH, end - first)):
                scores[slot] = item(lines, (0, 4 * slot + lane))


@inline
def _variances(header: Array, ahead: int, q: Array, head: int) -> Vec:
    """Those of a group's logits, for a block of heads."""
    a = b = c = d = zeros()
    for at in range(0, q.shape[1], LANES):
        prefetch(ahead + 4 * at)
        deviation = from_half(load(header, q.shape[1] + at))
        a = _add_square(a, load(q, (head, at)) * deviation)
        b = _add_square(b, load(q, (head + 1, at)) * deviation)
        c = _add_square(c, load(q, (head + 2, at)) * deviation)
        d = _add_square(d, load(q, (head + 3, at)) * deviation)
    return quad_totals(a, b, c, d)


@inline
def _add_square(sums: Vec, slope: Vec) -> Vec:
    return multiply_add(slope, slope, sums)


@helper
def _list_heaviest(layout: Layout, cells: Cells, shortest: int, out: Estimates, query: int) -> None:
    """Also shares each group's rough mass among its pages, where the second pass may replace it."""
    _, heads, tokens, members, _ = out.scores.shape
    entry, head, token = query // (heads * tokens), query // tokens % heads, query % tokens
    groups = sealed_groups(query_cells(cells, entry, token))
    listed = listed_groups(shortest, groups)
    if listed == groups:
        return
    rough, scores = out.group_scores[entry, head, token], out.scores[entry, head, token]
    weights, grades = np.empty(groups + LANES, np.float32), np.empty(groups, np.int32)
    softmax_mass(rough, groups, weights)
    for group in range(groups):
        grade = (as_rank(weights[group]) >> GRADE_SHIFT) - LOWEST_GRADE
        grades[group] = min(max(grade, 0), GRADES - 1)
    take_top(grades, listed, 7, out.shortlist[entry, head, token])
    for member in range(members):
        _share_out(rough[member], groups, layout.group_pages, scores[member])


@helper
def _share_out(rough: Array, groups: int, pages: int, scores: Array) -> None:
    """Each group writes a whole vector, and the next replaces what went too far."""
    share, whole = np.float32(np.log2(pages)), groups - LANES // pages
    for group in range(whole):
        store(scores, group * pages, splat(rough[group] - share, np.float32))
    for page in range(whole * pages, groups * pages):
        scores[page] = rough[page // pages] - share
