"""Reads what a worker has and needs from vLLM, and gives vLLM the sizes that we choose.

That takes two steps. Once the weights have loaded, we lower vLLM's batch to what could fit, since
it takes memory for every request that it may run. Once it has measured a pass of that batch, we
divide what is left.
"""

import socket
from collections.abc import Iterable
from math import ceil
from typing import TypeVar

import torch.distributed
from vllm.config import VllmConfig
from vllm.distributed import get_world_group
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager
from vllm.v1.kv_cache_interface import KVCacheLayerConfig
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs

from .._base.advice import shown_bytes
from .._base.ram import available_ram
from .._memory.growth import LEAST_CHUNK, MOST_ROWS, doublings, largest
from .._memory.shapes import token_bytes
from .._stream.arena import needs_pinning
from ..kernels.layout import GROUP, round_up
from .arguments import Settings
from .capacity import Capacity, Demand, OtherLayers, Rank, RankCost, choose_capacity
from .layers import StreamedLayers

_BLOCK_SIZE = 512  # tokens. A cached block holds one group beyond its own eight
_CHUNK_SHARE = 0.25  # of the memory beside the weights, the most that a larger chunk may cost
_GROUP_STRETCH = 1.5  # a group of vLLM's has up to so many times the layers of the rarest kind

_T = TypeVar("_T")


class Sizing:
    def __init__(self, config: VllmConfig, settings: Settings, layers: StreamedLayers) -> None:
        self._config, self._settings, self._layers = config, settings, layers
        scheduler = config.scheduler_config
        # A worker is not told which of vLLM's settings the user gave, but it knows their defaults.
        chunks, rows = EngineArgs.get_batch_defaults(config.parallel_config.world_size)
        is_given = {
            "resident": settings.has_resident,
            "context": config.model_config.original_max_model_len != -1,
            "rows": scheduler.max_num_seqs not in rows.values(),
            "chunk": scheduler.max_num_batched_tokens not in chunks.values(),
        }
        self._given = frozenset(name for name in is_given if is_given[name])

    def narrow_batch(self, free: int, with_activations: bool) -> bool:
        """`free` is the device's bytes beside the weights. Returns whether the batch shrank."""
        config, scheduler = self._config, self._config.scheduler_config
        before = scheduler.max_num_seqs, scheduler.max_num_batched_tokens
        model = config.model_config
        per_token = token_bytes(model.hf_text_config, model.dtype) if with_activations else 0
        if self._may_lower_chunk():
            self._lower_chunk(free, per_token)
        chunk = scheduler.max_num_batched_tokens
        ranks = from_all_ranks(self._rank(free - chunk * per_token, is_final=False))
        try:
            rows = min(choose_capacity(ranks, self._demand(is_final=False)).rows, chunk)
        except MemoryError:  # `divide` will say so, with measured sizes
            rows = 1
        scheduler.max_num_seqs = rows
        if scheduler.max_num_active_seqs:
            scheduler.max_num_active_seqs = min(scheduler.max_num_active_seqs, rows)
        return (rows, chunk) != before

    def divide(self, free: int) -> Capacity:
        """`free` is what stock vLLM would give its cache."""
        self.rank = self._rank(free, is_final=True)
        self._ranks = from_all_ranks(self.rank)
        request = self._request_bytes(get_kv_cache_layer_configs(self._config).values())
        context = self._config.model_config.max_model_len
        self._stock_tokens = min(from_all_ranks(free * context // max(request, 1)))
        return choose_capacity(self._ranks, self._demand(is_final=True))

    def summary(self, capacity: Capacity, tokens: int) -> str:
        ram = sum(map(capacity.ram_bytes, self._ranks))
        device = max(map(capacity.device_bytes, self._ranks))
        return (
            f"kvstream holds {tokens:,} tokens, limited by {capacity.bound}, where the stock "
            f"backend would hold about {self._stock_tokens:,}; {capacity.rows} requests at once; "
            f"chunks of {capacity.demand.chunk:,}, pools of {capacity.demand.options.resident:,}; "
            f"up to {shown_bytes(ram)} of RAM, and {shown_bytes(device)} of each device"
        )

    def _may_lower_chunk(self) -> bool:
        """Only with one worker does the scheduler read the config that we change."""
        scheduler = self._config.scheduler_config
        cuts = scheduler.enable_chunked_prefill and not scheduler.disable_chunked_mm_input
        alone = self._config.parallel_config.distributed_executor_backend == "uni"
        return cuts and alone and "chunk" not in self._given

    def _lower_chunk(self, free: int, per_token: int) -> None:
        config, scheduler = self._config, self._config.scheduler_config

        def cost(chunk: int) -> int:
            scheduler.max_num_batched_tokens = chunk  # vLLM's sliding layers hold it too
            rank, demand = self._rank(free, is_final=False), self._demand(is_final=False)
            return chunk * per_token + RankCost(rank, demand).reading + rank.others.request

        least = max(LEAST_CHUNK, config.compilation_config.max_cudagraph_capture_size or 0)
        chunks = doublings(least, scheduler.max_num_batched_tokens)
        allowed = cost(chunks[0]) + _CHUNK_SHARE * free
        chunk = largest(chunks, lambda chunk: cost(chunk) <= allowed) or chunks[0]
        scheduler.max_num_batched_tokens = chunk
        if scheduler.max_num_scheduled_tokens:
            scheduler.max_num_scheduled_tokens = min(scheduler.max_num_scheduled_tokens, chunk)
        if ends := config.compilation_config.compile_ranges_endpoints:
            config.compilation_config.compile_ranges_endpoints = sorted(
                {min(n, chunk) for n in ends}
            )

    def _demand(self, is_final: bool) -> Demand:
        config, cache = self._config, self._config.cache_config
        scheduler, model = config.scheduler_config, config.model_config
        # Recurrent layers keep their state at vLLM's block size, so hits need ours to be the same.
        # vLLM works that size out only after loading.
        is_vllms = cache.user_specified_block_size or (model.is_hybrid and is_final)
        least = GROUP if is_vllms else _BLOCK_SIZE
        return Demand(
            options=self._settings.options,
            ram=self._settings.ram,
            context=model.max_model_len,
            chunk=scheduler.max_num_batched_tokens,
            rows=scheduler.max_num_seqs,
            first_rows=scheduler.max_num_seqs if "rows" in self._given else MOST_ROWS,
            block_size=max(from_all_ranks(round_up(least, cache.block_size))),
            keeps_prefixes=cache.enable_prefix_caching,
            given=self._given,
        )

    def _rank(self, free: int, is_final: bool) -> Rank:
        layers, ram = self._layers, int(available_ram())
        if (media := self._config.model_config.multimodal_config) and self._settings.ram is None:
            # The server and the engine each fill such a cache later.
            ram -= min(int(2 * media.mm_processor_cache_gb * 2**30), ram // 4)
        return Rank(
            machine=socket.gethostname(),
            free_ram=ram,
            free_device=free,
            layers=layers.attention_shapes,
            dtype=layers.dtype,
            pinned=needs_pinning(layers.device),
            others=self._other_layers(is_final),
        )

    def _other_layers(self, is_final: bool) -> OtherLayers:
        stock = get_kv_cache_layer_configs(self._config)
        others = [layer for name, layer in stock.items() if name not in self._layers.modules]
        dense = [layer for layer in others if issubclass(layer.manager_cls, FullAttentionManager)]
        recurrent = [layer for layer in others if issubclass(layer.manager_cls, MambaManager)]
        least = 0
        if recurrent and is_final:  # vLLM wants a block for each request that it may run
            rarest = min(filter(None, (len(recurrent), len(stock) - len(others))))
            block = _GROUP_STRETCH * rarest * max(layer.spec.page_size_bytes for layer in others)
            least = ceil(block * self._config.scheduler_config.max_num_seqs)
        return OtherLayers(
            request=self._request_bytes(others) - self._request_bytes(dense),
            token=ceil(self._request_bytes(dense) / self._config.model_config.max_model_len),
            state=self._request_bytes(recurrent),
            least=least,
        )

    def _request_bytes(self, layers: Iterable[KVCacheLayerConfig]) -> int:
        return sum(layer.max_memory_usage_bytes(self._config) for layer in layers)


def from_all_ranks(value: _T) -> list[_T]:
    world = get_world_group()
    values = [value] * world.world_size
    if world.world_size > 1:
        torch.distributed.all_gather_object(values, value, group=world.cpu_group)
    return values
