"""How rows, pools and blocks divide RAM and the devices. Every rank works out the same answer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil
from typing import NamedTuple

import torch

from .._base.advice import setting, shown_bytes
from .._base.options import Options
from .._memory.growth import RAM_SHARE, largest, pool_sizes
from .._memory.streams import StreamCost, reading_bytes, stream_cost
from .._stream.store import GROWTH
from .._stream.warm_up import AttentionShape
from ..kernels.layout import FIRST, GROUP, MAX_QUERIES
from .arguments import vllm_setting

TOKEN_BYTES = 4  # in each layer, of vLLM's own tensor. We never touch it; it must hold one float32
# Groups that a row holds and no block does: spare ones, one that is sealed again after a prefix
# hit, and two that are sealed from its window when it ends.
_ROW_GROUPS = GROWTH // GROUP + 2
_PADDING = 1.25  # vLLM pads the layers that it caches to equal groups


class OtherLayers(NamedTuple):
    """Device bytes in the layers that vLLM goes on caching."""

    request: int = 0  # the most that one request holds in sliding and recurrent layers
    token: int = 0  # in a draft model's layers of full attention
    state: int = 0  # the part of `request` that every running request holds
    least: int = 0  # below which vLLM refuses to start


class Rank(NamedTuple):
    """What one worker has."""

    machine: str
    free_ram: int  # the machine's
    free_device: int  # what stock vLLM would give its cache
    layers: tuple[AttentionShape, ...]  # the streamed ones
    dtype: torch.dtype
    pinned: bool
    others: OtherLayers


class Demand(NamedTuple):
    options: Options
    ram: int | None  # on each machine
    context: int  # tokens in the longest request
    chunk: int
    rows: int  # the most
    first_rows: int  # so many come before a larger pool
    block_size: int
    keeps_prefixes: bool
    given: frozenset[str]  # of context, rows and resident, those that are not ours to choose

    @property
    def block_groups(self) -> float:
        """A cached block also holds the group that spans its border."""
        groups = self.block_size / GROUP
        return ceil(groups) + 1 if self.keeps_prefixes else groups

    def groups(self, tokens: int, rows: int = 1) -> int:
        return ceil(ceil(tokens / self.block_size) * self.block_groups) + rows * _ROW_GROUPS


@dataclass(frozen=True)
class RankCost:
    """What a demand costs one rank, in bytes."""

    rank: Rank
    demand: Demand

    @cached_property
    def streams(self) -> StreamCost:
        rank, demand = self.rank, self.demand
        sizes = demand.context, MAX_QUERIES, rank.pinned
        return stream_cost(rank.layers, demand.options, rank.dtype, *sizes)

    @cached_property
    def reading(self) -> int:
        sizes = self.demand.options, self.rank.dtype, self.demand.chunk, self.demand.context
        return max((reading_bytes(shape, *sizes) for shape in self.rank.layers), default=0)

    @property
    def group_ram(self) -> int:
        """A sequence's first block holds its first cells, unquantised, in place of one group."""
        options, size = self.demand.options, self.rank.dtype.itemsize
        values = sum(2 * shape.kv_heads * shape.layout(options).width for shape in self.rank.layers)
        return max(self.streams.group_ram, FIRST * values * size)

    @property
    def group_device(self) -> int:
        """Beside other layers, vLLM's tensor for ours lies over theirs."""
        unused = 0 if any(self.rank.others) else GROUP * TOKEN_BYTES * len(self.rank.layers)
        return self.streams.group_device + unused

    def ours(self, rows: int, groups: int) -> int:
        """On the device."""
        streams = self.streams
        return self.reading + rows * (streams.row + streams.step) + groups * self.group_device

    def theirs(self, rows: int, tokens: int) -> int:
        """The least that vLLM's layers need, while one of the rows holds that many tokens."""
        others = self.rank.others
        held = others.request + tokens * others.token + (rows - 1) * others.state
        return max(ceil(_PADDING * held), others.least)

    def needed(self, rows: int, tokens: int) -> int:
        return self.ours(rows, self.demand.groups(tokens, rows)) + self.theirs(rows, tokens)

    def holds(self, rows: int, tokens: int) -> bool:
        return self.needed(rows, tokens) <= self.rank.free_device

    def affords(self, rows: int, tokens: int, in_ram: int) -> bool:
        """Unless their number is given, rows leave half of the memory to the other requests'
        tokens, or less where RAM holds too few tokens to use it."""
        free, others = self.rank.free_device - self.reading, self.rank.others
        for_tokens = free // 2
        if not others.token and others.request == others.state:
            for_tokens = min(for_tokens, in_ram * self.group_device)
        own = self.ours(rows, 0) - self.reading + rows * others.state
        modest = "rows" in self.demand.given or own <= free - for_tokens
        return modest and self.holds(rows, tokens)

    def most_groups(self, rows: int, tokens: int) -> int:
        """vLLM's layers get room for each row's request, and as much again for their prefix cache,
        up to half of what the rows leave."""
        left, others = self.rank.free_device - self.ours(rows, 0), self.rank.others
        wanted = 2 * rows * (others.request + tokens * others.token)
        theirs = max(min(wanted, left // 2), self.theirs(rows, tokens))
        return max((left - theirs) // max(self.group_device, 1), self.demand.groups(tokens, rows))


class Capacity(NamedTuple):
    demand: Demand  # with the chosen pool
    context: int  # the demand's, or as much of it as fits
    rows: int
    groups: int  # the most that one layer ever holds
    bound: str  # what limits those

    @property
    def blocks(self) -> int:
        """That hold tokens. vLLM has one more, which stands for none."""
        return int((self.groups - self.rows * _ROW_GROUPS) / self.demand.block_groups)

    def ram_bytes(self, rank: Rank) -> int:
        return self.groups * RankCost(rank, self.demand).group_ram

    def device_bytes(self, rank: Rank) -> int:
        return RankCost(rank, self.demand).ours(self.rows, self.groups)


def choose_capacity(ranks: Sequence[Rank], demand: Demand) -> Capacity:
    """The context comes first, then the first rows, then the pool. Raises MemoryError if not even
    one request fits."""

    def with_pool(resident: int) -> Capacity:
        return _divide(ranks, demand._replace(options=replace(demand.options, resident=resident)))

    def loses_nothing(resident: int) -> bool:
        try:
            trial = with_pool(resident)
        except MemoryError:
            return False
        return trial.context == least.context and trial.rows >= min(least.rows, demand.first_rows)

    sizes = [demand.options.resident] if "resident" in demand.given else pool_sizes(demand.options)
    least = with_pool(sizes[0])
    return with_pool(largest(sizes, loses_nothing) or sizes[0])


def _divide(ranks: Sequence[Rank], demand: Demand) -> Capacity:
    costs = [RankCost(rank, demand) for rank in ranks if rank.layers]
    in_ram, context, block = _groups_in_ram(costs, demand), demand.context, demand.block_size

    def fits(tokens: int) -> bool:
        return demand.groups(tokens) <= in_ram and all(cost.holds(1, tokens) for cost in costs)

    if "context" not in demand.given:  # vLLM then lowers its longest request to what we hold
        context = largest([*range(block, context, block), context], fits) or min(block, context)
    if not fits(context):
        raise MemoryError(_shortfall(costs, demand, context, in_ram))
    # Rows take at most half of the groups that the longest request does not need.
    spare = in_ram - demand.groups(context if context == demand.context else block)
    counts = range(1, min(demand.rows, 1 + spare // (2 * _ROW_GROUPS)) + 1)
    rows = largest(counts, lambda n: all(cost.affords(n, context, in_ram) for cost in costs)) or 1
    on_device = min(cost.most_groups(rows, context) for cost in costs)
    bound = "RAM" if in_ram <= on_device else "the device"
    return Capacity(demand, context, rows, min(in_ram, on_device), bound)


def _groups_in_ram(costs: Sequence[RankCost], demand: Demand) -> int:
    counts = []
    for machine in {cost.rank.machine for cost in costs}:
        local = [cost for cost in costs if cost.rank.machine == machine]
        free = min(cost.rank.free_ram for cost in local)
        limit = int(RAM_SHARE * free) if demand.ram is None else demand.ram
        if limit > free:
            raise MemoryError(
                f"{setting('ram')} is {shown_bytes(limit)}, and only {shown_bytes(free)} is "
                "available; lower it, or leave it out"
            )
        slack = min(sum(cost.streams.slack_ram for cost in local), limit // 8)
        counts.append((limit - slack) // sum(cost.group_ram for cost in local))
    return min(counts)


def _shortfall(costs: Sequence[RankCost], demand: Demand, tokens: int, in_ram: int) -> str:
    remedies = [f"lower {vllm_setting('max_model_len')}"] * (tokens > demand.block_size)
    if (groups := demand.groups(tokens)) > in_ram:
        group = sum(cost.group_ram for cost in costs if cost.rank.machine == costs[0].rank.machine)
        lack = f"{shown_bytes(groups * group)} of RAM, and there is {shown_bytes(in_ram * group)}"
        remedies.insert(0, "free some RAM" if demand.ram is None else f"raise {setting('ram')}")
    else:
        cost = next(cost for cost in costs if not cost.holds(1, tokens))
        needed, free = cost.needed(1, tokens), max(cost.rank.free_device, 0)
        lack = f"{shown_bytes(needed)} on the device, and vLLM has {shown_bytes(free)} left"
        if demand.options.resident > pool_sizes(demand.options)[0]:
            remedies.insert(0, f"leave out {setting('resident')}")
        remedies.append(f"use more GPUs with {vllm_setting('tensor_parallel_size')}")
    return f"one request of {tokens:,} tokens needs {lack}; {', or '.join(remedies)}"
