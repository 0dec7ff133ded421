"""What `kvstream generate` says after an answer."""

import sys
from dataclasses import asdict
from typing import NamedTuple

from .._hf.cache import StreamingCache
from .._text.answer import Answer
from .models import Checkpoint
from .output import mib, print_json

_LOW_COVERAGE = 0.9  # real models lost a KL of about 0.02 at 92%, and 0.002 at 97%


class Turn(NamedTuple):
    answer: Answer
    prompt_tokens: int
    reused_tokens: int  # of those, the ones that did not have to be read
    began: float  # by time.perf_counter


def report(checkpoint: Checkpoint, cache: StreamingCache, turn: Turn, as_json: bool) -> None:
    stats, length, answer = cache.stats(), int(cache.get_seq_length()), turn.answer
    dense = checkpoint.dense_bytes(length)
    notes = _notes(cache, turn.prompt_tokens, length, stats.coverage)
    notes += ["the answer was stopped by Ctrl-C"] * answer.cancelled.is_set()
    first = answer.times[0] - turn.began if answer.times else None
    if as_json:
        print_json(
            {
                "text": answer.text,
                "token_ids": answer.token_ids,
                "prompt_tokens": turn.prompt_tokens,
                "reused_tokens": turn.reused_tokens,
                "time_to_first_token": first,
                "tokens_per_second": answer.tokens_per_second,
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
        f"pools    {hits}, {mib(stats.bytes_read)} MiB read from RAM, "
        f"{stats.overflows:,} overflows",
        f"memory   {mib(stats.device_bytes)} MiB on the device and {mib(stats.host_bytes)} MiB in "
        f"RAM; a dense cache holds {mib(dense)} MiB on the device",
        *(f"note     {text}" for text in notes),
    ]
    print("", *lines, sep="\n", file=sys.stderr, flush=True)


def _notes(
    cache: StreamingCache, prompt_tokens: int, length: int, coverage: float | None
) -> list[str]:
    streams, notes = cache.streams.values(), []
    if streams and not any(stream._evicted for stream in streams):
        notes.append(
            "everything fitted in the pool, so no eviction policy was exercised; lower "
            "--kv-resident to see one work"
        )
    options = cache.contents.options
    selects = any(stream._options.limit for stream in streams)  # not with a model's own indexer
    if selects and options.limit < length:
        share = "" if coverage is None else f", which cover an estimated {coverage:.1%} of its mass"
        notes.append(
            f"the budget made attention approximate: each new token saw at most {options.limit:,} "
            f"of {length:,} cells{share}"
        )
    if selects and options.limit < prompt_tokens - 1 and options.prefill != "dense":
        notes.append("past the budget the prompt got sparse attention; see --kv-prefill")
    if coverage is not None and coverage < _LOW_COVERAGE:
        remedy = "raise --kv-budget" + " or lower --kv-threshold" * bool(options.threshold)
        notes.append(f"that coverage is low; {remedy}, and check with kvstream eval")
    return notes
