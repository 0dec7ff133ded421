"""Flags of the commands that measure."""

from argparse import SUPPRESS
from typing import Any

from ..._measure.shapes import SHAPES
from ..._measure.tasks import LEAST_ITEMS, MOST_ITEMS, TASKS
from .common import add_cache, add_device, add_encoding, add_model, add_plot, add_size
from .running import seed


def parity(parser: Any) -> None:
    add_device(parser)
    add_size(parser, "--context", 8192, "tokens stored before the first call", least=512)
    add_size(parser, "--calls", 24, "for each format and policy")
    parser.add_argument("--seed", type=seed, default=0, metavar="N", help="(default 0)")
    add_cache(parser, "format", "evict", "backend", title="narrow the check; lists take commas")


def bench(parser: Any) -> None:
    subject = parser.add_mutually_exclusive_group()
    subject.add_argument(
        "--shape",
        type=str.lower,
        choices=SHAPES,
        help=f"a model with random weights (default {next(iter(SHAPES))})",
    )
    subject.add_argument("--model", help="a real model instead: a hub name or a folder")
    subject.add_argument(
        "--attention",
        metavar="4x4x64",
        help="one layer's attention instead: KV heads x query heads for each x head size",
    )
    add_size(parser, "--layers", None, "build only this many layers of --shape")
    parser.add_argument(
        "--text", metavar="FILE", help="time the whole job: read this with --model, then answer"
    )
    add_encoding(parser)
    parser.add_argument("--job", action="store_true", help="time the whole job on random tokens")
    add_device(parser)
    parser.add_argument("--contexts", help="(default 1k,8k,32k,128k, or 8k for the whole job)")
    parser.add_argument(
        "--caches",
        help="from kvstream, static, dynamic, quantized and offloaded; also kvstream:POLICY, "
        "kvstream:OPTION=VALUE and static+compiled (default: ours and the "
        "peers that the device can run)",
    )
    add_size(parser, "--tokens", 16, "decode steps timed for each cache")
    add_size(parser, "--prefill", 1024, "longer contexts are filled with random data", least=0)
    add_size(parser, "--prefill-rounds", 1, "prefills timed for each cache")
    add_size(parser, "--prefill-chunk", None, "ours in the whole job; peers get their best")
    add_plot(parser, "time against context")
    add_cache(parser)


def evaluate(parser: Any) -> None:
    parser.add_argument("text", metavar="TEXT_FILE", help="or - for stdin")
    add_encoding(parser)
    add_model(parser)
    add_size(parser, "--context", None, "tokens prefilled (default 8k, or as many as fit)")
    add_size(parser, "--tokens", 256, "tokens scored after them")
    parser.add_argument("--tasks", help=f"also plant and ask some of {', '.join(TASKS)}, or all")
    parser.add_argument("--needles", action="store_true", help=SUPPRESS)  # to name its successor
    items = "questions for keys; the other tasks get a half or a quarter (default 64, if they fit)"
    add_size(parser, "--items", None, items, least=LEAST_ITEMS, most=MOST_ITEMS)
    parser.add_argument("--seed", type=seed, default=0, metavar="N", help="of the planted facts")
    parser.add_argument(
        "--keep", metavar="FOLDER", help="keep prefills and dense results here, for later runs"
    )
    parser.add_argument(
        "--no-split",
        action="store_true",
        help="skip the runs that show what prefill, selection and format each lose",
    )
    add_plot(parser, "loss and misses")
    add_cache(parser, title="settings; lists take commas, and every combination runs")
