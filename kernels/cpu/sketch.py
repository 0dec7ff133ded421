import numpy as np
from numba import prange

from ..buffers import StoreBuffers
from ..layout import GROUP, MINMAX, NO_SKETCH, Layout
from .cells import digest_address, page_address
from .codec import decode_key, key_moments, to_half
from .compile import helper, inline, threaded_kernel
from .half import from_half
from .simd import (
    LANES,
    at_least,
    bitwise_union,
    broadcast,
    convert,
    larger,
    load,
    memory,
    multiply_add,
    smaller,
    store,
)
from .vector_math import Array

_SHIFTS = np.array([8 * (channel % 4) + 2 * (channel // 4) for channel in range(16)], np.int32)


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
    keys = np.empty((GROUP, width), np.float32)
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
            for cell in range(GROUP):
                gap = load(keys, (cell, at)) - mean
                codes = at_least(gap, deviation * -1) + at_least(gap, 0) + at_least(gap, deviation)
                words[at // LANES * GROUP + cell] = bitwise_union(codes << load(_SHIFTS, 0))


@inline
def decode_sketch(layout: Layout, sketch: int, out: Array) -> None:
    """Fills float32 out[GROUP, width] with the keys that a two-bit sketch stands for."""
    header, words = memory(sketch, np.uint16), memory(sketch + 4 * layout.width, np.int32)
    shifts = load(_SHIFTS, 0)
    for at in range(0, layout.width, LANES):
        deviation = from_half(load(header, layout.width + at))
        lowest = multiply_add(deviation, -1.5, from_half(load(header, at)))
        for cell in range(GROUP):
            codes = (broadcast(words, at // LANES * GROUP + cell) >> shifts) & 3
            store(out, (cell, at), multiply_add(convert(codes, np.float32), deviation, lowest))
