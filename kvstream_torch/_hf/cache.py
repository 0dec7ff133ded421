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
from .contents import Contents
from .identity import Origin, unwrapped
from .layered import LayeredCache
from .layers import StreamedLayer
from .passes import Passes
from .seams import install


class StreamingCache(LayeredCache):
    """A drop-in cache for a transformers decoder. It takes the options of KVStream.

    Sliding and recurrent layers keep their stock caches, and the model is left as it was. A
    forward pass, `crop`, `reset` and a reordering each change every layer or none.

    A model with hooks, or with a replaced `forward`, may make other keys from the same tokens, so
    `keep_prefix` keeps nothing and `load` refuses. `trust_hooks` says that they only watch.
    """

    def __init__(self, model: Any, *, trust_hooks: bool = False, **options: Any) -> None:
        parsed, model = Options.parse(**options), unwrapped(model)
        layers, config = support.stock_layers(model), support.text_config(model)
        passes = Passes(model.config.model_type)
        layers = [_our_layer(layer, config, i, parsed, passes) for i, layer in enumerate(layers)]
        for layer in layers:
            if isinstance(layer, StreamedLayer):
                layer.expect_rank(support.tensor_parallel_rank(model))
        for index, module in support.latent_modules(model).items():
            if index < len(layers) and isinstance(layers[index], StreamedLayer):
                layers[index].expect_latent(*support.latent_shape(module))
        super().__init__(Contents(Origin(model, trust_hooks), parsed, layers, passes))
        install(model)
        if not self.contents.streamed:
            warnings.warn(
                f"no layer of {config.model_type} will be streamed: none is a plain full-attention "
                "layer, so this cache acts as a DynamicCache",
                stacklevel=2,
            )

    @property
    def tokens(self) -> Tensor | None:
        """The ids that the cache holds, int64 [batch, length] in RAM, padding included.

        None if anything else went into it: embeddings, an image, or keys and values by hand.
        """
        contents = self.contents
        contents.take_back()
        return contents.history.tokens(contents.length) if contents.attending else None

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
        contents = self.contents
        length, kept = contents.checked_length(), 0
        if length and len(ids) == len(contents.history.ids) and contents.origin.is_current():
            reusable = contents.reusable(contents.traits.regime(ids.shape[1]))
            kept = contents.history.agreement(ids[:, : min(reusable, ids.shape[1] - 1)])
        goes_back = kept == length or all(_can_crop(x, length - kept) for x in contents.stateful)
        if not kept or not goes_back:
            contents.clear(keep_reserve=True)
            return 0
        if kept < length:
            self.crop(kept - length)
        return kept

    def stats(self) -> Stats:
        """Totals over the streamed layers."""
        return combined(stream.stats() for stream in self.streams.values())

    def save(self, path: StrPath) -> None:
        """Writes a safetensors file, atomically and without copying the store."""
        self.contents.checked_length()
        saved.save_cache(self, path)

    @classmethod
    def load(cls, path: StrPath, model: Any, *, trust_hooks: bool = False, **options: Any) -> Self:
        """Resumes a saved cache. Options default to the saved; `format` and `page` are fixed."""
        return saved.load_cache(cls, path, model, trust_hooks, options)


def _our_layer(stock: Any, config: Any, index: int, options: Options, passes: Passes) -> Any:
    """The layer that takes a stock layer's place, or that layer if it cannot be streamed."""
    if not support.is_streamed(stock, config):
        return stock
    indexed = support.is_indexed(stock, config)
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


def _can_crop(layer: Any, count: int) -> bool:
    if support.is_recurrent(layer) or getattr(layer, "compression_tails", None):
        return False
    if not getattr(layer, "is_sliding", False):
        return True
    length, window = layer.get_seq_length(), layer.sliding_window
    enough = layer.keys.shape[2] - count >= min(window - 1, length - count)
    return bool(enough and (layer.record_past or length < window))
