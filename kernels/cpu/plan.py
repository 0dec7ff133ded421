"""A sketch's plan: which channels are coded, and with what gains."""

from typing import NamedTuple

import numpy as np

from ..layout import (
    CODED_BLOCK,
    CONSTANT,
    FLAT_RATIO,
    GAIN_OCTAVES,
    PLAN_BITS,
    PLAN_BLOCK,
    WIDE,
    WIDER,
    Layout,
)
from .codec import moments, to_half
from .compile import borrowing, helper, inline
from .lanes import lanes_from
from .ranking import take_top
from .simd import LANES, convert, item, load, memory, splat, store, view
from .vector_math import Array


class Plan(NamedTuple):
    """Each has a place for each code."""

    channels: Array  # int32
    gains: Array
    twin_gains: Array  # in a flat block, that of the channel CODED_BLOCK further on; else 0


@helper
def make_plan(layout: Layout, keys: Array) -> Array:
    """int32 [width], from the keys of a run's first group."""
    worths, logs = np.empty(layout.width, np.int32), np.empty(layout.width, np.uint16)
    variances = np.empty(layout.width, np.float32)
    for at in range(0, layout.width, LANES):
        mean, deviation = moments(keys, at)
        variance = deviation * deviation
        store(variances, at, variance)
        store(worths, at, view(variance * (variance + mean * mean), np.int32))
        store(logs, at, to_half(deviation))
    plan = np.zeros(layout.width, np.int32)
    for start in range(0, layout.width, PLAN_BLOCK):
        block = slice(start, start + PLAN_BLOCK)
        _flag_coded(worths[block], variances[block], layout.coded - start // 2, plan[block])
    varying = sums = 0
    for channel in range(layout.width):
        if plan[channel] and logs[channel] > CONSTANT:
            varying, sums = varying + 1, sums + np.int64(logs[channel])
    for channel in range(layout.width):
        excess = np.int64(logs[channel]) * varying - sums
        plan[channel] *= 1 + (excess > WIDE * varying) + (excess > WIDER * varying)
    return plan


@helper
def _flag_coded(worths: Array, variances: Array, codes_left: int, flags: Array) -> None:
    better, excess = np.empty(min(codes_left, CODED_BLOCK), np.int32), 0.0
    take_top(worths, len(better), 30, better)
    for channel in better:
        flags[channel] = 1
    for channel in range(len(flags)):
        excess += np.float64(variances[channel]) * (1 if flags[channel] else -FLAT_RATIO)
    if excess < 0 and len(flags) == PLAN_BLOCK:
        flags.fill(1)


@helper
def blank_plan(layout: Layout) -> Plan:
    rows = np.zeros((3, layout.coded), np.float32)
    return Plan(rows[0].view(np.int32), rows[1], rows[2])


@borrowing
def read_plan(layout: Layout, sketch: int, plan: Plan) -> int:
    """Returns how many terms a logit has: one for each code, or two if some block is flat."""
    means, terms = memory(sketch, np.uint16), layout.coded
    for start in range(0, layout.width, PLAN_BLOCK):
        first, count = start // 2, 0
        most = min(layout.coded - first, CODED_BLOCK)
        for channel in range(start, min(start + PLAN_BLOCK, layout.width)):
            if count < most:
                plan.channels[np.uint64(first + count)] = channel
                plan.gains[np.uint64(first + count)] = _gain(means, channel)
            count += item(means, channel) & PLAN_BITS != 0
        for code in range(first, first + most):
            twin = _gain(means, code + first + CODED_BLOCK) if count == PLAN_BLOCK else 0
            plan.twin_gains[np.uint64(code)] = twin
        if count == PLAN_BLOCK:
            terms = 2 * layout.coded
    return terms


@inline
def _gain(means: Array, channel: int) -> int:
    """0 for a channel that is not coded."""
    return 1 << GAIN_OCTAVES * (np.int64(item(means, channel)) & PLAN_BITS) >> GAIN_OCTAVES


@inline
def plans_differ(layout: Layout, sketch: int, other: int) -> bool:
    differences = splat(0, np.uint16)
    for at in range(0, layout.width, LANES):
        ours, theirs = load(memory(sketch, np.uint16), at), load(memory(other, np.uint16), at)
        differences = differences | ours - theirs
    return lanes_from(convert(differences & PLAN_BITS, np.int32), splat(1, np.int32)) != 0
