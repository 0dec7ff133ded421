import torch
from torch import Tensor

from ..buffers import Query, Selection, StoreBuffers
from ..layout import LOG2_E, MINMAX, Layout, sealed_groups
from .cells import capped, head_queries, read_window, real_queries, window_cells
from .sketch import unpack_two_bit


def scan(store: StoreBuffers, query: Query, selection: Selection) -> None:
    """Fills `scores` for each query whose context is longer than the budget."""
    layout = store.layout
    for row, token, cells in real_queries(store, query.q.shape[2]):
        if cells <= selection.rule.budget:
            continue
        q = head_queries(store, query, row, token)
        digests = [group.digest for group in store.groups[row][: sealed_groups(cells)]]
        sketches = torch.stack(digests, 1)[..., layout.sketch_at :]
        estimate = _upper_bounds if layout.sketch == MINMAX else _sketched_logits
        pages = capped(estimate(layout, q, sketches), query.softcap).logsumexp(-1)
        keys = read_window(store, row, window_cells(cells, cells))[:, 0].float()
        scores = selection.estimate.scores[row, :, token]
        scores[..., : pages.shape[-1]] = pages * LOG2_E
        scores[..., -1] = capped(q @ keys.mT, query.softcap).logsumexp(-1) * LOG2_E


def _sketched_logits(layout: Layout, q: Tensor, sketches: Tensor) -> Tensor:
    """[H, G, pages, page]. A key is mean + (code - 1.5) * deviation."""
    mean, deviation, codes = unpack_two_bit(layout, sketches)
    slopes = q[:, None] * deviation  # [H, groups, G, width]
    unit = slopes.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    levels = (slopes / unit).round()  # int8, so that the dot product is an integer one
    logits = unit * (levels @ (codes - 1.5)) + (q[:, None] * mean).sum(-1, keepdim=True)
    return logits.transpose(1, 2).reshape(*q.shape[:2], -1, layout.page)


def _upper_bounds(layout: Layout, q: Tensor, sketches: Tensor) -> Tensor:
    """[H, G, pages, 1]: the largest logit that the box around each page's keys allows."""
    low, high = sketches.view(torch.half).float().reshape(len(q), -1, 2, layout.width).unbind(2)
    return (q.clamp(max=0) @ low.mT + q.clamp(min=0) @ high.mT)[..., None]
