"""Running a policy over a trace, on the live pool's own eviction code.

A ranked policy is only a rule for ranking the slots that a call has just used.
"""

import threading
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..kernels.cpu.compile import helper, inline, kernel
from ..kernels.cpu.eviction import (
    empty_tree,
    grow_gain,
    list_misses,
    place_by_clock,
    place_by_rank,
    rank_of,
    rank_slots,
    reward_hits,
    set_rank,
    settle,
)
from ..kernels.cpu.vector_math import Array
from ..kernels.policy import RECENCY_SPAN
from .pools import Pools, widest_call

POLICIES = ("clock", "lru", "lrfu", "lrfu-weighted", "oracle")
_CLOCK, _LRU, _LRFU, _WEIGHTED, _ORACLE = range(5)
_NEVER = 2**31 - 1
_DONE, _STOP = range(2)  # the cells through which a run and its caller talk


class Rules(NamedTuple):
    growth: float  # lrfu: the gain's factor per call
    weighted_growth: float  # lrfu-weighted: the same, every `decay_every` calls
    decay_every: int
    reward: float
    top_fraction: float


def run_policy(
    pools: Pools, policy: str, slots: int, rules: Rules, progress: Callable[[int], object]
) -> Array:
    """int64 [pools, 2]: misses and overflows. `progress` gets the lookups since its last call."""
    counts, signals = np.zeros((len(pools.unique), 2), np.int64), np.zeros(2, np.int64)
    missed = np.empty(widest_call(pools), np.int32)
    arguments = pools, POLICIES.index(policy), slots, rules, missed, counts, signals
    failures: list[BaseException] = []

    def work() -> None:
        try:
            _run(*arguments)
        except BaseException as error:
            failures.append(error)

    # Compiled code hears no Ctrl-C and draws no progress, so this thread stays free for both.
    worker, reported = threading.Thread(target=work, daemon=True), 0
    worker.start()
    try:
        while True:
            worker.join(0.2)
            alive, done = worker.is_alive(), int(signals[_DONE])
            progress(done - reported)
            reported = done
            if not alive:
                break
    finally:
        signals[_STOP] = 1
    for failure in failures:
        raise failure
    return counts


@kernel
def _run(
    pools: Pools,
    policy: int,
    slots: int,
    rules: Rules,
    missed: Array,
    counts: Array,
    signals: Array,
) -> None:
    for pool in range(len(pools.unique)):
        starts = pools.starts[pools.call_bounds[pool] : pools.call_bounds[pool + 1]]
        lookups = pools.pages[pools.page_bounds[pool] : pools.page_bounds[pool + 1]]
        unique = pools.unique[pool]
        if slots >= unique:
            counts[pool, 0] = unique
            signals[_DONE] += len(lookups)
        else:
            sizes = unique, slots
            _run_pool(
                pools.words, starts, lookups, sizes, policy, rules, missed, counts[pool], signals
            )


@helper
def _run_pool(
    words: Array,
    starts: Array,
    lookups: Array,
    sizes: tuple[int, int],
    policy: int,
    rules: Rules,
    missed: Array,
    counts: Array,
    signals: Array,
) -> None:
    unique, slots = sizes
    next_use = _next_uses(lookups, unique) if policy == _ORACLE else lookups
    slot_of, page_in = np.full(unique, -1, np.int32), np.full(slots, -1, np.int32)
    scores = np.zeros(unique if policy in (_LRFU, _WEIGHTED) else 0, np.float32)
    used, tree = np.zeros(slots, np.int64), empty_tree(1 if policy == _CLOCK else slots)
    settle(tree)
    now, hand, full_below, seen, gain = 0, 0, 0, 0, np.float32(1)
    for call, start in enumerate(starts):
        if signals[_STOP]:
            return
        k = words[start + 1]
        pages = lookups[now : now + k]
        misses = missed[: list_misses(pages, slot_of, missed)]
        if policy in (_LRFU, _WEIGHTED):
            growth = rules.growth
            if policy == _WEIGHTED:
                growth = 1.0 if (call + 1) % rules.decay_every else rules.weighted_growth
            before, gain = gain, grow_gain(gain, growth, scores[:seen])
            if gain != before * np.float32(growth):  # every score has just shrunk
                rank_slots(tree, page_in, scores, used, RECENCY_SPAN)
            if policy == _LRFU:
                reward_hits(pages, slot_of, scores, gain)
            else:
                weights = words[start + 2 + k : start + 2 + 2 * k].view(np.float32)
                _reward_top(pages, weights, rules.top_fraction, scores, gain * rules.reward)
            for page in misses:
                seen = max(seen, page + 1)
        if policy == _CLOCK:
            overflows, hand, full_below = place_by_clock(
                pages, misses, slot_of, page_in, used, hand, full_below
            )
        else:
            overflows = place_by_rank(pages, misses, slot_of, page_in, tree)
            if policy == _WEIGHTED:  # here a slot's age counts from its load
                for index, page in enumerate(misses[: len(misses) - overflows]):
                    used[slot_of[page]] = now + index
            _rerank(policy, pages, now, slot_of, used, scores, next_use, tree)
        counts[0] += len(misses)
        counts[1] += overflows
        signals[_DONE] += k
        now += k


@inline
def _rerank(
    policy: int,
    pages: Array,
    now: int,
    slot_of: Array,
    used: Array,
    scores: Array,
    next_use: Array,
    tree: Array,
) -> None:
    for index, page in enumerate(pages):
        slot = slot_of[page]
        if slot < 0:
            continue
        if policy != _WEIGHTED:
            used[slot] = now + index
        if policy == _ORACLE:
            set_rank(tree, slot, _NEVER - next_use[now + index])
        else:
            set_rank(
                tree, slot, used[slot] if policy == _LRU else rank_of(scores[page], used[slot])
            )


@helper
def _next_uses(lookups: Array, unique: int) -> Array:
    following, next_use = np.full(unique, _NEVER, np.int32), np.empty_like(lookups)
    for index in range(len(lookups) - 1, -1, -1):
        next_use[index], following[lookups[index]] = following[lookups[index]], index
    return next_use


@helper
def _reward_top(pages: Array, weights: Array, fraction: float, scores: Array, gain: float) -> None:
    """Rewards the heaviest pages that cover `fraction` of the weight, and any tied with them."""
    rest, wanted = weights.copy(), 0.0
    for weight in weights:
        wanted += weight
    wanted *= fraction
    while True:  # quickselect, by weight instead of by count
        cut, above, at_cut = rest[len(rest) // 2], 0.0, 0.0
        for weight in rest:
            above += weight * (weight > cut)
            at_cut += weight * (weight == cut)
        higher, kept = above > 0 and above >= wanted, 0
        if not higher:
            wanted -= above + at_cut
        for weight in rest[: len(rest) if wanted > 0 else 0]:
            rest[kept] = weight
            kept += weight > cut if higher else weight < cut
        if not kept:
            break
        rest = rest[:kept]
    for index, page in enumerate(pages):
        scores[page] += np.float32(gain) * (weights[index] >= cut)
