"""Rotary embeddings that depend on how long the sequence is.

LongRoPE changes its frequencies past one length, and dynamic NTK at every length past one.
transformers goes by the last position of each call, so the chunks of a prompt would be rotated in
different ways. A chunk's `position_ids` therefore carry the whole prompt's length with them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor


class RotaryChange(NamedTuple):
    after: int  # the longest sequence that is rotated in the original way
    keeps_changing: bool


def rotary_changes(model: Any) -> tuple[RotaryChange, ...]:
    config = model.config.get_text_config(decoder=True)
    rope = getattr(config, "rope_parameters", None) or {}
    found = []
    for part in [each for each in rope.values() if isinstance(each, dict)] or [rope]:
        kind = part.get("rope_type") or "default"
        if "dynamic" in kind:
            found.append(RotaryChange(config.max_position_embeddings, True))
        if kind == "longrope" or (kind != "default" and "long_mscale" in part):  # PhiMoE's scale
            found.append(RotaryChange(part["original_max_position_embeddings"], False))
    return tuple(found)


def regime(model: Any, total: int) -> str:
    """Names the rotation of a prompt of `total` tokens. Keys hold only under the same name."""
    return regime_at(rotary_changes(model), total)


def regime_at(changes: Sequence[RotaryChange], total: int) -> str:
    passed = [change for change in changes if total > change.after]
    return ", ".join(f"at {total}" if c.keeps_changing else f"past {c.after}" for c in passed)


@dataclass
class WholeLength:
    """Travels on a chunk's `position_ids`."""

    total: int
    heeded: bool = False

    def check(self) -> None:
        if not self.heeded:
            raise ValueError(
                "this model's rotation depends on the prompt's length, and it does not pass "
                "position_ids straight to its rotary embedding; read the prompt in one chunk"
            )


@torch.compiler.disable
def rotate_as(total: int, kwargs: dict[str, Any], start: int, inputs: Tensor) -> WholeLength:
    """Changes a call's `kwargs`, so that its `inputs` [batch, tokens, ...], which follow `start`
    others, rotate as they would within one call of `total` tokens."""
    if (given := kwargs.get("position_ids")) is None:
        given = torch.arange(start, start + inputs.shape[1], device=inputs.device)[None]
    positions = kwargs["position_ids"] = given.clone()
    positions.kvstream_whole = whole = WholeLength(total)  # type: ignore[union-attr]
    return whole


def rotary_classes(model: Any) -> set[type]:
    """Those that need `call_rotary` around them."""
    if not rotary_changes(model):
        return set()
    return {type(part) for part in model.modules() if hasattr(part, "rope_type")}


def call_rotary(own: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Shows the module the prompt's last position too, and drops that row from its tables."""
    named = "position_ids" in kwargs or len(args) < 2
    positions: Any = kwargs.get("position_ids") if named else args[1]
    if (whole := getattr(positions, "kvstream_whole", None)) is None:
        return own(module, *args, **kwargs)
    whole.heeded = True
    positions = torch.nn.functional.pad(positions, (0, 1), value=whole.total - 1)
    if named:
        tables = own(module, *args, **kwargs | {"position_ids": positions})
    else:
        tables = own(module, args[0], positions, *args[2:], **kwargs)
    if isinstance(tables, Tensor):
        return tables[..., :-1, :]
    return tuple(table[..., :-1, :] for table in tables)
