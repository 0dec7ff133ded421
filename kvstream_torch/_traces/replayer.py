"""A trace with the settings of its pools, on which any policy runs at any size."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .._base.options import parse_number, parse_size
from ..kernels.cpu.vector_math import Array
from ..kernels.policy import gain_growth
from .custom import Factory, check_custom, run_custom
from .policies import POLICIES, Rules, run_policy
from .pools import group_by_pool, widest_call
from .trace import Trace

_SIZES = 10


class Replayer:
    def __init__(
        self,
        trace: Trace,
        policies: Mapping[str, Factory] | None = None,
        *,
        resident: int | str | None = None,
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

        self.custom = {} if policies is None else check_custom(policies)
        self.policies = (*POLICIES, *self.custom)
        self.sidecar = trace._sidecar
        self.page = parse_size("page", chosen(page, "page", 4))
        self.page_bytes = parse_size("bytes", chosen(bytes_per_page, "bytes_per_page", 4224))
        if resident is not None:
            if slots is not None:
                raise ValueError("resident and slots are both the pool's size; give only one")
            slots = -(-parse_size("resident", resident) // self.page)  # as the live pool rounds
        self.slots = parse_size("slots", chosen(slots, "slots", 8192))
        factor = parse_number("lambda", 0.5 if decay is None else decay, 0, 1)
        every = parse_size("decay-every", 64 if decay_every is None else decay_every)
        per_call = factor ** (1 / every)
        if self.sidecar and decay is None and decay_every is None:
            per_call = 0.5 ** (1 / self.sidecar.half_life)
        self._rules = Rules(
            growth=gain_growth(per_call),
            weighted_growth=gain_growth(factor),
            decay_every=every,
            reward=parse_number("gain", 1 if gain is None else gain, 0, 1e6),
            top_fraction=parse_number("top-frac", 0.9 if top_frac is None else top_frac, 0, 1),
        )
        self.pools = group_by_pool(trace)
        self.lookups, self.unique = len(self.pools.pages), int(self.pools.unique.sum())
        # In pages: the largest call, and all that the busiest pool is ever asked for.
        self.widest, self.most_pages = (
            widest_call(self.pools),
            int(self.pools.unique.max(initial=0)),
        )
        self.progress: Callable[[int], object] = lambda lookups: None  # since its last call
        self._counts: dict[tuple[str, int, float | None], Array] = {}
        if self.sidecar and self.sidecar.events:
            warnings.warn(
                f"the live run had {', '.join(self.sidecar.events)}, which a trace cannot express, "
                "so its own miss count may differ",
                stacklevel=3,
            )

    @property
    def sizes(self) -> list[int]:
        """Slots, from a pool as wide as the widest call to one that never evicts."""
        spaced = np.geomspace(self.widest, self.most_pages, _SIZES).tolist() if self.lookups else []
        return sorted({round(size) for size in spaced})

    def run(self, policy: str, slots: int, half_life: float | None = None) -> Array:
        """int64 [pools, 2]: misses and overflows."""
        if (key := (policy, slots, half_life)) not in self._counts:
            self._counts[key] = self._run(*key)
        return self._counts[key]

    def misses(self, policy: str, slots: int, half_life: float | None = None) -> int:
        return int(self.run(policy, slots, half_life)[:, 0].sum())

    def _run(self, policy: str, slots: int, half_life: float | None) -> Array:
        if policy in self.custom:
            return run_custom(self.pools, policy, self.custom[policy], slots, self.progress)
        rules = self._rules
        if half_life:
            rules = rules._replace(growth=gain_growth(0.5 ** (1 / half_life)))
        return run_policy(self.pools, policy, slots, rules, self.progress)
