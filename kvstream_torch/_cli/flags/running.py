"""Flags of the commands that run or replay a job."""

from dataclasses import fields
from typing import Any

from ..._traces.synthetic import PATTERNS, Shape
from .common import add_cache, add_encoding, add_model, add_number, add_plot, add_size


def generate(parser: Any) -> None:
    add_model(parser)
    parser.add_argument("--prompt", help="the prompt; with --prompt-file, a question to follow it")
    parser.add_argument("--prompt-file", metavar="PATH", help="a text file, or - for stdin")
    add_encoding(parser)
    parser.add_argument("--raw", action="store_true", help="do not apply the chat template")
    parser.add_argument("--chat", action="store_true", help="go on, with a turn for each line")
    add_size(parser, "--max-new-tokens", 128, "the longest answer")
    add_number(parser, "--temperature", 0, (0, 100), "0 is greedy")
    add_size(parser, "--seed", 0, "for sampling", least=0)
    add_size(parser, "--prefill-chunk", 1024, "tokens prefilled at once", least=32)
    parser.add_argument("--dump-kv-select", metavar="PATH", help="write a trace for replay")
    parser.add_argument("--save-cache", metavar="PATH", help="save the prefilled document")
    parser.add_argument("--load-cache", metavar="PATH", help="resume from a saved document")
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
