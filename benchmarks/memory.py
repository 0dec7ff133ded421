"""Memory as the system measures it, beside what stats() says, on layers of Llama-3.1-8B's shape.

Usage: python -m benchmarks.memory
benchmarks.prefill has the memory that one prefill call adds.
"""

import torch

from kvstream_torch import KVStream
from kvstream_torch._measure.peak import rss

LAYERS, KV_HEADS, HEADS, HEAD_DIM = 32, 8, 32, 128
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
MIB = 2**20


def draw(heads: int, tokens: int) -> torch.Tensor:
    return torch.randn(1, heads, tokens, HEAD_DIM, device=DEVICE).half()


def filled(tokens: int) -> KVStream:
    # Each query takes its whole budget, and forgets the last one's pages, so that pools fill up.
    stream = KVStream(KV_HEADS, HEAD_DIM, resident=8192, threshold=0, stickiness=1)
    k, v = draw(KV_HEADS, 8192), draw(KV_HEADS, 8192)
    for start in range(0, tokens, 8192):
        stream.append(k.roll(start // 8192, 3)[:, :, : tokens - start], v[:, :, : tokens - start])
    for _ in range(8):
        stream(draw(HEADS, 1), draw(KV_HEADS, 1), draw(KV_HEADS, 1))
    return stream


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


def one_long_layer(tokens: int) -> None:
    before = held()
    stream = filled(tokens)
    measured, stats = held() - before, stream.stats()
    said = f"{stats.device_bytes / MIB:,.0f} MiB on the device and {stats.host_bytes / MIB:,.0f}"
    print(f"one layer at {tokens:,} tokens: {said} in RAM, {measured / MIB:,.0f} measured")


if __name__ == "__main__":
    filled(16384)  # loads the kernels
    whole_model()
    one_long_layer(100 * 2**10)
    one_long_layer(1000 * 2**10)
