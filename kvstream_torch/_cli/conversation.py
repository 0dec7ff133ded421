"""A model answering prompts, from a cache that keeps whatever they have in common."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from .._hf.cache import StreamingCache
from .._reuse.library import Library
from .._run.generation import Generation
from .._run.runner import Runner
from .._run.sampling import Sampler, Sampling
from .._text.answer import Answer, Ends
from .._text.template import shared_prefix
from .output import note, progress

_TOP_K = 50  # what transformers takes where a checkpoint names none
_CANNOT_RESUME = "note: this model cannot resume from what it has read, so it reads it all again"


class Conversation:
    def __init__(
        self, model: Any, cache: StreamingCache, library: Library | None, chunk: int, seed: int
    ) -> None:
        self.cache, self.library, self._config = cache, library, model.generation_config
        self._runner = Runner.on(cache, library, chunk)
        self._generator = torch.Generator(model.device).manual_seed(seed)

    def read(self, prompt: list[int], end: int) -> int:
        """Leaves `prompt[:end]` in the cache. Returns how many tokens were there already."""
        return self._run(Generation(prompt, 0, read_to=end))

    def answer(self, answer: Answer, prompt: list[int], most: int, temperature: float) -> int:
        """Returns how many tokens of the prompt were in the cache already."""
        top_k = _TOP_K if self._config.top_k is None else None
        settings = Sampling.of(self._config, temperature=temperature, top_k=top_k)
        answer.ends = Ends.of(answer.tokenizer, self._config)
        # Dense prefill has always read the last token alone, and its bits depend on that.
        dense = self.cache.contents.options.prefill == "dense"
        generation = Generation(
            prompt,
            most,
            Sampler(settings, prompt, self._generator).choose,
            lambda token, logits: answer.add(token) or answer.cancelled.is_set(),
            stops=[len(prompt) - 1] * dense,
        )
        held = self._run(generation)
        answer.end()
        return held

    def _run(self, generation: Generation) -> int:
        before, prompt = self.cache.tokens, list(generation.prompt)
        shared = 0 if before is None else shared_prefix(before[0].tolist(), prompt[:-1])
        with ExitStack() as stack:
            bar = None

            def on_chunk(held: int) -> None:
                nonlocal bar
                if held == generation.reused < shared and not self.library:
                    note(_CANNOT_RESUME)
                if bar is None and held + 1 < generation.needed:
                    bar = stack.enter_context(progress("prefill", generation.needed - held))
                if bar is not None:
                    bar.update(held - generation.reused - bar.n)
                if held >= generation.needed:
                    stack.close()  # before the answer is printed

            generation.on_chunk = on_chunk
            self._runner.submit(generation)
            self._runner.drain()
        if generation.error:
            raise generation.error
        return generation.reused


@contextmanager
def stopped_by_ctrl_c(answer: Answer, cache: StreamingCache) -> Iterator[None]:
    """The first Ctrl-C ends the answer after the current token, and a second at once."""

    def on_signal(number: int, frame: object) -> None:
        if answer.cancelled.is_set():
            raise KeyboardInterrupt
        answer.cancelled.set()

    hears_signals = threading.current_thread() is threading.main_thread()
    previous = signal.signal(signal.SIGINT, on_signal) if hears_signals else None
    try:
        yield
    except KeyboardInterrupt:
        answer.cancelled.set()
        answer.end()
        try:
            cache.contents.checked_length()
        except RuntimeError:  # the step could not be undone
            cache.reset()
    finally:
        if hears_signals:
            signal.signal(signal.SIGINT, previous)
