"""What a model needs beside its weights and streams, from its shapes: states and activations."""

import sys
from copy import deepcopy
from functools import partial
from typing import Any

import torch
import transformers
from transformers.cache_utils import CacheLayerMixin

from .._hf.rows.slab import DRAFT_TOKENS
from .._hf.support import (
    head_shape,
    is_indexed,
    is_streamed,
    latent_modules,
    latent_shape,
    stock_layers,
    text_config,
)
from .._hf.traits import looped_layers
from .._stream.warm_up import AttentionShape
from . import recurrent
from .machine import tensor_parallel_ranks
from .positions import most_positions, trained_context

_FLOAT32 = 4
_LOGIT_COPIES = 2  # in float32, while tokens are sampled
_STATE_COPIES = 3  # while a recurrent layer takes a step
_CONVOLUTION_RECORDS = 12  # a slab's records, as multiples of the state of a kernel of 4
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
        self.query_heads = _largest(self.config, "num_attention_heads") or 1  # Mamba has none
        self._ranks = tensor_parallel_ranks(model)  # each holds its share of the heads
        self.trained_context, self.positions = trained_context(model), most_positions(model)
        self.streams: list[AttentionShape] = []  # one for each streamed layer
        self._windows: list[tuple[int, int]] = []  # of other attention layers: tokens, values each
        modules = list(model.get_decoder().modules())
        latents = {index: latent_shape(part) for index, part in latent_modules(model).items()}
        layers, looped = stock_layers(model), looped_layers(self.config)
        for index, layer in zip([*range(len(layers) - len(looped)), *looped], layers, strict=True):
            if isinstance(layer, CacheLayerMixin):
                heads, size = head_shape(self.config, index)
                heads = max(heads // self._ranks, 1)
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
        self.mixers = recurrent.mixers(model)
        self._recurrent = sum(map(recurrent.state_values, self.mixers))
        self._scratch: dict[torch.dtype, recurrent.MixerScratch | None] = {}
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
            query_heads=members * heads if members else max(self.query_heads // self._ranks, 1),
            head_dim=size,
            indexed=is_indexed(layer, self.config),
            softcap=bool(setting("attn_logit_softcapping")),
            sinks=getattr(setting("sinks"), "dtype", None),
        )

    def other_layers(self, context: int, dtype: torch.dtype, margin: int = 0) -> int:
        """What the layers that are not streamed keep: windows with a `margin` of cells, recurrent
        states and an indexer's keys."""
        values = self._convolved
        values += sum((min(n, context) + margin) * each for n, each in self._windows)
        values += self._indexers * self._indexer_keys(context) * self._indexer("head_dim")
        return values * dtype.itemsize + self._recurrent * _FLOAT32

    def draft_records(self, dtype: torch.dtype) -> int:
        """The recurrent states after each drafted token, and convolutions' inputs, for all rows."""
        inputs = _CONVOLUTION_RECORDS * self._convolved * dtype.itemsize
        return DRAFT_TOKENS * self._recurrent * _FLOAT32 + inputs

    def step_bytes(self, dtype: torch.dtype) -> int:
        """For a token of a decoding pass: its logits, and copies of one recurrent layer's state."""
        logits = _largest(self.config, "vocab_size") * (dtype.itemsize + _LOGIT_COPIES * _FLOAT32)
        state = _STATE_COPIES * max(map(recurrent.state_values, self.mixers), default=0) * _FLOAT32
        return token_bytes(self.config, dtype, state) + logits

    def _indexer(self, *names: str) -> int:
        """A setting of the model's own indexer, under either family's prefix, or 0."""
        found = (getattr(self.config, p + n, None) for p in ("indexer_", "index_") for n in names)
        return next(filter(None, found), 0) if self._indexers else 0

    def _indexer_keys(self, context: int) -> int:
        return -(-context // (self._indexer("compress_ratio", "kpool") or 1))

    def activations(
        self, chunk: int, context: int, dtype: torch.dtype, gpu: bool, reading: int = 0
    ) -> int:
        """An estimate of the peak while a chunk goes through, if the cache takes `reading` bytes to
        attend. A layer's parts run in turn, so only the largest counts."""
        config, size = self.config, dtype.itemsize
        query = size * max((s.query_heads * s.head_dim for s in self.streams), default=0)
        widest = max((min(n + chunk, context) for n, _ in self._windows), default=0)
        # transformers' indexer scores each key for each of its heads, and keeps two copies.
        scores = 2 * self._indexer("n_heads") * self._indexer_keys(context) * _FLOAT32
        if config._attn_implementation == "eager":  # as for gpt-oss: it builds a window's scores
            scores += 3 * self.query_heads * widest * size
        scratch = self.mixer_scratch(dtype, gpu)
        mixing = max(  # rotating queries, attending, or a recurrent layer
            chunk * (5 * query + scores),
            chunk * 3 * query + reading,
            scratch.bytes(chunk) if scratch else 0,
        )
        mask = widest * (1 + size)
        return chunk * (token_bytes(config, dtype, mixing // chunk) + mask)

    def mixer_scratch(self, dtype: torch.dtype, gpu: bool) -> recurrent.MixerScratch | None:
        """What a recurrent layer takes while it reads a chunk. None if that cannot be measured."""
        if not self.mixers or recurrent.is_fused(self.mixers[0], gpu):
            return recurrent.MixerScratch()
        if dtype not in self._scratch:
            try:
                mixer = recurrent.mixers(outline(self.model.config))[0]
                scratch = recurrent.measure_scratch(mixer, self.config.hidden_size, dtype)
            except (RuntimeError, TypeError, ValueError):  # it needs real values, or other inputs
                scratch = None
            self._scratch[dtype] = scratch
        return self._scratch[dtype]


def token_bytes(config: Any, dtype: torch.dtype, attention: int = 0) -> int:
    """A token's activations: the residual stream, and the largest of a norm's in float32, the MLP's
    and the bytes of `attention`. Each of its experts takes a copy of it, and gives one back."""

    size = partial(_largest, config)
    hidden = size("hidden_size")
    dense = size(*_MLP_WIDTHS) or 4 * hidden
    experts = size("num_experts_per_tok") * (
        4 * (size("moe_intermediate_size") or dense) + 2 * hidden
    )
    mlp = max(3 * dense, experts) * dtype.itemsize
    return 4 * hidden * dtype.itemsize + max(3 * hidden * _FLOAT32, mlp, attention)


def _largest(config: Any, *names: str) -> int:
    """Of these settings, which may differ between layers. 0 if it has none of them."""
    layers = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
    values = (getattr(layer, name, None) or 0 for layer in layers for name in names)
    return int(max(max(value) if isinstance(value, list) else value for value in values))
