"""The calls of the model in one `generate` under `enable`.

`generate` gets an empty cache, so it checks and prepares its arguments as it always does, and
chooses the tokens. Its first call holds the whole prompt, which the driver resumes and reads in
chunks. The later ones are steps, which a CUDA graph replays where it can.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from .._hf.cache import StreamingCache
from .._hf.contents import Forward
from .._hf.generation import rotated_length
from .._hf.identity import ModelState
from .._hf.step_graph import StepGraph
from .._reuse.library import Library
from .generation import Generation
from .prompt_call import PromptCall
from .reading import Reading, ScopedLibrary
from .rows import CacheRow
from .runner import Runner


@dataclass
class GenerateRequest:
    """What a caller wants of a call of `generate`, and what came of it. The counts are sums over
    the caller's rows, without padding."""

    on_chunk: Callable[[int, int], object] | None = None  # (prompt tokens held, all of them)
    cache: StreamingCache | None = None
    prompt_tokens: int = 0
    reused: int = 0


class Driver:
    def __init__(
        self,
        request: GenerateRequest,
        library: Library,
        graph: StepGraph | None,
        chunk: int,
        given: tuple[int, int],
    ) -> None:
        """`given` is the shape of the caller's prompt, or zeros. `generate` repeats its rows for
        beams and samples, and an assistant's draft follows its tokens."""
        assert request.cache is not None
        self._request, self._library, self._graph, self._chunk = request, library, graph, chunk
        self._row, self._contents = CacheRow(request.cache), request.cache.contents
        self._given, self._state = given, ModelState(self._contents.origin.model)
        self._prompted = False
        self._reading: Reading | None = None  # while the cache holds one sequence to keep
        self._source: ScopedLibrary | None = None  # while it holds any

    def __call__(self, forward: Forward, kwargs: dict[str, Any]) -> Any:
        if not self._prompted:
            self._prompted = True
            output = self._read_prompt(forward, PromptCall(kwargs))
            self._report(self._request.prompt_tokens)
            return output
        if self._reading:
            self._reading.reached(self._row)
        return self._call(forward, kwargs)

    def expect_steps(self, longest: int) -> None:
        """`generate` will only add a token to each row, up to this length."""

    def keep(self) -> None:
        """Adds what has been read to the library, however the request ended."""
        source, reading, contents = self._source, self._reading, self._contents
        self._source = self._reading = None
        if not source or not (length := self._row.reusable(source.regime)):
            return
        ids = contents.history.tokens(length)
        assert ids is not None
        if reading:
            return reading.keep(self._row, ids[0].numpy())
        real = contents.streamed[0].real()[:, :length].cpu()
        with suppress(MemoryError, torch.OutOfMemoryError):  # their prompts are kept already
            for own, is_real, snapshots in zip(ids, real, contents.snapshots(), strict=True):
                source.library.keep(source.scope, own[is_real].int().numpy(), snapshots)

    def _read_prompt(self, forward: Forward, call: PromptCall) -> Any:
        contents, request = self._contents, self._request
        rows, length = self._given if all(self._given) else (call.rows, call.length)
        filled = bool(contents.length)  # by prefix tuning, whose prompt has gone by
        request.prompt_tokens = rows * length - (0 if filled else call.padding(rows))
        varies = self._state.adapters_vary or contents.traits.why_not_in_chunks
        if filled or varies or not call.can_split:
            self._report(0)
            output = forward(**call.kwargs)
            self._lend(call.rows)
            return output

        # The tokens whose logits `generate` wants stay in the last call.
        last = min(length - 1, call.length - (call.kwargs.get("logits_to_keep") or 1))
        prompts = call.prompts() if contents.can_resume else None
        rotated = rotated_length(contents, call.kwargs.get("position_ids"))
        with contents.reading(call.length, rotated):
            if prompts and len(prompts[0]) == call.length and _all_equal(prompts):
                held = self._read_one(forward, call, prompts[0], last, rows)
            elif prompts and last == call.length - 1 and self._can_part(call, prompts):
                held = self._read_each(call, prompts, rows)
            else:
                held = self._read_together(forward, call, last)
            self._lend(call.rows)
            return self._call(forward, call.part(held, call.length, call.rows))

    def _read_one(
        self, forward: Forward, call: PromptCall, prompt: np.ndarray, last: int, given_rows: int
    ) -> int:
        """One prompt, which every row has. These methods return the length that is then cached."""
        contents, request = self._contents, self._request
        source, stateful = self._source_for(call), contents.needs_checkpoints
        reading = Reading(source, prompt[:last], stateful, self._chunk)
        if (start := reading.resumption()).length:
            self._row.resume(prompt, start, self._state)
        request.reused = start.length + (given_rows - 1) * last
        self._source, self._reading = source, reading
        self._report(held := start.length)
        if call.rows == 1:
            self._lend(1)
        end = call.length if call.rows == 1 else last
        while held < last and (stop := reading.chunk_end(held, end)) <= last:
            self._read_chunk(forward, call.part(held, stop, 1, logits=False))
            reading.reached(self._row)
            self._report(held := stop)
        if call.rows > 1:
            self.keep()
            self._row.cache.reorder_cache(torch.zeros(call.rows, dtype=torch.long))
        return held

    def _read_each(self, call: PromptCall, prompts: list[np.ndarray], given_rows: int) -> int:
        """The runner reads the rows apart, without their padding, up to their last tokens."""
        copies = call.rows // given_rows
        if not all(_all_equal(prompts[at : at + copies]) for at in range(0, call.rows, copies)):
            copies = 1
        own = prompts[::copies]
        runner = Runner.for_prompts(
            self._contents, self._state, len(own), self._library, self._chunk
        )
        held = [0] * len(own)
        generations: list[Generation] = []

        def on_chunk(row: int, length: int) -> None:
            held[row] = length
            self._request.reused = sum(each.reused for each in generations)
            self._report(sum(held))

        def on_end(generation: Generation) -> None:
            for each in generations if generation.error else ():
                each.cancel()

        for row, prompt in enumerate(own):
            wishes: dict[str, Any] = {"on_end": on_end, "on_chunk": partial(on_chunk, row)}
            wishes |= {"read_to": len(prompt) - 1, "wants_snapshots": True}
            generations.append(Generation(prompt.tolist(), 0, **wishes))
            runner.submit(generations[-1])
        runner.drain()
        for each in generations:
            if each.error:
                raise each.error
        snapshots = [each.snapshots for each in generations for _ in range(copies)]
        ids, real = call.kwargs["input_ids"][:, :-1], call.real()[:, :-1]
        self._contents.resume(ids, snapshots, {}, (self._state, ""), real)
        self._source = self._source_for(call) if copies == 1 else None
        return call.length - 1

    def _read_together(self, forward: Forward, call: PromptCall, last: int) -> int:
        """Nothing is reused."""
        self._report(held := 0)
        while (stop := held + self._chunk) <= last:
            self._read_chunk(forward, call.part(held, stop, call.rows, logits=False))
            self._report(self._request.prompt_tokens * (held := stop) // call.length)
        return held

    def _read_chunk(self, forward: Forward, kwargs: dict[str, Any]) -> None:
        self._call(forward, kwargs)
        self._contents.crop(0)  # layers that record their past for drafts keep it until told

    def _can_part(self, call: PromptCall, prompts: list[np.ndarray]) -> bool:
        """Whether rows that were read apart can be joined into a batch again."""
        contents = self._contents
        plain = not (call.has_token_types or contents.traits.regime(max(map(len, prompts))))
        streams_all = bool(contents.streamed) and not contents.needs_checkpoints
        return plain and streams_all

    def _source_for(self, call: PromptCall) -> ScopedLibrary | None:
        regime = self._contents.traits.regime(self._contents.rotated_as)
        scope = self._library.scope(self._state, regime, call.has_token_types)
        return ScopedLibrary(self._library, scope, regime) if scope else None

    def _lend(self, rows: int) -> None:
        if self._graph and rows:
            self._graph.lend(self._contents, self._state, rows)

    def _call(self, forward: Forward, kwargs: dict[str, Any]) -> Any:
        return self._graph.run(forward, kwargs) if self._graph else forward(**kwargs)

    def _report(self, held: int) -> None:
        if self._request.on_chunk:
            self._request.on_chunk(held, self._request.prompt_tokens)


def _all_equal(prompts: list[np.ndarray]) -> bool:
    return all(np.array_equal(prompt, prompts[0]) for prompt in prompts[1:])
