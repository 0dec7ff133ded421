"""One answer to one prompt: from the engine's tokens to the pieces of a reply."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .._run.generation import Generation
from .._run.logprobs import Logprobs
from .._run.sampling import Sampler
from .._text.answer import Answer
from .._text.decoder import Decoder, special_tokens
from .logprobs import Scored
from .orders import Order


class Delta(NamedTuple):
    choice: int
    field: str | None = None  # "content", "reasoning_content" or "tool_calls"; None is the last
    value: Any = None
    scores: Sequence[Scored] = ()  # of the tokens since the piece before


class ChoiceWriter:
    """Once it is submitted, its methods and `send` run on the engine's thread."""

    def __init__(
        self, tokenizer: Any, order: Order, index: int, send: Callable[[Delta], object]
    ) -> None:
        self.index, self._order, self._send = index, order, send
        prompt_index, sample = divmod(index, order.request.n or 1)
        self._prompt = prompt = order.prompts[prompt_index]
        self._alternatives = order.request.alternatives
        self._matcher = order.matcher and order.matcher.copy()
        self._reader = order.reader and order.reader(self._emit)
        follows = prompt.tokens if order.continues else []
        self.answer = Answer(tokenizer, self._take_text, order.ends, follows, order.marks)
        self._decoder, self._offset = Decoder(tokenizer, follows), len(prompt.text)
        self._special = special_tokens(tokenizer)
        self._echo_is_due = order.echo
        scored = order.echo and self._alternatives is not None
        self._scores = [Scored(prompt.tokens[0], None)] if scored else []
        seed = order.request.seed
        seed = None if seed is None else (seed + sample) % 2**64
        self.generation = Generation(
            prompt.tokens,
            prompt.most,
            Sampler(order.sampling, prompt.tokens, seed, self._matcher),
            on_token=self._on_token,
            on_end=self._on_end,
            on_scores=self._on_scores if scored else None,
            alternatives=self._alternatives,
            tenant=order.tenant,
        )
        self.reasoning_tokens = 0
        self.finish_reason: str | None = None  # None unless it ran to its end
        self.error: BaseException | None = None

    @property
    def stop(self) -> str | None:
        """The request's stop string that ended the answer."""
        found = self._reader.stop if self._reader else self.answer.stop
        return found if found in self._order.request.stops else None

    def _on_scores(self, start: int, logprobs: list[Logprobs]) -> None:
        tokens, offsets = self._prompt.tokens, self._prompt.offsets
        self._scores += [
            Scored.of(tokens[i], each, offsets[i]) for i, each in enumerate(logprobs, start)
        ]

    def _on_token(self, token: int, logprobs: Logprobs | None) -> bool:
        self._echo()
        reader, matcher = self._reader, self._matcher
        # A completion lists its end token, as evaluation harnesses drop the last entry unseen.
        if logprobs and not (reader and token in self._order.ends.tokens):
            self._scores.append(Scored.of(token, logprobs, self._offset))
            self._offset += 0 if token in self._special else len(self._decoder.step(token))
        ended = self.answer.add(token)
        self.reasoning_tokens += bool(reader and reader.reasoning)
        return ended or bool(reader and reader.finished) or bool(matcher and matcher.finished)

    def _on_end(self, generation: Generation) -> None:
        self.error = generation.error
        try:
            if generation.finish in ("stop", "length"):
                self._echo()
                self.answer.end()
                if self._reader:
                    self._reader.end(is_whole=generation.finish == "stop")
                called = self._reader and self._reader.calls and generation.finish == "stop"
                self.finish_reason = "tool_calls" if called else generation.finish
        except Exception as error:  # the reply must end all the same
            self.error = error
        self._emit(None, None)

    def _echo(self) -> None:
        if self._echo_is_due:
            self._echo_is_due = False
            self._emit("content", self._prompt.text)

    def _take_text(self, text: str) -> None:
        if self._reader:
            self._reader.add(text)
        else:
            self._emit("content", text)

    def _emit(self, field: str | None, value: Any) -> None:
        scores, self._scores = self._scores, []
        self._send(Delta(self.index, field, value, scores))
