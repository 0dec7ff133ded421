"""The RAM that sequences hold, their limit, and how much more the system would give.

The system grants more than it has, and kills the process on first use. So whatever keeps a
sequence in RAM comes from `mapped`, or passes `check_ram` and is then `counted`.
"""

import ctypes
import errno
import math
import mmap
import re
import threading
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .advice import setting, shown_bytes

if TYPE_CHECKING:
    from torch import Tensor

_PROC, _CGROUP = Path("/proc"), Path("/sys/fs/cgroup")
# By the controller that /proc/self/cgroup names, which version 2 leaves empty: the files of a
# limit and of the usage, and the lines of memory.stat that count what the system can take back.
_CGROUP_FILES = {
    "": (("memory.max", "memory.high"), "memory.current", "(?:in)?active_file"),
    "memory": (("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_(?:in)?active_file"),
}
_ULIMITS = {"address space": "VmSize", "data size": "VmData"}  # and the usage that each bounds
_RESERVE = 2**26  # never offered, so that Python can still refuse a request
_UNCHECKED_BYTES = 2**24  # the most that is taken between two looks at the system
# torch's allocators, C++, the CUDA driver and its libraries each raise a RuntimeError of their own.
_FAILED_ALLOCATION = re.compile(
    r"out of memory|allocate memory|not enough memory|bad_alloc|_ALLOC(ATION)?_FAILED", re.I
)


class RamLimit:
    """Bounds the bytes that the process's sequences hold, running and kept together, until it is
    closed or dropped. Of several limits, the newest rules."""

    def __init__(self, size: int) -> None:
        self.size = size
        _limits[self] = None

    def close(self) -> None:
        _limits.pop(self, None)


class _Lease(weakref.ref[Any]):
    """Watches counted memory. Its callback is `list.append`, in which Ctrl-C cannot strike."""

    key: int
    size: int


_limits: "weakref.WeakKeyDictionary[RamLimit, None]" = weakref.WeakKeyDictionary()
_lock = threading.RLock()
_leases: dict[int, _Lease] = {}  # by the id of what they watch
_ended: list[_Lease] = []
_held = 0  # bytes, of all the leases
_unchecked = 0.0  # bytes that the last look found free, and that have not been asked for since
_untouched: "weakref.WeakSet[mmap.mmap]" = weakref.WeakSet()  # mappings not yet wholly in use


def check_ram(needed: int) -> None:
    """Raises MemoryError unless sequences may hold so many bytes more."""
    if needed > 0 and (limits := list(_limits)) and held_ram() + needed > limits[-1].size:
        raise MemoryError(
            f"the cache needs {shown_bytes(needed)} more RAM, and holds {shown_bytes(held_ram())} "
            f"of its limit of {shown_bytes(limits[-1].size)}; raise {setting('ram')}, or use a "
            "shorter context"
        )
    check_free_ram(needed)


def check_free_ram(needed: int) -> None:
    """The same for memory that is no sequence's, such as a CPU's pools: no limit applies."""
    global _unchecked
    with _lock:
        if needed <= _unchecked:
            _unchecked -= needed
            return
        available = available_ram()
        _unchecked = max(min(available - needed, _UNCHECKED_BYTES), 0)
    if needed > available:
        raise MemoryError(
            f"the cache needs {shown_bytes(needed)} more RAM and {shown_bytes(available)} is "
            "available; free some RAM, or use a shorter context"
        )


def mapped(size: int) -> mmap.mmap:
    """Checked and counted RAM that returns to the system when it is freed. The heap would keep
    it."""
    check_ram(size)
    try:
        memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise MemoryError(
            "the system gives the cache no more RAM; free some, or use a shorter context"
        ) from error
    with suppress(AttributeError, OSError):  # only Linux has it; a scan then misses the TLB less
        memory.madvise(mmap.MADV_HUGEPAGE)
    _untouched.add(memory)
    _lease(memory, size)
    return memory


def counted(tensor: "Tensor") -> "Tensor":
    """Counts a tensor that is in RAM against the limit, once, for as long as any view of it lives.
    Not for one that lies in `mapped` memory."""
    if tensor.is_cpu:
        storage = tensor.untyped_storage()
        _lease(storage, storage.nbytes())
    return tensor


def _lease(owner: object, size: int) -> None:
    global _held
    with _lock:
        held_ram()  # an ended lease may have had the same id
        if id(owner) not in _leases:
            lease = _Lease(owner, _ended.append)
            lease.key, lease.size = id(owner), size
            _leases[lease.key], _held = lease, _held + size


def held_ram() -> int:
    """The bytes that count against the limit."""
    global _held
    with _lock:
        while _ended:
            lease = _ended.pop()
            _held -= _leases.pop(lease.key).size
        return _held


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation failed, in RAM or on a device."""
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    if isinstance(error, OSError) and error.errno == errno.ENOMEM:
        return True
    if isinstance(error, RuntimeError) and _FAILED_ALLOCATION.search(str(error)):
        return True
    return error.__cause__ is not None and is_out_of_memory(error.__cause__)


def available_ram() -> float:
    """Bytes that the process may still take, within its cgroups' limits and its ulimits. Infinite
    where the system does not say."""
    if not (free := _numbers(_PROC / "meminfo", "MemAvailable:")):
        return math.inf
    physical = min([1024 * free[0], *_cgroup_room()]) - _promised()
    return max(min([physical, *_ulimit_room()]) - _RESERVE, 0)


def _cgroup_room() -> Iterator[int]:
    """Under Slurm or systemd the limit is on the process's own cgroup or one above it. In a
    container that path may not exist, and the root has the limit."""
    groups = re.findall(r"^\d+:(memory|):/(.*)", _text(_PROC / "self/cgroup"), re.MULTILINE)
    for controller, own in groups:
        limits, usage, reclaimable = _CGROUP_FILES[controller]
        for path in (Path(own), *Path(own).parents):
            folder = _CGROUP / controller / path
            if found := [limit for name in limits for limit in _numbers(folder / name)]:
                cached = sum(_numbers(folder / "memory.stat", reclaimable))
                yield min(found) - sum(_numbers(folder / usage)) + cached


def _ulimit_room() -> Iterator[int]:
    """These count a mapping whether or not it has been written."""
    for name, usage in _ULIMITS.items():
        for limit in _numbers(_PROC / "self/limits", f"Max {name}"):
            yield limit - process_bytes(usage)


def process_bytes(field: str) -> int:
    """A line of /proc/self/status, such as VmRSS."""
    return 1024 * sum(_numbers(_PROC / "self/status", f"{field}:"))


def _numbers(path: Path, label: str = "") -> list[int]:
    """Those that follow the label at the start of a line. "max" and "unlimited" are none."""
    return [int(each) for each in re.findall(rf"^{label}[ \t]*(\d+)", _text(path), re.MULTILINE)]


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""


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
