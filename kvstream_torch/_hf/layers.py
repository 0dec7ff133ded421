"""Cache layers that keep their keys and values in a KVStream."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from .._stream.stream import KVStream
from .passes import Passes
from .support import COMPRESSED_LAYER, refusal


class _BypassError(ValueError, AttributeError):
    """An AttributeError too, so that `hasattr` on a handle still answers."""


class Handle:
    """What `update` returns for both keys and values. It is not a tensor on purpose: a model that
    does its own attention then raises, instead of attending to the new tokens alone."""

    def __init__(self, layer: "StreamedLayer", k: Tensor, v: Tensor) -> None:
        self.layer, self.kv = layer, (k, v)
        self.shape = torch.Size((*k.shape[:2], layer.stream.length + k.shape[2], k.shape[3]))
        self.dtype, self.device = k.dtype, k.device
        self.mask: Tensor | None = None  # [batch, tokens]: the new tokens' padding
        self.readers = 0  # model layers that have attended through this handle

    def to(self, *args: Any, **kwargs: Any) -> "Handle":
        """A layer on another device sends its queries here instead."""
        return self

    def _refuse(self, *args: Any) -> NoReturn:
        reason = "it works on cached keys outside transformers' attention interface, or its "
        reason += "attention implementation was changed after the cache was made"
        raise _BypassError(str(refusal(self.layer.passes.model_type, reason)))

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self._refuse()

    __getitem__ = __mul__ = __add__ = __rmatmul__ = _refuse

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        given = [*args, *(kwargs or {}).values()]
        given += [part for arg in given if isinstance(arg, list | tuple) for part in arg]
        next(arg for arg in given if isinstance(arg, cls))._refuse()


class StreamedLayer(DynamicLayer):
    """`update` stores nothing. The attention function appends and attends, in one call."""

    def __init__(self, stream: KVStream, passes: Passes) -> None:
        super().__init__()
        self.stream, self.passes = stream, passes
        self.new_padding: Tensor | None = None  # for models whose mask does not reach attention

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.dtype, self.device, self.is_initialized = key_states.dtype, key_states.device, True

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if key_states.dim() != 4 or key_states.shape != value_states.shape:
            raise refusal(self.passes.model_type, "its keys and values differ in shape")
        if not self.stream.length:
            self.stream._adopt_shape(key_states.shape[1], key_states.shape[3])
            self.lazy_initialization(key_states, value_states)
        handle = Handle(self, key_states, value_states)
        return handle, handle

    @torch.compiler.disable
    def get_seq_length(self) -> int:
        return self.stream.length

    def crop(self, tokens_to_remove: int) -> None:
        if (count := int(tokens_to_remove)) > 0:
            raise ValueError(f"crop takes minus the number of tokens to remove, not {count}")
        if count:
            self.stream.truncate(max(self.stream.length + count, 0))

    def reset(self) -> None:
        self.stream.reset()
        self.is_initialized = False

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.stream.reorder(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.stream.reorder(self._rows().repeat_interleave(repeats))

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.stream._engine:
            self.stream.reorder(self._rows()[torch.as_tensor(indices, device="cpu")])

    def _rows(self) -> Tensor:
        return torch.arange(len(self.stream._engine.store.groups) if self.stream._engine else 0)


if COMPRESSED_LAYER:

    class IndexedLayer(COMPRESSED_LAYER, StreamedLayer):  # type: ignore[misc, valid-type]
        """The stock layer keeps the indexer's own small keys, and leaves K and V to ours."""

        def update_compressed_states(
            self,
            states: Tensor,
            attention_mask: Tensor,
            query_length: int,
            *args: Any,
            **kwargs: Any,
        ) -> Tensor:
            # This mask counts the real tokens before each position.
            self.new_padding = attention_mask[:, -query_length - 1 :].diff() > 0
            return super().update_compressed_states(
                states, attention_mask, query_length, *args, **kwargs
            )
