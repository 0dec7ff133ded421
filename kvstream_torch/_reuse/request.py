"""One call of `generate` under `enable`: resume, read the rest in chunks, and keep it all.

`generate` gets an empty cache, so it checks and prepares its arguments as it always does. Its first
forward call is then cut down to the prompt's last chunk, once the cache holds what comes before.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle
from transformers import StoppingCriteria

from .._hf.cache import StreamingCache
from .._hf.feeding import CACHE_KEYWORDS
from .._hf.identity import ModelState
from .._hf.rotary import regime, rotating_as
from .._hf.saved import layer_devices
from .._hf.states import is_stateless, present_state, set_state, state_names
from .call import PromptCall
from .library import Library
from .prefix import CHECKPOINT_TOKENS, Checkpoint
from .scope import Scope


@dataclass
class Request:
    """What a caller wants of a call of `generate`, and what came of it."""

    on_chunk: Callable[[int, int], object] | None = None  # (prompt tokens held, all of them)
    cache: StreamingCache | None = None
    prompt_tokens: int = 0  # of one row
    reused: int = 0


class Reader(StoppingCriteria):
    """It is a stopping criterion only so as to be called between steps; it never stops one."""

    def __init__(
        self, model: Any, library: Library, request: Request, chunk: int, given: int
    ) -> None:
        """`given` is the length of the caller's prompt; an assistant's draft follows it. With a
        `chunk` of 0 the prompt is left in one piece."""
        assert request.cache is not None
        self._model, self._library = model, library
        self._request, self._cache = request, request.cache
        self._chunk, self._given = chunk, given
        self._answering = False
        self._scope: Scope | None = None  # set while the cache holds something to keep
        self._checkpoints: dict[int, Checkpoint] | None = None

    def watching(self) -> RemovableHandle:
        """Waits for the first forward call. The handle is a context manager."""
        self._hook = self._model.register_forward_pre_hook(
            self._read_prompt, prepend=True, with_kwargs=True
        )
        return self._hook

    def _read_prompt(self, model: Any, args: Any, kwargs: dict[str, Any] | None = None) -> Any:
        # torch leaves `kwargs` out when another thread's call races with the hook's removal.
        if not kwargs or all(kwargs.get(name) is not self._cache for name in CACHE_KEYWORDS):
            return None
        self._hook.remove()
        call, stamp = PromptCall(kwargs), ModelState(model)
        self._request.prompt_tokens = self._given or call.length
        splits = self._chunk and call.can_split and not stamp.adapters_vary
        if not splits or self._cache.get_seq_length():  # prefix tuning fills it first
            self._report(0)
            return None

        wanted = kwargs.get("logits_to_keep")  # those tokens must stay in generate's own call
        last = min(self._request.prompt_tokens - 1, call.length - (wanted or 1))
        tokens = call.tokens()
        rows = call.rows if tokens is None else 1
        stops = set(range(self._chunk, last + 1, self._chunk))
        rotation = regime(model, call.length)
        if tokens is not None and (
            scope := self._library.scope(stamp, rotation, call.has_token_types)
        ):
            marks = self._resume(scope, stamp, tokens[:last])
        else:
            marks = set()
        if rows < call.rows and last:  # beams or samples of one prompt, which is read once
            stops.add(last)

        done = self._request.reused
        self._report(done)
        lean = {"logits_to_keep": 1} if "logits_to_keep" in kwargs else {}
        with rotating_as(model, call.length):
            for stop in sorted(stop for stop in stops | marks if stop > done):
                model(**call.part(done, stop, rows) | lean)
                if stop in marks:
                    self._take_checkpoint()
                self._report(done := stop)
        if rows < call.rows:
            self.keep()
            if done:
                self._cache.reorder_cache(torch.zeros(call.rows, dtype=torch.long))
        return args, call.part(done, call.length, call.rows)

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        length = int(self._cache.get_seq_length())
        if not self._answering and length >= self._request.prompt_tokens > 0:
            self._answering = True
            self._report(self._request.prompt_tokens)
        if self._scope and self._checkpoints is not None:
            newest = max(self._checkpoints, default=0)
            if length // CHECKPOINT_TOKENS > newest // CHECKPOINT_TOKENS:
                self._take_checkpoint()
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)

    def keep(self) -> None:
        """Adds what has been read to the library, however the request ended."""
        scope, self._scope = self._scope, None
        try:
            if scope:
                keep_cache(self._library, self._cache, scope, self._checkpoints)
        except (MemoryError, torch.OutOfMemoryError) as error:  # the answer is worth more
            warnings.warn(f"this prompt is not kept: {error}; lower reuse_ram", stacklevel=2)

    def _resume(self, scope: Scope, stamp: ModelState, tokens: np.ndarray) -> set[int]:
        """Fills the cache. Returns the lengths at which to take checkpoints."""
        cache, stateful, model = self._cache, needs_checkpoints(self._cache), self._model
        found = self._library.find(scope, tokens, stateful)
        if length := found.length:
            devices = layer_devices(model)
            for index, stream in cache.streams.items():
                stream._hold([found.snapshots[index]])
            for index, state in found.checkpoint.items():
                set_state(cache.layers[index], state, length, devices.get(index, model.device))
            ids = torch.from_numpy(tokens)
            cache._history.assume(length, ids, model.device, scope.conditions["rotary"])
            cache._origin.mark(stamp)
            self._request.reused = length
        self._scope = scope
        if stateful:
            self._checkpoints = {length: found.checkpoint} if length else {}
        return set(found.marks)

    def _take_checkpoint(self) -> None:
        assert self._checkpoints is not None
        self._checkpoints[int(self._cache.get_seq_length())] = checkpoint(self._cache)

    def _report(self, done: int) -> None:
        if self._request.on_chunk:
            self._request.on_chunk(done, self._request.prompt_tokens)


def keep_cache(
    library: Library, cache: StreamingCache, scope: Scope, checkpoints: dict[int, Checkpoint] | None
) -> None:
    """Adds as much of a cache of one row as its ids determine."""
    length = cache._reusable(scope.conditions["rotary"])
    if checkpoints is not None and _is_whole(cache) and 0 < length == cache.get_seq_length():
        checkpoints[length] = checkpoints.get(length) or checkpoint(cache)
    if length and (ids := cache._history.tokens(length)) is not None:
        snapshots = {index: stream._snapshots()[0] for index, stream in cache.streams.items()}
        library.keep(scope, ids[0].numpy(), snapshots, checkpoints)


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
