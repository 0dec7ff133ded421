"""How a prompt is read: where it resumes, where its chunks end, and what is kept of it."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch

from .._hf.states import State
from .._reuse.library import Library
from .._reuse.prefix import CHECKPOINT_TOKENS
from .._reuse.scope import Scope
from .._stream.snapshot import Snapshot

Checkpoints = dict[int, dict[int, State]]  # by length and layer: sliding and recurrent states


class Resumption(NamedTuple):
    """The state of every layer after a prompt's first `length` tokens."""

    length: int = 0
    snapshots: Mapping[int, Snapshot] = {}  # they may hold more
    checkpoint: Mapping[int, State] = {}

    def cut_snapshots(self) -> dict[int, Snapshot]:
        return {index: snapshot.cut(self.length) for index, snapshot in self.snapshots.items()}


class CacheRow(Protocol):
    """Where one sequence's cache lives while it runs."""

    @property
    def length(self) -> int: ...

    def reusable(self, regime: str) -> int:
        """How many leading positions follow from their ids alone, under this rotation."""

    def snapshots(self) -> dict[int, Snapshot]: ...

    def checkpoint(self) -> dict[int, State]: ...


class ScopedLibrary(NamedTuple):
    """Where a prompt may resume from, and is kept."""

    library: Library
    scope: Scope
    regime: str

    def keep(
        self, row: CacheRow, tokens: Sequence[int] | np.ndarray, checkpoints: Checkpoints | None
    ) -> None:
        """`checkpoints` are the earlier ones, or None for a model that needs none."""
        if not (length := row.reusable(self.regime)):
            return
        try:
            if checkpoints is not None and length == row.length and length not in checkpoints:
                checkpoints = checkpoints | {length: row.checkpoint()}
            snapshots = row.snapshots()
        except (MemoryError, torch.OutOfMemoryError) as error:  # the answer is worth more
            return warnings.warn(f"this prompt is not kept: {error}", stacklevel=2)
        self.library.keep(self.scope, np.array(tokens[:length], np.int32), snapshots, checkpoints)


class Reading:
    """It calls no model: the runner and `enable` ask it what to read next, and tell it when they
    have. A `stateful` model has layers that cannot go back, and resumes only at checkpoints."""

    def __init__(
        self,
        source: ScopedLibrary | None,
        skippable: np.ndarray,
        stateful: bool,
        chunk: int,
        stops: Collection[int] = (),
    ) -> None:
        self._source, self._chunk, self.stops = source, chunk, set(stops)
        self._answer_from = len(skippable) + 1
        self._marks: set[int] = set()  # lengths at which to take a checkpoint
        self.checkpoints: Checkpoints | None = {} if stateful else None
        self._found = Resumption()
        if source:
            found = source.library.find(source.scope, skippable, stateful)
            self._found = Resumption(found.length, found.snapshots, found.checkpoint)
            self._marks = set(found.marks)

    def resumption(self) -> Resumption:
        """The longest that the library has. It is given once, so that nothing here holds it."""
        found, self._found = self._found, Resumption()
        return found

    def chunk_end(self, held: int, end: int) -> int:
        """Where the chunk that follows `held` tokens ends, at `end` or before."""
        return min([held + self._chunk, end, *(n for n in self.stops | self._marks if n > held)])

    def reached(self, row: CacheRow) -> None:
        """To be called whenever the row has moved on, in the prompt or in the answer."""
        if self._source and self.checkpoints is not None:
            length, newest = row.length, max([self._answer_from, *self.checkpoints])
            if length in self._marks or length // CHECKPOINT_TOKENS > newest // CHECKPOINT_TOKENS:
                self.checkpoints[length] = self.checkpoints.get(length) or row.checkpoint()

    def keep(self, row: CacheRow, tokens: Sequence[int] | np.ndarray) -> None:
        """Gives the library what the row holds of these tokens."""
        if self._source:
            self._source.keep(row, tokens, self.checkpoints)
