"""A model answering prompts, from a cache that keeps whatever they have in common."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from .._hf.cache import StreamingCache
from .._hf.rows.moving import fill, resumption_of
from .._run.engine import Engine
from .._run.generation import Generation
from .._run.sampling import Sampler, Sampling
from .._text.answer import Answer, Ends
from .._text.template import shared_prefix
from .output import note, progress

_TOP_K = 50  # what transformers takes where a checkpoint names none
_CANNOT_RESUME = "note: this model cannot resume from what it has read, so it reads it all again"


class Conversation:
    def __init__(self, engine: Engine, seed: int, loaded: StreamingCache | None = None) -> None:
        """The engine must linger. The first prompt goes on from a `loaded` cache."""
        self.engine, self._model, self._loaded = engine, engine.anatomy.model, loaded
        self._generator = torch.Generator(self._model.device).manual_seed(seed)
        self.tokens: list[int] = []  # that the cache holds

    def read(self, prompt: list[int], end: int, into: StreamingCache | None = None) -> int:
        """Reads `prompt[:end]`, and gives a cache the same. Returns how many tokens were there."""
        generation = Generation(prompt, 0, read_to=end, wants_ending=into is not None)
        reused = self._run(generation)
        if into is not None and end:
            made_by = self.engine.state, into.contents.traits.regime(len(prompt))
            fill(into.contents, [generation.ending], torch.tensor([prompt[:end]]), made_by)
        return reused

    def answer(self, answer: Answer, prompt: list[int], most: int, temperature: float) -> int:
        """Returns how many tokens of the prompt were in the cache already."""
        config = self._model.generation_config
        top_k = _TOP_K if config.top_k is None else None
        settings = Sampling.of(config, temperature=temperature, top_k=top_k)
        answer.ends = Ends.of(answer.tokenizer, config)
        held = self._run(
            Generation(
                prompt,
                most,
                Sampler(settings, prompt, self._generator),
                lambda token, logprobs: answer.add(token) or answer.cancelled.is_set(),
            )
        )
        answer.end()
        return held

    def _run(self, generation: Generation) -> int:
        prompt, loaded, self._loaded = list(generation.prompt), self._loaded, None
        if loaded is not None and loaded.keep_prefix(prompt):
            start = resumption_of(loaded.contents)
            if start.length <= generation.skippable or not start.checkpoint:
                generation.start = start._replace(length=min(start.length, generation.skippable))
        shared = shared_prefix(self.tokens, prompt[: generation.skippable])
        with ExitStack() as stack:
            bar = None

            def on_chunk(held: int) -> None:
                nonlocal bar
                if held == generation.reused < shared and not self.engine.library.keeps:
                    note(_CANNOT_RESUME)
                if bar is None and held + 1 < generation.needed:
                    bar = stack.enter_context(progress("prefill", generation.needed - held))
                if bar is not None:
                    bar.update(held - generation.reused - bar.n)
                if held >= generation.needed:
                    stack.close()  # before the answer is printed

            generation.on_chunk = on_chunk
            self.engine.submit(generation)
            try:
                self.engine.drain()
            finally:
                self.tokens = [*prompt[: generation.needed], *generation.tokens[:-1]]
        if generation.error:
            raise generation.error
        return generation.reused


@contextmanager
def stopped_by_ctrl_c(answer: Answer) -> Iterator[None]:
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
    finally:
        if hears_signals:
            signal.signal(signal.SIGINT, previous)
