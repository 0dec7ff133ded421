"""Feeding a PackedCache from tensors that are shaped for a KVStream."""

import torch

from kvstream_torch._base.options import Options
from kvstream_torch._stream.packed import LayerShape, PackedCache
from tests.helpers import device_of, part


def packed_cache(rows, tokens=None, layers=1, heads=2, dim=32, first_head=0, **options):
    device = torch.empty(0, device=device_of(options.get("backend"))).device
    shape = LayerShape(Options.parse(**options), heads, dim, torch.float32, device, 0, first_head)
    return PackedCache(dict.fromkeys(range(layers), shape), rows, tokens)


def pack(inputs, idle=0):
    """Several (q, k, v) of [1, heads, tokens, size] as one of [tokens, heads, size]."""
    joined = [torch.cat(parts, 2)[0].transpose(0, 1) for parts in zip(*inputs, strict=True)]
    return [torch.cat([x, x.new_full((idle, *x.shape[1:]), torch.nan)]) for x in joined]


def run_pass(cache, inputs, pad_to=None, **softmax):
    """`inputs` is {row: (q, k, v)}. Returns each row's output from the last layer."""
    feeds = [(row, qkv[0].shape[2]) for row, qkv in inputs.items()]
    idle = pad_to - len(feeds) if pad_to else 0
    with cache.passing(feeds, pad_to) as plan:
        for layer in cache.layers:
            out = cache.attend(plan, layer, *pack(inputs.values(), idle), **softmax)
    *outputs, unused = out.transpose(0, 1)[None].split([*(n for _, n in feeds), idle], 2)
    assert not unused.any()
    return dict(zip(inputs, outputs, strict=True))


def next_tokens(cache, row, qkv, count):
    return part(qkv, cache.length(row), cache.length(row) + count)
