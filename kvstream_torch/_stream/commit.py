"""How an operation on a cache is made all or nothing.

It first allocates and computes all that it needs, and writes only where nothing is read, such as
past a row's length. That gives a list of `Change`s, which `commit` sees through to their end. A
method that only prepares is named by a noun: `truncation`, `reordering`.
"""

import traceback
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

Change = Callable[[], object]  # keeps no new memory, and is harmless if it runs again


def commit(changes: Iterable[Change]) -> None:
    """Makes all the changes. Ctrl-C, or an error that does not recur, is held back until then."""
    prepared = list(changes)
    try:
        _make(prepared)
    except BaseException:
        while True:
            try:
                _make(prepared)
                break
            except KeyboardInterrupt:
                pass  # the first one is on its way
        raise


def _make(changes: list[Change]) -> None:
    with torch.inference_mode():
        for change in changes:
            change()


def attempt(prepare: Callable[[], Iterable[Change]], *undo: Change) -> None:
    """Commits what `prepare` returns. If that raises, commits `undo` instead."""
    pending = list(undo)
    try:
        commit([pending.clear, *prepare()])
    except BaseException as error:
        commit(pending)
        if isinstance(error, MemoryError | RuntimeError):  # the latter is torch's word for it
            traceback.clear_frames(error.__traceback__)  # their variables hold what was taken
        raise


def assignment(owner: object, **values: Any) -> Change:
    """Sets attributes. A tensor is written in place where it can be, so that a CUDA graph that
    holds its address stays valid."""

    def assign() -> None:
        for name, value in values.items():
            old = getattr(owner, name)
            if not isinstance(value, Tensor) or old.shape != value.shape:
                setattr(owner, name, value)
            elif old is not value:
                old.copy_(value)

    return assign


def require(holds: object, invariant: str) -> None:
    """For the parts' `check` methods."""
    if not holds:
        raise AssertionError(f"broken invariant: {invariant}")
