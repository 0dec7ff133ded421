"""kvstream plan"""

import argparse
from dataclasses import asdict
from typing import TYPE_CHECKING

from .._base.options import Options
from .flags.common import cache_options
from .output import mib, print_json, print_table

if TYPE_CHECKING:
    from .._measure.plan import MemoryPlan
    from .models import Checkpoint


def run(args: argparse.Namespace) -> None:
    options = Options.parse(**cache_options(args))

    from .._measure.plan import plan
    from .models import Checkpoint
    from .verdict import verdict

    checkpoint = Checkpoint(args.model, args.device, args.dtype)
    checkpoint.check_options(options)
    kept = {"reuse_ram": args.reuse_ram, "reuse_device": args.reuse_device}
    result = plan(
        checkpoint.outline,
        args.context,
        args.batch,
        args.device_memory,
        args.ram,
        parallel=args.parallel,
        dtype=args.dtype,
        device=checkpoint.device,
        prefill_chunk=args.prefill_chunk,
        **{name: size for name, size in kept.items() if size is not None},
        **asdict(options),
    )
    refusal = _refusal(checkpoint, options, args)
    if args.json:
        print_json(asdict(result) | {"refusal": refusal})
        return
    parallel = f", {args.parallel:,} requests at once" if args.parallel > args.batch else ""
    print(f"{args.model} in {result.dtype}, {args.batch:,} x {args.context:,} tokens{parallel}\n")
    _print_memory(result)
    print(f"\n{verdict(result, refusal)}")
    if parallel and result.fits:
        print(f"The requests can hold {result.capacity:,} tokens between them.")
    elif parallel and result.most_parallel:
        print(f"With the settings as given, there is room for --parallel {result.most_parallel}.")
    for note in result.notes:
        print(f"Note: {note}.")


def _refusal(checkpoint: "Checkpoint", options: Options, args: argparse.Namespace) -> str | None:
    """What `generate` and `serve` would say to this job, apart from its memory."""
    absent_gpu = args.device_memory is not None and checkpoint.device.type == "cpu"
    if absent_gpu and options.backend == "cpu":
        return "backend 'cpu' cannot serve a GPU; leave out --kv-backend"
    try:
        checkpoint.check_positions(args.context)
        if not absent_gpu:
            checkpoint.check_machine(options)
    except ValueError as error:
        return str(error)
    if args.context > checkpoint.context:
        return f"it is longer than the model is trained for, so it needs --context {args.context}"
    return None


def _print_memory(plan: "MemoryPlan") -> None:
    on_device = {
        "weights": plan.weights_bytes,
        "prefill (estimated)": plan.prefill_bytes,
        "sliding and recurrent layers": plan.other_layers_bytes,
        "pools, sketch and window": plan.cache.device_bytes,
        "kept prompts (at most)": plan.kept_device_bytes,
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
