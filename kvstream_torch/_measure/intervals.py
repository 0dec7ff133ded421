"""95% intervals: how far a figure would move on another sample of the same kind of text."""

import math

import torch
from torch import Tensor

Interval = tuple[float, float]

_Z = 1.959964
_RESAMPLES = 2000


def mean_interval(values: Tensor, block: int | None = None) -> Interval:
    """By a circular bootstrap. It draws blocks of neighbours, since those tokens are hard or easy
    together; `block=1` is for values that are independent."""
    count = len(values)
    block = block or math.isqrt(count)
    ring = torch.cat([values, values[: block - 1]]).double()
    block_means = ring.unfold(0, block, 1).mean(1)
    draws = torch.randint(
        count, (_RESAMPLES, count // block), generator=torch.Generator().manual_seed(0)
    )
    means = block_means[draws].mean(1).sort().values
    tail = _RESAMPLES // 40
    return float(means[tail]), float(means[-1 - tail])


def share_interval(hits: int, count: int) -> Interval:
    """Wilson's, which has a width even when every trial is a hit."""
    centre = (hits + _Z**2 / 2) / (count + _Z**2)
    reach = _Z * math.sqrt(hits * (count - hits) / count + _Z**2 / 4) / (count + _Z**2)
    return centre - reach if hits else 0.0, centre + reach if hits < count else 1.0


def change_interval(gained: int, lost: int, count: int) -> Interval:
    """Agresti and Min's, for the change in a share of hits between two runs of the same trials."""
    change, flipped = (gained - lost) / (count + 2), (gained + lost + 1) / (count + 2)
    reach = _Z * math.sqrt((flipped - change**2) / (count + 2))
    return max(change - reach, -1.0), min(change + reach, 1.0)
