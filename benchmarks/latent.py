"""One latent layer's decode step, beside dense attention in absorbed form at its best.

Usage: python -m benchmarks.latent [--context 128k] [--heads 16,128] [--chunk N] [NAME=VALUE...]

The latent is random, so attention is flat and every step fills its budget: our worst case. With
--chunk it times a chunk of a prompt instead, in both forms, and says which the cache would take.
"""

import argparse
from functools import partial
from statistics import median
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from kvstream_torch import KVStream
from kvstream_torch._base.options import parse_size
from kvstream_torch._measure.bench.timing import WARM_UP, take_turns
from kvstream_torch._measure.hardware import choose_device, choose_dtype, describe
from kvstream_torch._stream.latent import Expansion
from kvstream_torch._stream.prefill import expanded
from kvstream_torch.kernels.buffers import Query

LATENT, SIZE, HEAD = 512, 576, 128  # as in DeepSeek-V3
FILL, TURNS = 8192, 10


def by_products(q: Tensor, keys: Tensor) -> Tensor:
    return (q @ keys.T * SIZE**-0.5).softmax(-1) @ keys[:, :LATENT]


def by_sdpa(q: Tensor, keys: Tensor) -> Tensor:
    """Heads stand as positions, so that they share each read of a key."""
    return scaled_dot_product_attention(q[None, None], keys[None, None], keys[None, None])


def by_split_sdpa(q: Tensor, keys: Tensor) -> Tensor:
    """Pieces of the context stand as heads, for all cores. Merging them is left out."""
    pieces = keys[: len(keys) // 64 * 64].view(1, 64, -1, SIZE)
    return scaled_dot_product_attention(q.expand(1, 64, -1, -1), pieces, pieces)


def step(stream: KVStream, heads: int, like: Tensor) -> None:
    q, k = (like.new_empty(1, count, 1, SIZE).normal_() for count in (heads, 1))
    stream(q, k, k[..., :LATENT])


def read_chunk(stream: KVStream, q: Tensor, k: Tensor, expansion: Expansion, expands: bool) -> None:
    length = stream.length
    with patch.object(expanded, "pays", return_value=expands):
        stream._attend(q, (k, k[..., :LATENT]), *[None] * 6, expansion)
    stream.truncate(length)


def compare_forms(stream: KVStream, heads: int, tokens: int, like: Tensor) -> None:
    def random(*shape: int) -> Tensor:
        return like.new_empty(shape).normal_()

    q, k = random(1, heads, tokens, HEAD + SIZE - LATENT), random(1, 1, tokens, SIZE)
    expansion = Expansion(*random(2, heads, HEAD, LATENT) * LATENT**-0.5)
    stream._prompt_length = (
        stream.length + tokens + 4096
    )  # so that no tile is in the prompt's ending
    forms = {"expanded": True, "absorbed": False}
    works = {name: partial(read_chunk, stream, q, k, expansion, forms[name]) for name in forms}
    times = {name: min(own) for name, own in take_turns(works, 2, like.device).items()}
    store, limit = stream._layer.store, stream._options.limit
    expands = expanded.pays(store, Query(q, 1, 0, None), expansion, stream.length + tokens, limit)
    figures = ", ".join(f"{1000 * seconds:.0f} ms {name}" for name, seconds in times.items())
    print(f"{heads} heads: {figures}; the cache {'expands' if expands else 'absorbs'}")


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("options", nargs="*", help="cache options, such as budget=4096")
    parser.add_argument("--context", default="128k")
    parser.add_argument("--heads", default="16,128")
    parser.add_argument("--chunk", type=int)
    parser.add_argument("--dtype", default="auto")
    args = parser.parse_args()
    device, context = choose_device("auto"), parse_size("--context", args.context, least=64)
    keys = torch.randn(context, SIZE, dtype=choose_dtype(args.dtype, device), device=device)
    stream = KVStream(1, LATENT, **dict(option.split("=", 1) for option in args.options))
    stream._adopt_shape(1, SIZE, LATENT)
    for k in keys[None, None].split(FILL, 2):
        stream.append(k, k[..., :LATENT])
    print(f"{context:,} latents of {SIZE} in {keys.dtype}, on {describe(device)}")
    print(f"The store takes {stream.stats().host_bytes / keys.numel():.2f} bytes an element")
    for heads in (parse_size("--heads", word) for word in args.heads.split(",")):
        if args.chunk:
            compare_forms(stream, heads, args.chunk, keys)
            continue
        q = keys.new_empty(heads, SIZE).normal_()
        works = {f.__name__: partial(f, q, keys) for f in (by_products, by_sdpa, by_split_sdpa)}
        works["ours"] = partial(step, stream, heads, keys)
        seconds = take_turns(works, WARM_UP + TURNS, device)
        times = {name: 1000 * median(own[WARM_UP:]) for name, own in seconds.items()}
        ours, best = times.pop("ours"), min(times, key=times.__getitem__)
        print(
            f"{heads} heads: {ours:.1f} ms, {times[best] / ours:.1f} times as fast as dense "
            f"attention {best.replace('_', ' ')}, which takes {times[best]:.1f}"
        )


if __name__ == "__main__":
    main()
