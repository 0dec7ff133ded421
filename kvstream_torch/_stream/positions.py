"""Where the padding is, in rows of equal length. The core itself knows only cells."""

import torch
from torch import Tensor

from .._base.tensors import reordered, widened
from ..kernels.buffers import PositionBuffers
from ..kernels.layout import FULL
from .journal import Journal, require


class Positions(PositionBuffers):
    """Every row has the same positions. Those that are not padding hold its cells.

    The device knows them exactly. A decode step never waits for it, so the host sees neither the
    padding in a step's mask nor the replays of a CUDA graph until `synchronize`.
    """

    def __init__(self, shape: tuple[int, int], device: torch.device, journal: Journal) -> None:
        def zeros(*size: int) -> Tensor:
            return torch.zeros(size, dtype=torch.int32, device=device)

        super().__init__(zeros(shape[0]), zeros(shape[0], 1), zeros(1), zeros(*shape))
        self.journal = journal
        # On the host.
        self.length = self.capacity = 0
        self.padding = [0] * shape[0]  # at least this many of each row's positions
        self.unseen_mask = False  # a step's mask may have added to that

    @property
    def cells(self) -> list[int]:
        """Each row's cells: exact after `synchronize`, and otherwise never too few."""
        return [self.length - absent for absent in self.padding]

    def synchronize(self) -> None:
        """The one point where the host learns from the device. It waits for the device, and
        reports what kernels have refused since the last time."""
        length, fault = torch.stack([self.lengths[0], self.faults.max()]).tolist()
        self._learn(length)
        if fault:
            self.faults.zero_()
            raise ValueError(
                f"a CUDA graph ran out of reserved room at {length} tokens, and its later results "
                "are wrong; reserve more with recapture=True, and capture it again"
                if fault == FULL
                else "an earlier call's indices were out of range, and were ignored"
            )

    def cells_at(self, position: int) -> list[int]:
        """Each row's cells before a position. If there may be padding, this waits."""
        if position and (self.unseen_mask or any(self.padding)):
            return self.counts[:, position].tolist()
        return [position] * len(self.padding)

    def padded(self) -> bool:
        """Whether some row is known to hold padding. On a CPU, asking costs no wait."""
        if self.unseen_mask and self.counts.is_cpu and not any(self.padding):
            self.synchronize()
        return any(self.padding)

    def real(self, length: int) -> Tensor:
        """bool [B, length], False for padding."""
        return self.counts[:, 1 : length + 1] > self.counts[:, :length]

    def cells_named(self, row: int, positions: Tensor) -> Tensor:
        """The cells at these positions of a row; -1 where the position is -1 or padding."""
        cells = self.counts[row][positions]
        return torch.where((positions >= 0) & (self.counts[row][positions + 1] > cells), cells, -1)

    def stepped(self, tokens: int, masked: bool) -> None:
        """Follows the advance kernel, which has moved the device's side on."""
        self.length += tokens
        if masked and not self.unseen_mask:
            self.unseen_mask = True

    def extend(self, tokens: int, mask: Tensor | None, added: list[int]) -> None:
        """Adds positions, of which `added` in each row are real."""
        self._note()
        real = self.counts.new_ones(len(self.counts), tokens) if mask is None else mask.int()
        start, end = self.length, self.length + tokens
        self.counts[:, start + 1 : end + 1] = self.counts[:, start, None] + real.cumsum(1)
        self._set(end, [old + tokens - new for old, new in zip(self.padding, added, strict=True)])

    def move_to(self, length: int) -> None:
        """Ends every row at an earlier position."""
        self.journal.keep_contents(self.counts[:, length + 1 : self.length + 1])
        self._note()
        self.return_to(length)

    def return_to(self, length: int) -> None:
        """The same, with no note in the journal: for undoing."""
        self.lengths.fill_(length)
        self._learn(length)

    def _note(self) -> None:
        self.journal.on_failure(self._set, self.length, self.padding)

    def _set(self, length: int, padding: list[int]) -> None:
        self.lengths.fill_(length)
        self.length, self.padding = length, padding

    def _learn(self, length: int) -> None:
        padding = [length - cells for cells in self.cells_at(length)]
        self.length, self.padding, self.unseen_mask = length, padding, False

    def set_capacity(self, capacity: int, room: int) -> None:
        """The positions for which every row has groups, and those that `counts` can describe."""
        self.journal.keep_attributes(self)
        self.counts = widened(self.counts, 1, room + 1)
        if capacity != self.capacity:
            self.journal.on_failure(self.limit.fill_, self.capacity)
            self.limit.fill_(capacity)
            self.capacity = capacity

    def reorder(self, rows: Tensor, order: list[int]) -> None:
        self.journal.keep_attributes(self)
        self.journal.keep_contents(self.counts)
        self.counts = reordered(self.counts, rows)
        self.lengths, self.faults = reordered(self.lengths, rows), reordered(self.faults, rows)
        self.padding = [self.padding[row] for row in order]

    def check(self) -> None:
        require((self.lengths == self.length).all(), "the host and the device have one length")
        require(self.length <= self.capacity == self.limit < self.counts.shape[1], "there is room")
        counts = self.counts[:, : self.length + 1]
        require(not counts[:, 0].any() and not (counts.diff() & ~1).any(), "counts rise by 0 or 1")
        for known, cells in zip(self.cells, counts[:, -1].tolist(), strict=True):
            require(known >= cells if self.unseen_mask else known == cells, "the padding is known")
