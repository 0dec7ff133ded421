import math

import torch
from torch import Tensor

from ..buffers import Query, Selection, StoreBuffers
from ..layout import LOG2_E, Layout, sealed_groups
from ..rule import listed_groups
from .cells import capped, head_queries, read_window, real_queries, window_cells
from .select import highest, softmax_mass
from .shortlist import grades, rough_masses
from .sketch import unpack_two_bit


def scan(store: StoreBuffers, query: Query, selection: Selection) -> None:
    """Fills `scores` for each query whose context is longer than the budget. A group that is
    not on the shortlist shares its rough mass equally among its pages."""
    layout, rule, estimate = store.layout, selection.rule, selection.estimate
    for entry, row, token, cells in real_queries(selection.step):
        if cells <= rule.budget:
            continue
        q, groups = head_queries(store, query, entry, token), sealed_groups(cells)
        digests = [group.digest for group in store.groups[row][:groups]]
        sketches = torch.stack(digests, 1)[..., layout.sketch_at :]
        pages = capped(_sketched_logits(layout, q, sketches), query.softcap).logsumexp(-1)
        keys = read_window(store, row, window_cells(cells, cells))[:, 0].float()
        window = capped(q @ keys.mT, query.softcap).logsumexp(-1, keepdim=True)
        if (count := listed_groups(rule.shortlist, groups)) < groups:
            rough = rough_masses(layout, q, sketches, query.softcap)
            weights = softmax_mass(torch.cat([rough, window], -1) * LOG2_E, groups)
            listed = highest(grades(weights), count)
            estimate.shortlist[entry, :, token, :count] = listed.nonzero()[:, 1].view(-1, count)
            shared = (rough - math.log(layout.group_pages))[..., None]
            pages = pages.unflatten(2, (groups, -1)).where(listed[:, None, :, None], shared)
            pages = pages.flatten(2)
        scores = estimate.scores[entry, :, token]
        scores[..., : pages.shape[-1]], scores[..., -1:] = pages * LOG2_E, window * LOG2_E


def _sketched_logits(layout: Layout, q: Tensor, sketches: Tensor) -> Tensor:
    """[H, G, pages, page]. A key is mean + (code - 1.5) * deviation."""
    mean, deviation, codes = unpack_two_bit(layout, sketches)
    slopes = q[:, None] * deviation  # [H, groups, G, width]
    unit = slopes.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    levels = (slopes / unit).round()  # int8, so that the dot product is an integer one
    logits = unit * (levels @ (codes - 1.5)) + (q[:, None] * mean).sum(-1, keepdim=True)
    return logits.transpose(1, 2).reshape(*q.shape[:2], -1, layout.page)
