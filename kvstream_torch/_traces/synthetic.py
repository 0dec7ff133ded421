"""Synthetic access patterns. The draws are fixed by the seed, so miss counts can be compared."""

import random
from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .trace import Trace


@dataclass(frozen=True)
class Shape:
    layers: int = 2
    calls: int = 2000
    universe: int = 40000
    width: int = 256
    tail: int = 128
    task: int = 64
    oneshot: int = 16
    every: int = 8
    seed: int = 42


_Calls = Iterator[Iterable[int]]


def _scan(shape: Shape, rng: random.Random) -> _Calls:
    for start in range(0, min(shape.calls * shape.width, shape.universe), shape.width):
        yield range(start, min(start + shape.width, shape.universe))


def _loop(shape: Shape, rng: random.Random) -> _Calls:
    for t in range(shape.calls):
        yield ((t * (shape.width // 2) + i) % shape.universe for i in range(shape.width))


def _intermittent(shape: Shape, rng: random.Random) -> _Calls:
    hot = _draw(rng, range(shape.universe), shape.width, "--width")
    cold = _draw(rng, sorted(set(range(shape.universe)) - set(hot)), shape.oneshot, "--oneshot")
    for t in range(shape.calls):
        yield hot if t % shape.every else hot + cold


def _spotty(shape: Shape, rng: random.Random) -> _Calls:
    hot = _draw(rng, range(shape.universe), shape.width, "--width")
    for t in range(shape.calls):
        start = t // 2 * shape.oneshot
        yield range(start, start + shape.oneshot) if t % 2 else hot


def _agent(shape: Shape, rng: random.Random) -> _Calls:
    task = _draw(rng, range(shape.universe), shape.task, "--task")
    for t in range(shape.calls):
        end = min((t + 1) * (shape.tail // 2), shape.universe)
        once = _draw(rng, range(shape.universe), shape.oneshot, "--oneshot")
        yield [*range(max(end - shape.tail, 0), end), *task, *once]


def _draw(rng: random.Random, ids: range | list[int], count: int, flag: str) -> list[int]:
    if count > len(ids):
        raise ValueError(f"{flag} {count} needs more ids than there are; raise --universe")
    return rng.sample(ids, count)


PATTERNS: dict[str, Callable[[Shape, random.Random], _Calls]] = {
    "scan": _scan,
    "loop": _loop,
    "agent": _agent,
    "intermittent": _intermittent,
    "spotty": _spotty,
}


def synthetic_trace(pattern: str, shape: Shape) -> "Trace":
    import numpy as np  # here, so that --help can list the patterns without it

    from .trace import Trace

    rng, words, starts = random.Random(shape.seed), array("i"), array("q")
    one = array("i", array("f", [1.0]).tobytes())
    for layer in range(shape.layers):
        for call in PATTERNS[pattern](shape, rng):
            if pages := sorted(set(call)):
                starts.append(len(words))
                words.extend([layer, len(pages), *pages])
                words.extend(one * len(pages))
    return Trace(np.array(words, np.int32), np.array(starts, np.int64))
