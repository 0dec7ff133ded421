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
from .._hf.identity import Stamp
from .._hf.rotary import regime, rotating_as
from .call import PromptCall
from .library import Library, checkpoint, needs_checkpoints
from .prefix import CHECKPOINT_TOKENS, Checkpoint
from .scope import Scope, Scopes

_TURN_TOKENS = 16  # a chat template may rewrite this many at a prompt's end in the next turn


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
        self, model: Any, library: Library, scopes: Scopes, request: Request, chunk: int, given: int
    ) -> None:
        """`given` is the length of the caller's prompt; an assistant's draft follows it. With a
        `chunk` of 0 the prompt is left in one piece."""
        assert request.cache is not None
        self._model, self._library, self._scopes = model, library, scopes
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
        call, stamp = PromptCall(kwargs), Stamp(model)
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
        if tokens is not None and self._library.keeps:
            scope = self._scopes.of(stamp, regime(model, call.length), call.has_token_types)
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
                self._library.keep(self._cache, scope, self._checkpoints)
        except (MemoryError, torch.OutOfMemoryError) as error:  # the answer is worth more
            warnings.warn(f"this prompt is not kept: {error}; lower reuse_ram", stacklevel=2)

    def _resume(self, scope: Scope, stamp: Stamp, tokens: np.ndarray) -> set[int]:
        """Fills the cache. Returns the lengths at which to take checkpoints."""
        stateful = needs_checkpoints(self._cache)
        match, shared = self._library.find(scope, tokens)
        if match:
            self._library.fill(self._cache, match)
            self._cache._origin.mark(stamp)
            self._request.reused = match.reach
        self._scope = scope
        if not stateful:
            return set()
        self._checkpoints = {match.reach: match.prefix.checkpoints[match.reach]} if match else {}
        # Where this prompt leaves an earlier one, such as a document's end, others will too.
        grid = range(CHECKPOINT_TOKENS, len(tokens) + 1, CHECKPOINT_TOKENS)
        return {*grid, shared, len(tokens) - _TURN_TOKENS}

    def _take_checkpoint(self) -> None:
        assert self._checkpoints is not None
        self._checkpoints[int(self._cache.get_seq_length())] = checkpoint(self._cache)

    def _report(self, done: int) -> None:
        if self._request.on_chunk:
            self._request.on_chunk(done, self._request.prompt_tokens)
