"""What, beside the tokens, must be equal for one request's keys and values to serve another."""

import hashlib
import json
from collections import deque
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import torch

from .._base.options import Options
from .._hf.identity import Stamp, difference

_SPEED_ONLY = ("resident", "evict", "half_life", "backend")  # every other option shapes the keys
_REMEMBERED_STAMPS = 32  # adapters that can take turns with no new pass over the weights


@dataclass(frozen=True, eq=False)
class Scope:
    model: dict[str, Any]  # its identity
    conditions: dict[str, Any]

    def matches(self, other: "Scope") -> bool:
        """The digest differs between releases of transformers, and the model need not."""
        return self.digest == other.digest or (
            self.conditions == other.conditions and difference(other.model, self.model) is None
        )

    @cached_property
    def digest(self) -> bytes:
        parts = [self.model | {"name": None}, self.conditions]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).digest()


class Scopes:
    """Reads the weights once for each state of the model, and not for each request."""

    def __init__(self, model: Any, options: Options) -> None:
        self._model = model
        self._options = {k: v for k, v in asdict(options).items() if k not in _SPEED_ONLY}
        self._known: deque[tuple[Stamp, dict[str, Any]]] = deque(maxlen=_REMEMBERED_STAMPS)

    def identity(self, stamp: Stamp) -> dict[str, Any]:
        for known, identity in self._known:
            if stamp.same(known):
                return identity
        identity = stamp.identity(self._model)
        self._known.appendleft((stamp, identity))
        return identity

    def clear(self) -> None:
        self._known.clear()

    def of(self, stamp: Stamp, regime: str, token_types: bool = False) -> Scope:
        device = self._model.device.type
        casting = device != "meta" and torch.is_autocast_enabled(device)
        conditions = {
            "rotary": regime,
            "token_types": token_types,  # GPT-2 embeds even those that are all zero
            "autocast": str(torch.get_autocast_dtype(device)) if casting else None,
        }
        return Scope(self.identity(stamp), self._options | conditions)
