"""The host's time for one layer's Triton step, through Triton's real launcher.

Usage: python -m benchmarks.launches

It needs a C compiler and no GPU. The driver's calls return at once, so a real one adds its own time
for each launch.
"""

import statistics
import time

import torch

from kvstream_torch import KVStream

from .absent_gpu import launching, watching

HEADS, MEMBERS, HEAD_DIM = 8, 4, 128  # a layer of Llama-3.1-8B
CONTEXT, STEPS = 65536, 3000  # long enough for both passes of the scan


@torch.inference_mode()
def main() -> None:
    with launching() as libcuda:
        stream = KVStream(HEADS, HEAD_DIM, backend="triton")
        past = torch.zeros(1, HEADS, CONTEXT, HEAD_DIM, dtype=torch.bfloat16)
        stream.append(past, past)
        stream.reserve(CONTEXT + STEPS + 2)
        q, k = past.new_zeros(1, HEADS * MEMBERS, 1, HEAD_DIM), past[:, :, :1]
        stream(q, k, k)

        launches: list[None] = []
        with watching(libcuda, lambda grid, arguments: launches.append(None)):
            stream(q, k, k)

        times = []
        for _ in range(STEPS):
            start = time.perf_counter()
            stream(q, k, k)
            times.append(1e6 * (time.perf_counter() - start))
    low, median, high = statistics.quantiles(times)
    print(f"{len(launches)} launches in {median:.0f} µs (quartiles {low:.0f} to {high:.0f})")


if __name__ == "__main__":
    main()
