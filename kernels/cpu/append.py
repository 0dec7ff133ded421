import numpy as np
from torch import Tensor

from ..buffers import Step, StoreBuffers
from ..layout import FIRST, FP32, GROUP, Layout
from .cells import (
    Cells,
    Strided,
    cells_after,
    cells_of,
    query_cells,
    row_address,
    row_of,
    sealed_groups,
    strided,
    window_address,
)
from .compile import inline, step_kernel
from .seal import seal_group
from .simd import memory
from .sketch import sketch_group


def append(store: StoreBuffers, step: Step, k: Tensor, v: Tensor) -> None:
    _append(store.layout, cells_of(store, step), strided(k), strided(v))


@step_kernel
def _append(layout: Layout, cells: Cells, k: Strided, v: Strided) -> None:
    heads = cells.window.shape[1]
    for entry in range(len(cells.entries)):
        row = row_of(cells, entry)
        for token in range(cells.entries.shape[1] - 2):
            count = query_cells(cells, entry, token)
            for head in range(heads if count else 0):
                for part, rows in enumerate((k, v)):
                    target = window_address(cells, row, head, part, count - 1)
                    _copy_row(rows, row_address(rows, entry, head, token), target, layout.head_dim)
        group = sealed_groups(cells.entries[entry, 1])
        due = sealed_groups(cells_after(cells, entry)) > group
        for head in range(heads if due else 0):
            start, row_bytes = FIRST + group * GROUP, cells.window.shape[4]
            keys = window_address(cells, row, head, 0, start)
            sources = keys, window_address(cells, row, head, 1, start)
            seal_group(
                layout, cells.table, row, head, group, sources, row_bytes, cells.window_codec
            )
            sketch_group(layout, cells.table, row, head, group)


@inline
def _copy_row(rows: Strided, source: int, target: int, head_dim: int) -> None:
    for channel in range(head_dim):
        at = channel * rows.channel_stride
        if rows.codec == FP32:
            memory(target, np.int32)[channel] = memory(source, np.int32)[at]
        else:
            memory(target, np.int16)[channel] = memory(source, np.int16)[at]
