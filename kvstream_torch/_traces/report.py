"""Replay's public function, whose result the command prints."""

from collections.abc import Mapping
from typing import Any

from .._base.files import StrPath
from .._base.options import parse_number
from .advice import miss_rates, smallest_pool
from .custom import Factory
from .replayer import Replayer
from .trace import Trace, read_trace
from .verdict import verdict


def replay(
    trace: Trace | StrPath,
    *,
    policies: Mapping[str, Factory] | None = None,
    sweep: bool = False,
    target_hit: float | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Counts each policy's misses on a trace or a trace file, as `kvstream replay --json` does.

    The settings are `resident` (cells in a pool) or `slots` (pages), `bytes_per_page`, `page`,
    `decay` (--lambda), `decay_every`, `gain` and `top_frac`. They default to the sidecar's values,
    and then to the command's. `sweep` adds the miss rates at ten sizes of pool, and `target_hit`
    the smallest pool that reaches this hit rate, in percent.

    `policies` adds your own, as {name: class}. Each pool makes one with its number of slots. It
    is told of every call by `observe(pages, weights)`. When a call needs slots, `evict(candidates,
    count)` returns `count` of the resident pages in `candidates`, the least recently used first.
    """
    trace = trace if isinstance(trace, Trace) else read_trace(trace)
    return report(Replayer(trace, policies, **settings), sweep, target_hit)


def report(replayer: Replayer, sweep: bool, target_hit: float | None) -> dict[str, Any]:
    slots = replayer.slots
    rows = {
        name: _row(replayer, *replayer.run(name, slots).sum(0).tolist())
        for name in replayer.policies
    }
    rows["compulsory"] = _row(replayer, replayer.unique, 0) | {"hit_pct": None}
    result = {
        "calls": len(replayer.pools.starts),
        "lookups": replayer.lookups,
        "unique": replayer.unique,
        "slots": slots,
        "resident": slots * replayer.page,
        "policies": rows,
        "verdict": verdict(replayer),
    }
    if target_hit is not None:
        result["target"] = smallest_pool(replayer, parse_number("target_hit", target_hit, 0, 100))
    if sweep:
        result["sweep"] = miss_rates(replayer)
    return result


def _row(replayer: Replayer, misses: int, overflows: int) -> dict[str, Any]:
    lookups = replayer.lookups
    return {
        "misses": misses,
        "hit_pct": round(100 * (lookups - misses) / lookups, 1) if lookups else None,
        "read_mib": round(misses * replayer.page_bytes / 2**20, 1),
        "over_compulsory": misses - replayer.unique,
        "overflows": overflows,
    }
