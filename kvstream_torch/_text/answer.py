"""An answer's tokens, as they become text, and where that text ends."""

import time
from collections.abc import Callable, Mapping, Sequence
from threading import Event
from typing import Any, NamedTuple

from .decoder import FOLLOWED_TOKENS, Decoder, special_tokens
from .stops import Hidden, Mark, Stops


class Ends(NamedTuple):
    """What ends an answer. Neither kind is part of its text."""

    tokens: frozenset[int] = frozenset()
    strings: tuple[str, ...] = ()

    @classmethod
    def of(cls, tokenizer: Any, generation_config: Any) -> "Ends":
        """All that the checkpoint names, since its files often disagree."""
        tokens = {tokenizer.eos_token_id, *_listed(generation_config.eos_token_id)} - {None}
        return cls(frozenset(tokens), tuple(filter(None, _listed(generation_config.stop_strings))))

    def joined(self, other: "Ends") -> "Ends":
        return Ends(self.tokens | other.tokens, self.strings + other.strings)


class Answer:
    """`emit` gets each piece of text once it is final: it holds no part of a character, and
    nothing that may yet become a stop string.

    `follows` is a text's tokens that the answer continues. Special tokens are left out of the
    text, but each token of `marks` is emitted alone, as a `Mark` with the spelling given there.
    """

    def __init__(
        self,
        tokenizer: Any,
        emit: Callable[[str], object] | None = None,
        ends: Ends = Ends(),  # noqa: B008
        follows: Sequence[int] = (),
        marks: Mapping[int, str] | None = None,
    ) -> None:
        self.tokenizer, self.emit, self.ends = tokenizer, emit, ends
        self.token_ids: list[int] = []
        self.times: list[float] = []  # when each token came
        self._special, self._marks = special_tokens(tokenizer), marks or {}
        followed = [each for each in follows[-FOLLOWED_TOKENS:] if each not in self._special]
        self._decoder = Decoder(tokenizer, followed)
        self._stops = Stops((), self._release)
        self._released: list[str] = []
        self._closed = False
        self.cancelled = Event()  # any thread may set it

    @property
    def text(self) -> str:
        return "".join(self._released)

    @property
    def stop(self) -> str | None:
        """The stop string that ended it."""
        return self._stops.found

    @property
    def ended(self) -> bool:
        """By one of its ends."""
        return bool(self.stop) or not self.ends.tokens.isdisjoint(self.token_ids[-1:])

    @property
    def tokens_per_second(self) -> float | None:
        """From the first token on, since that one waits for the prompt. None for too few."""
        times = self.times
        return (len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else None

    def add(self, token: int) -> bool:
        """Returns whether the answer has ended."""
        self.times.append(time.perf_counter())
        self.token_ids.append(token)
        stops = self._stops
        stops.strings = self.ends.strings  # a caller may set `ends` late
        if token in self.ends.tokens:
            self.end()
        elif token in self._marks:
            mark = Mark(self._marks[token])
            stops.add(self._decoder.step(token).rpartition(mark)[0])
            if stops.spell(mark):
                stops.add(mark)
            elif not self.stop:
                stops.flush()
                self._release(mark)
        elif token not in self._special:
            stops.add(self._decoder.step(token))
        elif stops.spell(self._special[token]):
            stops.add(Hidden(self._special[token]))
        return self.ended

    def end(self) -> None:
        """Releases what was withheld. Call it once no token will follow."""
        if not self._closed:
            self._closed = True
            self._stops.add(self._decoder.rest())
            self._stops.flush()

    def _release(self, piece: str) -> None:
        self._released.append(piece)
        if self.emit:
            self.emit(piece)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]
