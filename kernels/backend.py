"""The set of kernels that a backend provides, and how one is loaded."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cache
from importlib import import_module
from typing import Any

from torch import Tensor

from .buffers import PoolBuffers, PositionBuffers, Query, Selection, Step, StoreBuffers
from .tiles import Quota, Samples, TilePages, Tiles


@dataclass(frozen=True)
class Kernels:
    """Each is the function of that name in `<backend>/<name>.py`, documented in `reference`."""

    advance: Callable[[PositionBuffers, Tensor | None, Step], None]
    append: Callable[[StoreBuffers, Step, Tensor, Tensor], None]
    seal: Callable[[StoreBuffers, int, int, Tensor], None]
    sketch: Callable[[StoreBuffers, int, int, int], None]
    scan: Callable[[StoreBuffers, Query, Selection], None]
    mark: Callable[[PositionBuffers, Tensor, Tensor], None]
    select: Callable[[StoreBuffers, Selection], None]
    resolve: Callable[[PoolBuffers, Selection], None]
    fetch: Callable[[StoreBuffers, PoolBuffers, Selection], None]
    attend: Callable[[StoreBuffers, PoolBuffers, Query, Selection, Tensor], None]
    weigh_tiles: Callable[[StoreBuffers, Tiles, Samples], Tensor]
    choose_tiles: Callable[[Tiles, Tensor, Quota], TilePages]
    attend_tiles: Callable[[StoreBuffers, Query, Tiles, TilePages, Tensor], None]
    locate: Callable[[Tensor, Tensor], None]

    def __deepcopy__(self, memo: object) -> "Kernels":
        return self


@cache
def load_kernels(backend: str) -> Kernels:
    def find(name: str) -> Callable[..., Any]:
        return getattr(import_module(f".{backend}.{name}", __package__), name)

    return Kernels(**{field.name: find(field.name) for field in fields(Kernels)})
