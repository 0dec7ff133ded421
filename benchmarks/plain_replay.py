"""The eviction policies in plain Python, straight from their definitions.

It is the baseline of the replay benchmark, and the independent model that tests compare with.
A pool's calls are a list of (pages, weights).
"""

import heapq
from collections import defaultdict
from collections.abc import Sequence

Calls = Sequence[tuple[Sequence[int], Sequence[float]]]


def misses(policy: str, calls: Calls, slots: int, decay: float = 0.5, every: int = 64) -> int:
    return (
        _clock(calls, slots) if policy == "clock" else _ranked(policy, calls, slots, decay, every)
    )


def _clock(calls: Calls, slots: int) -> int:
    ring: list[int] = []
    referenced: dict[int, bool] = {}
    hand = total = 0
    for pages, _ in calls:
        missed, needed = [page for page in pages if page not in referenced], set(pages)
        total += len(missed)
        for page in missed[: slots - len(pages) + len(missed)]:
            if len(ring) < slots:
                ring.append(page)
            else:
                while ring[hand] in needed or referenced[ring[hand]]:
                    referenced[ring[hand]] = False
                    hand = (hand + 1) % slots
                del referenced[ring[hand]]
                ring[hand], hand = page, (hand + 1) % slots
            referenced[page] = True
        referenced.update((page, True) for page in pages if page in referenced)
    return total


def _ranked(policy: str, calls: Calls, slots: int, decay: float, every: int) -> int:
    uses: dict[int, list[int]] = defaultdict(lambda: [len(calls)])
    for now in reversed(range(len(calls) if policy == "oracle" else 0)):
        for page in calls[now][0]:
            uses[page].append(now)
    scores: dict[int, float] = defaultdict(float)
    ranks: dict[int, tuple[float, ...]] = {}  # of the resident pages; the lowest is evicted
    loaded, total, gain = {}, 0, 1.0  # a growing gain stands for decaying every score
    for now, (pages, weights) in enumerate(calls):
        hits = [page for page in pages if page in ranks]
        missed = [page for page in pages if page not in ranks]
        total += len(missed)
        if policy == "lrfu":
            gain /= decay ** (1 / every)
            for page in hits:
                scores[page] += gain
        elif policy == "lrfu-weighted":
            gain /= 1 if (now + 1) % every else decay
            cut = _cut(weights)
            for page, weight in zip(pages, weights, strict=True):
                scores[page] += gain * (weight >= cut)
        elif policy == "oracle":
            for page in pages:
                uses[page].pop()
        for page in hits:
            del ranks[page]
        loads = missed[: slots - len(hits)]
        for page in heapq.nsmallest(len(ranks) + len(hits) + len(loads) - slots, ranks, ranks.get):
            del ranks[page]
        loaded.update(dict.fromkeys(loads, now))
        for page in hits + loads:
            if policy == "oracle":
                ranks[page] = (-uses[page][-1], -page)
            else:
                age = loaded[page] if policy == "lrfu-weighted" else now
                ranks[page] = (scores[page], age, page)
    return total


def _cut(weights: Sequence[float], fraction: float = 0.9) -> float:
    wanted = fraction * sum(weights)
    for weight in sorted(weights, reverse=True):
        wanted -= weight
        if wanted <= 0:
            break
    return weight
