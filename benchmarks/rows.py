"""What it costs one layer that its rows differ in length, and that they come and go.

Usage: python -m benchmarks.rows [--means 256,4k,16k] [--beside 128k]
"""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from statistics import median

import torch

from kvstream_torch import KVStream
from kvstream_torch._base.options import Options, parse_size
from kvstream_torch._measure.bench.timing import WARM_UP, take_turns
from kvstream_torch._measure.hardware import choose_device, choose_dtype, describe
from kvstream_torch._stream.packed import LayerShape, PackedCache
from kvstream_torch._stream.snapshot import Snapshot

ROWS, HEADS, MEMBERS, HEAD_DIM = 16, 8, 4, 128  # a layer of Llama-3.1-8B
FILL, TURNS = 8192, 30
DEVICE = choose_device("auto")
SHAPE = LayerShape(Options(), HEADS, HEAD_DIM, choose_dtype("auto", DEVICE), DEVICE)
random = partial(torch.randn, dtype=SHAPE.dtype, device=DEVICE)


def sequence(length: int) -> Snapshot:
    stream = KVStream(HEADS, HEAD_DIM)
    for start in range(0, length, FILL):
        keys = random(1, HEADS, min(FILL, length - start), HEAD_DIM)
        stream.append(keys, keys)
    return stream._snapshots()[0]


def holding(sequences: Sequence[Snapshot]) -> PackedCache:
    cache = PackedCache({0: SHAPE}, ROWS)
    for snapshot in sequences:
        cache.admit(0, {0: snapshot})
    return cache


def step(cache: PackedCache) -> None:
    rows = ROWS - cache.free_rows
    inputs = [random(rows, heads, HEAD_DIM) for heads in (HEADS * MEMBERS, HEADS, HEADS)]
    with cache.passing([(row, 1) for row in range(rows)]) as plan:
        cache.attend(plan, 0, *inputs)


def come_and_go(cache: PackedCache, prefix: Snapshot) -> None:
    cache.release(cache.admit(0, {0: prefix}))


def compare(title: str, works: dict[str, Callable[[], None]]) -> None:
    seconds = take_turns(works, WARM_UP + TURNS, DEVICE)
    first, second = (1000 * median(own[WARM_UP:]) for own in seconds.values())
    ours, other = works
    print(f"{title}: {first:.3f} ms {ours}, {second:.3f} {other}; {first / second:.2f} times")


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--means", default="256,4k,16k", help="mean lengths of the 16 rows")
    parser.add_argument("--beside", default="128k", help="the length of the 15 other rows")
    args = parser.parse_args()
    print(f"{HEADS}x{MEMBERS}x{HEAD_DIM}, random keys, {SHAPE.dtype}, on {describe(DEVICE)}")
    for mean in (parse_size("--means", word, least=ROWS) for word in args.means.split(",")):
        mixed = holding([sequence(mean * (2 * row + 1) // ROWS) for row in range(ROWS)])
        equal = holding([sequence(mean) for _ in range(ROWS)])
        works = {"mixed": partial(step, mixed), "equal": partial(step, equal)}
        compare(f"A step of {ROWS} rows of mean length {mean:,}", works)
        del mixed, equal, works
    long = sequence(parse_size("--beside", args.beside))  # shared, which only saves RAM here
    crowded, empty = holding([long] * (ROWS - 1)), holding([])
    step(crowded)
    for prefix in (long.cut(0), long.cut(min(long.cells, 4096))):
        works = {
            f"beside {ROWS - 1} rows of {long.cells:,}": partial(come_and_go, crowded, prefix),
            "beside none": partial(come_and_go, empty, prefix),
        }
        compare(f"Admitting and releasing a row with a prefix of {prefix.cells:,}", works)


if __name__ == "__main__":
    main()
