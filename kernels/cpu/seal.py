import numpy as np
from numba import prange
from torch import Tensor

from ..buffers import StoreBuffers
from ..layout import GROUP, Q4, SCALE_BLOCK, Layout
from .cells import CODECS, as_bytes, header_address, page_address
from .codec import decode_raw, encode, is_swamped, moments, read_header, to_half
from .compile import helper, threaded_kernel
from .simd import LANES, load, memory, square_root, store
from .vector_math import Array


def seal(buffers: StoreBuffers, row: int, first: int, kv: Tensor) -> None:
    rows = as_bytes(kv.contiguous())
    _seal(buffers.layout, buffers.table.numpy(), row, first, rows, CODECS[kv.dtype])


@threaded_kernel
def _seal(
    threads: int, layout: Layout, table: Array, row: int, first: int, kv: Array, codec: int
) -> None:
    for task in prange(len(kv) * (kv.shape[2] // GROUP)):
        offset, head = divmod(np.int64(task), len(kv))
        keys, values = kv[head, 0, offset * GROUP :], kv[head, 1, offset * GROUP :]
        sources = np.int64(keys.ctypes.data), np.int64(values.ctypes.data)
        seal_group(layout, table, row, head, first + offset, sources, kv.shape[3], codec)


@helper
def seal_group(
    layout: Layout,
    table: Array,
    row: int,
    head: int,
    group: int,
    sources: tuple[int, int],
    row_bytes: int,
    codec: int,
) -> None:
    """`sources` are the addresses of one head's GROUP raw keys and values."""
    rows = np.empty((GROUP, layout.width), np.float32)
    pages = page_address(layout, table, row, head, group * layout.group_pages)
    header = memory(header_address(layout, table, row, head, group), np.uint16)
    parts = (
        (layout.key_codec, 0, layout.key_row_bytes, layout.key_scales_at, layout.key_scales),
        (
            layout.value_codec,
            layout.values_at,
            layout.value_row_bytes,
            layout.value_scales_at,
            layout.value_scales,
        ),
    )
    for part in range(1 if layout.latent else 2):
        for cell in range(GROUP):
            decode_raw(codec, sources[part] + cell * row_bytes, rows, cell)
        levelled = _level(layout, rows, header) if part == 0 and layout.header_bytes else 0
        target, rows_at, size, scales_at, per_row = parts[part]
        for cell in range(GROUP):
            page, within = pages + cell // layout.page * layout.page_bytes, cell % layout.page
            address, scales = (
                page + rows_at + within * size,
                page + scales_at + 2 * within * per_row,
            )
            encode(target, rows, cell, address, memory(scales, np.uint16), levelled)


@helper
def _level(layout: Layout, keys: Array, header: Array) -> int:
    """Records each channel's centre and spread, and takes them out of the blocks that need it,
    which for Q4 is all. Returns a bit for each of those."""
    width, always, levelled = layout.width, layout.key_codec == Q4, 0
    for block in range(0, width, SCALE_BLOCK):
        channels = range(block, min(block + SCALE_BLOCK, width), LANES)
        for at in channels:
            centre, deviation = moments(keys, at)
            store(header, at, to_half(centre))
            store(header, width + at, to_half(square_root(deviation) if always else deviation))
        if always or is_swamped(layout.key_codec, keys, block, header):
            levelled |= 1 << block // SCALE_BLOCK
            for at in channels:
                centre, spread = read_header(header, width, at)
                for cell in range(GROUP):
                    store(keys, (cell, at), (load(keys, (cell, at)) - centre) / spread)
    return levelled
