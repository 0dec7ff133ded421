"""kvstream bench"""

import argparse
from collections.abc import Iterator
from dataclasses import asdict
from statistics import median
from typing import Any

import torch

from .._base.options import Options, parse_size
from .._measure.bench.attention import RandomLayer
from .._measure.bench.entrants import OURS, PEERS, Entrant, parse_entrants
from .._measure.bench.steps import Subject, measure_steps
from .._measure.hardware import choose_device, choose_dtype, describe
from .._measure.shapes import SHAPES
from .._stream.warm_up import AttentionShape
from . import plots
from .bench_report import note_row, print_bench
from .compiling import compile_kernels
from .flags.common import DEFAULT_MODEL, cache_options
from .output import print_json

_RANDOM_DATA = (
    "selections came from random data, so these hit rates, and under a threshold the cells and "
    "times, say little about real text"
)
_BANDWIDTH = "GB/s is the bytes that a step must read (modelled) over its measured time"
_PEAKS = "peaks are the most memory held above the weights"


def run(args: argparse.Namespace) -> None:
    options = Options.parse(**cache_options(args))
    _complete(args)
    contexts = [parse_size("each of --contexts", text) for text in args.contexts.split(",")]
    device = choose_device(args.device)
    dtype = choose_dtype(args.dtype, device)
    entrants = _entrants(args, device)
    plots.check(args.plot)
    torch.manual_seed(0)
    subject, measuring = (_jobs if args.job else _steps)(args, entrants, contexts, dtype, device)
    rows = []
    for row in measuring:
        rows.append(asdict(row))
        note_row(rows[-1])
    floors = [
        row["empty_ms"] for row in rows if row["empty_ms"] and row["cache"] == entrants[0].name
    ]
    result = {
        "subject": subject,
        "hardware": describe(device),
        "dtype": str(dtype).removeprefix("torch."),
        "options": asdict(options),
        "tokens": args.tokens,
        "floor_ms": median(floors) if floors else None,
        "rows": rows,
        "notes": [_RANDOM_DATA] * (not args.text) + [_PEAKS if args.job else _BANDWIDTH],
    }
    if args.plot:
        plots.draw_bench(result, args.plot)
    (print_json if args.json else print_bench)(result)


def _complete(args: argparse.Namespace) -> None:
    """Fills in the defaults that depend on other flags, and refuses flags that would do nothing."""
    args.job = args.job or args.text is not None
    if args.text is not None and (args.shape or args.attention):
        raise ValueError("--text needs a real model; use --model, or --job for random tokens")
    if args.job and args.attention:
        raise ValueError("--job runs a whole model; leave out --attention")
    if args.prefill_chunk and not args.job:
        raise ValueError("--prefill-chunk belongs to the whole job; add --text or --job")
    args.model = args.model or (DEFAULT_MODEL if args.text is not None else None)
    if args.layers and (args.model or args.attention):
        raise ValueError("--layers shortens a --shape; leave it out with --model or --attention")
    if args.contexts is None:
        args.contexts = "8k" if args.job else "1k,8k,32k,128k"


def _entrants(args: argparse.Namespace, device: torch.device) -> list[Entrant]:
    peers = ["dense"] if args.attention else PEERS
    unfit = ["offloaded"] * (device.type != "cuda") + ["quantized"] * args.job
    names = ",".join(name for name in (OURS, *peers) if name not in unfit)
    return parse_entrants(names if args.caches is None else args.caches, cache_options(args), peers)


def _steps(
    args: argparse.Namespace,
    entrants: list[Entrant],
    contexts: list[int],
    dtype: torch.dtype,
    device: torch.device,
) -> tuple[str, Iterator[Any]]:
    subject: Subject
    if args.attention:
        subject = RandomLayer.parse(args.attention, dtype, device)
        name, heads = str(subject), subject.heads
        shapes = [AttentionShape(heads, heads * subject.members, subject.head_dim)]
        compile_kernels(_our_settings(entrants), shapes, dtype, device, max(contexts))
    else:
        from .._measure.bench.subject import TimedModel

        name, model = _warm_model(args, entrants, max(contexts), dtype, device)
        subject = TimedModel(model, args.prefill)
    return name, (
        row
        for context in contexts
        for row in measure_steps(subject, entrants, context, args.tokens, args.prefill_rounds)
    )


def _jobs(
    args: argparse.Namespace,
    entrants: list[Entrant],
    contexts: list[int],
    dtype: torch.dtype,
    device: torch.device,
) -> tuple[str, Iterator[Any]]:
    from .._measure.bench.job import run_jobs
    from .._measure.bench.model import random_tokens

    prompts = None if args.text is None else _prompts(args, contexts)
    name, model = _warm_model(args, entrants, max(contexts), dtype, device)
    return f"{name}, reading {args.text or 'random tokens'},", (
        job
        for prompt in prompts or [random_tokens(model, context) for context in contexts]
        for job in run_jobs(
            model, entrants, prompt, args.tokens, args.prefill_rounds, args.prefill_chunk
        )
    )


def _prompts(args: argparse.Namespace, contexts: list[int]) -> list[list[int]]:
    from .._measure.bench.job import asking_about
    from .models import Checkpoint
    from .text import read_text

    text = read_text(args.text, args.encoding)
    tokenizer = Checkpoint(args.model, args.device, args.dtype).tokenizer()
    document = tokenizer.encode(text)
    if len(document) < max(contexts):
        raise ValueError(
            f"{args.text} has {len(document)} tokens, and --contexts needs {max(contexts)}; "
            "lower it, or use a longer text"
        )
    return [asking_about(document, tokenizer, context) for context in contexts]


def _our_settings(entrants: list[Entrant]) -> list[Options]:
    return [entrant.options for entrant in entrants if entrant.kind == OURS]


def _warm_model(
    args: argparse.Namespace,
    entrants: list[Entrant],
    tokens: int,
    dtype: torch.dtype,
    device: torch.device,
) -> tuple[str, Any]:
    from .._memory.shapes import Shapes

    name, model = _model(args, dtype, device)
    compile_kernels(_our_settings(entrants), Shapes(model).streams, dtype, device, tokens)
    return name, model


def _model(args: argparse.Namespace, dtype: torch.dtype, device: torch.device) -> tuple[str, Any]:
    from .._measure.bench.model import random_model
    from .models import Checkpoint

    if args.model:
        return args.model, Checkpoint(args.model, args.device, args.dtype).load()
    name = args.shape or next(iter(SHAPES))
    shape, subject = SHAPES[name], f"{name}'s shape with random weights"
    if args.layers:
        shape = shape._replace(num_hidden_layers=args.layers)
        subject += f" ({args.layers} layers)"
    return subject, random_model(shape, dtype, device)
