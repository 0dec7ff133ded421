import numpy as np
from torch import Tensor

from ..buffers import PositionBuffers
from ..layout import BAD_INDEX
from .advance import PositionArrays, positions_of
from .compile import kernel
from .vector_math import Array


def mark(rows: PositionBuffers, indices: Tensor, visible: Tensor) -> None:
    _mark(positions_of(rows), indices.long().contiguous().numpy(), visible.zero_().numpy())


@kernel
def _mark(rows: PositionArrays, indices: Array, visible: Array) -> None:
    for row in range(indices.shape[0]):
        counts = rows.counts[row]
        for head, token in np.ndindex(indices.shape[1:3]):
            for position in indices[row, head, token]:
                if position < -1 or position >= rows.lengths[row]:
                    rows.faults[row, 0] = BAD_INDEX
                elif position >= 0 and counts[position + 1] > counts[position]:
                    visible[row, head, token, counts[position]] = 1
