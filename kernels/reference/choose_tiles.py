import torch
from torch import Tensor
from torch.nn.functional import max_pool1d

from ..rule import draw, share_floor
from ..tiles import MAX_TILE_FACTOR, NEIGHBOUR_SHARE, Quota, TilePages, Tiles


def choose_tiles(tiles: Tiles, weights: Tensor, quota: Quota) -> TilePages:
    """Each tile's highest pages, the earlier of equals first, from weights [H, tiles, pages]."""
    chosen, device = TilePages.blank(weights, quota), weights.device
    nearby = max_pool1d(weights, 2 * quota.reach + 1, 1, quota.reach)
    weights = torch.maximum(weights, NEIGHBOUR_SHARE * nearby)
    heads, _, pages = (torch.arange(size, device=device) for size in weights.shape)
    ranks = weights / draw(pages, quota.first_head + heads[:, None, None])
    for tile, span in enumerate(tiles.spans):
        for head, own in enumerate(ranks[:, tile, : span.pages]):
            above = int((own >= share_floor(quota.threshold, max(span.pages, 1))).sum())
            count = min(max(above, quota.least), quota.most, span.pages)
            falling, order = own.sort(descending=True, stable=True)
            taken = order[:count].sort().values
            chosen.pages[head, tile, :count], chosen.counts[head, tile] = taken, count
            if count < span.pages:  # the cut is the best rank that was left out
                times = falling[count] / weights[head, tile, taken].clamp(min=1e-30)
                chosen.boosts[head, tile, :count] = times.clamp(1, MAX_TILE_FACTOR).log2()
    return chosen
