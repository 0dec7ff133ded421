import torch
from torch import Tensor

from ..buffers import PositionBuffers, Step
from ..layout import FULL


def advance(positions: PositionBuffers, mask: Tensor | None, step: Step) -> None:
    """Adds a step's positions to every row, and fills the step's entries. `mask` is False for
    padding. With no room left, it notes a fault and makes a step that does nothing."""
    length, tokens = int(positions.lengths[0]), step.entries.shape[1] - 2
    if length + tokens > positions.limit:
        positions.faults[:, 0] = FULL
        step.entries.zero_()
        return
    counts = positions.counts[:, length : length + tokens + 1]
    real = torch.ones_like(counts[:, 1:]) if mask is None else mask
    counts[:, 1:] = counts[:, :1] + real.cumsum(1)
    step.entries[:, 0], step.entries[:, 1:] = torch.arange(len(counts)), counts
    positions.lengths += tokens
