"""The calls of the model in one `generate` under `enable`.

`generate` gets an empty cache, so it checks and prepares its arguments as it always does, and
chooses the tokens. Its calls then go one of three ways:

- Greedy and sampled decoding run wholly in the engine. The cache is filled at the end, if the
  caller can see it.
- Beams and assistants work on the cache itself. The engine reads their prompts, and hands over.
- What the ids alone do not describe, such as embeddings, is read into the cache in chunks.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers.modeling_outputs import CausalLMOutputWithPast

from .._hf.cache import StreamingCache
from .._hf.contents import Forward
from .._hf.generation import rotated_length
from .._hf.graphs import warn_eager
from .._hf.rows.anatomy import Anatomy
from .._hf.rows.moving import fill
from .._stream.stats import Stats
from .engine import Engine
from .engines import Engines
from .generation import Generation
from .prompt_call import PromptCall

_MOST_READERS = 32  # rows for the prompts of a batch that is handed over
_MOST_ANSWER = 2**16  # tokens that the engine makes room for. A longer answer is handed over


@dataclass
class GenerateRequest:
    """What a caller wants of a call of `generate`, and what came of it. The counts are sums over
    the caller's rows, without padding."""

    on_chunk: Callable[[int, int], object] | None = None  # (prompt tokens held, all of them)
    cache: StreamingCache | None = None
    is_given: bool = False  # the caller brought that cache, and so wants it to be used
    prompt_tokens: int = 0
    reused: int = 0


class Driver:
    def __init__(self, request: GenerateRequest, engines: Engines, given: tuple[int, int]) -> None:
        """`given` is the shape of the caller's prompt, or zeros. `generate` repeats its rows for
        beams and samples, and an assistant's draft follows its tokens."""
        assert request.cache is not None
        self._request, self._cache, self._contents = request, request.cache, request.cache.contents
        self._engines, self._given = engines, given
        self._longest = 0  # of the sequences, if only steps will follow the prompt
        self._call: PromptCall | None = None
        self._engine: Engine | None = None  # while it holds the sequences
        self._generations: list[Generation] = []
        self.regime: str | None = None  # of the cache's sequences, if they are worth keeping

    def expect_steps(self, longest: int) -> None:
        """`generate` will only add a token to each row, up to this length."""
        # On Apple's GPUs it runs a step ahead, and takes that back from the cache.
        if not self._request.is_given and self._contents.origin.model.device.type != "mps":
            self._longest = longest

    def __call__(self, forward: Forward, kwargs: dict[str, Any]) -> Any:
        if self._call is None:
            self._call = PromptCall(kwargs)
            return self._read_prompt(forward, self._call)
        first = self._generations[0] if self._engine else None
        if self._engine and first and len(first.tokens) < first.max_tokens:
            tokens = kwargs["input_ids"][:, 0].tolist()
            self._engine.follow(dict(zip(self._generations, tokens, strict=True)))
            return self._logits(self._engine)
        if self._engine:
            self._warn_eager(f"its answer is longer than {_MOST_ANSWER:,} tokens")
            self._leave_engine(fills=True)
            self.regime = ""
        return forward(**kwargs)

    def finish(self, fills: bool) -> Stats:
        """However the call ended. `fills` says that the caller will look at the cache."""
        if not self._engine:
            return self._cache.stats()
        try:
            return self._engine.rows.stats()
        finally:
            self._leave_engine(fills)

    def _read_prompt(self, forward: Forward, call: PromptCall) -> Any:
        contents, request, state = self._contents, self._request, self._engines.state
        rows, length = self._given if all(self._given) else (call.rows, call.length)
        filled = bool(contents.length)  # by prefix tuning, whose prompt has gone by
        request.prompt_tokens = rows * length - (0 if filled else call.padding(rows))
        whole = filled or state.altered or state.adapters_vary or not call.can_split
        # The tokens whose logits `generate` wants stay in the last call.
        last = min(length - 1, call.length - (call.kwargs.get("logits_to_keep") or 1))
        prompts = None if whole else call.prompts(contents.traits, contents.needs_checkpoints)
        copies = _copies(prompts, call.rows // rows) if prompts else 1

        anatomy = self._engines.anatomy if prompts else None
        if prompts and anatomy and self._longest and not anatomy.why_turns:
            answer = min(self._longest - call.length, _MOST_ANSWER)
            engine = self._engines.for_answers(call.rows, call.length + answer)
            self._submit(engine, [Generation(each.tolist(), answer) for each in prompts], copies)
            return self._logits(engine)

        if not state.altered:
            self._warn_eager((anatomy and anatomy.why_turns) or "this call works on its own cache")
        rotated = rotated_length(contents, call.kwargs.get("position_ids"))
        with contents.reading(call.length, rotated):
            if whole or contents.traits.why_not_in_chunks:
                self._report(held := 0)
            elif prompts and anatomy and _can_hand_over(anatomy, prompts[::copies], call):
                held = self._read_apart(prompts, copies, call.length - last)
            else:
                held = self._read_together(forward, call, last)
            output = forward(**(call.part(held, call.length) if held else call.kwargs))
        self._report(request.prompt_tokens)
        return output

    def _read_apart(self, prompts: list[np.ndarray], copies: int, unread: int) -> int:
        """The engine reads each prompt but for its last tokens. Returns the length that is then
        cached, as `_read_together` does."""
        own, longest = prompts[::copies], max(map(len, prompts))
        engine = self._engines.for_prompts(min(len(own), _MOST_READERS), longest)
        readings = [
            Generation(each.tolist(), 0, read_to=len(each) - unread, wants_ending=True)
            for each in own
        ]
        self._submit(engine, readings, 1)
        self._drain(engine)
        self._generations = [each for each in self._generations for _ in range(copies)]
        self._leave_engine(fills=True)
        self.regime = self._contents.traits.regime(longest) if copies == 1 else None
        return self._contents.length

    def _read_together(self, forward: Forward, call: PromptCall, last: int) -> int:
        """Nothing is reused."""
        self._report(held := 0)
        while (stop := held + self._engines.chunk) <= last:
            forward(**call.part(held, stop, logits=False))
            self._contents.crop(0)  # layers that record their past for drafts keep it until told
            self._report(self._request.prompt_tokens * (held := stop) // call.length)
        return held

    def _submit(self, engine: Engine, generations: list[Generation], copies: int) -> None:
        self._engine, self._generations = engine, generations
        held = dict.fromkeys(generations[::copies], 0)  # the caller's rows

        def on_chunk(generation: Generation, length: int) -> None:
            held[generation] = length
            self._request.reused = sum(each.reused for each in held)
            self._report(sum(held.values()))

        def on_end(generation: Generation) -> None:
            for each in generations if generation.error else ():
                each.cancel()

        for each in generations:
            each.on_chunk, each.on_end = partial(on_chunk, each) if each in held else None, on_end
            engine.submit(each)

    def _drain(self, engine: Engine) -> None:
        engine.drain()
        _raise_any(self._generations)

    def _logits(self, engine: Engine) -> Any:
        self._drain(engine)
        logits = [each.logits for each in self._generations if each.logits is not None]
        return CausalLMOutputWithPast(logits=torch.stack(logits)[:, None])

    def _leave_engine(self, fills: bool) -> None:
        """The engine keeps what it has read, and the cache may get it too."""
        engine, generations, call = self._engine, self._generations, self._call
        assert engine and call
        self._engine, self._generations = None, []
        for each in generations:
            each.wants_ending, each.on_chunk, each.on_end = fills, None, None
        engine.cancel_all()
        engine.rest()
        if not fills:
            return
        _raise_any(generations)
        first, ids = generations[0], call.kwargs["input_ids"]
        if length := call.length - len(first.prompt) + first.ending.length:
            answers = ids.new_tensor([each.tokens for each in generations])
            real = torch.cat([call.real(), torch.ones_like(answers, dtype=torch.bool)], 1)
            ids, endings = torch.cat([ids, answers], 1), [each.ending for each in generations]
            made_by = self._engines.state, self._contents.traits.regime(len(first.prompt))
            fill(self._contents, endings, ids[:, :length], made_by, real[:, :length])

    def _warn_eager(self, reason: str) -> None:
        if self._engines.wants_graphs and self._contents.origin.model.device.type == "cuda":
            warn_eager(reason)

    def _report(self, held: int) -> None:
        if self._request.on_chunk:
            self._request.on_chunk(held, self._request.prompt_tokens)


def _raise_any(generations: list[Generation]) -> None:
    for each in generations:
        if each.error:
            raise each.error


def _copies(prompts: list[np.ndarray], repeats: int) -> int:
    """How many times in a row each prompt comes."""
    pairs = ((each, prompts[at - at % repeats]) for at, each in enumerate(prompts))
    return repeats if all(np.array_equal(*pair) for pair in pairs) else 1


def _can_hand_over(anatomy: Anatomy, prompts: list[np.ndarray], call: PromptCall) -> bool:
    """Whether rows that were read apart can be joined into a batch again."""
    if not anatomy.resumes:
        return False
    if len(prompts) == 1 and len(prompts[0]) == call.length:
        return call.rows == 1 or anatomy.joins
    rotates_alike = not anatomy.traits.regime(max(map(len, prompts)))
    return anatomy.joins and rotates_alike and not (anatomy.stateful and min(map(len, prompts)) < 2)
