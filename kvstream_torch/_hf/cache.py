"""StreamingCache: KVStream behind transformers' cache interface."""

import warnings
from copy import deepcopy
from dataclasses import asdict, replace
from typing import Any, Self

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin

from .._base.files import StrPath
from .._base.options import Options
from .._stream.stats import Stats, combined
from .._stream.stream import KVStream
from . import layers as streamed
from . import saved
from .attention import install
from .identity import Origin
from .passes import Passes
from .support import head_shape, is_indexed, is_streamed, stock_layers, text_config


class StreamingCache(Cache):
    """A drop-in cache for a transformers decoder. It takes the options of KVStream.

    Making one switches the model to kvstream's attention function, which serves ordinary caches
    as before. Sliding and recurrent layers keep their stock caches.
    """

    def __init__(self, model: Any, **options: Any) -> None:
        self._options = Options.parse(**options)
        layers, config = stock_layers(model), text_config(model)
        self._passes = Passes(model.config.model_type)
        self._origin = Origin(model)
        self._tokens: list[int] | None = None  # what the command prefilled, if it saves that
        for index, layer in enumerate(layers):
            if not is_streamed(layer, config):
                continue
            kind, own = streamed.StreamedLayer, self._options
            if is_indexed(layer, config):
                kind, own = streamed.IndexedLayer, replace(own, selector=None)
            elif own.selector is None:
                raise ValueError(
                    f"selector=None needs a model with its own indexer, and {config.model_type} "
                    "has none; for dense attention use budget=None"
                )
            stream = KVStream(*head_shape(config, index), **asdict(own))
            layers[index] = kind(stream=stream, passes=self._passes)
        super().__init__(layers=layers)
        streams = self.streams
        self._blank = deepcopy({i: layer for i, layer in enumerate(layers) if i not in streams})
        if streams:
            install(model)
        else:
            warnings.warn(
                f"no layer of {config.model_type} will be streamed: none is a plain full-attention "
                "layer, so this cache acts as a DynamicCache",
                stacklevel=2,
            )

    @property
    def streams(self) -> dict[int, KVStream]:
        """The streamed layers, by their index in the model."""
        layers = enumerate(self.layers)
        return {i: layer.stream for i, layer in layers if isinstance(layer, streamed.StreamedLayer)}

    def stats(self) -> Stats:
        """Totals over the streamed layers."""
        return combined(stream.stats() for stream in self.streams.values())

    def save(self, path: StrPath) -> None:
        """Writes a safetensors file, atomically and without copying the store."""
        self._begin_pass()
        saved.save_cache(self, path)

    @classmethod
    def load(cls, path: StrPath, model: Any, **options: Any) -> Self:
        """Resumes a saved cache. Options default to the saved; `format` and `page` are fixed."""
        return saved.load_cache(cls, path, model, options)

    @torch.compiler.disable
    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Any:
        if key_states is None:  # a layer that shares another's keys
            return super().update(key_states, value_states, layer_idx, *args, **kwargs)
        if layer_idx in self._passes.attended:
            self._begin_pass()
        if not self._passes.attended and not self.get_seq_length():
            self._origin.mark()
        self._passes.attended.add(layer_idx)
        return super().update(key_states, value_states, layer_idx, *args, **kwargs)

    @torch.compiler.disable
    def update_recurrent_state(
        self, recurrent_states: Any, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Any:
        self._passes.recurred.add(layer_idx)
        return super().update_recurrent_state(recurrent_states, layer_idx, *args, **kwargs)

    @torch.compiler.disable
    def update_conv_state(
        self, conv_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Any:
        self._passes.recurred.add(layer_idx)
        return super().update_conv_state(conv_states, layer_idx, *args, **kwargs)

    @torch.compiler.disable
    def increase_count(self, layer_idx: int, *args: Any, **kwargs: Any) -> None:
        self._passes.recurred.add(layer_idx)  # a convolution's state is changing in place
        super().increase_count(layer_idx, *args, **kwargs)

    @torch.compiler.disable
    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        self._begin_pass()  # a model makes its masks before its first layer runs
        return super().get_mask_sizes(query_length, layer_idx)

    def crop(self, tokens_to_remove: int) -> None:
        """Removes `-tokens_to_remove` tokens, after those of an interrupted forward pass."""
        if int(tokens_to_remove) > 0:
            raise ValueError(
                f"crop takes minus the number of tokens to remove, not {tokens_to_remove}"
            )
        if self._interrupted() and len(self.streams) == len(self.layers):
            shortest = min(self._lengths())
            for stream in self.streams.values():
                stream.truncate(shortest)
            self._passes.clear()
        self._begin_pass()
        # A stock layer refuses when it has not recorded its past, so ask those first.
        for layer in sorted(self.layers, key=lambda layer: type(layer) is streamed.StreamedLayer):
            layer.crop(tokens_to_remove)

    def reset(self) -> None:
        # On transformers 5.17 a stock layer's own reset zeroes its tokens, and keeps them.
        for index, layer in deepcopy(self._blank).items():
            self.layers[index] = layer
        super().reset()
        self._passes.clear()
        self._tokens = None

    def _lengths(self) -> set[int]:
        attention = [layer for layer in self.layers if isinstance(layer, CacheLayerMixin)]
        return {int(layer.get_seq_length()) for layer in attention}

    def _interrupted(self) -> bool:
        """Whether the last forward pass advanced some layers and not others."""
        recurred = self._passes.recurred
        if len(self._lengths()) > 1:
            return True
        if not recurred:
            return False
        recurrent = {
            index
            for index, layer in enumerate(self.layers)
            for kind in ("recurrent", "conv")
            if any(getattr(layer, f"is_{kind}_states_initialized", {}).values())
        }
        return bool(recurrent - recurred) or (bool(self.streams) and not self._passes.advanced)

    def _begin_pass(self) -> None:
        if self._interrupted():
            mendable = len(self.streams) == len(self.layers)
            remedy = (
                "cache.crop(0) to drop its tokens"
                if mendable
                else "cache.reset(), or load it again"
            )
            raise RuntimeError(
                "a forward pass was interrupted between layers, so they hold unequal lengths; "
                f"call {remedy}"
            )
        self._passes.clear()
