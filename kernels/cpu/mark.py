import numpy as np
from torch import Tensor

from ..buffers import StoreBuffers
from ..layout import BAD_INDEX
from .cells import Cells, cells_of
from .compile import kernel
from .vector_math import Array


def mark(store: StoreBuffers, indices: Tensor, visible: Tensor) -> None:
    positions = indices.long().contiguous().numpy()
    _mark(cells_of(store), positions, visible.zero_().numpy(), store.faults.numpy())


@kernel
def _mark(cells: Cells, indices: Array, visible: Array, faults: Array) -> None:
    for row in range(indices.shape[0]):
        counts = cells.counts[row]
        for head, token in np.ndindex(indices.shape[1:3]):
            for position in indices[row, head, token]:
                if position < -1 or position >= cells.lengths[row, 0]:
                    faults[row, 0] = BAD_INDEX
                elif position >= 0 and counts[position + 1] > counts[position]:
                    visible[row, head, token, counts[position]] = 1
