"""Running a user's policy, a Python class, under the rules that the built-in ones keep."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..kernels.cpu.vector_math import Array
from .policies import POLICIES
from .pools import Pools

Factory = Callable[[int], Any]  # makes the policy of one pool, from its number of slots


def check_custom(policies: object) -> dict[str, Factory]:
    if not isinstance(policies, Mapping):
        raise ValueError("policies must map names to classes, such as {'fifo': Fifo}")
    for name, factory in policies.items():
        if name in (*POLICIES, "compulsory") or str(name).startswith("lrfu@"):
            raise ValueError(f"{name!r} is a built-in row of the report; rename your policy")
        if not callable(factory):
            raise ValueError(f"policy {name!r} must be a class, since each pool needs its own")
    return dict(policies)


def run_custom(
    pools: Pools, name: str, factory: Factory, slots: int, progress: Callable[[int], object]
) -> Array:
    """int64 [pools, 2]: misses and overflows."""
    counts = np.zeros((len(pools.unique), 2), np.int64)
    for pool, count in enumerate(counts):
        policy = _make(name, factory, slots)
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
        progress(int(pools.page_bounds[pool + 1] - pools.page_bounds[pool]))
    return counts


def _make(name: str, factory: Factory, slots: int) -> Any:
    if _takes(factory, 1):
        policy = factory(slots)
        if all(_takes(getattr(policy, method, None), 2) for method in ("observe", "evict")):
            return policy
    raise ValueError(
        f"policy {name!r} needs __init__(self, slots), observe(self, pages, weights) and "
        "evict(self, candidates, count)"
    )


def _takes(function: Any, arguments: int) -> bool:
    try:
        inspect.signature(function).bind(*range(arguments))
    except TypeError:
        return False
    except ValueError:  # compiled code may not say
        pass
    return True


def _survivors(name: str, candidates: Array, victims: Any, count: int) -> Array:
    victims = list(victims) if np.iterable(victims) else []
    survivors = candidates[~np.isin(candidates, victims)]
    if len(victims) != count or len(survivors) != len(candidates) - count:
        raise ValueError(
            f"evict of policy {name!r} must return {count} distinct pages from its candidates; "
            f"it returned {len(victims)}, and {len(candidates) - len(survivors)} of them count"
        )
    return survivors
