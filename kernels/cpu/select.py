from typing import NamedTuple

import numpy as np
from numba import prange

from .. import rule as rules
from ..buffers import Selection, StoreBuffers
from ..layout import COVERAGE_UNIT, FIRST, HISTORY, Layout
from ..rule import CALM_SPREAD, LEVEL_STEPS, MAX_DOUBT, MAX_FACTOR, PROBES, Rule
from .cells import (
    Cells,
    as_array,
    cells_after,
    cells_of,
    query_cells,
    row_of,
    sealed_groups,
    viewing,
)
from .compile import helper, inline, threaded_kernel
from .ranking import as_rank, count_from, fill, list_from, softmax_mass, take_top
from .simd import LANES, at_least, larger, load, smaller, splat, store, total, view, where
from .vector_math import Array, first_lanes, log2, zeros

draw, most_pages = inline(rules.draw), inline(rules.most_pages)
share_floor, emphasis_rate = inline(rules.share_floor), inline(rules.emphasis_rate)


class _Arrays(NamedTuple):
    """The fields of Selection that select uses."""

    visible: Array
    history: Array
    coverage: Array
    scores: Array
    weights: Array
    nearness: Array
    chosen: Array
    boosts: Array
    chosen_counts: Array
    called: Array
    called_counts: Array
    sealed_counts: Array


@viewing
def _arrays_of(selection: Selection) -> _Arrays:
    past, choice, call = selection.past, selection.choice, selection.call
    tensors = choice.visible, past.history, past.coverage, selection.estimate.scores
    lists = choice.pages, choice.boosts, choice.counts, call.pages, call.counts, call.sealed_counts
    return _Arrays(*map(as_array, (*tensors, call.weights, call.nearness, *lists)))


def select(buffers: StoreBuffers, selection: Selection) -> None:
    _select(
        buffers.layout, cells_of(buffers, selection.step), _arrays_of(selection), selection.rule
    )


@threaded_kernel
def _select(threads: int, layout: Layout, cells: Cells, arrays: _Arrays, rule: Rule) -> None:
    for thread in prange(threads):  # pools are dealt in turn, so long rows are shared out too
        for pool in range(np.int64(thread), arrays.called_counts.size, threads):
            entry, head = divmod(pool, arrays.called_counts.shape[1])
            _select_pool(layout, cells, arrays, rule, entry, head)


@helper
def _select_pool(
    layout: Layout, cells: Cells, arrays: _Arrays, rule: Rule, entry: int, head: int
) -> None:
    """Queries go in turn, since each sticks to the one before."""
    tokens, members = arrays.scores.shape[2:4]
    row, sealed = (
        row_of(cells, entry),
        sealed_groups(cells_after(cells, entry)) * layout.group_pages,
    )
    history, best = arrays.history[row, head, :sealed], arrays.weights[entry, head, :sealed]
    nearness, visible = arrays.nearness[entry, head, : sealed * rule.nearness], arrays.visible
    fill(best, 0)
    fill(nearness, 0)
    weights, ranks = np.empty(sealed + LANES, np.float32), np.empty(sealed, np.int32)
    union = np.zeros(sealed, np.int32)
    drawn = np.empty(sealed, np.float32)
    for token in range(tokens):
        count, chosen = query_cells(cells, entry, token), arrays.chosen[entry, head, token]
        pages, taken, left_out = sealed_groups(count) * layout.group_pages, 0, 0.0
        boosts = arrays.boosts[entry, head, token]
        if 0 < rule.budget < count:
            scores, floor = arrays.scores[entry, head, token], share_floor(rule.floor, pages)
            softmax_mass(scores, pages, weights)
            rate = np.float32(emphasis_rate(pages, members))
            _divide_by_draws(weights, rate, rule.first_head + head, drawn[:pages])
            floor /= _doubt(scores, pages)
            _rank(drawn, history, (count - 1) % HISTORY, rule.stickiness, ranks[:pages])
            most = most_pages(rule.budget, count, sealed_groups(count), layout.page)
            above = count_from(ranks[:pages], as_rank(members * floor))
            taken = min(max(above, rule.least), most)
            cut = view(take_top(ranks[:pages], taken, 30, chosen), np.float32)
            _note_nearness(drawn, cut, nearness[:pages])
            left_out = _sum(weights, pages)
            for page in chosen[:taken]:
                left_out -= weights[page]
            _boost(weights, rate, chosen[:taken], max(left_out, 0.0), cut, boosts)
        else:
            for page in range(pages):
                start, marked = FIRST + page * layout.page, head % max(visible.shape[1], 1)
                if not visible.size or _any(
                    visible[entry, marked, token], start, start + layout.page
                ):
                    chosen[taken], boosts[taken], weights[page] = page, 0, 1
                    taken += 1
        arrays.chosen_counts[entry, head, token] = taken
        if count:
            bit = 1 << count % HISTORY
            _clear(history[:pages], bit)
            for page in chosen[:taken]:
                history[page] |= bit
                union[page], best[page] = 1, max(best[page], weights[page])
                if rule.nearness:
                    nearness[page] = 1
            arrays.coverage[row, head, 0] += np.int64((1 - left_out / members) * COVERAGE_UNIT)
            arrays.coverage[row, head, 1] += 1
    arrays.called_counts[entry, head] = list_from(union, np.int32(1), arrays.called[entry, head])
    arrays.sealed_counts[entry, head] = sealed


@helper
def _doubt(scores: Array, pages: int) -> float:
    """The mean over the heads. One with a NaN has the least."""
    probed, doubts = np.empty(PROBES, np.float32), 0.0
    for own in scores:
        for probe in range(PROBES):
            probed[probe] = own[np.uint64(probe * pages // PROBES)]
        sums = squares = zeros()
        for at in range(0, PROBES, LANES):
            offset = load(probed, at) - own[0]  # small, so that the squares keep their digits
            sums, squares = sums + offset, squares + offset * offset
        variance = total(squares) / PROBES - (total(sums) / PROBES) ** 2
        doubt = (variance / CALM_SPREAD**2) ** 4
        doubts += min(doubt, MAX_DOUBT) if doubt > 1 else 1
    return doubts / len(scores)


@helper
def _divide_by_draws(weights: Array, rate: float, head: int, drawn: Array) -> None:
    for page in range(len(drawn)):
        emphasis = max(weights[page] * rate, np.float32(1))
        drawn[page] = weights[page] * emphasis / np.float32(draw(page, head))


@helper
def _boost(
    weights: Array, rate: float, chosen: Array, left_out: float, cut: float, boosts: Array
) -> None:
    """Raises the light pages to one level, at which they make up for the weight left out."""
    own = np.full(len(chosen) + LANES, np.inf, np.float32)  # the padding is never light
    for index in range(len(chosen)):
        own[index] = weights[chosen[index]]
    level = splat(cut, np.float32)
    for _ in range(LEVEL_STEPS):
        sums = shares = zeros()
        for at in range(0, len(chosen), LANES):
            weight = load(own, at)
            emphasis = larger(weight * rate, 1)
            light = at_least(level, weight * emphasis)
            sums = sums + where(light, weight, 0)
            shares = shares + where(light, (zeros() + 1) / emphasis, 0)
        level = splat((left_out + total(sums)) / (total(shares) or 1), np.float32)
    for at in range(0, len(chosen), LANES):
        factors = level / larger(load(own, at) * larger(load(own, at) * rate, 1), 1e-30)
        store(own, at, log2(smaller(larger(factors, 1), MAX_FACTOR)))
    for index in range(len(chosen)):
        boosts[index] = own[index]


@helper
def _rank(weights: Array, history: Array, previous: int, stickiness: float, ranks: Array) -> None:
    for page in range(len(ranks)):
        favour = np.float32(stickiness) if history[page] & 1 << previous else np.float32(1)
        ranks[page] = as_rank(weights[page] * favour)


@helper
def _note_nearness(weights: Array, cut: float, nearness: Array) -> None:
    per_cut = np.float32(1) / np.maximum(cut, np.float32(1e-30))
    for page in range(len(nearness)):
        nearness[page] = max(nearness[page], min(weights[page] * per_cut, np.float32(1)))


@helper
def _clear(history: Array, bit: int) -> None:
    for page in range(len(history)):
        history[page] &= ~bit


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
