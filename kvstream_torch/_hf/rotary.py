"""Rotary embeddings that depend on how long the sequence is.

LongRoPE switches its frequencies past one length, and dynamic NTK changes them at every length
past one. transformers goes by the last position of each call, so the chunks of a prompt would
otherwise be rotated in different ways.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .support import text_config

_pinned = threading.local()


class Switch(NamedTuple):
    after: int  # the longest sequence that is rotated in the original way
    keeps_changing: bool


def switches(model: Any) -> list[Switch]:
    config = text_config(model)
    rope = getattr(config, "rope_parameters", None) or {}
    found = []
    for part in [each for each in rope.values() if isinstance(each, dict)] or [rope]:
        kind = part.get("rope_type") or "default"
        if "dynamic" in kind:
            found.append(Switch(config.max_position_embeddings, True))
        if kind == "longrope" or (kind != "default" and "long_mscale" in part):  # PhiMoE's scale
            found.append(Switch(part["original_max_position_embeddings"], False))
    return found


def regime(model: Any, total: int) -> str:
    """Names the rotation of a prompt of `total` tokens. Keys hold only under the same name."""
    return regime_at(switches(model), total)


def regime_at(switches: list[Switch], total: int) -> str:
    passed = [switch for switch in switches if total > switch.after]
    return ", ".join(f"at {total}" if s.keeps_changing else f"past {s.after}" for s in passed)


def pinned_total() -> int:
    """The length that this thread's calls are rotated for, or 0."""
    return getattr(_pinned, "total", 0)


@contextmanager
def rotating_as(model: Any, total: int) -> Iterator[None]:
    """Makes this thread's calls rotate as they would within one call of `total` tokens.

    Each rotary module is shown the prompt's last position too, and that row is then dropped.
    """
    if not regime(model, total) or pinned_total() == total:
        yield
        return
    thread = threading.get_ident()

    def widen(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if threading.get_ident() != thread:
            return None
        named = "position_ids" in kwargs
        positions = kwargs["position_ids"] if named else args[1]
        positions = torch.nn.functional.pad(positions, (0, 1), value=total - 1)
        if named:
            return args, kwargs | {"position_ids": positions}
        return (args[0], positions, *args[2:]), kwargs

    def narrow(module: Any, args: Any, tables: Tensor | tuple[Tensor, ...]) -> Any:
        if threading.get_ident() != thread:
            return None
        if isinstance(tables, Tensor):
            return tables[..., :-1, :]
        return tuple(table[..., :-1, :] for table in tables)

    config = text_config(model)
    with ExitStack() as undo:
        undo.callback(setattr, _pinned, "total", pinned_total())
        _pinned.total = total
        for module in model.modules():
            if hasattr(module, "rope_type") and getattr(module, "config", None) is config:
                undo.enter_context(module.register_forward_pre_hook(widen, with_kwargs=True))
                undo.enter_context(module.register_forward_hook(narrow))
        yield
