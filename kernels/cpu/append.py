import numpy as np
from torch import Tensor

from ..buffers import StoreBuffers
from ..layout import FIRST, FP32, FULL, GROUP, Layout
from .cells import Cells, Rows, cells_of, row_address, rows_of, sealed_groups, window_address
from .compile import inline, step_kernel
from .seal import seal_group
from .simd import memory
from .sketch import sketch_group
from .vector_math import Array

_ALL_REAL = np.empty((0, 0), np.bool_)


def append(store: StoreBuffers, k: Tensor, v: Tensor, mask: Tensor | None) -> None:
    real = _ALL_REAL if mask is None else mask.contiguous().numpy()
    new = rows_of(k), rows_of(v), k.shape[2], real
    if not _append(store.layout, cells_of(store), store.capacity, *new):
        store.faults.fill_(FULL)


@step_kernel
def _append(
    layout: Layout, cells: Cells, capacity: int, k: Rows, v: Rows, tokens: int, mask: Array
) -> bool:
    batch, heads = cells.lengths.shape
    length = cells.lengths[0, 0]
    if length + tokens > capacity:
        return False
    for row in range(batch):
        for token in range(tokens):
            cell, real = cells.counts[row, length + token], not mask.size or mask[row, token]
            cells.counts[row, length + token + 1] = cell + real
            for head in range(heads if real else 0):
                for part, rows in enumerate((k, v)):
                    target = window_address(cells, row, head, part, cell)
                    _copy_row(rows, row_address(rows, row, head, token), target, layout.head_dim)
        group = sealed_groups(cells.counts[row, length])
        due = sealed_groups(cells.counts[row, length + tokens]) > group
        for head in range(heads):
            cells.lengths[row, head] = length + tokens
            if due:
                start, row_bytes = FIRST + group * GROUP, cells.window.shape[4]
                keys = window_address(cells, row, head, 0, start)
                sources = keys, window_address(cells, row, head, 1, start)
                seal_group(
                    layout, cells.table, row, head, group, sources, row_bytes, cells.window_codec
                )
                sketch_group(layout, cells.table, row, head, group)
    return True


@inline
def _copy_row(rows: Rows, source: int, target: int, head_dim: int) -> None:
    for channel in range(head_dim):
        at = channel * rows.channel_stride
        if rows.codec == FP32:
            memory(target, np.int32)[channel] = memory(source, np.int32)[at]
        else:
            memory(target, np.int16)[channel] = memory(source, np.int16)[at]
