"""How an operation on a cache is made all or nothing."""

import traceback
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor


class Journal:
    """An operation notes how to undo each change before it makes it, and commits by forgetting
    the notes. So Ctrl-C or a failed allocation may strike at any line.

    An undo must be harmless if its change never happened, and if it runs twice.
    """

    def __init__(self) -> None:
        self.undos: list[tuple[Any, ...]] = []  # a function, then its arguments
        self._outer: Journal | None = None  # takes over the notes while it runs

    @classmethod
    def span(cls, journals: Iterable["Journal"], operation: Callable[["Journal"], None]) -> None:
        """Makes one operation of all that `operation` runs in these journals."""
        outer = cls()
        for journal in journals:
            journal._outer = outer

        def noted() -> None:
            outer.on_failure(lambda: None)  # a journal with notes is running
            operation(outer)

        outer.run(noted)

    def run(self, operation: Callable[..., None], *args: Any) -> None:
        if self.undos:
            raise RuntimeError(
                "the cache is in the middle of another call: neither a select hook nor a second "
                "thread may change it. If an earlier call could not be undone, reset() the cache"
            )
        try:
            operation(*args)
            if self._outer and self._outer.undos:
                self._outer.undos += self.undos
            self.undos.clear()
        except BaseException as error:
            self.undo()
            if isinstance(error, MemoryError | RuntimeError):  # torch's word for no memory
                traceback.clear_frames(error.__traceback__)  # their variables hold what was taken
            raise

    def undo(self) -> None:
        """Plays the notes backwards. A second Ctrl-C does not stop it."""
        while self.undos:
            try:  # noqa: SIM105 (Ctrl-C could strike inside `suppress` itself)
                self._play_back()
            except KeyboardInterrupt:
                pass  # the first error is on its way

    @torch.inference_mode()
    def _play_back(self) -> None:
        while self.undos:
            undo, *arguments = self.undos[-1]
            undo(*arguments)
            self.undos.pop()

    def on_failure(self, *undo: Any) -> None:
        """Takes a function and its arguments."""
        self.undos.append(undo)

    def put(self, items: list[Any], index: int, value: object) -> None:
        """Sets one row's item. Its cost does not depend on the other rows."""
        self.on_failure(items.__setitem__, index, items[index])
        items[index] = value

    def keep_attributes(self, *owners: object) -> None:
        """Their attributes may now be replaced. A list or a dict may not be changed in place."""
        for owner in owners:
            self.on_failure(_set_attributes, owner, dict(vars(owner)))

    def keep_contents(self, *tensors: Tensor) -> None:
        """The tensors, which may be views, may now be overwritten."""
        for tensor in tensors:
            self.on_failure(tensor.copy_, tensor.clone())


def _set_attributes(owner: object, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(owner, name, value)


def require(holds: object, invariant: str) -> None:
    """For the parts' `check` methods."""
    if not holds:
        raise AssertionError(f"broken invariant: {invariant}")
