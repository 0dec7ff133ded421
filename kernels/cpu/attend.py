"""Attention over the pool. Cells are decoded 16 at a time, into a tile that stays in L1."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numba import prange
from torch import Tensor

from ..buffers import PoolBuffers, Query, Selection, StoreBuffers
from ..layout import FIRST, GROUP, LOG2_E, Q4, Layout
from ..reference.codec import cast
from .cells import (
    HEAD_BLOCK,
    Cells,
    Rows,
    as_array,
    cells_of,
    digest_address,
    load_queries,
    page_address,
    queries_of,
    query_cells,
    sealed_groups,
    viewing,
    window_address,
    window_cell,
)
from .codec import decode_key, decode_raw, decode_value
from .compile import helper, inline, threaded_kernel
from .dot import add_values, key_logits
from .fetch import slots_of
from .simd import (
    LANES,
    keep_loops_rolled,
    largest,
    load,
    memory,
    multiply_add,
    prefetch,
    splat,
    store,
    total,
)
from .vector_math import LOWEST, Array, capped, exp2, first_lanes

_NO_SINKS = np.empty(0, np.float32)
_SPLIT_CELLS = 256  # the least that is worth a split of its own


class _Pages(NamedTuple):
    chosen: Array
    chosen_counts: Array
    visible: Array
    data: Array
    slot_of: Array


class _Softmax(NamedTuple):
    """A thread's running softmax, and its tile. Heads are padded to whole blocks."""

    q: Array  # [heads, width]
    keys: Array  # [LANES, width]
    values: Array  # [LANES, width]
    logits: Array  # [heads, LANES]
    sums: Array  # [heads, width]
    peaks: Array  # [heads]
    masses: Array  # [heads, LANES]


@viewing
def _arrays_of(selection: Selection) -> Any:
    choice = selection.choice
    return list(map(as_array, (selection.partials, choice.pages, choice.counts, choice.visible)))


def attend(
    buffers: StoreBuffers, pool: PoolBuffers, query: Query, selection: Selection, out: Tensor
) -> None:
    partials, chosen, counts, visible = _arrays_of(selection)
    pages = _Pages(chosen, counts, visible, *slots_of(pool))
    sinks = _NO_SINKS if query.sinks is None else (query.sinks.float() * LOG2_E).numpy()
    exact = out if out.dtype == torch.float32 else torch.empty_like(out, dtype=torch.float32)
    results = partials, exact.data_ptr()
    _attend(buffers.layout, cells_of(buffers), pages, *queries_of(query), sinks, *results)
    if exact is not out:
        out.copy_(cast(exact, out.dtype))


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
) -> None:
    for thread in prange(threads):
        _attend_share(np.int64(thread), threads, layout, cells, pages, q, scale, softcap, partials)
    _merge(layout, pages.chosen_counts, sinks, partials, out)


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
    """Split 0 of a query is its window; the others share its pages."""
    keep_loops_rolled()
    batch, heads, tokens, _, members, _ = partials.shape
    padded, width = -(-members // HEAD_BLOCK) * HEAD_BLOCK, layout.width
    softmax = _Softmax(
        np.zeros((padded, width), np.float32),
        np.empty((LANES, width), np.float32),
        np.empty((LANES, width), np.float32),
        np.zeros((padded, LANES), np.float32),
        np.empty((padded, width), np.float32),
        np.empty(padded, np.float32),
        np.empty((padded, LANES), np.float32),
    )
    task = 0
    for row, head, token in np.ndindex(batch, heads, tokens):
        count = pages.chosen_counts[row, head, token]
        splits = _page_splits(layout, count, partials)
        load_queries(q, scale, row, head * members, token, (members, layout.head_dim), softmax.q)
        for split in range((thread - task) % threads, splits + 1, threads):
            softmax.sums.fill(0)
            softmax.masses.fill(0)
            softmax.peaks.fill(LOWEST)
            if split == 0:
                _add_window(cells, pages.visible, row, head, token, tokens, softcap, softmax)
            else:
                chosen = pages.chosen[row, head, token]
                share = chosen[count * (split - 1) // splits : count * split // splits]
                _add_pages(layout, cells.table, pages, row, head, token, share, softcap, softmax)
            for member in range(members):
                partial = partials[row, head, token, split, member]
                for at in range(0, width, LANES):
                    store(partial, at, load(softmax.sums, (member, at)))
                partial[width] = softmax.peaks[member]
                partial[width + 1] = total(load(softmax.masses, (member, 0)))
        task += splits + 1


@inline
def _add_window(
    cells: Cells,
    visible: Array,
    row: int,
    head: int,
    token: int,
    tokens: int,
    softcap: float,
    softmax: _Softmax,
) -> None:
    end = query_cells(cells, row, token, tokens)
    groups, filled = sealed_groups(end), 0
    if end and visible.size:  # the caller may name any cell, even a later one
        end = cells.counts[row, cells.lengths[row, 0]]
    for index in range(end - groups * GROUP):
        cell, codec = window_cell(index, groups), cells.window_codec
        if not visible.size or visible[row, head % visible.shape[1], token, cell]:
            decode_raw(codec, window_address(cells, row, head, 0, cell), softmax.keys, filled)
            decode_raw(codec, window_address(cells, row, head, 1, cell), softmax.values, filled)
            filled += 1
            if filled == LANES:
                filled = _add_tile(softmax, LANES, softcap)
    _add_tile(softmax, filled, softcap)


@inline
def _add_pages(
    layout: Layout,
    table: Array,
    pages: _Pages,
    row: int,
    head: int,
    token: int,
    chosen: Array,
    softcap: float,
    softmax: _Softmax,
) -> None:
    keep_loops_rolled()
    filled, digest, cell_bytes = 0, 0, layout.page_bytes // layout.page
    visible = pages.visible
    for index, page in enumerate(chosen):
        address = _locate(layout, table, pages, row, head, page)
        ahead = _locate(layout, table, pages, row, head, chosen[min(index + 1, len(chosen) - 1)])
        if layout.key_codec == Q4:
            digest = digest_address(layout, table, row, head, page // layout.group_pages)
        for cell in range(layout.page):
            for at in range(cell * cell_bytes, (cell + 1) * cell_bytes, 64):
                prefetch(ahead + at)
            number = FIRST + page * layout.page + cell
            if not visible.size or visible[row, head % visible.shape[1], token, number]:
                decode_key(layout, address, cell, digest, softmax.keys, filled)
                decode_value(layout, address, cell, softmax.values, filled)
                filled += 1
                if filled == LANES:
                    filled = _add_tile(softmax, LANES, softcap)
    _add_tile(softmax, filled, softcap)


@inline
def _locate(layout: Layout, table: Array, pages: _Pages, row: int, head: int, page: int) -> int:
    """The page's slot, or else the page itself in RAM."""
    slot, strides = pages.slot_of[row, head, page], pages.data.strides
    if slot < 0:
        return page_address(layout, table, row, head, page)
    return (
        np.int64(pages.data.ctypes.data) + row * strides[0] + head * strides[1] + slot * strides[2]
    )


@inline
def _add_tile(softmax: _Softmax, count: int, softcap: float) -> int:
    """Returns 0, the number of cells left in the tile."""
    q, keys, values, logits, sums, peaks, masses = softmax
    for block in range(0, len(q) if count else 0, HEAD_BLOCK):
        key_logits(q, block, keys, count, logits, 0)
        for head in range(block, block + HEAD_BLOCK):
            for cell in range(count, LANES):
                logits[head, cell] = 0
            raw = load(logits, (head, 0))
            row = first_lanes(capped(raw, softcap), count)
            peak = largest(row)
            if peak > peaks[head]:
                shrink = exp2(splat(peaks[head] - peak, np.float32))
                peaks[head] = peak
                store(masses, (head, 0), load(masses, (head, 0)) * shrink)
                for at in range(0, sums.shape[1], LANES):
                    store(sums, (head, at), load(sums, (head, at)) * shrink)
            weights = exp2(row - peaks[head]) + raw * 0  # a NaN must reach the output
            store(logits, (head, 0), weights)
            store(masses, (head, 0), load(masses, (head, 0)) + weights)
        add_values(logits, block, values, count, sums)
    return 0


@helper
def _merge(layout: Layout, counts: Array, sinks: Array, partials: Array, out: int) -> None:
    """`out` is the address of float32 [B, T, H * G, head_dim]."""
    batch, heads, tokens, _, members, _ = partials.shape
    width = layout.width
    sums = np.empty(width, np.float32)
    for row, head, token, member in np.ndindex(batch, heads, tokens, members):
        parts = partials[row, head, token]
        splits = _page_splits(layout, counts[row, head, token], partials) + 1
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
        first = (((row * tokens + token) * heads + head) * members + member) * layout.head_dim
        for at in range(layout.head_dim):
            memory(out, np.float32)[first + at] = sums[at] / mass
