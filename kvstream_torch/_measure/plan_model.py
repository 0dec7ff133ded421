"""What a model needs beside its streams, from its shapes alone: weights, states, activations."""

import json
import re
import sys
from copy import deepcopy
from typing import Any

import torch
import transformers
from transformers.cache_utils import CacheLayerMixin

from .._hf.support import (
    head_shape,
    is_indexed,
    is_streamed,
    latent_modules,
    latent_shape,
    stock_layers,
    text_config,
)
from .._stream.warm_up import AttentionShape
from . import plan_recurrent as recurrent
from .positions import most_positions, trained_context

_FLOAT32 = 4
_MLP_WIDTHS = ("intermediate_size", "shared_intermediate_size", "ffn_dim", "n_inner")


def auto_class(config: Any) -> Any:
    """The class of transformers that opens such a model."""
    causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    seeing = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if config.is_encoder_decoder or not (causal or seeing):
        raise ValueError(f"{config.model_type} is not a decoder-only model; choose one that is")
    return transformers.AutoModelForCausalLM if causal else transformers.AutoModelForImageTextToText


def outline(config: Any) -> Any:
    """The model on the meta device, where it has every shape and takes no memory."""
    with torch.device("meta"):
        return auto_class(config).from_config(deepcopy(config), trust_remote_code=False)


class Shapes:
    """What a model's sizes imply, in bytes. States and activations are for one sequence."""

    def __init__(self, model: Any) -> None:
        self.model, self.config = model, text_config(model)
        self.query_heads: int = getattr(self.config, "num_attention_heads", 1)  # Mamba has none
        self.loaded = not all(parameter.is_meta for parameter in model.parameters())
        self.trained_context, self.positions = trained_context(model), most_positions(model)
        self.streams: list[AttentionShape] = []  # one for each streamed layer
        self._windows: list[tuple[int, int]] = []  # of other attention layers: tokens, values each
        modules = list(model.get_decoder().modules())
        latents = {index: latent_shape(part) for index, part in latent_modules(model).items()}
        for index, layer in enumerate(stock_layers(model)):
            if isinstance(layer, CacheLayerMixin):
                heads, size = head_shape(self.config, index)
                size, latent = latents.get(index, (size, 0))
                if is_streamed(layer, self.config):
                    own = [part for part in modules if getattr(part, "layer_idx", None) == index]
                    shape = self._attention(layer, own, heads, size)
                    self.streams.append(
                        shape._replace(kv_heads=1, latent=latent) if latent else shape
                    )
                else:
                    window = getattr(layer, "sliding_window", sys.maxsize) - 1
                    self._windows.append((window, size if latent else 2 * heads * size))
        self._indexers = sum(getattr(part, "indexer", None) is not None for part in modules)
        self._parameters = sum(parameter.numel() for parameter in model.parameters())
        tensors = (*model.parameters(), *model.buffers()) if self.loaded else ()
        self._loaded_bytes = sum(map(_stored_bytes, tensors))
        self.mixers = recurrent.mixers(model)
        self._recurrent = sum(map(recurrent.state_values, self.mixers))
        self._scratch: dict[torch.dtype, recurrent.Scratch | None] = {}
        self._convolved = sum(  # a convolution keeps as many inputs as it has weights
            part.weight.numel()
            for part in modules
            if isinstance(part, torch.nn.Conv1d) and part.groups == part.in_channels
        )

    def _attention(self, layer: Any, modules: list[Any], heads: int, size: int) -> AttentionShape:
        def setting(name: str) -> Any:
            values = (getattr(part, name, None) for part in modules)
            return next((value for value in values if value is not None), None)

        members = setting("num_key_value_groups")  # it can differ between layers
        return AttentionShape(
            kv_heads=heads,
            query_heads=members * heads if members else self.query_heads,
            head_dim=size,
            indexed=is_indexed(layer, self.config),
            softcap=bool(setting("attn_logit_softcapping")),
            sinks=getattr(setting("sinks"), "dtype", None),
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
        return 4 if re.search(r'"load_in_4bit": true|"quant_method": "\w*fp4"|Int4', text) else 8

    def weights(self, dtype: torch.dtype, bits: int | None = None) -> int:
        """As they are, or as a checkpoint of that many `bits` to a weight would have them."""
        if self.loaded and not bits:
            return self._loaded_bytes
        total = self._parameters
        if not (bits := bits or self.quantised_bits):
            return total * dtype.itemsize
        ends = self.model.get_input_embeddings(), self.model.get_output_embeddings()
        plain = sum({id(end.weight): end.weight.numel() for end in ends if end}.values())
        return plain * dtype.itemsize + (total - plain) * (2 * bits + 1) // 16  # half a bit: scales

    def other_layers(self, context: int, dtype: torch.dtype) -> int:
        """What transformers' own layers keep: windows, recurrent states and an indexer's keys."""
        values = self._convolved + sum(min(n, context) * each for n, each in self._windows)
        values += self._indexers * self._indexer_keys(context) * self._indexer("head_dim")
        return values * dtype.itemsize + self._recurrent * _FLOAT32

    def _indexer(self, *names: str) -> int:
        """A setting of the model's own indexer, under either family's prefix, or 0."""
        found = (getattr(self.config, p + n, None) for p in ("indexer_", "index_") for n in names)
        return next(filter(None, found), 0) if self._indexers else 0

    def _indexer_keys(self, context: int) -> int:
        return -(-context // (self._indexer("compress_ratio", "kpool") or 1))

    def activations(self, chunk: int, context: int, dtype: torch.dtype, gpu: bool) -> int:
        """An estimate of the peak while a chunk of the prompt goes through."""
        config, hidden = self.config, self.config.hidden_size
        heads = self.query_heads
        size = max((shape.head_dim for shape in self.streams), default=hidden // heads)
        # Each of these is for a token. Norms work in float32, beside the residual stream.
        residual = hidden * (4 * dtype.itemsize + 3 * _FLOAT32)
        mlp = 4 * self._mlp_width() * dtype.itemsize
        attention = 6 * heads * size * dtype.itemsize
        # transformers' indexer scores each key for each of its heads, and keeps two copies.
        attention += 2 * self._indexer("n_heads") * self._indexer_keys(context) * _FLOAT32
        widest = max((min(n + chunk, context) for n, _ in self._windows), default=0)
        mask = widest * (1 + dtype.itemsize)
        # A window is a view of itself and the last chunk, so every sliding layer keeps both.
        kept = sum(each for n, each in self._windows if n < context) * dtype.itemsize
        logits = 4 * config.vocab_size * _FLOAT32
        scratch = self.mixer_scratch(dtype, gpu)
        layer = max(chunk * mlp, chunk * attention, scratch.bytes(chunk) if scratch else 0)
        return int(chunk * (residual + mask + kept) + layer + logits)

    def mixer_scratch(self, dtype: torch.dtype, gpu: bool) -> recurrent.Scratch | None:
        """What a recurrent layer takes while it reads a chunk. None if that cannot be measured."""
        if not self.mixers or recurrent.is_fused(self.mixers[0], gpu):
            return recurrent.Scratch()
        if dtype not in self._scratch:
            try:
                mixer = recurrent.mixers(outline(self.model.config))[0]
                scratch = recurrent.measure_scratch(mixer, self.config.hidden_size, dtype)
            except (RuntimeError, TypeError, ValueError):  # it needs real values, or other inputs
                scratch = None
            self._scratch[dtype] = scratch
        return self._scratch[dtype]

    def _mlp_width(self) -> int:
        widths = [getattr(self.config, name, None) or 0 for name in _MLP_WIDTHS]
        dense = max(max(width) if isinstance(width, list) else width for width in widths)
        expert = getattr(self.config, "moe_intermediate_size", None) or dense
        active = getattr(self.config, "num_experts_per_tok", None) or 1
        return int(max(dense, expert * active) or 4 * self.config.hidden_size)


def _stored_bytes(tensor: Any) -> int:
    """A quantised tensor has the shape and dtype of a plain one, and its bytes in its parts."""
    if hasattr(tensor, "__tensor_flatten__"):
        return sum(_stored_bytes(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])
    return int(tensor.nbytes)
