"""Narrows one query's pages to the heaviest few.

`grade` has a program for each span of pages, which weighs them and counts how many have each grade.
`candidates` adds up those counts, and they tell it the lowest grade that can matter.
"""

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
WALKED = tl.constexpr(2048)  # pages at a time


def grade(store: StoreBuffers, selection: Selection) -> None:
    estimate, ranking, how = selection.estimate, selection.ranking, selection.rule
    batch, heads, tokens, members, _ = estimate.scores.shape
    groups, block_g, visible = store.table.shape[1], power_of_two(members), selection.choice.visible
    per_page = max(block_g, 0 if visible is None else store.layout.page)
    _grade[(groups * store.layout.group_pages // rule.SPAN + 1, tokens, batch * heads)](
        selection.step.entries,
        visible,
        estimate.scores,
        estimate.stretch_scores,
        selection.past.history,
        ranking.weights,
        ranking.ranks,
        ranking.tallies,
        selection.call.weights,
        how.stickiness,
        how.floor * members,
        how.first_head,
        how.budget,
        groups,
        store.layout,
        heads,
        marked_heads(selection.choice),
        members,
        block_g,
        min(4096 // per_page, rule.SPAN),
        rule.stretch_groups(store.layout),
        **tuning(8, 255),
    )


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
    stretch_scores: tl.tensor,
    history: tl.tensor,
    weights: tl.tensor,
    grades: tl.tensor,
    tallies: tl.tensor,
    call_weights: tl.tensor,
    stickiness: float,
    threshold: float,
    first_head: int,
    budget: int,
    groups: int,
    L: tl.constexpr,
    HEADS: tl.constexpr,
    MARKED: tl.constexpr,
    MEMBERS: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK: tl.constexpr,
    STRETCH: tl.constexpr,
) -> None:
    """Only a call's first query knows the pages that it sticks to, so only its grades count that.
    Its programs also clear the call's bits of the history, and its weights."""
    span, token, asked = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    batch, tokens, room = asked // HEADS, tl.num_programs(1), groups * L.group_pages
    row, counts = read_entry(entries, batch, tokens)
    cells, query = query_cells(counts, token), asked * tokens + token
    sealed, weighed = sealed_groups(cells), (cells > budget) & (budget > 0)
    end = sealed_groups(tl.load(counts + tokens)) * L.group_pages
    if span * SPAN > end:
        return
    member = tl.arange(0, BLOCK_G)[:, None]
    rows, real = query * MEMBERS + member, member < tl.where(weighed, MEMBERS, 0)
    masses = stretch_scores + rows * (1 + tl.cdiv(groups, STRETCH))
    stretches = tl.where(weighed, tl.cdiv(sealed, STRETCH), 0)
    peak, share = _normalisers(masses, stretches, real, BLOCK // 2)
    scores += rows * (groups * L.group_pages + 1)
    weights, grades, history = (
        weights + query * (room + 2),
        grades + query * room,
        history + (row * HEADS + asked % HEADS) * room,
    )
    if span == 0:
        window = tl.exp2(tl.load(masses, real, 0.0) - peak) * share
        tl.store(weights + room, tl.sum(tl.where(share > 0, 1 - window, 0.0)))
        floor = share_floor(threshold, sealed * L.group_pages)
        if weighed:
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
        exists = item < sealed * L.group_pages
        sound = (share > 0) & exists[None, :]
        score = tl.load(scores + item[None, :], sound, LOWEST)
        weight = tl.sum(tl.where(sound, tl.exp2(score - peak) * share, 0.0), 0)
        take = exists
        if visible is not None:
            marked = (batch * MARKED + asked % MARKED) * tokens + token
            flags = visible + marked * groups * GROUP + FIRST
            flags += item[:, None] * L.page + tl.arange(0, L.page)[None, :]
            take &= tl.max(tl.load(flags, take[:, None], 0).to(tl.int32), 1) != 0
        weight = tl.where(weighed, weight, take.to(tl.float32))
        tl.store(weights + item, weight, item < end)
        owned = item < tl.where(token == 0, end, 0)
        tl.store(call_weights + asked * room + item, 0.0, owned)
        bits = tl.load(history + item, owned, 0)
        tl.debug_barrier()
        tl.store(history + item, bits & ~call_bits, owned)
        favour = tl.where((bits & history_bit(before)) != 0, stickiness, 1.0)
        rate = emphasis_rate(sealed * L.group_pages, MEMBERS, weighed)
        favoured = drawn(weight, item, first_head + (asked % HEADS).to(tl.int32), rate) * favour
        own = _grade_of(favoured)
        tl.store(grades + item, own, exists)
        tally += tl.histogram(own, GRADES, mask=exists)
        start += BLOCK
    tl.store(tallies + (query * (room // SPAN + 1) + span) * GRADES + tl.arange(0, GRADES), tally)


@triton.jit
def _normalisers(
    masses: tl.tensor, count: tl.tensor, real: tl.tensor, BLOCK: tl.constexpr
) -> tl.tuple:
    """Each head's softmax over the window and its stretches. One with a NaN gets a share of 0."""
    peak = tl.load(masses, real, 0.0)
    mass = tl.full(peak.shape, 1.0, tl.float32)
    start = 0
    while start < count:
        stretch = start + tl.arange(0, BLOCK)[None, :]
        score = tl.load(masses + 1 + stretch, real & (stretch < count), LOWEST)
        higher = tl.maximum(peak, tl.max(score, 1, keep_dims=True))
        mass = mass * tl.exp2(peak - higher) + tl.sum(tl.exp2(score - higher), 1, keep_dims=True)
        peak = higher
        start += BLOCK
    return peak, tl.where(real & (mass >= 1), 1 / mass, 0.0)


@triton.jit
def candidates(
    grades: tl.tensor,
    tallies: tl.tensor,
    pages: tl.tensor,
    bounds: tl.tuple,
    slack: tl.tensor,
    weighed: tl.tensor,
    listed: tl.tensor,
) -> tl.tensor:
    """Lists the pages that may be chosen, and returns their count. `bounds` is the rank that a page
    needs, and the least and the most pages. Stickiness may yet raise a page by `slack` grades."""
    floor, least, most = bounds
    tally, first = tl.zeros((8, GRADES), tl.int32), 0
    while first * SPAN < pages:
        span = first + tl.arange(0, 8)[:, None]
        tally += tl.load(
            tallies + span * GRADES + tl.arange(0, GRADES)[None, :], span * SPAN < pages, 0
        )
        first += 8
    reaching = tl.cumsum(tl.sum(tally, 0), 0, reverse=True)
    enough = (tl.arange(0, GRADES) <= _grade_of(floor)) & (reaching >= least) | (reaching >= most)
    cut = tl.maximum(tl.sum(enough.to(tl.int32)) - 1 - slack, 0)
    cut = tl.where(weighed, cut, 1)  # else weights are 0 or 1
    start, count = 0, 0
    while start < pages:
        page = start + tl.arange(0, WALKED)
        count = push(listed, count, page, tl.load(grades + page, page < pages, -1) >= cut)
        start += WALKED
    return count
