"""The authoritative copy of one layer's keys and values."""

from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from typing import NoReturn

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._base.tensors import reordered, tensor_bytes, widened
from ..kernels.backend import Kernels, load_kernels
from ..kernels.buffers import SealedGroup, StoreBuffers
from ..kernels.layout import (
    FIRST,
    FULL,
    GROUP,
    RING,
    WINDOW,
    Layout,
    first_recent,
    round_up,
    sealed_groups,
    window_row,
)
from ..kernels.reference.cells import read_window, window_cells
from ..kernels.reference.codec import cast, decode_pages
from .arena import Arena, runs

_GROWTH = 256  # positions of room added at a time
_BATCH_GROUPS = 64  # groups sealed or decoded at once, which bounds temporary memory


class Store(StoreBuffers):
    """A row's groups are its sealed ones, which it may share, then spare ones of its own.

    The device knows each row's cells. The host knows `length`, and at least `padding[row]`
    positions that hold no cell, which is enough to provide room without asking the device.
    """

    def __init__(
        self,
        layout: Layout,
        backend: str,
        shape: tuple[int, int],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        batch, heads = shape
        super().__init__(
            layout=layout,
            window=torch.zeros(*shape, 2, WINDOW, layout.width, dtype=dtype, device=device),
            lengths=torch.zeros(shape, dtype=torch.int32, device=device),
            counts=torch.zeros(batch, 1, dtype=torch.int32, device=device),
            table=torch.zeros(batch, 0, 2, dtype=torch.int64, device=device),
            groups=[[] for _ in range(batch)],
            faults=torch.zeros(shape, dtype=torch.int32, device=device),
            capacity=0,
        )
        self.kernels: Kernels = load_kernels(backend)
        self.arena = Arena(layout, heads, device)
        self.device = device
        self.length = 0
        self.padding = [0] * batch
        self.raw_from = [FIRST] * batch  # earlier cells have been overwritten in the ring

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError("a filled stream holds addresses and cannot be pickled; use cache.save")

    def __deepcopy__(self, memo: dict[int, object]) -> "Store":
        cells = self.cells()
        copy = object.__new__(Store)
        vars(copy).update(deepcopy({**vars(self), "groups": None}, memo))
        copy.groups = [row[: sealed_groups(n)] for row, n in zip(self.groups, cells, strict=True)]
        copy.capacity = self.length  # the spare groups stay with the original
        return copy

    @property
    def pages(self) -> int:
        """How many pages a row's table can name."""
        return self.table.shape[1] * self.layout.group_pages

    def cells(self) -> list[int]:
        """Each row's cells. This waits for the device, and reports what its kernels refused."""
        length, fault = int(self.lengths[0, 0]), int(self.faults.max())
        self.length = length  # replays of a CUDA graph advance only the device's
        if fault:
            self.faults.zero_()
            raise ValueError(
                f"a CUDA graph ran past the {self.capacity} reserved tokens; reserve more first"
                if fault == FULL
                else "an earlier call's indices were out of range, and were ignored"
            )
        cells: list[int] = self.counts[:, length].tolist()
        self.padding = [length - count for count in cells]
        return cells

    def reserve(self, positions: int, padding: list[int] | None = None) -> None:
        """Makes room for this many positions, of which each row's `padding` need none."""
        capacity = max(self.capacity, round_up(positions, _GROWTH))
        if capacity >= self.counts.shape[1]:
            room = round_up(max(capacity, self.counts.shape[1] * 9 // 8), _GROWTH)
            self.table = widened(self.table, 1, room // GROUP)
            self.counts = widened(self.counts, 1, room + 1)
        for row, absent in enumerate(padding or self.padding):
            have, need = len(self.groups[row]), sealed_groups(capacity - absent)
            if need > have:
                spare = self.arena.take(need - have, self.kernels.locate)
                self._point(row, have, spare)
        if self.device.type == "cuda" and not self.arena.pinned:
            self.kernels = load_kernels("reference")
        self.capacity = capacity

    def _point(self, row: int, first: int, groups: Sequence[SealedGroup]) -> None:
        if groups:
            addresses = [chunk.addresses[span] for chunk, span in runs(groups)]
            self.table[row, first : first + len(groups)] = torch.cat(addresses)
            self.groups[row] += groups

    def append(self, k: Tensor, v: Tensor, mask: Tensor | None) -> None:
        """Adds up to 16 positions, for which there must be room, without waiting for the device."""
        self.kernels.append(self, k, v, mask)
        self.length += k.shape[2]

    def extend(self, k: Tensor, v: Tensor, mask: Tensor | None) -> None:
        """Adds any number of positions. Nothing that is in use changes before the last lines."""
        cells, tokens = self.cells(), k.shape[2]
        real = self.counts.new_ones(len(k), tokens) if mask is None else mask.int()
        counts = self.counts[:, self.length, None] + real.cumsum(1)
        end = self.length + tokens
        padding = [end - count for count in counts[:, -1].tolist()]
        self.reserve(end, padding)
        capacity, self.capacity = self.capacity, self.length  # it holds only with the new padding
        window = self.window.clone()
        for row, before in enumerate(cells):
            keep = slice(None) if mask is None or mask[row].all() else mask[row]
            self._extend_row(row, before, k[row][:, keep], v[row][:, keep], window[row])
        self.counts[:, self.length + 1 : end + 1] = counts
        self.window.copy_(window)
        self.lengths.fill_(end)
        self.length, self.padding, self.capacity = end, padding, capacity

    def _extend_row(self, row: int, before: int, k: Tensor, v: Tensor, window: Tensor) -> None:
        after = before + k.shape[1]

        def raw(start: int, end: int) -> Tensor:
            """[H, 2, cells, width], from the old window and then from the input."""
            span = slice(max(start - before, 0), max(end - before, 0))
            new = torch.stack([k[:, span], v[:, span]], 1)
            new = pad(new, (0, self.layout.width - self.layout.head_dim))
            old = list(range(start, min(end, before)))
            return torch.cat([read_window(self, row, old), new], 2) if old else new

        for first in range(sealed_groups(before), sealed_groups(after), _BATCH_GROUPS):
            count = min(_BATCH_GROUPS, sealed_groups(after) - first)
            start = FIRST + first * GROUP
            self.kernels.seal(self, row, first, raw(start, start + count * GROUP))
            self.kernels.sketch(self, row, first, count)
        for start, end in ((before, min(after, FIRST)), (max(before, FIRST, after - RING), after)):
            if start < end:
                window[:, :, [window_row(cell) for cell in range(start, end)]] = raw(start, end)

    def read(self, row: int, cells: int, out: Tensor) -> None:
        """Fills out [H, 2, n, head_dim] with the first n of the row's `cells` cells."""
        wanted, head_dim = out.shape[2:]
        raw = [cell for cell in window_cells(cells, cells) if cell < wanted]
        out[:, :, raw] = read_window(self, row, raw)[..., :head_dim]
        self._decode(row, 0, out[:, :, FIRST : first_recent(cells)])

    def _decode(self, row: int, first: int, out: Tensor) -> None:
        """Fills out [H, 2, n, up to width] from the pages of the groups from `first` on."""
        heads, _, wanted, width = out.shape
        groups = self.groups[row][first : first + round_up(wanted, GROUP) // GROUP]
        for chunk, span in runs(groups, _BATCH_GROUPS):
            pages = chunk.pages[span].to(self.device, non_blocking=self.arena.pinned)
            headers = chunk.digests[span, :, : self.layout.sketch_at].flatten(0, 1)
            headers = headers.repeat_interleave(self.layout.group_pages, 0)
            kv = decode_pages(self.layout, pages.flatten(0, 2), headers)
            kv = kv.view(2, len(pages), heads, GROUP, -1).permute(2, 0, 1, 3, 4).flatten(2, 3)
            out[:, :, : kv.shape[2]] = cast(kv[:, :, : out.shape[2], :width], out.dtype)
            out = out[:, :, kv.shape[2] :]

    def truncate(self, length: int) -> tuple[list[int], list[int]]:
        """Keeps the first `length` positions. Returns each row's cells before and after."""
        before, after = self.cells(), self.counts[:, length].tolist()
        for row, (old, new) in enumerate(zip(before, after, strict=True)):
            start, lost = first_recent(new), max(self.raw_from[row], old - RING)
            if refill := [window_row(cell) for cell in range(start, min(lost, new))]:
                kv = self.window[row, :, :, refill]
                self._decode(row, sealed_groups(new), kv)
                self.window[row, :, :, refill] = kv
            self.raw_from[row] = min(lost, start)
            if sealed_groups(new) < sealed_groups(old):  # these may be shared, so never reseal them
                del self.groups[row][sealed_groups(new) :]
        self.lengths.fill_(length)
        self.length, self.padding = length, [length - count for count in after]
        self._refit()
        return before, after

    def reorder(self, rows: list[int]) -> Tensor:
        """Makes row i a copy of rows[i] that shares its pages.

        Returns bool [B, groups], True where a row names the same sealed group as before.
        """
        sealed = [sealed_groups(count) for count in self.cells()]
        index = torch.tensor(rows, device=self.device)
        before, old_groups = self.table.clone(), self.groups
        for name in ("window", "lengths", "counts", "table", "faults"):
            setattr(self, name, reordered(getattr(self, name), index))
        self.padding = [self.padding[row] for row in rows]
        self.raw_from = [self.raw_from[row] for row in rows]
        self.groups = [old_groups[row][: sealed[row]] for row in rows]
        for row in range(min(len(rows), len(sealed))):
            spare = old_groups[row][sealed[row] :][: self.table.shape[1] - sealed[rows[row]]]
            self._point(row, sealed[rows[row]], spare)
        if len(rows) != len(before):
            before = before[index]
        limit = torch.tensor([sealed[row] for row in rows], device=self.device)
        is_sealed = torch.arange(before.shape[1], device=self.device) < limit[:, None]
        same = (before == self.table).all(-1) & is_sealed
        del old_groups
        self._refit()
        return same

    def _refit(self) -> None:
        """Restores the spare groups. If RAM is short, the next append says so instead."""
        capacity, self.capacity = self.capacity, self.length
        if capacity > self.length:
            with suppress(MemoryError):
                self.reserve(capacity)

    def memory(self) -> tuple[int, int]:
        """Bytes in RAM and on the device, with the chunks that copies share."""
        chunks = {chunk for row in self.groups for chunk, _ in runs(row)} | {*self.arena.chunks}
        digests = sum(chunk.digests.nbytes + chunk.addresses.nbytes for chunk in chunks)
        return sum(chunk.host_bytes for chunk in chunks), digests + tensor_bytes(
            *vars(self).values()
        )
