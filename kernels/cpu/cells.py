"""The store as the CPU kernels see it."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from .. import layout as geometry
from ..buffers import Buffers, Query, Step, StoreBuffers
from ..layout import BF16, FIRST, FP16, FP32, LOG2_E, Layout
from .compile import inline
from .half import from_half
from .simd import memory, view
from .vector_math import Array

HEAD_BLOCK = 4  # query heads that share each load of a key or a value
CODECS = {torch.float32: FP32, torch.float16: FP16, torch.bfloat16: BF16}

_View = TypeVar("_View")

sealed_groups = inline(geometry.sealed_groups)
window_row = inline(geometry.window_row)


class Cells(NamedTuple):
    window: Array  # bytes
    window_codec: int
    table: Array
    entries: Array  # the step's


class Strided(NamedTuple):
    """One of a call's q, k and v: [B, heads, T, head_dim]."""

    address: int
    entry_stride: int  # in values; a parallel loop cannot take a nested tuple
    head_stride: int
    token_stride: int
    channel_stride: int
    codec: int
    value_bytes: int


def viewing(build: Callable[[Any], _View]) -> Callable[[Any], _View]:
    """Builds once for each set of buffers. With cold caches, a step would otherwise spend longer
    on making arrays than in most of its kernels."""

    def view_of(buffers: Buffers) -> _View:
        if build not in buffers.views:
            buffers.views[build] = build(buffers)
        view: _View = buffers.views[build]
        return view

    return view_of


def arrays_of(kind: Any) -> Callable[[Any], Any]:
    """Gives `kind`, a named tuple, filled with the buffers of its fields' names."""
    return viewing(lambda buffers: kind(*(as_array(getattr(buffers, n)) for n in kind._fields)))


def as_array(tensor: Tensor | None) -> Array:
    """None is `visible`, when the caller has marked nothing."""
    return np.empty((0, 0, 0, 0), np.uint8) if tensor is None else tensor.numpy()


def as_bytes(tensor: Tensor) -> Array:
    """numpy has no bfloat16, and one array type means one compiled kernel for every dtype."""
    return tensor.view(torch.uint8).numpy()


entries_of = viewing(lambda step: step.entries.numpy())
_stored = viewing(lambda s: (as_bytes(s.window), CODECS[s.window.dtype], s.table.numpy()))


def cells_of(store: StoreBuffers, step: Step) -> Cells:
    return Cells(*_stored(store), entries_of(step))


def strided(tensor: Tensor) -> Strided:
    dtype = tensor.dtype
    return Strided._make((tensor.data_ptr(), *tensor.stride(), CODECS[dtype], dtype.itemsize))


def queries_of(query: Query) -> tuple[Strided, float, float]:
    """With the scale and cap that give logits in base 2."""
    return strided(query.q), query.scale * LOG2_E, query.softcap * LOG2_E


@inline
def row_address(rows: Strided, entry: int, head: int, token: int) -> int:
    offset = entry * rows.entry_stride + head * rows.head_stride + token * rows.token_stride
    return rows.address + offset * rows.value_bytes


@inline
def load_queries(
    q: Strided, scale: float, entry: int, first: int, token: int, shape: tuple[int, int], out: Array
) -> None:
    """Scales a KV head's queries, [heads, head_dim], into `out`, whose padding stays zero."""
    for head in range(shape[0]):
        address = row_address(q, entry, first + head, token)
        for channel in range(shape[1]):
            at = channel * q.channel_stride
            if q.codec == FP32:
                value = memory(address, np.float32)[at]
            elif q.codec == FP16:
                value = from_half(memory(address, np.uint16)[at])
            else:
                value = view(np.uint32(memory(address, np.uint16)[at] << 16), np.float32)
            out[head, channel] = value * np.float32(scale)


@inline
def row_of(cells: Cells, entry: int) -> int:
    return np.int64(cells.entries[entry, 0])


@inline
def query_cells(cells: Cells, entry: int, token: int) -> int:
    """Cells up to and including one of the step's tokens; 0 if it is absent."""
    count = cells.entries[entry, token + 2]
    return count if count > cells.entries[entry, token + 1] else 0


@inline
def cells_after(cells: Cells, entry: int) -> int:
    return cells.entries[entry, -1]


@inline
def window_address(cells: Cells, row: int, head: int, part: int, cell: int) -> int:
    """`part` is 0 for the key and 1 for the value."""
    strides = cells.window.strides
    offset = row * strides[0] + head * strides[1] + part * strides[2]
    return np.int64(cells.window.ctypes.data) + offset + window_row(cell) * strides[3]


@inline
def window_cell(index: int, groups: int) -> int:
    """The window's cells in order, for a query that sees this many sealed groups."""
    return index if index < FIRST else index + groups * geometry.GROUP


@inline
def page_address(layout: Layout, table: Array, row: int, head: int, page: int) -> int:
    group, offset = divmod(page, layout.group_pages)
    return table[row, group, 0] + head * layout.ram_bytes + offset * layout.page_bytes


@inline
def digest_address(layout: Layout, table: Array, row: int, head: int, group: int) -> int:
    return table[row, group, 1] + head * layout.digest_bytes


@inline
def header_address(layout: Layout, table: Array, row: int, head: int, group: int) -> int:
    if layout.sketch_at:
        return digest_address(layout, table, row, head, group)
    return table[row, group, 0] + (head + 1) * layout.ram_bytes - layout.header_bytes
