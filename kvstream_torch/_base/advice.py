"""How a message names a setting: as a flag to a user of the commands, and as an argument to a user
of Python."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

_IN_COMMAND = "KVSTREAM_COMMAND"  # in the environment, so that a command's workers inherit it
_UNLIKE_FLAGS = {
    "format": "--kv",
    "selector": "--kv-select",
    "rows": "--parallel",
    "chunk": "--prefill-chunk",
}
_CACHE_OPTIONS = {
    *("resident", "evict", "half_life", "budget", "threshold"),
    *("prefill", "stickiness", "page", "backend"),
}


def setting(name: str, value: object = None) -> str:
    """`resident` or `resident=8192` in Python; `--kv-resident` or `--kv-resident 8192` in a
    command. `name` is the argument's."""
    if _IN_COMMAND in os.environ:
        return flag(name) if value is None else f"{flag(name)} {value}"
    return name if value is None else f"{name}={value!r}"


def flag(name: str) -> str:
    prefix = "--kv-" if name in _CACHE_OPTIONS else "--"
    return _UNLIKE_FLAGS.get(name, prefix + name.replace("_", "-"))


@contextmanager
def naming_flags() -> Iterator[None]:
    """While a command runs."""
    os.environ[_IN_COMMAND] = "1"
    try:
        yield
    finally:
        os.environ.pop(_IN_COMMAND, None)


def shown_bytes(size: float) -> str:
    if size >= 2**30:
        return f"{size / 2**30:,.2f} GiB"
    return f"{size / 2**20:.0f} MiB" if size >= 2**23 else f"{size / 2**10:,.0f} KiB"
