"""The options that a file records, and those that it is loaded with."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from .._base.options import Options
from .archive import Archive

_FIXED = ("format", "page")  # these made the stored bytes
_VERSION_1 = {"prefill": "dense", "threshold": 0, "scan": "full"}  # what its writer always did
_SAVED = (
    *_FIXED,
    "budget",
    "selector",
    "stickiness",
    "resident",
    "evict",
    "half_life",
    *_VERSION_1,
)


def describe_options(options: Options) -> dict[str, Any]:
    return {name: getattr(options, name) for name in _SAVED}


def merged_options(archive: Archive, given: Mapping[str, Any]) -> dict[str, Any]:
    """The saved options, under those that the caller gives."""
    recorded = archive.description["options"] | (_VERSION_1 if archive.version == 1 else {})
    saved = {name: recorded[name] for name in _SAVED}
    wanted = Options.parse(**saved | dict(given))
    for name in _FIXED:
        if getattr(wanted, name) != saved[name]:
            raise ValueError(
                f"the cache was saved with {name}={saved[name]}, which cannot change; leave "
                f"{name} out, or prefill again"
            )
    return asdict(wanted)
