import torch

from ..buffers import Query, Selection, StoreBuffers
from ..layout import LOG2_E, sealed_groups
from .cells import capped, head_queries, read_window, real_queries, window_cells
from .sketch import sketched_logits


def scan(store: StoreBuffers, query: Query, selection: Selection) -> None:
    """Fills `scores` for each query whose context is longer than the budget."""
    layout = store.layout
    for entry, row, token, cells in real_queries(selection.step):
        if cells <= selection.rule.budget:
            continue
        q = head_queries(store, query, entry, token)
        digests = [group.digest for group in store.groups[row][: sealed_groups(cells)]]
        sketches = torch.stack(digests, 1)[..., layout.sketch_at :]
        logits = sketched_logits(layout, q, sketches, rounded=True)
        pages = capped(logits, query.softcap).logsumexp(-1)
        keys = read_window(store, row, window_cells(cells, cells))[:, 0].float()
        window = capped(q @ keys.mT, query.softcap).logsumexp(-1, keepdim=True)
        scores = selection.estimate.scores[entry, :, token]
        scores[..., : pages.shape[-1]], scores[..., -1:] = pages * LOG2_E, window * LOG2_E
