"""How much RAM is left. The system grants more than it has, and kills the process on first use."""

import ctypes
import math
import mmap
import re
import weakref
from contextlib import suppress
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")
_CGROUP_FILES = (  # limit, usage and statistics, in version 2 and in version 1
    ("memory.max", "memory.current", "memory.stat"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat"),
)
_UNCHECKED_BYTES = 2**24  # too little to be worth a look

_unchecked = 0  # bytes asked for since the last look
_untouched: "weakref.WeakSet[mmap.mmap]" = weakref.WeakSet()  # mappings not yet wholly in use


def available_ram() -> float:
    """Bytes, within a container's limit too, less those that caches have reserved and not yet
    used. Infinite where the system does not say."""
    limits = [math.inf]
    with suppress(OSError):
        meminfo = Path("/proc/meminfo").read_text()
        limits += [1024 * int(kib) for kib in re.findall(r"MemAvailable:\s*(\d+)", meminfo)]
    for names in _CGROUP_FILES:
        with suppress(OSError, ValueError):  # "max" is no limit
            limit, usage, statistics = ((_CGROUP / name).read_text() for name in names)
            cached = re.findall(r"^(?:in)?active_file (\d+)", statistics, re.MULTILINE)
            limits.append(int(limit) - int(usage) + sum(map(int, cached)))
    return max(min(limits) - _promised(), 0) if len(limits) > 1 else math.inf


def _promised() -> int:
    """The system counts a mapped page as available until it is first written."""
    mincore, total = ctypes.CDLL(None).mincore, 0
    for memory in list(_untouched):
        resident = ctypes.create_string_buffer(-(-len(memory) // mmap.PAGESIZE))
        mincore(
            ctypes.byref(ctypes.c_char.from_buffer(memory)), ctypes.c_size_t(len(memory)), resident
        )
        total += (absent := resident.raw.count(0)) * mmap.PAGESIZE
        if not absent:
            _untouched.discard(memory)
    return total


def mapped(size: int) -> mmap.mmap:
    """RAM that returns to the system when it is freed. The heap would keep it."""
    try:
        memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise MemoryError(
            "could not allocate more RAM for the cache; use a shorter context or a smaller format "
            "such as q4"
        ) from error
    with suppress(AttributeError, OSError):  # only Linux has it; a scan then misses the TLB less
        memory.madvise(mmap.MADV_HUGEPAGE)
    _untouched.add(memory)
    return memory


def check_ram(needed: int) -> None:
    global _unchecked
    _unchecked += needed
    if _unchecked <= _UNCHECKED_BYTES:
        return
    _unchecked = 0
    if needed > (available := available_ram()):
        raise MemoryError(
            f"the cache needs {_shown(needed)} more RAM and {_shown(available)} is available; use "
            "a shorter context or a smaller format such as q4"
        )


def _shown(size: float) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"
