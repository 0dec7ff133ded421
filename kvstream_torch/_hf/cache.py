"""StreamingCache: KVStream behind transformers' cache interface."""

import warnings
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any, Self

import torch
from torch import Tensor

from .._base.files import StrPath
from .._base.options import Options
from .._stream.stats import Stats, combined
from .._stream.stream import KVStream
from . import layers as streamed
from . import saved, support
from .identity import unwrapped
from .layered import LayeredCache
from .layers import StreamedLayer
from .passes import Passes
from .rotary import regime_at
from .seams import install


class StreamingCache(LayeredCache):
    """A drop-in cache for a transformers decoder. It takes the options of KVStream.

    Sliding and recurrent layers keep their stock caches, and the model is left as it was. A
    forward pass, `crop`, `reset` and a reordering each change every layer or none.
    """

    def __init__(self, model: Any, **options: Any) -> None:
        self._options = Options.parse(**options)
        model = unwrapped(model)
        layers, config = support.stock_layers(model), support.text_config(model)
        passes = Passes(model.config.model_type)
        for index, layer in enumerate(layers):
            if support.is_streamed(layer, config):
                layers[index] = self._streamed_layer(layer, config, index, passes)
        super().__init__(model, layers, passes)
        install(model)
        if not self._streamed:
            warnings.warn(
                f"no layer of {config.model_type} will be streamed: none is a plain full-attention "
                "layer, so this cache acts as a DynamicCache",
                stacklevel=2,
            )

    def _streamed_layer(self, stock: Any, config: Any, index: int, passes: Passes) -> StreamedLayer:
        indexed, options = support.is_indexed(stock, config), self._options
        if options.selector is None and not indexed:
            raise ValueError(
                f"selector=None needs a model with its own indexer, and {config.model_type} "
                "has none; for dense attention use budget=None"
            )
        options = replace(options, selector=None) if indexed else options
        stream = KVStream(*support.head_shape(config, index), **asdict(options))
        if indexed:
            return streamed.IndexedLayer(stream=stream, passes=passes)
        if support.is_hybrid(stock, config):
            return streamed.HybridLayer(stream, passes, stock.number_of_states)
        return StreamedLayer(stream, passes, getattr(config, "v_head_dim", None))

    @property
    def tokens(self) -> Tensor | None:
        """The ids that the cache holds, int64 [batch, length] in RAM, padding included.

        None if anything else went into it: embeddings, an image, or keys and values by hand.
        """
        self._take_back()
        return self._history.tokens(self._length) if self._attending else None

    def keep_prefix(self, input_ids: Tensor | Sequence[int]) -> int:
        """Crops to the tokens shared with `input_ids`, short of their last. Returns that length.

        Nothing is kept that cannot be shown to be the same, and nothing at all if a sliding or
        recurrent layer cannot go back that far.
        """
        ids = torch.atleast_2d(torch.as_tensor(input_ids))
        if ids.dim() != 2 or not ids.numel() or ids.is_floating_point():
            raise ValueError(
                f"input_ids must be ids of shape [batch, tokens], not {ids.dtype} {list(ids.shape)}"
            )
        length, kept = self._check_whole(), 0
        if len(ids) == len(self._history.ids):
            reusable = self._reusable(regime_at(self._switches, ids.shape[1]))
            kept = self._history.agreement(ids[:, : min(reusable, ids.shape[1] - 1)])
        if not kept or not self._can_crop(length - kept):
            self._restart()
            return 0
        if kept < length:
            self.crop(kept - length)
        return kept

    def stats(self) -> Stats:
        """Totals over the streamed layers."""
        return combined(stream.stats() for stream in self.streams.values())

    def save(self, path: StrPath) -> None:
        """Writes a safetensors file, atomically and without copying the store."""
        self._check_whole()
        saved.save_cache(self, path)

    @classmethod
    def load(cls, path: StrPath, model: Any, **options: Any) -> Self:
        """Resumes a saved cache. Options default to the saved; `format` and `page` are fixed."""
        return saved.load_cache(cls, path, model, options)

    def _reusable(self, regime: str) -> int:
        return self._history.reusable(self._length, regime) if self._attending else 0

    def _can_crop(self, count: int) -> bool:
        return not count or all(_can_crop(layer, count) for layer in self._stateful)


def _can_crop(layer: Any, count: int) -> bool:
    if support.is_recurrent(layer) or getattr(layer, "compression_tails", None):
        return False
    if not getattr(layer, "is_sliding", False):
        return True
    length, window = layer.get_seq_length(), layer.sliding_window
    enough = layer.keys.shape[2] - count >= min(window - 1, length - count)
    return bool(enough and (layer.record_past or length < window))
