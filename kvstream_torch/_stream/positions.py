"""Where the padding is, in rows of equal length. The core itself knows only cells."""

import torch
from torch import Tensor

from .._base.tensors import widened
from ..kernels.buffers import PositionBuffers
from ..kernels.layout import FULL
from .commit import Change, assignment


class Positions(PositionBuffers):
    """Every row has the same positions. Those that are not padding hold its cells."""

    def __init__(self, shape: tuple[int, int], device: torch.device) -> None:
        """`shape` is the rows, and the most KV heads of a layer."""

        def zeros(*size: int) -> Tensor:
            return torch.zeros(size, dtype=torch.int32, device=device)

        super().__init__(zeros(shape[0]), zeros(shape[0], 1), zeros(1), zeros(*shape))
        self.length = self.capacity = 0  # the host's copies of `lengths` and `limit`

    def copy(self, heads: int) -> "Positions":
        twin = Positions((len(self.counts), heads), self.counts.device)
        for name in ("lengths", "counts", "limit"):
            setattr(twin, name, getattr(self, name).clone())
        twin.length, twin.capacity = self.length, self.capacity
        return twin

    def report(self) -> tuple[int, list[int], ValueError | None]:
        """Waits for the device. Its length, each row's cells, and what kernels have refused since
        the last time."""
        cells = self.counts.gather(1, self.lengths[:, None].long())[:, 0]
        length, fault, *rows = torch.cat(
            [self.lengths[:1], self.faults.max()[None], cells]
        ).tolist()
        if not fault:
            return length, rows, None
        with torch.inference_mode():
            self.faults.zero_()
        error = ValueError(
            f"a CUDA graph ran out of reserved room at {length} tokens, and its later results "
            "are wrong; reserve more with recapture=True, and capture it again"
            if fault == FULL
            else "an earlier call's indices were out of range, and were ignored"
        )
        return length, rows, error

    def cells_at(self, position: int) -> list[int]:
        """Each row's cells before a position. This waits."""
        return self.counts[:, position].tolist()

    def real(self, length: int) -> Tensor:
        """bool [B, length], False for padding."""
        return self.counts[:, 1 : length + 1] > self.counts[:, :length]

    def cells_named(self, row: int, positions: Tensor) -> Tensor:
        """The cells at these positions of a row; -1 where the position is -1 or padding."""
        cells = self.counts[row][positions]
        return torch.where((positions >= 0) & (self.counts[row][positions + 1] > cells), cells, -1)

    def advance(self, tokens: int, mask: Tensor | None) -> None:
        """Moves the device's side on by any number of positions, as that kernel does for a step."""
        real = self.counts.new_ones(len(self.counts), tokens) if mask is None else mask.int()
        start, end = self.length, self.length + tokens
        self.counts[:, start + 1 : end + 1] = self.counts[:, start, None] + real.cumsum(1)
        self.lengths.fill_(end)

    def move_to(self, length: int) -> None:
        self.lengths.fill_(length)
        self.length = length

    def limiting(self, capacity: int) -> Change:
        """`capacity` is the positions for which every row has groups."""
        self.counts = widened(self.counts, 1, capacity + 1)

        def limit() -> None:
            self.limit.fill_(capacity)
            self.capacity = capacity

        return limit

    def reordering(self, rows: Tensor) -> Change:
        names = "lengths", "counts", "faults"
        return assignment(self, **{name: getattr(self, name)[rows] for name in names})
