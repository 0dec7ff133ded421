"""kvstream replay"""

import argparse
from dataclasses import fields
from typing import Any

from .._traces.replayer import Replayer
from .._traces.report import report
from .._traces.sidecar import sidecar_path
from .._traces.synthetic import Shape, synthetic_trace
from .._traces.trace import Trace, read_trace
from . import plots
from .output import note, print_json, print_table, printable, progress, shown
from .policy_files import loaded_policies
from .study import example_study, replay_again


def run(args: argparse.Namespace) -> None:
    plots.check(args.plot)
    with loaded_policies(args.policy) as policies:
        replayer = Replayer(
            _trace(args),
            policies,
            resident=args.kv_resident,
            slots=args.slots,
            bytes_per_page=args.bytes,
            page=args.page,
            decay=args.decay,
            decay_every=args.decay_every,
            gain=args.gain,
            top_frac=args.top_frac,
        )
        with progress("replay", None, "lookup") as bar:
            replayer.progress = bar.update
            result = report(replayer, bool(args.sweep or args.plot), args.target_hit)
    if args.trace and not replayer.sidecar and args.page is None:
        note(
            f"note: there is no {sidecar_path(args.trace)}, so a page is taken to have "
            f"{replayer.page} cells and {replayer.page_bytes:,} bytes; --page and --bytes set those"
        )
    verdict = result["verdict"]
    if resident := verdict["clearer_resident"]:
        verdict["command"] = replay_again(args, resident)
    elif not verdict["clear"]:
        verdict["command"] = example_study()
    if args.plot:
        plots.draw_sweep(result["sweep"], args.plot)
    if args.json:
        print_json(result)
        return
    _print_counts(result)
    _print_verdict(verdict)
    if args.sweep:
        _print_sweep(result["sweep"])
    if target := result.get("target"):
        print(
            f"\nThe smallest pool with a hit rate of {args.target_hit:g}% reaches "
            f"{target['hit_pct']}%, in {target['device_mib']:,} MiB on the device:\n"
            f"{target['flags']}"
        )


def _trace(args: argparse.Namespace) -> Trace:
    if args.synthetic:
        shape = Shape(**{field.name: getattr(args, field.name) for field in fields(Shape)})
        return synthetic_trace(args.synthetic, shape)
    return read_trace(args.trace, allow_truncated=args.allow_truncated)


def _print_counts(result: dict[str, Any]) -> None:
    totals = "{calls:,} calls, {lookups:,} lookups, {unique:,} distinct pages"
    print(f"{totals}; {{resident:,}} resident cells in each pool\n".format(**result))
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


def _print_verdict(verdict: dict[str, Any]) -> None:
    print(f"\n{verdict['text']}")
    if command := verdict.get("command"):
        print(f"To see them differ, run:\n{printable(command)}")


def _print_sweep(result: dict[str, Any]) -> None:
    print(
        f"\nMisses in % (compulsory {result['compulsory_pct']:.2f}); lrfu@N has a half-life of N\n"
    )
    columns = [[f"{rate:.2f}" for rate in rates] for rates in result["miss_pct"].values()]
    rows = zip(result["resident"], *columns, strict=True)
    print_table(("resident", *result["miss_pct"]), rows, labels=0)
