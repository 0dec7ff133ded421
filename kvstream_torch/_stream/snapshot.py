"""One sequence's state in one layer, apart from any row: what is forked, kept and saved."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .._base.options import Options
from .._base.ram import counted
from .._base.tensors import fetched, synchronize, working_on
from .._saving.layers import Piece, SequenceData
from ..kernels.layout import Layout, sealed_groups
from .arena import Group, runs, shared_prefix
from .backends import kernels_for
from .selector import bits_between
from .store import Store, addresses_of
from .window import rewind


@dataclass(frozen=True, eq=False)
class Snapshot:
    """It never changes, shares its sealed groups, and has no pool."""

    layout: Layout
    device: torch.device  # where its digests are, and where it can run
    cells: int
    raw_from: int  # earlier cells have been overwritten in the window's ring
    groups: tuple[Group, ...]
    addresses: Tensor  # int64 [groups, 2]
    window: Tensor  # [H, 2, WINDOW, width]
    history: Tensor  # int64 [readers, H, pages]: the latest selections
    forecast: Tensor | None  # float32 [H, pages]: that policy's scores

    def cut(self, cells: int) -> "Snapshot":
        """Its first cells, on the device. Going back by up to 16 restores every bit."""
        if not 0 <= cells <= self.cells:
            raise ValueError(f"cannot keep {cells} of a sequence's {self.cells} cells")
        if cells == self.cells:
            return self
        groups = sealed_groups(cells)
        pages = groups * self.layout.group_pages
        with working_on(self.device):
            window = self.window.to(self.device, non_blocking=True, copy=True)
            history = self.history.to(self.device, non_blocking=True)[..., :pages]
            forecast = self.forecast
            if forecast is not None:
                forecast = forecast.to(self.device, non_blocking=True)[:, :pages]
            return replace(
                self,
                cells=cells,
                raw_from=rewind(window, self.groups, self.raw_from, self.cells, cells),
                groups=self.groups[:groups],
                addresses=self.addresses.to(self.device, non_blocking=True)[:groups].clone(),
                window=window,
                history=history & ~bits_between(cells, self.cells),
                forecast=forecast,
            )

    def in_ram(self) -> "Snapshot":
        """Leaves only the digests on the device. The copies may still be on their way, so read
        them on the host only after `pieces`."""
        with working_on(self.device):
            moved = {n: counted(fetched(t)) for n, t in self._tensors().items()}
        return replace(self, **moved)  # type: ignore[arg-type]

    def blocks(self) -> dict[object, tuple[int, int]]:
        """Bytes of RAM and of the device, by what owns them. What is shared has the same key."""
        tensors = self._tensors().values()
        ram = sum(tensor.nbytes for tensor in tensors if tensor.is_cpu)
        own: dict[object, tuple[int, int]] = {self: (ram, sum(t.nbytes for t in tensors) - ram)}
        if self.groups:
            arena = self.groups[0].chunk.arena
            own |= dict.fromkeys(self.groups, (arena.host_bytes, arena.device_bytes))
        return own

    def pieces(self, start: int = 0, stop: int | None = None) -> list[Piece]:
        """Views of these groups' pages [n, H, group_pages, page_bytes] and of the headers that
        decode them [n, H, header_bytes]. This waits for the device."""
        synchronize(self.device)
        return [(c.pages[span], c.headers[span]) for c, span in runs(self.groups[start:stop])]

    def exported(self, start: int = 0) -> SequenceData:
        """Views of all that it holds, but for the groups before `start`. This waits too."""
        state = self.cells, self.raw_from, self.window, self.history, self.forecast
        return SequenceData(self.layout, *state, self.pieces(start))

    def on_host(self, start: int = 0) -> SequenceData:
        """As `exported`, with copies of what is on the device, so that any thread may read it.
        Its pages are views, which hold their contents only while the snapshot lives."""
        data = self.exported(start)
        pieces = list(data.pieces)
        if pieces and not pieces[0][1].is_cpu:
            headers = torch.cat([headers for _, headers in pieces]).cpu()
            pages = [pages for pages, _ in pieces]
            pieces = list(zip(pages, headers.split([len(each) for each in pages]), strict=True))
        moved = {name: part.cpu() for name, part in vars(data).items() if isinstance(part, Tensor)}
        return replace(data, **moved, pieces=pieces)  # type: ignore[arg-type]

    def _tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}


def exported_rows(rows: Sequence[Snapshot]) -> list[SequenceData]:
    """Each row leaves out the leading groups that it shares with an earlier one."""
    exported = []
    for number, row in enumerate(rows):
        counts = [shared_prefix(row.groups, earlier.groups) for earlier in rows[:number]] or [0]
        shared = max(counts)
        exported.append(replace(row.exported(shared), shares=(counts.index(shared), shared)))
    return exported


def imported_rows(
    rows: Sequence[SequenceData], options: Options, device: torch.device
) -> list[Snapshot]:
    snapshots: list[Snapshot] = []
    for row in rows:
        source, count = row.shares
        shared = snapshots[source].groups[:count] if count else ()
        snapshots.append(imported(row, options, device, shared))
    return snapshots


def imported(
    data: SequenceData,
    options: Options,
    device: torch.device,
    shared: Sequence[Group] = (),
    pieces: Iterable[Piece] | None = None,
) -> Snapshot:
    """The reverse of `Snapshot.exported`, with the sketch rebuilt. Its groups are the `shared` ones
    and then as many as it needs from `pieces`, by default the data's own."""
    arriving = Import(data, options, device, shared)
    arriving.fill(data.pieces if pieces is None else pieces)
    return arriving.snapshot()


class Import:
    """`imported` in three steps, of which `fill` may run on another thread."""

    def __init__(
        self,
        data: SequenceData,
        options: Options,
        device: torch.device,
        shared: Sequence[Group] = (),
    ) -> None:
        """Allocates the groups."""
        layout, heads = data.layout, len(data.window)
        self._data, self._shared = data, tuple(shared)
        self._count = sealed_groups(data.cells) - len(shared)
        self._device = device = torch.empty(0, device=device).device  # with its index
        with working_on(device):
            kernels = kernels_for(options, layout, device)
            store = Store(layout, kernels, (1, heads), data.window.dtype, device)
            self._first = store.continue_after(shared, self._count)
            synchronize(device)  # a kernel may still be reading these groups' earlier contents
        self._store, self._groups = store, store.groups[0][self._first :]
        shape = self._count, heads, layout.header_bytes
        self._headers = torch.empty(shape, dtype=torch.uint8, device="cpu")

    @torch.inference_mode()
    def fill(self, pieces: Iterable[Piece]) -> None:
        """Reads all that may lie in a file. It writes only to RAM."""
        done = 0
        for pages, headers in pieces:
            first = 0
            for chunk, span in runs(self._groups[done : done + len(pages)]):
                chunk.pages[span] = pages[first : (first := first + span.stop - span.start)]
            self._headers[done : done + first] = headers[:first]
            done += first
        data = self._data
        if done < self._count:
            raise ValueError(f"{data.cells} cells need {self._count} more groups, not {done}")
        pages_held = sealed_groups(data.cells) * data.layout.group_pages
        self._data = replace(  # copies, so that nothing keeps a file mapped
            data,
            window=data.window.clone(),
            history=data.history[..., :pages_held].clone(),
            forecast=None if data.forecast is None else data.forecast[:, :pages_held].clone(),
            pieces=(),
        )

    def snapshot(self) -> Snapshot:
        """Puts the headers in place, and rebuilds the sketch."""
        data, store, first = self._data, self._store, 0
        with working_on(self._device):
            headers = self._headers.to(self._device) if data.layout.sketch_at else self._headers
            for chunk, span in runs(self._groups):
                part = slice(first, first := first + span.stop - span.start)
                chunk.headers[span] = headers[part]
            if self._count:
                store.kernels.sketch(store, 0, self._first, self._count)
            groups = (*self._shared, *self._groups)
            addresses = addresses_of(groups) if groups else store.table[0]
        state = groups, addresses, data.window, data.history, data.forecast
        return Snapshot(data.layout, self._device, data.cells, data.raw_from, *state)
