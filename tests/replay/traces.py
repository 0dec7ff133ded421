import random
import shlex
import struct


def record(pool, pages, weights=None):
    weights = [1.0] * len(pages) if weights is None else weights
    return struct.pack(f"<ii{len(pages)}i{len(weights)}f", pool, len(pages), *pages, *weights)


def random_calls(seed, count=200, universe=60, width=8):
    """Some pages are far more popular than others. Weights are exact in float32, and often tie."""
    rng, calls = random.Random(seed), []
    for _ in range(count):
        pages = sorted({int(universe * rng.random() ** 2) for _ in range(rng.randint(1, width))})
        calls.append((pages, [rng.choice([0.0, 0.25, 1.0, 7.0]) for _ in pages]))
    return calls


def write(path, calls, pool=0):
    path.write_bytes(b"".join(record(pool, *call) for call in calls))
    return path


def words_of(command):
    """The arguments of a command that `kvstream` has printed."""
    words = shlex.split(command)
    return words[1:] if words[0] == "kvstream" else words[3:]
