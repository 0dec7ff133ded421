import torch
from torch import Tensor

from ..buffers import StoreBuffers
from ..layout import LOG2_E
from ..tiles import Samples, Tiles
from .cells import capped
from .sketch import sketched_logits

_GROUPS = 64  # unpacked at once, which bounds temporary memory


def weigh_tiles(
    store: StoreBuffers, tiles: Tiles, samples: Samples, listed: Tensor | None
) -> Tensor:
    """float32 [H, tiles, pages]: the mean share of attention that a tile's samples give a page.

    `listed` is int32 [H, tiles, n], ascending. With it a tile scans only those groups, as if there
    were no others, and the result has only their pages. Its samples then come in whole panels.
    A page that lies past a tile's stored pages weighs 0.
    """
    layout, groups, weights = store.layout, store.groups[tiles.row], []
    if listed is None:
        every = torch.arange(tiles.pages // layout.group_pages, device=samples.q.device)
        listed = every.expand(*samples.q.shape[:2], -1)
    for tile, span in enumerate(tiles.spans):
        scores = []
        for some in listed[:, tile].split(_GROUPS, 1):
            digests = [
                torch.stack([groups[group].digest[head] for group in own])
                for head, own in enumerate(some.tolist())
            ]
            sketches = torch.stack(digests)[..., layout.sketch_at :]
            logits = sketched_logits(layout, samples.q[:, tile], sketches)
            masses = (capped(logits, samples.softcap) / LOG2_E).logsumexp(-1)
            later = (some * layout.group_pages >= span.pages).repeat_interleave(
                layout.group_pages, 1
            )
            scores.append(masses.masked_fill(later[:, None], -torch.inf))
        scores.append(samples.raw_scores[:, tile, :, None] / LOG2_E)
        shares = torch.cat(scores, -1).softmax(-1).nan_to_num(0)  # a sample with a NaN has no say
        weights.append(shares[..., :-1].mean(1))
    return torch.stack(weights, 1)
