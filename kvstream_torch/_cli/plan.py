"""kvstream plan"""

import argparse
from dataclasses import asdict
from typing import TYPE_CHECKING

from .._base.options import Options
from .flags.common import cache_options
from .output import gib, mib, print_json, print_table

if TYPE_CHECKING:
    from .._measure.plan import Plan


def run(args: argparse.Namespace) -> None:
    options = Options.parse(**cache_options(args))

    from .._measure.plan import plan
    from .models import Checkpoint

    checkpoint = Checkpoint(args.model, args.device, args.dtype)
    checkpoint.check_options(options)
    absent_gpu = args.device_memory is not None and checkpoint.device.type == "cpu"
    result = plan(
        checkpoint.outline,
        args.context,
        args.batch,
        args.device_memory,
        args.ram,
        dtype="bfloat16" if absent_gpu and args.dtype.lower() == "auto" else checkpoint.dtype,
        device=checkpoint.device,
        prefill_chunk=args.prefill_chunk,
        **asdict(options),
    )
    if args.json:
        print_json(asdict(result))
        return
    print(f"{args.model} in {result.dtype}, {args.batch:,} x {args.context:,} tokens\n")
    _print_memory(result)
    print(f"\n{verdict(result)}", *(f"Note: {note}." for note in result.notes), sep="\n")


def verdict(plan: "Plan") -> str:
    longest = f"With these settings the memory holds {plan.longest_context:,} tokens."
    if plan.fits:
        return f"It fits. {longest}"
    if plan.flags is None:
        return f"It does not fit, even with the smallest pool and format. {longest}"
    effect = "changes the output a little" if plan.changes_output else "changes no output"
    return f"It does not fit. {longest}\nAdd this, which {effect}, and it fits:\n{plan.flags}"


def shortfall(plan: "Plan") -> str:
    """Why a job is refused, in one line."""
    places = (
        ("of the GPU", plan.device_bytes, plan.device_limit),
        ("of RAM", plan.ram_bytes, plan.ram_limit),
    )
    lacks = " and ".join(
        f"{gib(needed)} GiB {place} where {gib(limit)} GiB is available"
        for place, needed, limit in places
        if limit is not None and needed > limit
    )
    remedies = [f"add {plan.flags}"] if plan.flags else ["choose a smaller model"]
    remedies += [f"keep to {plan.longest_context:,} tokens"] if plan.longest_context else []
    return f"the job needs {lacks}; {', or '.join(remedies)} (see kvstream plan)"


def _print_memory(plan: "Plan") -> None:
    on_device = {
        "weights": plan.weights_bytes,
        "prefill (estimated)": plan.prefill_bytes,
        "sliding and recurrent layers": plan.other_layers_bytes,
        "pools, sketch and window": plan.cache.device_bytes,
    }
    rows: list[tuple[str, int | None, int | None]]
    if gpu := plan.device_limit is not None:
        rows = [(name, size, None) for name, size in on_device.items() if size]
    else:
        rows = [(name, None, size) for name, size in on_device.items() if size]
    rows += [
        ("store", None, plan.cache.host_bytes),
        ("total", plan.device_bytes, plan.ram_bytes),
        ("available", plan.device_limit, plan.ram_limit),
    ]
    first = 0 if gpu else 1
    print_table(
        ("MiB", *("GPU", "RAM")[first:]),
        ((name, *(None if n is None else mib(n) for n in sizes[first:])) for name, *sizes in rows),
    )
