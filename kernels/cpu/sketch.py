import numpy as np
from numba import prange

from ..buffers import StoreBuffers
from ..layout import (
    CODED_BLOCK,
    GROUP,
    LOWEST_SCALE,
    NO_SKETCH,
    PLAN_BITS,
    RUN,
    SCALE_SHIFT,
    SIGN_WEIGHT,
    STEPS,
    Layout,
)
from .cells import digest_address, header_address, page_address
from .codec import decode_key, moments, to_half
from .compile import helper, inline, threaded_kernel
from .half import from_half
from .plan import Plan, blank_plan, make_plan, read_plan
from .rotation import rotate_rows
from .simd import (
    LANES,
    Vec,
    absolute,
    at_least,
    convert,
    load,
    memory,
    rounded,
    splat,
    store,
    total,
    view,
)
from .vector_math import Array, zeros


def sketch(buffers: StoreBuffers, row: int, first: int, count: int) -> None:
    _sketch(buffers.layout, buffers.table.numpy(), buffers.window.shape[1], row, first, count)


@threaded_kernel
def _sketch(
    threads: int, layout: Layout, table: Array, heads: int, row: int, first: int, count: int
) -> None:
    for task in prange(count * heads):
        offset, head = divmod(np.int64(task), heads)
        sketch_group(layout, table, row, head, first + offset)


@helper
def sketch_group(layout: Layout, table: Array, row: int, head: int, group: int) -> None:
    if layout.sketch == NO_SKETCH:
        return
    numbers = make_plan(layout, _keys(layout, table, row, head, group - group % RUN))
    keys = _keys(layout, table, row, head, group)
    start = digest_address(layout, table, row, head, group) + layout.sketch_at
    means, scales = memory(start, np.uint16), memory(start + layout.sketch_scales_at, np.uint8)
    for at in range(0, layout.width, LANES):
        bits = to_half(moments(keys, at)[0]) & ~PLAN_BITS | convert(load(numbers, at), np.uint16)
        store(means, at, bits)
        for cell in range(GROUP):
            store(keys, (cell, at), load(keys, (cell, at)) - from_half(bits))
    plan, codes = blank_plan(layout), np.empty((GROUP, layout.coded), np.int32)
    read_plan(layout, start, plan)
    halves, count = np.zeros((2, layout.coded), np.float32), np.count_nonzero(numbers)
    for cell in range(GROUP):
        _take_coded(plan, keys[cell], halves)
        scale = _encode(layout, plan, count, halves, _energy(keys[cell]), codes[cell])
        nearest = (view(scale, np.int32) + (1 << SCALE_SHIFT - 1)) >> SCALE_SHIFT
        scales[cell] = min(max(nearest - LOWEST_SCALE, 0), 255)
    _pack(codes, memory(start + layout.sketch_codes_at, np.int32))


@helper
def _keys(layout: Layout, table: Array, row: int, head: int, group: int) -> Array:
    keys = np.empty((GROUP, layout.width), np.float32)
    header = header_address(layout, table, row, head, group)
    for cell in range(GROUP):
        page = page_address(layout, table, row, head, (group * GROUP + cell) // layout.page)
        decode_key(layout, page, cell % layout.page, header, keys, cell)
    return keys


@inline
def _energy(gap: Array) -> float:
    sums = splat(0, np.float64)
    for at in range(0, len(gap), LANES):
        x = convert(load(gap, at), np.float64)
        sums = sums + x * x
    return total(sums)


@inline
def _take_coded(plan: Plan, gap: Array, halves: Array) -> None:
    """Divides a gap by its gains, and copies each code's channel and its twin or 0 to `halves`."""
    for code in range(halves.shape[1]):
        channel, twin_gain = plan.channels[code], plan.twin_gains[code]
        gap[channel] /= plan.gains[code]
        halves[0, code], halves[1, code] = gap[channel], 0
        if twin_gain:
            gap[channel + CODED_BLOCK] /= twin_gain
            halves[1, code] = gap[channel + CODED_BLOCK]


@inline
def _encode(
    layout: Layout, plan: Plan, channels: int, halves: Array, whole_energy: float, codes: Array
) -> float:
    """Fills a cell's codes from its gap in that many channels, and returns its scale."""
    energy, overlap = _energy(halves[0]) + _energy(halves[1]), zeros()
    step = max(np.float32(np.sqrt(energy / channels)), np.float32(1e-30)) / np.float32(STEPS)
    for half in range(2):
        for at in range(0, layout.coded, LANES):
            store(halves, (half, at), rounded(load(halves, (half, at)) / step))
    rotate_rows(layout, halves, layout.coded)
    for at in range(0, layout.coded, LANES):
        first, second = load(halves, (0, at)), load(halves, (1, at))
        high, far = at_least(first, 0), at_least(first * first, STEPS * STEPS * layout.rotation)
        low, weight = high + far + 1 & 1, convert(far, np.float32) + 0.5
        if plan.twin_gains[at]:
            low, weight = at_least(second, 0), zeros() + SIGN_WEIGHT
        store(codes, at, high << 1 | low)
        overlap = overlap + (absolute(first) + absolute(second)) * weight
    stood_for = np.sqrt(energy * whole_energy)
    return np.float32(stood_for / (max(np.float64(total(overlap)), 1) * step))


@helper
def _pack(codes: Array, words: Array) -> None:
    quads = np.empty(4, np.int32)
    for at in range(0, codes.shape[1], LANES):
        for lane in range(LANES):
            packed = splat(0, np.int32)
            for part in range(4):
                packed = packed | load(codes, (part * LANES + lane, at)) << 2 * part
            store(quads, 0, view(convert(packed, np.uint8), np.int32))
            for quad in range(4):
                words[4 * at + quad * LANES + lane] = quads[quad]


@inline
def read_cell_scales(layout: Layout, sketch: int, first: int) -> Vec:
    bits = convert(load(memory(sketch + layout.sketch_scales_at, np.uint8), first), np.int32)
    return view(bits + LOWEST_SCALE << SCALE_SHIFT, np.float32)
