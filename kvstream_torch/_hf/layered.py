"""transformers' Cache protocol over streamed and stock layers, which change all together."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache

from .._base.options import parse_size
from .._stream.stream import KVStream
from .contents import Contents
from .layers import selected_rows


class LayeredCache(Cache):
    """`contents` is for the rest of this package, and no part of the supported interface."""

    max_cache_len = -1  # PEFT's word for a cache that grows

    def __init__(self, contents: Contents) -> None:
        super().__init__(layers=contents.layers)
        self.contents = contents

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
        if (state := self.contents.defer_state(recurrent_states, layer_idx, state_idx)) is not None:
            return state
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
