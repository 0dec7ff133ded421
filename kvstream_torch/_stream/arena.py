"""Memory for sealed groups: pages in RAM, digests on the device, allocated in chunks.

All stores whose groups have one shape share an arena. A group belongs to whoever refers to it:
rows, beams and snapshots. When the last of them drops it, its place joins the arena's free list,
and when a chunk's last group goes, so does the chunk. Neither waits for the device.
"""

import mmap
import warnings
import weakref
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from math import prod
from typing import Any, cast

import torch
from torch import Tensor

from .._base.ram import check_ram, counted, mapped
from .._base.tensors import empty_host_cache, is_capturing, synchronize
from ..kernels.backend import load_kernels
from ..kernels.buffers import SealedGroup
from ..kernels.layout import Layout, round_up
from .commit import require

Locate = Callable[[Tensor, Tensor], None]

_CHUNK_GROUPS = 64  # at most, so that a copy of a short prefix keeps little else alive
# torch pins whole powers of two, and each call is slow. So a pinned chunk holds at least so many
# groups, grows with the arena, and stops growing at so many bytes.
_LEAST_PINNED_GROUPS, _MOST_PINNED_BYTES = 16, 2**26
_ADDRESS_BYTES = 16  # of a group's pages and digest, on the device

_arenas: "weakref.WeakValueDictionary[object, Arena]" = weakref.WeakValueDictionary()


@dataclass(eq=False)
class Chunk:
    ram: Tensor  # uint8 [groups, H, ram_bytes]
    pages: Tensor  # uint8 [groups, H, group_pages, page_bytes]: a view of that
    headers: Tensor  # uint8 [groups, H, header_bytes]: a view of that, or of the digests
    digests: Tensor  # uint8 [groups, H, digest_bytes]
    addresses: Tensor  # int64 [groups, 2]
    places: list["_Place | None"]
    mapping: mmap.mmap | None  # in which the pages lie, unless they are pinned
    arena: "Arena"  # last, so that a dying chunk lets go of its memory before its arena


@dataclass(eq=False, slots=True, weakref_slot=True)
class Group:
    chunk: Chunk
    index: int

    @property
    def pages(self) -> Tensor:
        return self.chunk.pages[self.index]

    @property
    def header(self) -> Tensor:
        return self.chunk.headers[self.index]

    @property
    def digest(self) -> Tensor:
        return self.chunk.digests[self.index]


class _Place(weakref.ref[Group]):
    """Watches a group. Its callback is `list.append`, in which Ctrl-C cannot strike."""

    chunk: Callable[[], Chunk | None] = staticmethod(lambda: None)  # until it is told its place
    index: int
    trimmed = False  # it is free, and its RAM has gone back to the system


def arena_for(layout: Layout, heads: int, device: torch.device) -> "Arena":
    """As in torch's own allocator, freed memory is used again only on the same CUDA stream, where
    the kernels that still read it come first."""
    stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0
    key = layout, heads, device, stream
    return _arenas.get(key) or _arenas.setdefault(key, Arena(layout, heads, device))


def needs_pinning(device: torch.device) -> bool:
    return device.type == "cuda"


class Arena:
    def __init__(self, layout: Layout, heads: int, device: torch.device) -> None:
        self.layout, self.heads, self.device = layout, heads, device
        self.host_bytes = heads * layout.ram_bytes  # of one group
        self.device_bytes = heads * layout.digest_bytes + _ADDRESS_BYTES
        self.ram_bytes = self.host_bytes + (self.device_bytes if device.type == "cpu" else 0)
        self._pins = needs_pinning(device)
        self._chunks: weakref.WeakSet[Chunk] = weakref.WeakSet()
        self._pageable: weakref.WeakSet[Chunk] = weakref.WeakSet()  # those that are not pinned
        self._free: list[_Place] = []
        self._idle: list[Tensor] = []  # the pinned RAM of chunks that have gone
        weakref.finalize(self, _unpin, device, self._idle).atexit = False

    @property
    def pinned(self) -> bool:
        """Whether all its pages are. Once pinning has failed, it is tried again when the chunks
        that went without have gone."""
        return self._pins and not self._pageable

    def take(self, count: int, locate: Locate) -> list[Group]:
        groups: list[Group] = []
        while len(groups) < count and (place := _popped(self._free)) is not None:
            if chunk := place.chunk():
                groups.append(self._occupy(chunk, place.index))
        while (missing := count - len(groups)) > 0:
            chunk = self._make_chunk(missing, locate)
            groups += [self._occupy(chunk, index) for index in range(len(chunk.pages))]
        del groups[count:]  # they join the free list
        return groups

    def shortfall(self, count: int) -> int:
        """The bytes of new RAM that `take` would need."""
        free = sum(place.chunk() is not None for place in self._free)
        idle = sum(memory.nbytes for memory in self._idle)
        return max((count - free) * self.ram_bytes - idle, 0)

    def trim(self) -> None:
        """Returns the RAM of free groups to the system: pinned RAM by whole chunks, for which this
        waits for the device."""
        _unpin(self.device, self._idle)
        places: list[_Place] = []  # off the free list, so that no other thread takes one meanwhile
        try:
            while (place := _popped(self._free)) is not None:
                if chunk := place.chunk():
                    places.append(place)
                    if chunk.mapping is not None and not place.trimmed:
                        _discard(chunk.mapping, place.index * self.host_bytes, self.host_bytes)
                        place.trimmed = True
        finally:
            self._free += reversed(places)

    def pinned_bytes(self, missing: int) -> int:
        """The size of the next pinned chunk, when this many groups are wanted."""
        held = sum(len(chunk.pages) for chunk in self._chunks)
        return self._pinned_size(max(missing, held // 16))

    def _pinned_size(self, groups: int) -> int:
        wanted = min(groups * self.host_bytes, _MOST_PINNED_BYTES)
        return 1 << max(wanted, 2 * _LEAST_PINNED_GROUPS * self.host_bytes).bit_length() - 1

    def _occupy(self, chunk: Chunk, index: int) -> Group:
        group = Group(chunk, index)
        place = _Place(group, self._free.append)
        place.index, place.chunk = index, weakref.ref(chunk)
        chunk.places[index] = place
        return group

    def _pin(self, missing: int) -> Tensor | None:
        """Before it gives up, it frees what torch keeps pinned, and asks for the least chunk."""
        if (memory := _popped(self._idle)) is not None:
            return memory
        for size in (self.pinned_bytes(missing), self._pinned_size(0)):
            check_ram(size)
            with suppress(RuntimeError):
                return counted(torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True))
            synchronize(self.device)
            empty_host_cache()
        _warn_unpinned()
        return None

    def _make_chunk(self, missing: int, locate: Locate) -> Chunk:
        mapping, memory = None, self._pin(missing) if self.pinned else None
        if memory is None:
            mapping = mapped(min(missing, _CHUNK_GROUPS) * self.host_bytes)
            memory = torch.frombuffer(mapping, dtype=torch.uint8)
        layout, count = self.layout, len(memory) // self.host_bytes
        ram = memory[: count * self.host_bytes].view(count, self.heads, -1)
        shape = (count, self.heads, layout.digest_bytes)
        if self.device.type == "cpu" and layout.digest_bytes:
            digests = torch.frombuffer(mapped(prod(shape)), dtype=torch.uint8).view(shape)
        else:
            digests = torch.empty(shape, dtype=torch.uint8, device=self.device)
        addresses = digests.new_empty(count, 2, dtype=torch.int64)
        pages, headers = pages_and_headers(layout, ram, digests)
        chunk = Chunk(ram, pages, headers, digests, addresses, [None] * count, mapping, self)
        if mapping is None:  # torch cannot know that kernels use this RAM, and would lend it out
            weakref.finalize(chunk, self._idle.append, memory).atexit = False
        else:
            self._pageable.add(chunk)
            if self.device.type != "cpu":
                locate = load_kernels("reference").locate  # the addresses only tell groups apart
        bases = addresses.new_empty(2)
        locate(ram, bases[:1])
        locate(digests, bases[1:])
        steps = torch.arange(count, device=self.device)
        offsets = [steps * self.host_bytes, steps * self.heads * layout.digest_bytes]
        torch.add(bases, torch.stack(offsets, 1), out=addresses)
        self._chunks.add(chunk)
        return chunk


def pages_and_headers(layout: Layout, ram: Tensor, digests: Tensor) -> tuple[Tensor, Tensor]:
    """Views of some groups' bytes, as a Chunk has them."""
    end = layout.group_pages * layout.page_bytes
    headers = digests[..., : layout.sketch_at] if layout.sketch_at else ram[..., end:]
    return ram[..., :end].unflatten(-1, (layout.group_pages, -1)), headers


def check_groups(groups: Iterable[Group]) -> None:
    for group in groups:
        place = group.chunk.places[group.index]
        require(place is not None and place() is group, "a place in a chunk holds one group")


def runs(groups: Sequence[SealedGroup]) -> Iterator[tuple[Chunk, slice]]:
    """Splits groups into stretches that are contiguous in memory."""
    ours = cast(Sequence[Group], groups)
    start = 0
    for end in range(1, len(ours) + 1):
        first, count = ours[start], end - start
        joins = end < len(ours) and ours[end].chunk is first.chunk
        if not (joins and ours[end].index == first.index + count):
            yield first.chunk, slice(first.index, first.index + count)
            start = end


def shared_prefix(ours: Sequence[SealedGroup], theirs: Sequence[SealedGroup]) -> int:
    """How many leading groups two rows share. Rows that share a group share all before it."""
    both = range(min(len(ours), len(theirs)))
    return bisect_left(both, True, key=lambda index: ours[index] is not theirs[index])


def _popped(items: list[Any]) -> Any:
    """One atomic step, since caches in several threads share an arena."""
    try:
        return items.pop()
    except IndexError:
        return None


def _unpin(device: torch.device, idle: list[Tensor]) -> None:
    if (count := len(idle)) and not is_capturing(device):
        synchronize(device)
        del idle[:count]
        empty_host_cache()


def _discard(mapping: mmap.mmap, start: int, size: int) -> None:
    """Of that range, the system's whole pages."""
    first, end = round_up(start, mmap.PAGESIZE), (start + size) // mmap.PAGESIZE * mmap.PAGESIZE
    if first < end and hasattr(mmap, "MADV_DONTNEED"):  # Windows lacks it
        mapping.madvise(mmap.MADV_DONTNEED, first, end - first)


@cache
def _warn_unpinned() -> None:
    warnings.warn(
        "RAM could not be pinned, so the GPU cannot read pages in place and kvstream goes on with "
        "its much slower PyTorch kernels until those pages are freed; free some RAM, or use a "
        "shorter context. WSL2 limits pinned RAM far below what native Linux allows",
        stacklevel=2,
    )
