"""How well a setting finds the planted facts, item by item beside dense attention."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .dense import divergence
from .intervals import Interval, change_interval, mean_interval
from .tasks import Item

DEPTHS = 4  # equal parts of the prompt


class Outcome(NamedTuple):
    """Of one item."""

    depth: float
    found: bool
    dense_found: bool
    probability: float  # of the whole right answer
    dense_probability: float
    kl: float  # the mean over the answer's tokens


@dataclass(frozen=True)
class Recall:
    """Means over some items. Each change is ours less dense attention's, on the same items."""

    items: int
    found: int
    dense_found: int
    probability: float
    dense_probability: float
    kl: float
    intervals: dict[str, Interval]  # 95%: "found_change" (a share), "probability_change" and "kl"


@dataclass(frozen=True)
class TaskScore:
    recall: Recall
    by_depth: list[Recall | None]  # from the prompt's start; None where no answer lies


def outcomes(items: list[Item], scores: Tensor, dense_scores: Tensor) -> list[Outcome]:
    """Both are log-probabilities, as `ask` gives them."""
    right = torch.tensor([token for item in items for token in item.answer])
    sizes = [len(item.answer) for item in items]

    def found(side: Tensor) -> list[bool]:
        return [bool(hits.all()) for hits in (side.argmax(-1) == right).split(sizes)]

    def probabilities(side: Tensor) -> list[float]:
        return [float(part.sum().exp()) for part in side.gather(1, right[:, None]).split(sizes)]

    columns = (
        [item.depth for item in items],
        *map(found, (scores, dense_scores)),
        *map(probabilities, (scores, dense_scores)),
        [float(part.mean()) for part in divergence(dense_scores, scores).split(sizes)],
    )
    return [Outcome(*row) for row in zip(*columns, strict=True)]


def recall_of(some: Sequence[Outcome]) -> Recall:
    _, found, dense_found, probability, dense_probability, kl = torch.tensor(some).T
    gained, lost = int((found > dense_found).sum()), int((found < dense_found).sum())
    return Recall(
        items=len(some),
        found=int(found.sum()),
        dense_found=int(dense_found.sum()),
        probability=float(probability.mean()),
        dense_probability=float(dense_probability.mean()),
        kl=float(kl.mean()),
        intervals={
            "found_change": change_interval(gained, lost, len(some)),
            "probability_change": mean_interval(probability - dense_probability, block=1),
            "kl": mean_interval(kl, block=1),
        },
    )


def by_depth(some: Sequence[Outcome]) -> list[Recall | None]:
    parts = ([one for one in some if int(one.depth * DEPTHS) == part] for part in range(DEPTHS))
    return [recall_of(part) if part else None for part in parts]


def task_score(some: Sequence[Outcome]) -> TaskScore:
    return TaskScore(recall_of(some), by_depth(some))
