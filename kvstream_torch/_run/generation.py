"""One request to the runner, and what comes of it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

from torch import Tensor

from .._stream.snapshot import Snapshot

Finish = Literal["stop", "length", "cancelled", "failed"]


@dataclass(eq=False)
class Generation:
    """The callbacks run on the runner's thread, and one that raises fails this generation alone.
    Logits are valid only during the call.

    - `choose(logits)` picks the next token from [vocabulary].
    - `on_token(token, logits)` ends the answer by returning True.
    - `on_end(generation)` is called exactly once.
    - `on_scores(start, logits)` gets [n, vocabulary] for the prompt's positions from `score_from`
      to the last but one, in order. No position's logits depend on later tokens.
    - `on_chunk(held)` is told how much of the prompt is cached, after resuming and each chunk.
    """

    prompt: Sequence[int]
    max_tokens: int
    choose: Callable[[Tensor], int] | None = None
    on_token: Callable[[int, Tensor], bool | None] | None = None
    on_end: Callable[["Generation"], object] | None = None
    on_scores: Callable[[int, Tensor], object] | None = None
    _: KW_ONLY
    score_from: int = 0
    on_chunk: Callable[[int], object] | None = None
    stops: Collection[int] = ()  # lengths at which a chunk must end
    read_to: int | None = None  # with no answer, where to stop; the rest only tells where it ends
    wants_snapshots: bool = False
    tenant: str = ""  # prompts are shared only within one

    tokens: list[int] = field(default_factory=list, init=False)  # the answer
    reused: int = field(default=0, init=False)  # prompt tokens that were not read
    finish: Finish | None = field(default=None, init=False)
    error: BaseException | None = field(default=None, init=False)
    snapshots: dict[int, Snapshot] = field(default_factory=dict, init=False)  # at its end
    cancelled: bool = field(default=False, init=False)

    def cancel(self) -> None:
        """From any thread. It ends before the runner's next pass, and what it has read is kept."""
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
