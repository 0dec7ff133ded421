"""vLLM's worker, with a packed cache for its layers of full attention.

A backend alone would not do. Only the worker sizes the cache, and only it hears of each request's
prompt, blocks and end.
"""

import socket
from contextlib import ExitStack
from dataclasses import asdict
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import torch.distributed
from vllm.config import CUDAGraphMode, VllmConfig, set_current_vllm_config
from vllm.distributed import get_world_group
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.attention.backends.utils import resolve_kv_cache_layout
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheLayerConfig, KVCacheSpecKind

from .._base.ram import available_ram
from .._stream.commit import require
from .._stream.packed import PackedCache
from .._stream.stats import Stats
from .._traces.dump import dump_kv_select
from ..kernels.layout import GROUP, round_up
from .arguments import KEY, Settings
from .backend import WorkerPasses, is_capturable
from .capacity import Bytes, Limits, fit_capacity, measure_rank
from .layers import StreamedLayers, declared
from .manager import StreamingManager
from .plugin import BACKEND, LATENT_BACKEND, register
from .sequences import Sequences
from .support import check_config, refusal

if TYPE_CHECKING or current_platform.is_cuda_alike():
    from vllm.v1.worker.gpu_worker import Worker
elif current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as Worker
else:
    raise refusal(f"{current_platform.device_name} devices")
from vllm.v1.worker.gpu.model_runner import sort_batch_req_ids  # after the CPU worker's patches

_BLOCK_SIZE = 512  # tokens. A cached block holds one group beyond its own eight

logger = init_logger("vllm.kvstream")  # vLLM prints only the loggers under its own name
_T = TypeVar("_T")


class VllmWorker(Worker):
    def __init__(self, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
        self.settings = Settings.parse(vllm_config.additional_config.get(KEY, {}))
        check_config(vllm_config)
        vllm_config.cache_config.enable_extensible_kv_cache = False
        graphs = vllm_config.compilation_config
        if graphs.cudagraph_mode.has_piecewise_cudagraphs() and not is_capturable(vllm_config):
            # For a model that it does not compile, such as Qwen3.5, vLLM would drop every graph.
            graphs.cudagraph_mode = CUDAGraphMode.PIECEWISE
        self.passes: WorkerPasses | None = None  # also on a pipeline stage with no layer of ours
        self._serving = False
        self._dump = ExitStack()
        super().__init__(vllm_config, *args, **kwargs)

    def extensible_kv_cache_unsupported_reason(self) -> str:
        return "it would take the device memory that kvstream's sketch grows into"

    def load_model(self, **kwargs: Any) -> None:
        """A draft model keeps vLLM's backend, since only the device knows its lengths."""
        backends = self.vllm_config.attention_config.backend_per_kind
        kind, name = KVCacheSpecKind.FULL_ATTENTION.value, BACKEND
        if self.model_config.use_mla:
            kind, name = KVCacheSpecKind.MLA_ATTENTION.value, LATENT_BACKEND
            # That fused kernel would write to vLLM's own tensor.
            self.compilation_config.pass_config.fuse_rope_kvcache_cat_mla = False
        register(name)  # VLLM_PLUGINS may have kept the entry point out
        backends[kind] = AttentionBackendEnum[name]
        if load_draft := getattr(drafter := self.model_runner.speculator, "load_model", None):

            def load_unstreamed(target: torch.nn.Module) -> None:
                del backends[kind], drafter.load_model
                load_draft(target)
                # vLLM's key for compiled graphs leaves out the worker, and would be stock vLLM's.
                backends[kind] = AttentionBackendEnum[name]

            drafter.load_model = load_unstreamed
        super().load_model(**kwargs)
        self.layers = StreamedLayers(self.vllm_config, self.settings.options, self.device)

    def get_kv_cache_layer_configs(self) -> dict[str, KVCacheLayerConfig]:
        """Works out the capacity, since the scheduler learns it from these."""
        stock = super().get_kv_cache_layer_configs()
        others = [layer for name, layer in stock.items() if name not in self.layers.modules]
        pages = (layer.spec.page_size_bytes for layer in others)
        other_page = max(_from_all_ranks(max(pages, default=0)))
        if not any(_from_all_ranks(len(self.layers.modules))):
            raise refusal("a model with no layer of plain full attention")
        events = self.vllm_config.kv_events_config
        if other_page and events and events.enable_kv_cache_events:
            raise refusal("KV cache events beside layers that vLLM caches itself", "turn them off")
        self._fit(list(stock.values()), others)
        ours = {
            name: declared(layer, self.capacity, other_page)
            for name, layer in stock.items()
            if name in self.layers.modules
        }
        if other_page:
            self._for_vllm = self.costs.available.device - self.capacity.device_bytes(self.costs)
        else:
            block_bytes = sum(layer.spec.page_size_bytes for layer in ours.values())
            self._for_vllm = (self.capacity.blocks + 1) * block_bytes
            if (self.cache_config.num_gpu_blocks_override or 0) > self.capacity.blocks + 1:
                limit = f"the {self.capacity.blocks + 1} that fit"
                raise refusal(f"a num_gpu_blocks_override above {limit}", "lower it or raise ram")
        return stock | ours

    def determine_available_memory(self) -> int:
        return self._for_vllm

    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        if shapes := {index: layer.shape for index, layer in self.layers.streamed.items()}:
            context, caching = (
                self.model_config.max_model_len,
                self.cache_config.enable_prefix_caching,
            )
            self.layers.warm_up(context)
            cache = PackedCache(shapes, self.capacity.rows, context)
            lengths_lag = bool(self.speculative_config and self.scheduler_config.async_scheduling)
            if lengths_lag:
                logger.info(
                    "kvstream waits for the device before each pass, to learn which drafts were "
                    "rejected. With --no-async-scheduling the scheduler knows, and waits instead."
                )
            self.passes = WorkerPasses(
                Sequences(cache, self.capacity.block_size, caching), lengths_lag
            )
            self.layers.connect(self.passes)
        managers = [group.manager_cls for group in kv_cache_config.kv_cache_groups]
        self._block_table = managers.index(StreamingManager)
        self._blocks = self.capacity.blocks
        if set(managers) == {StreamingManager}:
            self._blocks = kv_cache_config.num_blocks - 1  # which the user may have lowered
        super().initialize_from_config(kv_cache_config)
        if not self.rank:
            self._log_capacity()

    def compile_or_warm_up_model(self) -> Any:
        """Until this ends, vLLM's requests are made up, and our layers ignore them."""
        times = super().compile_or_warm_up_model()
        if self.passes:
            self.passes.close()  # the last capture's
        if self.passes and self.settings.dump_kv_select:
            self._dump.enter_context(
                dump_kv_select(self.passes.cache, self.settings.dump_kv_select)
            )
        self._serving = True
        return times

    def execute_model(self, scheduler_output: SchedulerOutput) -> Any:
        if not (self._serving and self.passes):
            return super().execute_model(scheduler_output)
        tokens, drafts = (
            scheduler_output.num_scheduled_tokens,
            scheduler_output.scheduled_spec_decode_tokens,
        )
        order = sort_batch_req_ids(tokens, drafts, self.model_runner.decode_query_len)
        with self.passes.serving({name: tokens[name] for name in order}):
            self._follow(self.passes.sequences, scheduler_output)
            return super().execute_model(scheduler_output)

    def shutdown(self) -> None:
        self._dump.close()
        self.passes = None
        self.__dict__.pop("layers", None)  # absent if the model never loaded
        super().shutdown()

    def kvstream_stats(self) -> dict[str, Any]:
        """This rank's `Stats` and limits, for `collective_rpc`. It waits for the device."""
        stats = asdict(self.passes.cache.stats() if self.passes else Stats())
        if self.passes:  # cached blocks hold groups too
            groups, layers = self.passes.sequences.held_groups(), self.passes.cache.layers.values()
            stats["host_bytes"] = groups * self.costs.group.ram
            stats["device_bytes"] = groups * self.costs.group.device
            stats["device_bytes"] += sum(layer.own_bytes() for layer in layers)
        return stats | {
            "host_limit": self.capacity.ram_bytes(self.costs),
            "device_limit": self.capacity.device_bytes(self.costs),
            "rows": self.capacity.rows,
            "capacity": self._blocks * self.capacity.block_size,
        }

    def kvstream_check(self) -> None:
        """Raises AssertionError if this rank's cache is inconsistent or past its limit."""
        if self.passes:
            self.passes.sequences.check()
            held = self.passes.sequences.held_groups()
            require(held <= self.capacity.groups, "the groups are within their limit")

    def _follow(self, sequences: Sequences, step: SchedulerOutput) -> None:
        """Ends come first, since their rows and blocks may go to others in the same step."""
        for name in sorted(step.finished_req_ids | (step.preempted_req_ids or set())):
            sequences.end(name)
        running = step.scheduled_cached_reqs
        for name, tables in zip(running.req_ids, running.new_block_ids, strict=True):
            if tables:
                sequences.extend(name, tables[self._block_table])
        for new in step.scheduled_new_reqs:
            # After a preemption, the answer so far is read again as part of the prompt.
            length = max(new.prompt_len, len(new.prefill_token_ids or ()))
            blocks = new.block_ids[self._block_table]
            sequences.start(new.req_id, blocks, new.num_computed_tokens, length, _scored(new))

    def _fit(self, layers: list[KVCacheLayerConfig], others: list[KVCacheLayerConfig]) -> None:
        model, cache = self.model_config, self.cache_config
        stock_request, other_request = (
            sum(layer.max_memory_usage_bytes(self.vllm_config) for layer in some)
            for some in (layers, others)
        )
        device = self._device_memory
        self.costs = measure_rank(
            list(self.layers.streamed.values()),
            model.max_model_len,
            socket.gethostname(),
            Bytes(int(available_ram()), device),
            (stock_request, other_request),
        )
        # Recurrent layers keep their state at vLLM's block size, so hits need ours to be the same.
        least = GROUP if cache.user_specified_block_size or model.is_hybrid else _BLOCK_SIZE
        block_size = max(_from_all_ranks(round_up(least, cache.block_size)))
        self._ranks = _from_all_ranks(self.costs)
        limits = Limits(
            self.settings.ram,
            self.scheduler_config.max_num_seqs,
            model.max_model_len,
            may_shorten=model.original_max_model_len == -1,
        )
        self.capacity = fit_capacity(self._ranks, limits, block_size, cache.enable_prefix_caching)

    @cached_property
    def _device_memory(self) -> int:
        """What stock vLLM would give its cache. It measures that later, when it has chosen a layout
        for its tensors, so this borrows the layout that it would choose."""
        cache, chosen = self.cache_config, self.cache_config.kv_cache_layout
        with set_current_vllm_config(self.vllm_config):
            layers = self.model_runner.get_kv_cache_layer_configs().values()
            resolve_kv_cache_layout(
                self.vllm_config, [self.get_supported_kv_cache_layouts()], layers
            )
        try:
            return int(super().determine_available_memory())
        finally:
            cache.kv_cache_layout = chosen

    def _log_capacity(self) -> None:
        capacity, ranks = self.capacity, [rank for rank in self._ranks if rank.stock_request]
        stock = min(rank.available.device * rank.context // rank.stock_request for rank in ranks)
        logger.info(
            "kvstream holds %s tokens, limited by %s; the stock backend would hold about %s. It "
            "takes up to %.2f GiB of RAM, and %.2f GiB of each device.",
            f"{self._blocks * capacity.block_size:,}",
            capacity.bound,
            f"{stock:,}",
            sum(map(capacity.ram_bytes, ranks)) / 2**30,
            max(map(capacity.device_bytes, ranks)) / 2**30,
        )
        if capacity.rows < self.scheduler_config.max_num_seqs:
            logger.info(
                "kvstream runs %d requests at once, and the others wait. Each has %.2f GiB of "
                "pools and tables on the device; lower resident (--kv-resident) to run more.",
                capacity.rows,
                max(rank.row for rank in ranks) / 2**30,
            )


def _scored(request: NewRequestData) -> range:
    """The positions in a prompt whose logits vLLM will read, beside the last."""
    asked = request.sampling_params
    if asked.prompt_logprobs is None and asked.prompt_logprob_token_ids is None:
        return range(0)
    return range(asked.prompt_logprob_start or 0, request.prompt_len)


def _from_all_ranks(value: _T) -> list[_T]:
    world = get_world_group()
    values = [value] * world.world_size
    if world.world_size > 1:
        torch.distributed.all_gather_object(values, value, group=world.cpu_group)
    return values
