import math

import torch
from torch import Tensor

from ..layout import GROUP, Layout
from ..rule import BEST_CELLS, GRADE_SHIFT, GRADES, LOWEST_GRADE, SAMPLES, first_pass_quads
from .cells import capped
from .select import highest
from .sketch import unpack_two_bit


def rough_masses(layout: Layout, q: Tensor, sketches: Tensor, softcap: float) -> Tensor:
    """[H, G, groups]: the log of each group's mass, from half of its codes.

    It reads the quads in which this query's logits typically vary most. Their codes say by how
    many standard deviations the best cell stands out, and the group's header how large those are.
    """
    mean, deviation, codes = unpack_two_bit(layout, sketches)
    sampled = torch.arange(SAMPLES) * sketches.shape[1] // SAMPLES
    slopes = q * deviation[:, sampled].square().mean(1).sqrt()
    spreads = slopes.square().nan_to_num(0).sum(1).unflatten(1, (-1, 4)).sum(2)
    read = highest(spreads, first_pass_quads(layout.width)).repeat_interleave(4, 1)
    direction = torch.nn.functional.normalize(slopes * read[:, None], dim=-1, eps=1e-30)
    standing = (direction[:, None] @ (codes - 1.5)).amax(-1).clamp(min=0)
    centre = (q[:, None] * mean).sum(-1)
    best = centre + standing * (q[:, None] * deviation).norm(dim=-1)
    return torch.logaddexp(
        capped(best, softcap) + math.log(BEST_CELLS),
        capped(centre, softcap) + math.log(GROUP - BEST_CELLS),
    ).mT


def grades(weights: Tensor) -> Tensor:
    """Coarse ranks, so that one histogram finds the shortlist."""
    return ((weights.view(torch.int32) >> GRADE_SHIFT) - LOWEST_GRADE).clamp(0, GRADES - 1)
