"""The two homes of running sequences: one cache for all, or a StreamingCache for each."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._base.tensors import on_device
from .._hf.cache import StreamingCache
from .._hf.contents import Contents
from .._hf.identity import ModelState
from .._hf.shared import RowTokens, SharedModel, SharedPasses
from .._hf.states import State
from .._hf.step_graph import StepGraph
from .._stream.packed import PackedCache
from .._stream.snapshot import Snapshot
from .._stream.stats import Stats, combined
from .reading import Resumption


class Portion(NamedTuple):
    """One sequence's part in a pass."""

    row: Any
    start: int  # the tokens that the row holds
    tokens: Sequence[int]
    logits: int  # of how many of the last tokens
    prompt_length: int


class PackedRow(NamedTuple):
    cache: PackedCache
    number: int

    @property
    def length(self) -> int:
        return self.cache.length(self.number)

    def reusable(self, regime: str) -> int:
        return self.length

    def snapshots(self) -> dict[int, Snapshot]:
        return self.cache.snapshot(self.number)

    def checkpoint(self) -> dict[int, State]:
        return {}


class CacheRow(NamedTuple):
    """A StreamingCache of one sequence."""

    cache: StreamingCache

    @property
    def length(self) -> int:
        return self.cache.contents.length

    def reusable(self, regime: str) -> int:
        try:
            self.cache.contents.checked_length()
        except RuntimeError:  # a pass could not be undone
            return 0
        return self.cache.contents.reusable(regime)

    def snapshots(self) -> dict[int, Snapshot]:
        return self.cache.contents.snapshots()[0]

    def checkpoint(self) -> dict[int, State]:
        return self.cache.contents.checkpoint()

    def resume(
        self, prompt: Sequence[int] | np.ndarray, start: Resumption, state: ModelState
    ) -> None:
        contents, ids = self.cache.contents, torch.as_tensor(prompt[: start.length])[None]
        made_by = state, contents.traits.regime(len(prompt))
        contents.resume(ids, [start.cut_snapshots()], start.checkpoint, made_by)


class SharedRows:
    """Any of its sequences can share a pass."""

    why_turns = None

    def __init__(self, shared: SharedModel, count: int, longest: int | None) -> None:
        self._passes = SharedPasses(shared, count, longest)
        self._cache = self._passes.cache

    @property
    def free(self) -> int:
        return self._cache.free_rows

    def open(self, prompt: Sequence[int], start: Resumption, room: int) -> PackedRow:
        """Takes the memory for `room` tokens, or raises and takes nothing."""
        number = self._cache.admit(len(prompt), start.cut_snapshots())
        try:
            self._cache.reserve(number, room)
        except BaseException:
            self._cache.release(number)
            raise
        return PackedRow(self._cache, number)

    def close(self, row: PackedRow) -> None:
        self._cache.release(row.number)

    def run(self, pieces: Sequence[Portion]) -> list[Tensor]:
        return self._passes.run(
            [RowTokens(each.row.number, each.tokens, each.logits) for each in pieces]
        )

    def warm_up(self) -> None:
        self._passes.capture_all()

    def rest(self) -> None:
        self._cache.trim()

    def stats(self) -> Stats:
        return self._cache.stats()


class SeparateRows:
    """Its sequences take turns. A `resident` cache is its only row, and keeps its tokens from one
    sequence to the next, so that the caller can save it, dump it and ask for its statistics."""

    def __init__(
        self,
        kind: Contents,
        state: ModelState,
        count: int,
        why_turns: str,
        resident: StreamingCache | None = None,
    ) -> None:
        model = self._model = kind.origin.model
        self._options, self._traits, self._state = kind.options, kind.traits, state
        self._resident, self.why_turns = resident, why_turns
        self._idle = [StepGraph(model) for _ in range(count)]
        self._open: dict[int, tuple[StreamingCache, StepGraph]] = {}  # by the cache's id
        self._finished = Stats()

    @property
    def free(self) -> int:
        return len(self._idle)

    def open(self, prompt: Sequence[int], start: Resumption, room: int) -> CacheRow:
        """A StreamingCache takes the memory for a whole prompt in its first chunk."""
        cache = self._resident
        if cache is None:
            cache = StreamingCache(self._model, **asdict(self._options))
        row, graph = CacheRow(cache), self._idle[-1]
        if start.length > cache.keep_prefix(prompt):
            row.resume(prompt, start, self._state)
        if room > len(prompt):
            graph.lend(cache.contents, self._state, batch=1)
        self._open[id(cache)] = cache, self._idle.pop()
        return row

    def close(self, row: CacheRow) -> None:
        cache, graph = self._open.pop(id(row.cache))
        self._idle.append(graph)
        if cache is not self._resident:
            counted = replace(cache.stats(), host_bytes=0, device_bytes=0)
            self._finished = combined([self._finished, counted])
            graph.take_back()
            cache.reset()  # now, though a traceback may still refer to it

    def run(self, pieces: Sequence[Portion]) -> list[Tensor]:
        ((row, start, tokens, wanted, prompt_length),) = pieces
        (cache, graph), traits = self._open[id(row.cache)], self._traits
        places = range(start, start + len(tokens))
        inputs = on_device([list(tokens), list(places)], self._model.device, torch.int64)
        optional = {"position_ids": inputs[1:], "logits_to_keep": max(wanted, 1)}
        kwargs = {name: value for name, value in optional.items() if name in traits.arguments}
        kwargs |= {"input_ids": inputs[:1], traits.cache_keyword: cache, "use_cache": True}
        with cache.contents.reading(prompt_length) if start < prompt_length else nullcontext():
            logits = graph.run(self._model, kwargs).logits[0]
        return [logits[len(logits) - wanted :]]

    def warm_up(self) -> None:
        """Each row captures its graph in its first answer."""

    def rest(self) -> None:
        pass

    def stats(self) -> Stats:
        return combined([self._finished, *(cache.stats() for cache, _ in self._open.values())])


def rows_for(
    kind: Contents, state: ModelState, count: int, longest: int | None = None
) -> SharedRows | SeparateRows:
    """`kind` is the contents of any StreamingCache with the right model and options."""
    shared = SharedModel(kind.origin.model, kind)
    if not shared.fault:
        return SharedRows(shared, count, longest)
    count = count if kind.traits.cache_holds_all_state else 1
    return SeparateRows(kind, state, count, shared.fault)
