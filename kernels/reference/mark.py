from torch import Tensor

from ..buffers import PositionBuffers
from ..layout import BAD_INDEX


def mark(rows: PositionBuffers, indices: Tensor, visible: Tensor) -> None:
    """Turns positions [B, H or 1, T, n] into a flag for each cell. -1 and padding name no cell."""
    visible.zero_()
    for row, length in enumerate(rows.lengths.tolist()):
        counts = rows.counts[row].long()
        lists = indices[row].flatten(0, 1).long()
        for positions, flags in zip(lists, visible[row].flatten(0, 1), strict=True):
            if ((positions < -1) | (positions >= length)).any():
                rows.faults[row, 0] = BAD_INDEX
            positions = positions[(positions >= 0) & (positions < length)]
            cells = counts[positions]
            flags[cells[counts[positions + 1] > cells]] = 1
