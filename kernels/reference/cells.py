"""Which cells a query sees, and their logits."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..buffers import Query, StoreBuffers
from ..layout import FIRST, first_recent, window_row


def real_queries(store: StoreBuffers, tokens: int) -> Iterator[tuple[int, int, int]]:
    """(row, query, cells up to and including it) for the last positions that are not padding."""
    for row, length in enumerate(store.lengths[:, 0].tolist()):
        counts = store.counts[row, length - tokens : length + 1].tolist()
        for token in range(tokens):
            if counts[token + 1] > counts[token]:
                yield row, token, counts[token + 1]


def row_cells(store: StoreBuffers, row: int) -> int:
    return int(store.counts[row, int(store.lengths[row, 0])])


def window_cells(cells: int, end: int) -> list[int]:
    """The cells below `end` that are raw for a query which saw `cells`."""
    return [*range(min(end, FIRST)), *range(first_recent(cells), end)]


def read_window(store: StoreBuffers, row: int, cells: list[int]) -> Tensor:
    """[H, 2, cells, width]."""
    return store.window[row, :, :, [window_row(cell) for cell in cells]]


def head_queries(store: StoreBuffers, query: Query, row: int, token: int) -> Tensor:
    """Scaled float32 [H, G, width]."""
    q = query.q[row, :, token].float() * query.scale
    q = torch.nn.functional.pad(q, (0, store.layout.width - q.shape[-1]))
    return q.unflatten(0, (store.window.shape[1], -1))


def capped(logits: Tensor, softcap: float) -> Tensor:
    return torch.tanh(logits / softcap) * softcap if softcap else logits
