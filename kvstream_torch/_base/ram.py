"""How much RAM is left. The system grants more than it has, and kills the process on first use."""

import math
import re
from contextlib import suppress
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")
_CGROUP_FILES = (  # limit, usage and statistics, in version 2 and in version 1
    ("memory.max", "memory.current", "memory.stat"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat"),
)
_UNCHECKED_BYTES = 2**24  # too little to be worth a look


def available_ram() -> float:
    """Bytes, within a container's limit too. Infinite where the system does not say."""
    limits = [math.inf]
    with suppress(OSError):
        meminfo = Path("/proc/meminfo").read_text()
        limits += [1024 * int(kib) for kib in re.findall(r"MemAvailable:\s*(\d+)", meminfo)]
    for names in _CGROUP_FILES:
        with suppress(OSError, ValueError):  # "max" is no limit
            limit, usage, statistics = ((_CGROUP / name).read_text() for name in names)
            cached = re.findall(r"^(?:in)?active_file (\d+)", statistics, re.MULTILINE)
            limits.append(int(limit) - int(usage) + sum(map(int, cached)))
    return min(limits)


def check_ram(needed: int) -> None:
    if needed > _UNCHECKED_BYTES and needed > (available := available_ram()):
        raise MemoryError(
            f"the cache needs {needed / 2**30:.1f} GiB more RAM and {available / 2**30:.1f} GiB "
            "is available; use a shorter context or a smaller format such as q4"
        )
