"""Every flag. This imports nothing heavy, so that --help answers at once."""

import argparse
from dataclasses import fields
from typing import Any, NoReturn

from .._options import BACKENDS, PAGES, Options, parse_number, parse_size
from .._replay.synthetic import PATTERNS, Shape
from ..kernels.layout import FORMATS, SELECTORS
from ..kernels.policy import POLICIES
from .output import note, one_line
from .shapes import SHAPES

DEFAULT_MODEL = "ibm-granite/granite-4.0-350m"

_CACHE_FLAGS = {  # option: (flag, help)
    "format": ("--kv", f"how pages are stored: {', '.join(FORMATS)}"),
    "resident": ("--kv-resident", "cells in each pool on the device"),
    "evict": ("--kv-evict", f"the eviction policy: {', '.join(POLICIES)}"),
    "half_life": ("--kv-half-life", "calls over which an lrfu score halves"),
    "budget": ("--kv-budget", "cells that a query attends to, or 'all'"),
    "selector": ("--kv-select", f"how pages are weighed: {', '.join(SELECTORS)}"),
    "stickiness": ("--kv-stickiness", "the favour shown to the last query's pages; 1 is none"),
    "page": ("--kv-page", f"cells in a page: {', '.join(map(str, PAGES))}"),
    "backend": ("--kv-backend", f"the kernels: {', '.join(BACKENDS)}"),
}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs, allow_abbrev=False)  # a new flag would break an abbreviation

    def error(self, message: str) -> NoReturn:
        note(f"error: {one_line(message)}; see '{self.prog} --help'")
        self.exit(2)


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="kvstream", description="A KV cache that streams from RAM.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, add_flags, summary in (
        ("generate", _generate, "answer a prompt through the streaming cache"),
        ("replay", _replay, "compare eviction policies and pool sizes on a trace"),
        ("parity", _parity, "check that streaming changes no bit on this machine"),
        ("bench", _bench, "time the cache beside transformers' own"),
        ("eval", _eval, "measure what settings lose against dense attention"),
    ):
        command = commands.add_parser(name, help=summary, description=summary)
        add_flags(command)
        command.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser


def cache_options(args: argparse.Namespace) -> dict[str, Any]:
    """The --kv flags that were given, unparsed."""
    given = {name: getattr(args, f"kv_{name}", None) for name in _CACHE_FLAGS}
    return {name: value for name, value in given.items() if value is not None}


def _generate(parser: Any) -> None:
    _model(parser)
    parser.add_argument("--prompt", help="the prompt; with --prompt-file, a question to follow it")
    parser.add_argument("--prompt-file", metavar="PATH", help="a text file, or - for stdin")
    _encoding(parser)
    parser.add_argument("--raw", action="store_true", help="do not apply the chat template")
    parser.add_argument("--chat", action="store_true", help="go on, with a turn for each line")
    _size(parser, "--max-new-tokens", 128, "the longest answer")
    _number(parser, "--temperature", 0, (0, 100), "0 is greedy")
    _size(parser, "--seed", 0, "for sampling", least=0)
    _size(parser, "--prefill-chunk", 1024, "tokens prefilled at once", least=32)
    parser.add_argument("--dump-kv-select", metavar="PATH", help="write a trace for replay")
    parser.add_argument("--save-cache", metavar="PATH", help="save the prefilled document")
    parser.add_argument("--load-cache", metavar="PATH", help="resume from a saved document")
    _cache(parser)


def _replay(parser: Any) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("trace", nargs="?", metavar="TRACE", help="from --dump-kv-select")
    source.add_argument("--synthetic", type=str.lower, choices=PATTERNS)
    parser.add_argument("--allow-truncated", action="store_true", help="drop a cut last record")
    parser.add_argument("--sweep", action="store_true", help="miss rate against pool size")
    _plot(parser, "the sweep")
    _number(parser, "--target-hit", None, (0, 100), "find the smallest pool with this hit %%")
    pools = parser.add_argument_group("pools (a sidecar overrides these defaults)")
    _size(pools, "--slots", None, "pages in a pool (default 8192)")
    _size(pools, "--bytes", None, "bytes in a page (default 4224)")
    _size(pools, "--page", None, "cells in a page (default 4)")
    _number(pools, "--lambda", None, (0, 1), "the LRFUs' decay (default 0.5)", dest="decay")
    _size(pools, "--decay-every", None, "calls to each decay (default 64)")
    _number(pools, "--gain", 1, (0, 1e6), "lrfu-weighted's reward")
    _number(pools, "--top-frac", 0.9, (0, 1), "the share of a call's weight that it rewards")
    patterns = parser.add_argument_group("synthetic patterns")
    for field in fields(Shape):
        least = 0 if field.name in ("tail", "task", "oneshot", "seed") else 1
        _size(patterns, f"--{field.name}", field.default, "", least=least, most=2**31 - 1)


def _parity(parser: Any) -> None:
    _device(parser)
    _size(parser, "--context", 8192, "tokens stored before the first call", least=512)
    _size(parser, "--calls", 24, "for each format and policy")
    _size(parser, "--seed", 0, "", least=0)
    _cache(parser, "format", "evict", "backend", title="narrow the check; lists take commas")


def _bench(parser: Any) -> None:
    subject = parser.add_mutually_exclusive_group()
    subject.add_argument(
        "--shape",
        type=str.lower,
        choices=SHAPES,
        default=next(iter(SHAPES)),
        help="a model with random weights (default %(default)s)",
    )
    subject.add_argument("--model", help="a real model instead: a hub name or a folder")
    subject.add_argument(
        "--attention",
        metavar="4x4x64",
        help="one layer's attention instead: KV heads x query heads for each x head size",
    )
    _size(parser, "--layers", None, "build only this many layers of --shape")
    _device(parser)
    parser.add_argument("--contexts", default="1k,8k,32k,128k", help="(default %(default)s)")
    parser.add_argument(
        "--caches",
        help="from kvstream, kvstream:POLICY, static, dynamic, quantized and offloaded "
        "(default: ours and every peer that the device can run)",
    )
    _size(parser, "--tokens", 16, "decode steps timed for each cache")
    _size(parser, "--prefill", 1024, "longer contexts are filled with random data", least=0)
    _size(parser, "--prefill-rounds", 1, "prefills timed for each cache")
    _plot(parser, "time against context")
    _cache(parser)


def _eval(parser: Any) -> None:
    parser.add_argument("text", metavar="TEXT_FILE", help="or - for stdin")
    _encoding(parser)
    _model(parser)
    _size(parser, "--context", None, "tokens prefilled (default 8k, or as many as fit)")
    _size(parser, "--tokens", 256, "tokens scored after them")
    parser.add_argument("--needles", action="store_true", help="also hide 12 facts and ask each")
    _plot(parser, "loss and misses")
    _cache(parser, title="settings; lists take commas, and every combination runs")


def _model(parser: Any) -> None:
    parser.add_argument(
        "--model", default=DEFAULT_MODEL, help="a hub name or a folder (default %(default)s)"
    )
    _device(parser)


def _device(parser: Any) -> None:
    parser.add_argument("--device", default="auto", help="cpu, cuda or cuda:N (default: a GPU)")
    parser.add_argument(
        "--dtype",
        default="auto",
        help="float32, float16 or bfloat16 (default: bfloat16 where the processor has it)",
    )


def _encoding(parser: Any) -> None:
    parser.add_argument("--encoding", help="the file's, when it is not UTF-8, UTF-16 or UTF-32")


def _plot(parser: Any, what: str) -> None:
    parser.add_argument("--plot", metavar="FILE.png", help=f"draw {what}")


def _cache(parser: Any, *names: str, title: str = "the cache") -> None:
    group = parser.add_argument_group(title)
    for name in names or _CACHE_FLAGS:
        flag, text = _CACHE_FLAGS[name]
        text += "" if names else f" (default {getattr(Options, name)})"
        group.add_argument(flag, dest=f"kv_{name}", metavar=name.upper(), help=text)


def _size(parser: Any, flag: str, default: Any, text: str, **bounds: int) -> None:
    _checked(parser, flag, default, text, lambda value: parse_size("it", value, **bounds))


def _number(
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
