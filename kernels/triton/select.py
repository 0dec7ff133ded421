"""The exact choice among each query's candidates, whose pages many programs have graded."""

import math

import triton
import triton.language as tl

from .. import layout
from ..buffers import Selection, StoreBuffers
from .common import query_cells, read_entry, sealed_groups, tuning
from .launch import entry
from .radix import among_lowest, cut_lowest, push
from .rank import GRADES, SPAN, candidates, grade, history_bit, most_pages
from .sample import boost, drawn, emphasis_rate

COVERAGE_UNIT = tl.constexpr(layout.COVERAGE_UNIT)
TOP_RANK = tl.constexpr(2**31 - 1)  # flips a weight's bits, so that heavy pages rank lowest
BLOCK = tl.constexpr(1024)


def select(store: StoreBuffers, selection: Selection) -> None:
    grade(store, selection)
    rule, ranking, choice, call = (
        selection.rule,
        selection.ranking,
        selection.choice,
        selection.call,
    )
    batch, heads, tokens, members, _ = selection.estimate.scores.shape
    _select[(heads, batch)](
        selection.step.entries,
        ranking.weights,
        ranking.candidates,
        ranking.ranks,
        ranking.tallies,
        selection.past.history,
        selection.past.coverage,
        choice.pages,
        choice.boosts,
        choice.counts,
        call.pages,
        call.counts,
        call.sealed_counts,
        call.weights,
        call.nearness if rule.nearness else None,
        rule.stickiness,
        8 * math.ceil(math.log2(rule.stickiness)),
        rule.first_head,
        rule.budget,
        rule.least,
        tokens,
        members,
        ranking.ranks.shape[3],
        choice.pages.shape[3],
        call.pages.shape[2],
        store.layout,
        **tuning(4, 255),
    )


@entry()
def _select(
    entries: tl.tensor,
    weights: tl.tensor,
    lists: tl.tensor,
    grades: tl.tensor,
    tallies: tl.tensor,
    history: tl.tensor,
    coverage: tl.tensor,
    chosen: tl.tensor,
    boosts: tl.tensor,
    chosen_counts: tl.tensor,
    called: tl.tensor,
    called_counts: tl.tensor,
    sealed_counts: tl.tensor,
    call_weights: tl.tensor,
    nearness: tl.tensor,
    stickiness: float,
    sticky_grades: int,
    first_head: int,
    budget: int,
    least: int,
    tokens: int,
    members: int,
    room: int,
    most_chosen: int,
    most_called: int,
    L: tl.constexpr,
) -> None:
    """One program for each pool. Queries go in turn, since each sticks to the one before."""
    head, batch, heads = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.num_programs(0)
    row, counts = read_entry(entries, batch, tokens)
    asked, pool = batch * heads + head, row * heads + head
    history, call_weights = history + pool * room, call_weights + asked * room
    ranks = grades + asked * tokens * room  # over the first query's, once those have been read
    sealed = sealed_groups(tl.load(counts + tokens)) * L.group_pages
    live = tl.load(counts + tokens) > 0  # an idle entry names a row that another may be using
    covered, queries = (
        tl.load(coverage + 2 * pool, live, 0),
        tl.load(coverage + 2 * pool + 1, live, 0),
    )
    token, taken, call_bits = 0, 0, tl.zeros((), tl.int64)
    while token < tokens:
        cells, query = query_cells(counts, token), asked * tokens + token
        bit, weighed = history_bit(cells), (cells > budget) & (budget > 0)
        own = weights + query * (room + 2)
        pages, previous = sealed_groups(cells) * L.group_pages, history_bit(cells - 1)
        floor, most = tl.load(own + room + 1), most_pages(budget, cells, L)
        listed, tally = lists + query * room, tallies + query * (room // SPAN + 1) * GRADES
        bounds, slack = (floor, least, most), tl.where(token > 0, sticky_grades, 0)
        count = candidates(grades + query * room, tally, pages, bounds, slack, weighed, listed)
        tl.debug_barrier()
        rate = emphasis_rate(pages, members, weighed)
        sampling = first_head + head, rate
        above = _rank(listed, count, own, history, previous, stickiness, sampling, floor, ranks)
        tl.debug_barrier()
        cut, ties = tl.full((), TOP_RANK, tl.int32), count
        if weighed:
            quota = tl.minimum(tl.maximum(above, least), most)
            cut = floor.to(tl.int32, bitcast=True) ^ TOP_RANK
            if quota != above:
                cut, ties = cut_lowest(ranks, count, quota, 32, BLOCK)

        start, taken, last, left_out = 0, 0, tl.zeros((), tl.int32), tl.load(own + room)
        while start < count:
            index = start + tl.arange(0, BLOCK)
            page = tl.load(listed + index, index < count, 0)
            rank = tl.load(ranks + index, index < count, 0)
            take, ties = among_lowest(rank, index < count, cut, ties)
            last = tl.maximum(tl.max(tl.where(take, rank, 0)), last)
            weight, bits = tl.load(own + page, take, 0.0), tl.load(history + page, take, 0)
            push(boosts + query * most_chosen, taken, tl.where(rate > 0, weight, 0.0), take)
            taken = push(chosen + query * most_chosen, taken, page, take)
            best = tl.maximum(tl.load(call_weights + page, take, 0.0), weight)
            left_out -= tl.sum(weight)
            tl.debug_barrier()
            tl.store(history + page, bits | bit, take)
            tl.store(call_weights + page, best, take)
            start += BLOCK
        tl.debug_barrier()
        tl.store(chosen_counts + query, taken)
        cut_rank = tl.maximum((last ^ TOP_RANK).to(tl.float32, bitcast=True), 1e-30)
        if rate > 0:
            boost(
                boosts + query * most_chosen,
                taken,
                rate,
                tl.maximum(left_out, 0.0),
                cut_rank,
                BLOCK,
            )
        if nearness is not None:
            near = nearness + asked * room
            _note_nearness(own, sampling, cut_rank, history, bit, token > 0, sealed, near)
        share = 1 - tl.where(weighed, left_out, 0.0) / members
        covered += tl.where(cells > 0, share * COVERAGE_UNIT, 0.0).to(tl.int64)
        queries += (cells > 0).to(tl.int64)
        call_bits |= bit
        token += 1
        tl.debug_barrier()

    # A single query's own list is the union, which spares a walk over every page.
    first, union, end = 0, 0, tl.where(tokens == 1, taken, sealed)
    while first < end:
        at = first + tl.arange(0, BLOCK)
        named = tl.load(chosen + asked * most_chosen + at, at < tl.where(tokens == 1, end, 0), at)
        wanted = (tl.load(history + named, at < end, 0) & call_bits) != 0
        union = push(called + asked * most_called, union, named, wanted)
        first += BLOCK
    tl.store(called_counts + asked, union)
    tl.store(sealed_counts + asked, sealed)
    tl.store(coverage + 2 * pool, covered, live)
    tl.store(coverage + 2 * pool + 1, queries, live)


@triton.jit
def _rank(
    listed: tl.tensor,
    count: tl.tensor,
    weights: tl.tensor,
    history: tl.tensor,
    previous: tl.tensor,
    stickiness: float,
    sampling: tl.tuple,
    floor: tl.tensor,
    ranks: tl.tensor,
) -> tl.tensor:
    """Ranks the listed pages, and returns how many reach the floor."""
    start, above = 0, 0
    while start < count:
        index = start + tl.arange(0, BLOCK)
        page = tl.load(listed + index, index < count, 0)
        sticks = (tl.load(history + page, index < count, 0) & previous) != 0
        weight = drawn(tl.load(weights + page, index < count, -1.0), page, sampling[0], sampling[1])
        weight *= tl.where(sticks, stickiness, 1.0)
        tl.store(ranks + index, weight.to(tl.int32, bitcast=True) ^ TOP_RANK, index < count)
        above += tl.sum((weight >= floor).to(tl.int32))
        start += BLOCK
    return above


@triton.jit
def _note_nearness(
    weights: tl.tensor,
    sampling: tl.tuple,
    cut_rank: tl.tensor,
    history: tl.tensor,
    bit: tl.tensor,
    follows: tl.tensor,
    sealed: tl.tensor,
    nearness: tl.tensor,
) -> None:
    start = 0
    while start < sealed:
        page = start + tl.arange(0, BLOCK)
        weight = drawn(tl.load(weights + page, page < sealed, 0.0), page, sampling[0], sampling[1])
        near = tl.minimum(weight / cut_rank, 1.0)
        near = tl.where((tl.load(history + page, page < sealed, 0) & bit) != 0, 1.0, near)
        near = tl.maximum(tl.load(nearness + page, page < tl.where(follows, sealed, 0), 0.0), near)
        tl.debug_barrier()
        tl.store(nearness + page, near, page < sealed)
        start += BLOCK
