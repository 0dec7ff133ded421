from torch import Tensor

from ..buffers import StoreBuffers
from ..layout import FULL, GROUP, first_recent, sealed_groups, window_row
from .cells import read_window
from .seal import seal
from .sketch import sketch


def append(store: StoreBuffers, k: Tensor, v: Tensor, mask: Tensor | None) -> None:
    """Adds up to 16 positions to the window, and seals a group wherever one falls due."""
    batch, _, tokens, head_dim = k.shape
    length = int(store.lengths[0, 0])
    if length + tokens > store.capacity:
        store.faults.fill_(FULL)
        return
    for row in range(batch):
        before = cells = int(store.counts[row, length])
        for token in range(tokens):
            if mask is None or mask[row, token]:
                store.window[row, :, 0, window_row(cells), :head_dim] = k[row, :, token]
                store.window[row, :, 1, window_row(cells), :head_dim] = v[row, :, token]
                cells += 1
            store.counts[row, length + token + 1] = cells
        group, start = sealed_groups(before), first_recent(before)
        if sealed_groups(cells) > group:
            seal(store, row, group, read_window(store, row, list(range(start, start + GROUP))))
            sketch(store, row, group, 1)
    store.lengths += tokens
