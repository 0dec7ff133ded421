"""What streamed layers cost, from their shapes alone. It needs no transformers model."""

from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import torch

from .._base.options import Options
from .._stream.layer import Layer, LayerShape
from .._stream.scratch import scratch_bytes
from .._stream.warm_up import AttentionShape
from ..kernels.buffers import Step
from ..kernels.layout import sealed_groups
from ..kernels.tiles import TILE

_PAST_BYTES = 2**26  # the most of a chunk's past, or of the scores for it, that a kernel holds
_MOST_WEIGHT_BYTES = 2**24  # of pages' weights; ranking them takes as much again


class StreamCost(NamedTuple):
    """Bytes, over all the layers."""

    row: int = 0  # on the device: one row's pools, tables and windows
    step: int = 0  # on the device: a decoding row's scratch, which the layers share
    group_device: int = 0  # the digests of one group in each layer
    group_ram: int = 0  # and its pages
    slack_ram: int = 0  # what the last pinned chunks leave unused


def stream_cost(
    layers: Iterable[AttentionShape],
    options: Options,
    dtype: torch.dtype,
    context: int,
    width: int,
    pinned: bool,
) -> StreamCost:
    """For rows of up to `context` tokens that decode up to `width` at once."""
    total = StreamCost()
    for shape, count in Counter(layers).items():
        one = _measured(shape, count, options, dtype, context, width, pinned)
        total = StreamCost(
            row=total.row + count * one.row,
            step=max(total.step, one.step),
            group_device=total.group_device + count * one.group_device,
            group_ram=total.group_ram + count * one.group_ram,
            slack_ram=total.slack_ram + one.slack_ram,
        )
    return total


@lru_cache(256)  # a search asks for the same ones many times
def _measured(
    shape: AttentionShape,
    count: int,
    options: Options,
    dtype: torch.dtype,
    context: int,
    width: int,
    pinned: bool,
) -> StreamCost:
    """One of `count` such layers, by its real buffers on the meta device."""
    meta = torch.device("meta")
    sizes = shape.kv_heads, shape.head_dim, dtype, meta, shape.latent
    layer = Layer(LayerShape(shape.options(options), *sizes), 1)
    layer.widen(context)
    layer.fit()
    row, arena = layer.own_bytes(), layer.store.arena
    step = Step(torch.empty(1, 2 + width, device=meta))
    scratch = scratch_bytes(layer.selector.buffers(step, shape.query_heads // shape.kv_heads))
    if not pinned:
        return StreamCost(row, scratch, arena.device_bytes, arena.host_bytes)
    chunk = arena.pinned_bytes(count * sealed_groups(context))  # its end is too short for a group
    group = -(-chunk // (chunk // arena.host_bytes))
    return StreamCost(row, scratch, arena.device_bytes, group, chunk)


def reading_bytes(
    shape: AttentionShape, options: Options, dtype: torch.dtype, chunk: int, context: int
) -> int:
    """The most device memory that attention takes for one chunk, beside its inputs and output."""
    layout = shape.layout(options)
    cell = 2 * shape.kv_heads * layout.width * dtype.itemsize
    sums = chunk * shape.query_heads * (layout.width + 2) * torch.float32.itemsize
    weights = shape.kv_heads * -(-chunk // TILE) * (context // layout.page) * torch.float32.itemsize
    past = min(context * cell, _PAST_BYTES)
    return chunk * cell + sums + past + 2 * min(weights, _MOST_WEIGHT_BYTES)
