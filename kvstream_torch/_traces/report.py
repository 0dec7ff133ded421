"""Replay's public function, and the settings that it shares with the command."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

from .._base.files import StrPath
from .._base.options import parse_number, parse_size
from ..kernels.cpu.vector_math import Array
from ..kernels.policy import gain_growth
from .custom import Factory, check_custom, run_custom
from .policies import POLICIES, Rules, run_policy
from .pools import group_by_pool
from .trace import Trace, read_trace


def replay(
    trace: Trace | StrPath, *, policies: Mapping[str, Factory] | None = None, **settings: Any
) -> dict[str, Any]:
    """Counts each policy's misses on a trace or a trace file, as `kvstream replay --json` does.

    The settings are `slots`, `bytes_per_page`, `page`, `decay` (--lambda), `decay_every`, `gain`
    and `top_frac`. They default to the sidecar's values, and then to the command's.

    `policies` adds your own, as {name: class}. Each pool makes one with its number of slots. It
    is told of every call by `observe(pages, weights)`. When a call needs slots, `evict(candidates,
    count)` returns `count` of the resident pages in `candidates`, the least recently used first.
    """
    if policies is not None:
        check_custom(policies)
    trace = trace if isinstance(trace, Trace) else read_trace(trace)
    return Replay(trace, **settings).report(policies)


class Replay:
    def __init__(
        self,
        trace: Trace,
        slots: int | None = None,
        bytes_per_page: int | None = None,
        page: int | None = None,
        decay: float | None = None,
        decay_every: int | None = None,
        gain: float | None = None,
        top_frac: float | None = None,
    ) -> None:
        def chosen(given: Any, name: str, default: Any) -> Any:
            return getattr(trace._sidecar, name, default) if given is None else given

        self.sidecar = trace._sidecar
        self.slots = parse_size("slots", chosen(slots, "slots", 8192))
        self.page_bytes = parse_size("bytes", chosen(bytes_per_page, "bytes_per_page", 4224))
        self.page = parse_size("page", chosen(page, "page", 4))
        factor = parse_number("lambda", 0.5 if decay is None else decay, 0, 1)
        every = parse_size("decay-every", 64 if decay_every is None else decay_every)
        per_call = factor ** (1 / every)
        if self.sidecar and decay is None and decay_every is None:
            per_call = 0.5 ** (1 / self.sidecar.half_life)
        self.rules = Rules(
            growth=gain_growth(per_call),
            weighted_growth=gain_growth(factor),
            decay_every=every,
            reward=parse_number("gain", 1 if gain is None else gain, 0, 1e6),
            top_fraction=parse_number("top-frac", 0.9 if top_frac is None else top_frac, 0, 1),
        )
        self.pools = group_by_pool(trace)
        self.lookups, self.unique = len(self.pools.pages), int(self.pools.unique.sum())
        self.progress: Callable[[int], object] | None = None
        if self.sidecar and self.sidecar.events:
            warnings.warn(
                f"the live run had {', '.join(self.sidecar.events)}, which a trace cannot express, "
                "so its own miss count may differ",
                stacklevel=3,
            )

    def run(self, policy: str, slots: int, half_life: float | None = None) -> Array:
        """int64 [pools, 2]: misses and overflows."""
        rules = self.rules
        if half_life:
            rules = rules._replace(growth=gain_growth(0.5 ** (1 / half_life)))
        return run_policy(self.pools, policy, slots, rules, self.progress)

    def report(self, custom: Mapping[str, Factory] | None = None) -> dict[str, Any]:
        counts = {name: self.run(name, self.slots) for name in POLICIES}
        for name, factory in (custom or {}).items():
            counts[name] = run_custom(self.pools, name, factory, self.slots)
        rows = {name: self._row(*pools.sum(0).tolist()) for name, pools in counts.items()}
        rows["compulsory"] = self._row(self.unique, 0) | {"hit_pct": None}
        totals = {"calls": len(self.pools.starts), "lookups": self.lookups, "unique": self.unique}
        return totals | {"slots": self.slots, "policies": rows}

    def _row(self, misses: int, overflows: int) -> dict[str, Any]:
        hits = self.lookups - misses
        return {
            "misses": misses,
            "hit_pct": round(100 * hits / self.lookups, 1) if self.lookups else None,
            "read_mib": round(misses * self.page_bytes / 2**20, 1),
            "over_compulsory": misses - self.unique,
            "overflows": overflows,
        }
