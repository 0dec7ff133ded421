"""A generation inside the runner: first waiting for a row, then running in one."""

from typing import Any

import numpy as np
from torch import Tensor

from .._base.options import Options
from .._hf.traits import Traits
from ..kernels.layout import MAX_QUERIES
from .generation import Generation
from .reading import Reading, Resumption
from .rows import Portion

_LEAST_SHARED = 16  # tokens that are worth waiting for


class Waiting:
    """If a running generation is reading the same text, this one waits for that, and shares it."""

    def __init__(self, generation: Generation, traits: Traits) -> None:
        self.generation, self.regime = generation, traits.regime(len(generation.prompt))
        self.prompt = np.array(generation.prompt, np.int32)
        self.inherited = Resumption()
        self.leader: Running | None = None
        self.awaited = 0  # the length that the leader must reach

    def consider(self, running: "Running") -> None:
        """Follows `running`, if that gives more than any other has."""
        ours, theirs = self.prompt[: self.generation.skippable], running.prompt
        length = min(len(ours), running.generation.needed) * (self.regime == running.regime)
        differs = ours[:length] != theirs[:length]
        shared = int(differs.argmax()) if differs.any() else length
        checkpoints = running.reading.checkpoints
        if checkpoints is not None and shared < running.held:
            shared = max((length for length in checkpoints if length <= shared), default=0)
        if shared >= max(self.inherited.length, self.awaited) + _LEAST_SHARED:
            self.leader, self.awaited = running, shared
            if checkpoints is not None:
                running.reading.stops.add(shared)


class Running:
    MOST_SCORED = 256  # positions in a pass, each of which has logits

    def __init__(
        self, waited: Waiting, row: Any, reading: Reading, traits: Traits, options: Options
    ) -> None:
        self.generation, self.prompt, self.regime = waited.generation, waited.prompt, waited.regime
        self.row, self.reading, self._traits, self._options = row, reading, traits, options
        self.tokens = list(self.generation.prompt)  # and then the answer
        self._prompt_length, self._needed = len(self.tokens), self.generation.needed
        self.held: int = row.length
        self.turn = 0.0  # among those that are reading, the lowest goes next
        self.stalled = False  # for lack of memory, until another generation ends

    @property
    def unread(self) -> int:
        """Tokens of the prompt."""
        return max(self._needed - self.held, 0)

    def begin(self) -> None:
        generation = self.generation
        generation.reused = self.held
        if generation.on_chunk:
            generation.on_chunk(generation.reused)
        if not self.unread:
            generation.finish = "length"

    def resumption(self, length: int) -> Resumption:
        """What another sequence that shares this many tokens can start from now."""
        length, checkpoints = min(length, self.row.reusable(self.regime)), self.reading.checkpoints
        if checkpoints is None or length == self.held:
            checkpoint = self.row.checkpoint()
        else:
            length = max((stop for stop in checkpoints if stop <= length), default=0)
            checkpoint = checkpoints.get(length, {})
        return Resumption(length, self.row.snapshots(), checkpoint) if length else Resumption()

    def piece(self) -> Portion:
        """What to feed next."""
        generation, held = self.generation, self.held
        end = self._chunk_end(held) if self.unread else held + 1
        scored = generation.on_scores and generation.score_from <= held and not generation.tokens
        answers = generation.max_tokens and end == len(self.tokens)
        logits = end - held if scored else int(bool(answers))
        return Portion(self.row, held, self.tokens[held:end], logits, self._prompt_length)

    def _chunk_end(self, held: int) -> int:
        generation, options = self.generation, self._options
        if self._traits.why_not_in_chunks:
            end = held + 1 if held else self._needed
        else:
            end = self.reading.chunk_end(held, self._needed)
        if not generation.on_scores or generation.tokens:
            return end
        if held < generation.score_from:
            return min(end, generation.score_from)
        if options.prefill == "sparse" and options.limit:  # past the budget, tiles look ahead
            end = min(end, max(options.limit, held + MAX_QUERIES))
        return min(end, held + self.MOST_SCORED)

    def took(self, piece: Portion, logits: Tensor) -> None:
        """Follows a pass. If the generation is complete, this sets its `finish`."""
        generation = self.generation
        held = self.held = piece.start + len(piece.tokens)
        self.reading.reached(self.row)
        if not generation.tokens:
            start = held - piece.logits
            if generation.on_scores and generation.score_from <= start:
                count = min(held, len(self.prompt) - 1) - start
                if count > 0:
                    generation.on_scores(start, logits[:count])
            if generation.on_chunk:
                generation.on_chunk(held)
        if not self.unread and generation.max_tokens:
            self._answer(logits[-1])
        elif not self.unread:
            generation.finish = "length"

    def _answer(self, logits: Tensor) -> None:
        generation = self.generation
        assert generation.choose is not None
        token = generation.choose(logits)
        self.tokens.append(token)
        generation.tokens.append(token)
        if generation.on_token and generation.on_token(token, logits):
            generation.finish = "stop"
        elif len(generation.tokens) == generation.max_tokens:
            generation.finish = "length"
        elif self._traits.rotary_changes and self.held == self._traits.restarts_past:
            self.row.cache.reset()  # as `generate` does, to read it all under the long rotation
            self._prompt_length = self._needed = len(self.tokens)
            self.held = 0
