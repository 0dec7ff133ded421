"""Pages to slots, in parallel within each pool.

Misses take the empty slots first. Clock then sweeps a tile of slots at a time, where a prefix sum
says how far its hand gets. lrfu and forecast rank each slot by its score's bits and then by
recency, and a radix select finds the lowest. Nothing here loops per slot.
"""

import triton
import triton.language as tl

from .. import policy
from ..buffers import PoolBuffers, Selection
from .common import read_entry, tuning
from .launch import entry
from .radix import among_lowest, cut_lowest, push

CLOCK, LRFU = tl.constexpr(policy.CLOCK), tl.constexpr(policy.LRFU)
IN_USE, RECENCY_SPAN = tl.constexpr(policy.IN_USE), tl.constexpr(policy.RECENCY_SPAN)
GAIN_LIMIT, SCORE_FLOOR = tl.constexpr(policy.GAIN_LIMIT), tl.constexpr(policy.SCORE_FLOOR)
FORECAST_KEEP = tl.constexpr(policy.FORECAST_KEEP)
NEEDED = tl.constexpr(-1)  # in `used`, during a call: the slot has one of its pages
BLOCK = tl.constexpr(1024)
SWEEP = tl.constexpr(256)  # slots at a time; the hand seldom goes further
PAIRS = tl.constexpr(64)


def resolve(pool: PoolBuffers, selection: Selection) -> None:
    slots = pool.page_in.shape[2]
    batch, heads = selection.call.counts.shape
    _resolve[(heads, batch)](
        selection.step.entries,
        selection.call.pages,
        selection.call.counts,
        selection.call.sealed_counts,
        selection.call.nearness,
        selection.misses.pages,
        selection.misses.counts,
        pool.slot_of,
        pool.page_in,
        pool.used,
        pool.cursor,
        pool.scores,
        pool.gain,
        pool.counters,
        pool.ranks,
        pool.growth,
        selection.step.entries.shape[1] - 2,
        selection.call.pages.shape[2],
        pool.slot_of.shape[2],
        slots,
        pool.policy,
        **tuning(8, 255, exact=True),
    )


@entry()
def _resolve(
    entries: tl.tensor,
    called: tl.tensor,
    called_counts: tl.tensor,
    sealed_counts: tl.tensor,
    nearness: tl.tensor,
    missed: tl.tensor,
    missed_counts: tl.tensor,
    slot_of: tl.tensor,
    page_in: tl.tensor,
    used: tl.tensor,
    cursors: tl.tensor,
    scores: tl.tensor,
    gains: tl.tensor,
    counters: tl.tensor,
    ranks: tl.tensor,
    growth: float,
    tokens: int,
    most: int,
    pages: int,
    slots: int,
    POLICY: tl.constexpr,
) -> None:
    head, batch, heads = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.num_programs(0)
    row, _ = read_entry(entries, batch, tokens)
    asked, pool = batch * heads + head, row * heads + head
    lookups = tl.load(called_counts + asked)
    if lookups == 0:
        tl.store(missed_counts + asked, 0)
        return
    called, missed = called + asked * most, missed + asked * most
    slot_of, scores = slot_of + pool * pages, scores + pool * pages
    page_in, used, ranks = page_in + pool * slots, used + pool * slots, ranks + pool * 3 * slots
    column = tl.arange(0, 4)
    tallies = tl.load(counters + 3 * pool + column, column < 3, 0)
    cursor, gain = tl.load(cursors + pool), tl.load(gains + pool)

    if POLICY != CLOCK:
        sealed = tl.load(sealed_counts + asked)
        gain = _age(scores, nearness + asked * pages, sealed, gain, growth, POLICY)
        tl.debug_barrier()
    misses = _look_up(called, lookups, slot_of, used, scores, gain, missed, POLICY)
    loads = tl.minimum(misses, slots - (lookups - misses))  # the rest overflow
    tl.debug_barrier()

    maps = slot_of, page_in, used
    filled = _fill_empty_slots(missed, loads, maps, slots)
    missed, loads, overflows = missed + filled, loads - filled, misses - loads
    if POLICY == CLOCK:
        moved = _sweep(missed, loads, maps, slots, cursor.to(tl.int32))
    else:
        moved = cursor + lookups
        if loads > 0:
            _rank(page_in, used, scores, cursor, slots, ranks)
            tl.debug_barrier()
            cut, ties = cut_lowest(ranks, slots, loads, 64, BLOCK)
            _list_victims(ranks, slots, cut, ties)
            tl.debug_barrier()
            _replace_in_order(missed, loads, maps, ranks + slots, ranks + 2 * slots)
    _touch(called, lookups, slot_of, used, cursor, POLICY)

    tallies += tl.where(column == 0, lookups, tl.where(column == 1, misses, overflows))
    tl.store(counters + 3 * pool + column, tallies, column < 3)
    tl.store(missed_counts + asked, misses)
    tl.store(cursors + pool, moved)
    tl.store(gains + pool, gain)


@triton.jit
def _age(
    scores: tl.tensor,
    nearness: tl.tensor,
    sealed: tl.tensor,
    gain: tl.tensor,
    growth: float,
    POLICY: tl.constexpr,
) -> tl.tensor:
    """Moves every score on by one call. For lrfu that is nearly always just the new gain."""
    if POLICY == LRFU:
        gain *= growth
        sealed = tl.where(gain > GAIN_LIMIT, sealed, 0)
        gain = tl.where(gain > GAIN_LIMIT, gain * (1 / GAIN_LIMIT), gain)
    start = 0
    while start < sealed:
        page = start + tl.arange(0, BLOCK)
        score = tl.load(scores + page, page < sealed, 0.0)
        if POLICY == LRFU:
            score *= 1 / GAIN_LIMIT
        else:
            near = tl.load(nearness + page, page < sealed, 0.0)
            score = score * FORECAST_KEEP + near * (1 - FORECAST_KEEP)
        tl.debug_barrier()
        tl.store(scores + page, tl.where(score >= SCORE_FLOOR, score, 0.0), page < sealed)
        start += BLOCK
    return gain


@triton.jit
def _look_up(
    called: tl.tensor,
    lookups: tl.tensor,
    slot_of: tl.tensor,
    used: tl.tensor,
    scores: tl.tensor,
    gain: tl.tensor,
    missed: tl.tensor,
    POLICY: tl.constexpr,
) -> tl.tensor:
    """Marks and rewards the hits, lists the misses, and returns how many those are."""
    start, misses = 0, 0
    while start < lookups:
        index = start + tl.arange(0, BLOCK)
        page = tl.load(called + index, index < lookups, 0)
        slot = tl.load(slot_of + page, index < lookups, -1)
        misses = push(missed, misses, page, (index < lookups) & (slot < 0))
        tl.store(used + slot, NEEDED, slot >= 0)
        if POLICY == LRFU:
            score = tl.load(scores + page, slot >= 0, 0.0)
            tl.debug_barrier()
            tl.store(scores + page, score + gain, slot >= 0)
        start += BLOCK
    return misses


@triton.jit
def _place(missed: tl.tensor, slot: tl.tensor, wanted: tl.tensor, maps: tl.tuple) -> None:
    """Where `wanted`, the page that `missed` points to takes `slot`."""
    slot_of, page_in, used = maps
    page, evicted = tl.load(missed, wanted, 0), tl.load(page_in + slot, wanted, -1)
    tl.debug_barrier()
    tl.store(slot_of + evicted, -1, evicted >= 0)
    tl.store(slot_of + page, slot, wanted)
    tl.store(page_in + slot, page, wanted)
    tl.store(used + slot, NEEDED, wanted)
    tl.debug_barrier()


@triton.jit
def _fill_empty_slots(missed: tl.tensor, loads: tl.tensor, maps: tl.tuple, slots: int) -> tl.tensor:
    """Returns how many of the misses found one."""
    start, filled = 0, 0
    while (start < slots) & (filled < loads):
        slot = start + tl.arange(0, 2 * BLOCK)
        empty = (tl.load(maps[1] + slot, slot < slots, 0) < 0).to(tl.int32)
        count = tl.sum(empty)
        if count > 0:
            turn = filled + tl.cumsum(empty, 0) - empty
            _place(missed + turn, slot, (empty != 0) & (turn < loads), maps)
        filled = tl.minimum(filled + count, loads)
        start += 2 * BLOCK
    return filled


@triton.jit
def _sweep(
    missed: tl.tensor, loads: tl.tensor, maps: tl.tuple, slots: int, hand: tl.tensor
) -> tl.tensor:
    """Clock: the hand takes unreferenced slots and clears the others. Returns where it stops."""
    taken, ahead = 0, tl.arange(0, SWEEP)
    while taken < loads:
        slot = tl.where(hand + ahead < slots, hand + ahead, hand + ahead - slots)
        use = tl.load(maps[2] + slot, ahead < slots, NEEDED)
        free = (use == 0).to(tl.int32)
        turn = taken + tl.cumsum(free, 0) - free
        reached = (ahead < slots) & (turn < loads)
        tally = tl.sum(tl.where(reached, 1 + (free << 16), 0))  # two counts in one reduction
        _place(missed + turn, slot, reached & (use == 0), maps)
        tl.store(maps[2] + slot, 0, reached & (use > 0))
        tl.debug_barrier()
        hand, taken = (hand + (tally & 0xFFFF)) % slots, taken + (tally >> 16)
    return hand


@triton.jit
def _rank(
    page_in: tl.tensor,
    used: tl.tensor,
    scores: tl.tensor,
    cursor: tl.tensor,
    slots: int,
    ranks: tl.tensor,
) -> None:
    start = 0
    while start < slots:
        slot = start + tl.arange(0, BLOCK)
        page = tl.load(page_in + slot, slot < slots, 0)
        use = tl.load(used + slot, slot < slots, 0)
        score = tl.load(scores + page).to(tl.int32, bitcast=True)
        rank = (score.to(tl.int64) << 32) | tl.maximum(use - cursor + RECENCY_SPAN, 0)
        tl.store(ranks + slot, tl.where(use == NEEDED, IN_USE, rank), slot < slots)
        start += BLOCK


@triton.jit
def _list_victims(ranks: tl.tensor, slots: int, cut: tl.tensor, ties: tl.tensor) -> None:
    """Puts the victims after `ranks`, and their ranks after those."""
    start, count = 0, 0
    while start < slots:
        slot = start + tl.arange(0, BLOCK)
        rank = tl.load(ranks + slot, slot < slots, IN_USE)
        victim, ties = among_lowest(rank, slot < slots, cut, ties)
        push(ranks + slots, count, slot, victim)
        count = push(ranks + 2 * slots, count, rank, victim)
        start += BLOCK


@triton.jit
def _replace_in_order(
    missed: tl.tensor, loads: tl.tensor, maps: tl.tuple, victims: tl.tensor, ranks: tl.tensor
) -> None:
    """The n-th miss takes the n-th victim. They are few, so counting pairs beats a sort."""
    start = 0
    while start < loads:
        index = start + tl.arange(0, PAIRS)
        real = index < loads
        rank = tl.load(ranks + index, real, 0)[:, None]
        order = tl.zeros((PAIRS,), tl.int32)
        first = 0
        while first < loads:
            other = first + tl.arange(0, PAIRS)[None, :]
            rival = tl.load(ranks + other, other < loads, IN_USE)
            sooner = (rival < rank) | ((rival == rank) & (other < index[:, None]))
            order += tl.sum(sooner.to(tl.int32), 1)
            first += PAIRS
        _place(missed + order, tl.load(victims + index, real, 0), real, maps)
        start += PAIRS


@triton.jit
def _touch(
    called: tl.tensor,
    lookups: tl.tensor,
    slot_of: tl.tensor,
    used: tl.tensor,
    cursor: tl.tensor,
    POLICY: tl.constexpr,
) -> None:
    """Records the use of every slot that the call hit or loaded."""
    start = 0
    while start < lookups:
        index = start + tl.arange(0, BLOCK)
        slot = tl.load(slot_of + tl.load(called + index, index < lookups, 0), index < lookups, -1)
        tl.store(used + slot, 1 if POLICY == CLOCK else cursor + index, slot >= 0)
        start += BLOCK
