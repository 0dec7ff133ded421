"""The options that a file records, and those that it is loaded with."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from .._base.options import Affects, Options
from .archive import Archive, ParseError


def describe_options(options: Options) -> dict[str, Any]:
    return options.affecting(~Affects.KERNELS)


def merged_options(archive: Archive, given: Mapping[str, Any]) -> dict[str, Any]:
    """The options that the file was made under, except where the caller gives others."""
    try:
        saved = Options.parse(**archive.description["options"])
    except ValueError as error:
        raise ParseError(str(error)) from None
    wanted = Options.parse(**asdict(saved) | dict(given))
    for name, value in saved.affecting(Affects.BYTES).items():
        if getattr(wanted, name) != value:
            raise ValueError(
                f"the cache was saved with {name}={value}, which cannot change; leave "
                f"{name} out, or prefill again"
            )
    return asdict(wanted)
