import numpy as np
from numba import prange

from ..buffers import StoreBuffers
from ..layout import GROUP, NO_SKETCH, Layout
from .cells import digest_address, page_address
from .codec import decode_key, key_moments, to_half
from .compile import helper, threaded_kernel
from .simd import (
    LANES,
    at_least,
    convert,
    load,
    memory,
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
