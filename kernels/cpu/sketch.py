import numpy as np
from numba import prange

from ..buffers import StoreBuffers
from ..layout import GROUP, MINMAX, NO_SKETCH, Layout
from .cells import digest_address, page_address
from .codec import decode_key, key_moments, to_half
from .compile import helper, inline, threaded_kernel
from .half import from_half
from .lanes import load_quads
from .simd import (
    LANES,
    Vec,
    at_least,
    convert,
    larger,
    load,
    memory,
    multiply_add,
    smaller,
    splat,
    store,
    view,
)
from .vector_math import Array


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
    width, digest = layout.width, digest_address(layout, table, row, head, group)
    keys, quads = np.empty((GROUP, width), np.float32), np.empty(4, np.int32)
    for cell in range(GROUP):
        page = page_address(layout, table, row, head, (group * GROUP + cell) // layout.page)
        decode_key(layout, page, cell % layout.page, digest, keys, cell)
    halves = memory(digest + layout.sketch_at, np.uint16)
    words = memory(digest + layout.sketch_at + 4 * width, np.int32)
    for at in range(0, width, LANES):
        if layout.sketch == MINMAX:
            for page in range(layout.group_pages):
                low = high = load(keys, (page * layout.page, at))
                for cell in range(page * layout.page, (page + 1) * layout.page):
                    low, high = (
                        smaller(low, load(keys, (cell, at))),
                        larger(high, load(keys, (cell, at))),
                    )
                store(halves, 2 * page * width + at, to_half(low))
                store(halves, (2 * page + 1) * width + at, to_half(high))
        else:
            first = page_address(layout, table, row, head, group * layout.group_pages)
            mean, deviation = key_moments(layout, keys, first, digest, at)
            store(halves, at, to_half(mean))
            store(halves, width + at, to_half(deviation))
            for lane in range(LANES):
                packed = splat(0, np.int32)
                for part in range(4):
                    gap = load(keys, (part * LANES + lane, at)) - mean
                    codes = at_least(gap, deviation * -1) + at_least(gap, 0)
                    packed = packed | (codes + at_least(gap, deviation)) << 2 * part
                store(quads, 0, view(convert(packed, np.uint8), np.int32))
                for quad in range(4):
                    words[4 * at + quad * LANES + lane] = quads[quad]


@inline
def decode_sketch(layout: Layout, sketch: int, out: Array) -> None:
    """Fills float32 out[GROUP, width] with the keys that a two-bit sketch stands for."""
    header, codes = memory(sketch, np.uint16), memory(sketch + 4 * layout.width, np.uint8)
    for at in range(0, layout.width, LANES):
        deviation = from_half(load(header, layout.width + at))
        lowest = multiply_add(deviation, -1.5, from_half(load(header, at)))
        for lane in range(LANES):
            first = LANES * at + 4 * lane
            starts = first, first + GROUP, first + 2 * GROUP, first + 3 * GROUP
            packed = convert(load_quads(codes, starts), np.int32)
            store(out, (lane, at), _key(packed, deviation, lowest))
            store(out, (LANES + lane, at), _key(packed >> 2, deviation, lowest))
            store(out, (2 * LANES + lane, at), _key(packed >> 4, deviation, lowest))
            store(out, (3 * LANES + lane, at), _key(packed >> 6, deviation, lowest))


@inline
def _key(packed: Vec, deviation: Vec, lowest: Vec) -> Vec:
    return multiply_add(convert(packed & 3, np.float32), deviation, lowest)
