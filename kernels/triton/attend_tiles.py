"""Flash attention for tiles, over a past that crosses the bus once and in bounded pieces.

For each piece, the pages that any tile chose are decoded onto the device, and every tile adds its
own to a running softmax. The raw cells come last, and finish it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import layout
from ..buffers import Query, StoreBuffers
from ..tiles import Tiles
from .codec import decode
from .common import (
    FIRST,
    LOG2_E,
    LOWEST,
    before_ampere,
    block_width,
    digest_address,
    dot_type,
    page_address,
    tuning,
)
from .launch import entry
from .softmax import narrow, weigh

STAGED_CELLS = tl.constexpr(16)  # for each program
_STAGE_BYTES = 2**26


def attend_tiles(
    store: StoreBuffers, query: Query, tiles: Tiles, chosen: Tensor, out: Tensor
) -> None:
    shape, (heads, count, pages) = store.layout, chosen.shape
    members, width, dot = out.shape[1] // heads, block_width(shape), dot_type(out.dtype)
    exact = dot == tl.float32
    small = exact or before_ampere()  # those products do not run on tensor cores
    rows = max(min((2048 if small else 16384) // width, 128), 16)  # that fit in registers
    cells = max(min((1024 if small else 4096) // width, 64), 16)
    blocks = -(-max(span.end - span.start for span in tiles.spans) * members // rows)
    # For each query: its sums, then its peak and its mass.
    state = out.new_zeros(heads, count, blocks * rows, shape.width + 2, dtype=torch.float32)
    state[..., shape.width] = LOWEST.value
    visible, table = tiles.visible, store.table[tiles.row]
    strides = (0, 0, 0) if visible is None else visible.expand(heads, -1, -1, -1).stride()[:3]
    logits = query.scale * layout.LOG2_E, query.softcap * layout.LOG2_E
    shared = (query.q, tiles.bounds, visible, state, query.q.stride()[1:], strides, *logits)
    constants = {"L": shape, "MEMBERS": members, "CAPPED": bool(query.softcap), "DOT": dot}
    constants |= {"ROWS": rows, "CELLS": cells, "BLOCK_W": width, **tuning(8, 255)}

    dtype = torch.float32 if exact else out.dtype
    piece = _STAGE_BYTES // (heads * 2 * shape.page * shape.width * dtype.itemsize)
    piece = max(min(piece, pages), 1)
    staged = out.new_empty(heads, piece * shape.page, 2, shape.width, dtype=dtype)
    for first in range(0, pages, piece):
        flags = chosen[..., first : first + piece]
        size, wanted = flags.shape[2], flags.any(1).to(torch.uint8)
        listed = (~flags).to(torch.uint8).argsort(stable=True).int()  # the chosen first, ascending
        grid = -(-size * shape.page // STAGED_CELLS.value), heads
        _stage[grid](table, wanted, staged, first, size, piece, shape, width, **tuning(4, 255))
        boosts = torch.zeros_like(flags, dtype=torch.float32)
        if tiles.boosts is not None:
            boosts = tiles.boosts[..., first : first + piece]
        pieces = (
            staged,
            listed,
            boosts.contiguous(),
            flags.sum(2, dtype=torch.int32),
            first,
            size,
            piece,
        )
        _attend_pages[(blocks, count, heads)](*shared, *pieces, **constants)
    raw = tiles.raw, tiles.raw.shape[2], tiles.skipped, tiles.first_cell
    _attend_tiles[(blocks, count, heads)](*shared, *raw, query.sinks, out, **constants)


@entry(unaligned=["table"])
def _stage(
    table: tl.tensor,
    wanted: tl.tensor,
    staged: tl.tensor,
    first: int,
    size: int,
    room: int,
    L: tl.constexpr,
    BLOCK_W: tl.constexpr,
) -> None:
    """Decodes the wanted ones of `size` pages, from page `first` on."""
    cell = tl.program_id(0) * STAGED_CELLS + tl.arange(0, STAGED_CELLS)
    head, page, within = tl.program_id(1).to(tl.int64), cell // L.page, cell % L.page
    valid = tl.load(wanted + head * size + page, page < size, 0) != 0
    if tl.max(valid.to(tl.int32)) == 0:
        return
    pages = page_address(table, head, first + page, valid, L)
    digests = digest_address(table, head, (first + page) // L.group_pages, valid, L)
    channel = tl.arange(0, BLOCK_W)[None, :]
    rows = staged + (head * room * L.page + cell)[:, None] * (2 * L.width) + channel
    inside = valid[:, None] & (channel < L.width)
    keys = decode(pages, within, digests, valid, 0, L, False, BLOCK_W)
    tl.store(rows, narrow(keys, staged.dtype.element_ty), inside)
    values = decode(pages, within, digests, valid, 0, L, True, BLOCK_W)
    tl.store(rows + L.width, narrow(values, staged.dtype.element_ty), inside)


@entry(unaligned=["q"])
def _attend_pages(
    q: tl.tensor,
    bounds: tl.tensor,
    visible: tl.tensor,
    state: tl.tensor,
    q_strides: tl.tuple,
    visible_strides: tl.tuple,
    scale: float,
    softcap: float,
    staged: tl.tensor,
    listed: tl.tensor,
    boosts: tl.tensor,
    counts: tl.tensor,
    first: int,
    size: int,
    room: int,
    L: tl.constexpr,
    MEMBERS: tl.constexpr,
    CAPPED: tl.constexpr,
    DOT: tl.constexpr,
    ROWS: tl.constexpr,
    CELLS: tl.constexpr,
    BLOCK_W: tl.constexpr,
) -> None:
    """Adds a tile's pages of one piece. Every query of the tile comes after them all."""
    tile, head = tl.program_id(1), tl.program_id(2).to(tl.int64)
    task = head * tl.num_programs(1) + tile
    end = tl.load(counts + task) * L.page
    position, _, real = _rows(bounds, MEMBERS, ROWS)
    if (end == 0) | (tl.max(real.to(tl.int32)) == 0):
        return
    queries = _load_queries(q, q_strides, bounds, L, MEMBERS, ROWS, BLOCK_W).to(DOT)
    own, sums, peak, mass = _load_state(state, L, ROWS, BLOCK_W)
    channel = tl.arange(0, BLOCK_W)[None, :]
    staged += head * room * L.page * 2 * L.width
    start = 0
    while start < end:
        index = start + tl.arange(0, CELLS)
        valid, within = index < end, index % L.page
        page = tl.load(listed + task * size + index // L.page, valid, 0)
        rows = staged + ((page * L.page + within)[:, None] * (2 * L.width) + channel)
        inside = valid[:, None] & (channel < L.width)
        seen = valid[None, :]
        if visible is not None:
            cell = FIRST + (first + page) * L.page + within
            seen = _marked(visible, visible_strides, cell, position, seen & real[:, None])
        keys, boost = tl.load(rows, inside, 0.0), tl.load(boosts + task * size + page, valid, 0.0)
        weights, shrink, peak, mass = weigh(
            queries, keys, seen, peak, mass, scale, softcap, CAPPED, boost
        )
        values = tl.load(rows + L.width, inside, 0.0)
        sums = tl.dot(weights, values, sums * shrink, input_precision="ieee")
        start += CELLS
    tl.debug_barrier()
    tl.store(own[:, None] + channel, sums, channel < L.width)
    tl.store(own + L.width, peak)
    tl.store(own + L.width + 1, mass)


@entry(unaligned=["q", "sinks", "out"])
def _attend_tiles(
    q: tl.tensor,
    bounds: tl.tensor,
    visible: tl.tensor,
    state: tl.tensor,
    q_strides: tl.tuple,
    visible_strides: tl.tuple,
    scale: float,
    softcap: float,
    raw: tl.tensor,
    raw_cells: int,
    skipped: int,
    first_cell: int,
    sinks: tl.tensor,
    out: tl.tensor,
    L: tl.constexpr,
    MEMBERS: tl.constexpr,
    CAPPED: tl.constexpr,
    DOT: tl.constexpr,
    ROWS: tl.constexpr,
    CELLS: tl.constexpr,
    BLOCK_W: tl.constexpr,
) -> None:
    """Adds the raw cells and the sinks, and writes the result."""
    bound, head = bounds + 4 * tl.program_id(1), tl.program_id(2).to(tl.int64)
    position, member, real = _rows(bounds, MEMBERS, ROWS)
    if tl.max(real.to(tl.int32)) == 0:
        return
    token, stored, end = tl.load(bound) + position, tl.load(bound + 2) * L.page, tl.load(bound + 3)
    if visible is None:
        end = tl.minimum(end, first_cell + tl.max(token) + 1)
    queries = _load_queries(q, q_strides, bounds, L, MEMBERS, ROWS, BLOCK_W).to(DOT)
    _, sums, peak, mass = _load_state(state, L, ROWS, BLOCK_W)
    channel = tl.arange(0, BLOCK_W)[None, :]
    raw += head * 2 * raw_cells * L.width + channel
    start = 0
    while start < end - stored:
        index = start + tl.arange(0, CELLS)
        cell = tl.where(index < FIRST, index, index + stored)
        if visible is None:
            seen = (cell < end)[None, :] & (cell[None, :] <= first_cell + token[:, None])
        else:
            seen = _marked(visible, visible_strides, cell, position, (cell < end) & real[:, None])
        at = tl.where(cell < FIRST, cell, cell - skipped).to(tl.int64)[:, None]
        inside = (cell < end)[:, None] & (channel < L.width)
        keys = tl.load(raw + at * L.width, inside, 0.0).to(DOT)
        weights, shrink, peak, mass = weigh(queries, keys, seen, peak, mass, scale, softcap, CAPPED)
        values = tl.load(raw + (raw_cells + at) * L.width, inside, 0.0).to(DOT)
        sums = tl.dot(weights, values, sums * shrink, input_precision="ieee")
        start += CELLS

    sink = tl.full((ROWS,), LOWEST, tl.float32)
    if sinks is not None:
        sink = tl.load(sinks + head * MEMBERS + member).to(tl.float32) * LOG2_E
    highest = tl.maximum(peak, sink)
    # With nothing seen, the absent sink takes all the mass and the output is zero.
    share = tl.exp2(peak - highest) / (mass * tl.exp2(peak - highest) + tl.exp2(sink - highest))
    row = (token.to(tl.int64) * tl.num_programs(2) + head) * MEMBERS + member
    out += row[:, None] * L.head_dim
    result = narrow(sums * share[:, None], out.dtype.element_ty)
    tl.store(out + channel, result, real[:, None] & (channel < L.head_dim))


@triton.jit
def _rows(bounds: tl.tensor, MEMBERS: tl.constexpr, ROWS: tl.constexpr) -> tl.tuple:
    """This program's queries: their positions in the tile, their heads, and which exist."""
    bound, row = bounds + 4 * tl.program_id(1), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    return row // MEMBERS, row % MEMBERS, row // MEMBERS < tl.load(bound + 1) - tl.load(bound)


@triton.jit
def _load_queries(
    q: tl.tensor,
    strides: tl.tuple,
    bounds: tl.tensor,
    L: tl.constexpr,
    MEMBERS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_W: tl.constexpr,
) -> tl.tensor:
    position, member, real = _rows(bounds, MEMBERS, ROWS)
    token, channel = tl.load(bounds + 4 * tl.program_id(1)) + position, tl.arange(0, BLOCK_W)
    q += ((tl.program_id(2) * MEMBERS + member) * strides[0] + token * strides[1])[:, None]
    inside = real[:, None] & (channel[None, :] < L.head_dim)
    return tl.load(q + channel[None, :] * strides[2], inside, 0.0)


@triton.jit
def _load_state(
    state: tl.tensor, L: tl.constexpr, ROWS: tl.constexpr, BLOCK_W: tl.constexpr
) -> tl.tuple:
    """Where each query's state is, and its sums, peak and mass."""
    task = tl.program_id(2).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    row = (task * tl.num_programs(0) + tl.program_id(0)) * ROWS + tl.arange(0, ROWS)
    own, channel = state + row * (L.width + 2), tl.arange(0, BLOCK_W)[None, :]
    sums = tl.load(own[:, None] + channel, channel < L.width, 0.0)
    return own, sums, tl.load(own + L.width), tl.load(own + L.width + 1)


@triton.jit
def _marked(
    visible: tl.tensor, strides: tl.tuple, cell: tl.tensor, position: tl.tensor, valid: tl.tensor
) -> tl.tensor:
    """[ROWS, CELLS]: the caller's own selection."""
    visible += tl.program_id(2) * strides[0] + tl.program_id(1) * strides[1]
    return tl.load(visible + cell[None, :] * strides[2] + position[:, None], valid, 0) != 0
