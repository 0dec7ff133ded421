"""Decoding's attention for a latent with many heads. They fill the lanes, as a tile's queries do in
prefill, so a step is a matrix product. The splits and their merge are those of `attend`."""

import numpy as np
from numba import prange

from ..layout import FIRST, GROUP, Layout
from ..tiles import PANEL
from .cells import (
    Cells,
    Strided,
    cells_after,
    header_address,
    load_queries,
    query_cells,
    sealed_groups,
    window_address,
    window_cell,
)
from .codec import decode_key, decode_raw
from .compile import borrowing, helper, threaded_kernel
from .panels import FAST_INT16
from .simd import LANES, load, prefetch, store
from .splits import AHEAD_CELLS, Pages, Source, merge, page_splits, source_of
from .tile_softmax import (
    BLOCK,
    TileSoftmax,
    add_block,
    add_int16_block,
    new_tile_softmax,
    prepare_queries,
)
from .vector_math import LOWEST, Array


@threaded_kernel
def attend_latent(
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
        share = np.int64(thread), threads
        _attend_share(share, layout, cells, pages, q, scale, softcap, partials)
    merge(layout, pages.chosen_counts, sinks, partials, out, codec)


@helper
def _attend_share(
    share: tuple[int, int],
    layout: Layout,
    cells: Cells,
    pages: Pages,
    q: Strided,
    scale: float,
    softcap: float,
    partials: Array,
) -> None:
    (thread, threads), (batch, heads, tokens, _, members, _) = share, partials.shape
    panels, causal = -(-members // PANEL), np.empty((0, 0), np.uint8)
    logits, factors = (scale, softcap), (False, FAST_INT16)
    softmax = new_tile_softmax(panels, layout.width, causal, 0, logits, factors)
    rows = np.zeros((members, layout.width), np.float32)
    addresses = np.empty(pages.chosen.shape[3] + AHEAD_CELLS, np.int64)
    for entry, head, token in np.ndindex(batch, heads, tokens):
        source = source_of(layout, cells, pages, entry, head, token, addresses)
        count = len(source.numbers)
        splits = page_splits(layout, count, partials)
        load_queries(q, 1.0, entry, head * members, token, (members, layout.head_dim), rows)
        for channel in range(layout.width):
            for member in range(members):
                softmax.q[member // PANEL, channel, member % PANEL] = rows[member, channel]
        prepare_queries(softmax)
        for split in range(thread, splits + 1, threads):
            softmax.sums.fill(0)
            softmax.masses.fill(0)
            softmax.peaks.fill(LOWEST)
            if split == 0:
                _add_window(cells, source, entry, token, softmax)
            else:
                some = count * (split - 1) // splits, count * split // splits
                _add_pages(layout, cells.table, source, some, softmax)
            _write_partials(softmax, partials[entry, head, token, split])


@borrowing
def _add_window(cells: Cells, source: Source, entry: int, token: int, softmax: TileSoftmax) -> None:
    end = query_cells(cells, entry, token)
    groups, filled = sealed_groups(end), 0
    if end and source.visible.size:  # the caller may name any cell, even a later one
        end = cells_after(cells, entry)
    softmax.boosts.fill(0)
    for index in range(end - groups * GROUP):
        cell = window_cell(index, groups)
        if not source.visible.size or source.visible[cell]:
            address = window_address(cells, source.row, source.head, 0, cell)
            decode_raw(cells.window_codec, address, softmax.keys, filled)
            decode_raw(cells.window_codec, address, softmax.values, filled)
            filled = (filled + 1) % BLOCK
            if not filled:
                add_block(softmax, BLOCK)
    if filled:
        add_block(softmax, filled)


@borrowing
def _add_pages(
    layout: Layout,
    table: Array,
    source: Source,
    some: tuple[int, int],
    softmax: TileSoftmax,
) -> None:
    numbers, boosts, addresses, visible, row, head, integers = source
    cell_bytes, filled = layout.page_bytes // layout.page, 0
    for index in range(*some):
        header = header_address(layout, table, row, head, numbers[index] // layout.group_pages)
        for cell in range(layout.page):
            for at in range(cell * cell_bytes, (cell + 1) * cell_bytes, 64):
                prefetch(addresses[index + 1] + at)
            if not visible.size or visible[FIRST + numbers[index] * layout.page + cell]:
                decode_key(layout, addresses[index], cell, header, softmax.keys, filled)
                for at in range(0, layout.width, LANES):
                    store(softmax.values, (filled, at), load(softmax.keys, (filled, at)))
                softmax.boosts[filled] = boosts[index]
                filled = (filled + 1) % BLOCK
                if not filled and integers and FAST_INT16:
                    add_int16_block(softmax)
                elif not filled:
                    add_block(softmax, BLOCK)
    if filled:
        add_block(softmax, filled)


@borrowing
def _write_partials(softmax: TileSoftmax, partials: Array) -> None:
    width = softmax.sums.shape[1]
    for member in range(len(partials)):
        panel, lane = divmod(member, PANEL)
        for channel in range(width):
            partials[member, channel] = softmax.sums[panel, channel, lane]
        partials[member, width] = softmax.peaks[panel, lane]
        partials[member, width + 1] = softmax.masses[panel, lane]
