"""The store as the CPU kernels see it."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import layout as geometry
from ..buffers import Query, StoreBuffers
from ..layout import BF16, FIRST, FP16, FP32, LOG2_E, Layout
from .compile import inline
from .vector_math import Array

HEAD_BLOCK = 4  # query heads that share each load of a key or a value
CODECS = {torch.float32: FP32, torch.float16: FP16, torch.bfloat16: BF16}

sealed_groups = inline(geometry.sealed_groups)
window_row = inline(geometry.window_row)


class Cells(NamedTuple):
    window: Array  # bytes
    window_codec: int
    lengths: Array
    counts: Array
    table: Array


def cells_of(store: StoreBuffers) -> Cells:
    return Cells(
        as_bytes(store.window),
        CODECS[store.window.dtype],
        store.lengths.numpy(),
        store.counts.numpy(),
        store.table.numpy(),
    )


def as_bytes(tensor: Tensor) -> Array:
    """numpy has no bfloat16, and one array type means one compiled kernel for every dtype."""
    return tensor.view(torch.uint8).numpy()


def queries_of(query: Query) -> tuple[Array, float, float]:
    """q as float32, with the scale and cap that give logits in base 2."""
    return query.q.float().contiguous().numpy(), query.scale * LOG2_E, query.softcap * LOG2_E


@inline
def load_queries(
    q: Array, scale: float, row: int, first: int, token: int, heads: int, out: Array
) -> None:
    """Scales a KV head's queries into `out`, whose padding stays zero."""
    for head in range(heads):
        for channel in range(q.shape[3]):
            out[head, channel] = q[row, first + head, token, channel] * np.float32(scale)


@inline
def query_cells(cells: Cells, row: int, token: int, tokens: int) -> int:
    """Cells up to and including one of the last `tokens` positions; 0 if it is padding."""
    position = cells.lengths[row, 0] - tokens + token
    count = cells.counts[row, position + 1]
    return count if count > cells.counts[row, position] else 0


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
    return table[row, group, 0] + (head * layout.group_pages + offset) * layout.page_bytes


@inline
def digest_address(layout: Layout, table: Array, row: int, head: int, group: int) -> int:
    return table[row, group, 1] + head * layout.digest_bytes
