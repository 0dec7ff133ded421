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
from .code_sums import STRETCH, best_of, code_sums, store_levels
from .compile import helper, inline, threaded_kernel
from .half import from_half
from .lanes import four_totals, square_root
from .ranking import as_rank, softmax_mass, take_top
from .simd import (
    LANES,
    Vec,
    keep_loops_rolled,
    larger,
    load,
    memory,
    multiply_add,
    prefetch,
    splat,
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
    levels: Array  # int32 [heads, quads]: four int8 that follow q * the typical deviation
    middles: Array  # [4 * heads]: the sum that codes of 1.5 would give, four times for each head
    per_length: Array  # [4 * heads]: 1 / the length of its levels, likewise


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
    lines, sketches = aligned_zeros((STRETCH, 3, LANES)), np.empty(2 * STRETCH, np.int64)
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
                _estimate(sketches, probes[head], softcap, lines, out, first, end)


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

    levels, slopes = np.empty((len(q), count), np.int32), np.empty(4 * count, np.float32)
    middles, per_length = np.empty(4 * len(q), np.float32), np.empty(4 * len(q), np.float32)
    for member in range(len(q)):
        peak = np.float32(1e-30)
        for at in range(4 * count):
            channel = 4 * quads[at >> 2] + (at & 3)
            slopes[at] = q[member, channel] * np.sqrt(variances[channel])
            peak = max(peak, abs(slopes[at]))
        sums = squares = zeros()
        for at in range(0, 4 * count, LANES):
            level = store_levels(levels, member, at, load(slopes, at) * (127 / peak))
            sums, squares = sums + level, squares + level * level
        for at in range(4 * member, 4 * member + 4):
            middles[at], per_length[at] = 1.5 * total(sums), 1 / np.sqrt(max(total(squares), 1))
    return _Probe(q, quads, levels, middles, per_length)


@inline
def _estimate(
    sketches: Array, probe: _Probe, softcap: float, lines: Array, out: Array, first: int, end: int
) -> None:
    """Fills a stretch of out[:, first:end]. `sketches` has its addresses, and the next one's."""
    q, quads, codes_at = probe.q, probe.quads, 4 * probe.q.shape[1]
    for block in range(0, len(out), HEAD_BLOCK):
        levels = probe.levels[block:]
        for slot in range(STRETCH):
            sketch, ahead = sketches[slot], sketches[slot + STRETCH]
            centre, variance = _moments(memory(sketch, np.uint16), ahead, q, block)
            sums = code_sums(sketch + codes_at, ahead + codes_at, quads, 0, len(quads), levels)
            store(lines, (slot, 0, 0), centre)
            store(lines, (slot, 1, 0), variance)
            store(lines, (slot, 2, 0), best_of(sums))
        middle, per_length = load(probe.middles, 4 * block), load(probe.per_length, 4 * block)
        for slot in range(STRETCH):
            centre, deviation = load(lines, (slot, 0, 0)), square_root(load(lines, (slot, 1, 0)))
            standing = larger(load(lines, (slot, 2, 0)) - middle, 0) * per_length
            best = capped(multiply_add(standing, deviation, centre), softcap)
            store(lines, (slot, 1, 0), exp2(capped(centre, softcap) - best))
            store(lines, (slot, 2, 0), best)
        for slot in range(STRETCH):
            mass = multiply_add(load(lines, (slot, 1, 0)), GROUP - BEST_CELLS, BEST_CELLS)
            store(lines, (slot, 0, 0), load(lines, (slot, 2, 0)) + log2(mass))
        for member in range(block, min(block + HEAD_BLOCK, len(out))):
            scores = out[member, first:]
            for slot in range(min(STRETCH, end - first)):
                scores[slot] = lines[slot, 0, np.uint64(4 * (member - block))]


@inline
def _moments(header: Array, ahead: int, q: Array, block: int) -> tuple[Vec, Vec]:
    """The mean and variance of a group's logits for a block of heads, each head in four lanes."""
    a = b = c = d = (zeros(), zeros())
    for at in range(0, q.shape[1], LANES):
        prefetch(ahead + 4 * at)
        mean, deviation = from_half(load(header, at)), from_half(load(header, q.shape[1] + at))
        a = _add_moments(a, load(q, (block, at)), mean, deviation)
        b = _add_moments(b, load(q, (block + 1, at)), mean, deviation)
        c = _add_moments(c, load(q, (block + 2, at)), mean, deviation)
        d = _add_moments(d, load(q, (block + 3, at)), mean, deviation)
    return four_totals(a[0], b[0], c[0], d[0]), four_totals(a[1], b[1], c[1], d[1])


@inline
def _add_moments(sums: tuple[Vec, Vec], q: Vec, mean: Vec, deviation: Vec) -> tuple[Vec, Vec]:
    slope = q * deviation
    return multiply_add(q, mean, sums[0]), multiply_add(slope, slope, sums[1])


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
