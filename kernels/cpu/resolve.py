from typing import NamedTuple

import numpy as np
from numba import prange

from ..buffers import PoolBuffers, Selection
from ..policy import CLOCK, FORECAST_KEEP, LOOKUPS, LRFU, MISSES, OVERFLOWS
from .cells import arrays_of, entries_of
from .compile import helper, threaded_kernel
from .eviction import (
    empty_tree,
    floored,
    grow_gain,
    list_misses,
    place_by_clock,
    place_by_rank,
    rank_slots,
    reward_hits,
)
from .vector_math import Array


class _PoolArrays(NamedTuple):
    slot_of: Array
    page_in: Array
    used: Array
    cursor: Array
    scores: Array
    gain: Array
    counters: Array


class _Lookups(NamedTuple):
    pages: Array
    counts: Array
    sealed_counts: Array
    nearness: Array


class _Missed(NamedTuple):
    pages: Array
    counts: Array


_pools_of, _call_of, _misses_of = map(arrays_of, (_PoolArrays, _Lookups, _Missed))


def resolve(pool: PoolBuffers, selection: Selection) -> None:
    call, misses = _call_of(selection.call), _misses_of(selection.misses)
    entries = entries_of(selection.step)
    _resolve(_pools_of(pool), entries, call, misses, pool.policy, pool.growth)


@threaded_kernel
def _resolve(
    threads: int,
    pools: _PoolArrays,
    entries: Array,
    call: _Lookups,
    misses: _Missed,
    policy: int,
    growth: float,
) -> None:
    for thread in prange(threads):
        for pool in range(np.int64(thread), call.counts.size, threads):
            entry, head = divmod(pool, call.counts.shape[1])
            at = np.int64(entries[entry, 0]), head
            _resolve_pool(pools, call, misses, policy, growth, (entry, head), at)


@helper
def _resolve_pool(
    pools: _PoolArrays,
    call: _Lookups,
    misses: _Missed,
    policy: int,
    growth: float,
    asked: tuple[int, int],
    at: tuple[int, int],
) -> None:
    """`asked` is (entry, head), and `at` is (row, head)."""
    pages = call.pages[asked][: call.counts[asked]]
    slot_of, page_in, used = pools.slot_of[at], pools.page_in[at], pools.used[at]
    misses.counts[asked] = list_misses(pages, slot_of, misses.pages[asked])
    missed, overflows = misses.pages[asked][: misses.counts[asked]], 0
    if not len(pages):
        return
    if policy == CLOCK:
        hand = pools.cursor[at]
        overflows, pools.cursor[at], _ = place_by_clock(
            pages, missed, slot_of, page_in, used, hand, 0
        )
    else:
        scores, now = pools.scores[at][: call.sealed_counts[asked]], pools.cursor[at]
        if policy == LRFU:
            pools.gain[at] = grow_gain(pools.gain[at], growth, scores)
            reward_hits(pages, slot_of, scores, pools.gain[at])
        else:
            nearness, keep = call.nearness[asked], np.float32(FORECAST_KEEP)
            for page in range(len(scores)):
                scores[page] = floored(
                    scores[page] * keep + nearness[page] * (np.float32(1) - keep)
                )
        if len(missed):
            tree = empty_tree(len(page_in))
            rank_slots(tree, page_in, scores, used, now)
            overflows = place_by_rank(pages, missed, slot_of, page_in, tree)
        for index, page in enumerate(pages):
            if slot_of[page] >= 0:
                used[slot_of[page]] = now + index
        pools.cursor[at] = now + len(pages)
    counters = pools.counters[at]
    counters[LOOKUPS] += len(pages)
    counters[MISSES] += len(missed)
    counters[OVERFLOWS] += overflows
