"""How many rows and blocks fit in RAM and on the devices. Every rank works out the same answer."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil
from typing import NamedTuple

import torch

from .._base.tensors import tensor_bytes
from .._stream.arena import needs_pinning
from .._stream.layer import Layer, LayerShape
from .._stream.store import GROWTH
from ..kernels.buffers import Step
from ..kernels.layout import FIRST, GROUP, MAX_QUERIES

_PREFILL_BYTES = 160 * 2**20  # the most that a chunk's reading of its past takes, at any context
_PINNED_SLACK = 2**27  # for each size of group: the most that its pinned chunks leave unused
# Groups that a row holds and no block does: spare ones, one that is sealed again after a prefix
# hit, and two that are sealed from its window when it ends.
_ROW_GROUPS = GROWTH // GROUP + 2
_PADDING = 1.25  # vLLM pads the layers that it caches to equal groups


class LayerNeeds(NamedTuple):
    shape: LayerShape
    query_heads: int
    readers: int  # model layers that attend to its keys


class Bytes(NamedTuple):
    ram: int
    device: int


@dataclass(frozen=True)
class Rank:
    """What one worker has, and what its layers cost."""

    machine: str
    available: Bytes  # the machine's RAM, and what stock vLLM would take of the device
    group: Bytes  # one in each of its layers
    first_cells: int  # RAM: what a sequence's first block holds in place of one group
    row: int  # device: pools, tables, windows and scratch
    pinned_slack: int
    context: int  # tokens in the longest request
    stock_request: int  # device: such a request in stock vLLM
    other_request: int  # the part of that in the layers that vLLM goes on caching


class Limits(NamedTuple):
    ram: int | None  # on each machine
    rows: int
    context: int  # a request of so many tokens must fit
    may_shorten: bool  # or else vLLM lowers its longest request to the capacity


@dataclass(frozen=True)
class Capacity:
    rows: int
    blocks: int  # that hold tokens; vLLM has one more, which stands for none
    block_size: int
    groups: int  # the most that one layer ever holds
    bound: str  # what limits the blocks

    def ram_bytes(self, rank: Rank) -> int:
        return self.groups * max(rank.group.ram, rank.first_cells)

    def device_bytes(self, rank: Rank) -> int:
        workspace = _workspace(rank)
        return workspace + self.rows * rank.row + self.groups * rank.group.device


def measure_rank(
    layers: Sequence[LayerNeeds],
    context: int,
    machine: str,
    available: Bytes,
    request_bytes: tuple[int, int],
) -> Rank:
    """Sizes the real buffers on the meta device."""
    ram = digests = first_cells = row = wide_step = slack = 0
    for (shape, query_heads, readers), count in Counter(layers).items():
        layer = Layer(shape._replace(device=torch.device("meta")), 1)
        layer.widen(context)
        layer.fit()
        store, members = layer.store, query_heads // shape.kv_heads
        layer.selector.histories_to(readers - 1)
        layer.selector.buffers(Step(torch.empty(1, 3, device="meta")), members)
        wide = layer.selector.buffers(Step(torch.empty(1, 2 + MAX_QUERIES, device="meta")), members)
        parts = wide, wide.estimate, wide.ranking, wide.choice, wide.call, wide.misses
        # A draft's scratch lasts for one layer. A stepwise chunk keeps a copy of the window.
        wide_step = max(wide_step, tensor_bytes(*(t for p in parts for t in vars(p).values())))
        row += count * (layer.own_bytes() + store.window.nbytes)
        ram += count * store.arena.host_bytes
        digests += count * store.arena.device_bytes
        first_cells += count * store.window[0, :, :, :FIRST].nbytes
        slack += _PINNED_SLACK * needs_pinning(shape.device)
    group = Bytes(ram, digests)
    row += wide_step
    return Rank(machine, available, group, first_cells, row, slack, context, *request_bytes)


def fit_capacity(
    ranks: Sequence[Rank], limits: Limits, block_size: int, keeps_prefixes: bool
) -> Capacity:
    try:
        return _fit(ranks, limits, block_size, keeps_prefixes)
    except ValueError:
        if not limits.may_shorten:
            raise
    capped = [
        replace(rank, other_request=min(rank.other_request, rank.available.device // 4))
        for rank in ranks
    ]
    return _fit(capped, limits._replace(context=block_size), block_size, keeps_prefixes)


def _fit(ranks: Sequence[Rank], limits: Limits, block_size: int, keeps_prefixes: bool) -> Capacity:
    """Rows take half of a device's memory, or more where RAM is too small to use the rest."""
    ram, most_rows, context, _ = limits
    # A cached block also holds the group that spans its border.
    block_groups = ceil(block_size / GROUP) + 1 if keeps_prefixes else block_size / GROUP
    least = ceil(ceil(context / block_size) * block_groups) + _ROW_GROUPS
    in_ram = _groups_in_ram(ranks, ram, least, context)
    ours = [rank for rank in ranks if rank.row]
    rows = min(most_rows, 1 + (in_ram - least) // (2 * _ROW_GROUPS))
    for rank in ours:
        free, digest = rank.available.device - _workspace(rank), rank.group.device
        needed = least * digest + ceil(_PADDING * rank.other_request)
        if free < needed + rank.row:
            total = needed + rank.row + _workspace(rank)
            raise ValueError(
                f"one request of {context:,} tokens needs {_gib(total)} on the device, "
                f"{_gib(rank.row)} of it for pools, and vLLM has {_gib(rank.available.device)} "
                "left; lower resident (--kv-resident) or max_model_len, or raise "
                "gpu_memory_utilization"
            )
        unused = free - in_ram * digest - (free // 4 if rank.other_request else 0)
        share = min(max(free // 2, unused), free - needed)
        rows = min(rows, max(share // (rank.row + _ROW_GROUPS * digest), 1))
    on_device = min(_groups_on_device(rank, rows) for rank in ours)
    groups = max(min(in_ram, on_device), least + (rows - 1) * _ROW_GROUPS)
    blocks = int((groups - rows * _ROW_GROUPS) / block_groups)
    bound = "ram" if in_ram <= on_device else "the device"
    return Capacity(rows, blocks, block_size, groups, bound)


def _groups_in_ram(ranks: Sequence[Rank], ram: int | None, least: int, context: int) -> int:
    counts = []
    for machine in {rank.machine for rank in ranks if rank.row}:
        local = [rank for rank in ranks if rank.machine == machine]
        available = min(rank.available.ram for rank in local)
        limit = available // 2 if ram is None else ram
        if limit > available:
            raise ValueError(
                f"ram is {_gib(limit)}, and only {_gib(available)} is available; lower it"
            )
        group = sum(max(rank.group.ram, rank.first_cells) for rank in local)
        slack = min(sum(rank.pinned_slack for rank in local), limit // 8)
        if limit < (needed := least * group + slack):
            raise ValueError(
                f"one request of {context:,} tokens needs {_gib(needed)} of RAM, and ram is "
                f"{_gib(limit)}; raise ram, lower max_model_len, or choose a smaller format such "
                "as q4"
            )
        counts.append((limit - slack) // group)
    return min(counts)


def _groups_on_device(rank: Rank, rows: int) -> int:
    """vLLM's own layers get room for each row's request and as much again for their prefix cache,
    up to half of what the rows leave, and always room for one request."""
    left = rank.available.device - _workspace(rank) - rows * rank.row
    others = max(min(2 * rows * rank.other_request, left // 2), ceil(_PADDING * rank.other_request))
    return (left - others) // rank.group.device


def _workspace(rank: Rank) -> int:
    return _PREFILL_BYTES if rank.row else 0


def _gib(size: int) -> str:
    return f"{size / 2**30:.3g} GiB"
