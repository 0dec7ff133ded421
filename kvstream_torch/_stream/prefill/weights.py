"""How much of a tile's attention each stored page gets, estimated from the sketch."""

from math import lcm

import torch
from torch import Tensor
from torch.nn.functional import max_pool1d, pad

from ...kernels.buffers import Query
from ...kernels.layout import FIRST, GROUP, LOG2_E, Layout, round_up
from ...kernels.reference.cells import capped
from ...kernels.tiles import BAND, NEIGHBOUR_SHARE, PANEL, SAMPLE_EVERY, TILE, Samples, Tiles
from ..store import Store

_LISTED_SHARE = 4  # one group in so many is on a tile's shortlist
_LISTED_BUDGETS, _LEAST_LISTED = 4, 128  # and at least all that it may take, or so many groups


def shortest_list(layout: Layout, budget: int) -> int:
    """In groups. A latent gets none, since the first pass has too few samples for its heads."""
    return 0 if layout.latent else max(_LISTED_BUDGETS * budget // GROUP, _LEAST_LISTED)


def page_weights(store: Store, query: Query, tiles: Tiles, shortlist: int) -> Tensor:
    """float32 [H, tiles, pages]. `shortlist` is the fewest groups on one, or 0 for a single pass.

    With a shortlist, a quarter of the samples scan every group. That is still two samples of each
    head while a head that copies crosses a group. All the samples then scan the heaviest groups,
    and divide the weight of those among their pages.
    """
    weigh, group_pages = store.kernels.weigh_tiles, store.layout.group_pages
    members = query.q.shape[1] // len(tiles.raw)
    if all(span.end - span.start == 1 for span in tiles.spans):  # a sample for each head
        alone = _samples(store, query, tiles, lcm(members, BAND))
        return weigh(store, tiles, alone, None)
    count = round_up(members * TILE // SAMPLE_EVERY, PANEL)
    samples, groups = _samples(store, query, tiles, count), tiles.pages // group_pages
    if not 0 < 2 * shortlist < groups:  # a first pass that spared under half would not pay
        return weigh(store, tiles, samples, None)
    weights = weigh(store, tiles, _samples(store, query, tiles, count * BAND // PANEL), None)
    grouped = weights.unflatten(2, (groups, group_pages))
    masses = grouped.sum(3)
    ranks = torch.maximum(masses, NEIGHBOUR_SHARE * max_pool1d(masses, 3, 1, 1))
    listed = ranks.topk(max(groups // _LISTED_SHARE, shortlist), sorted=False).indices.sort().values
    unlisted = masses.scatter_(2, listed, 0).sum(2, keepdim=True)
    better = weigh(store, tiles, samples, listed.int()).mul_((1 - unlisted).clamp_(min=0))
    places = listed[..., None].expand(-1, -1, -1, group_pages)
    grouped.scatter_(2, places, better.view(places.shape))
    return weights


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
