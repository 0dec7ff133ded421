"""kvstream replay"""

import argparse
from dataclasses import fields
from typing import Any

from .._traces.advice import smallest_pool, sweep
from .._traces.policies import POLICIES
from .._traces.report import Replay
from .._traces.synthetic import Shape, synthetic_trace
from .._traces.trace import read_trace
from . import plots
from .output import print_json, print_table, progress, shown


def run(args: argparse.Namespace) -> None:
    plots.check(args.plot)
    if args.synthetic:
        shape = Shape(**{field.name: getattr(args, field.name) for field in fields(Shape)})
        trace = synthetic_trace(args.synthetic, shape)
    else:
        trace = read_trace(args.trace, allow_truncated=args.allow_truncated)
    decay = args.decay, args.decay_every, args.gain, args.top_frac
    replay = Replay(trace, args.slots, args.bytes, args.page, *decay)
    sweeping = args.sweep or args.plot
    total = None if sweeping or args.target_hit is not None else replay.lookups * len(POLICIES)
    with progress("replay", total, "lookup") as bar:
        replay.progress = bar.update
        result = replay.report()
        if args.target_hit is not None:
            result["target"] = smallest_pool(replay, args.target_hit)
        if sweeping:
            result["sweep"] = sweep(replay)
    if args.plot:
        plots.draw_sweep(result["sweep"], args.plot)
    if args.json:
        print_json(result)
        return
    _print_counts(result)
    if args.sweep:
        _print_sweep(result["sweep"])
    if target := result.get("target"):
        print(
            f"\nThe smallest pool with a hit rate of {args.target_hit:g}% reaches "
            f"{target['hit_pct']}%, in {target['device_mib']:,} MiB on the device:\n"
            f"{target['flags']}"
        )


def _print_counts(result: dict[str, Any]) -> None:
    print(
        "{calls:,} calls, {lookups:,} lookups, {unique:,} distinct pages; ".format(**result), end=""
    )
    print(f"{result['slots']:,} slots in each pool\n")
    print_table(
        ("policy", "misses", "hit %", "MiB read", "over compulsory"),
        (
            (
                name,
                f"{row['misses']:,}",
                shown(row["hit_pct"], ".1f"),
                f"{row['read_mib']:,.1f}",
                f"{row['over_compulsory']:,}",
            )
            for name, row in result["policies"].items()
        ),
    )
    if overflows := result["policies"]["clock"]["overflows"]:
        print(f"\nOVERFLOW (too few resident cells): {overflows:,} lookups found no slot")


def _print_sweep(result: dict[str, Any]) -> None:
    print(
        f"\nMisses in % (compulsory {result['compulsory_pct']:.2f}); lrfu@N has a half-life of N\n"
    )
    columns = [[f"{rate:.2f}" for rate in rates] for rates in result["miss_pct"].values()]
    rows = zip(result["slots"], result["resident"], *columns, strict=True)
    print_table(("slots", "resident", *result["miss_pct"]), rows, labels=0)
