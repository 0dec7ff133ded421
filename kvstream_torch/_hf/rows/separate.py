"""Sequences that take turns, each in a StreamingCache, for a model that cannot share a pass."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict, replace

import torch
from torch import Tensor

from ..._base.tensors import on_device
from ..._stream.snapshot import Snapshot
from ..._stream.stats import Stats, combined
from ..cache import StreamingCache
from ..identity import ModelState
from ..states import State
from .anatomy import Anatomy
from .base import Resumption, RowInput


class SeparateRows:
    pads = is_traced = False  # neither matters without drafts

    def __init__(self, anatomy: Anatomy, count: int, state: ModelState) -> None:
        self._model, self._traits, self._state = anatomy.model, anatomy.traits, state
        self._device = anatomy.device
        count = count if self._traits.cache_holds_all_state else 1
        self._caches = [
            StreamingCache(self._model, **asdict(anatomy.options)) for _ in range(count)
        ]
        self.source = self._caches[0]
        self._prompt_lengths: dict[int, int] = {}  # of the open rows
        self._lengths = [0] * count  # some caches do not count their tokens
        self._finished = Stats()

    @property
    def free(self) -> int:
        return len(self._caches) - len(self._prompt_lengths)

    @property
    def evicted(self) -> bool:
        return any(layer._evicted for cache in self._caches for layer in cache.streams.values())

    def widths(self, rows: int) -> Sequence[int]:
        return ()

    def open(self, tokens: Sequence[int], prompt_length: int, start: Resumption, room: int) -> int:
        """A StreamingCache takes the memory for a whole prompt in its first chunk."""
        row = min(set(range(len(self._caches))) - self._prompt_lengths.keys())
        if start.length:
            made_by = self._state, self._traits.regime(prompt_length)
            ids, contents = torch.tensor([tokens[: start.length]]), self._caches[row].contents
            contents.resume(ids, [start.cut_snapshots()], start.checkpoint, made_by)
        self._prompt_lengths[row], self._lengths[row] = prompt_length, start.length
        return row

    def reopen(self, row: int, prompt_length: int, length: int) -> None:
        self._caches[row].crop(length - self._lengths[row])
        self._prompt_lengths[row], self._lengths[row] = prompt_length, length

    def close(self, row: int) -> None:
        counted = replace(self._caches[row].stats(), host_bytes=0, device_bytes=0)
        self._finished = combined([self._finished, counted])
        self._caches[row].reset()
        del self._prompt_lengths[row]

    def run(self, inputs: Sequence[RowInput]) -> list[Tensor]:
        ((row, tokens, wanted, _),), traits = inputs, self._traits
        cache, start = self._caches[row], self._lengths[row]
        prompt_length = self._prompt_lengths[row]
        places = range(start, start + len(tokens))
        sent = on_device([list(tokens), list(places)], self._device, torch.int64)
        optional = {"position_ids": sent[1:], "logits_to_keep": max(wanted, 1)}
        kwargs = {name: value for name, value in optional.items() if name in traits.arguments}
        kwargs |= {"input_ids": sent[:1], traits.cache_keyword: cache, "use_cache": True}
        with cache.contents.reading(prompt_length) if start < prompt_length else nullcontext():
            logits = self._model(**kwargs).logits[0]
        return [logits[len(logits) - wanted :]]

    def keep(self, row: int, length: int) -> None:
        self._lengths[row] = length

    def holds(self, row: int, length: int) -> bool:
        try:
            return self._caches[row].contents.checked_length() == length
        except RuntimeError:  # a pass could not be undone
            return False

    def snapshots(self, row: int) -> dict[int, Snapshot]:
        return self._caches[row].contents.snapshots()[0]

    def checkpoint(self, row: int) -> dict[int, State]:
        return self._caches[row].contents.checkpoint()

    def capture_all(self, drafts: bool) -> None:
        """Its tensors change shape, so there is no graph."""

    def rest(self) -> None:
        """A row gives its memory back when it is closed."""

    def stats(self) -> Stats:
        return combined([self._finished, *(cache.stats() for cache in self._caches)])
