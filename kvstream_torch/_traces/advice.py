"""Choosing a pool and a policy: sweeps over pool sizes, and the search for a hit rate."""

from typing import Any

import numpy as np

from .._base.advice import setting
from .._base.options import PAGES, Options
from .replayer import Replayer

HALF_LIVES = (4, 16, 64, 256, 1024)
_LOOK_BACK = 8  # sizes checked below a boundary, since a larger pool can miss slightly more


def miss_rates(replayer: Replayer) -> dict[str, Any]:
    """A sweep: the percent of lookups that miss, for each policy and size of pool."""
    if not replayer.lookups:
        raise ValueError("the trace has no calls to sweep; dump a run with a longer context")
    sizes = replayer.sizes
    variants: dict[str, tuple[str, int | None]] = {name: (name, None) for name in replayer.policies}
    variants |= {f"lrfu@{half_life}": ("lrfu", half_life) for half_life in HALF_LIVES}
    misses = {
        label: np.stack([replayer.run(name, slots, half_life)[:, 0] for slots in sizes])
        for label, (name, half_life) in variants.items()
    }
    layers, lookups = _layer_of_pools(replayer), np.diff(replayer.pools.page_bounds)

    def percent(counts: Any, pools: Any) -> Any:
        return np.round(100 * counts[..., pools].sum(-1) / lookups[pools].sum(), 2).tolist()

    return {
        "slots": sizes,
        "resident": [slots * replayer.page for slots in sizes],
        "compulsory_pct": percent(replayer.pools.unique, slice(None)),
        "miss_pct": {label: percent(counts, slice(None)) for label, counts in misses.items()},
        "clock_miss_pct_by_layer": {
            str(layer): percent(misses["clock"], layers == layer) for layer in np.unique(layers)
        },
    }


def _layer_of_pools(replayer: Replayer) -> Any:
    """Without a sidecar, a pool's number is taken for its layer."""
    pools = replayer.pools
    numbers = pools.words[pools.starts[pools.call_bounds[:-1]]].tolist()
    described = replayer.sidecar.pools if replayer.sidecar else []
    layers = {pool["pool"]: pool["layer"] for pool in described}
    return np.array([layers.get(number, number) for number in numbers])


def smallest_pool(replayer: Replayer, hit_pct: float) -> dict[str, Any]:
    """The smallest pool with which a live policy reaches this hit rate."""
    if not replayer.lookups:
        raise ValueError("the trace has no calls, so any pool will do; dump a longer context")
    allowed = replayer.lookups * (100 - hit_pct) / 100 + 1e-6
    if replayer.unique > allowed:
        ceiling = 1000 * (replayer.lookups - replayer.unique) // replayer.lookups / 10
        raise ValueError(
            f"no pool reaches {hit_pct:g}%: compulsory misses cap this trace at {ceiling}%; "
            f"lower {setting('target_hit')}, or dump a longer run"
        )
    default = Options()
    candidates = [("clock", None), ("lrfu", default.half_life)]
    candidates += [
        ("lrfu", half_life) for half_life in HALF_LIVES if half_life != default.half_life
    ]
    found = [(_search(replayer, *candidate, allowed), *candidate) for candidate in candidates]
    slots, policy, half_life = min(found, key=lambda entry: entry[0])
    flags = f"--kv-evict {policy} --kv-resident {slots * replayer.page}"
    if half_life not in (None, default.half_life):
        flags += f" --kv-half-life {half_life}"
    if replayer.page != default.page and replayer.page in PAGES:
        flags += f" --kv-page {replayer.page}"
    misses = replayer.misses(policy, slots, half_life)
    return {
        "flags": flags,
        "evict": policy,
        "half_life": half_life,
        "slots": slots,
        "resident": slots * replayer.page,
        "hit_pct": round(100 - 100 * misses / replayer.lookups, 1),
        "device_mib": round(slots * replayer.page_bytes * len(replayer.pools.unique) / 2**20, 1),
    }


def _search(replayer: Replayer, policy: str, half_life: float | None, allowed: float) -> int:
    def enough(slots: int) -> bool:
        return replayer.misses(policy, slots, half_life) <= allowed

    low, high = 0, replayer.most_pages
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if enough(middle) else (middle, high)
    while low > 0 and high - low <= _LOOK_BACK:
        high, low = low if enough(low) else high, low - 1
    return high
