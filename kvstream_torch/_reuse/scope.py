"""What, beside the tokens, must be equal for one request's keys and values to serve another."""

import hashlib
import json
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from .._base.options import Affects, Options
from .._hf.identity import difference


@dataclass(frozen=True)
class Scope:
    model: dict[str, Any]  # its identity
    conditions: dict[str, Any]
    tenant: str | None = None  # a hash. None for a prompt from a release that had no tenants
    inherits: bool = field(default=False, compare=False)  # whether such prompts serve it

    @property
    def served_by(self) -> list[str | None]:
        """The tenants whose prompts it may see."""
        return [self.tenant, None] if self.inherits else [self.tenant]

    def makes_keys_as(self, wanted: "Scope") -> bool:
        """The digest differs between releases of transformers, and the model need not."""
        if self.digest == wanted.digest:
            return True
        return self.conditions == wanted.conditions and difference(self.model, wanted.model) is None

    @cached_property
    def digest(self) -> bytes:
        parts = [self.model | {"name": None}, self.conditions, *filter(None, [self.tenant])]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).digest()


def hidden(tenant: str) -> str:
    """What stands for a tenant in a scope, and so in files."""
    return hashlib.sha256(b"kvstream tenant " + tenant.encode(errors="surrogatepass")).hexdigest()


def conditions_of(
    options: Options, device: torch.device, training: bool, regime: str, token_types: bool
) -> dict[str, Any]:
    casting = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return options.affecting(Affects.OUTPUT) | {
        "rotary": regime,
        "token_types": token_types,  # GPT-2 embeds even those that are all zero
        "autocast": str(torch.get_autocast_dtype(device.type)) if casting else None,
        "training": training,  # a router may then choose its experts otherwise
    }
