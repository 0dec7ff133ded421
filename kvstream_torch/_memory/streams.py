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

    row: int = 0  # on the device: one row's pools, tables, windows and scratch for one token
    step: int = 0  # on the device: a row's scratch for a draft, which the layers share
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
        alike = _measured(shape, count, options, dtype, context, width, pinned)
        total = StreamCost(
            row=total.row + alike.row,
            step=max(total.step, alike.step),
            group_device=total.group_device + alike.group_device,
            group_ram=total.group_ram + alike.group_ram,
            slack_ram=total.slack_ram + alike.slack_ram,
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
    """So many layers of one shape, by the real buffers of one on the meta device."""
    meta = torch.device("meta")
    sizes = shape.kv_heads, shape.head_dim, dtype, meta, shape.latent
    layer = Layer(LayerShape(shape.options(options), *sizes), 1)
    layer.widen(context)
    layer.fit()
    row, arena = count * layer.own_bytes(), layer.store.arena
    single, draft = (
        scratch_bytes(layer.selector.buffers(Step(entries), shape.query_heads // shape.kv_heads))
        for entries in (torch.empty(1, 2 + tokens, device=meta) for tokens in (1, width))
    )
    group, slack = arena.host_bytes, 0
    if pinned:
        slack = arena.pinned_bytes(count * sealed_groups(context))  # one chunk
        group = -(-slack // (slack // group))  # with its end, which is too short for a group
    return StreamCost(row + single, draft, count * arena.device_bytes, count * group, slack)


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
