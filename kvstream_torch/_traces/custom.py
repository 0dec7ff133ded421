"""Running a user's policy, a Python class, under the rules that the built-in ones keep."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..kernels.cpu.vector_math import Array
from .policies import POLICIES
from .pools import Pools

Factory = Callable[[int], Any]  # makes the policy of one pool, from its number of slots


def check_custom(policies: object) -> None:
    if not isinstance(policies, Mapping):
        raise ValueError("policies must map names to classes, such as {'fifo': Fifo}")
    for name, factory in policies.items():
        if name in (*POLICIES, "compulsory"):
            raise ValueError(f"{name!r} is a built-in row of the report; rename your policy")
        if not callable(factory):
            raise ValueError(f"policy {name!r} must be a class, since each pool needs its own")


def run_custom(pools: Pools, name: str, factory: Factory, slots: int) -> Array:
    """int64 [pools, 2]: misses and overflows."""
    counts = np.zeros((len(pools.unique), 2), np.int64)
    for pool, count in enumerate(counts):
        policy = factory(slots)
        if not all(callable(getattr(policy, method, None)) for method in ("observe", "evict")):
            raise ValueError(
                f"policy {name!r} needs observe(pages, weights) and evict(candidates, count)"
            )
        resident = np.empty(0, np.int32)  # the least recently used first
        for start in pools.starts[pools.call_bounds[pool] : pools.call_bounds[pool + 1]].tolist():
            pages, weights = pools.words[start + 2 :][: 2 * pools.words[start + 1]].reshape(2, -1)
            policy.observe(pages.copy(), weights.view(np.float32).copy())
            missed = np.flatnonzero(~np.isin(pages, resident, assume_unique=True))
            others = resident[~np.isin(resident, pages, assume_unique=True)]
            overflows = max(len(pages) - slots, 0)
            if (excess := min(len(others) + len(pages) - slots, len(others))) > 0:
                others = _survivors(name, others, policy.evict(others.copy(), excess), excess)
            resident = np.concatenate([others, np.delete(pages, missed[len(missed) - overflows :])])
            count += len(missed), overflows
    return counts


def _survivors(name: str, candidates: Array, victims: Any, count: int) -> Array:
    victims = list(victims) if np.iterable(victims) else []
    survivors = candidates[~np.isin(candidates, victims)]
    if len(victims) != count or len(survivors) != len(candidates) - count:
        raise ValueError(
            f"evict of policy {name!r} must return {count} distinct pages from its candidates; "
            f"it returned {len(victims)}, and {len(candidates) - len(survivors)} of them count"
        )
    return survivors
