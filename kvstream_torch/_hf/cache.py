"""StreamingCache: streamed and stock layers behind transformers' Cache protocol."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor
from transformers.cache_utils import Cache

from .._base.files import StrPath
from .._base.options import Options, parse_size
from .._stream.stats import Stats, combined
from .._stream.stream import KVStream
from . import layers as streamed
from . import saved, support
from .contents import Contents
from .identity import Origin, unwrapped
from .layers import StreamedLayer, selected_rows
from .passes import Passes
from .seams import install


class StreamingCache(Cache):
    """A drop-in cache for a transformers decoder. It takes the options of KVStream.

    Sliding and recurrent layers keep their stock caches, and the model is left as it was. A
    forward pass, `crop`, `reset` and a reordering each change every layer or none.

    A model with hooks, or with a replaced `forward`, may make other keys from the same tokens, so
    `keep_prefix` keeps nothing and `load` refuses. `trust_hooks` says that they only watch.

    `contents` is for the rest of this package, and no part of the supported interface.
    """

    max_cache_len = -1  # PEFT's word for a cache that grows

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
        super().__init__(layers=layers)
        self.contents = Contents(Origin(model, trust_hooks), parsed, layers, passes)
        install(model)
        if not self.contents.streamed:
            warnings.warn(
                f"no layer of {config.model_type} will be streamed: none is a plain full-attention "
                "layer, so this cache acts as a DynamicCache",
                stacklevel=2,
            )

    @property
    def streams(self) -> dict[int, KVStream]:
        """The streamed layers, by their index in the model."""
        return self.contents.streams

    def reserve(self, tokens: int, *, recapture: bool = False) -> None:
        """Makes room for this many positions in all, so that decoding up to there moves nothing.

        A decode step can then be compiled as one graph. `reset` gives the room back. After
        a CUDA graph was captured, growing needs `recapture=True`, as in KVStream.
        """
        self.contents.reserve(parse_size("tokens", tokens, least=0), recapture)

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

    # What transformers asks of a cache.

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Any:
        contents = self.contents
        if contents.passes.current is None:
            contents.take_back()
            if not contents.length:
                contents.origin.mark()
        return self.layers[layer_idx].update(key_states, value_states, *args, **kwargs)

    def update_recurrent_state(
        self, recurrent_states: Any, layer_idx: int, state_idx: int = 0, **kwargs: Any
    ) -> Any:
        current = self.contents.passes.current
        if current and current.deferred and current.deferred.takes(layer_idx, state_idx):
            return current.deferred.replace(layer_idx, state_idx, recurrent_states)
        return super().update_recurrent_state(recurrent_states, layer_idx, state_idx, **kwargs)

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        for layer in self.layers:
            yield layer.keys, layer.values, getattr(layer, "_sliding_window_tensor", None)

    def __getstate__(self) -> dict[str, Any]:
        self.contents.take_back()  # before the layers are copied
        return self.__dict__

    @property
    def is_compileable(self) -> bool:
        """Whether `generate` may compile and capture a decode step."""
        passes = self.contents.passes
        return passes.compileable and not passes.prompting and not self.contents.records_past

    def get_query_offset(self, layer_idx: int = 0) -> Any:
        layer, passes = self.layers[layer_idx], self.contents.passes
        if passes.compileable and not passes.current and layer in self.contents.streamed:
            return layer.length_on_device()  # `generate` is making a graph's mask
        return self.get_seq_length(layer_idx)

    def crop(self, tokens_to_remove: int) -> None:
        """Removes the last `-tokens_to_remove` tokens."""
        if (count := int(tokens_to_remove)) > 0:
            raise ValueError(f"crop takes minus the number of tokens to remove, not {count}")
        self.contents.crop(-count)

    def reset(self) -> None:
        self.contents.clear()

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.contents.reorder(lambda batch: torch.as_tensor(beam_idx))

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.contents.reorder(lambda batch: torch.arange(batch).repeat_interleave(repeats))

    def batch_select_indices(self, indices: Tensor) -> None:
        self.contents.reorder(partial(selected_rows, indices=indices))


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
