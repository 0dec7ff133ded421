"""How long work tells its caller where it is. Nothing in this package prints."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from tqdm import tqdm

# Takes a label and a count of tokens, and gives a bar with tqdm's `update`.
Progress = Callable[[str, int], AbstractContextManager[Any]]


def silent(label: str, total: int) -> Any:
    return tqdm(disable=True)
