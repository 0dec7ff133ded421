"""From scores to weights, and from weights to the highest few.

`load` turns LLVM's vectoriser off for its function, so plain loops are helpers of their own.
"""

import numpy as np

from .compile import helper, inline
from .lanes import lanes_from, lowest_bit
from .simd import LANES, larger, largest, load, multiply_add, splat, store, total, view
from .vector_math import LOWEST, Array, exp2, zeros


@helper
def softmax_mass(scores: Array, count: int, weights: Array) -> None:
    """Sums the heads' softmaxes over scores[:, :count] and the window's scores[:, -1].
    `weights` has room for whole vectors."""
    mass = np.empty(count + 1 + LANES, np.float32)
    whole = count - count % LANES
    fill(weights, 0)
    for member in range(len(scores)):
        top, sums = splat(LOWEST, np.float32), zeros()
        for at in range(0, whole, LANES):
            store(mass, at, load(scores, (member, at)))
            top = larger(load(mass, at), top)
        store(mass, whole, splat(LOWEST, np.float32))
        for at in range(whole, count):
            mass[at] = scores[member, at]
        mass[count] = scores[member, -1]
        peak = largest(larger(load(mass, whole), top))
        for at in range(0, count + 1, LANES):
            store(mass, at, exp2(load(mass, at) - peak))
            sums = sums + load(mass, at)
        share = np.float32(1) / max(total(sums), np.float32(1))
        for at in range(0, count, LANES):
            store(weights, at, multiply_add(load(mass, at), share, load(weights, at)))


@helper
def fill(values: Array, value: int) -> None:
    for at in range(len(values)):
        values[at] = value


@helper
def count_from(ranks: Array, least: int) -> int:
    count = np.int32(0)
    for at in range(len(ranks)):
        count = np.int32(count + (ranks[at] >= least))
    return count


@helper
def list_from(ranks: Array, least: int, listed: Array) -> int:
    """Lists the places of the int32 ranks that reach `least`, and returns how many they are."""
    count, whole = 0, len(ranks) - len(ranks) % LANES
    for start in range(0, whole, LANES):
        flags = lanes_from(load(ranks, start), splat(least, np.int32))
        while flags:
            listed[np.uint64(count)] = start + lowest_bit(flags)
            count, flags = count + 1, flags & flags - 1
    for at in range(whole, len(ranks)):
        if ranks[at] >= least:
            listed[count] = at
            count += 1
    return count


@helper
def take_top(ranks: Array, count: int, top_bit: int, chosen: Array) -> int:
    """Lists the `count` highest in ascending order, the earlier of equals first; returns the cut.

    Ranks are int32 from 0 up, and the cut is found one bit at a time, by counting. As soon as few
    ranks are still in question, only those are counted.
    """
    cut, bit, reached = np.int32(0), top_bit, len(ranks)
    while bit >= 0 and reached > 2 * count:
        cut, reached = _raise_cut(ranks, count, cut, reached, bit)
        bit -= 1
    places, few = np.empty(reached, np.int32), np.empty(reached, np.int32)
    for index in range(list_from(ranks, cut, places)):
        few[index] = ranks[np.uint32(places[index])]
    while bit >= 0:
        cut, reached = _raise_cut(few, count, cut, reached, bit)
        bit -= 1
    ties, taken = count - count_from(few, np.int32(cut + 1)), 0
    for index in range(len(few)):  # with no branch to mispredict
        tied = few[index] == cut
        places[np.uint64(taken)] = places[index]
        taken += (few[index] > cut) | (tied & (ties > 0))
        ties -= tied
    for index in range(taken):
        chosen[index] = places[index]
    return cut


@inline
def _raise_cut(ranks: Array, count: int, cut: int, reached: int, bit: int) -> tuple[int, int]:
    higher = np.int32(cut | 1 << bit)
    above = np.int64(count_from(ranks, higher))
    return (higher, above) if above >= count else (cut, reached)


@inline
def as_rank(weight: float) -> int:
    """Floats from 0 up sort as their bits do."""
    return view(np.float32(weight), np.int32)
