"""How far a generation has got: what it feeds next, and what it can go on from."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._hf.rows.anatomy import Anatomy
from .._hf.rows.base import Resumption, RowInput, Rows
from .._hf.states import State
from .._reuse.prefix import CHECKPOINT_TOKENS
from .._reuse.scope import Scope
from .drafts import Drafter, Guess
from .generation import Generation

MOST_SCORED = 256  # positions in a pass, each of which has logits
_LEAST_SHARED = 16  # tokens that are worth waiting for


class Progress:
    """It calls no model. The engine asks it what to feed, and tells it what came of that."""

    def __init__(self, generation: Generation, anatomy: Anatomy, rows: Rows, chunk: int) -> None:
        self.generation, self._anatomy, self._rows, self.chunk = generation, anatomy, rows, chunk
        self.prompt = np.array(generation.prompt, np.int32)
        self.tokens = self.prompt.tolist()  # and then the answer
        self.prompt_length, self._needed = len(self.tokens), generation.needed
        self.regime = anatomy.traits.regime(len(self.tokens))
        self.held = 0  # tokens that are in its row, for certain
        self.row = -1  # while it has none
        self.begun = False
        self.scored = generation.score_from  # positions whose scores need not be given
        self.turn = 0.0  # among those that are reading, the lowest goes next
        self.alone_until = 0  # after a failed pass, it shares none below this length
        self.drafter = Drafter(self.prompt)

        # Where it begins in a row, and a stateful model's point of commit from then on.
        self.start = generation.start
        self.leader: Progress | None = None  # is reading the same text
        self.awaited = 0  # the length that the leader must reach
        self.scope: Scope | None = None  # where it may resume from, and is kept
        self.lookup: Any = None  # of its prefix in the library
        self.parked: Any = None  # on disk, while memory is short
        self.marks: set[int] = set()  # lengths at which to take a checkpoint
        self.checkpoints: dict[int, dict[int, State]] = {}  # by length
        self._stops: set[int] = set()  # lengths at which others wait

    @property
    def unread(self) -> int:
        """Tokens of the prompt."""
        return max(self._needed - self.held, 0)

    @property
    def is_ready(self) -> bool:
        """False while the caller chooses its next token."""
        return self.held < len(self.tokens)

    @property
    def can_wait(self) -> bool:
        """The rows whose tokens a caller chooses advance only together."""
        return bool(self.generation.sampler or not self.generation.max_tokens)

    @property
    def is_whole(self) -> bool:
        return self._rows.holds(self.row, self.held)

    def guess(self) -> Guess:
        generation = self.generation
        answering = generation.sampler and generation.tokens and self.held + 1 == len(self.tokens)
        room = generation.max_tokens - len(generation.tokens) - 1
        return self.drafter.guess(room) if answering and room else Guess()

    def next_input(self, draft: Sequence[int] = ()) -> RowInput:
        """After a setback it feeds its answer again token by token, which gives the same bits."""
        held = self.held
        end = self._chunk_end() if self.unread else held + 1
        answers = self.generation.max_tokens and end == len(self.tokens)
        logits = end - held if self.is_scoring else bool(answers) + len(draft)
        return RowInput(self.row, [*self.tokens[held:end], *draft], logits, end == held + 1)

    @property
    def is_scoring(self) -> bool:
        return bool(self.generation.on_scores) and self.scored <= self.held < len(self.prompt) - 1

    def _chunk_end(self) -> int:
        held, stops = self.held, self.marks | self._stops
        if self._anatomy.traits.why_not_in_chunks:
            end = held + 1 if held else self._needed
        else:
            end = min([held + self.chunk, self._needed, *(n for n in stops if n > held)])
        if self.is_scoring:
            return min(end, held + MOST_SCORED)
        return min(end, self.scored) if self.generation.on_scores and held < self.scored else end

    def add(self, token: int) -> None:
        self.tokens.append(token)
        self.generation.tokens.append(token)
        self.drafter.add(token)

    def must_restart(self) -> bool:
        """Phi-3's `generate` reads everything again when the long rotation begins."""
        traits = self._anatomy.traits
        return bool(traits.rotary_changes) and self.held == traits.restarts_past and not self.unread

    def restart(self) -> None:
        self.prompt_length = self._needed = len(self.tokens)
        self.start, self.scope, self.regime = Resumption(), None, "restarted"

    def reached(self) -> None:
        """Takes what is due at this length, for a model whose layers cannot go back."""
        if not (self._anatomy.stateful and self._anatomy.resumes):
            return
        held, newest = self.held, max([self.prompt_length, *self.checkpoints])
        on_grid = held // CHECKPOINT_TOKENS > newest // CHECKPOINT_TOKENS
        if held not in self.checkpoints and (held in self.marks or on_grid):
            self.start = self.now()
            self.checkpoints[held] = dict(self.start.checkpoint)
        elif held == self.prompt_length and self._anatomy.recurs and self.generation.max_tokens > 1:
            self.start = self.now()  # a step that fails spoils a recurrent state

    def now(self) -> Resumption:
        """The latest state that it can go on from."""
        rows = self._rows
        if self.row < 0 or not self.held or (self._anatomy.stateful and not self.is_whole):
            return self.start
        return Resumption(self.held, rows.snapshots(self.row), rows.checkpoint(self.row))

    def reusable(self) -> int:
        """How many of its tokens have the keys that any prompt of its rotation would give them."""
        traits, length = self._anatomy.traits, len(self.prompt)
        ends = [self.held, length, *(change.after for change in traits.rotary_changes)]
        alike = (n for n in ends if n <= self.held and traits.regime(max(n, length)) == self.regime)
        return max(alike, default=0)

    def shares(self, other: "Progress", most: int) -> int:
        """How many leading tokens `other` could skip, of this one's first `most`."""
        if (self.regime, self.generation.tenant) != (other.regime, other.generation.tenant):
            return 0
        length = min(most, other.generation.skippable)
        ours = self.prompt if length <= len(self.prompt) else np.array(self.tokens, np.int32)
        differs = ours[:length] != other.prompt[:length]
        return int(differs.argmax()) if differs.any() else length

    def resumption(self, length: int) -> Resumption:
        """What another sequence that shares this many tokens can start from."""
        length = min(length, self.reusable())
        if length and (not self._anatomy.stateful or (length == self.held and self.is_whole)):
            return self.now()._replace(length=length)
        if length := max((stop for stop in self.checkpoints if stop <= length), default=0):
            return Resumption(length, self._rows.snapshots(self.row), self.checkpoints[length])
        return Resumption()

    def consider(self, leader: "Progress") -> None:
        """Waits for `leader` to read their common text, if that gives more than any other has."""
        shared = leader.shares(self, leader.generation.needed) * (not self.begun)
        if self._anatomy.stateful and shared < leader.held:
            shared = max((length for length in leader.checkpoints if length <= shared), default=0)
        if shared >= max(self.start.length, self.awaited) + _LEAST_SHARED:
            self.leader, self.awaited = leader, shared
            if self._anatomy.stateful:
                leader._stops.add(shared)

    def offer(self, start: Resumption) -> None:
        self.start = max(self.start, start, key=lambda each: each.length)
