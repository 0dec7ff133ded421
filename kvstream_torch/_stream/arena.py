"""Memory for sealed groups: pages in RAM, digests on the device, allocated in chunks.

Python's reference counts do the sharing. Beams and copies hold the same Group, the last to let
go returns it to its arena, and a chunk lives as long as its arena or one of its groups.
"""

import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import cast

import torch
from torch import Tensor

from .._base.ram import check_ram
from .._base.tensors import synchronize
from ..kernels.backend import load_kernels
from ..kernels.buffers import SealedGroup
from ..kernels.layout import Layout

_MIN_CHUNK_GROUPS = 16  # the unusable end of a chunk is then under a sixteenth of it
_MAX_CHUNK_BYTES = 2**28


class Chunk:
    def __init__(self, memory: Tensor, pages: Tensor, digests: Tensor, addresses: Tensor) -> None:
        self.host_bytes = memory.nbytes
        self.pages = pages  # uint8 [groups, H, group_pages, page_bytes]
        self.digests = digests  # uint8 [groups, H, digest_bytes]
        self.addresses = addresses  # int64 [groups, 2]
        if addresses.is_cuda:  # torch cannot know that kernels use this RAM, so wait for them
            weakref.finalize(self, _release, addresses.device, memory).atexit = False


def _release(device: torch.device, memory: Tensor) -> None:
    if not torch.cuda.is_current_stream_capturing():
        synchronize(device)


class Group:
    __slots__ = ("_arena", "chunk", "index")

    def __init__(self, arena: "Arena", chunk: Chunk, index: int) -> None:
        self._arena, self.chunk, self.index = weakref.ref(arena), chunk, index

    @property
    def pages(self) -> Tensor:
        return self.chunk.pages[self.index]

    @property
    def digest(self) -> Tensor:
        return self.chunk.digests[self.index]

    def __del__(self) -> None:
        if arena := self._arena():
            arena.free.append((self.chunk, self.index))


class Arena:
    def __init__(self, layout: Layout, heads: int, device: torch.device) -> None:
        self.layout, self.heads, self.device = layout, heads, device
        self.chunks: list[Chunk] = []
        self.free: list[tuple[Chunk, int]] = []
        self.pinned = device.type == "cuda"

    def __deepcopy__(self, memo: object) -> "Arena":
        """A copy shares groups with its original, and allocates for itself."""
        copy = Arena(self.layout, self.heads, self.device)
        copy.pinned = self.pinned
        return copy

    def take(self, count: int, locate: Callable[[Tensor, Tensor], None]) -> list[Group]:
        group_bytes = self.heads * self.layout.group_pages * self.layout.page_bytes
        check_ram((count - len(self.free)) * group_bytes)
        while (missing := count - len(self.free)) > 0:
            # Powers of two, since torch rounds pinned memory up to one.
            held = sum(chunk.host_bytes for chunk in self.chunks)
            wanted = min(max(missing * group_bytes, held // 32), _MAX_CHUNK_BYTES)
            size = 1 << (max(wanted, 2 * _MIN_CHUNK_GROUPS * group_bytes).bit_length() - 1)
            self._add_chunk(self._allocate(size), group_bytes, locate)
        return [Group(self, *self.free.pop()) for _ in range(count)]

    def _allocate(self, size: int) -> Tensor:
        if self.pinned:
            try:
                return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
            except RuntimeError:
                memory = _pageable(size)
                self.pinned = False
                _warn_unpinned()
                return memory
        return _pageable(size)

    def _add_chunk(
        self, memory: Tensor, group_bytes: int, locate: Callable[[Tensor, Tensor], None]
    ) -> None:
        layout, count = self.layout, len(memory) // group_bytes
        pages = memory[: count * group_bytes].view(count, self.heads, layout.group_pages, -1)
        shape = (count, self.heads, layout.digest_bytes)
        digests = torch.empty(shape, dtype=torch.uint8, device=self.device)
        bases = torch.empty(2, dtype=torch.int64, device=self.device)
        if self.device.type != "cpu" and not self.pinned:
            locate = load_kernels("reference").locate  # the addresses only tell groups apart
        locate(pages, bases[:1])
        locate(digests, bases[1:])
        steps = torch.arange(count, device=self.device)
        offsets = torch.stack([steps * group_bytes, steps * self.heads * layout.digest_bytes], 1)
        chunk = Chunk(memory, pages, digests, bases + offsets)
        self.chunks.append(chunk)
        self.free[:0] = [(chunk, index) for index in reversed(range(count))]


def runs(groups: Sequence[SealedGroup], longest: int = 2**31) -> Iterator[tuple[Chunk, slice]]:
    """Splits groups into stretches that are contiguous in memory."""
    ours = cast(Sequence[Group], groups)
    start = 0
    for end in range(1, len(ours) + 1):
        first, count = ours[start], end - start
        joins = end < len(ours) and ours[end].chunk is first.chunk
        if not (joins and ours[end].index == first.index + count and count < longest):
            yield first.chunk, slice(first.index, first.index + count)
            start = end


def _pageable(size: int) -> Tensor:
    try:
        return torch.empty(size, dtype=torch.uint8, device="cpu")
    except RuntimeError as error:
        raise MemoryError(
            f"could not allocate {size / 2**20:.0f} MiB of RAM for the cache; use a shorter "
            "context or a smaller format such as q4"
        ) from error


@cache
def _warn_unpinned() -> None:
    warnings.warn(
        "RAM could not be pinned, so the GPU cannot read pages in place and kvstream goes on with "
        "its much slower PyTorch kernels; raise the limit on locked memory (ulimit -l)",
        stacklevel=2,
    )
