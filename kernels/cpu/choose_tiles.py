"""From each tile's page weights to its list of pages."""

import numpy as np
from numba import prange
from torch import Tensor

from .. import rule
from ..tiles import MAX_TILE_FACTOR, NEIGHBOUR_SHARE, Quota, TilePages, Tiles
from .compile import helper, inline, threaded_kernel
from .ranking import as_rank, count_from, take_top
from .vector_math import Array

draw, share_floor = inline(rule.draw), inline(rule.share_floor)


def choose_tiles(tiles: Tiles, weights: Tensor, quota: Quota) -> TilePages:
    chosen = TilePages.blank(weights, quota)
    arrays = (part.numpy() for part in (tiles.bounds, weights, *chosen[:3]))
    _choose_tiles(quota, *arrays)
    return chosen


@threaded_kernel
def _choose_tiles(
    threads: int,
    quota: Quota,
    bounds: Array,
    weights: Array,
    pages: Array,
    boosts: Array,
    counts: Array,
) -> None:
    for task in prange(counts.size):
        head, tile = divmod(np.int64(task), len(bounds))
        own = weights[head, tile, : bounds[tile, 2]]
        counts[head, tile] = _choose(quota, head, own, pages[head, tile], boosts[head, tile])


@helper
def _choose(quota: Quota, head: int, weights: Array, pages: Array, boosts: Array) -> int:
    ranks, head = np.empty(len(weights), np.int32), quota.first_head + head
    for page in range(len(weights)):
        weight = _with_neighbours(weights, page, quota.reach)
        ranks[page] = as_rank(weight / np.float32(draw(page, head)))
    above = count_from(ranks, as_rank(share_floor(quota.threshold, len(weights))))
    count = min(max(above, quota.least), quota.most, len(weights))
    take_top(ranks, count, 30, pages)
    for index in range(count):
        ranks[pages[index]] = 0
    cut = np.float32(0)  # the best rank that was left out
    for rank in ranks.view(np.float32):
        cut = max(cut, rank)
    for index in range(count):
        times = cut / max(_with_neighbours(weights, pages[index], quota.reach), 1e-30)
        boosts[index] = np.log2(min(max(times, 1), MAX_TILE_FACTOR))
    return count


@inline
def _with_neighbours(weights: Array, page: int, reach: int) -> float:
    weight = np.float32(0)
    for near in range(max(page - reach, 0), min(page + reach + 1, len(weights))):
        share = weights[near] * np.float32(1 if near == page else NEIGHBOUR_SHARE)
        weight = share if share > weight else weight  # never a NaN, whose bits are no rank
    return weight
