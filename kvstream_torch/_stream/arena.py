"""Memory for sealed groups: pages in RAM, digests on the device, allocated in chunks.

Each store has an arena, which counts how many of the store's rows name each group. Beams and
copies share groups, so a group is free when no living arena counts it. A chunk lives as long as
an arena counts one of its groups.
"""

import mmap
import warnings
import weakref
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import islice
from math import prod
from typing import Any, cast

import torch
from torch import Tensor

from .._base.ram import check_ram
from .._base.tensors import empty_host_cache, is_capturing, synchronize
from ..kernels.backend import load_kernels
from ..kernels.buffers import SealedGroup
from ..kernels.layout import Layout
from .journal import Journal, require

Locate = Callable[[Tensor, Tensor], None]

_CHUNK_GROUPS = 64  # at most, so that a copy of a short prefix keeps little else alive
_PINNED_CHUNK_GROUPS = 32  # less up to half, since torch pins whole powers of two


class Chunk:
    def __init__(self, memory: Tensor, pages: Tensor, digests: Tensor, addresses: Tensor) -> None:
        self.host_bytes = memory.nbytes
        self.device_bytes = digests.nbytes + addresses.nbytes
        self.pages = pages  # uint8 [groups, H, group_pages, page_bytes]
        self.digests = digests  # uint8 [groups, H, digest_bytes]
        self.addresses = addresses  # int64 [groups, 2]
        # The arenas of copies. Only the arena that made the chunk hands out its groups.
        self.borrowers: weakref.WeakValueDictionary[int, Arena] = weakref.WeakValueDictionary()


@dataclass(frozen=True, slots=True)
class Group:
    chunk: Chunk
    index: int

    @property
    def pages(self) -> Tensor:
        return self.chunk.pages[self.index]

    @property
    def digest(self) -> Tensor:
        return self.chunk.digests[self.index]


class Arena:
    def __init__(self, layout: Layout, heads: int, device: torch.device, journal: Journal) -> None:
        self.layout, self.heads, self.device, self.journal = layout, heads, device, journal
        self.group_bytes = heads * layout.group_pages * layout.page_bytes
        self.pinned = device.type == "cuda"
        self.references: dict[Chunk, list[int]] = {}  # for each group of the chunk

    def take(self, count: int, locate: Locate) -> list[Group]:
        """Free groups, each with one reference."""
        self.journal.keep_attributes(self)
        groups = list(islice(self._free(), count))
        check_ram((count - len(groups)) * self.group_bytes)
        while (missing := count - len(groups)) > 0:
            chunk = self._make_chunk(self._allocate(missing), locate)
            groups += [Group(chunk, index) for index in range(min(missing, len(chunk.pages)))]
        self._count(groups, 1)
        return groups

    def share(self, groups: Iterable[SealedGroup]) -> None:
        """Adds a reference to each of these groups, which this arena or another one counts."""
        known = self.references
        self._count(groups, 1)
        for chunk in self.references.keys() - known.keys():
            chunk.borrowers[id(self)] = self

    def release(self, groups: Iterable[SealedGroup]) -> None:
        self._count(groups, -1)

    def trim(self) -> None:
        """Lets go of the chunks in which nothing is referenced."""
        self.journal.keep_attributes(self)
        self.references = {chunk: n for chunk, n in self.references.items() if any(n)}

    def _count(self, groups: Iterable[SealedGroup], change: int) -> None:
        changed: dict[Chunk, list[int]] = {}
        for group in cast(Iterable[Group], groups):
            if (chunk := group.chunk) not in changed:
                changed[chunk] = list(self.references.get(chunk) or [0] * len(chunk.pages))
            changed[chunk][group.index] += change
        if changed:
            self.journal.keep_attributes(self)
            self.references = self.references | changed

    def _free(self) -> Iterator[Group]:
        for chunk, counts in self.references.items():
            if 0 in counts and id(self) not in chunk.borrowers:
                totals = self._totals(chunk)
                yield from (Group(chunk, index) for index, total in enumerate(totals) if not total)

    def _totals(self, chunk: Chunk) -> list[int]:
        """Each group's references, in this arena and in those that borrow the chunk."""
        arenas = {self, *(reference() for reference in chunk.borrowers.valuerefs())}
        counts = [arena.references.get(chunk) for arena in arenas if arena]
        return list(map(sum, zip(*filter(None, counts), strict=True)))

    def chunk_bytes(self, missing: int) -> int:
        """The size of the next chunk, when this many groups are wanted."""
        if self.pinned:
            return 1 << (_PINNED_CHUNK_GROUPS * self.group_bytes).bit_length() - 1
        return min(missing, _CHUNK_GROUPS) * self.group_bytes

    def _allocate(self, missing: int) -> Tensor:
        size = self.chunk_bytes(missing)
        if self.pinned:
            try:
                return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
            except RuntimeError:
                memory = _pageable(size)
                self.pinned = False
                _warn_unpinned()
                return memory
        return _pageable(size)

    def lay_out(self, memory: Tensor) -> Chunk:
        """A chunk with as many groups as fit in `memory`, and no addresses yet."""
        layout, count = self.layout, len(memory) // self.group_bytes
        pages = memory[: count * self.group_bytes].view(count, self.heads, layout.group_pages, -1)
        shape = (count, self.heads, layout.digest_bytes)
        if self.device.type == "cpu" and self.layout.digest_bytes:
            digests = _pageable(prod(shape)).view(shape)
        else:
            digests = torch.empty(shape, dtype=torch.uint8, device=self.device)
        return Chunk(memory, pages, digests, digests.new_empty(count, 2, dtype=torch.int64))

    def _make_chunk(self, memory: Tensor, locate: Locate) -> Chunk:
        chunk = self.lay_out(memory)
        if self.pinned:
            weakref.finalize(chunk, _unpin, self.device, vars(chunk)).atexit = False
        elif self.device.type != "cpu":
            locate = load_kernels("reference").locate  # the addresses only tell groups apart
        bases = chunk.addresses.new_empty(2)
        locate(chunk.pages, bases[:1])
        locate(chunk.digests, bases[1:])
        steps = torch.arange(len(chunk.pages), device=self.device)
        offsets = [steps * self.group_bytes, steps * self.heads * self.layout.digest_bytes]
        torch.add(bases, torch.stack(offsets, 1), out=chunk.addresses)
        return chunk

    def check(self, named: Iterable[SealedGroup], spare: Iterable[SealedGroup]) -> None:
        """Takes every group that the store's rows name, and those of them that are not sealed."""
        counted = {
            Group(chunk, index): count
            for chunk, counts in self.references.items()
            for index, count in enumerate(counts)
            if count
        }
        require(counted == Counter(named), "a group's count is the number of rows that name it")
        require(all(map(any, self.references.values())), "no unused chunk is kept")
        for group in cast(Iterable[Group], spare):
            ours = id(self) not in group.chunk.borrowers
            require(ours and self._totals(group.chunk)[group.index] == 1, "no spare is shared")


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


def _unpin(device: torch.device, dead_chunk: dict[str, Any]) -> None:
    """torch cannot know that kernels use this RAM, and would keep it pinned for a later tensor."""
    if not is_capturing(device):
        synchronize(device)
        dead_chunk.clear()
        empty_host_cache()


def _pageable(size: int) -> Tensor:
    """Mapped, so that freeing it returns it to the system. The heap would keep it."""
    try:
        memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise MemoryError(
            "could not allocate more RAM for the cache; use a shorter context or a smaller format "
            "such as q4"
        ) from error
    with suppress(AttributeError, OSError):  # only Linux has it; a scan then misses the TLB less
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


@cache
def _warn_unpinned() -> None:
    warnings.warn(
        "RAM could not be pinned, so the GPU cannot read pages in place and kvstream goes on with "
        "its much slower PyTorch kernels; free some RAM, or pin less with a shorter context or a "
        "smaller format such as q4. WSL2 limits pinned RAM far below what native Linux allows",
        stacklevel=2,
    )
