import torch
from torch import Tensor

from ..buffers import StoreBuffers
from ..layout import LOG2_E, MINMAX, TWO_BIT, Layout
from ..tiles import Tiles
from .cells import capped
from .sketch import unpack_two_bit

_GROUPS = 64  # unpacked at once, which bounds temporary memory


def weigh_tiles(
    store: StoreBuffers, tiles: Tiles, samples: Tensor, raw_scores: Tensor, softcap: float
) -> Tensor:
    """float32 [H, tiles, pages]: the mean share of attention that a tile's samples give a page.

    `samples` [H, tiles, n, width] and `softcap` are scaled to give logits in base 2. `raw_scores`
    [H, tiles, n] is log2 of the mass of each sample's raw cells.
    """
    layout, groups = store.layout, store.groups[tiles.row]
    weights = samples.new_zeros(*samples.shape[:2], tiles.pages)
    for tile, span in enumerate(tiles.spans):
        scores, count = [], span.pages // layout.group_pages
        for first in range(0, count, _GROUPS):
            digests = [groups[index].digest for index in range(first, min(first + _GROUPS, count))]
            sketches = torch.stack(digests, 1)[..., layout.sketch_at :]
            logits = capped(_logits(layout, samples[:, tile], sketches), softcap)
            scores.append((logits / LOG2_E).logsumexp(-1) * LOG2_E)
        if scores:
            weights[:, tile, : span.pages] = mean_shares(torch.cat(scores, -1), raw_scores[:, tile])
    return weights


def mean_shares(scores: Tensor, raw_scores: Tensor) -> Tensor:
    """[..., n, pages] to [..., pages], spoiling `scores`. A sample with a NaN has no say."""
    peak = torch.maximum(scores.amax(-1), raw_scores)
    masses = scores.sub_(peak[..., None]).exp2_()
    whole = masses.sum(-1) + (raw_scores - peak).exp2()
    return masses.div_(whole[..., None]).nan_to_num_(0).mean(-2)


def _logits(layout: Layout, q: Tensor, sketches: Tensor) -> Tensor:
    """[H, n, pages, page], or for MINMAX one upper bound to a page."""
    if layout.sketch == MINMAX:
        boxes = sketches.view(torch.half).float().reshape(len(q), -1, 2, layout.width)
        return (q.clamp(max=0) @ boxes[:, :, 0].mT + q.clamp(min=0) @ boxes[:, :, 1].mT)[..., None]
    if layout.sketch != TWO_BIT:
        raise NotImplementedError(f"the reference prefill has no selector {layout.sketch}")
    mean, deviation, codes = unpack_two_bit(layout, sketches)
    keys = (mean + (codes.mT - 1.5) * deviation).flatten(1, 2)
    return (q @ keys.mT).unflatten(-1, (-1, layout.page))
