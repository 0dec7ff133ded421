"""The authoritative copy of one layer's keys and values."""

from collections.abc import Sequence
from itertools import chain, islice, zip_longest
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._base.tensors import reordered, tensor_bytes, widened
from ..kernels.backend import Kernels, load_kernels
from ..kernels.buffers import SealedGroup, StoreBuffers
from ..kernels.layout import (
    FIRST,
    GROUP,
    RING,
    WINDOW,
    Layout,
    first_recent,
    round_up,
    sealed_groups,
    window_row,
)
from ..kernels.reference.cells import read_window
from ..kernels.reference.codec import cast, decode_pages
from .arena import Arena, runs, shared_prefix
from .journal import Journal, require
from .sequences import Sequences

GROWTH = 256  # positions of room added at a time
_BATCH_GROUPS = 64  # groups sealed or decoded at once, which bounds temporary memory


class Extension(NamedTuple):
    """Positions whose groups are sealed, and which no row holds yet."""

    counts: Tensor  # [B, tokens]: each row's cells after each of them
    raw: list[tuple[int, range, Tensor]]  # a row, cells for its window, and [H, 2, cells, width]


class Store(StoreBuffers):
    """A row's groups are its sealed ones, which it may share, then spare ones of its own: enough
    for `capacity` positions.

    A method that changes the store runs inside `journal.run`. All but `append` and `reserve`
    expect `sequences` to be synchronised.
    """

    def __init__(
        self,
        layout: Layout,
        kernels: Kernels,
        shape: tuple[int, int],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        batch, heads = shape
        self.journal = Journal()
        self.sequences = Sequences(shape, device, self.journal)
        self.arena = Arena(layout, heads, device, self.journal)
        self.kernels, self.device = kernels, device
        self.reserved = 0  # positions below which the capacity never falls
        self.raw_from = [FIRST] * batch  # earlier cells have been overwritten in the ring
        super().__init__(
            layout=layout,
            window=torch.zeros(*shape, 2, WINDOW, layout.width, dtype=dtype, device=device),
            lengths=self.sequences.lengths,
            counts=self.sequences.counts,
            table=torch.zeros(batch, 0, 2, dtype=torch.int64, device=device),
            groups=[[] for _ in range(batch)],
            faults=self.sequences.faults,
            capacity=0,
        )

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError(
            "a filled stream holds addresses and cannot be pickled; use stream.save or cache.save"
        )

    def __deepcopy__(self, memo: object) -> "Store":
        return self.copy(self.sequences.room)

    def copy(self, room: int) -> "Store":
        """A store that shares the sealed groups and has no spare ones, with tables for `room`."""
        batch, heads = self.lengths.shape
        copy = Store(self.layout, self.kernels, (batch, heads), self.window.dtype, self.device)
        copy.arena.pinned = self.arena.pinned
        copy.journal.run(copy._take_over, self, room)
        return copy

    def _take_over(self, source: "Store", room: int) -> None:
        length = source.sequences.length
        self.widen(room)
        self.sequences.extend(source.counts[:, 1 : length + 1])
        self.window.copy_(source.window)
        self.table.copy_(source.table[:, : self.table.shape[1]])
        self.groups, self.capacity, self.raw_from = source.sealed(), length, source.raw_from
        self.arena.share(chain(*self.groups))

    @property
    def pages(self) -> int:
        """How many pages a row's table can name."""
        return self.table.shape[1] * self.layout.group_pages

    def sealed(self) -> list[list[SealedGroup]]:
        """Each row's groups, without the spare ones."""
        rows = zip(self.groups, self.sequences.cells, strict=True)
        return [groups[: sealed_groups(cells)] for groups, cells in rows]

    def reserve(self, positions: int, padding: list[int] | None = None) -> None:
        """Makes room for this many positions, of which each row's `padding` need none."""
        capacity = max(self.capacity, round_up(positions, GROWTH))
        self._provide(capacity, padding or self.sequences.padding)

    def _provide(self, capacity: int, padding: list[int]) -> None:
        """Sets the capacity, and takes the spare groups that it needs."""
        self.journal.keep_attributes(self)
        missing = [
            max(sealed_groups(capacity - absent) - len(groups), 0)
            for groups, absent in zip(self.groups, padding, strict=True)
        ]
        spare = iter(self.arena.take(sum(missing), self.kernels.locate) if any(missing) else [])
        if capacity > (room := self.sequences.room):
            # A sixteenth more each time bounds both the copying and the unused room.
            self.widen(max(capacity, room * 17 // 16 // GROWTH * GROWTH))
        self._add_groups([list(islice(spare, count)) for count in missing])
        if self.device.type == "cuda" and not self.arena.pinned:
            self.kernels = load_kernels("reference")
        self.capacity = capacity

    def widen(self, room: int) -> None:
        """Makes the tables long enough for this many positions, a multiple of GROWTH."""
        self.journal.keep_attributes(self)
        self.sequences.widen(room)
        self.counts, self.table = self.sequences.counts, widened(self.table, 1, room // GROUP)

    def _add_groups(self, new: Sequence[Sequence[SealedGroup]]) -> None:
        """Puts groups that the arena has counted after each row's own."""
        for row, (ours, groups) in enumerate(zip(self.groups, new, strict=True)):
            if groups:
                addresses = [chunk.addresses[span] for chunk, span in runs(groups)]
                self.table[row, len(ours) : len(ours) + len(groups)] = torch.cat(addresses)
        if any(new):
            self.groups = [[*ours, *groups] for ours, groups in zip(self.groups, new, strict=True)]

    def adopt_groups(self, shares: Sequence[Sequence[int]], own: list[int]) -> None:
        """Gives rows that have no groups their sealed ones, for the caller to fill: the leading
        groups of an earlier row, as (row, count), and then `own` new ones."""
        new = iter(self.arena.take(sum(own), self.kernels.locate))
        rows: list[list[SealedGroup]] = []
        for (source, shared), count in zip(shares, own, strict=True):
            leading = rows[source][:shared] if shared else []
            self.arena.share(leading)
            rows.append([*leading, *islice(new, count)])
        self._add_groups(rows)
        self._provide(self.sequences.length, self.sequences.padding)

    def append(self, k: Tensor, v: Tensor, mask: Tensor | None) -> None:
        """Adds up to 16 positions, for which there must be room, without waiting for the device.
        It notes nothing in the journal; `retract` undoes it."""
        self.kernels.append(self, k, v, mask)
        self.sequences.stepped(k.shape[2], mask is not None)

    def retract(self, length: int, tokens: int) -> None:
        """Undoes all or part of an `append` at `length`, but for the old cells it overwrote."""
        self.sequences.return_to(length)
        rows = zip(self.raw_from, self.sequences.cells, strict=True)
        self.raw_from = [max(raw, cells + tokens - RING) for raw, cells in rows]

    def prepare(self, k: Tensor, v: Tensor, mask: Tensor | None) -> Extension:
        """Seals and sketches the groups that any number of new positions complete."""
        counts = self.sequences.counts_with(k.shape[2], mask)
        end, raw = self.sequences.length + k.shape[2], []
        totals = counts[:, -1].tolist()
        self.reserve(end, [end - cells for cells in totals])
        for row, (before, after) in enumerate(zip(self.sequences.cells, totals, strict=True)):
            keep = slice(None) if mask is None or after - before == k.shape[2] else mask[row]
            new = k[row][:, keep], v[row][:, keep]
            for first in range(sealed_groups(before), sealed_groups(after), _BATCH_GROUPS):
                count = min(_BATCH_GROUPS, sealed_groups(after) - first)
                cells = range(FIRST + first * GROUP, FIRST + (first + count) * GROUP)
                self.kernels.seal(self, row, first, self._raw(row, before, new, cells))
                self.kernels.sketch(self, row, first, count)
            ends = range(before, min(after, FIRST)), range(max(before, FIRST, after - RING), after)
            raw += [(row, cells, self._raw(row, before, new, cells)) for cells in ends if cells]
        return Extension(counts, raw)

    def _raw(self, row: int, before: int, new: tuple[Tensor, Tensor], cells: range) -> Tensor:
        """[H, 2, cells, width]: from the window below cell `before`, and then from `new`."""
        span = slice(max(cells.start - before, 0), max(cells.stop - before, 0))
        kv = torch.stack([part[:, span] for part in new], 1)
        kv = pad(kv, (0, self.layout.width - self.layout.head_dim))
        old = list(range(cells.start, min(cells.stop, before)))
        return torch.cat([read_window(self, row, old), kv], 2) if old else kv

    def commit(self, extension: Extension) -> None:
        for row, cells, kv in extension.raw:
            self._write_window(row, cells, kv)
        self.sequences.extend(extension.counts)

    def _write_window(self, row: int, cells: range, kv: Tensor) -> None:
        window, places = (
            self.window[row],
            kv.new_tensor([*map(window_row, cells)], dtype=torch.long),
        )
        self.journal.on_failure(window.index_copy_, 2, places, window[:, :, places])
        window.index_copy_(2, places, kv)

    def read(self, row: int, start: int, out: Tensor) -> None:
        """Fills out [H, 2, n, head_dim] with the row's cells from `start` on: raw where a query
        would find them in the window, and decoded otherwise."""
        end, recent = start + out.shape[2], first_recent(self.sequences.cells[row])
        for cells in (range(start, min(end, FIRST)), range(max(start, recent), end)):
            if cells:
                raw = read_window(self, row, list(cells))
                out[:, :, cells.start - start : cells.stop - start] = raw[..., : out.shape[3]]
        if (low := max(start, FIRST)) < (high := min(end, recent)):
            self._decode(row, low, out[:, :, low - start : high - start])

    def _decode(self, row: int, start: int, out: Tensor) -> None:
        """Fills out [H, 2, n, up to width] from the pages of the sealed cells from `start` on."""
        layout, (heads, _, wanted, width) = self.layout, out.shape
        first, skip = divmod(start - FIRST, GROUP)
        groups = self.groups[row][first : first + round_up(skip + wanted, GROUP) // GROUP]
        for at in range(0, len(groups), _BATCH_GROUPS):
            batch, pinned = list(runs(groups[at : at + _BATCH_GROUPS])), self.arena.pinned
            pages = torch.cat([c.pages[s].to(self.device, non_blocking=pinned) for c, s in batch])
            headers = torch.cat([chunk.digests[s, :, : layout.header_bytes] for chunk, s in batch])
            headers = headers.flatten(0, 1).repeat_interleave(layout.group_pages, 0)
            kv = decode_pages(layout, pages.flatten(0, 2), headers)
            kv = kv.view(2, len(pages), heads, GROUP, -1).permute(2, 0, 1, 3, 4).flatten(2, 3)
            kv = kv[:, :, skip : skip + out.shape[2], :width]
            out[:, :, : kv.shape[2]] = cast(kv, out.dtype)
            out, skip = out[:, :, kv.shape[2] :], 0

    def truncate(self, length: int) -> None:
        """Keeps the first `length` positions."""
        self.journal.keep_attributes(self)
        before, raw_from, groups = self.sequences.cells, list(self.raw_from), list(self.groups)
        self.sequences.move_to(length)
        for row, (old, new) in enumerate(zip(before, self.sequences.cells, strict=True)):
            start, lost = first_recent(new), max(raw_from[row], old - RING)
            if refill := range(start, min(lost, new)):
                kv = torch.empty_like(self.window[row, :, :, : len(refill)])
                self._decode(row, start, kv)
                self._write_window(row, refill, kv)
            raw_from[row] = min(lost, start)
            if sealed_groups(new) < sealed_groups(old):  # these may be shared, so never reseal them
                self.journal.keep_contents(self.table[row])
                self.arena.release(groups[row][sealed_groups(new) :])
                groups[row] = groups[row][: sealed_groups(new)]
        self.raw_from, self.groups = raw_from, groups
        self._refit()

    def reorder(self, rows: Tensor) -> list[int]:
        """Makes row i a copy of rows[i] that shares its pages.

        Returns how many leading groups each row has in common with the row that stood there.
        """
        self.journal.keep_attributes(self)
        self.journal.keep_contents(self.window, self.table)
        sealed, order, kept = self.sealed(), rows.tolist(), []
        groups = [sealed[row] for row in order]
        absent: list[SealedGroup] = []  # a row that only one of the two batches has
        for old, new in zip_longest(self.groups, groups, fillvalue=absent):
            kept.append(shared_prefix(old, new))
            self.arena.share(new[kept[-1] :])
            self.arena.release(old[kept[-1] :])
        self.sequences.reorder(rows)
        self.lengths, self.counts = self.sequences.lengths, self.sequences.counts
        self.faults = self.sequences.faults
        self.window, self.table = reordered(self.window, rows), reordered(self.table, rows)
        self.groups, self.raw_from = groups, [self.raw_from[row] for row in order]
        self._refit()
        return kept[: len(order)]

    def _refit(self) -> None:
        """Replaces the spare groups that were released, and lets go of the rest."""
        wanted = round_up(max(self.reserved, self.sequences.length), GROWTH)
        self._provide(min(self.capacity, wanted), self.sequences.padding)
        self.arena.trim()

    def device_bytes(self) -> int:
        """Without the digests, which are the chunks'."""
        return tensor_bytes(*vars(self).values())

    def check(self) -> None:
        sequences = self.sequences
        sequences.check()
        for name in ("lengths", "counts", "faults"):
            require(getattr(self, name) is getattr(sequences, name), f"kernels see its {name}")
        require(sequences.length <= self.capacity <= sequences.room, "the capacity has room")
        require(self.table.shape[1] * GROUP == sequences.room, "the table has that room")
        require(not self.window[..., self.layout.head_dim :].any(), "unused channels are zero")
        spare: list[SealedGroup] = []
        for row, cells in enumerate(sequences.cells_at(sequences.length)):
            groups, need = self.groups[row], sealed_groups(cells + self.capacity - sequences.length)
            require(len(groups) >= need, "a row has groups for the whole capacity")
            addresses = [chunk.addresses[span] for chunk, span in runs(groups)]
            named = torch.cat([self.table[row, :0], *addresses])
            require(self.table[row, : len(groups)].equal(named), "the table names a row's groups")
            require(self.raw_from[row] <= first_recent(cells), "the ring holds the recent cells")
            spare += groups[sealed_groups(cells) :]
        self.arena.check(chain(*self.groups), spare)
        require(not self.journal.undos, "no operation is half done")
