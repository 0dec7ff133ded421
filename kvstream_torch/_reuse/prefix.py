"""A sequence of tokens that has been read, and where it has checkpoints.

Sliding and recurrent layers cannot go back to an earlier token. A checkpoint is a copy of their
state after some of the tokens, and a model with such layers can resume only at one.
"""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from .._hf.states import State
from .scope import Scope

CHECKPOINT_TOKENS = 4096  # the most between two checkpoints
_NEWEST = 6  # checkpoints off that grid that a sequence keeps for itself: about three turns
_SHARED = 4  # and those that it keeps because other sequences pass through them too
USUAL_CHECKPOINTS = _NEWEST + _SHARED  # more than these go before any whole sequence does
_NEEDED = 3  # the newest, which a next turn resumes from
_TURN_TOKENS = 16  # a chat template may rewrite this many at a prompt's end in the next turn
_OPENING_TOKENS = 32  # two questions on one document may begin with this many of the same tokens

Checkpoint = dict[int, State]  # by layer


@dataclass(eq=False)
class Prefix:
    scope: Scope
    tokens: np.ndarray  # int32
    checkpoints: dict[int, Any] | None  # by length. None for a model that needs none

    @cached_property
    def rank(self) -> tuple[int, int]:
        """Breaks a tie between two sequences, the same way in RAM and on disk."""
        return len(self.tokens), zlib.crc32(self.tokens.tobytes())


AnyPrefix = TypeVar("AnyPrefix", bound=Prefix)


def checkpoint_marks(tokens: int, resumed: int, shared: int) -> list[int]:
    """Where to take checkpoints in a prompt that has `shared` tokens in common with an earlier one.
    That place is likely the end of a document or a system prompt, where others will part too."""
    grid = range(CHECKPOINT_TOKENS, tokens + 1, CHECKPOINT_TOKENS)
    marks = {*grid, shared - _OPENING_TOKENS, tokens - _TURN_TOKENS}
    return sorted(mark for mark in marks if mark > resumed)


def fewer_checkpoints(checkpoints: Mapping[int, Any]) -> dict[int, Any]:
    """For when memory is short: without every other one on the grid, or else of the rest. One old
    one stays, which is likely a system prompt's, and so do the newest."""
    older = sorted(checkpoints)[:-_NEEDED]
    on_grid = [stop for stop in older if stop % CHECKPOINT_TOKENS == 0]
    dropped = set((on_grid or older[1:])[::2]) if len(older) > 1 else set()
    return {stop: state for stop, state in checkpoints.items() if stop not in dropped}


def thinned(serves: Mapping[int, int]) -> list[int]:
    """The checkpoints to keep, given how many sequences each serves: those that serve the most, the
    newest, and enough others to leave no gap over CHECKPOINT_TOKENS."""
    ordered = sorted(serves)
    last_to_serve = {serves[stop]: stop for stop in ordered if serves[stop] > 1}
    wanted = {last_to_serve[count] for count in sorted(last_to_serve)[-_SHARED:]}
    wanted.update(ordered[-_NEWEST:])
    kept = [0]
    for stop, following in zip(ordered, [*ordered[1:], 0], strict=False):
        bridges = following - kept[-1] > CHECKPOINT_TOKENS or stop % CHECKPOINT_TOKENS == 0
        if stop in wanted or bridges:
            kept.append(stop)
    return kept[1:]
