"""Models and inputs that are drawn at random."""

from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor

from ..._hf.support import head_shape, stock_layers, text_config
from ..shapes import ModelShape
from .timing import SkippedError, check_room

_ANY_CONTEXT = 2**30


def random_model(shape: ModelShape, dtype: torch.dtype, device: torch.device) -> Any:
    config = transformers.LlamaConfig(**shape._asdict(), max_position_embeddings=_ANY_CONTEXT)
    return random_weights(config, dtype, device)


def random_weights(config: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """They are exact in bfloat16, as those of most checkpoints are."""
    build = transformers.AutoModelForCausalLM.from_config
    with torch.device("meta"):
        size = build(config).num_parameters() * dtype.itemsize
    try:
        check_room(size, device)
    except SkippedError as error:
        raise MemoryError(f"the model does not fit: {error}; pass a few --layers") from None
    with device:
        model = build(config, dtype=dtype).eval()
    for weight in model.parameters():
        weight.data.copy_(weight.data.bfloat16())
    return model


def random_tokens(model: Any, count: int) -> list[int]:
    return torch.randint(text_config(model).vocab_size, (count,)).tolist()


def random_kv(model: Any, tokens: int) -> Iterator[Tensor]:
    """[2, 1, KV heads, tokens, head size] for each layer. Layers of one shape get the same."""
    drawn: dict[tuple[int, int], Tensor] = {}
    for heads, size in layer_heads(model):
        if (heads, size) not in drawn:
            like = {"dtype": model.dtype, "device": model.device}
            drawn[heads, size] = torch.randn(2, 1, heads, tokens, size, **like)
        yield drawn[heads, size]


def layer_heads(model: Any) -> list[tuple[int, int]]:
    """Each layer's KV heads and head size."""
    return [head_shape(text_config(model), index) for index in range(len(stock_layers(model)))]
