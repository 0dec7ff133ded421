"""One sequence's state in one layer, apart from any row: what is forked, kept and saved."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .._base.options import Options
from .._base.tensors import synchronize, working_on
from ..kernels.layout import GROUP, Layout, sealed_groups
from .arena import Group, runs
from .backends import kernels_for
from .journal import Journal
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
            return replace(
                self,
                cells=cells,
                raw_from=rewind(window, self.groups, self.raw_from, self.cells, cells),
                groups=self.groups[:groups],
                addresses=self.addresses.to(self.device, non_blocking=True)[:groups].clone(),
                window=window,
                history=history & ~bits_between(cells, self.cells),
                forecast=None if self.forecast is None else self.forecast[:, :pages],
            )

    def in_ram(self) -> "Snapshot":
        """Leaves only the digests on the device. The copies may still be on their way, so read
        them on the host only after `pieces`."""
        with working_on(self.device):
            moved = {n: t.to("cpu", non_blocking=True) for n, t in self._tensors().items()}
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

    def pieces(self, start: int = 0, stop: int | None = None) -> list[tuple[Tensor, Tensor]]:
        """Views of these groups' pages [n, H, group_pages, page_bytes] and of the headers that
        decode them [n, H, header_bytes]. This waits for the device."""
        synchronize(self.device)
        return [
            (chunk.pages[span], chunk.digests[span, :, : self.layout.header_bytes])
            for chunk, span in runs(self.groups[start:stop])
        ]

    def _tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}


def imported(
    options: Options,
    head_dim: int,
    device: torch.device,
    *,
    cells: int,
    raw_from: int,
    window: Tensor,
    history: Tensor,
    forecast: Tensor | None,
    shared: Sequence[Group],
    pieces: Iterable[tuple[Tensor, Tensor]],
    latent: int = 0,
) -> Snapshot:
    """The reverse of `Snapshot.pieces`. The `shared` groups come first, and the sketch is rebuilt.
    The caller has checked the shapes, and `pieces` must hold all the other sealed groups."""
    layout, count = options.layout(head_dim, latent), sealed_groups(cells) - len(shared)
    device = torch.empty(0, device=device).device  # with its index
    with working_on(device):
        kernels = kernels_for(options, layout, device)
        store = Store(layout, kernels, (1, len(window)), window.dtype, device, Journal())
        store.widen(count * GROUP)
        store.provide({0: cells - len(shared) * GROUP})
        synchronize(device)  # a kernel may still be reading these groups' earlier contents
        done = 0
        for pages, headers in pieces:
            first = 0
            for chunk, span in runs(store.groups[0][done : done + len(pages)]):
                part = slice(first, first := first + span.stop - span.start)
                chunk.pages[span] = pages[part]
                chunk.digests[span, :, : layout.header_bytes] = headers[part]
            done += len(pages)
        if done != count:
            raise ValueError(f"{cells} cells need {count} more groups, and {done} were given")
        if count:
            store.kernels.sketch(store, 0, 0, count)
        groups = (*shared, *store.groups[0])
        addresses = addresses_of(groups) if groups else store.table[0]
        pages_held = len(groups) * layout.group_pages
        # Copies, so that nothing keeps a file mapped.
        history = history[..., :pages_held].clone()
        forecast = None if forecast is None else forecast[:, :pages_held].clone()
        state = groups, addresses, window.clone(), history, forecast
    return Snapshot(layout, device, cells, raw_from, *state)
