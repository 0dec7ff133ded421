"""An answer's tokens, as they become text, and where that text ends."""

import time
from collections.abc import Callable, Collection, Sequence
from threading import Event
from typing import Any, NamedTuple

from .decoder import Decoder, special_tokens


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


class Mark(str):
    """The spelling of a token that parts an answer, such as the one that ends its reasoning."""


class _Hidden(str):
    """The spelling of a special token, which only a stop string may see."""


class Answer:
    """`emit` gets each piece of text once it is final: it holds no part of a character, and
    nothing that may yet become a stop string.

    `follows` is a text's tokens that the answer continues. Special tokens are left out of the
    text, but each token of `marks` is emitted, alone and as a `Mark`.
    """

    def __init__(
        self,
        tokenizer: Any,
        emit: Callable[[str], object] | None = None,
        ends: Ends = Ends(),  # noqa: B008
        follows: Sequence[int] = (),
        marks: Collection[int] = (),
    ) -> None:
        self.tokenizer, self.emit, self.ends = tokenizer, emit, ends
        self.token_ids: list[int] = []
        self.times: list[float] = []  # when each token came
        self.ended = False  # by one of its ends
        self._special, self._marks = special_tokens(tokenizer), marks
        self._decoder = Decoder(tokenizer, [each for each in follows if each not in self._special])
        self._released: list[str] = []
        self._withheld: list[str] = []
        self.cancelled = Event()  # any thread may set it

    @property
    def text(self) -> str:
        return "".join(self._released)

    @property
    def tokens_per_second(self) -> float | None:
        """From the first token on, since that one waits for the prompt. None for too few."""
        times = self.times
        return (len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else None

    def add(self, token: int) -> bool:
        """Returns whether the answer has ended."""
        self.times.append(time.perf_counter())
        self.token_ids.append(token)
        if token in self.ends.tokens:
            self.end()
            self.ended = True
        elif token in self._marks:
            mark = Mark(self.tokenizer.convert_ids_to_tokens(token))
            self._take(self._decoder.step(token).rpartition(mark)[0])
            if self._is_in_a_stop(mark):
                self._take(mark)
            elif not self.ended:  # a stop string such as "call" is not about <tool_call>
                self._withheld.append(mark)
                self._release(sum(map(len, self._withheld)))
        elif token not in self._special:
            self._take(self._decoder.step(token))
        elif self._is_in_a_stop(self._special[token]):
            self._take(_Hidden(self._special[token]))
        return self.ended

    def end(self) -> None:
        """Releases what was withheld. Call it once no token will follow."""
        self._take(self._decoder.flush())
        if not self.ended:
            self._release(sum(map(len, self._withheld)))

    def _is_in_a_stop(self, spelling: str) -> bool:
        return any(spelling in stop for stop in self.ends.strings)

    def _take(self, piece: str) -> None:
        if self.ended or not piece:
            return
        self._withheld.append(piece)
        text, stops = "".join(self._withheld), self.ends.strings
        if found := [at for stop in stops if (at := text.find(stop)) >= 0]:
            self.ended = True
            self._release(min(found))
        else:
            opened = (at for at in range(len(text)) for stop in stops if stop.startswith(text[at:]))
            self._release(next(opened, len(text)))

    def _release(self, length: int) -> None:
        while length > 0:
            piece = self._withheld[0]
            if len(piece) <= length:
                del self._withheld[0]
            elif isinstance(piece, Mark | _Hidden):
                return
            else:
                piece, self._withheld[0] = piece[:length], piece[length:]
            length -= len(piece)
            if not isinstance(piece, _Hidden):
                self._released.append(piece)
                if self.emit:
                    self.emit(piece)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]
