"""Flash attention for tiles. Each block of cells is decoded once, and meets every panel."""

from typing import NamedTuple

import numpy as np
import torch
from numba import prange
from torch import Tensor

from ..buffers import Query, StoreBuffers
from ..layout import FIRST, LOG2_E, Layout
from ..reference.codec import cast
from ..tiles import PANEL, TilePages, Tiles
from .cells import CODECS, Strided, as_bytes, header_address, load_queries, page_address, queries_of
from .codec import decode_key, decode_raw, decode_value
from .compile import helper, inline, threaded_kernel
from .panels import FAST_INT16, pairs_for, take_task
from .simd import LANES, load, prefetch, store
from .tile_softmax import (
    BLOCK,
    TileSoftmax,
    add_block,
    add_int16_block,
    new_tile_softmax,
    prepare_queries,
)
from .vector_math import Array

_NO_SINKS, _CAUSAL = np.empty(0, np.float32), np.empty((0, 0, 0, 0), np.uint8)


class _Attending(NamedTuple):
    table: Array
    bounds: Array
    pages: Array
    boosts: Array
    counts: Array
    visible: Array
    raw: Array  # bytes
    sinks: Array
    out: Array
    row: int
    first_cell: int
    skipped: int
    raw_codec: int
    paired: bool
    in_int16: bool  # whether whole blocks of stored cells are
    scale: float
    softcap: float


def attend_tiles(
    buffers: StoreBuffers, query: Query, tiles: Tiles, chosen: TilePages, out: Tensor
) -> None:
    q, scale, softcap = queries_of(query)
    start, end = tiles.spans[0].start, tiles.spans[-1].end
    exact = out[start:end]
    if out.dtype != torch.float32:
        exact = torch.empty_like(exact, dtype=torch.float32)
    call = _Attending(
        table=buffers.table.numpy(),
        bounds=tiles.bounds.numpy(),
        pages=chosen.pages.numpy(),
        boosts=chosen.boosts.numpy(),
        counts=chosen.counts.numpy(),
        visible=_CAUSAL if tiles.visible is None else tiles.visible.numpy(),
        raw=as_bytes(tiles.raw),
        sinks=_NO_SINKS if query.sinks is None else (query.sinks.float() * LOG2_E).numpy(),
        out=exact.numpy(),
        row=tiles.row,
        first_cell=tiles.first_cell,
        skipped=tiles.skipped,
        raw_codec=CODECS[out.dtype],
        paired=pairs_for(out.dtype),
        in_int16=chosen.rough and FAST_INT16 and not pairs_for(out.dtype),
        scale=scale,
        softcap=softcap,
    )
    _attend_tiles(buffers.layout, call, q, np.zeros(1, np.int64))
    if out.dtype != torch.float32:
        out[start:end] = cast(exact, out.dtype)


@threaded_kernel
def _attend_tiles(threads: int, layout: Layout, call: _Attending, q: Strided, taken: Array) -> None:
    for _ in prange(threads):
        _attend_share(layout, call, q, taken)


@helper
def _attend_share(layout: Layout, call: _Attending, q: Strided, taken: Array) -> None:
    heads, tiles = call.counts.shape
    while True:
        task = take_task(taken)
        if task >= heads * tiles:
            return
        tile, head = tiles - 1 - task // heads, task % heads  # later tiles have more to read
        softmax = _begin(layout, call, q, head, tile)
        _add_cells(layout, call, softmax, head, tile)
        _finish(layout, call, softmax, head, tile)


@helper
def _begin(layout: Layout, call: _Attending, q: Strided, head: int, tile: int) -> TileSoftmax:
    start, end = np.int64(call.bounds[tile, 0]), np.int64(call.bounds[tile, 1])
    members, width = call.out.shape[1] // len(call.counts), layout.width
    panels = -(-(end - start) * members // PANEL)
    visible = np.empty((0, 0), np.uint8)
    if call.visible.size:
        visible = call.visible[head % len(call.visible), tile]
    logits, factors = (call.scale, call.softcap), (call.paired, call.in_int16)
    softmax = new_tile_softmax(panels, width, visible, call.first_cell + start, logits, factors)
    softmax.positions.fill(end - start - 1)
    rows = np.zeros((members, width), np.float32)
    for position in range(end - start):
        load_queries(q, 1.0, 0, head * members, start + position, (members, layout.head_dim), rows)
        for member in range(members):
            panel, lane = divmod(position * members + member, PANEL)
            softmax.positions[panel, lane] = position
            for channel in range(width):
                softmax.q[panel, channel, lane] = rows[member, channel]
            if len(call.sinks):
                softmax.peaks[panel, lane] = call.sinks[head * members + member]
                softmax.masses[panel, lane] = 1
    prepare_queries(softmax)
    return softmax


@helper
def _add_cells(
    layout: Layout, call: _Attending, softmax: TileSoftmax, head: int, tile: int
) -> None:
    """The chosen pages, the first cells and the raw cells, in that order."""
    shared = head % len(call.pages), tile % call.pages.shape[1]
    pages, boosts = call.pages[shared][: call.counts[head, tile]], call.boosts[shared]
    cell_bytes, filled = layout.page_bytes // layout.page, 0
    for index, page in enumerate(pages):
        address = page_address(layout, call.table, call.row, head, page)
        following = pages[min(index + 1, len(pages) - 1)]
        ahead = page_address(layout, call.table, call.row, head, following)
        header = header_address(layout, call.table, call.row, head, page // layout.group_pages)
        for within in range(layout.page):
            for at in range(within * cell_bytes, (within + 1) * cell_bytes, 64):
                prefetch(ahead + at)
            cell = FIRST + page * layout.page + within
            if _is_seen(softmax.visible, cell):
                decode_key(layout, address, within, header, softmax.keys, filled)
                if layout.latent:
                    for at in range(0, layout.width, LANES):
                        store(softmax.values, (filled, at), load(softmax.keys, (filled, at)))
                else:
                    decode_value(layout, address, within, softmax.values, filled)
                softmax.cells[filled], softmax.boosts[filled] = cell, boosts[index]
                filled = (filled + 1) % BLOCK
                if not filled and call.in_int16:
                    add_int16_block(softmax)
                elif not filled:
                    add_block(softmax, BLOCK)
    stored, end = call.bounds[tile, 2] * layout.page, np.int64(call.bounds[tile, 3])
    for index in range(end - stored):
        cell = index if index < FIRST else index + stored
        if _is_seen(softmax.visible, cell):
            place = cell if cell < FIRST else cell - call.skipped
            key, value = call.raw[head, 0, place], call.raw[head, 1, place]
            decode_raw(call.raw_codec, np.int64(key.ctypes.data), softmax.keys, filled)
            decode_raw(call.raw_codec, np.int64(value.ctypes.data), softmax.values, filled)
            softmax.cells[filled], softmax.boosts[filled] = cell, 0
            filled = (filled + 1) % BLOCK
            if not filled:
                add_block(softmax, BLOCK)
    if filled:
        add_block(softmax, filled)


@inline
def _is_seen(visible: Array, cell: int) -> bool:
    seen = 0 if visible.size else 1
    for position in range(visible.shape[1]):
        seen |= visible[cell, position]
    return seen != 0


@inline
def _finish(layout: Layout, call: _Attending, softmax: TileSoftmax, head: int, tile: int) -> None:
    members = call.out.shape[1] // len(call.counts)
    out = call.out[call.bounds[tile, 0] - call.bounds[0, 0] :]
    for position in range(call.bounds[tile, 1] - call.bounds[tile, 0]):
        for member in range(members):
            panel, lane = divmod(position * members + member, PANEL)
            mass = softmax.masses[panel, lane]
            share = np.float32(1) / mass if mass != 0 else np.float32(0)
            for channel in range(layout.value_dim):
                value = softmax.sums[panel, channel, lane] * share
                out[position, head * members + member, channel] = value
