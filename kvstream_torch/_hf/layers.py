"""Cache layers that keep their keys and values in a KVStream."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.cache_utils import DynamicLayer, LinearAttentionLayer

from .._base.options import Options
from .._stream.latent import joined, parted
from .._stream.lockstep import Lockstep
from .._stream.snapshot import Snapshot
from .._stream.stream import KVStream
from .handle import Handle
from .masks import Offset
from .passes import Passes
from .support import COMPRESSED_LAYER, expands_first, refusal


class _Loan:
    """Dense keys and values in a caller's hands, who may edit or replace them."""

    def __init__(self, layer: "StreamedLayer") -> None:
        self.kv: list[Any] = [None, None]
        self.replaced = False
        if layer.batch:
            with torch.inference_mode(False):  # only ordinary tensors count their edits
                self.kv = [part.clone() for part in layer.read_as_given(layer.value_size)]

    @property
    def edited(self) -> bool:
        return self.replaced or any(part is not None and part._version for part in self.kv)


class StreamedLayer(DynamicLayer):
    """Within a forward pass `update` stores nothing: attention appends and attends in one call.

    It is the adapter's only way to the stream's inner members.
    """

    def __init__(
        self, stream: KVStream, passes: Passes, value_size: int | None = None, **kwargs: Any
    ) -> None:
        self.stream, self.passes = stream, passes
        self.is_initialized = False
        self.value_size = value_size  # of one head; shorter values are stored padded with zeros
        self._loan: _Loan | None = None

    @property
    def options(self) -> Options:
        return self.stream._options

    @property
    def rows(self) -> Lockstep | None:
        return self.stream._rows

    @property
    def length(self) -> int:
        return self.stream.length

    @property
    def batch(self) -> int:
        """0 while it is empty."""
        return self.stream._batch

    @property
    def padded(self) -> bool:
        """This never waits for a GPU, so there it can miss padding that only the masks of the
        latest decode steps have brought."""
        return self.rows is not None and self.rows.padded()

    def length_on_device(self) -> Tensor:
        return self.stream._length_tensor()

    def real(self) -> Tensor:
        """bool [batch, length], False for padding."""
        return self.stream._real()

    def read(self) -> tuple[Tensor, Tensor]:
        """The decoded keys and values."""
        return self.stream._read()

    def read_as_given(self, value_size: int | None) -> tuple[Tensor, Tensor]:
        """The same, as `update` was given them."""
        keys, values = self.read()
        return parted(keys, self.latent) if self.latent else (keys, values[..., :value_size])

    @property
    def latent(self) -> int:
        """The size of the latent that the model caches in place of keys and values, or 0."""
        return self.stream._latent

    def expect_rank(self, rank: int) -> None:
        """The sample of light pages follows a head's number in the whole model."""
        self.stream._rank = rank, self.stream._kv_heads

    def expect_latent(self, key_size: int, latent: int) -> None:
        self.options.layout(key_size, latent)  # refuses what a latent cannot have
        self.stream._adopt_shape(1, key_size, latent)

    def attend(self, q: Tensor, kv: tuple[Tensor, Tensor], *rest: Any) -> Tensor:
        """The rest are scale, padding, indices, softcap, sinks, the reader's number, and a latent's
        expansion."""
        assert self.passes.current is not None
        rest += (self.passes.current.causal,)
        return self.stream._attend(q, kv, *rest)

    def announce(self, prompt_length: int) -> None:
        self.stream._prompt_length = prompt_length or None

    def snapshots(self) -> list[Snapshot]:
        return self.stream._snapshots()

    def hold(self, snapshots: Sequence[Snapshot], real: Tensor | None) -> None:
        self.stream._hold(snapshots, real)
        self.dtype, self.device = snapshots[0].window.dtype, snapshots[0].device
        self.is_initialized = True

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        if not self.latent:
            self.stream._adopt_shape(key_states.shape[1], key_states.shape[3])
        self.dtype, self.device, self.is_initialized = key_states.dtype, key_states.device, True

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        passes = self.passes
        if passes.current is None:
            return self._update_by_hand(key_states, value_states)
        if self.latent:
            key_states, value_states = joined_latent(self, key_states, value_states)
        elif key_states.shape != value_states.shape or key_states.dim() != 4:
            self._check_shapes(key_states, value_states)
        if not self.is_initialized and not torch.compiler.is_compiling():
            StreamedLayer.lazy_initialization(self, key_states, value_states)
        passes.current.unread += 1
        handle = Handle(self, (key_states, value_states))
        return handle, handle

    @torch.compiler.disable
    def _update_by_hand(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        self.take_back()
        self.append(k, v, None)
        if self.stream.length == k.shape[2]:
            return k, v
        return self.read_as_given(v.shape[3])

    def append(self, k: Tensor, v: Tensor, padding: Tensor | None) -> None:
        """Stores what a stock layer would be given."""
        if self.latent:
            k, v = joined_latent(self, k, v)
        self._check_shapes(k, v)
        StreamedLayer.lazy_initialization(self, k, v)
        self.stream.append(k, v if self.latent else widened(v, k), padding)

    def _check_shapes(self, k: Tensor, v: Tensor) -> None:
        if k.dim() != 4 or v.dim() != 4 or k.shape[:3] != v.shape[:3] or k.shape[3] < v.shape[3]:
            reason = f"its keys have shape {list(k.shape)} and its values {list(v.shape)}"
            raise refusal(self.passes.model_type, reason)

    @property
    def keys(self) -> Tensor | None:
        """Decoded, on the device. An edit or assignment is stored when the cache is next used."""
        return self._lend().kv[0]

    @keys.setter
    def keys(self, keys: Tensor | None) -> None:
        loan = self._lend()
        loan.kv[0], loan.replaced = keys, True

    @property
    def values(self) -> Tensor | None:
        return self._lend().kv[1]

    @values.setter
    def values(self, values: Tensor | None) -> None:
        loan = self._lend()
        loan.kv[1], loan.replaced = values, True

    def _lend(self) -> _Loan:
        self.passes.lent = True
        self._loan = self._loan or _Loan(self)
        return self._loan

    @property
    def edited(self) -> bool:
        return self._loan is not None and self._loan.edited

    def take_back(self) -> None:
        """Ends the loan of `keys` and `values`. If storing an edit fails, the loan stands."""
        if self._loan and self._loan.edited:
            (k, v), stream = self._loan.kv, self.stream
            if (k is None) != (v is None) or (k is not None and k.shape[:-1] != v.shape[:-1]):
                raise ValueError("a layer was given keys and values that differ in shape; set both")
            same = k is not None and (len(k), k.shape[-2:-1]) == (self.batch, (stream.length,))
            padding = self.real() if same else None
            stream.reset()
            stream.reserve(self.passes.reserved)
            self.is_initialized = False
            if k is not None and k.numel():
                self.append(k, v, padding)
        self._loan = None

    def get_seq_length(self) -> Any:
        if self.passes.in_graph:
            return self.length_on_device()
        if self._loan:
            k = self._loan.kv[0]
            return k.shape[-2] if k is not None and k.numel() else 0
        return self.stream.length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        passes = self.passes
        if passes.shares_mask or not (passes.current or passes.compileable):
            return self.get_seq_length() + query_length, 0
        if passes.in_graph or not passes.current:  # the query offset is then a tensor
            return query_length, Offset.STREAMED
        return self.stream.length + query_length, Offset.STREAMED

    def crop(self, tokens_to_remove: int) -> None:
        if (count := int(tokens_to_remove)) > 0:
            raise ValueError(f"crop takes minus the number of tokens to remove, not {count}")
        self.take_back()
        if count and not self.passes.together:
            self.stream.truncate(max(self.stream.length + count, 0))

    def reset(self) -> None:
        self.stream.reset()
        self.is_initialized, self._loan = False, None

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.take_back()
        if not self.passes.together:
            self.stream.reorder(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.take_back()
        self.stream.reorder(torch.arange(self.batch).repeat_interleave(repeats))

    def batch_select_indices(self, indices: Tensor) -> None:
        self.take_back()
        if self.batch:
            self.stream.reorder(selected_rows(self.batch, indices))

    def offload(self) -> None:
        """The pages are in RAM already."""

    prefetch = offload


class HybridLayer(LinearAttentionLayer, StreamedLayer):
    """A recurrent state beside full attention, as in Falcon-H1 and Zamba."""

    def __init__(self, stream: KVStream, passes: Passes, number_of_states: int) -> None:
        LinearAttentionLayer.__init__(self, number_of_states=number_of_states)
        StreamedLayer.__init__(self, stream, passes)

    get_seq_length = StreamedLayer.get_seq_length

    def crop(self, tokens_to_remove: int) -> None:
        LinearAttentionLayer.crop(self, tokens_to_remove)
        StreamedLayer.crop(self, tokens_to_remove)

    def reset(self) -> None:
        LinearAttentionLayer.reset(self)
        StreamedLayer.reset(self)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        LinearAttentionLayer.reorder_cache(self, beam_idx)
        StreamedLayer.reorder_cache(self, beam_idx)


if COMPRESSED_LAYER:

    class IndexedLayer(COMPRESSED_LAYER, StreamedLayer):  # type: ignore[misc, valid-type]
        """The stock layer keeps the indexer's own small keys, and leaves K and V to ours."""

        @torch.compiler.disable  # the indexer's shapes follow the length
        def get_seq_length(self) -> int:
            return super().get_seq_length()

        def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
            return self.get_seq_length() + query_length, 0

        def update_compressed_states(
            self,
            states: Tensor,
            attention_mask: Tensor,
            query_length: int,
            *args: Any,
            **kwargs: Any,
        ) -> Tensor:
            # This mask counts the real tokens before each position.
            if self.passes.current:
                self.passes.current.padding = attention_mask[:, -query_length - 1 :].diff() > 0
            return super().update_compressed_states(
                states, attention_mask, query_length, *args, **kwargs
            )


def joined_latent(layer: Any, latent: Tensor, rotated: Tensor) -> tuple[Tensor, Tensor]:
    """What a latent layer's `update` is given, as keys and values."""
    if latent.shape[1::2] != (1, layer.latent):
        raise expands_first(layer.passes.model_type)
    return joined(latent, rotated)


def widened(v: Tensor, k: Tensor) -> Tensor:
    return v if v.shape[3] == k.shape[3] else pad(v, (0, k.shape[3] - v.shape[3]))


def selected_rows(batch: int, indices: Any) -> Tensor:
    """Row numbers, from numbers that may be negative or from a mask."""
    return torch.arange(batch)[torch.as_tensor(indices, device="cpu")]
