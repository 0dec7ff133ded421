"""From each tile's page weights to its list of pages, with one program for each tile and head."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import tiles as tiling
from ..tiles import Quota, TilePages, Tiles
from .common import tuning
from .launch import entry
from .radix import among_lowest, cut_lowest, push
from .rank import share_floor
from .sample import draw

BLOCK = tl.constexpr(1024)  # pages
NEIGHBOUR_SHARE = tl.constexpr(tiling.NEIGHBOUR_SHARE)
MAX_TILE_FACTOR = tl.constexpr(tiling.MAX_TILE_FACTOR)
HIGHEST = tl.constexpr(2**31 - 1)  # a page's key is its rank with these bits flipped


def choose_tiles(tiles: Tiles, weights: Tensor, quota: Quota) -> TilePages:
    chosen, (heads, count, pages) = TilePages.blank(weights, quota), weights.shape
    keys, most = torch.empty_like(weights, dtype=torch.int32), chosen.pages.shape[2]
    _choose_tiles[(count, heads)](
        *(tiles.bounds, weights, keys, *chosen[:3], pages, quota.least, most, quota.threshold),
        quota.first_head,
        REACH=quota.reach,
        **tuning(8),
    )
    return chosen


@entry(unaligned=["bounds"])
def _choose_tiles(
    bounds: tl.tensor,
    weights: tl.tensor,
    keys: tl.tensor,
    listed: tl.tensor,
    boosts: tl.tensor,
    counts: tl.tensor,
    room: int,
    least: int,
    most: int,
    threshold: float,
    first_head: int,
    REACH: tl.constexpr,
) -> None:
    tile, head = tl.program_id(0), tl.program_id(1)
    task, pages = head.to(tl.int64) * tl.num_programs(0) + tile, tl.load(bounds + 4 * tile + 2)
    weights, keys, listed = weights + task * room, keys + task * room, listed + task * most
    floor = share_floor(threshold, pages)
    start, count = 0, 0
    while start < pages:
        page = start + tl.arange(0, BLOCK)
        rank = _with_neighbours(weights, page, pages, REACH)
        rank = tl.div_rn(rank, draw(page, first_head + head))
        tl.store(keys + page, rank.to(tl.int32, bitcast=True) ^ HIGHEST, page < pages)
        count += tl.sum(((page < pages) & (rank >= floor)).to(tl.int32))
        start += BLOCK
    count = tl.minimum(tl.minimum(tl.maximum(count, least), most), pages)
    tl.store(counts + task, count)
    tl.debug_barrier()

    last, ties = cut_lowest(keys, pages, count, 32, BLOCK)
    start, length, cut = 0, 0, 0  # the cut is the best rank that was left out
    while start < pages:
        page = start + tl.arange(0, BLOCK)
        key = tl.load(keys + page, page < pages, HIGHEST)
        taken, ties = among_lowest(key, page < pages, last, ties)
        length = push(listed, length, page, taken)
        cut = tl.maximum(cut, tl.max(tl.where(taken, 0, key ^ HIGHEST)))
        start += BLOCK
    tl.debug_barrier()
    start = 0
    while start < count:
        index = start + tl.arange(0, BLOCK)
        weight = _with_neighbours(weights, tl.load(listed + index, index < count, 0), pages, REACH)
        times = tl.cast(cut, tl.float32, bitcast=True) / tl.maximum(weight, 1e-30)
        boost = tl.log2(tl.minimum(tl.maximum(times, 1.0), MAX_TILE_FACTOR))
        tl.store(boosts + task * most + index, boost, index < count)
        start += BLOCK


@triton.jit
def _with_neighbours(
    weights: tl.tensor, page: tl.tensor, pages: tl.tensor, REACH: tl.constexpr
) -> tl.tensor:
    weight = tl.load(weights + page, page < pages, 0.0)
    for shift in tl.static_range(1, REACH + 1):
        before = tl.load(weights + page - shift, (page >= shift) & (page < pages), 0.0)
        after = tl.load(weights + page + shift, page + shift < pages, 0.0)
        weight = tl.maximum(weight, tl.maximum(before, after) * NEIGHBOUR_SHARE)
    return weight
