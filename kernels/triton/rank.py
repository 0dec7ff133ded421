"""Narrows one query's pages, or its groups, to the heaviest few, with a program for each span.

`_grade` weighs a span and counts how many of it have each grade. `_gather` adds up all the spans'
counts. They tell it the lowest grade that can matter, and where in the list its own span begins.
"""

import math

import triton
import triton.language as tl

from .. import layout, rule
from ..buffers import Selection, StoreBuffers
from .common import (
    FIRST,
    GROUP,
    LOWEST,
    marked_heads,
    power_of_two,
    query_cells,
    read_entry,
    sealed_groups,
    tuning,
)
from .launch import entry
from .radix import push
from .sample import PROBES, doubts, drawn, emphasis_rate

HISTORY, SPAN = tl.constexpr(layout.HISTORY), tl.constexpr(rule.SPAN)
GRADES, GRADE_SHIFT = tl.constexpr(rule.GRADES), tl.constexpr(rule.GRADE_SHIFT)
LOWEST_GRADE, THRESHOLD_PAGES = tl.constexpr(rule.LOWEST_GRADE), tl.constexpr(rule.THRESHOLD_PAGES)
SHORTLIST_SHARE = tl.constexpr(rule.SHORTLIST_SHARE)


def rank(store: StoreBuffers, selection: Selection, of_groups: bool) -> None:
    """Lists the shortlist of groups, or else the candidates among pages and their count."""
    estimate, ranking, choice, how = (
        selection.estimate,
        selection.ranking,
        selection.choice,
        selection.rule,
    )
    batch, heads, tokens, members, _ = estimate.scores.shape
    groups = store.table.shape[1]
    pages, block_g = groups * store.layout.group_pages, power_of_two(members)
    grid = (groups if of_groups else pages) // rule.SPAN + 1, tokens, batch * heads
    per_page = max(block_g, 0 if choice.visible is None else store.layout.page)
    _grade[grid](
        selection.step.entries,
        choice.visible,
        estimate.group_scores if of_groups else estimate.scores,
        estimate.group_scores,
        selection.past.history,
        ranking.weights,
        ranking.ranks,
        ranking.tallies,
        how.stickiness,
        how.floor * members,
        how.first_head,
        how.budget,
        how.shortlist,
        groups,
        int(of_groups),
        store.layout,
        heads,
        marked_heads(choice),
        members,
        block_g,
        min(4096 // per_page, 1024),
        **tuning(8, 255),
    )
    listed = estimate.shortlist if of_groups else ranking.candidates
    _gather[grid](
        selection.step.entries,
        ranking.ranks,
        ranking.tallies,
        listed,
        choice.counts,
        selection.call.weights,
        ranking.weights,
        8 * math.ceil(math.log2(how.stickiness)),
        how.budget,
        how.least,
        how.shortlist,
        groups,
        listed.shape[3],
        int(of_groups),
        store.layout,
        heads,
        **tuning(8, 255),
    )


@triton.jit
def listed_groups(shortlist: int, groups: tl.tensor) -> tl.tensor:
    listed = tl.maximum(groups // SHORTLIST_SHARE, shortlist)
    return tl.where((shortlist > 0) & (2 * shortlist < groups), listed, groups)


@triton.jit
def most_pages(budget: int, cells: tl.tensor, L: tl.constexpr) -> tl.tensor:
    return (budget - cells + sealed_groups(cells) * GROUP) // L.page


@triton.jit
def share_floor(threshold: float, pages: tl.tensor) -> tl.tensor:
    flat = tl.full((), THRESHOLD_PAGES, tl.float32)
    return tl.minimum(flat / tl.maximum(pages, 1).to(tl.float32), 1.0) * threshold


@triton.jit
def history_bit(cells: tl.tensor) -> tl.tensor:
    return tl.where(cells > 0, tl.full((), 1, tl.int64) << (cells % HISTORY), 0)


@triton.jit
def _grade_of(weight: tl.tensor) -> tl.tensor:
    grade = (weight.to(tl.int32, bitcast=True) >> GRADE_SHIFT) - LOWEST_GRADE
    return tl.minimum(tl.maximum(grade, 0), GRADES - 1)


@entry()
def _grade(
    entries: tl.tensor,
    visible: tl.tensor,
    scores: tl.tensor,
    group_scores: tl.tensor,
    history: tl.tensor,
    weights: tl.tensor,
    grades: tl.tensor,
    tallies: tl.tensor,
    stickiness: float,
    threshold: float,
    first_head: int,
    budget: int,
    shortlist: int,
    groups: int,
    of_groups: int,
    L: tl.constexpr,
    HEADS: tl.constexpr,
    MARKED: tl.constexpr,
    MEMBERS: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Only a call's first query knows the pages that it sticks to, so only its grades count that.
    Its programs also clear the call's bits of the history."""
    span, token, asked = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    batch, tokens, room = asked // HEADS, tl.num_programs(1), groups * L.group_pages
    row, counts = read_entry(entries, batch, tokens)
    cells, query = query_cells(counts, token), asked * tokens + token
    sealed, weighed = sealed_groups(cells), (cells > budget) & (budget > 0)
    per_group = tl.where(of_groups != 0, 1, L.group_pages)
    end = sealed_groups(tl.load(counts + tokens)) * per_group
    if (span * SPAN > end) | ((of_groups != 0) & (listed_groups(shortlist, sealed) == sealed)):
        return
    member = tl.arange(0, BLOCK_G)[:, None]
    rows, real = query * MEMBERS + member, member < tl.where(weighed, MEMBERS, 0)
    masses = group_scores + rows * (groups + 1)
    peak, share = _normalisers(masses, tl.where(weighed, sealed, 0), groups, real, BLOCK)
    scores += rows * (groups * per_group + 1)
    weights, grades, history = (
        weights + query * (room + 2),
        grades + query * room,
        history + (row * HEADS + asked % HEADS) * room,
    )
    if span == 0:
        window = tl.exp2(tl.load(masses + groups, real, 0.0) - peak) * share
        tl.store(weights + room, tl.sum(tl.where(share > 0, 1 - window, 0.0)))
        floor = share_floor(threshold, sealed * L.group_pages)
        if weighed & (of_groups == 0):
            doubt = doubts(scores, sealed * L.group_pages, real, min(BLOCK, PROBES))
            floor *= MEMBERS / tl.sum(tl.where(real, doubt, 0.0))
        tl.store(weights + room + 1, floor)
    # The call's queries saw the counts after `before`, up to the row's own.
    before = tl.load(counts)
    seen = before + 1 + tl.arange(0, HISTORY)
    call_bits = tl.sum(tl.where(seen <= tl.load(counts + tokens), history_bit(seen), 0))

    tally, start = tl.zeros((GRADES,), tl.int32), span * SPAN
    while start < tl.minimum(end, (span + 1) * SPAN):
        item = start + tl.arange(0, BLOCK)
        exists = item < sealed * per_group
        sound = (share > 0) & exists[None, :]
        score = tl.load(scores + item[None, :], sound, LOWEST)
        weight = tl.sum(tl.where(sound, tl.exp2(score - peak) * share, 0.0), 0)
        favoured = weight
        if of_groups == 0:
            take = exists
            if visible is not None:
                marked = (batch * MARKED + asked % MARKED) * tokens + token
                flags = visible + marked * groups * GROUP + FIRST
                flags += item[:, None] * L.page + tl.arange(0, L.page)[None, :]
                take &= tl.max(tl.load(flags, take[:, None], 0).to(tl.int32), 1) != 0
            weight = tl.where(weighed, weight, take.to(tl.float32))
            tl.store(weights + item, weight, item < end)
            owned = item < tl.where(token == 0, end, 0)
            bits = tl.load(history + item, owned, 0)
            tl.debug_barrier()
            tl.store(history + item, bits & ~call_bits, owned)
            favour = tl.where((bits & history_bit(before)) != 0, stickiness, 1.0)
            rate = emphasis_rate(sealed * L.group_pages, MEMBERS, weighed)
            favoured = drawn(weight, item, first_head + (asked % HEADS).to(tl.int32), rate) * favour
        grade = _grade_of(favoured)
        tl.store(grades + item, grade, exists)
        tally += tl.histogram(grade, GRADES, mask=exists)
        start += BLOCK
    tl.store(tallies + (query * (room // SPAN + 1) + span) * GRADES + tl.arange(0, GRADES), tally)


@triton.jit
def _normalisers(
    masses: tl.tensor, count: tl.tensor, room: int, real: tl.tensor, BLOCK: tl.constexpr
) -> tl.tuple:
    """Each head's softmax over its groups and the window. A head with a NaN gets a share of 0."""
    peak = tl.load(masses + room, real, 0.0)
    mass = tl.full(peak.shape, 1.0, tl.float32)
    start = 0
    while start < count:
        group = start + tl.arange(0, BLOCK)[None, :]
        score = tl.load(masses + group, real & (group < count), LOWEST)
        higher = tl.maximum(peak, tl.max(score, 1, keep_dims=True))
        mass = mass * tl.exp2(peak - higher) + tl.sum(tl.exp2(score - higher), 1, keep_dims=True)
        peak = higher
        start += BLOCK
    return peak, tl.where(real & (mass >= 1), 1 / mass, 0.0)


@entry()
def _gather(
    entries: tl.tensor,
    grades: tl.tensor,
    tallies: tl.tensor,
    listed: tl.tensor,
    listed_counts: tl.tensor,
    call_weights: tl.tensor,
    weights: tl.tensor,
    sticky_grades: int,
    budget: int,
    least: int,
    shortlist: int,
    groups: int,
    most_listed: int,
    of_groups: int,
    L: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    span, token, asked = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    tokens, room = tl.num_programs(1), groups * L.group_pages
    _, counts = read_entry(entries, asked // HEADS, tokens)
    cells, query = query_cells(counts, token), asked * tokens + token
    sealed, item = sealed_groups(cells), span * SPAN + tl.arange(0, SPAN)
    count, wanted = (
        tl.where(of_groups != 0, sealed, sealed * L.group_pages),
        listed_groups(shortlist, sealed),
    )
    if of_groups == 0:
        end = sealed_groups(tl.load(counts + tokens)) * L.group_pages
        tl.store(call_weights + asked * room + item, 0.0, item < tl.where(token == 0, end, 0))
    if (span * SPAN > count) | ((of_groups != 0) & (wanted == sealed)):
        return
    grade, first = tl.arange(0, GRADES), 0
    everywhere, earlier = tl.zeros((GRADES,), tl.int32), tl.zeros((GRADES,), tl.int32)
    tallies += query * (room // SPAN + 1) * GRADES
    while first * SPAN < count:
        other = first + tl.arange(0, 8)[:, None]
        tally = tl.load(tallies + other * GRADES + grade[None, :], other * SPAN < count, 0)
        everywhere += tl.sum(tally, 0)
        earlier += tl.sum(tl.where(other < span, tally, 0), 0)
        first += 8
    reaching = tl.cumsum(everywhere, 0, reverse=True)

    own = tl.load(grades + query * room + item, item < count, -1)
    if of_groups != 0:  # exactly so many, the earlier of equals first
        cut = _cut(reaching, wanted)
        ties = wanted - tl.sum(tl.where(grade > cut, everywhere, 0))
        tied = tl.sum(tl.where(grade == cut, earlier, 0))
        place = tl.sum(tl.where(grade > cut, earlier, 0)) + tl.minimum(tied, ties)
        take = (own > cut) | ((own == cut) & (tied + tl.cumsum((own == cut).to(tl.int32)) <= ties))
    else:
        floor = tl.load(weights + query * (room + 2) + room + 1)
        cut = tl.minimum(_grade_of(floor), _cut(reaching, least))
        cut = tl.maximum(cut, _cut(reaching, most_pages(budget, cells, L)))
        cut = tl.maximum(cut - tl.where(token > 0, sticky_grades, 0), 0)
        cut = tl.where((cells > budget) & (budget > 0), cut, 1)  # else weights are 0 or 1
        place, take = tl.sum(tl.where(grade >= cut, earlier, 0)), own >= cut
        tl.store(listed_counts + query, tl.sum(tl.where(grade >= cut, everywhere, 0)), span == 0)
    push(listed + query * most_listed, place, item, take)


@triton.jit
def _cut(reaching: tl.tensor, count: tl.tensor) -> tl.tensor:
    """The highest grade that `count` reach."""
    return tl.sum((reaching >= count).to(tl.int32)) - 1
