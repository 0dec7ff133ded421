"""Copies of kept sequences that hold nothing on the device, and no pinned RAM."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from .._base.options import Options
from .._base.ram import check_ram, counted
from .._base.tensors import tensor_bytes
from .._saving.layers import Piece
from .._stream.arena import Group
from .._stream.snapshot import Snapshot, imported
from ..kernels.layout import sealed_groups

_BATCH_GROUPS = 64  # sent back to the device at once


@dataclass(eq=False, slots=True, weakref_slot=True)
class _GroupCopy:
    pages: Tensor
    headers: Tensor
    original: Callable[[], Group | None]  # while a row or a snapshot still holds it


# So that sequences which share a group share its copy too.
_copies: "weakref.WeakKeyDictionary[Group, weakref.ref[_GroupCopy]]" = weakref.WeakKeyDictionary()


class Offloaded:
    """What a snapshot holds, less the sketch, which `restored` builds again."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._device = snapshot.device
        self._groups: list[Any] = list(takewhile(bool, map(_copy_of, snapshot.groups)))
        data = snapshot.on_host(start=len(self._groups))
        check_ram(sum(pages.nbytes for pages, _ in data.pieces))
        for pages, headers in data.pieces:
            for parts in zip(pages, headers, strict=True):
                group = snapshot.groups[len(self._groups)]
                copy = _GroupCopy(_own(parts[0]), _own(parts[1]), weakref.ref(group))
                _copies[group] = weakref.ref(copy)
                self._groups.append(copy)
        rest = {name: _own(part) for name, part in vars(data).items() if isinstance(part, Tensor)}
        self._data = replace(data, **rest, pieces=())  # type: ignore[arg-type]

    def restored(self, options: Options, cells: int) -> Snapshot:
        """Its first cells, with the bits that a cut of the original would have."""
        data = self._data.enough_for(cells)
        copies = self._groups[: sealed_groups(data.cells)]
        alive: list[Any] = list(takewhile(bool, (copy.original() for copy in copies)))
        snapshot = imported(data, options, self._device, alive, _batched(copies[len(alive) :]))
        for copy, group in zip(copies, snapshot.groups, strict=True):
            copy.original, _copies[group] = weakref.ref(group), weakref.ref(copy)
        return snapshot.cut(cells)

    def blocks(self) -> dict[object, tuple[int, int]]:
        """As `Snapshot.blocks`."""
        own = tensor_bytes(*vars(self._data).values())
        sizes = {copy: (copy.pages.nbytes + copy.headers.nbytes, 0) for copy in self._groups}
        return {self: (own, 0), **sizes}


def _own(tensor: Tensor) -> Tensor:
    return counted(tensor.clone())


def _copy_of(group: Group) -> _GroupCopy | None:
    reference = _copies.get(group)
    return reference() if reference else None


def _batched(copies: Sequence[_GroupCopy]) -> Iterator[Piece]:
    for start in range(0, len(copies), _BATCH_GROUPS):
        batch = copies[start : start + _BATCH_GROUPS]
        yield torch.stack([c.pages for c in batch]), torch.stack([c.headers for c in batch])
