"""Replay's speed beside plain Python, its scaling and its memory.

Usage: python -m benchmarks.replay [LOOKUPS]
"""

import multiprocessing
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from kvstream_torch import read_trace, replay
from kvstream_torch._measure.peak import peak_rss, reset_peak_rss

from . import plain_replay

POOLS, WIDTH, PAGES, SLOTS = 16, 128, 2048, 256


def write_trace(path: Path, lookups: int, spread: int = 1) -> Path:
    """Top-k of drifting scores, as a selector's calls are. `spread` multiplies every id."""
    rng = np.random.default_rng(0)
    base, drift = rng.normal(size=(2, POOLS, PAGES))
    headers = np.stack([np.arange(POOLS) * spread, np.full(POOLS, WIDTH)], 1)
    with path.open("wb") as file:
        for _ in range(lookups // (POOLS * WIDTH)):
            drift = 0.9 * drift + 0.44 * rng.normal(size=drift.shape)
            pages = np.sort(np.argpartition(base + drift, -WIDTH)[:, -WIDTH:])
            weights = np.exp(np.take_along_axis(base + drift, pages, 1)).astype("<f4")
            file.write(np.hstack([headers, pages * spread, weights.view("<i4")]).astype("<i4").data)
    return path


def ours(path: Path, warm_up: Path) -> tuple[float, int, dict[str, int]]:
    replay(warm_up, slots=SLOTS)
    before, start = reset_peak_rss(), time.perf_counter()
    rows = replay(path, slots=SLOTS)["policies"]
    seconds = time.perf_counter() - start
    return seconds, peak_rss() - before, {name: row["misses"] for name, row in rows.items()}


def plain(path: Path, policies: list[str]) -> tuple[float, dict[str, int]]:
    """The time leaves out reading the file, which ours includes."""
    pools = defaultdict(list)
    for call in read_trace(path):
        pools[call.pool].append(call)
    seconds, misses = 0.0, dict.fromkeys(policies, 0)
    for pool in pools.values():
        calls = [(call.pages.tolist(), call.weights.tolist()) for call in pool]
        start = time.perf_counter()
        for policy in policies:
            misses[policy] += plain_replay.misses(policy, calls, SLOTS)
        seconds += time.perf_counter() - start
    return seconds, misses


def main(lookups: int = 20_000_000) -> None:
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as name:
        warm_up = write_trace(Path(name, "warm-up"), 100_000)
        for count, spread in ((lookups // 10, 1), (lookups, 10**6), (lookups, 1)):
            path = write_trace(Path(name, "trace"), count, spread)
            with ProcessPoolExecutor(1, spawn) as fresh:
                seconds, memory, misses = fresh.submit(ours, path, warm_up).result()
            print(
                f"{count:,} lookups, ids up to {spread * PAGES:,}: {seconds:.2f} s, and "
                f"{memory / path.stat().st_size:.2f} times the file's size in memory"
            )
        slow, expected = plain(path, [policy for policy in misses if policy != "compulsory"])
    worst = max(abs(misses[policy] / count - 1) for policy, count in expected.items())
    print(f"plain Python: {slow:.1f} s, {slow / seconds:.1f} times as long")
    print(f"the two differ in misses by at most {worst:.3%}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
