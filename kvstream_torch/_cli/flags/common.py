"""Flags that several commands share."""

import argparse
from typing import Any

from ..._base.advice import flag as flag_of
from ..._base.options import BACKENDS, PAGES, PREFILLS, Options, parse_number, parse_size
from ...kernels.layout import FORMATS
from ...kernels.policy import POLICIES

DEFAULT_MODEL = "ibm-granite/granite-4.0-350m"

_CACHE_FLAGS = {  # option: help
    "format": f"how pages are stored: {', '.join(FORMATS)}",
    "resident": "cells in each pool on the device",
    "evict": f"the eviction policy: {', '.join(POLICIES)}",
    "half_life": "calls over which an lrfu score halves",
    "budget": "the most cells that a query attends to, or 'all'",
    "threshold": "the share of attention below which a page is left out",
    "prefill": f"how a prompt is read: {', '.join(PREFILLS)}",
    "selector": "how pages are weighed: sketch, or none for a model's own indexer",
    "stickiness": "the favour shown to the last query's pages; 1 is none",
    "page": f"cells in a page: {', '.join(map(str, PAGES))}",
    "backend": f"the kernels: {', '.join(BACKENDS)}",
}
_REMOVED = ("tail", "scan")  # `Options.parse` says what to do without them


def cache_options(args: argparse.Namespace) -> dict[str, Any]:
    """The --kv flags that were given, unparsed."""
    given = {name: getattr(args, f"kv_{name}", None) for name in (*_CACHE_FLAGS, *_REMOVED)}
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
        default = "from the free memory" if name == "resident" else getattr(Options, name)
        text = _CACHE_FLAGS[name] + ("" if names else f" (default {default})")
        group.add_argument(flag_of(name), dest=f"kv_{name}", metavar=name.upper(), help=text)
    for name in () if names else _REMOVED:
        group.add_argument(f"--kv-{name}", help=argparse.SUPPRESS)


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
