"""How much of a tile's attention each stored page gets, estimated from the sketch."""

from math import lcm

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...kernels.buffers import Query
from ...kernels.layout import FIRST, LOG2_E, round_up
from ...kernels.reference.cells import capped
from ...kernels.tiles import BAND, PANEL, SAMPLE_EVERY, TILE, Samples, Tiles
from ..store import Store


def page_weights(store: Store, query: Query, tiles: Tiles, halved: bool) -> Tensor:
    """float32 [H, tiles, pages]. With its samples `halved`, a head that copies still has one on
    each page that it crosses."""
    members = query.q.shape[1] // len(tiles.raw)
    if all(span.end - span.start == 1 for span in tiles.spans):  # a sample for each head
        count = lcm(members, BAND)
    else:
        count = round_up(members * TILE // SAMPLE_EVERY, PANEL) // (2 if halved else 1)
    return store.kernels.weigh_tiles(store, tiles, _samples(store, query, tiles, count))


def _samples(store: Store, query: Query, tiles: Tiles, count: int) -> Samples:
    """The query heads take turns along a tile, so that each looks from other positions."""
    q = query.q[0].unflatten(0, (len(tiles.raw), -1))
    sample, (start, end) = torch.arange(count, device=q.device), tiles.bounds.T[:2, :, None]
    positions = start + sample * (end - start) // count
    q = q[:, sample % q.shape[1], positions].float() * (query.scale * LOG2_E)
    q, softcap = pad(q, (0, store.layout.width - q.shape[3])).contiguous(), query.softcap * LOG2_E
    raw_scores = _raw_scores(q, tiles.first_cell + positions, tiles, store.layout.page, softcap)
    return Samples(q, raw_scores, softcap)


def _raw_scores(samples: Tensor, cells: Tensor, tiles: Tiles, page: int, softcap: float) -> Tensor:
    """log2 of the mass of each sample's raw cells. They share its softmax, so a query that looks
    mostly at them has little say."""
    most = max(span.cells - span.pages * page for span in tiles.spans)
    index = torch.arange(most, device=cells.device)
    raw_cells = index + (index >= FIRST) * tiles.bounds[:, 2, None] * page  # [tiles, most]
    places = (raw_cells - (index >= FIRST) * tiles.skipped).clamp(max=tiles.raw.shape[2] - 1)
    logits = capped(samples @ tiles.raw[:, 0, places].float().mT, softcap)
    logits.masked_fill_(raw_cells[:, None] > cells[..., None], -torch.inf)
    return (logits / LOG2_E).logsumexp(-1) * LOG2_E
