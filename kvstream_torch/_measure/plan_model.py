"""What a model needs beside its streams, from its shapes alone: weights, states, activations."""

import json
import re
import sys
from copy import deepcopy
from typing import Any

import torch
import transformers
from transformers.cache_utils import CacheLayerMixin

from .._hf.support import head_shape, is_indexed, is_streamed, stock_layers, text_config

_FLOAT32 = 4
_MLP_WIDTHS = ("intermediate_size", "shared_intermediate_size", "ffn_dim", "n_inner")


def outline(config: Any) -> Any:
    """The model on the meta device, where it has every shape and takes no memory."""
    causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    seeing = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if config.is_encoder_decoder or not (causal or seeing):
        raise ValueError(f"{config.model_type} is not a decoder-only model; choose one that is")
    auto = transformers.AutoModelForCausalLM if causal else transformers.AutoModelForImageTextToText
    with torch.device("meta"):
        return auto.from_config(deepcopy(config), trust_remote_code=False)


class Shapes:
    """The sizes are in bytes. Those of states and activations are for one sequence."""

    def __init__(self, model: Any) -> None:
        self.model, self.config = model, text_config(model)
        self.query_heads: int = getattr(self.config, "num_attention_heads", 1)  # Mamba has none
        self.loaded = not all(parameter.is_meta for parameter in model.parameters())
        self.streams: list[tuple[int, int, bool]] = []  # KV heads, head size, has its own indexer
        self._windows: list[tuple[int, int]] = []  # of other attention layers: tokens, values each
        for index, layer in enumerate(stock_layers(model)):
            if isinstance(layer, CacheLayerMixin):
                heads, size = head_shape(self.config, index)
                if is_streamed(layer, self.config):
                    self.streams.append((heads, size, is_indexed(layer, self.config)))
                else:
                    window = getattr(layer, "sliding_window", sys.maxsize) - 1
                    self._windows.append((window, 2 * heads * size))
        self._parameters = sum(parameter.numel() for parameter in model.parameters())
        tensors = (*model.parameters(), *model.buffers()) if self.loaded else ()
        self._loaded_bytes = sum(map(_stored_bytes, tensors))
        modules = list(model.get_decoder().modules())
        self._recurrent = sum(_recurrent_state(part) for part in modules if hasattr(part, "A_log"))
        self._convolved = sum(  # a convolution keeps as many inputs as it has weights
            part.weight.numel()
            for part in modules
            if isinstance(part, torch.nn.Conv1d) and part.groups == part.in_channels
        )

    @property
    def quantised_bits(self) -> int | None:
        """Bits to a weight, for a checkpoint that is stored quantised and is not loaded."""
        settings = getattr(self.model.config, "quantization_config", None)
        if self.loaded or not settings:
            return None
        text = json.dumps(settings if isinstance(settings, dict) else settings.to_dict())
        if stated := re.search(r'"(?:num_)?bits": (\d+)', text):
            return int(stated[1])
        return 4 if re.search(r'"load_in_4bit": true|"quant_method": "\w*fp4"', text) else 8

    def weights(self, dtype: torch.dtype) -> int:
        if self.loaded:
            return self._loaded_bytes
        total = self._parameters
        if not (bits := self.quantised_bits):
            return total * dtype.itemsize
        ends = self.model.get_input_embeddings(), self.model.get_output_embeddings()
        plain = sum({id(end.weight): end.weight.numel() for end in ends if end}.values())
        return plain * dtype.itemsize + (total - plain) * (2 * bits + 1) // 16  # half a bit: scales

    def other_layers(self, context: int, dtype: torch.dtype) -> int:
        """What transformers' own layers keep: windows, recurrent states and an indexer's keys."""
        values = self._convolved + sum(min(n, context) * each for n, each in self._windows)
        if indexers := sum(indexed for *_, indexed in self.streams):
            keys = -(-context // self.config.indexer_compress_ratio)
            values += indexers * keys * self.config.indexer_head_dim
        return values * dtype.itemsize + self._recurrent * _FLOAT32

    def activations(self, chunk: int, context: int, dtype: torch.dtype) -> int:
        """An estimate of the peak while a chunk of the prompt goes through."""
        config, hidden = self.config, self.config.hidden_size
        heads = self.query_heads
        size = max((size for _, size, _ in self.streams), default=hidden // heads)
        # Each of these is for a token. Norms work in float32, beside the residual stream.
        residual = hidden * (4 * dtype.itemsize + 3 * _FLOAT32)
        mlp = 4 * self._mlp_width() * dtype.itemsize
        attention = 6 * heads * size * dtype.itemsize
        widest = max((min(n + chunk, context) for n, _ in self._windows), default=0)
        mask = widest * (1 + dtype.itemsize)
        # A window is a view of itself and the last chunk, so every sliding layer keeps both.
        kept = sum(each for n, each in self._windows if n < context) * dtype.itemsize
        logits = 4 * config.vocab_size * _FLOAT32
        return int(chunk * (residual + max(mlp, attention) + mask + kept) + logits)

    def _mlp_width(self) -> int:
        widths = [getattr(self.config, name, None) or 0 for name in _MLP_WIDTHS]
        dense = max(max(width) if isinstance(width, list) else width for width in widths)
        expert = getattr(self.config, "moe_intermediate_size", None) or dense
        active = getattr(self.config, "num_experts_per_tok", None) or 1
        return int(max(dense, expert * active) or 4 * self.config.hidden_size)


def _recurrent_state(mixer: Any) -> int:
    if hasattr(mixer, "ssm_state_size"):  # Mamba
        return int(mixer.intermediate_size * mixer.ssm_state_size)
    if hasattr(mixer, "head_k_dim"):  # the gated delta rule
        return int(mixer.num_v_heads * mixer.head_k_dim * mixer.head_v_dim)
    return int(mixer.A_log.numel() * getattr(mixer, "head_dim", 0) ** 2)


def _stored_bytes(tensor: Any) -> int:
    """A quantised tensor has the shape and dtype of a plain one, and its bytes in its parts."""
    if hasattr(tensor, "__tensor_flatten__"):
        return sum(_stored_bytes(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])
    return int(tensor.nbytes)
