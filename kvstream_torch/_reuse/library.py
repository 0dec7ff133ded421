"""All that has been read: both tiers, and the way into and out of a cache."""

import warnings
from collections import defaultdict
from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from .._base.options import Options
from .._hf.cache import StreamingCache
from .._hf.saved import layer_devices
from .._hf.states import is_stateless, present_state, set_state, state_names
from . import files
from .disk import DiskTier
from .prefix import Checkpoint, Held, Match, matches
from .ram import RamTier
from .scope import Scope


class Library:
    def __init__(self, model: Any, options: Options, ram: RamTier, disk: DiskTier | None) -> None:
        self._model, self._options, self.ram, self.disk = model, options, ram, disk
        self._device = model.device

    @property
    def keeps(self) -> bool:
        return bool(self.ram.limit or (self.disk and self.disk.limit))

    def find(self, scope: Scope, tokens: np.ndarray) -> tuple[Match[Held] | None, int]:
        """The prefix that serves the most of these tokens, and the most that any one shares."""
        if self._device != self._model.device:  # the model has moved, and streams cannot follow
            self.ram.clear()
            self._device = self._model.device
        found = matches(self.ram.prefixes, scope, tokens)
        best = found[0] if found and found[0].reach else None
        shared = max((match.shared for match in found), default=0)
        if self.disk:
            stored, also = self.disk.fetch(scope, tokens, best.reach if best else 0, self._load)
            best, shared = stored or best, max(shared, also)
        return best, shared

    def fill(self, cache: StreamingCache, match: Match[Held]) -> None:
        """Makes an empty cache hold the matched tokens."""
        held, length, devices = match.prefix, match.reach, self._devices()
        for index, stream in cache.streams.items():
            stream._take(held.streams[index]._fork(length))
        for index, state in held.checkpoints.get(length, {}).items():
            set_state(cache.layers[index], state, length, devices[index])
        regime = held.scope.conditions["rotary"]
        cache._history.assume(length, torch.from_numpy(held.tokens), self._model.device, regime)

    def keep(
        self, cache: StreamingCache, scope: Scope, checkpoints: dict[int, Checkpoint] | None
    ) -> None:
        """Adds as much of a cache of one row as its ids determine. `checkpoints` are the earlier
        ones, or None for a model that needs none."""
        length = cache._reusable(scope.conditions["rotary"])
        if checkpoints is not None:
            checkpoints = {stop: state for stop, state in checkpoints.items() if stop <= length}
            if _is_whole(cache) and 0 < length == cache.get_seq_length():
                checkpoints[length] = checkpoints.get(length) or checkpoint(cache)
            length = max(checkpoints, default=0)
        if not length or (ids := cache._history.tokens(length)) is None:
            return
        tokens = ids[0].numpy().astype(np.int32)
        streams = {index: stream._fork(length) for index, stream in cache.streams.items()}
        stops = None if checkpoints is None else sorted(checkpoints)
        held = Held(scope, tokens, stops, streams, checkpoints or {})
        self.ram.add(held)
        if self.disk:
            self.disk.add(held)

    def clear(self) -> None:
        self.ram.clear()
        if self.disk:
            self.disk.clear()

    def _load(self, stored: files.Stored, stop: int) -> Held:
        streams = StreamingCache(self._model, **asdict(self._options)).streams
        return files.load(stored, stop, streams, self._devices())

    def _devices(self) -> dict[int, torch.device]:
        return defaultdict(lambda: self._model.device, layer_devices(self._model))


def check_reusable(cache: StreamingCache) -> None:
    """Refuses a kind of layer whose state is not known."""
    for layer in cache.layers:
        state_names(layer)
    if not (cache._attending and cache._holds_all_state):
        warnings.warn(
            "this model's prompts cannot be reused: it keeps state outside its cache, or has no "
            "attention layer; pass reuse_ram=0 and no reuse_dir",
            stacklevel=3,
        )


def needs_checkpoints(cache: StreamingCache) -> bool:
    return not all(map(is_stateless, cache.layers))


def checkpoint(cache: StreamingCache) -> Checkpoint:
    layers = enumerate(cache.layers)
    return {index: present_state(layer) for index, layer in layers if not is_stateless(layer)}


def _is_whole(cache: StreamingCache) -> bool:
    """A pass that is interrupted twice may leave the layers at different tokens."""
    try:
        cache._check_whole()
    except RuntimeError:
        return False
    return True
