import torch
from torch import Tensor

from ..buffers import StoreBuffers
from ..layout import LOG2_E
from ..tiles import Samples, Tiles
from .cells import capped
from .sketch import sketched_logits

_GROUPS = 64  # unpacked at once, which bounds temporary memory


def weigh_tiles(store: StoreBuffers, tiles: Tiles, samples: Samples) -> Tensor:
    """float32 [H, tiles, pages]: the mean share of attention that a tile's samples give a page.
    A page that lies past a tile's stored pages weighs 0."""
    layout, groups, weights = store.layout, store.groups[tiles.row], []
    for tile, span in enumerate(tiles.spans):
        scores, stored = [], groups[: span.pages // layout.group_pages]
        for first in range(0, len(stored), _GROUPS):
            digests = torch.stack([group.digest for group in stored[first : first + _GROUPS]], 1)
            logits = sketched_logits(layout, samples.q[:, tile], digests[..., layout.sketch_at :])
            scores.append((capped(logits, samples.softcap) / LOG2_E).logsumexp(-1))
        later = *samples.q[:, tile].shape[:2], tiles.pages - span.pages
        scores.append(samples.q.new_full(later, -torch.inf))
        scores.append(samples.raw_scores[:, tile, :, None] / LOG2_E)
        shares = torch.cat(scores, -1).softmax(-1).nan_to_num(0)  # a sample with a NaN has no say
        weights.append(shares[..., :-1].mean(1))
    return torch.stack(weights, 1)
