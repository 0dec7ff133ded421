"""Which of a worker's layers we stream, and what vLLM is told about them."""

from collections import Counter
from dataclasses import replace
from functools import partial

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.models.utils import extract_layer_index
from vllm.v1.kv_cache_interface import KVCacheLayerConfig

from .._base.options import Options
from .._stream.layer import LayerShape
from .._stream.warm_up import AttentionShape, warm_up
from .backend import Streamed, WorkerPasses
from .capacity import TOKEN_BYTES, Capacity
from .latent import LatentAttention
from .manager import StreamingManager


class StreamedLayers:
    def __init__(self, config: VllmConfig, device: torch.device) -> None:
        self.device, self.dtype = device, config.model_config.dtype
        self.modules: dict[str, Attention | MLAAttention] = {
            name: layer
            for name, layer in config.compilation_config.static_forward_context.items()
            if isinstance(getattr(layer, "impl", None), Streamed)
        }
        for layer in self.modules.values():
            if isinstance(layer.impl, LatentAttention):
                layer.forward_impl = partial(layer.impl.attend, layer)
        self._sources = {
            name: layer.kv_sharing_target_layer_name or name for name, layer in self.modules.items()
        }
        # Traces number layers as the model does, on every pipeline stage.
        writers = list(dict.fromkeys(self._sources.values()))
        self._numbers = dict(zip(writers, _numbers(writers), strict=True))

    @property
    def attention_shapes(self) -> tuple[AttentionShape, ...]:
        """One for each layer of the cache."""
        return tuple(self.modules[name].impl.shape for name in self._numbers)

    def layer_shapes(self, options: Options) -> dict[int, LayerShape]:
        rank, shapes = get_tensor_model_parallel_rank(), {}
        for name, number in self._numbers.items():
            own = self.modules[name].impl.shape
            sizes, first_head = (own.kv_heads, own.head_dim), rank * own.kv_heads
            shapes[number] = LayerShape(
                options, *sizes, self.dtype, self.device, own.latent, first_head
            )
        return shapes

    def warm_up(self, options: Options, tokens: int) -> None:
        for shape in dict.fromkeys(layer.impl.shape for layer in self.modules.values()):
            warm_up(options, shape, self.dtype, self.device, tokens)

    def connect(self, passes: WorkerPasses) -> None:
        readers: Counter[str] = Counter()
        for name, source in self._sources.items():
            attention = self.modules[name].impl
            attention.passes, attention.index = passes, self._numbers[source]
            attention.reader = readers[source]
            self.modules[source].impl.is_shared = name != source
            readers[source] += 1


def declared(stock: KVCacheLayerConfig, capacity: Capacity, other_page: int) -> KVCacheLayerConfig:
    """One of our layers as vLLM should count it. vLLM lays all its groups of layers over the same
    memory, so a page as large as the other layers' costs nothing, and leaves theirs alone."""
    spec = replace(
        stock.spec,
        block_size=capacity.demand.block_size,
        num_head_slots=1,
        state_content_bytes=TOKEN_BYTES,
        page_size_padded=max(other_page, capacity.demand.block_size * TOKEN_BYTES),
    )
    own_blocks = capacity.blocks + 1 if other_page else None
    return StreamingManager.layer_config(spec, rows=capacity.rows, own_blocks=own_blocks)


def _numbers(names: list[str]) -> list[int]:
    """A few models have several attentions in a layer, or names with no number."""
    try:
        numbers = [extract_layer_index(name) for name in names]
    except AssertionError:
        numbers = []
    return numbers if len(set(numbers)) == len(names) else list(range(len(names)))
