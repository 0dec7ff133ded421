"""How long a stream's sequences are, on the host and on the device."""

import torch
from torch import Tensor

from .._base.tensors import reordered, widened
from ..kernels.layout import FULL
from .journal import Journal, require


class Sequences:
    """Every row has the same positions. Those that are not padding hold its cells.

    The device knows them exactly. A decode step never waits for it, so the host sees neither the
    padding in a step's mask nor the replays of a CUDA graph until `synchronize`.
    """

    def __init__(self, shape: tuple[int, int], device: torch.device, journal: Journal) -> None:
        self.journal = journal
        # On the device; StoreBuffers describes them.
        self.lengths = torch.zeros(shape, dtype=torch.int32, device=device)
        self.counts = torch.zeros(shape[0], 1, dtype=torch.int32, device=device)
        self.faults = torch.zeros(shape, dtype=torch.int32, device=device)
        # On the host.
        self.length = 0
        self.padding = [0] * shape[0]  # at least this many of each row's positions
        self.unseen_mask = False  # a step's mask may have added to that

    @property
    def cells(self) -> list[int]:
        """Each row's cells: exact after `synchronize`, and otherwise never too few."""
        return [self.length - absent for absent in self.padding]

    @property
    def room(self) -> int:
        """The positions that `counts` can describe."""
        return self.counts.shape[1] - 1

    def synchronize(self) -> None:
        """The one point where the host learns from the device. It waits for the device, and
        reports what kernels have refused since the last time."""
        length, fault = int(self.lengths[0, 0]), int(self.faults.max())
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
        """Each row's cells before a position. This waits for the device."""
        return self.counts[:, position].tolist()

    def padded(self) -> bool:
        """Whether some row is known to hold padding. On a CPU, asking costs no wait."""
        if self.unseen_mask and self.counts.is_cpu and not any(self.padding):
            self.synchronize()
        return any(self.padding)

    def real(self, length: int) -> Tensor:
        """bool [B, length], False for padding."""
        return self.counts[:, : length + 1].diff() > 0

    def counts_with(self, tokens: int, mask: Tensor | None) -> Tensor:
        """[B, tokens]: each row's cells after each of these further positions."""
        real = self.counts.new_ones(len(self.counts), tokens) if mask is None else mask.int()
        return self.counts[:, self.length, None] + real.cumsum(1)

    def stepped(self, tokens: int, masked: bool) -> None:
        """Follows the append kernel, which has advanced the device's side."""
        self.length += tokens
        self.unseen_mask |= masked

    def extend(self, counts: Tensor) -> None:
        """Adds the positions that `counts_with` described."""
        end = self.length + counts.shape[1]
        self.counts[:, self.length + 1 : end + 1] = counts
        self.move_to(end)

    def move_to(self, length: int) -> None:
        """Ends every row at a position that `counts` describes."""
        self.journal.on_failure(self.return_to, self.length)
        self.return_to(length)

    def return_to(self, length: int) -> None:
        """The same, with no note in the journal: for undoing."""
        self.lengths.fill_(length)
        self._learn(length)

    def _learn(self, length: int) -> None:
        padding = [length - cells for cells in self.cells_at(length)]
        self.length, self.padding, self.unseen_mask = length, padding, False

    def widen(self, room: int) -> None:
        self.journal.keep_attributes(self)
        self.counts = widened(self.counts, 1, room + 1)

    def reorder(self, rows: Tensor) -> None:
        self.journal.keep_attributes(self)
        self.journal.keep_contents(self.counts)
        self.counts = reordered(self.counts, rows)
        self.lengths, self.faults = reordered(self.lengths, rows), reordered(self.faults, rows)
        self.padding = [self.padding[row] for row in rows.tolist()]

    def check(self) -> None:
        require((self.lengths == self.length).all(), "the host and the device have one length")
        counts = self.counts[:, : self.length + 1]
        require(not counts[:, 0].any() and not (counts.diff() & ~1).any(), "counts rise by 0 or 1")
        for known, cells in zip(self.cells, self.cells_at(self.length), strict=True):
            require(known >= cells if self.unseen_mask else known == cells, "the padding is known")
