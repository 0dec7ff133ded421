"""kvstream eval"""

import argparse
from dataclasses import asdict
from itertools import product
from typing import Any

from .._base.options import Options
from .._measure.tasks import parse_tasks, plant
from . import plots
from .flags.common import cache_options
from .output import mib, note, print_json, print_table, progress, shown
from .text import read_text

_CONTEXT = 8192


def run(args: argparse.Namespace) -> None:
    lists = {name: text.split(",") for name, text in cache_options(args).items()}
    combinations = (dict(zip(lists, values, strict=True)) for values in product(*lists.values()))
    settings = list(dict.fromkeys(Options.parse(**given) for given in combinations))
    names = parse_tasks("needles" if args.needles else args.tasks or ())
    plots.check(args.plot)
    text = read_text(args.text, args.encoding)

    from .._measure.asking import ROOM, room
    from .._measure.comparison import compare
    from .._measure.dense import run_dense
    from .._measure.kept import KeptRuns, make_folder
    from .models import Checkpoint

    if args.keep is not None:
        make_folder(args.keep)
    checkpoint = Checkpoint(args.model, args.device, args.dtype)
    tokenizer = checkpoint.tokenizer()
    tokens = tokenizer.encode(text)
    after = max(args.tokens + 1, ROOM if args.tasks else 0)
    most = min(_CONTEXT, len(tokens) - args.tokens - 1, checkpoint.context - after)
    context = args.context or max(most, 1)
    _check_text(args, context, len(tokens))
    prompt, tasks = plant(tokens[:context], tokenizer, names, args.seed, args.items)
    positions = context + max(args.tokens + 1, room(tasks))
    if args.context:
        checkpoint.allow(positions)
    _check_positions(args, positions, checkpoint.context)
    for options in settings:
        checkpoint.check_fits(options, context, beside_dense=True)

    model = checkpoint.load()
    checkpoint.warm_up(settings, positions)
    kept = None if args.keep is None else KeptRuns(args.keep, model, prompt)
    scored = tokens[context : context + args.tokens + 1]
    dense = run_dense(model, prompt, scored, tasks, progress, kept)
    rows: list[dict[str, Any]] = []
    evaluations = compare(model, dense, settings, not args.no_split, progress, kept)
    for options, evaluation in zip(settings, evaluations, strict=True):
        rows.append(
            {"label": _label(options, lists), "options": asdict(options)} | _row(evaluation)
        )
        if len(rows) < len(settings):
            note(f"{rows[-1]['label']}: KL {evaluation.kl:.5f}")
    result = {"model": args.model, "context": context, "tokens": args.tokens, "seed": args.seed}
    result["dtype"] = str(model.dtype).removeprefix("torch.")
    result["dense"] = {
        "perplexity": evaluation.dense_perplexity,
        "device_bytes": checkpoint.dense_bytes(context + args.tokens),
    }
    result["settings"] = rows
    if args.plot:
        plots.draw_eval(result, args.plot)
    (print_json if args.json else _print)(result)


def _check_text(args: argparse.Namespace, context: int, available: int) -> None:
    if context + args.tokens >= available:
        raise ValueError(
            f"{args.text} has {available} tokens, and --context and --tokens need "
            f"{context + args.tokens + 1}; lower one of them, or use a longer text"
        )


def _check_positions(args: argparse.Namespace, needed: int, longest: int) -> None:
    if needed > longest:
        raise ValueError(
            f"--context and the tokens or questions after it need {needed} positions, and the "
            f"context of {args.model} is {longest}; lower --context or --tokens"
        )


def _label(options: Options, lists: dict[str, list[str]]) -> str:
    varied = [name for name, values in lists.items() if len(values) > 1] or list(lists)
    values = {name: getattr(options, name) for name in varied}
    words = {name: f"{v:g}" if isinstance(v, float) else v or "all" for name, v in values.items()}
    return " ".join(f"{name}={word}" for name, word in words.items()) or "default"


def _row(evaluation: Any) -> dict[str, Any]:
    row = asdict(evaluation)
    row |= row.pop("stats")
    row["hit_rate"] = row["hit_rate"] if row["lookups"] else None
    return row


def _print(result: dict[str, Any]) -> None:
    rows, dense = result["settings"], result["dense"]
    print("{model} in {dtype}: {tokens:,} tokens scored after {context:,}".format(**result))
    print(f"Dense attention's perplexity is {_figure(rows[0], 'dense_perplexity', '.3f')}.")
    print(f"Rounding alone gives a KL of {_figure(rows[0], 'noise_floor', '.5f')}.")
    print("Brackets hold 95% intervals.")
    columns = {"kl": ".5f", "top_agreement": ".1%", "perplexity_ratio": ".3f"}
    _table(
        ("setting", "KL", "top token", "perplexity over dense"),
        [(row["label"], *(_figure(row, *column) for column in columns.items())) for row in rows],
    )
    if stages := rows[0]["losses"]:
        _table(
            ("KL of each alone", *stages),
            [
                (row["label"], *(_figure(row | row["losses"], stage, ".5f") for stage in stages))
                for row in rows
            ],
        )
    for row in rows if rows[0]["tasks"] else ():
        _print_recall(row)
    _table(
        ("cost", "cells", "hit rate", "coverage", "device MiB", "RAM MiB"),
        [
            (
                row.get("label", "dense"),
                shown(row.get("cells"), ",.0f"),
                shown(row.get("hit_rate"), ".2%"),
                shown(row.get("coverage"), ".1%"),
                mib(row["device_bytes"]),
                mib(row.get("host_bytes", 0)),
            )
            for row in (dense, *rows)
        ],
    )


def _table(header: tuple[str, ...], rows: list[tuple[Any, ...]]) -> None:
    print()
    print_table(header, rows)


def _figure(row: dict[str, Any], name: str, style: str) -> str:
    low, high = row["intervals"][name]
    return f"{row[name]:{style}} ({low:{style}} to {high:{style}})"


def _print_recall(row: dict[str, Any]) -> None:
    parts = {name: task["recall"] for name, task in row["tasks"].items()}
    parts["every task"] = row["recall"]
    for index, recall in enumerate(row["by_depth"]):
        parts[f"in quarter {index + 1}"] = recall
    _table(
        (row["label"], "found", "dense", "right answer", "dense", "change", "KL on answers"),
        [(name, *_recall_cells(recall)) for name, recall in parts.items() if recall],
    )


def _recall_cells(recall: dict[str, Any]) -> tuple[str, ...]:
    change = {"probability_change": recall["probability"] - recall["dense_probability"]}
    return (
        f"{recall['found']} of {recall['items']}",
        str(recall["dense_found"]),
        f"{recall['probability']:.3f}",
        f"{recall['dense_probability']:.3f}",
        _figure(recall | change, "probability_change", "+.3f"),
        _figure(recall, "kl", ".4f"),
    )
