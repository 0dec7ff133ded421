"""Flags of the commands that run or replay a job."""

import argparse
from dataclasses import fields
from os.path import expanduser
from typing import Any

from ..._base.options import parse_size
from ..._traces.synthetic import PATTERNS, Shape
from .common import add_cache, add_encoding, add_model, add_number, add_plot, add_size

SEEDS = range(-(2**63), 2**64)  # what torch.manual_seed takes


def generate(parser: Any) -> None:
    add_model(parser)
    parser.add_argument("--prompt", help="the prompt; with --prompt-file, a question to follow it")
    _add_path(parser, "--prompt-file", "a text file, or - for stdin")
    add_encoding(parser)
    parser.add_argument("--raw", action="store_true", help="do not apply the chat template")
    parser.add_argument("--chat", action="store_true", help="go on, with a turn for each line")
    add_size(parser, "--max-new-tokens", 128, "the longest answer")
    add_number(parser, "--temperature", 0, (0, 100), "0 is greedy")
    parser.add_argument("--seed", type=seed, default=0, help="for sampling (default 0)")
    add_size(parser, "--prefill-chunk", 1024, "tokens prefilled at once", least=32)
    _add_path(parser, "--dump-kv-select", "write a trace for replay")
    _add_path(parser, "--save-cache", "save the prefilled document")
    _add_path(parser, "--load-cache", "resume from a saved document")
    add_cache(parser)


def replay(parser: Any) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("trace", nargs="?", metavar="TRACE", help="from --dump-kv-select")
    source.add_argument("--synthetic", type=str.lower, choices=PATTERNS)
    parser.add_argument("--allow-truncated", action="store_true", help="drop a cut last record")
    parser.add_argument("--sweep", action="store_true", help="miss rate against pool size")
    add_plot(parser, "the sweep")
    add_number(parser, "--target-hit", None, (0, 100), "find the smallest pool with this hit %%")
    pools = parser.add_argument_group("pools (a sidecar overrides these defaults)")
    add_size(pools, "--slots", None, "pages in a pool (default 8192)")
    add_size(pools, "--bytes", None, "bytes in a page (default 4224)")
    add_size(pools, "--page", None, "cells in a page (default 4)")
    add_number(pools, "--lambda", None, (0, 1), "the LRFUs' decay (default 0.5)", dest="decay")
    add_size(pools, "--decay-every", None, "calls to each decay (default 64)")
    add_number(pools, "--gain", 1, (0, 1e6), "lrfu-weighted's reward")
    add_number(pools, "--top-frac", 0.9, (0, 1), "the share of a call's weight that it rewards")
    patterns = parser.add_argument_group("synthetic patterns")
    for field in fields(Shape):
        least = 0 if field.name in ("tail", "task", "oneshot", "seed") else 1
        add_size(patterns, f"--{field.name}", field.default, "", least=least, most=2**31 - 1)


def seed(value: str) -> int:
    try:
        number = int(value)
    except ValueError:
        number = parse_size("seed", value, least=0, most=SEEDS[-1])  # such as 1k
    if number not in SEEDS:
        raise argparse.ArgumentTypeError(f"it must be from -2^63 to 2^64 - 1, not {value}")
    return number


def _add_path(parser: Any, flag: str, text: str) -> None:
    """A shell leaves the ~ alone in quotes, and in --flag=~/path."""
    parser.add_argument(flag, type=expanduser, metavar="PATH", help=text)
