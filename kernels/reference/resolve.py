import torch
from torch import Tensor

from ..buffers import PoolBuffers, Selection
from ..policy import (
    CLOCK,
    FORECAST,
    FORECAST_KEEP,
    GAIN_LIMIT,
    LRFU,
    RECENCY_SPAN,
    SCORE_FLOOR,
)
from .cells import step_pools

_Pool = tuple[int, ...]  # (row, head)


def resolve(pool: PoolBuffers, selection: Selection) -> None:
    """Gives the called pages slots, counts, and lists the misses. An overflow gets no slot."""
    call = selection.call
    for asked, at in step_pools(selection.step, pool.cursor.shape[1]):
        pages = call.pages[asked][: call.counts[asked]].long()
        slot_of, page_in = pool.slot_of[at], pool.page_in[at]
        hits, missed = pages[slot_of[pages] >= 0], pages[slot_of[pages] < 0]
        selection.misses.pages[asked][: len(missed)] = missed
        selection.misses.counts[asked] = len(missed)
        if not len(pages):
            continue
        _score(pool, at, hits, call.nearness[asked][: call.sealed_counts[asked]])

        in_use = set(slot_of[hits].tolist())
        victims = (page_in < 0).nonzero()[: len(missed), 0].tolist()
        in_use.update(victims)
        wanted = min(len(missed) - len(victims), len(page_in) - len(in_use))
        victims += (_sweep if pool.policy == CLOCK else _lowest)(pool, at, in_use, wanted)
        for page, slot in zip(missed.tolist(), victims, strict=False):
            if page_in[slot] >= 0:
                slot_of[page_in[slot]] = -1
            page_in[slot], slot_of[page] = page, slot

        placed = (slot_of[pages] >= 0).nonzero()[:, 0]
        if pool.policy == CLOCK:
            pool.used[at][slot_of[pages[placed]]] = 1
        else:  # numbering lookups, not calls, breaks ties within a call by page
            pool.used[at][slot_of[pages[placed]]] = pool.cursor[at] + placed
            pool.cursor[at] += len(pages)
        tally = [len(pages), len(missed), len(missed) - len(victims)]
        pool.counters[at] += pool.counters.new_tensor(tally)


def _score(pool: PoolBuffers, at: _Pool, hits: Tensor, nearness: Tensor) -> None:
    scores = pool.scores[at][: len(nearness)]
    if pool.policy == LRFU:
        pool.gain[at] *= pool.growth
        if pool.gain[at] > GAIN_LIMIT:
            pool.gain[at] /= GAIN_LIMIT
            scores.copy_(_floored(scores / GAIN_LIMIT))
        scores[hits] += pool.gain[at]
    elif pool.policy == FORECAST:
        scores.copy_(_floored(scores * FORECAST_KEEP + nearness * (1 - FORECAST_KEEP)))


def _floored(scores: Tensor) -> Tensor:
    return torch.where(scores >= SCORE_FLOOR, scores, 0)


def _sweep(pool: PoolBuffers, at: _Pool, in_use: set[int], wanted: int) -> list[int]:
    referenced, hand = pool.used[at].tolist(), int(pool.cursor[at])
    victims: list[int] = []
    while len(victims) < wanted:
        if hand not in in_use:
            if not referenced[hand]:
                victims.append(hand)
                in_use.add(hand)
            referenced[hand] = 0
        hand = (hand + 1) % len(referenced)
    pool.used[at], pool.cursor[at] = pool.used.new_tensor(referenced), hand
    return victims


def _lowest(pool: PoolBuffers, at: _Pool, in_use: set[int], wanted: int) -> list[int]:
    scores = pool.scores[at][pool.page_in[at]].tolist()
    used = pool.used[at].clamp(min=pool.cursor[at] - RECENCY_SPAN).tolist()
    candidates = [slot for slot in range(len(used)) if slot not in in_use]
    return sorted(candidates, key=lambda slot: (scores[slot], used[slot]))[:wanted]
