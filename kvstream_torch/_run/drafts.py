"""Guessing a sequence's next tokens from its own text, and deciding which guesses to check.

Nothing here reads a clock, so the same requests make the same passes on any machine.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..kernels.layout import MAX_QUERIES

_LEAST_MATCH, _LONGEST_MATCH = 3, 64  # tokens before a guess that equal the latest ones
_LEAST_DOUBT, _FIRST_DOUBT, _MOST_DOUBT = 1.0, 3.0, 256.0
_LEAST_CHANCE = 0.3  # that a token of a draft is reached, and right
_DRAFT_COST = 0.1  # of a pass with drafts, beside its tokens, in passes of one token


class Guess(NamedTuple):
    tokens: Sequence[int] = ()
    chances: Sequence[float] = ()  # that each is right, with all before it


class Drafter:
    """After a match of m tokens, the copy goes on with a chance of m / (m + doubt). Wrong drafts
    raise the doubt, so that only longer matches are tried, and right tokens lower it."""

    def __init__(self, prompt: np.ndarray) -> None:
        self._text, self._length = prompt, len(prompt)
        self._doubt = _FIRST_DOUBT

    def add(self, token: int) -> None:
        if self._length == len(self._text):
            self._text = np.pad(self._text, (0, 1024 + self._length // 8))
        self._text[self._length] = token
        self._length += 1

    def guess(self, most: int) -> Guess:
        text = self._text[: self._length]
        end, matched = _latest_longest_match(text)
        if matched < _LEAST_MATCH:
            return Guess()
        matches = matched + np.arange(min(most, MAX_QUERIES - 1))
        chances = np.cumprod(matches / (matches + self._doubt))
        chances = chances[chances >= _LEAST_CHANCE]
        # A copy that reaches the end of the text repeats itself.
        return Guess(
            np.resize(text[end : end + len(chances)], len(chances)).tolist(), list(chances)
        )

    def learn(self, drafted: int, accepted: int) -> None:
        doubt = self._doubt * 0.9**accepted * (2 if accepted < drafted else 1)
        self._doubt = min(max(doubt, _LEAST_DOUBT), _MOST_DOUBT)


def _latest_longest_match(text: np.ndarray) -> tuple[int, int]:
    """Where an earlier copy of the text's last tokens ends, and how many it has."""
    ends, matched = np.flatnonzero(text[:-1] == text[-1]) + 1, 1
    if not len(ends):
        return 0, 0
    while matched < _LONGEST_MATCH:
        longer = ends[ends > matched]
        longer = longer[text[longer - matched - 1] == text[-matched - 1]]
        if not len(longer):
            break
        ends, matched = longer, matched + 1
    return int(ends[-1]), matched


def token_cost(model: Any) -> float:
    """What one more token adds to a pass of one. It is small while reading the weights sets the
    pace, and larger where each token needs other experts."""
    config = vars(model.config.get_text_config(decoder=True))
    if (config.get("num_experts_per_tok") or 0) and any(
        config.get(name) for name in ("num_local_experts", "num_experts", "n_routed_experts")
    ):
        return 0.3
    return 0.16 if model.device.type == "cpu" else 0.04


def worth_checking(
    guesses: Sequence[Guess], widths: Sequence[int], pads: bool, cost: float, most: int
) -> list[Sequence[int]]:
    """The drafts that promise the most tokens for a pass's time. `pads` makes every row as wide as
    the widest, and a pass has at most `most` tokens."""
    rows = len(guesses)
    best, drafted = rows / (1 + cost * (rows - 1)), 0
    for width in widths if any(guess.tokens for guess in guesses) else ():
        chances = [chance for guess in guesses for chance in guess.chances[: width - 1]]
        tokens = rows * width if pads else rows + len(chances)
        rate = (rows + sum(chances)) / (1 + _DRAFT_COST + cost * (tokens - 1))
        if rate > best and tokens <= most:
            best, drafted = rate, width - 1
    return [guess.tokens[:drafted] for guess in guesses]
