"""One request to the engine, and what comes of it."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

from torch import Tensor

from .._hf.rows.base import Resumption
from .logprobs import Logprobs
from .sampling import Sampler

Finish = Literal["stop", "length", "cancelled", "failed"]


@dataclass(eq=False)
class Generation:
    """The callbacks run on the engine's thread, and one that raises fails this generation alone.

    - `on_token(token, logprobs)` ends the answer by returning True.
    - `on_end(generation)` is called exactly once.
    - `on_scores(start, logprobs)` gets those of the prompt's tokens from `start` on, in order,
      beginning with token `score_from` + 1. None depends on a later token.
    - `on_chunk(held)` is told how much of the prompt is cached, after resuming and each chunk.

    With no sampler the caller chooses: it reads `logits`, and gives a token to `Engine.follow`.
    """

    prompt: Sequence[int]
    max_tokens: int
    sampler: Sampler | None = None
    on_token: Callable[[int, Logprobs | None], bool | None] | None = None
    on_end: Callable[["Generation"], object] | None = None
    on_scores: Callable[[int, list[Logprobs]], object] | None = None
    _: KW_ONLY
    alternatives: int | None = None  # asks for log probabilities, with so many likeliest tokens
    score_from: int = 0
    on_chunk: Callable[[int], object] | None = None
    read_to: int | None = None  # with no answer, where to stop; the rest only tells where it ends
    start: Resumption = field(default_factory=Resumption)  # a prefix that the caller has
    wants_ending: bool = False
    tenant: str = ""  # prompts are shared only within one

    tokens: list[int] = field(default_factory=list, init=False)  # the answer
    logits: Tensor | None = field(default=None, init=False)  # for the next token, if no sampler
    reused: int = field(default=0, init=False)  # prompt tokens that were not read
    finish: Finish | None = field(default=None, init=False)
    error: BaseException | None = field(default=None, init=False)
    ending: Resumption = field(default_factory=Resumption, init=False)  # if it is wanted
    cancelled: bool = field(default=False, init=False)

    def cancel(self) -> None:
        """From any thread. It ends before the engine's next pass, and what it has read is kept."""
        self.cancelled = True

    @property
    def needed(self) -> int:
        """How many of the prompt's tokens must be in the cache."""
        if self.max_tokens:
            return len(self.prompt)
        return len(self.prompt) - bool(self.on_scores) if self.read_to is None else self.read_to

    @property
    def skippable(self) -> int:
        """How many of those may come from an earlier reading, which has no logits."""
        most = min(self.needed, len(self.prompt) - 1)
        return min(most, self.score_from) if self.on_scores else most
