"""What `kvstream generate` says after an answer."""

import sys
from dataclasses import asdict

from .._hf.cache import StreamingCache
from .._stream.stream import KVStream
from ..kernels.policy import MISSES
from .conversation import Answer
from .models import Checkpoint
from .output import mib, print_json

_LOW_COVERAGE = 0.9  # real models lost a KL of about 0.02 at 92%, and 0.002 at 97%


def report(
    checkpoint: Checkpoint, cache: StreamingCache, prompt_tokens: int, answer: Answer, as_json: bool
) -> None:
    stats, length = cache.stats(), int(cache.get_seq_length())
    dense, notes = checkpoint.dense_bytes(length), _notes(cache, length, stats.coverage)
    if as_json:
        facts = {"prompt_tokens": prompt_tokens, "stats": asdict(stats), "dense_bytes": dense}
        print_json(asdict(answer) | facts | {"notes": notes})
        return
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
        f"tokens   {prompt_tokens:,} in the prompt, {len(answer.token_ids):,} new, {speed}",
        f"pools    {hits}, {mib(stats.bytes_read)} MiB read from RAM, "
        f"{stats.overflows:,} overflows",
        f"memory   {mib(stats.device_bytes)} MiB on the device and {mib(stats.host_bytes)} MiB in "
        f"RAM; a dense cache holds {mib(dense)} MiB on the device",
        *(f"note     {text}" for text in notes),
    ]
    print("", *lines, sep="\n", file=sys.stderr, flush=True)


def _notes(cache: StreamingCache, length: int, coverage: float | None) -> list[str]:
    streams, notes = cache.streams.values(), []
    if streams and not any(map(_outgrew_a_pool, streams)):
        notes.append(
            "everything fitted in the pool, so no eviction policy was exercised; lower "
            "--kv-resident to see one work"
        )
    if budget := next((s._options.limit for s in streams if 0 < s._options.limit < length), 0):
        share = "" if coverage is None else f", which cover an estimated {coverage:.1%} of its mass"
        notes.append(
            f"the budget made attention approximate: {budget:,} of {length:,} cells{share}"
        )
    if coverage is not None and coverage < _LOW_COVERAGE:
        notes.append("that coverage is low; raise --kv-budget, and check with kvstream eval")
    return notes


def _outgrew_a_pool(stream: KVStream) -> bool:
    pool = stream._engine.pool if stream._engine else None
    return pool is not None and int(pool.counters[..., MISSES].max()) > pool.max_slots
