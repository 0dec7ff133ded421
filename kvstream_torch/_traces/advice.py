"""Choosing a pool and a policy: sweeps over pool sizes, and the search for a hit rate."""

from typing import Any

import numpy as np

from .._base.options import PAGES, Options
from .policies import POLICIES
from .pools import widest_call
from .report import Replay

HALF_LIVES = (4, 16, 64, 256, 1024)
_SWEEP_SIZES = 10
_LOOK_BACK = 8  # sizes checked below a boundary, since a larger pool can miss slightly more


def sweep(replay: Replay) -> dict[str, Any]:
    """Miss rates in percent, from a pool as wide as the widest call to one that holds all."""
    if not replay.lookups:
        raise ValueError("the trace has no calls to sweep; dump a run with a longer context")
    smallest, largest = widest_call(replay.pools), int(replay.pools.unique.max())
    sizes = sorted({round(size) for size in np.geomspace(smallest, largest, _SWEEP_SIZES)})
    variants: dict[str, tuple[str, int | None]] = {name: (name, None) for name in POLICIES}
    variants |= {f"lrfu@{half_life}": ("lrfu", half_life) for half_life in HALF_LIVES}
    misses = {
        label: np.stack([replay.run(name, slots, half_life)[:, 0] for slots in sizes])
        for label, (name, half_life) in variants.items()
    }
    layers, lookups = _layer_of_pools(replay), np.diff(replay.pools.page_bounds)

    def percent(counts: Any, pools: Any) -> Any:
        return np.round(100 * counts[..., pools].sum(-1) / lookups[pools].sum(), 2).tolist()

    return {
        "slots": sizes,
        "resident": [slots * replay.page for slots in sizes],
        "compulsory_pct": percent(replay.pools.unique, slice(None)),
        "miss_pct": {label: percent(counts, slice(None)) for label, counts in misses.items()},
        "clock_miss_pct_by_layer": {
            str(layer): percent(misses["clock"], layers == layer) for layer in np.unique(layers)
        },
    }


def _layer_of_pools(replay: Replay) -> Any:
    """Without a sidecar, a pool's number is taken for its layer."""
    pools = replay.pools
    numbers = pools.words[pools.starts[pools.call_bounds[:-1]]].tolist()
    described = replay.sidecar.pools if replay.sidecar else []
    layers = {pool["pool"]: pool["layer"] for pool in described}
    return np.array([layers.get(number, number) for number in numbers])


def smallest_pool(replay: Replay, hit_pct: float) -> dict[str, Any]:
    """The smallest pool with which a live policy reaches this hit rate."""
    if not replay.lookups:
        raise ValueError("the trace has no calls, so any pool will do; dump a longer context")
    allowed = replay.lookups * (100 - hit_pct) / 100 + 1e-6
    if replay.unique > allowed:
        ceiling = 1000 * (replay.lookups - replay.unique) // replay.lookups / 10
        raise ValueError(
            f"no pool reaches {hit_pct:g}%: compulsory misses cap this trace at {ceiling}%; "
            "lower --target-hit, or dump a longer run"
        )
    default = Options()
    candidates = [("clock", None), ("lrfu", default.half_life)]
    candidates += [
        ("lrfu", half_life) for half_life in HALF_LIVES if half_life != default.half_life
    ]
    found = [(_search(replay, *candidate, allowed), *candidate) for candidate in candidates]
    slots, policy, half_life = min(found, key=lambda entry: entry[0])
    flags = f"--kv-evict {policy} --kv-resident {slots * replay.page}"
    if half_life not in (None, default.half_life):
        flags += f" --kv-half-life {half_life}"
    if replay.page != default.page and replay.page in PAGES:
        flags += f" --kv-page {replay.page}"
    misses = int(replay.run(policy, slots, half_life)[:, 0].sum())
    return {
        "flags": flags,
        "evict": policy,
        "half_life": half_life,
        "slots": slots,
        "resident": slots * replay.page,
        "hit_pct": round(100 - 100 * misses / replay.lookups, 1),
        "device_mib": round(slots * replay.page_bytes * len(replay.pools.unique) / 2**20, 1),
    }


def _search(replay: Replay, policy: str, half_life: float | None, allowed: float) -> int:
    def enough(slots: int) -> bool:
        return bool(replay.run(policy, slots, half_life)[:, 0].sum() <= allowed)

    low, high = 0, int(replay.pools.unique.max())
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if enough(middle) else (middle, high)
    while low > 0 and high - low <= _LOOK_BACK:
        high, low = low if enough(low) else high, low - 1
    return high
