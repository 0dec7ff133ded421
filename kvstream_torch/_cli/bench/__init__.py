"""kvstream bench"""

import argparse
from dataclasses import asdict
from typing import Any

import torch

from ..._base.options import Options, parse_size
from ..._measure.hardware import describe
from .. import plots
from ..flags.common import cache_options
from ..output import mib, print_json, print_table, progress, shown
from .attention import AttentionBench
from .timing import Bench

_RANDOM_DATA = "selections came from random data, so these hit rates say little about real text"
_BANDWIDTH = "GB/s is the bytes that a step must read (modelled) over its measured time"


def run(args: argparse.Namespace) -> None:
    options = Options.parse(**cache_options(args))
    contexts = [parse_size("each of --contexts", text) for text in args.contexts.split(",")]
    if args.layers and (args.model or args.attention):
        raise ValueError("--layers shortens a --shape; leave it out with --model or --attention")
    plots.check(args.plot)
    torch.manual_seed(0)
    bench: Bench
    if args.attention:
        bench = AttentionBench(args, options)
    else:
        from .model import ModelBench

        bench = ModelBench(args, options)
    with progress("bench", len(contexts), "context") as bar, torch.inference_mode():
        rows = []
        for context in contexts:
            rows += bench.measure(context)
            bar.update()
    result = {
        "subject": bench.subject,
        "hardware": describe(bench.device),
        "dtype": str(bench.dtype).removeprefix("torch."),
        "options": asdict(options),
        "floor_ms": bench.floor_ms(),
        "rows": [asdict(row) for row in rows],
        "notes": [_RANDOM_DATA, _BANDWIDTH],
    }
    if args.plot:
        plots.draw_bench(result, args.plot)
    (print_json if args.json else _print)(result)


def _print(result: dict[str, Any]) -> None:
    print("{subject} in {dtype}, on {hardware}".format(**result))
    if result["floor_ms"]:
        print(f"The floor, with an empty context: {result['floor_ms']:.2f} ms a token")
    print()
    header = ("cache", "context", "ms/token", "x first", "prefill s", "device MiB", "RAM MiB")
    timed = [row for row in result["rows"] if not row["skipped"]]
    first = {row["context"]: row["ms_per_token"] for row in reversed(timed)}
    print_table(
        (*header, "GB/s", "hit rate"),
        (
            (
                row["cache"],
                f"{row['context']:,}",
                f"{row['ms_per_token']:.2f}",
                f"{row['ms_per_token'] / first[row['context']]:.2f}",
                shown(row["prefill_s"], ".2f"),
                mib(row["device_bytes"]),
                mib(row["host_bytes"]),
                f"{row['gb_per_s']:.1f}",
                shown(row["hit_rate"], ".1%"),
            )
            for row in timed
        ),
    )
    print()
    for row in result["rows"]:
        if row["skipped"]:
            print("Skipped {cache} at {context:,}: {skipped}".format(**row))
    for text in result["notes"]:
        print(f"Note: {text}")
