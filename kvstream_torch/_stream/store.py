"""The authoritative copy of one layer's keys and values."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain, islice
from typing import NoReturn

import torch
from torch import Tensor

from .._base.tensors import reordered, widened
from ..kernels.backend import Kernels, load_kernels
from ..kernels.buffers import StoreBuffers
from ..kernels.layout import FIRST, GROUP, RING, WINDOW, Layout, first_recent, sealed_groups
from .arena import Group, arena_for, check_groups, runs, shared_prefix
from .journal import Journal, require
from .window import BATCH_GROUPS, read_raw, read_sealed, rewind, write_raw

GROWTH = 256  # cells of room added at a time


class Store(StoreBuffers):
    """A row's groups are its sealed ones, which it may share, and then spare ones of its own.

    It does not know how long a row is: its callers say. A method that changes it notes how to undo
    that in the journal, and none waits for the device.
    """

    groups: list[tuple[Group, ...]]

    def __init__(
        self,
        layout: Layout,
        kernels: Kernels,
        shape: tuple[int, int],
        dtype: torch.dtype,
        device: torch.device,
        journal: Journal,
        first_head: int = 0,
    ) -> None:
        (rows, self.heads), self.first_head = shape, first_head
        self.kernels, self.device, self.journal = kernels, device, journal
        self.arena = arena_for(layout, self.heads, device)
        self.raw_from = [FIRST] * rows  # earlier cells have been overwritten in the ring
        super().__init__(
            layout=layout,
            window=torch.zeros(*shape, 2, WINDOW, layout.width, dtype=dtype, device=device),
            table=torch.zeros(rows, 0, 2, dtype=torch.int64, device=device),
            groups=[()] * rows,
        )

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError(
            "a filled stream holds addresses and cannot be pickled; use stream.save or cache.save"
        )

    @property
    def room(self) -> int:
        """The cells that a row's table can name."""
        return self.table.shape[1] * GROUP

    @property
    def pages(self) -> int:
        return self.table.shape[1] * self.layout.group_pages

    def widen(self, room: int) -> None:
        """Makes the table long enough for this many cells, a multiple of GROWTH."""
        if room > self.room:
            self.journal.on_failure(setattr, self, "table", self.table)
            self.table = widened(self.table, 1, room // GROUP)

    def missing(self, row: int, cells: int) -> int:
        """The groups that a row lacks for that many cells."""
        return max(sealed_groups(cells) - len(self.groups[row]), 0)

    def provide(self, wanted: Mapping[int, int]) -> None:
        """Gives rows spare groups, so that each can hold so many cells."""
        missing = {row: n for row, cells in wanted.items() if (n := self.missing(row, cells))}
        if not missing:
            return
        spare = iter(self.arena.take(sum(missing.values()), self.kernels.locate))
        for row, count in missing.items():
            ours, new = self.groups[row], tuple(islice(spare, count))
            self.table[row, len(ours) : len(ours) + count] = addresses_of(new)
            self.journal.put(self.groups, row, ours + new)
        self._follow_arena()

    def _follow_arena(self) -> None:
        if self.device.type == "cuda" and not self.arena.pinned:
            self.kernels = load_kernels("reference")

    def extend(self, row: int, past: int, k: Tensor, v: Tensor) -> None:
        """Adds any number of cells [H, n, head_dim], for which the row must have groups."""
        self.seal(row, past, k, v)
        self.keep_raw(row, past, k, v)

    def seal(self, row: int, past: int, k: Tensor, v: Tensor) -> None:
        """Fills the spare groups that the new cells complete. The window stays as it was."""
        end = sealed_groups(past + k.shape[1])
        for first in range(sealed_groups(past), end, BATCH_GROUPS):
            count, start = min(BATCH_GROUPS, end - first), FIRST + first * GROUP
            kv = k.new_empty(self.heads, 2, count * GROUP, self.layout.width)
            kv[..., self.layout.head_dim :] = 0
            old = min(max(past - start, 0), kv.shape[2])  # cells that come from the window
            read_raw(self.window[row], start, kv[:, :, :old])
            new = slice(max(start - past, 0), max(start - past, 0) + kv.shape[2] - old)
            kv[:, 0, old:, : k.shape[2]], kv[:, 1, old:, : v.shape[2]] = k[:, new], v[:, new]
            self.kernels.seal(self, row, first, kv)
            self.kernels.sketch(self, row, first, count)

    def keep_raw(self, row: int, past: int, k: Tensor, v: Tensor) -> None:
        """Puts the first and the last of the new cells in the window."""
        end, window = past + k.shape[1], self.window[row]
        self.journal.keep_contents(window)
        for start, stop in ((past, min(end, FIRST)), (max(past, FIRST, end - RING), end)):
            if start < stop:
                new = slice(start - past, stop - past)
                write_raw(window, start, torch.stack([k[:, new], v[:, new]], 1))

    def retract(self, row: int, past: int, tokens: int) -> None:
        """Notes what an abandoned step has overwritten in the ring."""
        self.raw_from[row] = max(self.raw_from[row], past + tokens - RING)

    def read(self, row: int, cells: int, start: int, out: Tensor) -> None:
        """Fills out [H, 2, n, head_dim] from `start` on, in a row that has so many cells: raw where
        a query would find them in the window, and decoded otherwise."""
        end, recent = start + out.shape[2], first_recent(cells)
        for low, high in ((start, min(end, FIRST)), (max(start, recent), end)):
            if low < high:
                read_raw(self.window[row], low, out[:, :, low - start : high - start])
        if (low := max(start, FIRST)) < (high := min(end, recent)):
            read_sealed(self.groups[row], low, out[:, :, low - start : high - start])

    def truncate(self, row: int, old: int, new: int) -> None:
        groups, window = self.groups[row], self.window[row]
        if max(self.raw_from[row], old - RING) > first_recent(new):
            self.journal.keep_contents(window)
        self.journal.put(self.raw_from, row, rewind(window, groups, self.raw_from[row], old, new))
        if sealed_groups(new) < sealed_groups(old):  # these may be shared, so never reseal them
            self.journal.keep_contents(self.table[row, sealed_groups(new) : len(groups)])
            self.journal.put(self.groups, row, groups[: sealed_groups(new)])

    def vacate(self, row: int) -> None:
        self.journal.keep_contents(self.table[row, : len(self.groups[row])])
        self.journal.put(self.groups, row, ())
        self.journal.put(self.raw_from, row, FIRST)

    def fill(
        self, row: int, groups: tuple[Group, ...], addresses: Tensor, window: Tensor, raw_from: int
    ) -> None:
        """Gives a vacant row a sequence's sealed groups and window."""
        self.table[row, : len(groups)].copy_(addresses, non_blocking=True)
        self.journal.keep_contents(self.window[row])
        self.window[row].copy_(window, non_blocking=True)
        self.journal.put(self.groups, row, groups)
        self.journal.put(self.raw_from, row, raw_from)
        self._follow_arena()

    def reorder(self, rows: Tensor, order: list[int], cells: list[int]) -> list[int]:
        """Makes row i a copy of row order[i], which has cells[i], sharing its sealed groups.

        Returns how many leading groups each row has in common with the row that stood there.
        """
        self.journal.keep_attributes(self)
        self.journal.keep_contents(self.window, self.table)
        groups = [self.groups[row][: sealed_groups(n)] for row, n in zip(order, cells, strict=True)]
        kept = list(map(shared_prefix, groups, self.groups))
        self.window, self.table = reordered(self.window, rows), reordered(self.table, rows)
        self.groups, self.raw_from = groups, [self.raw_from[row] for row in order]
        return kept

    def check(self, cells: Sequence[int]) -> None:
        require(not self.window[..., self.layout.head_dim :].any(), "unused channels are zero")
        holders = Counter(chain(*self.groups))
        check_groups(holders)
        for row, (groups, count) in enumerate(zip(self.groups, cells, strict=True)):
            require(count <= self.room and not self.missing(row, count), "a row has its groups")
            named = addresses_of(groups) if groups else self.table[row, :0]
            require(self.table[row, : len(groups)].equal(named), "the table names a row's groups")
            require(self.raw_from[row] <= first_recent(count), "the ring holds the recent cells")
            spare = groups[sealed_groups(count) :]
            require(all(holders[group] == 1 for group in spare), "no spare is shared")


def addresses_of(groups: Sequence[Group]) -> Tensor:
    return torch.cat([chunk.addresses[span] for chunk, span in runs(groups)])
