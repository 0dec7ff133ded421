"""Which cells a query sees, and their logits."""

from collections.abc import Iterator
from itertools import pairwise, product

import torch
from torch import Tensor

from ..buffers import Query, Step, StoreBuffers
from ..layout import FIRST, first_recent, window_row


def real_queries(step: Step) -> Iterator[tuple[int, int, int, int]]:
    """(entry, row, token, cells up to and including it) for each token that is not absent."""
    for entry, (row, *counts) in enumerate(step.entries.tolist()):
        for token, (before, cells) in enumerate(pairwise(counts)):
            if cells > before:
                yield entry, row, token, cells


def cells_after(step: Step, entry: int) -> int:
    return int(step.entries[entry, -1])


def step_pools(step: Step, heads: int) -> Iterator[tuple[tuple[int, int], tuple[int, int]]]:
    """For each pool of a step: (entry, head) to index scratch, and (row, head) for what lasts."""
    for (entry, row), head in product(enumerate(step.entries[:, 0].tolist()), range(heads)):
        yield (entry, head), (row, head)


def window_cells(cells: int, end: int) -> list[int]:
    """The cells below `end` that are raw for a query which saw `cells`."""
    return [*range(min(end, FIRST)), *range(first_recent(cells), end)]


def read_window(store: StoreBuffers, row: int, cells: list[int]) -> Tensor:
    """[H, 2, cells, width]."""
    return store.window[row, :, :, [window_row(cell) for cell in cells]]


def head_queries(store: StoreBuffers, query: Query, entry: int, token: int) -> Tensor:
    """Scaled float32 [H, G, width]."""
    q = query.q[entry, :, token].float() * query.scale
    q = torch.nn.functional.pad(q, (0, store.layout.width - q.shape[-1]))
    return q.unflatten(0, (store.window.shape[1], -1))


def capped(logits: Tensor, softcap: float) -> Tensor:
    return torch.tanh(logits / softcap) * softcap if softcap else logits
