"""Asking a task's questions of a cache that has read the prompt.

The right answer is fed in, which gives its probability and shows whether greedy decoding would have
found it. Items follow one another with their right answers, as in a conversation, and start again
from the prompt after ROOM positions.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from .feeding import Feeder
from .progress import Progress, silent
from .tasks import Item

ROOM = 512  # the most positions that questions take after the prompt


def ask(
    feeder: Feeder, tasks: dict[str, list[Item]], chunk: int, progress: Progress = silent
) -> dict[str, Tensor]:
    """For each task, the log-probabilities at each token of its answers: [tokens, vocabulary].

    It feeds `chunk` tokens a call. The feeder's own cache stays as it is.
    """
    scores = {}
    for name, items in tasks.items():
        parts = []
        with progress(name, _length(items)) as bar:
            for sitting in _sittings(items):
                tokens = [token for item in sitting for token in item.question + item.answer]
                parts.append(feeder.fork().score(tokens[:-1], chunk)[_answering(sitting)])
                bar.update(len(tokens))
        scores[name] = torch.cat(parts)
    return scores


def room(tasks: dict[str, list[Item]]) -> int:
    """The positions that these tasks need after the prompt."""
    lengths = (_length(part) for items in tasks.values() for part in _sittings(items))
    return max(lengths, default=0)


def _answering(items: list[Item]) -> list[int]:
    """The positions whose next token is part of an answer."""
    positions: list[int] = []
    end = -1
    for item in items:
        end += len(item.question) + len(item.answer)
        positions.extend(range(end - len(item.answer), end))
    return positions


def _sittings(items: list[Item]) -> Iterator[list[Item]]:
    sitting: list[Item] = []
    for item in items:
        if sitting and _length([*sitting, item]) > ROOM:
            yield sitting
            sitting = []
        sitting.append(item)
    yield sitting


def _length(items: list[Item]) -> int:
    return sum(len(item.question) + len(item.answer) for item in items)
