"""The authoritative copy of one layer's keys and values."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, islice

import torch
from torch import Tensor

from .._base.tensors import widened
from ..kernels.backend import Kernels, load_kernels
from ..kernels.buffers import StoreBuffers
from ..kernels.layout import FIRST, GROUP, RING, RUN, WINDOW, Layout, first_recent, sealed_groups
from .arena import Group, arena_for, check_groups, runs, shared_prefix
from .commit import Change, assignment, commit, require
from .window import BATCH_GROUPS, read_raw, read_sealed, rewind, write_raw

GROWTH = 256  # cells of room added at a time


class Store(StoreBuffers):
    """A row's groups are its sealed ones, which it may share, and then spare ones of its own.

    It does not know how long a row is: its callers say. No method waits for the device.
    """

    groups: list[tuple[Group, ...]]

    def __init__(
        self,
        layout: Layout,
        kernels: Kernels,
        shape: tuple[int, int],
        dtype: torch.dtype,
        device: torch.device,
        first_head: int = 0,
    ) -> None:
        (rows, self.heads), self.first_head = shape, first_head
        self.kernels, self.tuned, self.device = kernels, kernels, device
        self.arena = arena_for(layout, self.heads, device)
        self.raw_from = [FIRST] * rows  # earlier cells have been overwritten in the ring
        self.shared = [0] * rows  # leading groups that others may hold, and that stay as they are
        super().__init__(
            layout=layout,
            window=torch.zeros(*shape, 2, WINDOW, layout.width, dtype=dtype, device=device),
            table=torch.zeros(rows, 0, 2, dtype=torch.int64, device=device),
            groups=[()] * rows,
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
            self.table = widened(self.table, 1, room // GROUP)

    def missing(self, row: int, cells: int) -> int:
        """The groups that a row lacks for that many cells."""
        return max(sealed_groups(cells) - len(self.groups[row]), 0)

    def growth(
        self, kept: Mapping[int, int], wanted: Mapping[int, int], idle: Iterable[Group] = ()
    ) -> Change:
        """Gives rows spare groups after the number that each has `kept`, until it can hold the
        cells that are `wanted`. `idle` groups are used first. The table must be widened too."""
        counts = {row: max(sealed_groups(cells) - kept[row], 0) for row, cells in wanted.items()}
        spare = list(idle)
        spare += self.arena.take(max(sum(counts.values()) - len(spare), 0), self.tuned.locate)
        handed = iter(spare)
        new = {row: tuple(islice(handed, count)) for row, count in counts.items()}
        addresses = {row: addresses_of(groups) for row, groups in new.items() if groups}

        def grow() -> None:
            for row, groups in new.items():
                self.groups[row] = self.groups[row][: kept[row]] + groups
                if groups:
                    self.table[row, kept[row] : kept[row] + len(groups)] = addresses[row]
            self.follow_arena()

        return grow

    def addition(self, wanted: Mapping[int, int]) -> Change:
        """The same, after all the groups that the rows have."""
        return self.growth({row: len(self.groups[row]) for row in wanted}, wanted)

    def provide(self, wanted: Mapping[int, int]) -> None:
        commit([self.addition(wanted)])

    def continue_after(self, earlier: Sequence[Group], count: int) -> int:
        """Gives a new store's row 0 those of the earlier groups that plan the next ones' sketch,
        and then `count` spare ones. Returns where these begin."""
        planning = tuple(earlier[len(earlier) - len(earlier) % RUN :])
        self.widen((len(planning) + count) * GROUP)
        if planning:
            self.groups[0], self.table[0, : len(planning)] = planning, addresses_of(planning)
        self.provide({0: FIRST + (len(planning) + count + 1) * GROUP})
        return len(planning)

    def follow_arena(self) -> None:
        """A GPU's own kernels can read only pinned RAM."""
        if self.device.type == "cuda":
            self.kernels = self.tuned if self.arena.pinned else load_kernels("reference")

    def share(self, row: int, count: int) -> tuple[Group, ...]:
        """A row's first sealed groups, for others to hold."""
        self.shared[row] = max(self.shared[row], count)
        return self.groups[row][:count]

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
        for start, stop in ((past, min(end, FIRST)), (max(past, FIRST, end - RING), end)):
            if start < stop:
                new = slice(start - past, stop - past)
                write_raw(window, start, torch.stack([k[:, new], v[:, new]], 1))

    def read(self, row: int, cells: int, start: int, out: Tensor) -> None:
        """Fills out [H, 2, n, head_dim] from `start` on, in a row that has so many cells: raw where
        a query would find them in the window, and decoded otherwise."""
        end, recent = start + out.shape[2], first_recent(cells)
        for low, high in ((start, min(end, FIRST)), (max(start, recent), end)):
            if low < high:
                read_raw(self.window[row], low, out[:, :, low - start : high - start])
        if (low := max(start, FIRST)) < (high := min(end, recent)):
            read_sealed(self.groups[row], low, out[:, :, low - start : high - start])

    def truncation(self, row: int, old: int, new: int) -> Change:
        """Takes a row's window back. Its groups stay, so the caller drops any that it may not seal
        again."""
        lost, start = max(self.raw_from[row], old - RING), first_recent(new)
        rewound = self.window[row].clone() if min(lost, new) > start else None
        if rewound is not None:
            rewind(rewound, self.groups[row], self.raw_from[row], old, new)

        def truncate() -> None:
            if rewound is not None:
                self.window[row] = rewound
            self.raw_from[row] = min(lost, start)
            self.shared[row] = min(self.shared[row], sealed_groups(new))

        return truncate

    def vacate(self, row: int) -> None:
        self.groups[row], self.raw_from[row], self.shared[row] = (), FIRST, 0

    def fill(
        self, row: int, groups: tuple[Group, ...], addresses: Tensor, window: Tensor, raw_from: int
    ) -> None:
        """Gives a vacant row a sequence's sealed groups and window."""
        self.table[row, : len(groups)].copy_(addresses, non_blocking=True)
        self.window[row].copy_(window, non_blocking=True)
        self.groups[row], self.raw_from[row], self.shared[row] = groups, raw_from, len(groups)
        self.follow_arena()

    def reordering(
        self, rows: Tensor, order: list[int], cells: list[int], wanted: Mapping[int, int]
    ) -> tuple[list[Change], list[int]]:
        """Makes row i a copy of row order[i], sharing its sealed groups. `cells` are by the old
        rows, and those `wanted` by the new.

        Also returns how many leading groups each row has in common with the row that stood there.
        """
        sealed = list(map(sealed_groups, cells))
        groups = [self.groups[row][: sealed[row]] for row in order]
        idle = chain(*(own[count:] for own, count in zip(self.groups, sealed, strict=True)))
        reorder = assignment(
            self,
            window=self.window[rows],
            table=self.table[rows],
            groups=groups,
            raw_from=[self.raw_from[row] for row in order],
            shared=list(map(len, groups)),
        )
        grow = self.growth(dict(enumerate(map(len, groups))), wanted, idle)
        return [reorder, grow], list(map(shared_prefix, groups, self.groups))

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
            require(self.shared[row] <= sealed_groups(count), "only sealed groups are shared")


def addresses_of(groups: Sequence[Group]) -> Tensor:
    return torch.cat([chunk.addresses[span] for chunk, span in runs(groups)])
