"""What a waiting user should be told: that a kernel is compiling, or that something is slow."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

# Takes the name of the kernel that begins to compile, and how many kernels its backend has.
Watcher = Callable[[str, int], None]

_kernels: defaultdict[str, set[str]] = defaultdict(set)  # their names, by package
_watchers: list[Watcher] = []


def say(message: str) -> None:
    print(f"kvstream: {message}", file=sys.stderr, flush=True)


@cache
def say_once(message: str) -> None:
    say(message)


def count_kernel(function: Callable[..., Any]) -> None:
    """Counts a function among its backend's kernels, so that a progress bar has a total."""
    _siblings(function).add(function.__name__)


def announce_compiling(function: Callable[..., Any], processor: str) -> None:
    """Each kernel is announced, since some first run long after the others."""
    name = function.__name__.lstrip("_")
    if _watchers:
        _watchers[-1](name, len(_siblings(function)))
    else:
        say(f"compiling the {processor} kernel {name}; later runs will find it on disk")


@contextmanager
def watching_compiles(watcher: Watcher) -> Iterator[None]:
    """Within the block, each compilation is reported to `watcher` and is not printed."""
    _watchers.append(watcher)
    try:
        yield
    finally:
        _watchers.remove(watcher)


def _siblings(function: Callable[..., Any]) -> set[str]:
    return _kernels[function.__module__.rpartition(".")[0]]
