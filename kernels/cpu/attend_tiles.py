"""Flash attention for tiles. Each block of cells is decoded once, and meets every panel."""

from typing import NamedTuple

import numpy as np
import torch
from numba import prange
from torch import Tensor

from ..buffers import Query, StoreBuffers
from ..layout import FIRST, LOG2_E, Layout
from ..reference.codec import cast
from ..tiles import PANEL, Tiles
from .cells import CODECS, Rows, as_bytes, digest_address, load_queries, page_address, queries_of
from .codec import decode_key, decode_raw, decode_value
from .compile import helper, inline, threaded_kernel
from .panels import multiply, pair_columns, pair_rows, pairs_for, take_task
from .simd import LANES, larger, load, prefetch, store
from .vector_math import LOWEST, Array, aligned_zeros, capped, exp2, zeros

_BLOCK = 64  # cells: their keys, a panel of queries and its logits fill a first-level cache
_NO_SINKS, _CAUSAL = np.empty(0, np.float32), np.empty((0, 0, 0, 0), np.uint8)


class _Call(NamedTuple):
    table: Array
    bounds: Array
    chosen: Array
    boosts: Array
    visible: Array
    raw: Array  # bytes
    sinks: Array
    out: Array
    row: int
    first_cell: int
    skipped: int
    raw_codec: int
    paired: bool
    scale: float
    softcap: float


class _Softmax(NamedTuple):
    """One tile and KV head. Lane n of the panels is query head n % G at position n // G."""

    q: Array  # [panels, width, PANEL]
    sums: Array  # [panels, width, PANEL]
    peaks: Array  # [panels, PANEL]
    masses: Array  # [panels, PANEL]
    positions: Array  # int64 [panels, PANEL]: within the tile
    keys: Array  # [_BLOCK, width]
    values: Array  # [_BLOCK, width]
    cells: Array  # int64 [_BLOCK]: ascending
    boosts: Array  # [_BLOCK]: what is added to each cell's logits
    logits: Array  # [_BLOCK, PANEL]
    visible: Array  # [cells, queries]; empty for causal attention
    first_cell: np.int64


def attend_tiles(
    buffers: StoreBuffers, query: Query, tiles: Tiles, chosen: Tensor, out: Tensor
) -> None:
    q, scale, softcap = queries_of(query)
    start, end = tiles.spans[0].start, tiles.spans[-1].end
    exact = out[start:end]
    if out.dtype != torch.float32:
        exact = torch.empty_like(exact, dtype=torch.float32)
    call = _Call(
        table=buffers.table.numpy(),
        bounds=tiles.bounds.numpy(),
        chosen=chosen.contiguous().numpy(),
        boosts=(torch.zeros(chosen.shape) if tiles.boosts is None else tiles.boosts).numpy(),
        visible=_CAUSAL if tiles.visible is None else tiles.visible.numpy(),
        raw=as_bytes(tiles.raw),
        sinks=_NO_SINKS if query.sinks is None else (query.sinks.float() * LOG2_E).numpy(),
        out=exact.numpy(),
        row=tiles.row,
        first_cell=tiles.first_cell,
        skipped=tiles.skipped,
        raw_codec=CODECS[out.dtype],
        paired=pairs_for(out.dtype),
        scale=scale,
        softcap=softcap,
    )
    _attend_tiles(buffers.layout, call, q, np.zeros(1, np.int64))
    if out.dtype != torch.float32:
        out[start:end] = cast(exact, out.dtype)


@threaded_kernel
def _attend_tiles(threads: int, layout: Layout, call: _Call, q: Rows, taken: Array) -> None:
    for _ in prange(threads):
        _attend_share(layout, call, q, taken)


@helper
def _attend_share(layout: Layout, call: _Call, q: Rows, taken: Array) -> None:
    heads, tiles = call.chosen.shape[:2]
    while True:
        task = take_task(taken)
        if task >= heads * tiles:
            return
        tile, head = tiles - 1 - task // heads, task % heads  # later tiles have more to read
        softmax = _begin(layout, call, q, head, tile)
        _add_cells(layout, call, softmax, head, tile)
        _finish(layout, call, softmax, head, tile)


@helper
def _begin(layout: Layout, call: _Call, q: Rows, head: int, tile: int) -> _Softmax:
    start, end = np.int64(call.bounds[tile, 0]), np.int64(call.bounds[tile, 1])
    members, width = call.out.shape[1] // len(call.chosen), layout.width
    panels = -(-(end - start) * members // PANEL)
    visible = np.empty((0, 0), np.uint8)
    if call.visible.size:
        visible = call.visible[head % len(call.visible), tile]
    softmax = _Softmax(
        aligned_zeros((panels, width, PANEL)),
        aligned_zeros((panels, width, PANEL)),
        np.full((panels, PANEL), LOWEST, np.float32),
        np.zeros((panels, PANEL), np.float32),
        np.full((panels, PANEL), end - start - 1, np.int64),
        aligned_zeros((_BLOCK, width)),
        aligned_zeros((_BLOCK, width)),
        np.empty(_BLOCK, np.int64),
        np.zeros(_BLOCK, np.float32),
        aligned_zeros((_BLOCK, PANEL)),
        visible,
        call.first_cell + start,
    )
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
    for panel in range(panels if call.paired else 0):
        pair_rows(softmax.q[panel])
    return softmax


@helper
def _add_cells(layout: Layout, call: _Call, softmax: _Softmax, head: int, tile: int) -> None:
    """The first cells, the chosen pages and the raw cells, in that order."""
    stored, end = np.int64(call.bounds[tile, 2]), np.int64(call.bounds[tile, 3])
    filled = _add_raw(call, softmax, head, 0, min(FIRST, end), 0)
    pages = np.flatnonzero(call.chosen[head, tile, :stored])
    cell_bytes = layout.page_bytes // layout.page
    for index, page in enumerate(pages):
        address = page_address(layout, call.table, call.row, head, page)
        following = pages[min(index + 1, len(pages) - 1)]
        ahead = page_address(layout, call.table, call.row, head, following)
        digest = digest_address(layout, call.table, call.row, head, page // layout.group_pages)
        for within in range(layout.page):
            for at in range(within * cell_bytes, (within + 1) * cell_bytes, 64):
                prefetch(ahead + at)
            cell = FIRST + page * layout.page + within
            if _is_seen(softmax.visible, cell):
                decode_key(layout, address, within, digest, softmax.keys, filled)
                decode_value(layout, address, within, softmax.values, filled)
                softmax.cells[filled], softmax.boosts[filled] = cell, call.boosts[head, tile, page]
                filled = filled + 1 if filled + 1 < _BLOCK else _add_block(call, softmax, _BLOCK)
    filled = _add_raw(call, softmax, head, FIRST + stored * layout.page, end, filled)
    if filled:
        _add_block(call, softmax, filled)


@inline
def _add_raw(call: _Call, softmax: _Softmax, head: int, start: int, end: int, filled: int) -> int:
    for cell in range(start, end):
        if _is_seen(softmax.visible, cell):
            index = cell if cell < FIRST else cell - call.skipped
            key, value = call.raw[head, 0, index], call.raw[head, 1, index]
            decode_raw(call.raw_codec, np.int64(key.ctypes.data), softmax.keys, filled)
            decode_raw(call.raw_codec, np.int64(value.ctypes.data), softmax.values, filled)
            softmax.cells[filled], softmax.boosts[filled] = cell, 0
            filled = filled + 1 if filled + 1 < _BLOCK else _add_block(call, softmax, _BLOCK)
    return filled


@inline
def _is_seen(visible: Array, cell: int) -> bool:
    seen = 0 if visible.size else 1
    for position in range(visible.shape[1]):
        seen |= visible[cell, position]
    return seen != 0


@helper
def _add_block(call: _Call, softmax: _Softmax, count: int) -> int:
    """Returns 0, the number of cells left in the block."""
    keys, values, logits = softmax.keys, softmax.values, softmax.logits
    width, causal = keys.shape[1], not softmax.visible.size
    keys[count:], values[count:] = 0, 0
    if call.paired:
        pair_columns(keys)
        pair_rows(values)
    for panel, positions in enumerate(softmax.positions):
        if causal and softmax.cells[0] > softmax.first_cell + positions[-1]:
            continue
        multiply(logits, keys, (width, 1), softmax.q[panel], width, call.paired, True)
        _scale(logits, call.scale, call.softcap, softmax.boosts)
        if count < _BLOCK or not causal or softmax.cells[-1] > softmax.first_cell + positions[0]:
            _hide(softmax, positions, count)
        _weigh(logits, softmax.peaks[panel], softmax.masses[panel], softmax.sums[panel])
        if call.paired:
            pair_rows(logits)
        multiply(softmax.sums[panel], values, (1, width), logits, _BLOCK, call.paired, False)
    return 0


@inline
def _scale(logits: Array, scale: float, softcap: float, boosts: Array) -> None:
    for lane in range(0, PANEL, LANES):
        for cell in range(_BLOCK):
            logit = load(logits, (cell, lane)) * scale
            # The first term keeps a NaN, and makes one of an infinity.
            store(logits, (cell, lane), logit * 0 + capped(logit, softcap) + boosts[cell])


@inline
def _hide(softmax: _Softmax, positions: Array, count: int) -> None:
    for index in range(_BLOCK):
        cell, logits = softmax.cells[index], softmax.logits[index]
        if index >= count:
            logits.fill(-np.inf)
        elif softmax.visible.size:
            for lane in range(PANEL):
                logits[lane] = logits[lane] if softmax.visible[cell, positions[lane]] else -np.inf
        else:
            for lane in range(PANEL):
                seen = cell <= softmax.first_cell + positions[lane]
                logits[lane] = logits[lane] if seen else -np.inf


@inline
def _weigh(logits: Array, peaks: Array, masses: Array, sums: Array) -> None:
    """One step of a running softmax: logits become weights, and the earlier sums shrink."""
    for lane in range(0, PANEL, LANES):
        before = peak = load(peaks, lane)
        for cell in range(0, _BLOCK, 2):
            peak = larger(larger(load(logits, (cell, lane)), load(logits, (cell + 1, lane))), peak)
        shrink = exp2(before - peak)
        mass = load(masses, lane) * shrink
        for cell in range(_BLOCK):
            logit = load(logits, (cell, lane))
            weight = exp2(logit - peak)
            store(logits, (cell, lane), weight)
            mass = mass + weight + larger(zeros(), logit - peak)  # 0, or its NaN
        for channel in range(len(sums)):
            store(sums, (channel, lane), load(sums, (channel, lane)) * shrink)
        store(peaks, lane, peak)
        store(masses, lane, mass)


@inline
def _finish(layout: Layout, call: _Call, softmax: _Softmax, head: int, tile: int) -> None:
    members = call.out.shape[1] // len(call.chosen)
    out = call.out[call.bounds[tile, 0] - call.bounds[0, 0] :]
    for position in range(call.bounds[tile, 1] - call.bounds[tile, 0]):
        for member in range(members):
            panel, lane = divmod(position * members + member, PANEL)
            mass = softmax.masses[panel, lane]
            share = np.float32(1) / mass if mass != 0 else np.float32(0)
            for channel in range(layout.head_dim):
                value = softmax.sums[panel, channel, lane] * share
                out[position, head * members + member, channel] = value
