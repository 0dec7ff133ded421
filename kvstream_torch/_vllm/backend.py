"""The attention backend: vLLM's builder plans a pass once, and each layer then attends."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.utils.gpu_sync_debug import gpu_sync_allowed
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)

from .._stream.arena import needs_pinning
from .._stream.pass_plan import PassPlan
from .._stream.warm_up import AttentionShape
from .arguments import KEY, WORKER, Settings
from .plugin import BACKEND
from .sequences import Sequences
from .support import refusal


class WorkerPasses:
    """The open pass of a worker's cache. vLLM also runs passes of no request, to measure, compile
    and capture. Those have no plan, or one of idle rows."""

    def __init__(self, sequences: Sequences, lengths_lag: bool) -> None:
        self.sequences, self.cache = sequences, sequences.cache
        self.plan: PassPlan | None = None
        self.shared_kv: dict[int, tuple[Tensor, Tensor]] = {}  # for the layers that read another's
        self._lengths_lag = lengths_lag  # the host has not yet heard which drafts were rejected
        self._scheduled: Mapping[str, int] | None = None
        self._captured = False

    @contextmanager
    def serving(self, scheduled: Mapping[str, int]) -> Iterator[None]:
        """Around a pass of real requests. `scheduled` has the tokens of each, in packed order."""
        self.close()
        self._scheduled = scheduled
        try:
            yield
            if self.plan:
                self.cache.commit(self.plan)
        finally:
            self._scheduled = None
            self.close()

    def prepare(self, batch: CommonAttentionMetadata) -> None:
        """vLLM calls this once for each of its groups of our layers."""
        if self._scheduled is None:
            return self.close()
        if self.plan:
            return None
        counts = [count for count in batch.query_start_loc_cpu.diff().tolist() if count]
        if counts != list(self._scheduled.values()):
            raise RuntimeError(f"vLLM scheduled {self._scheduled}, and packed {counts} tokens")
        requests = zip(self._scheduled.items(), self._ends(batch), strict=False)  # less padding
        feeds, causal = [], {}
        for (name, tokens), end in requests:
            row = self.sequences.row_at(name, end - tokens)
            feeds.append((row, tokens))
            causal[row] = self.sequences.causal(name, end - tokens, tokens)
        decodes = all(count == 1 for count in counts)
        self.plan = self.cache.begin(feeds, self._padded(batch) if decodes else None, causal=causal)
        if self._captured:  # a graph cannot change over to the kernels for RAM that is not pinned
            arenas = (layer.store.arena for layer in self.cache.layers.values())
            if any(needs_pinning(arena.device) and not arena.pinned for arena in arenas):
                raise MemoryError("no more RAM could be pinned for the GPU to read; lower ram")

    def prepare_capture(self, batch: CommonAttentionMetadata) -> None:
        self.close()
        self.plan = self.cache.begin([], self._padded(batch))
        self._captured = True

    def close(self) -> None:
        self.cache.abort()
        self.plan = None
        self.shared_kv.clear()

    def _ends(self, batch: CommonAttentionMetadata) -> list[int]:
        if self._lengths_lag:
            with gpu_sync_allowed():
                return list(batch.seq_lens.tolist())
        return list(batch.seq_lens_cpu_upper_bound.tolist())

    def _padded(self, batch: CommonAttentionMetadata) -> int:
        """vLLM's graphs may be wider than our rows. What lies past them is always padding."""
        return int(min(batch.num_actual_tokens, self.cache.rows))


class Streamed:
    """A model layer's shape, and its place in the cache."""

    def __init__(self, shape: AttentionShape, scale: float, kv_cache_dtype: str) -> None:
        if get_current_vllm_config().parallel_config.worker_cls != WORKER:
            raise _chosen_by_name()
        if kv_cache_dtype != "auto":
            raise refusal(f"a checkpoint whose KV cache is {kv_cache_dtype}", "choose another")
        self.shape, self.scale, self.kv_cache_dtype = shape, scale, kv_cache_dtype
        self.num_kv_heads, self.num_heads, self.head_size = shape[:3]  # vLLM reads these
        # The worker sets these once the cache exists.
        self.passes: WorkerPasses | None = None
        self.index = 0  # of the cache's layer
        self.reader = 0  # among the model layers that share it; the first appends
        self.is_shared = False


class StreamingAttention(Streamed, AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> None:
        if sliding_window:
            raise _chosen_by_name()
        if alibi_slopes is not None:
            raise refusal("ALiBi")
        if used := [name for name, value in others.items() if value is not None]:
            raise refusal(f"attention with {', '.join(used)}")
        self.softcap, self.sinks = logits_soft_cap, sinks
        extras = bool(logits_soft_cap), None if sinks is None else sinks.dtype
        shape = AttentionShape(num_kv_heads, num_heads, head_size, False, *extras)
        Streamed.__init__(self, shape, scale, kv_cache_dtype)

    def forward(
        self,
        layer: torch.nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: object,
        output: Tensor,
        output_scale: None = None,
        output_block_scale: None = None,
    ) -> Tensor:
        if (passes := self.passes) is None or (plan := passes.plan) is None:
            return output.zero_()
        if self.reader:
            key, value = passes.shared_kv[self.index]
        elif self.is_shared:  # only a chunk reads them again, by when vLLM may have reused them
            kv = (key.clone(), value.clone()) if plan.chunks else (key, value)
            passes.shared_kv[self.index] = kv
        return passes.cache.attend(
            plan,
            self.index,
            query,
            key,
            value,
            scale=self.scale,
            softcap=self.softcap,
            sinks=self.sinks,
            reader=self.reader,
            out=output,
        )


class PassBuilder(AttentionMetadataBuilder):
    """The plan stays with `WorkerPasses`, so vLLM's metadata for our layers is None."""

    def __init__(
        self, spec: Any, names: list[str], config: VllmConfig, device: torch.device
    ) -> None:
        super().__init__(spec, names, config, device)
        self.attention = config.compilation_config.static_forward_context[names[0]].impl

    @classmethod
    def get_cudagraph_support(cls, config: VllmConfig, spec: Any) -> AttentionCGSupport:
        if is_capturable(config):
            return AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE
        return AttentionCGSupport.NEVER

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, **_: Any
    ) -> None:
        if passes := self.attention.passes:
            passes.prepare(common_attn_metadata)

    def build_for_cudagraph_capture(self, common_attn_metadata: CommonAttentionMetadata) -> None:
        if passes := self.attention.passes:
            passes.prepare_capture(common_attn_metadata)


class StreamingBackend(AttentionBackend):
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar[list[str]] = []  # any: our own refusal has a remedy

    @staticmethod
    def get_name() -> str:
        return BACKEND

    @staticmethod
    def get_impl_cls() -> type[Streamed]:
        return StreamingAttention

    @staticmethod
    def get_builder_cls() -> type[PassBuilder]:
        return PassBuilder

    @classmethod
    def supports_sink(cls) -> bool:
        return True


def is_capturable(config: VllmConfig) -> bool:
    """Whether a CUDA graph can hold a decoding pass's attention. Drafts are planned at new
    addresses each time. A dump reads each selection on the host, as do the reference kernels."""
    settings = Settings.parse(config.additional_config.get(KEY, {}))
    on_host = settings.dump_kv_select or settings.options.backend == "reference"
    return not (on_host or config.speculative_config)


def _chosen_by_name() -> ValueError:
    return ValueError(
        f"{BACKEND} cannot be chosen as an attention backend; pass --worker-cls {WORKER} instead, "
        "or in Python **kvstream_torch.vllm_args()"
    )
