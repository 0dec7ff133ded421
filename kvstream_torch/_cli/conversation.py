"""A model answering prompts, from a cache that keeps whatever they have in common."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from .._hf.cache import StreamingCache
from .._hf.feeding import cache_keyword, feed
from .._text.answer import Answer
from .._text.template import shared_prefix
from .output import note, progress


class Conversation:
    """Its chunks end at the end of the document whether or not it is saved there, so that a plain
    run, a saving run and a resumed run give the same bits."""

    def __init__(self, model: Any, cache: StreamingCache, chunk: int) -> None:
        self.model, self.cache, self.chunk = model, cache, chunk

    def read(self, prompt: list[int], end: int) -> int:
        """Leaves `prompt[:end]` in the cache. Returns how many tokens were there already."""
        held = self._resume(prompt)
        self._feed(prompt, held, end)
        return held

    def answer(self, answer: Answer, prompt: list[int], most: int, temperature: float) -> int:
        """Returns how many tokens of the prompt were in the cache already."""
        held = self._resume(prompt)
        end = len(prompt) - 1
        if self.cache._options.prefill != "dense":  # it spends most on the last call's last tokens
            end -= (end - held) % self.chunk
        self._feed(prompt, held, end)
        answer.generate(
            self.model, prompt, most, temperature, **{cache_keyword(self.model): self.cache}
        )
        return held

    def _resume(self, prompt: list[int]) -> int:
        before = self.cache.tokens
        held = self.cache.keep_prefix(prompt)
        if before is not None and held < shared_prefix(before[0].tolist(), prompt[:-1]):
            note("note: this model cannot resume from what it has read, so it reads it all again")
        return held

    def _feed(self, prompt: list[int], start: int, end: int) -> None:
        if start < end:
            with progress("prefill", end - start) as bar:
                feed(
                    self.model,
                    self.cache,
                    prompt[start:end],
                    chunk=self.chunk,
                    total=len(prompt),
                    progress=lambda done: bar.update(done - bar.n),
                )


class ReusingConversation(Conversation):
    """The same through `enable`, which refills the cache from all that it has kept."""

    def __init__(self, model: Any, cache: StreamingCache, switch: Any, tokenizer: Any) -> None:
        self.model, self.cache, self.switch, self.tokenizer = model, cache, switch, tokenizer

    def read(self, prompt: list[int], end: int) -> int:
        if not end:
            return 0
        with self._request() as request:
            Answer(self.tokenizer).generate(self.model, prompt[:end], most=1, temperature=0)
        return int(request.reused)

    def answer(self, answer: Answer, prompt: list[int], most: int, temperature: float) -> int:
        with self._request() as request:
            answer.generate(self.model, prompt, most, temperature)
        return int(request.reused)

    @contextmanager
    def _request(self) -> Iterator[Any]:
        with ExitStack() as stack:
            bar = None

            def on_chunk(read: int, total: int) -> None:
                nonlocal bar
                if bar is None:
                    bar = stack.enter_context(progress("prefill", total - read))
                bar.update(read - request.reused - bar.n)

            request = stack.enter_context(self.switch.request(on_chunk=on_chunk, cache=self.cache))
            yield request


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
            cache._check_whole()
        except RuntimeError:  # undoing the step was interrupted too
            cache.reset()
    finally:
        if hears_signals:
            signal.signal(signal.SIGINT, previous)
