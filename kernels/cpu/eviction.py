"""One call on one pool. The live cache and replay both run these; torch is not needed.

Every policy but clock ranks its slots in a tournament tree: leaf `slots + s` holds slot s's rank,
and each other node the lower of its two children. `slots` is padded to a power of two.
"""

import numpy as np

from ..policy import GAIN_LIMIT, IN_USE, RECENCY_SPAN, SCORE_FLOOR
from .compile import helper, inline
from .simd import view
from .vector_math import Array


@inline
def list_misses(pages: Array, slot_of: Array, missed: Array) -> int:
    count = 0
    for page in pages:
        if slot_of[page] < 0:
            missed[count] = page
            count += 1
    return count


@inline
def _assign(page: int, slot: int, slot_of: Array, page_in: Array) -> None:
    if page_in[slot] >= 0:
        slot_of[page_in[slot]] = -1
    page_in[slot], slot_of[page] = page, slot


@inline
def place_by_clock(
    pages: Array,
    missed: Array,
    slot_of: Array,
    page_in: Array,
    referenced: Array,
    hand: int,
    full_below: int,
) -> tuple[int, int, int]:
    """No slot below `full_below` is empty. Returns the overflows, the hand and the new bound."""
    slots, in_use = len(page_in), 2
    for page in pages:
        if slot_of[page] >= 0:
            referenced[slot_of[page]] = in_use
    placed = min(len(missed), slots - (len(pages) - len(missed)))
    for page in missed[:placed]:
        while full_below < slots and page_in[full_below] >= 0:
            full_below += 1
        slot = full_below
        while slot == slots:
            if referenced[hand] == 0:
                slot = hand
            elif referenced[hand] != in_use:
                referenced[hand] = 0
            hand = hand + 1 if hand + 1 < slots else 0
        _assign(page, slot, slot_of, page_in)
        referenced[slot] = in_use
    for page in pages:
        if slot_of[page] >= 0:
            referenced[slot_of[page]] = 1
    return len(missed) - placed, hand, full_below


@helper
def empty_tree(slots: int) -> Array:
    """Every slot has rank -1, so empty slots go first and in order."""
    leaves = 1
    while leaves < slots:
        leaves *= 2
    tree = np.full(2 * leaves, IN_USE, np.int64)
    tree[leaves : leaves + slots] = -1
    return tree


@inline
def settle(tree: Array) -> None:
    """Recomputes every inner node from the leaves."""
    for node in range(len(tree) // 2 - 1, 0, -1):
        tree[node] = min(tree[2 * node], tree[2 * node + 1])


@inline
def set_rank(tree: Array, slot: int, rank: int) -> None:
    node = (len(tree) >> 1) + slot
    while node and tree[node] != rank:
        tree[node] = rank
        rank = min(rank, tree[node ^ 1])
        node >>= 1


@inline
def place_by_rank(pages: Array, missed: Array, slot_of: Array, page_in: Array, tree: Array) -> int:
    """Returns the overflows. It leaves the call's slots ranked IN_USE, for the caller to rank."""
    for page in pages:
        if slot_of[page] >= 0:
            set_rank(tree, slot_of[page], IN_USE)
    leaves = len(tree) >> 1
    placed = min(len(missed), len(page_in) - (len(pages) - len(missed)))
    for page in missed[:placed]:
        node = 1
        while node < leaves:
            node = 2 * node + (tree[2 * node] != tree[1])
        _assign(page, node - leaves, slot_of, page_in)
        set_rank(tree, node - leaves, IN_USE)
    return len(missed) - placed


@inline
def rank_of(score: float, recency: int) -> int:
    return np.int64(view(np.float32(score), np.int32)) << 32 | recency


@inline
def rank_slots(tree: Array, page_in: Array, scores: Array, used: Array, now: int) -> None:
    leaves = tree[len(tree) >> 1 :]
    for slot in range(len(page_in)):
        if page_in[slot] >= 0:
            leaves[slot] = rank_of(scores[page_in[slot]], max(used[slot] - now + RECENCY_SPAN, 0))
    settle(tree)


@inline
def grow_gain(gain: float, growth: float, scores: Array) -> float:
    """Decays every score, relative to the gain that it returns."""
    gain = np.float32(gain) * np.float32(growth)
    if gain > GAIN_LIMIT:
        gain /= np.float32(GAIN_LIMIT)
        for page in range(len(scores)):
            scores[page] = floored(scores[page] * np.float32(1 / GAIN_LIMIT))
    return gain


@inline
def reward_hits(pages: Array, slot_of: Array, scores: Array, gain: float) -> None:
    for page in pages:
        if slot_of[page] >= 0:
            scores[page] += np.float32(gain)


@inline
def floored(score: float) -> float:
    return score if score >= np.float32(SCORE_FLOOR) else np.float32(0)
