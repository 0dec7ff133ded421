"""The sketch scan for tiles: a panel of sampled queries against a stretch of groups."""

import torch
import triton.language as tl
from torch import Tensor

from .. import layout
from .. import tiles as tiling
from ..buffers import StoreBuffers
from ..reference.weigh_tiles import mean_shares
from ..tiles import Tiles
from .common import GROUP, block_width, capped, digest_address, dot_type, pointer, tuning
from .launch import entry
from .sketch import decode_sketch

MINMAX, TWO_BIT = tl.constexpr(layout.MINMAX), tl.constexpr(layout.TWO_BIT)
STRETCH = tl.constexpr(32)  # groups to a program
_SCORE_BYTES = 2**26  # held at once


def weigh_tiles(
    store: StoreBuffers, tiles: Tiles, samples: Tensor, raw_scores: Tensor, softcap: float
) -> Tensor:
    heads, count, sampled, _ = samples.shape
    pages, width = tiles.pages, block_width(store.layout)
    stretches = -(-pages // (STRETCH.value * store.layout.group_pages))
    dot = dot_type(tiles.raw.dtype)
    panel = tiling.PANEL if dot != tl.float32 and width <= 128 else 16
    at_once, weights = max(_SCORE_BYTES // (4 * heads * sampled * pages), 1), []
    for first in range(0, count, at_once):
        some = samples[:, first : first + at_once].contiguous()
        scores = some.new_full((*some.shape[:3], pages), -torch.inf)
        _weigh_tiles[(stretches, some.shape[1] * sampled // panel, heads)](
            some,
            store.table[tiles.row],
            tiles.bounds[first:],
            scores,
            softcap,
            sampled,
            pages,
            store.layout,
            CAPPED=bool(softcap),
            DOT=dot,
            PANEL=panel,
            BLOCK_W=width,
            **tuning(8, 255),
        )
        weights.append(mean_shares(scores, raw_scores[:, first : first + at_once]))
    return torch.cat(weights, 1)


@entry(unaligned=["table"])
def _weigh_tiles(
    samples: tl.tensor,
    table: tl.tensor,
    bounds: tl.tensor,
    scores: tl.tensor,
    softcap: float,
    sampled: int,
    pages: int,
    L: tl.constexpr,
    CAPPED: tl.constexpr,
    DOT: tl.constexpr,
    PANEL: tl.constexpr,
    BLOCK_W: tl.constexpr,
) -> None:
    """Writes log2 of each page's mass, for each sample."""
    tl.static_assert((L.sketch == TWO_BIT) | (L.sketch == MINMAX), "unknown selector")
    panel, head = tl.program_id(1), tl.program_id(2).to(tl.int64)
    groups = tl.load(bounds + 4 * (panel * PANEL // sampled) + 2) // L.group_pages
    group = tl.program_id(0) * STRETCH
    end = tl.minimum(group + STRETCH, groups)
    sample = (head * tl.num_programs(1) + panel) * PANEL + tl.arange(0, PANEL)[:, None]
    channel = tl.arange(0, BLOCK_W)[None, :]
    q = tl.load(samples + sample * L.width + channel, channel < L.width, 0.0)
    scores += sample * pages
    while group < end:
        sketch = digest_address(table, head, group, True, L) + L.sketch_at
        if L.sketch == MINMAX:
            for page in range(L.group_pages):
                box = pointer(sketch, tl.float16) + page * 2 * L.width + channel
                low = tl.load(box, channel < L.width, 0.0).to(tl.float32)
                high = tl.load(box + L.width, channel < L.width, 0.0).to(tl.float32)
                bound = tl.sum(tl.maximum(q * low, q * high), 1, keep_dims=True)
                tl.store(scores + group * L.group_pages + page, capped(bound, softcap, CAPPED))
        else:
            keys = decode_sketch(sketch, L, BLOCK_W).to(DOT)
            logits = tl.dot(q.to(DOT), tl.trans(keys), input_precision="ieee")
            paged = tl.reshape(capped(logits, softcap, CAPPED), (PANEL, GROUP // L.page, L.page))
            peak = tl.max(paged, 2)
            score = peak + tl.log2(tl.sum(tl.exp2(paged - peak[:, :, None]), 2))
            tl.store(scores + group * L.group_pages + tl.arange(0, L.group_pages)[None, :], score)
        group += 1
