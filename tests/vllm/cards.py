"""vLLM's own start-up for a model of full size, on a card that only counts bytes.

vLLM parses the flags, builds the layers, profiles, plans and checks as it does on a GPU. Weights
and caches lie on the meta device. No pass runs, so the bytes that one takes are assumed.
"""

from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from unittest.mock import patch

import torch
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

from kvstream_torch._cli.arguments import make_parser
from kvstream_torch._cli.serve_vllm import vllm_flags

GIB = 2**30
DRIVER, GRAPHS = int(0.45 * GIB), int(0.4 * GIB)
TOKEN = 2**17  # in a pass
LOGIT_COPIES = 5  # in float32, for each request of a pass


@dataclass
class Card:
    name: str
    size: int
    vision: tuple[int, int] = (0, 0)  # the encoder's weights, and its peak on the largest image
    weight_share: float = 1.0  # of their size in 16 bits
    ram: int = 80 * GIB
    used: int = 0
    peak: int = 0
    busiest: int = 0  # the most that a pass takes

    def take(self, size):
        self.used += size
        self.peak = max(self.peak, self.used)
        if DRIVER + self.used > self.size:
            raise torch.OutOfMemoryError(f"{self.name} has no room for {size:,} more bytes")

    def measure(self, snapshot):
        snapshot.total_memory, snapshot.free_memory = self.size, self.size - DRIVER - self.used
        snapshot.torch_allocated = snapshot.torch_memory = self.used
        snapshot.torch_peak, self.peak = self.peak, self.used

    def load(self, vllm_config):
        from vllm.model_executor.model_loader.utils import initialize_model
        from vllm.utils.torch_utils import set_default_torch_dtype

        with set_default_torch_dtype(vllm_config.model_config.dtype), torch.device("meta"):
            model = initialize_model(vllm_config)
        weights = sum(weight.nbytes for weight in model.parameters())
        self.take(self.vision[0] + int(self.weight_share * weights))
        return model

    def run_pass(self, runner, **_):
        logits = runner.max_num_reqs * runner.vocab_size * 4 * LOGIT_COPIES
        self.busiest = max(self.vision[1], runner.max_num_tokens * TOKEN + logits)
        self.take(self.busiest)
        self.used -= self.busiest

    def profile_graphs(self, runner):
        from vllm.config import set_current_vllm_config
        from vllm.v1.worker.gpu import cudagraph_utils

        before = self.used
        with set_current_vllm_config(runner.vllm_config):
            cudagraph_utils._init_minimal_kv_cache_for_profiling(runner)
        self.take(GRAPHS)
        cudagraph_utils._teardown_profiling_state(runner)
        self.used = before
        return GRAPHS

    def allocate(self, size):
        self.take(size)
        return torch.empty(size, dtype=torch.int8, device="meta")


def _as_on_a_gpu(card, set):
    from vllm.v1.worker import cpu_worker, gpu_worker, utils  # in this order, for its patches
    from vllm.v1.worker.gpu import attn_utils, model_runner
    from vllm.v1.worker.worker_base import CompilationTimes

    from kvstream_torch._vllm import layers, sizing, worker

    platform, runner = type(current_platform), model_runner.GPUModelRunner
    defaults, init_device = AsyncEngineArgs.get_batch_defaults, cpu_worker.CPUWorker.init_device

    def batch_defaults(world_size):
        with patch.object(platform, "is_cpu", lambda _: False):
            return defaults(world_size)

    def open_device(self):
        init_device(self)
        self.cache_config.enable_extensible_kv_cache = True
        self.init_snapshot = gpu_worker.MemorySnapshot(device=self.device)
        self.requested_memory = utils.request_memory(self.init_snapshot, self.cache_config)

    def profile(self):
        with patch.object(platform, "is_xpu", lambda _: True):  # which profiles graphs too
            return gpu_worker.Worker.determine_available_memory(self)

    def allocate_kv_cache(*args, allocate):
        return utils.allocate_kv_cache(*args, allocate=card.allocate)

    def streamed_layers(config, device):
        return layers.StreamedLayers(config, torch.device("meta"))

    set(platform, "check_and_update_config", lambda *_: None)
    set(platform, "support_static_graph_mode", lambda *_: True)
    set(platform, "get_global_graph_pool", lambda *_: None)
    set(platform, "get_device_name", lambda *_: card.name)
    set(platform, "get_device_total_memory", lambda *_: card.size)
    set(platform, "get_current_memory_usage", lambda *_: card.used)
    set(sizing.EngineArgs, "get_batch_defaults", staticmethod(batch_defaults))
    set(gpu_worker.MemorySnapshot, "measure", lambda snapshot: card.measure(snapshot))
    set(torch.accelerator, "reset_peak_memory_stats", lambda device: None)
    set(cpu_worker.CPUWorker, "init_device", open_device)
    set(cpu_worker.CPUWorker, "determine_available_memory", profile)
    set(cpu_worker.CPUWorker, "compile_or_warm_up_model", lambda _: CompilationTimes(0, 0))
    set(runner, "profile_run", lambda self, **_: card.run_pass(self))
    set(runner, "profile_cudagraph_memory", lambda self: card.profile_graphs(self))
    set(runner, "_init_kv_zero_meta", lambda _: None)
    set(attn_utils, "allocate_kv_cache", allocate_kv_cache)
    set(worker, "get_model", card.load)
    set(worker, "StreamedLayers", streamed_layers)
    set(layers, "warm_up", lambda *_: None)
    set(worker, "dump_kv_select", lambda *_: nullcontext())
    set(sizing, "needs_pinning", lambda device: True)
    set(sizing, "available_ram", lambda: card.ram)


@contextmanager
def started(card, words, monkeypatch, usage=UsageContext.OPENAI_API_SERVER):
    """vLLM's engine core, after `kvstream WORDS`."""
    load_general_plugins()
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.executor.uniproc_executor import UniProcExecutor

    _as_on_a_gpu(card, monkeypatch.setattr)
    monkeypatch.setenv("VLLM_USE_BREAKABLE_CUDAGRAPH", "1")  # as vLLM has it for Qwen3.5 on CUDA
    flags = [*vllm_flags(make_parser().parse_args(words)), "--skip-tokenizer-init"]
    args = make_arg_parser(FlexibleArgumentParser()).parse_args(flags)
    args.model, core = args.model_tag, None
    try:
        config = AsyncEngineArgs.from_cli_args(args).create_engine_config(usage)
        yield (core := EngineCore(config, UniProcExecutor, collect_stats=False))
    finally:
        if core:
            core.shutdown()
        cleanup_dist_env_and_memory()
