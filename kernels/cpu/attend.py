"""Attention over the pool, 16 cells at a time.

Plain int8 pages are multiplied where they lie. Other cells are first decoded into a tile. A query
that attends to a sample is rounded to 16 bits for the former, which adds nothing to its error.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import prange
from torch import Tensor

from ..buffers import PoolBuffers, Query, Selection, StoreBuffers
from ..layout import FIRST, GROUP, INT8, LOG2_E, SCALE_BLOCK, Layout
from .cells import (
    CODECS,
    Cells,
    Rows,
    as_array,
    cells_after,
    cells_of,
    digest_address,
    load_queries,
    page_address,
    queries_of,
    query_cells,
    row_of,
    sealed_groups,
    viewing,
    window_address,
    window_cell,
)
from .codec import decode_key, decode_raw, decode_value, read_scales, write_raw
from .compile import borrowing, helper, inline, threaded_kernel
from .fetch import slots_of
from .simd import (
    LANES,
    has_feature,
    item,
    keep_loops_rolled,
    load,
    matrix,
    memory,
    multiply_add,
    prefetch,
    store,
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
from .vector_math import LOWEST, Array, aligned_zeros

_NO_SINKS = np.empty(0, np.float32)
_SPLIT_CELLS = 256  # the least that is worth a split of its own
_AHEAD_CELLS = 32  # how far prefetching leads
_FAST_WORDS = has_feature("avx2")  # one instruction multiplies int16 and adds neighbours


class _Pages(NamedTuple):
    chosen: Array
    boosts: Array
    chosen_counts: Array
    visible: Array
    data: Array
    slot_of: Array
    sampled_past: int  # a query with more cells attends to a sample; 0 if none does


class _Tile(NamedTuple):
    keys: Array  # [LANES, width]
    values: Array  # [LANES, width]; for a latent, the keys themselves
    key_scales: Array  # [LANES, blocks]
    value_scales: Array


class _Source(NamedTuple):
    """One query's pages."""

    numbers: Array
    boosts: Array
    addresses: Array  # with the last repeated, for prefetching
    visible: Array  # its cells' flags, or empty when it sees them all
    row: int
    head: int
    integers: bool  # its int8 keys are multiplied by its rounded queries


@viewing
def _arrays_of(selection: Selection) -> Any:
    choice = selection.choice
    tensors = selection.partials, choice.pages, choice.boosts, choice.counts, choice.visible
    return list(map(as_array, tensors))


def attend(
    buffers: StoreBuffers, pool: PoolBuffers, query: Query, selection: Selection, out: Tensor
) -> None:
    partials, *choice = _arrays_of(selection)
    pages = _Pages(*choice, *slots_of(pool), selection.rule.budget * selection.rule.sample)
    sinks = _NO_SINKS if query.sinks is None else (query.sinks.float() * LOG2_E).numpy()
    results = partials, out.data_ptr(), CODECS[out.dtype]
    cells = cells_of(buffers, selection.step)
    _attend(buffers.layout, cells, pages, *queries_of(query), sinks, *results)


@threaded_kernel
def _attend(
    threads: int,
    layout: Layout,
    cells: Cells,
    pages: _Pages,
    q: Rows,
    scale: float,
    softcap: float,
    sinks: Array,
    partials: Array,
    out: int,
    codec: int,
) -> None:
    for thread in prange(threads):
        _attend_share(np.int64(thread), threads, layout, cells, pages, q, scale, softcap, partials)
    _merge(layout, pages.chosen_counts, sinks, partials, out, codec)


@inline
def _page_splits(layout: Layout, count: int, partials: Array) -> int:
    """Splits depend on the selection alone, so the number of threads never shows in the bits."""
    return min(-(-count * layout.page // _SPLIT_CELLS), partials.shape[3] - 1)


@helper
def _attend_share(
    thread: int,
    threads: int,
    layout: Layout,
    cells: Cells,
    pages: _Pages,
    q: Rows,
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
    addresses = np.empty(pages.chosen.shape[3] + _AHEAD_CELLS, np.int64)
    tasks = 0
    for count in pages.chosen_counts.flat:
        tasks += _page_splits(layout, count, partials) + 1
    start, end = tasks * thread // threads, tasks * (thread + 1) // threads
    for entry, head, token in np.ndindex(batch, heads, tokens):
        count = pages.chosen_counts[entry, head, token]
        splits = _page_splits(layout, count, partials)
        if start <= splits and end > 0:
            source = _source(layout, cells, pages, entry, head, token, addresses)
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


@helper
def _source(
    layout: Layout, cells: Cells, pages: _Pages, entry: int, head: int, token: int, addresses: Array
) -> _Source:
    """A page's address is that of its slot, or else its own in RAM."""
    keep_loops_rolled()
    row, table = row_of(cells, entry), cells.table
    numbers = pages.chosen[entry, head, token, : pages.chosen_counts[entry, head, token]]
    slots, slot_of = np.int64(pages.data[row, head].ctypes.data), pages.slot_of[row, head]
    address = slots
    for index in range(len(numbers) + _AHEAD_CELLS):
        if index < len(numbers):
            address = slots + item(slot_of, numbers[index]) * layout.page_bytes
            if address < slots:
                address = page_address(layout, table, row, head, numbers[index])
        addresses[index] = address
    visible = memory(0, np.uint8)[:0]
    if pages.visible.size:
        visible = pages.visible[entry, head % pages.visible.shape[1], token]
    sampled = 0 < pages.sampled_past < query_cells(cells, entry, token)
    integers = _FAST_WORDS and sampled and layout.width % SCALE_BLOCK == 0
    boosts = pages.boosts[entry, head, token]
    return _Source(numbers, boosts, addresses, visible, row, head, integers)


@inline
def _add_window(
    cells: Cells,
    source: _Source,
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
    source: _Source,
    share: tuple[int, int],
    softcap: float,
    tile: _Tile,
    softmax: Softmax,
) -> None:
    keep_loops_rolled()
    numbers, boosts, addresses, visible, row, head, integers = source
    run, lead = min(layout.page, LANES), -(-_AHEAD_CELLS // layout.page)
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
            digest = digest_address(layout, table, row, head, number // layout.group_pages)
            for cell in range(first, first + run):
                if not visible.size or visible[FIRST + number * layout.page + cell]:
                    decode_key(layout, page, cell, digest, tile.keys, filled)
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


@helper
def _merge(
    layout: Layout, counts: Array, sinks: Array, partials: Array, out: int, codec: int
) -> None:
    """`out` is the address of [B, T, H * G, value_dim], in that codec."""
    keep_loops_rolled()
    batch, heads, tokens, _, members, _ = partials.shape
    width = layout.width
    sums = np.empty(width, np.float32)
    for entry, head, token, member in np.ndindex(batch, heads, tokens, members):
        parts = partials[entry, head, token]
        splits = _page_splits(layout, counts[entry, head, token], partials) + 1
        peak = sink = sinks[head * members + member] if len(sinks) else LOWEST
        for split in range(splits):
            peak = max(peak, parts[split, member, width])
        mass = np.exp2(sink - peak)
        sums.fill(0)
        for split in range(splits):
            share = np.exp2(parts[split, member, width] - peak)
            mass += parts[split, member, width + 1] * share
            for at in range(0, width, LANES):
                store(
                    sums, at, multiply_add(load(parts, (split, member, at)), share, load(sums, at))
                )
        first = (((entry * tokens + token) * heads + head) * members + member) * layout.value_dim
        for at in range(layout.value_dim):
            write_raw(codec, out, first + at, sums[at] / mass)
