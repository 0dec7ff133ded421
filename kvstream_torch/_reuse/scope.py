"""What, beside the tokens, must be equal for one request's keys and values to serve another."""

import hashlib
import json
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from .._base.options import Affects, Options
from .._hf.identity import ModelState, difference, settings_difference
from .._saving.options import UNRECORDED

_REMEMBERED_STATES = 32  # adapters that can take turns with no new pass over the weights
# Keys that release 0.2 made under one of its defaults also serve today's default for that option.
_DEFAULTS_OF_0_2 = {
    "budget": 8192,
    "stickiness": 4.0,
    "prefill": "sparse",
    "threshold": 2e-4,
    "scan": "shortlist",
    "tail": "drop",
}


@dataclass(frozen=True, eq=False)
class Scope:
    model: dict[str, Any]  # its identity
    conditions: dict[str, Any]
    from_version_2: bool = False  # which records no plain attributes, nor buffers
    edited: bool = False  # those have changed since `enable`, so version 2 cannot be trusted

    def serves(self, wanted: "Scope") -> bool:
        """The digest differs between releases of transformers, and the model need not."""
        if self.digest == wanted.digest:
            return True
        if self.from_version_2:
            alike = not wanted.edited and serves_as_in_0_2(self.conditions, wanted.conditions)
        else:
            alike = self.conditions == wanted.conditions
        return alike and difference(self.model, wanted.model) is None

    @cached_property
    def digest(self) -> bytes:
        parts = [self.model | {"name": None}, self.conditions]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).digest()


def serves_as_in_0_2(made: Mapping[str, Any], wanted: Mapping[str, Any]) -> bool:
    def by_default(name: str, value: Any) -> bool:
        return (name, value) in _DEFAULTS_OF_0_2.items() and wanted[name] == getattr(Options, name)

    return all(
        name in wanted and (value == wanted[name] or by_default(name, value))
        for name, value in (UNRECORDED | dict(made)).items()
    )


class Scopes:
    """Reads the weights once for each state of the model, and not for each request."""

    def __init__(self, model: Any, options: Options) -> None:
        self._model, self._options = model, options.affecting(Affects.OUTPUT)
        self._known: deque[tuple[ModelState, dict[str, Any]]] = deque(maxlen=_REMEMBERED_STATES)
        self._first = self._identity(ModelState(model))

    def of(self, state: ModelState, regime: str, token_types: bool) -> Scope:
        device = self._model.device.type
        casting = device != "meta" and torch.is_autocast_enabled(device)
        conditions = {
            "rotary": regime,
            "token_types": token_types,  # GPT-2 embeds even those that are all zero
            "autocast": str(torch.get_autocast_dtype(device)) if casting else None,
            "training": state.training,  # a router may then choose its experts otherwise
        }
        identity = self._identity(state)
        edited = identity is not self._first and bool(settings_difference(self._first, identity))
        return Scope(identity, self._options | conditions, edited=edited)

    def clear(self) -> None:
        self._known.clear()

    def _identity(self, state: ModelState) -> dict[str, Any]:
        for known, identity in self._known:
            if state.same(known):
                return identity
        identity = state.identity(self._model)
        self._known.appendleft((state, identity))
        return identity
