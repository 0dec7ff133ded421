"""A sequence of tokens that has been read, and how far it can serve a new prompt."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeVar

import numpy as np

from .._hf.states import State, state_bytes
from .._stream.memory import held_blocks
from .._stream.stream import KVStream
from .scope import Scope

CHECKPOINT_TOKENS = 4096  # the most between two checkpoints
_EXTRA_CHECKPOINTS = 6  # those off that grid that a sequence keeps: about its last three turns

Checkpoint = dict[int, State]  # by layer: what it holds beside a stream


@dataclass(eq=False)
class Prefix:
    scope: Scope
    tokens: np.ndarray  # int32
    stops: Collection[int] | None  # lengths that it can go back to; None for any

    def shared(self, scope: Scope, tokens: np.ndarray) -> int:
        """How many leading tokens are the same. They are compared, never only their hashes."""
        length = min(len(tokens), len(self.tokens))
        differs = tokens[:length] != self.tokens[:length]
        length = int(differs.argmax()) if differs.any() else length
        return length if length and scope.matches(self.scope) else 0

    def reach(self, shared: int) -> int:
        """Where a prompt that shares this many tokens would resume."""
        if self.stops is None:
            return shared
        return max((stop for stop in self.stops if stop <= shared), default=0)

    def continues(self, other: "Prefix") -> bool:
        return self.shared(other.scope, other.tokens) == len(other.tokens)

    def covers(self, other: "Prefix") -> bool:
        """Whether it serves every prompt as well as `other` does."""
        return self.continues(other) and set(other.stops or ()) <= set(self.stops or ())


@dataclass(eq=False)
class Held(Prefix):
    """A prefix in memory. Nothing appends to its streams; requests take forks of them."""

    streams: dict[int, KVStream]
    checkpoints: dict[int, Checkpoint]  # by length

    @cached_property
    def blocks(self) -> dict[object, int]:
        """Its bytes in RAM and on the device. Prefixes that share memory share keys."""
        blocks = held_blocks(self.streams.values())
        blocks.update((id(state), state_bytes(state)) for state in self.checkpoints.values())
        return blocks | {id(self.tokens): self.tokens.nbytes}


AnyPrefix = TypeVar("AnyPrefix", bound=Prefix)


@dataclass
class Match(Generic[AnyPrefix]):
    prefix: AnyPrefix
    shared: int
    reach: int


def matches(
    prefixes: Iterable[AnyPrefix], scope: Scope, tokens: np.ndarray
) -> list[Match[AnyPrefix]]:
    """The best first; among equals, the one that comes last in `prefixes`."""
    shares = [(prefix, prefix.shared(scope, tokens)) for prefix in prefixes]
    found = [Match(prefix, shared, prefix.reach(shared)) for prefix, shared in shares if shared]
    return sorted(found, key=lambda match: match.reach)[::-1]


def thinned(stops: Iterable[int]) -> list[int]:
    """The newest checkpoints, and enough older ones to keep them 4096 tokens apart."""
    ordered = sorted(stops)
    older, newest = ordered[:-_EXTRA_CHECKPOINTS], ordered[-_EXTRA_CHECKPOINTS:]
    kept = [0]
    for stop, following in zip(older, ordered[1:], strict=False):
        if following - kept[-1] > CHECKPOINT_TOKENS or stop % CHECKPOINT_TOKENS == 0:
            kept.append(stop)
    return kept[1:] + newest
