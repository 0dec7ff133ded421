from typing import NamedTuple

import numpy as np
from numba import prange

from ..buffers import Selection, StoreBuffers
from ..layout import COVERAGE_UNIT, FIRST, GROUP, HISTORY, Layout
from .cells import Cells, as_array, cells_of, query_cells, sealed_groups, viewing
from .compile import helper, inline, threaded_kernel
from .simd import LANES, larger, largest, load, multiply_add, splat, store, total, view
from .vector_math import LOWEST, Array, exp2, first_lanes, zeros


class _Arrays(NamedTuple):
    """The fields of Selection that select uses."""

    visible: Array
    history: Array
    coverage: Array
    scores: Array
    weights: Array
    nearness: Array
    chosen: Array
    chosen_counts: Array
    called: Array
    called_counts: Array
    sealed_counts: Array


@viewing
def _arrays_of(selection: Selection) -> _Arrays:
    past, choice, call = selection.past, selection.choice, selection.call
    tensors = choice.visible, past.history, past.coverage, selection.estimate.scores
    lists = choice.pages, choice.counts, call.pages, call.counts, call.sealed_counts
    return _Arrays(*map(as_array, (*tensors, call.weights, call.nearness, *lists)))


def select(buffers: StoreBuffers, selection: Selection) -> None:
    rule = selection.rule.budget, selection.rule.stickiness
    _select(buffers.layout, cells_of(buffers), _arrays_of(selection), *rule)


@threaded_kernel
def _select(
    threads: int,
    layout: Layout,
    cells: Cells,
    arrays: _Arrays,
    budget: int,
    stickiness: float,
) -> None:
    for pool in prange(cells.lengths.size):
        row, head = divmod(np.int64(pool), cells.lengths.shape[1])
        _select_pool(layout, cells, arrays, budget, stickiness, row, head)


@helper
def _select_pool(
    layout: Layout,
    cells: Cells,
    arrays: _Arrays,
    budget: int,
    stickiness: float,
    row: int,
    head: int,
) -> None:
    tokens, history = arrays.chosen.shape[2], arrays.history[row, head]
    sealed = sealed_groups(cells.counts[row, cells.lengths[row, 0]]) * layout.group_pages
    best, nearness, visible = arrays.weights[row, head], arrays.nearness[row, head], arrays.visible
    best[:sealed], nearness[:sealed] = 0, 0
    weights, ranks = np.empty(sealed + LANES, np.float32), np.empty(sealed, np.float32)
    union = np.zeros(sealed, np.bool_)
    for token in range(tokens):
        count, chosen = query_cells(cells, row, token, tokens), arrays.chosen[row, head, token]
        pages, taken, left_out = sealed_groups(count) * layout.group_pages, 0, 0.0
        if 0 < budget < count:
            taken = (budget - count + sealed_groups(count) * GROUP) // layout.page
            _softmax_mass(arrays.scores[row, head, token], pages, weights)
            previous = 1 << (count - 1) % HISTORY
            for page in range(pages):
                ranks[page] = weights[page] * np.float32(
                    stickiness if history[page] & previous else 1
                )
            per_cut = np.float32(1) / max(
                _take_top(ranks[:pages], taken, chosen), np.float32(1e-30)
            )
            for page in range(pages):
                nearness[page] = max(nearness[page], min(weights[page] * per_cut, np.float32(1)))
            left_out = _sum(weights, pages)
            for page in chosen[:taken]:
                left_out -= weights[page]
        else:
            for page in range(pages):
                start = FIRST + page * layout.page
                if not visible.size or _any(
                    visible[row, head % visible.shape[1], token], start, start + layout.page
                ):
                    chosen[taken], weights[page] = page, 1
                    taken += 1
        arrays.chosen_counts[row, head, token] = taken
        if count:
            bit = 1 << count % HISTORY
            for page in range(pages):
                history[page] &= ~bit
            for page in chosen[:taken]:
                history[page] |= bit
                union[page], best[page], nearness[page] = True, max(best[page], weights[page]), 1
            share = 1 - left_out / arrays.scores.shape[3]
            arrays.coverage[row, head, 0] += np.int64(share * COVERAGE_UNIT)
            arrays.coverage[row, head, 1] += 1
    called = 0
    for page in range(sealed):
        if union[page]:
            arrays.called[row, head, called] = page
            called += 1
    arrays.called_counts[row, head], arrays.sealed_counts[row, head] = called, sealed


@helper
def _softmax_mass(scores: Array, pages: int, weights: Array) -> None:
    mass = np.full(pages + 1 + LANES, LOWEST, np.float32)
    weights[:] = 0
    for member in range(len(scores)):
        for page in range(pages):
            mass[page] = scores[member, page]
        mass[pages], mass[pages + 1 :] = scores[member, -1], LOWEST
        top, sums = splat(LOWEST, np.float32), zeros()
        for at in range(0, pages + 1, LANES):
            top = larger(load(mass, at), top)
        peak = largest(top)
        for at in range(0, pages + 1, LANES):
            store(mass, at, exp2(load(mass, at) - peak))
            sums = sums + load(mass, at)
        share = np.float32(1) / max(total(sums), np.float32(1))
        for at in range(0, pages, LANES):
            store(weights, at, multiply_add(load(mass, at), share, load(weights, at)))


@inline
def _take_top(ranks: Array, count: int, chosen: Array) -> float:
    """Lists the `count` highest in ascending order, the earlier of equals first; returns the cut.

    Floats >= 0 sort as their bits do, so the cut is found one bit at a time, by counting.
    """
    cut = np.int32(0)
    for bit in range(30, -1, -1):
        if _count_from(ranks, np.int32(cut | 1 << bit)) >= count:
            cut = np.int32(cut | 1 << bit)
    ties, taken = count - _count_from(ranks, np.int32(cut + 1)), 0
    for page in range(len(ranks)):
        bits = view(ranks[page], np.int32)
        if bits > cut or (bits == cut and ties > 0):
            chosen[taken] = page
            taken += 1
            ties -= bits == cut
    return view(cut, np.float32)


@inline
def _count_from(ranks: Array, bits: int) -> int:
    count = np.int32(0)
    for page in range(len(ranks)):
        count = np.int32(count + (view(ranks[page], np.int32) >= bits))
    return count


@inline
def _sum(values: Array, count: int) -> float:
    sums = zeros()
    for at in range(0, count, LANES):
        sums = sums + larger(first_lanes(load(values, at), count - at), 0)
    return total(sums)


@inline
def _any(flags: Array, start: int, end: int) -> bool:
    found = 0
    for at in range(start, end):
        found |= flags[at]
    return found != 0
