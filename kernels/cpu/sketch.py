import numpy as np
from numba import prange

from ..buffers import StoreBuffers
from ..layout import GROUP, LOWEST_SCALE, NO_SKETCH, PLAN_BITS, RUN, SCALE_SHIFT, STEPS, Layout
from .cells import digest_address, header_address, page_address
from .codec import decode_key, moments, to_half
from .compile import helper, inline, threaded_kernel
from .half import from_half
from .plan import make_plan, read_plan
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
    where,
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
    plan = make_plan(layout, _keys(layout, table, row, head, group - group % RUN))
    keys = _keys(layout, table, row, head, group)
    start = digest_address(layout, table, row, head, group) + layout.sketch_at
    means, scales = memory(start, np.uint16), memory(start + layout.sketch_scales_at, np.uint8)
    for at in range(0, layout.width, LANES):
        bits = to_half(moments(keys, at)[0]) & ~PLAN_BITS | convert(load(plan, at), np.uint16)
        store(means, at, bits)
        for cell in range(GROUP):
            store(keys, (cell, at), load(keys, (cell, at)) - from_half(bits))
    channels, gains = np.empty(layout.coded + 1, np.int32), np.empty(layout.coded + 1, np.float32)
    read_plan(layout, start, channels, gains)
    codes = np.empty((GROUP, layout.coded), np.float32)
    for cell in range(GROUP):
        for at in range(layout.coded):
            channel = np.uint32(channels[at])
            codes[cell, at] = keys[cell, channel] = keys[cell, channel] / gains[at]
        scale = _encode(layout, codes[cell : cell + 1], _energy(keys[cell]))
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
def _encode(layout: Layout, kept: Array, whole_energy: float) -> float:
    """A gap's coded channels [1, coded] become their codes. Returns its scale."""
    energy, overlap = _energy(kept[0]), zeros()
    step = max(np.float32(np.sqrt(energy / layout.coded)), np.float32(1e-30)) / np.float32(STEPS)
    for at in range(0, layout.coded, LANES):
        store(kept, (0, at), rounded(load(kept, (0, at)) / step))
    rotate_rows(kept, layout.rotation)
    for at in range(0, layout.coded, LANES):
        x = load(kept, (0, at))
        size = convert(at_least(x * x, STEPS * STEPS * layout.rotation), np.float32) + 0.5
        store(kept, (0, at), where(at_least(x, 0), size, size * -1) + 1.5)
        overlap = overlap + absolute(x) * size
    stood_for = np.sqrt(energy * whole_energy)
    return np.float32(stood_for / (max(np.float64(total(overlap)), 1) * step))


@helper
def _pack(codes: Array, words: Array) -> None:
    quads = np.empty(4, np.int32)
    for at in range(0, codes.shape[1], LANES):
        for lane in range(LANES):
            packed = splat(0, np.int32)
            for part in range(4):
                own = convert(load(codes, (part * LANES + lane, at)), np.int32)
                packed = packed | own << 2 * part
            store(quads, 0, view(convert(packed, np.uint8), np.int32))
            for quad in range(4):
                words[4 * at + quad * LANES + lane] = quads[quad]


@inline
def read_cell_scales(layout: Layout, sketch: int, first: int) -> Vec:
    bits = convert(load(memory(sketch + layout.sketch_scales_at, np.uint8), first), np.int32)
    return view(bits + LOWEST_SCALE << SCALE_SHIFT, np.float32)
