"""Flags that several commands share."""

import argparse
from typing import Any

from ..._base.options import (
    BACKENDS,
    PAGES,
    PREFILLS,
    SCANS,
    TAILS,
    Options,
    parse_number,
    parse_size,
)
from ...kernels.layout import FORMATS, SELECTORS
from ...kernels.policy import POLICIES

DEFAULT_MODEL = "ibm-granite/granite-4.0-350m"

_CACHE_FLAGS = {  # option: (flag, help)
    "format": ("--kv", f"how pages are stored: {', '.join(FORMATS)}"),
    "resident": ("--kv-resident", "cells in each pool on the device"),
    "evict": ("--kv-evict", f"the eviction policy: {', '.join(POLICIES)}"),
    "half_life": ("--kv-half-life", "calls over which an lrfu score halves"),
    "budget": ("--kv-budget", "the most cells that a query attends to, or 'all'"),
    "threshold": ("--kv-threshold", "the share of attention below which a page is left out"),
    "tail": ("--kv-tail", f"what becomes of the pages below it: {', '.join(TAILS)}"),
    "prefill": ("--kv-prefill", f"how a prompt is read: {', '.join(PREFILLS)}"),
    "scan": ("--kv-scan", f"which groups a decoding query weighs: {', '.join(SCANS)}"),
    "selector": ("--kv-select", f"how pages are weighed: {', '.join(SELECTORS)}"),
    "stickiness": ("--kv-stickiness", "the favour shown to the last query's pages; 1 is none"),
    "page": ("--kv-page", f"cells in a page: {', '.join(map(str, PAGES))}"),
    "backend": ("--kv-backend", f"the kernels: {', '.join(BACKENDS)}"),
}


def cache_options(args: argparse.Namespace) -> dict[str, Any]:
    """The --kv flags that were given, unparsed."""
    given = {name: getattr(args, f"kv_{name}", None) for name in _CACHE_FLAGS}
    return {name: value for name, value in given.items() if value is not None}


def add_model(parser: Any) -> None:
    parser.add_argument(
        "--model", default=DEFAULT_MODEL, help="a hub name or a folder (default %(default)s)"
    )
    add_device(parser)


def add_device(parser: Any) -> None:
    parser.add_argument("--device", default="auto", help="cpu, cuda or cuda:N (default: a GPU)")
    parser.add_argument(
        "--dtype",
        default="auto",
        help="float32, float16 or bfloat16 (default: bfloat16 where the processor has it)",
    )


def add_encoding(parser: Any) -> None:
    parser.add_argument("--encoding", help="the file's, when it is not UTF-8, UTF-16 or UTF-32")


def add_plot(parser: Any, what: str) -> None:
    parser.add_argument("--plot", metavar="FILE.png", help=f"draw {what}")


def add_cache(parser: Any, *names: str, title: str = "the cache") -> None:
    group = parser.add_argument_group(title)
    for name in names or _CACHE_FLAGS:
        flag, text = _CACHE_FLAGS[name]
        text += "" if names else f" (default {getattr(Options, name)})"
        group.add_argument(flag, dest=f"kv_{name}", metavar=name.upper(), help=text)


def add_size(parser: Any, flag: str, default: Any, text: str, **bounds: int) -> None:
    _checked(parser, flag, default, text, lambda value: parse_size("it", value, **bounds))


def add_number(
    parser: Any, flag: str, default: Any, bounds: tuple[float, float], text: str, **more: Any
) -> None:
    _checked(parser, flag, default, text, lambda value: parse_number("it", value, *bounds), **more)


def _checked(parser: Any, flag: str, default: Any, text: str, parse: Any, **more: Any) -> None:
    def convert(value: str) -> Any:
        try:
            return parse(value)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    text += "" if default is None else f" (default {default})"
    parser.add_argument(flag, type=convert, default=default, metavar="N", help=text, **more)
