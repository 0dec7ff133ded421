"""The sketch scan for tiles. Each decoded group meets a panel of samples from several tiles.

A sample's shares need its whole softmax. So one kernel writes its pages' scores, with the mass of
each stretch of them, and a second reads the scores once to average the shares over a tile.
"""

import triton.language as tl
from torch import Tensor

from .. import tiles as tiling
from ..buffers import StoreBuffers
from ..tiles import Samples, Tiles
from .common import (
    GROUP,
    LOWEST,
    before_ampere,
    block_width,
    capped,
    digest_address,
    dot_type,
    pipelined,
    stages,
    tuning,
)
from .latent import sketch_products
from .launch import entry
from .sketch import decode_sketch

BAND = tl.constexpr(tiling.BAND)
STRETCHES = tl.constexpr(64)  # the most programs among which a panel's groups are split
AVERAGED = tl.constexpr(256)  # pages to a program
_LEAST_STRETCH = 16  # groups
_SCORE_BYTES = 2**26  # held at once


def weigh_tiles(store: StoreBuffers, tiles: Tiles, samples: Samples) -> Tensor:
    shape, (heads, count, sampled, _) = store.layout, samples.q.shape
    groups = tiles.pages // shape.group_pages
    pages, width, dot = tiles.pages, block_width(shape), dot_type(tiles.raw.dtype)
    if before_ampere() or dot == tl.float32:  # for shared memory and registers
        panel = tiling.BAND
    elif width > 128:
        panel = 2 * tiling.BAND if shape.latent else tiling.BAND
    else:
        panel = 2 * tiling.PANEL
    stretch = max(-(-groups // STRETCHES.value), _LEAST_STRETCH)
    stretches, fit = -(-groups // stretch), max(_SCORE_BYTES // (4 * sampled * pages), 1)
    tiles_at_once, heads_at_once = min(fit, count), min(max(fit // count, 1), heads)
    scores = samples.q.new_empty(heads_at_once * tiles_at_once * sampled * pages)
    masses = samples.q.new_empty(heads_at_once * tiles_at_once * sampled, STRETCHES.value)
    weights, raw_scores = samples.q.new_empty(heads, count, pages), samples.raw_scores.contiguous()
    sources = samples.q, store.table[tiles.row], tiles.bounds
    for first_head in range(0, heads, heads_at_once):
        for first_tile in range(0, count, tiles_at_once):
            some_heads = min(heads_at_once, heads - first_head)
            some_tiles = min(tiles_at_once, count - first_tile)
            batch = scores, masses, first_head, first_tile, some_tiles, count, sampled, groups
            _score_pages[(stretches, -(-some_tiles * sampled // panel), some_heads)](
                *(*sources, *batch, stretch, samples.softcap, shape),
                CAPPED=bool(samples.softcap),
                DOT=dot,
                PANEL=panel,
                STAGES=stages(1),
                **tuning(8, 255),
            )
            _weigh_tiles[(-(-pages // AVERAGED.value), some_tiles, some_heads)](
                raw_scores, weights, *batch, stretches, shape, **tuning(4)
            )
    return weights


@entry(unaligned=["table", "bounds"])
def _score_pages(
    samples: tl.tensor,
    table: tl.tensor,
    bounds: tl.tensor,
    scores: tl.tensor,
    masses: tl.tensor,
    first_head: int,
    first_tile: int,
    some_tiles: int,
    tiles: int,
    sampled: int,
    groups: int,
    stretch: int,
    softcap: float,
    L: tl.constexpr,
    CAPPED: tl.constexpr,
    DOT: tl.constexpr,
    PANEL: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Writes log2 of masses: scores [heads, groups, samples, group_pages] for each page, and
    masses [heads, samples, STRETCHES] for each stretch."""
    head, count = (first_head + tl.program_id(2)).to(tl.int64), some_tiles * sampled
    sample = tl.program_id(1) * PANEL + tl.arange(0, PANEL)
    real, page = sample < count, tl.arange(0, L.group_pages)[None, :]
    stored = tl.load(bounds + 4 * (first_tile + sample // sampled) + 2, real, 0) // L.group_pages
    samples += ((head * tiles + first_tile) * sampled + sample) * L.width
    HELD: tl.constexpr = 0 if L.latent else (L.width + 63) // 64  # a latent's would not fit
    q: tl.tuple = ()
    for index in tl.static_range(HELD):
        channel = 64 * index + tl.arange(0, 64)[None, :]
        block = tl.load(samples[:, None] + channel, real[:, None] & (channel < L.width), 0.0)
        q += (block.to(DOT),)
    scores += (tl.program_id(2) * groups * count + sample[:, None]) * L.group_pages + page
    peak, mass = tl.full((PANEL,), LOWEST, tl.float32), tl.zeros((PANEL,), tl.float32)
    first = tl.program_id(0) * stretch
    for group in pipelined(first, tl.minimum(first + stretch, groups), 1, num_stages=STAGES):
        sketch = digest_address(table, head, group, True, L) + L.sketch_at
        if L.latent:
            logits = sketch_products(samples, 1, real, sketch, L, DOT)
        else:
            logits = tl.zeros((PANEL, GROUP), tl.float32)
            for index in tl.static_range(HELD):
                keys = decode_sketch(sketch, 64 * index, L).to(DOT)
                logits = tl.dot(q[index], tl.trans(keys), logits, input_precision="ieee")
        paged = tl.reshape(capped(logits, softcap, CAPPED), (PANEL, GROUP // L.page, L.page))
        best = tl.max(paged, 2)
        score = best + tl.log2(tl.sum(tl.exp2(paged - best[:, :, None]), 2))
        score = tl.where((group < stored)[:, None], score, float("-inf"))
        tl.store(scores + group * count * L.group_pages, score, real[:, None])
        higher = tl.maximum(peak, tl.max(score, 1))
        mass = mass * tl.exp2(peak - higher) + tl.sum(tl.exp2(score - higher[:, None]), 1)
        peak = higher
    masses += (tl.program_id(2) * count + sample) * STRETCHES + tl.program_id(0)
    tl.store(masses, peak + tl.log2(tl.where(mass == 0, 1.0, mass)), real)


@entry()
def _weigh_tiles(
    raw_scores: tl.tensor,
    weights: tl.tensor,
    scores: tl.tensor,
    masses: tl.tensor,
    first_head: int,
    first_tile: int,
    some_tiles: int,
    tiles: int,
    sampled: int,
    groups: int,
    stretches: int,
    L: tl.constexpr,
) -> None:
    """Averages the shares that a tile's samples give some pages."""
    tile, count = tl.program_id(1), some_tiles * sampled
    task = (first_head + tl.program_id(2)).to(tl.int64) * tiles + first_tile + tile
    page, stretch = tl.program_id(0) * AVERAGED + tl.arange(0, AVERAGED), tl.arange(0, STRETCHES)
    valid, sums = page < groups * L.group_pages, tl.zeros((AVERAGED,), tl.float32)
    group = tl.program_id(2) * groups + page // L.group_pages
    scores += ((group * count + tile * sampled) * L.group_pages + page % L.group_pages)[None, :]
    masses += (tl.program_id(2) * count + tile * sampled) * STRETCHES + stretch[None, :]
    start = 0
    while start < sampled:
        sample = start + tl.arange(0, BAND)
        raw = tl.load(raw_scores + task * sampled + sample)
        parts = tl.load(
            masses + sample[:, None] * STRETCHES, (stretch < stretches)[None, :], LOWEST
        )
        peak = tl.maximum(tl.max(parts, 1), raw)
        mass = tl.sum(tl.exp2(parts - peak[:, None]), 1) + tl.exp2(raw - peak)
        score = tl.load(scores + sample[:, None] * L.group_pages, valid[None, :], LOWEST)
        shares = tl.exp2(score - (peak + tl.log2(mass))[:, None])
        sums += tl.sum(tl.where(shares > 0, shares, 0.0), 0)  # a sample with a NaN has no say
        start += BAND
    tl.store(weights + task * groups * L.group_pages + page, sums / sampled, valid)
