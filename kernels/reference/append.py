from itertools import pairwise

from torch import Tensor

from ..buffers import Step, StoreBuffers
from ..layout import GROUP, first_recent, sealed_groups, window_row
from .cells import read_window
from .seal import seal
from .sketch import sketch


def append(store: StoreBuffers, step: Step, k: Tensor, v: Tensor) -> None:
    """Adds up to 16 cells to each entry's window, and seals a group wherever one falls due."""
    head_dim = k.shape[3]
    for entry, (row, *counts) in enumerate(step.entries.tolist()):
        for token, (cell, after) in enumerate(pairwise(counts)):
            if after > cell:
                store.window[row, :, 0, window_row(cell), :head_dim] = k[entry, :, token]
                store.window[row, :, 1, window_row(cell), :head_dim] = v[entry, :, token]
        group, start = sealed_groups(counts[0]), first_recent(counts[0])
        if sealed_groups(counts[-1]) > group:
            seal(store, row, group, read_window(store, row, list(range(start, start + GROUP))))
            sketch(store, row, group, 1)
