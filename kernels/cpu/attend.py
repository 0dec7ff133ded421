"""Attention over the pool, 16 cells at a time.

Plain int8 pages are multiplied where they lie. Other cells are first decoded into a tile. A query
that attends to a sample is rounded to 16 bits for the former, which adds nothing to its error.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import prange
from torch import Tensor

from ..buffers import PoolBuffers, Query, Selection, StoreBuffers
from ..layout import FIRST, GROUP, INT8, LOG2_E, Layout
from .cells import (
    CODECS,
    Cells,
    Strided,
    as_array,
    cells_after,
    cells_of,
    header_address,
    load_queries,
    queries_of,
    query_cells,
    sealed_groups,
    viewing,
    window_address,
    window_cell,
)
from .codec import decode_key, decode_raw, decode_value, read_scales
from .compile import borrowing, helper, inline, threaded_kernel
from .fetch import slots_of
from .simd import (
    LANES,
    item,
    keep_loops_rolled,
    matrix,
    prefetch,
)
from .softmax import (
    Softmax,
    add_codes,
    add_floats,
    boost_all,
    boost_cell,
    new_softmax,
    restart,
    round_queries,
    write_partials,
)
from .splits import AHEAD_CELLS, Pages, Source, merge, page_splits, source_of
from .vector_math import Array, aligned_zeros

_NO_SINKS = np.empty(0, np.float32)
_PANEL_HEADS = 48  # from so many on, a latent's heads are better off side by side in the lanes


class _Tile(NamedTuple):
    keys: Array  # [LANES, width]
    values: Array  # [LANES, width]; for a latent, the keys themselves
    key_scales: Array  # [LANES, blocks]
    value_scales: Array


@viewing
def _arrays_of(selection: Selection) -> Any:
    choice = selection.choice
    tensors = selection.partials, choice.pages, choice.boosts, choice.counts, choice.visible
    return list(map(as_array, tensors))


def attend(
    buffers: StoreBuffers, pool: PoolBuffers, query: Query, selection: Selection, out: Tensor
) -> None:
    partials, *choice = _arrays_of(selection)
    pages = Pages._make([*choice, *slots_of(pool), selection.rule.budget])
    sinks = _NO_SINKS if query.sinks is None else (query.sinks.float() * LOG2_E).numpy()
    results = partials, out.data_ptr(), CODECS[out.dtype]
    cells = cells_of(buffers, selection.step)
    call = buffers.layout, cells, pages, *queries_of(query), sinks, *results
    if buffers.layout.latent and partials.shape[4] >= _PANEL_HEADS:
        from .attend_latent import attend_latent  # only then does it count among the kernels

        return attend_latent(*call)
    _attend(*call)


@threaded_kernel
def _attend(
    threads: int,
    layout: Layout,
    cells: Cells,
    pages: Pages,
    q: Strided,
    scale: float,
    softcap: float,
    sinks: Array,
    partials: Array,
    out: int,
    codec: int,
) -> None:
    for thread in prange(threads):
        _attend_share(np.int64(thread), threads, layout, cells, pages, q, scale, softcap, partials)
    merge(layout, pages.chosen_counts, sinks, partials, out, codec)


@helper
def _attend_share(
    thread: int,
    threads: int,
    layout: Layout,
    cells: Cells,
    pages: Pages,
    q: Strided,
    scale: float,
    softcap: float,
    partials: Array,
) -> None:
    """Split 0 of a query is its window; the others share its pages. A thread takes a run of
    splits, so that prefetching goes on from one to the next."""
    keep_loops_rolled()
    batch, heads, tokens, _, members, _ = partials.shape
    softmax = new_softmax(members, layout.width)
    rows = aligned_zeros((2, LANES, layout.width))
    scales = aligned_zeros((2, LANES, layout.key_scales))
    tile = _Tile(rows[0], rows[0 if layout.latent else 1], scales[0], scales[1])
    addresses = np.empty(pages.chosen.shape[3] + AHEAD_CELLS, np.int64)
    tasks = 0
    for count in pages.chosen_counts.flat:
        tasks += page_splits(layout, count, partials) + 1
    start, end = tasks * thread // threads, tasks * (thread + 1) // threads
    for entry, head, token in np.ndindex(batch, heads, tokens):
        count = pages.chosen_counts[entry, head, token]
        splits = page_splits(layout, count, partials)
        if start <= splits and end > 0:
            source = source_of(layout, cells, pages, entry, head, token, addresses)
            shape = members, layout.head_dim
            load_queries(q, scale, entry, head * members, token, shape, softmax.q)
            if source.integers:
                round_queries(softmax)
            for split in range(max(start, 0), min(end, splits + 1)):
                restart(softmax)
                if split == 0:
                    _add_window(cells, source, entry, token, softcap, tile, softmax)
                else:
                    share = count * (split - 1) // splits, count * split // splits
                    _add_pages(layout, cells.table, source, share, softcap, tile, softmax)
                write_partials(softmax, partials[entry, head, token, split])
        start, end = start - splits - 1, end - splits - 1


@inline
def _add_window(
    cells: Cells,
    source: Source,
    entry: int,
    token: int,
    softcap: float,
    tile: _Tile,
    softmax: Softmax,
) -> None:
    keep_loops_rolled()
    visible, row, head = source.visible, source.row, source.head
    end = query_cells(cells, entry, token)
    groups, filled = sealed_groups(end), 0
    if end and visible.size:  # the caller may name any cell, even a later one
        end = cells_after(cells, entry)
    for index in range(end - groups * GROUP):
        cell, codec = window_cell(index, groups), cells.window_codec
        if not visible.size or visible[cell]:
            decode_raw(codec, window_address(cells, row, head, 0, cell), tile.keys, filled)
            decode_raw(codec, window_address(cells, row, head, 1, cell), tile.values, filled)
            filled = filled + 1 if filled + 1 < LANES else _flush(tile, LANES, softcap, softmax)
    _flush(tile, filled, softcap, softmax)


@inline
def _add_pages(
    layout: Layout,
    table: Array,
    source: Source,
    share: tuple[int, int],
    softcap: float,
    tile: _Tile,
    softmax: Softmax,
) -> None:
    keep_loops_rolled()
    numbers, boosts, addresses, visible, row, head, integers = source
    run, lead = min(layout.page, LANES), -(-AHEAD_CELLS // layout.page)
    run_bytes, filled = layout.page_bytes * run // layout.page, 0
    whole = run == LANES and not visible.size and layout.key_codec == layout.value_codec == INT8
    for index in range(*share):
        page, ahead = item(addresses, index), item(addresses, index + lead)
        for first in range(0, layout.page, run):
            if whole:
                boost_all(softmax, item(boosts, index))
                if _add_in_place(
                    layout, page, first, ahead - page, softcap, integers, tile, softmax
                ):
                    continue
            start = ahead + first // run * run_bytes
            for at in range(start, start + run_bytes, 64):
                prefetch(at)
            number = numbers[index]
            header = header_address(layout, table, row, head, number // layout.group_pages)
            for cell in range(first, first + run):
                if not visible.size or visible[FIRST + number * layout.page + cell]:
                    decode_key(layout, page, cell, header, tile.keys, filled)
                    if not layout.latent:
                        decode_value(layout, page, cell, tile.values, filled)
                    boost_cell(softmax, filled, boosts[index])
                    filled += 1
                    if filled == LANES:
                        filled = _flush(tile, LANES, softcap, softmax)
    _flush(tile, filled, softcap, softmax)


@inline
def _add_in_place(
    layout: Layout,
    page: int,
    first: int,
    ahead: int,
    softcap: float,
    integers: bool,
    tile: _Tile,
    softmax: Softmax,
) -> bool:
    """Adds 16 int8 cells of a page, unless their keys are levelled. The page to prefetch lies
    `ahead` bytes further on."""
    keep_loops_rolled()
    scales, rows = page + 2 * first * layout.key_scales, page + first * layout.width
    if read_scales(scales + layout.key_scales_at, tile.key_scales):
        return False
    read_scales(scales + layout.value_scales_at, tile.value_scales)
    for at in range(0, 2 * LANES * layout.key_scales, 64):
        prefetch(scales + ahead + layout.key_scales_at + at)
        prefetch(scales + ahead + layout.value_scales_at + at)
    keys = matrix(rows, np.int8, layout.width)
    values = matrix(rows + layout.values_at, np.int8, layout.width)
    add_codes(softmax, keys, tile.key_scales, values, tile.value_scales, ahead, softcap, integers)
    return True


@borrowing
def _flush(tile: _Tile, count: int, softcap: float, softmax: Softmax) -> int:
    """Returns 0, the number of cells left in the tile."""
    keep_loops_rolled()
    add_floats(softmax, tile.keys, tile.values, count, softcap)
    return 0
