"""The flags of `replay`."""

from dataclasses import fields
from typing import Any

from ..._traces.synthetic import PATTERNS, Shape
from .common import add_number, add_plot, add_size


def replay(parser: Any) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("trace", nargs="?", metavar="TRACE", help="from --dump-kv-select")
    source.add_argument("--synthetic", type=str.lower, choices=PATTERNS)
    parser.add_argument("--allow-truncated", action="store_true", help="drop a cut last record")
    parser.add_argument(
        "--policy",
        action="append",
        default=[],
        metavar="FILE.py:NAME",
        help="also run this class of your own; may be repeated",
    )
    parser.add_argument("--sweep", action="store_true", help="miss rate against pool size")
    add_plot(parser, "the sweep")
    add_number(parser, "--target-hit", None, (0, 100), "find the smallest pool with this hit %%")
    pools = parser.add_argument_group("pools (a sidecar overrides these defaults)")
    size = pools.add_mutually_exclusive_group()
    add_size(size, "--kv-resident", None, "cells in a pool (default 32768)")
    add_size(size, "--slots", None, "the same in pages")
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
