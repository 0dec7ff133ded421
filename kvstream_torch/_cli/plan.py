"""kvstream plan"""

import argparse
from dataclasses import asdict
from typing import TYPE_CHECKING

from .._base.options import Options
from .flags.common import cache_options
from .output import gib, mib, print_json, print_table

if TYPE_CHECKING:
    from .._measure.plan import MemoryPlan
    from .models import Checkpoint


def run(args: argparse.Namespace) -> None:
    options = Options.parse(**cache_options(args))

    from .._measure.plan import plan
    from .models import Checkpoint

    checkpoint = Checkpoint(args.model, args.device, args.dtype)
    checkpoint.check_options(options)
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
        reuse_ram=args.reuse_ram,
        reuse_device=args.reuse_device,
        bits=args.bits,
        **cache_options(args),
    )
    refusal = _refusal(checkpoint, options, result.context, args)
    if args.json:
        print_json(asdict(result) | {"refusal": refusal})
        return
    print(f"{args.model} in {result.dtype}, {args.batch:,} x {result.context:,} tokens\n")
    _print_memory(result)
    print()
    if refusal:
        print(f"The commands refuse this job as it stands: {refusal}.")
    _print_verdict(result, "there is memory enough" if refusal else "it fits")
    for note in result.notes:
        print(f"Note: {note}.")


def _refusal(
    checkpoint: "Checkpoint", options: Options, context: int, args: argparse.Namespace
) -> str | None:
    """What `generate` and `serve` would say to this job, apart from its memory."""
    absent_gpu = args.device_memory is not None and checkpoint.device.type == "cpu"
    if absent_gpu and options.backend == "cpu":
        return "backend 'cpu' cannot serve a GPU; leave out --kv-backend"
    try:
        checkpoint.check_positions(context)
        if not absent_gpu and not args.bits:
            checkpoint.check_machine(options)
    except ValueError as error:
        return str(error)
    return None


def _print_memory(plan: "MemoryPlan") -> None:
    parts = {  # on the device, and in RAM
        "weights": (plan.weights_bytes, 0),
        "copy of the weights": (plan.weight_copy_bytes, 0),
        "working memory (estimated)": (plan.prefill_bytes, 0),
        "sliding and recurrent layers": (plan.other_layers_bytes, plan.checkpoint_bytes),
        "cache": (plan.cache.device_bytes, plan.cache.host_bytes),
        "further requests' tokens": (plan.others.device_bytes, plan.others.host_bytes),
        "further kept prompts": (plan.kept_device_bytes, 0),
        "total": (plan.device_bytes, plan.ram_bytes),
        "available": (plan.device_limit or 0, plan.ram_limit or 0),
    }
    gpu = plan.device_limit is not None
    rows = {name: sizes if gpu else (sum(sizes),) for name, sizes in parts.items() if any(sizes)}
    print_table(
        ("MiB", "GPU", "RAM") if gpu else ("MiB", "RAM"),
        ((name, *(mib(n) if n else None for n in sizes)) for name, sizes in rows.items()),
    )


def _print_verdict(plan: "MemoryPlan", success: str) -> None:
    if plan.fits:
        print(f"{success.capitalize()}. The server would start with\n{plan.summary}")
    else:
        print(f"It does not fit: {plan.summary}.")
    if plan.longest_context:
        trained = plan.trained_context or plan.longest_context
        limit = f", and the model is trained for {trained:,}" * (trained < plan.longest_context)
        print(f"The memory holds a context of up to {plan.longest_context:,} tokens{limit}.")
    if small := plan.four_bit:
        room = f" and leave room for {small.longest_context:,} tokens"
        outcome = room if small.weights_fit else ", which is still too much"
        print(f"A 4-bit checkpoint would take {gib(small.weights_bytes)} GiB{outcome}.")
    if plan.flags:
        effect = "changes the output a little" if plan.changes_output else "changes no output"
        print(f"Add this, which {effect}, and {success}:\n{plan.flags}")
