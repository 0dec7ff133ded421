"""A sketch's plan: which channels are coded, and with what gains."""

import numpy as np

from ..layout import CODED_BLOCK, CONSTANT, GAIN_OCTAVES, PLAN_BITS, PLAN_BLOCK, WIDE, WIDER, Layout
from .codec import moments, to_half
from .compile import borrowing, helper, inline
from .lanes import lanes_from
from .ranking import take_top
from .simd import LANES, convert, item, load, memory, splat, store, view
from .vector_math import Array


@helper
def make_plan(layout: Layout, keys: Array) -> Array:
    """int32 [width], from the keys of a run's first group."""
    worths, logs = np.empty(layout.width, np.int32), np.empty(layout.width, np.uint16)
    for at in range(0, layout.width, LANES):
        mean, deviation = moments(keys, at)
        variance = deviation * deviation
        store(worths, at, view(variance * (variance + mean * mean), np.int32))
        store(logs, at, to_half(deviation))
    plan, coded = np.zeros(layout.width, np.int32), np.empty(CODED_BLOCK, np.int32)
    varying = sums = 0
    for start in range(0, layout.width, PLAN_BLOCK):
        count = min(layout.coded - start // 2, CODED_BLOCK)
        take_top(worths[start : start + PLAN_BLOCK], count, 30, coded)
        for channel in coded[:count]:
            plan[start + channel], log = 1, np.int64(logs[start + channel])
            if log > CONSTANT:
                varying, sums = varying + 1, sums + log
    for channel in range(layout.width):
        excess = np.int64(logs[channel]) * varying - sums
        plan[channel] *= 1 + (excess > WIDE * varying) + (excess > WIDER * varying)
    return plan


@borrowing
def read_plan(layout: Layout, sketch: int, channels: Array, gains: Array) -> None:
    """Lists the coded channels and their gains. Both arrays need room for one more."""
    means, count = memory(sketch, np.uint16), 0
    for channel in range(layout.width):
        number = np.int64(item(means, channel)) & PLAN_BITS
        channels[np.uint64(count)] = channel
        gains[np.uint64(count)] = 1 << GAIN_OCTAVES * number >> GAIN_OCTAVES
        count = min(count + (number != 0), layout.coded)


@inline
def plans_differ(layout: Layout, sketch: int, other: int) -> bool:
    differences = splat(0, np.uint16)
    for at in range(0, layout.width, LANES):
        ours, theirs = load(memory(sketch, np.uint16), at), load(memory(other, np.uint16), at)
        differences = differences | ours - theirs
    return lanes_from(convert(differences & PLAN_BITS, np.int32), splat(1, np.int32)) != 0
