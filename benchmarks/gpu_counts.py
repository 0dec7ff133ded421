"""What one chunk of a long prompt asks of a GPU in one layer, counted without a GPU.

Usage: python -m benchmarks.gpu_counts [--attention 8x4x128] [--contexts 128k,1m] [--chunk 8k]

The Triton backend's host code runs as it is, with each launch counted and skipped. The pages that
cross the bus depend on the keys, so the CPU kernels choose them, for one KV head of random keys.
"""

import argparse
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kvstream_torch import KVStream
from kvstream_torch._base.options import Options, parse_size
from kvstream_torch._measure.bench.attention import RandomLayer
from kvstream_torch._measure.bench.entrants import changed
from kvstream_torch.kernels.layout import GROUP, sealed_groups
from kvstream_torch.kernels.tiles import NO_PAGE

_READS = {
    "item",
    "tolist",
    "numpy",
    "cpu",
    "equal",
    "__bool__",
    "__int__",
    "__float__",
    "__index__",
}
_SIZED_BY_VALUES = {"nonzero", "unique", "masked_select"}
_FROM_THE_HOST = {"tensor", "as_tensor", "new_tensor"}
_MORE_PROMPT = 8192  # tokens after the chunk, so that it is not in the prompt's ending


@dataclass
class Counts:
    kernels: int = 0  # our own launches
    operations: int = 0  # PyTorch's, without views and allocations; most are one launch
    waits: int = 0  # calls that would make the host wait for the device
    scratch: int = 0  # the most bytes of new tensors that were alive at once


class _Waits(TorchFunctionMode):
    def __init__(self, counts: Counts) -> None:
        super().__init__()
        self.counts = counts

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None):
        name, kwargs = function.__name__, kwargs or {}
        indices = tree_leaves(args[1]) if name in ("__getitem__", "__setitem__") else []
        self.counts.waits += (
            name in _READS | _SIZED_BY_VALUES
            or (name in _FROM_THE_HOST and "pin_memory" not in kwargs)
            or any(isinstance(index, Tensor) and index.dtype == torch.bool for index in indices)
        )
        return function(*args, **kwargs)


class _Operations(TorchDispatchMode):
    def __init__(self, counts: Counts) -> None:
        super().__init__()
        self.counts, self.made = counts, weakref.WeakSet[torch.UntypedStorage]()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None):
        result = function(*args, **kwargs or {})
        given, returned = (_storages(part) for part in ((args, kwargs), result))
        self.made |= returned - given
        working = function._schema.is_mutable or returned - given
        self.counts.operations += bool(working) and "empty" not in function.__name__
        self.counts.scratch = max(self.counts.scratch, sum(each.nbytes() for each in self.made))
        return result


def _storages(values: Any) -> set[torch.UntypedStorage]:
    return {each.untyped_storage() for each in tree_leaves(values) if isinstance(each, Tensor)}


@contextmanager
def counting() -> Iterator[Counts]:
    """No Triton kernel runs in the block, so their outputs mean nothing."""
    from kvstream_torch.kernels.triton.launch import Entry  # after TRITON_INTERPRET is set

    counts = Counts()

    def launch(*args: Any, **options: Any) -> None:
        counts.kernels += 1

    with patch.object(Entry, "__getitem__", lambda *_: launch), _Waits(counts), _Operations(counts):
        yield counts


def count_chunk(layer: RandomLayer, options: Options, past: int, tokens: int) -> Counts:
    stream, kv = KVStream(layer.heads, layer.head_dim, **vars(options)), layer.kv(tokens)
    with counting():
        stream.reserve(past + tokens + _MORE_PROMPT)
        while stream.length < past:
            stream.append(*kv[:, :, :, : past - stream.length])
    inputs, stream._prompt_length = layer.qkv(tokens), past + tokens + _MORE_PROMPT
    with counting() as counts:
        stream(*inputs)
    return counts


def staged_share(layer: RandomLayer, options: Options, past: int, tokens: int) -> float:
    """The share of the stored pages that some tile of the chunk takes."""
    layer, staged = replace(layer, heads=1, dtype=torch.float32), []

    def attend_tiles(store: Any, query: Any, tiles: Any, chosen: Any, out: Tensor) -> None:
        staged.append(len(chosen.pages[chosen.pages != NO_PAGE].unique()) / tiles.pages)

    stream = layer.stream(options, past, tokens)
    store, stream._prompt_length = stream._rows.layer.store, past + tokens + _MORE_PROMPT
    store.kernels = replace(store.kernels, attend_tiles=attend_tiles)
    stream(*layer.qkv(tokens))
    return sum(staged)


@torch.inference_mode()
def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--attention", default="8x4x128", help="Llama-3.1-8B's by default")
    parser.add_argument("--contexts", default="128k,1m")
    parser.add_argument("--chunk", default="8k")
    parser.add_argument("--options", default="", metavar="NAME=VALUE,...")
    args = parser.parse_args(argv)
    os.environ["TRITON_INTERPRET"] = "1"  # so that the Triton backend accepts tensors in RAM
    layer = RandomLayer.parse(args.attention, torch.bfloat16, torch.device("cpu"))
    options = changed(Options(), args.options.replace(",", " ").split())
    tokens, shape = parse_size("--chunk", args.chunk), options.layout(layer.head_dim)
    group_mib = layer.heads * shape.group_pages * shape.page_bytes / 2**20
    for past in (parse_size("each of --contexts", text) for text in args.contexts.split(",")):
        counts = count_chunk(layer, replace(options, backend="triton"), past, tokens)
        stored = sealed_groups(past + tokens) * group_mib
        print(f"{layer}, {tokens:,} tokens after {past:,}")
        print(f"  {counts.kernels} Triton launches and {counts.operations} PyTorch operations")
        print(f"  {counts.waits} waits; {counts.scratch / 2**20:,.0f} MiB of scratch and output")
        print(f"  {tokens / GROUP * group_mib:,.0f} MiB of new pages go to RAM")
        staged = staged_share(layer, options, past, tokens) * stored
        print(f"  {staged:,.0f} MiB come from RAM on random keys, of {stored:,.0f} that are stored")


if __name__ == "__main__":
    main()
