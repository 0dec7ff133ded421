from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..buffers import PositionBuffers, Step
from ..layout import FULL
from .cells import arrays_of, entries_of
from .compile import step_kernel
from .vector_math import Array

_ALL_REAL = np.empty((0, 0), np.bool_)


class PositionArrays(NamedTuple):
    lengths: Array
    counts: Array
    limit: Array
    faults: Array


positions_of = arrays_of(PositionArrays)


def advance(positions: PositionBuffers, mask: Tensor | None, step: Step) -> None:
    real = _ALL_REAL if mask is None else mask.contiguous().numpy()
    _advance(positions_of(positions), real, entries_of(step))


@step_kernel
def _advance(positions: PositionArrays, mask: Array, entries: Array) -> None:
    length, tokens = positions.lengths[0], entries.shape[1] - 2
    for row in range(len(entries)):
        if length + tokens > positions.limit[0]:
            positions.faults[row, 0] = FULL
            entries[row].fill(0)
            continue
        count = positions.counts[row, length]
        entries[row, 0], entries[row, 1] = row, count
        for token in range(tokens):
            count += not mask.size or mask[row, token]
            entries[row, token + 2] = positions.counts[row, length + token + 1] = count
        positions.lengths[row] = length + tokens
