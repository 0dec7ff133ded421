"""What a stream has done, and what it holds."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Stats:
    lookups: int = 0  # pages asked of the pools
    misses: int = 0  # of those, pages read from RAM
    overflows: int = 0  # of the misses, pages that found no slot
    hit_rate: float = 0.0  # 0 to 1; 0 before the first lookup
    bytes_read: int = 0
    host_bytes: int = 0  # the store
    device_bytes: int = 0  # pools, sketch, window, maps and scratch
    coverage: float | None = None  # the share of attention mass selected, as the sketch sees it


def hit_rate(lookups: int, misses: int) -> float:
    return 1 - misses / lookups if lookups else 0.0


def combined(layers: Iterable[Stats]) -> Stats:
    parts = list(layers)
    names = ("lookups", "misses", "overflows", "bytes_read", "host_bytes", "device_bytes")
    sums = {name: sum(getattr(part, name) for part in parts) for name in names}
    shares = [part.coverage for part in parts if part.coverage is not None]
    return Stats(
        **sums,
        hit_rate=hit_rate(sums["lookups"], sums["misses"]),
        coverage=sum(shares) / len(shares) if shares else None,
    )
