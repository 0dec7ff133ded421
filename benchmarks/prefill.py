"""One layer's prefill after a long past: its time, its kernels' speeds, and its memory.

Usage: python -m benchmarks.prefill [PART...] [--dtype NAME] [--options NAME=VALUE,...]

Keys are random, so every page has about the same share and a threshold takes the least or the most
that it may. Each time therefore comes with its mean cells, and again with threshold=0, the most.
"""

import argparse
from collections import defaultdict
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from kvstream_torch import KVStream
from kvstream_torch._base.options import PREFILLS, Options, parse_size
from kvstream_torch._measure.bench.attention import RandomLayer
from kvstream_torch._measure.bench.entrants import changed
from kvstream_torch._measure.bench.timing import take_turns
from kvstream_torch._measure.cells import decoded_cells
from kvstream_torch._measure.hardware import choose_device, choose_dtype, describe
from kvstream_torch._measure.peak import Peak

TOKENS = 1024


def beside_dense(layer: RandomLayer, options: Options, past: int, turns: int) -> None:
    q, new_k, new_v = layer.qkv(TOKENS)
    k, v = layer.kv(past + TOKENS)
    ways = dense_ways(q, k, v)
    trials = take_turns(ways, 1 if q.is_cpu else 3, layer.device)
    best = min(trials, key=lambda name: min(trials[name]))
    streams = {label: layer.stream(own, past, TOKENS) for label, own in variants(options).items()}
    steps = {label: repeatable(stream, q, new_k, new_v) for label, stream in streams.items()}
    ms = medians(steps | {best: ways[best]}, turns, layer.device)
    print(f"{layer}, {TOKENS} tokens after {past:,}")
    print(f"  dense SDPA, {best} (the best of {len(ways)} ways): {ms[best]:,.1f} ms")
    for label, stream in streams.items():
        speed = f"{ms[label]:,.1f} ms, {ms[best] / ms[label]:.1f} times as fast"
        print(f"  {label}: {speed}; {stream._prefill_cells:,.0f} cells a query")


def dense_ways(q: Tensor, k: Tensor, v: Tensor) -> dict[str, Callable[[], Tensor]]:
    """Causal attention of the last positions, over a cache that is already in place."""
    tokens, past, members = q.shape[2], k.shape[2] - q.shape[2], q.shape[1] // k.shape[1]
    if not q.is_cpu:
        bias = causal_lower_right(tokens, past + tokens)
        wide = [part.repeat_interleave(members, 1) for part in (k, v)]
        return {
            "grouped": lambda: scaled_dot_product_attention(q, k, v, bias, enable_gqa=True),
            "repeated heads": lambda: scaled_dot_product_attention(q, *wide, bias),
        }
    mask = q.new_full((tokens, past + tokens), -torch.inf).triu_(past + 1)
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu

    def unmasked() -> Tensor:
        old, old_mass = flash(q.view(1, k.shape[1], -1, q.shape[3]), k[:, :, :past], v[:, :, :past])
        own = (part[:, :, past:].repeat_interleave(members, 1) for part in (k, v))
        new, new_mass = flash(q, *own, is_causal=True)
        share = (old_mass.reshape(new_mass.shape) - new_mass).sigmoid()[..., None]
        return new.lerp(old.reshape(new.shape), share.to(q.dtype))

    return {
        "masked": lambda: scaled_dot_product_attention(q, k, v, mask, enable_gqa=True),
        "with no mask over the past": unmasked,
    }


def as_the_past_grows(layer: RandomLayer, options: Options, past: int, turns: int) -> None:
    """A call that is not announced as part of a prompt has its last eighth taken for an ending."""
    inputs, pasts = layer.qkv(TOKENS), (past // 10, past)
    streams = {str(own): layer.stream(options, own, 16 * TOKENS) for own in pasts}
    print(f"{layer}, {TOKENS} tokens after {pasts[1]:,} against {pasts[0]:,}")
    for label, later in (("a call alone", None), ("early in a prompt", 8 * TOKENS)):
        for stream in streams.values():
            stream._prompt_length = later and stream.length + later
        steps = {name: repeatable(stream, *inputs) for name, stream in streams.items()}
        short, long = medians(steps, turns, layer.device).values()
        print(f"  {label}: {long:,.1f} ms against {short:,.1f}, {long / short:.2f} times")


def kernel_speeds(layer: RandomLayer, options: Options, past: int, turns: int) -> None:
    """Multiply-adds a second, to set beside what the processor can do."""
    stream, inputs = layer.stream(options, past, TOKENS), layer.qkv(TOKENS)
    store, calls = stream._layer.store, defaultdict(list)
    kernels, shape = store.kernels, store.layout

    def weigh_tiles(*args: Any) -> Tensor:
        weights = kernels.weigh_tiles(*args)
        products = weights.numel() * shape.page * args[2].q.shape[2] * shape.width
        calls["weigh_tiles"].append((partial(kernels.weigh_tiles, *args), products))
        return weights

    def attend_tiles(*args: Any) -> None:
        kernels.attend_tiles(*args)
        calls["attend_tiles"].append((partial(kernels.attend_tiles, *args), 0))

    store.kernels = replace(kernels, weigh_tiles=weigh_tiles, attend_tiles=attend_tiles)
    stream(*inputs)
    products = {"weigh_tiles": sum(count for _, count in calls["weigh_tiles"])}
    products["attend_tiles"] = 2 * inputs[0].numel() * stream._prefill_cells
    steps = {name: lambda own=own: [call() for call, _ in own] for name, own in calls.items()}
    print(f"{layer}, the kernels of {TOKENS} tokens after {past:,}")
    for name, ms in medians(steps, turns, layer.device).items():
        print(f"  {name}: {ms:,.1f} ms, {products[name] / ms / 1e6:,.0f} G multiply-adds a second")


def past_decoding(layer: RandomLayer, options: Options, past: int, turns: int) -> None:
    """A call of 17 tokens is prefill, and one of 16 is decoding."""
    print(f"{layer}, 17 tokens against 16 after {past:,}")
    for label, own in variants(options).items():
        stream = layer.stream(own, past, 18)
        stream(*layer.qkv(1))
        cells = decoded_cells([stream], 1)
        # Fresh queries, or the pool would hold all that decoding reads.
        calls = {n: [repeatable(stream, *layer.qkv(n)) for _ in range(turns + 1)] for n in (16, 17)}
        steps = {str(n): lambda n=n, calls=calls: calls[n].pop()() for n in calls}
        ms = medians(steps, turns, layer.device)
        times = f"{ms['17']:,.1f} ms against {ms['16']:,.1f}, {ms['17'] / ms['16']:.2f} times"
        print(f"  {label}: {times}; {cells:,.0f} cells for a query alone")


def extra_memory(layer: RandomLayer, options: Options, past: int, turns: int) -> None:
    print(f"{layer}, the peak of one call after {past:,}, above what was held")
    for prefill in PREFILLS:
        stream = layer.stream(replace(options, prefill=prefill, threshold=0), past, TOKENS)
        for tokens in (17, TOKENS):
            inputs = layer.qkv(tokens)
            layer.stream(stream._options, min(past, 2**15), tokens)(*inputs)  # loads the kernels
            copy = deepcopy(stream)
            copy.reserve(past + tokens)
            peak = Peak(layer.device)
            copy(*inputs)
            size = peak.device_bytes() or peak.host_bytes() or 0
            print(f"  prefill={prefill} threshold=0, {tokens} tokens: {size / 2**20:,.0f} MiB")


def variants(options: Options) -> dict[str, Options]:
    return {f"threshold={t:g}": replace(options, threshold=t) for t in (options.threshold, 0)}


def repeatable(stream: KVStream, *inputs: Tensor) -> Callable[[], None]:
    """The time includes storing the tokens, and taking them back."""
    length = stream.length

    def call() -> None:
        stream(*inputs)
        stream.truncate(length)

    return call


def medians(steps: dict[str, Callable], turns: int, device: torch.device) -> dict[str, float]:
    seconds = take_turns(steps, turns + 1, device)
    return {name: 1000 * median(each[1:]) for name, each in seconds.items()}


PARTS = {  # name: (function, layer, past, turns)
    "dense": (beside_dense, "4x4x64", 2**17, 3),
    "growth": (as_the_past_grows, "4x4x64", 320 * 2**10, 5),
    "kernels": (kernel_speeds, "4x4x64", 2**17, 5),
    "short": (past_decoding, "2x4x64", 2**19, 15),
    "memory": (extra_memory, "2x4x64", 2**19, 1),
}


@torch.inference_mode()
def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"from {', '.join(PARTS)} (default: all)")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--attention", metavar="4x4x64", help="in place of each part's own layer")
    parser.add_argument("--past", help="in place of each part's own")
    parser.add_argument("--options", default="", metavar="NAME=VALUE,...")
    args = parser.parse_args(argv)
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}; choose from {', '.join(PARTS)}")
    device = choose_device(args.device)
    dtype = choose_dtype(args.dtype, device)
    options = changed(Options(), args.options.replace(",", " ").split())
    print(f"Random keys in {dtype}, on {describe(device)}\n{options}")
    for name in args.parts or PARTS:
        part, shape, past, turns = PARTS[name]
        layer = RandomLayer.parse(args.attention or shape, dtype, device)
        part(layer, options, parse_size("--past", args.past or past), turns)


if __name__ == "__main__":
    main()
