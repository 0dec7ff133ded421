"""kvstream eval"""

import argparse
from dataclasses import asdict
from itertools import product
from typing import Any

from ..._base.options import Options
from .. import plots
from ..flags.common import cache_options
from ..output import mib, print_json, print_table, shown
from ..text import read_text
from .needles import ROOM, Needle, hide_needles

_CONTEXT = 8192


def run(args: argparse.Namespace) -> None:
    lists = {name: text.split(",") for name, text in cache_options(args).items()}
    combinations = (dict(zip(lists, values, strict=True)) for values in product(*lists.values()))
    settings = list(dict.fromkeys(Options.parse(**given) for given in combinations))
    plots.check(args.plot)
    text = read_text(args.text, args.encoding)

    from ..models import Checkpoint
    from .comparison import Comparison

    checkpoint = Checkpoint(args.model, args.device, args.dtype)
    tokenizer = checkpoint.tokenizer()
    tokens = tokenizer.encode(text)
    context = _context(args, len(tokens), checkpoint.context)
    prompt, scored = tokens[:context], tokens[context : context + args.tokens + 1]
    needles: list[Needle] = []
    if args.needles:
        prompt, needles = hide_needles(prompt, tokenizer)
    for options in settings:
        checkpoint.check_fits(options, context, beside_dense=True)

    comparison = Comparison(checkpoint.load(), tokenizer, prompt, scored, needles)
    dense = comparison.dense | {"device_bytes": checkpoint.dense_bytes(context + args.tokens)}
    result = {"model": args.model, "context": context, "tokens": args.tokens, "dense": dense}
    result["settings"] = [
        {"label": _label(options, lists), "options": asdict(options)} | comparison.measure(options)
        for options in settings
    ]
    if args.plot:
        plots.draw_eval(result, args.plot)
    (print_json if args.json else _print)(result)


def _context(args: argparse.Namespace, available: int, longest: int) -> int:
    after = max(args.tokens + 1, ROOM if args.needles else 0)
    context: int = args.context or max(min(_CONTEXT, available - after, longest - after), 1)
    if context + after > longest:
        raise ValueError(
            f"--context and --tokens need {context + after} positions, and the context of "
            f"{args.model} is {longest}; lower one of them"
        )
    if context + args.tokens >= available:
        raise ValueError(
            f"{args.text} has {available} tokens, and --context and --tokens need "
            f"{context + args.tokens + 1}; lower one of them, or use a longer text"
        )
    return context


def _label(options: Options, lists: dict[str, list[str]]) -> str:
    varied = [name for name, values in lists.items() if len(values) > 1] or list(lists)
    values = {name: getattr(options, name) for name in varied}
    words = {name: f"{v:g}" if isinstance(v, float) else v or "all" for name, v in values.items()}
    return " ".join(f"{name}={word}" for name, word in words.items()) or "default"


def _print(result: dict[str, Any]) -> None:
    print("{model}: {tokens:,} tokens scored after {context:,}\n".format(**result))
    header = ["setting", "KL", "top token", "perplexity", "hit rate", "coverage"]
    header += ["device MiB", "RAM MiB"] + ["needles"] * (result["dense"]["needles"] is not None)
    rows = (
        (
            row.get("label", "dense"),
            shown(row.get("kl"), ".5f"),
            shown(row.get("top_agreement"), ".1%"),
            f"{row['perplexity']:.3f}",
            shown(row.get("hit_rate"), ".2%"),
            shown(row.get("coverage"), ".1%"),
            mib(row["device_bytes"]),
            mib(row.get("host_bytes", 0)),
            f"{sum(row['needles'] or [])} of {len(row['needles'] or [])}",
        )[: len(header)]
        for row in (result["dense"], *result["settings"])
    )
    print_table(header, rows)
