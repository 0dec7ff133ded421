"""Asking a task's questions of a cache that has read the prompt.

The right answer is fed in, and counts as given when each of its tokens was the likeliest. That is
what greedy decoding would find, in fewer calls. Items follow one another with their right answers,
as in a conversation, and start again from the prompt after ROOM positions.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ..kernels.layout import MAX_QUERIES
from .feeding import Feeder
from .progress import Progress
from .tasks import NEEDLES, Item

ROOM = 512  # the most positions that questions take after the prompt

# Feeds a sitting's items, and returns the likeliest token at each place of each answer.
Guesser = Callable[[Feeder, str, list[Item]], list[Tensor]]


def ask(
    feeder: Feeder, tasks: dict[str, list[Item]], guess: Guesser, progress: Progress
) -> dict[str, list[bool]]:
    """Whether each item was answered. The feeder's own cache stays as it is."""
    answered: dict[str, list[bool]] = {name: [] for name in tasks}
    for name, items in tasks.items():
        with progress(name, _length(items)) as bar:
            for sitting in _sittings(name, items):
                guesses = zip(guess(feeder.fork(), name, sitting), sitting, strict=True)
                answered[name] += [tokens.tolist() == item.answer for tokens, item in guesses]
                bar.update(_length(sitting))
    return answered


def guess_at_once(feeder: Feeder, name: str, items: list[Item]) -> list[Tensor]:
    """For dense attention, where the size of a call changes nothing."""
    tokens = [token for item in items for token in item.question + item.answer]
    likeliest, guesses, end = feeder(tokens, len(tokens)).argmax(-1), [], -1
    for question, answer in items:
        end += len(question) + len(answer)
        guesses.append(likeliest[end - len(answer) : end])
    return guesses


def guess_in_turn(feeder: Feeder, name: str, items: list[Item]) -> list[Tensor]:
    """A question is one call, as a user's is. In a call of up to MAX_QUERIES tokens each selects
    as it would alone, so those serve for decoding: of answers, and of the needles' questions."""
    guesses = []
    for question, answer in items:
        first = feeder.read(question, MAX_QUERIES if name == NEEDLES else len(question))
        logits = torch.cat([first.float().cpu(), feeder.score(answer, MAX_QUERIES)[:-1]])
        guesses.append(logits.argmax(-1))
    return guesses


def room(tasks: dict[str, list[Item]]) -> int:
    """The positions that these tasks need after the prompt."""
    lengths = (_length(part) for name, items in tasks.items() for part in _sittings(name, items))
    return max(lengths, default=0)


def _sittings(name: str, items: list[Item]) -> Iterator[list[Item]]:
    sitting: list[Item] = []
    for item in items:
        if sitting and (name == NEEDLES or _length([*sitting, item]) > ROOM):
            yield sitting
            sitting = []
        sitting.append(item)
    yield sitting


def _length(items: list[Item]) -> int:
    return sum(len(question) + len(answer) for question, answer in items)
