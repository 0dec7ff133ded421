"""Memory as the system measures it, beside what stats() says, on layers of Llama-3.1-8B's shape.

Usage: python -m benchmarks.memory
"""

import time
from statistics import median

import torch

from kvstream_torch import KVStream

from .resident import peak_rss, reset_peak_rss, rss

LAYERS, KV_HEADS, HEADS, HEAD_DIM = 32, 8, 32, 128
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
MIB = 2**20


def draw(heads: int, tokens: int) -> torch.Tensor:
    return torch.randn(1, heads, tokens, HEAD_DIM, device=DEVICE).half()


def filled(tokens: int) -> KVStream:
    stream = KVStream(KV_HEADS, HEAD_DIM, resident=8192, stickiness=1)  # so that pools fill up
    k, v = draw(KV_HEADS, 8192), draw(KV_HEADS, 8192)
    for start in range(0, tokens, 8192):
        stream.append(k.roll(start // 8192, 3)[:, :, : tokens - start], v[:, :, : tokens - start])
    for _ in range(8):
        step(stream)
    return stream


def step(stream: KVStream) -> float:
    inputs = draw(HEADS, 1), draw(KV_HEADS, 1), draw(KV_HEADS, 1)
    start = time.perf_counter()
    stream(*inputs).cpu()
    return time.perf_counter() - start


def held() -> int:
    return rss() + (torch.cuda.memory_allocated() if DEVICE.type == "cuda" else 0)


def whole_model(tokens: int = 2**17) -> None:
    before = held()
    streams = [filled(tokens) for _ in range(LAYERS)]
    measured = held() - before
    device = sum(stream.stats().device_bytes for stream in streams)
    host = sum(stream.stats().host_bytes for stream in streams)
    values = 2 * LAYERS * KV_HEADS * HEAD_DIM * tokens
    pages = values * (1 + 2 / 64)
    print(f"{LAYERS} layers at {tokens:,} tokens")
    print(f"  device: {device / MIB:,.0f} MiB, {device / (2 * values):.3f} of a dense fp16 cache")
    print(f"  RAM: {host / MIB:,.0f} MiB, {host / pages:.3f} times the pages")
    print(f"  both: {(device + host) / MIB:,.0f} MiB by stats(), {measured / MIB:,.0f} measured")
    print(f"  measured less the store: {(measured - host) / (2 * values):.3f} of a dense cache")


def one_long_layer() -> None:
    streams, sizes = [], []
    for tokens in (100 * 2**10, 1000 * 2**10):
        before = held()
        streams.append(filled(tokens))
        sizes.append(held() - before)
    turns = [[step(stream) for stream in streams] for _ in range(40)]
    for stream, size, seconds in zip(streams, sizes, zip(*turns, strict=True), strict=True):
        speed = f"{1000 * median(seconds):.1f} ms a token"
        print(f"one layer at {stream.length:,} tokens: {speed}, {size / MIB:,.0f} MiB measured")


def prefill(past: int = 30_720, queries: int = 2048) -> None:
    stream = filled(past)
    inputs = draw(HEADS, queries), draw(KV_HEADS, queries), draw(KV_HEADS, queries)
    before = reset_peak_rss()
    stream(*inputs)
    scores = 2 * HEADS * queries * (past + queries)
    print(
        f"prefill of {queries:,} tokens after {past:,}: peak of {(peak_rss() - before) / MIB:,.0f}"
        f" MiB more RAM, where their fp16 scores would take {scores / MIB:,.0f}"
    )


if __name__ == "__main__":
    filled(8192)  # loads the kernels
    whole_model()
    one_long_layer()
    prefill()
