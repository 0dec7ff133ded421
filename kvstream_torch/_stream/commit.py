"""How a change to a cache is made all or nothing.

It first allocates and computes all that it needs, and leaves alone what can be seen. That gives a
`Change`, which only assigns and copies, and which `commit` sees through to its end.
"""

import traceback
from collections.abc import Callable, Iterable
from functools import wraps
from typing import ParamSpec, TypeVar

from torch import Tensor

Change = Callable[[], object]  # keeps no new memory, and is harmless if it runs again
Arguments, Result = ParamSpec("Arguments"), TypeVar("Result")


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
    for change in changes:
        change()


def assignment(owner: object, **values: object) -> Change:
    """Sets attributes. A tensor is written in place where it can be, so that a CUDA graph that
    holds its address stays valid."""

    def assign() -> None:
        for name, value in values.items():
            old = getattr(owner, name)
            if isinstance(old, Tensor) and isinstance(value, Tensor) and old.shape == value.shape:
                old.copy_(value)
            else:
                setattr(owner, name, value)

    return assign


def frees_on_failure(method: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For a method that takes much memory. A caller may try again while the traceback lives."""

    @wraps(method)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            return method(*args, **kwargs)
        except (MemoryError, RuntimeError) as error:  # the latter is torch's word for no memory
            traceback.clear_frames(error.__traceback__)  # their variables hold what was taken
            raise

    return wrapper


def require(holds: object, invariant: str) -> None:
    """For the parts' `check` methods."""
    if not holds:
        raise AssertionError(f"broken invariant: {invariant}")
