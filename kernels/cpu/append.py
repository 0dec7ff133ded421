import numpy as np
from torch import Tensor

from ..buffers import StoreBuffers
from ..layout import FIRST, FULL, GROUP, Layout
from .cells import Cells, as_bytes, cells_of, sealed_groups, window_address
from .compile import kernel
from .seal import seal_group
from .simd import memory
from .sketch import sketch_group
from .vector_math import Array


def append(store: StoreBuffers, k: Tensor, v: Tensor, mask: Tensor | None) -> None:
    real = np.ones((k.shape[0], k.shape[2]), bool) if mask is None else mask.contiguous().numpy()
    keys, values = as_bytes(k.contiguous()), as_bytes(v.contiguous())
    if not _append(store.layout, cells_of(store), store.capacity, keys, values, real):
        store.faults.fill_(FULL)


@kernel
def _append(layout: Layout, cells: Cells, capacity: int, k: Array, v: Array, real: Array) -> bool:
    batch, heads, tokens, head_bytes = k.shape
    length = cells.lengths[0, 0]
    if length + tokens > capacity:
        return False
    for row in range(batch):
        for token in range(tokens):
            cell = cells.counts[row, length + token]
            cells.counts[row, length + token + 1] = cell + real[row, token]
            for head in range(heads if real[row, token] else 0):
                key = memory(window_address(cells, row, head, 0, cell), np.uint8)
                value = memory(window_address(cells, row, head, 1, cell), np.uint8)
                for at in range(head_bytes):
                    key[at], value[at] = k[row, head, token, at], v[row, head, token, at]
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
