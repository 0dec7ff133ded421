"""vLLM's worker, with a packed cache for its layers of full attention.

A backend alone would not do. Only the worker sizes the cache, and only it hears of each request's
prompt, blocks and end.
"""

from contextlib import ExitStack
from dataclasses import asdict
from functools import cached_property
from typing import TYPE_CHECKING, Any

from vllm.config import CUDAGraphMode, VllmConfig, set_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.offloader import get_offloader, set_offloader
from vllm.platforms import current_platform
from vllm.utils.mem_utils import DeviceMemoryProfiler
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.attention.backends.utils import resolve_kv_cache_layout
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheLayerConfig, KVCacheSpecKind

from .._base.advice import setting
from .._stream.commit import require
from .._stream.packed import PackedCache
from .._stream.stats import Stats
from .._traces.dump import dump_kv_select
from .arguments import KEY, Settings, vllm_setting
from .backend import WorkerPasses, is_capturable
from .capacity import RankCost
from .layers import StreamedLayers, declared
from .manager import StreamingManager
from .plugin import BACKEND, LATENT_BACKEND, register
from .sequences import Sequences
from .support import check_config, check_layers, refusal

if TYPE_CHECKING or current_platform.is_cuda_alike():
    from vllm.v1.worker.gpu_worker import Worker
elif current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as Worker
else:
    raise refusal(f"{current_platform.device_name} devices")
# These come after the CPU worker's patches.
from vllm.v1.worker.extensible_kv_cache import KV_CACHE_MARGIN_FLOOR_BYTES, KV_CACHE_MARGIN_FRACTION
from vllm.v1.worker.gpu.model_runner import sort_batch_req_ids

from .sizing import Sizing, from_all_ranks

logger = init_logger("vllm.kvstream")  # vLLM prints only the loggers under its own name


class VllmWorker(Worker):
    model_runner: Any
    layers: StreamedLayers  # these two once the weights have loaded
    _sizing: Sizing

    def __init__(self, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
        self.settings = Settings.parse(vllm_config.additional_config.get(KEY, {}))
        check_config(vllm_config)
        graphs = vllm_config.compilation_config
        if graphs.cudagraph_mode.has_piecewise_cudagraphs() and not is_capturable(vllm_config):
            # For a model that it does not compile, such as Qwen3.5, vLLM would drop every graph.
            graphs.cudagraph_mode = CUDAGraphMode.PIECEWISE
        self.passes: WorkerPasses | None = None  # also on a pipeline stage with no layer of ours
        self._serving = self._takes_all = False
        self._dump = ExitStack()
        super().__init__(vllm_config, *args, **kwargs)

    def extensible_kv_cache_unsupported_reason(self) -> str:
        return "it would take the device memory that kvstream's sketch grows into"

    def init_device(self) -> None:
        """By default vLLM grows its cache into all of the device but a margin. We must fix the size
        early, and take as much: without this, vLLM would fall back to 92% of the card."""
        super().init_device()
        cache = self.cache_config
        if cache.enable_extensible_kv_cache:
            if cache.gpu_memory_utilization is None:
                free = self.init_snapshot.free_memory + self._external_weight_charges.current_bytes
                usable = free - KV_CACHE_MARGIN_FLOOR_BYTES
                cache.gpu_memory_utilization = usable / self.init_snapshot.total_memory
                self._takes_all = True
            self.disable_extensible_kv_cache()

    def load_model(self, **kwargs: Any) -> None:
        self._kind, name = KVCacheSpecKind.FULL_ATTENTION.value, BACKEND
        if self.model_config.use_mla:
            self._kind, name = KVCacheSpecKind.MLA_ATTENTION.value, LATENT_BACKEND
            # That fused kernel would write to vLLM's own tensor.
            self.compilation_config.pass_config.fuse_rope_kvcache_cat_mla = False
        register(name)  # VLLM_PLUGINS may have kept the entry point out
        self.vllm_config.attention_config.backend_per_kind[self._kind] = AttentionBackendEnum[name]
        self.model_runner.load_model = self._load_before_runner
        super().load_model(**kwargs)
        check_layers(self.vllm_config, self.layers.modules)

    def get_kv_cache_layer_configs(self) -> dict[str, KVCacheLayerConfig]:
        """Works out the capacity, since the scheduler learns it from these."""
        stock, streamed = super().get_kv_cache_layer_configs(), self.layers.modules
        pages = (stock[name].spec.page_size_bytes for name in stock.keys() - streamed.keys())
        other_page = max(from_all_ranks(max(pages, default=0)))
        events = self.vllm_config.kv_events_config
        if other_page and events and events.enable_kv_cache_events:
            raise refusal("KV cache events beside layers that vLLM caches itself", "turn them off")
        capacity = self.capacity = self._sizing.divide(self._device_memory)
        ours = {
            name: declared(layer, capacity, other_page)
            for name, layer in stock.items()
            if name in streamed
        }
        if other_page:
            self._for_vllm = self._device_memory - capacity.device_bytes(self._sizing.rank)
        else:
            blocks = capacity.blocks + 1
            self._for_vllm = blocks * sum(layer.spec.page_size_bytes for layer in ours.values())
            if (self.cache_config.num_gpu_blocks_override or 0) > blocks:
                what = f"a {vllm_setting('num_gpu_blocks_override')} above the {blocks} that fit"
                raise refusal(what, f"lower it, or raise {setting('ram')}")
        return stock | ours

    def determine_available_memory(self) -> int:
        return self._for_vllm

    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        demand, context = self.capacity.demand, self.model_config.max_model_len
        if shapes := self.layers.layer_shapes(demand.options):
            self.layers.warm_up(demand.options, context)
            cache = PackedCache(shapes, self.capacity.rows, context)
            lengths_lag = bool(self.speculative_config and self.scheduler_config.async_scheduling)
            if lengths_lag:
                logger.info(
                    "kvstream waits for the device before each pass, to learn which drafts were "
                    "rejected. With --no-async-scheduling the scheduler knows, and waits instead."
                )
            sequences = Sequences(cache, demand.block_size, demand.keeps_prefixes)
            self.passes = WorkerPasses(sequences, lengths_lag)
            self.layers.connect(self.passes)
        managers = [group.manager_cls for group in kv_cache_config.kv_cache_groups]
        self._block_table = managers.index(StreamingManager)
        blocks = self.capacity.blocks
        if set(managers) == {StreamingManager}:
            blocks = kv_cache_config.num_blocks - 1  # which the user may have lowered
        self._tokens = blocks * demand.block_size
        super().initialize_from_config(kv_cache_config)
        if not self.rank:
            logger.info(self._sizing.summary(self.capacity, self._tokens))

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
        for name in ("layers", "_sizing"):  # absent if the model never loaded
            self.__dict__.pop(name, None)
        super().shutdown()

    def kvstream_stats(self) -> dict[str, Any]:
        """This rank's `Stats` and limits, for `collective_rpc`. It waits for the device."""
        capacity, rank = self.capacity, self._sizing.rank
        stats = asdict(self.passes.cache.stats() if self.passes else Stats())
        if self.passes:  # cached blocks hold groups too
            groups, layers = self.passes.sequences.held_groups(), self.passes.cache.layers.values()
            cost = RankCost(rank, capacity.demand).streams
            stats["host_bytes"] = groups * cost.group_ram
            stats["device_bytes"] = groups * cost.group_device
            stats["device_bytes"] += sum(layer.own_bytes() for layer in layers)
        return stats | {
            "host_limit": capacity.ram_bytes(rank),
            "device_limit": capacity.device_bytes(rank),
            "rows": capacity.rows,
            "resident": capacity.demand.options.resident,
            "capacity": self._tokens,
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

    def _load_before_runner(self, load_dummy_weights: bool = False) -> None:
        """Stands for the runner's `load_model`. A runner's buffers fix its batch, and only the
        weights show what batch fits. So they load first, and a smaller batch gets a new runner."""
        first, config = self.model_runner, self.vllm_config
        del first.load_model
        if load_dummy_weights:
            config.load_config.load_format = "dummy"
        with DeviceMemoryProfiler() as weights, first.jit_warmup_registry.activate():
            model = get_model(vllm_config=config)
        self.layers = StreamedLayers(config, self.device)
        if not any(from_all_ranks(len(self.layers.modules))):
            raise refusal("a model with no layer of plain full attention")
        self._sizing = Sizing(config, self.settings, self.layers)
        given = self.cache_config.kv_cache_memory_bytes
        free = given or int(self._requested_bytes - weights.consumed_memory)
        if self._sizing.narrow_batch(free, with_activations=not given):
            offloader = get_offloader()  # it has wrapped the model's layers
            self.model_runner = type(first)(config, self.device)
            self.model_runner.jit_warmup_registry = first.jit_warmup_registry
            set_offloader(offloader)
        # A draft model keeps vLLM's backend, since only the device knows its lengths.
        backends = config.attention_config.backend_per_kind
        ours = backends.pop(self._kind)
        self.model_runner.load_model(model=model)
        backends[self._kind] = ours  # vLLM's key for compiled graphs has this, and not the worker
        self.model_runner.model_memory_usage += weights.consumed_memory

    @property
    def _requested_bytes(self) -> int:
        return int(getattr(self, "requested_memory", None) or self.requested_cpu_memory)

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
            free = int(super().determine_available_memory())
        finally:
            cache.kv_cache_layout = chosen
        if self._takes_all and not cache.kv_cache_memory_bytes:  # the margin grows with the peak
            peak = self.peak_activation_memory - self.cudagraph_memory_estimate
            free -= max(int(KV_CACHE_MARGIN_FRACTION * peak) - KV_CACHE_MARGIN_FLOOR_BYTES, 0)
        return free


def _scored(request: NewRequestData) -> range:
    """The positions in a prompt whose logits vLLM will read, beside the last."""
    asked = request.sampling_params
    if asked.prompt_logprobs is None and asked.prompt_logprob_token_ids is None:
        return range(0)
    return range(asked.prompt_logprob_start or 0, request.prompt_len)
