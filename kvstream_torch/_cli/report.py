"""What `kvstream generate` says after an answer."""

import argparse
import sys
from dataclasses import asdict
from typing import NamedTuple

from .._run.engine import Engine
from .._stream.stats import Stats
from .._text.answer import Answer
from .models import Checkpoint
from .output import mib, print_json
from .study import PoolUse, run_advice

_LOW_COVERAGE = 0.9  # real models lost a KL of about 0.02 at 92%, and 0.002 at 97%


class Turn(NamedTuple):
    answer: Answer
    prompt_tokens: int
    reused_tokens: int  # of those, the ones that did not have to be read
    began: float  # by time.perf_counter
    length: int  # the tokens that the cache holds afterwards


def report(args: argparse.Namespace, checkpoint: Checkpoint, engine: Engine, turn: Turn) -> None:
    stats, answer, resident = engine.rows.stats(), turn.answer, engine.anatomy.options.resident
    dense, notes = checkpoint.dense_bytes(turn.length), _notes(args, engine, turn, stats)
    notes += ["the answer was stopped by Ctrl-C"] * answer.cancelled.is_set()
    first = answer.times[0] - turn.began if answer.times else None
    if args.json:
        print_json(
            {
                "text": answer.text,
                "token_ids": answer.token_ids,
                "prompt_tokens": turn.prompt_tokens,
                "reused_tokens": turn.reused_tokens,
                "time_to_first_token": first,
                "tokens_per_second": answer.tokens_per_second,
                "resident": resident,
                "stats": asdict(stats),
                "dense_bytes": dense,
                "notes": notes,
            }
        )
        return
    wait = "no first token" if first is None else f"{first:,.2f} s to the first token"
    speed = (
        f"{answer.tokens_per_second:.1f} tokens/s"
        if answer.tokens_per_second
        else "too few to time"
    )
    hits = (
        f"hit rate {stats.hit_rate:.1%} of {stats.lookups:,} lookups"
        if stats.lookups
        else "no lookups, so no hit rate"
    )
    lines = [
        f"tokens   {turn.prompt_tokens:,} in the prompt ({turn.reused_tokens:,} reused), "
        f"{len(answer.token_ids):,} new",
        f"time     {wait}, then {speed}",
        f"pools    {resident:,} resident cells each; {hits}, "
        f"{mib(stats.bytes_read)} MiB read from RAM, {stats.overflows:,} overflows",
        f"memory   {mib(stats.device_bytes)} MiB on the device and {mib(stats.host_bytes)} MiB in "
        f"RAM; a dense cache holds {mib(dense)} MiB on the device",
        *(f"note     {text}" for text in notes),
    ]
    print("", *lines, sep="\n", file=sys.stderr, flush=True)


def _notes(args: argparse.Namespace, engine: Engine, turn: Turn, stats: Stats) -> list[str]:
    options, selects, notes = engine.anatomy.options, engine.anatomy.selects, []
    length, coverage = turn.length, stats.coverage
    overflowed = 2 * stats.overflows > stats.misses
    use = PoolUse(options, length, len(turn.answer.token_ids), engine.rows.evicted, overflowed)
    if engine.anatomy.streams and (advice := run_advice(args, use)):
        notes.append(advice)
    if selects and options.limit < length:
        share = "" if coverage is None else f", which cover an estimated {coverage:.1%} of its mass"
        notes.append(
            f"the budget made attention approximate: each new token saw at most {options.limit:,} "
            f"of {length:,} cells{share}"
        )
    if selects and options.limit < turn.prompt_tokens - 1 and options.prefill != "dense":
        notes.append("past the budget the prompt got sparse attention; see --kv-prefill")
    if coverage is not None and coverage < _LOW_COVERAGE:
        remedy = "raise --kv-budget" + " or lower --kv-threshold" * bool(options.threshold)
        notes.append(f"that coverage is low; {remedy}, and check with kvstream eval")
    return notes
