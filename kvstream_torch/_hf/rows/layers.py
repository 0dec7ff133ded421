"""The layers of a cache that many sequences share."""

from typing import Any

from torch import Tensor
from transformers import cache_utils

from ..._base.tensors import plain
from ..._stream.latent import Expansion, call_sizes
from ..._stream.packed import LayerShape
from ..handle import Handle
from ..layers import HybridLayer, StreamedLayer, joined_latent
from ..masks import Offset
from ..passes import Passes
from ..states import is_stateless
from .call import RowCall
from .ring import RingLayer
from .slab import SlabLayer


class PackedLayer(cache_utils.DynamicLayer):
    """Full attention, through a PackedCache. A trial only notes its shape."""

    call: RowCall
    shape: LayerShape | None = None

    def __init__(self, index: int, passes: Passes, own: StreamedLayer) -> None:
        cache_utils.DynamicLayer.__init__(self)
        self.index, self.passes, self.options, self.latent = index, passes, own.options, own.latent
        self._rank, self._all_heads = own.stream._rank  # under tensor parallelism

    def begin(self, call: RowCall) -> None:
        self.call = call

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        assert self.passes.current is not None
        self.passes.current.unread += 1
        kv = key_states, value_states
        handle = Handle(self, joined_latent(self, *kv) if self.latent else kv)
        return handle, handle

    def attend(
        self,
        q: Tensor,
        kv: tuple[Tensor, Tensor],
        scale: float | None,
        padding: None,
        indices: None,
        softcap: float | None,
        sinks: Tensor | None,
        reader: int,
        expansion: Expansion | None,
    ) -> Tensor:
        """All tensors are [rows, heads, width, size]."""
        rows = len(q)
        q, k, v = (plain(part).transpose(1, 2).flatten(0, 1) for part in (q, *kv))
        if self.call.packed:
            cache, plan = self.call.packed
            softmax: dict[str, Any] = {"scale": scale, "softcap": softcap, "sinks": sinks}
            out = cache.attend(
                plan, self.index, q, k, v, reader=reader, expansion=expansion, **softmax
            )
        elif self.latent or k.shape == v.shape:
            _, heads, size = k.shape
            first_head = 0 if self.latent else self._rank * heads % self._all_heads
            form = k.dtype, k.device, self.latent, first_head
            self.shape = LayerShape(self.options, heads, size, *form)
            out = q.new_zeros(*q.shape[:2], call_sizes(size, self.latent, expansion)[1])
        else:
            raise ValueError("its keys and values differ in shape")
        return out.unflatten(0, (rows, -1)).transpose(1, 2)

    def get_seq_length(self) -> Any:
        return self.call.length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return query_length, Offset.STREAMED


class SlabAndPackedLayer(SlabLayer, PackedLayer):
    """A recurrent state beside full attention, as in Falcon-H1 and Zamba."""

    def __init__(self, index: int, passes: Passes, own: HybridLayer) -> None:
        PackedLayer.__init__(self, index, passes, own)
        cache_utils.LinearAttentionLayer.__init__(self, number_of_states=own.number_of_states)

    def state(self, place: int, length: int) -> dict[str, Any]:
        return super().state(place, length) | {"is_initialized": True}


def shared_layer(index: int, own: Any, passes: Passes) -> Any:
    """What takes the place of a StreamingCache's layer."""
    if type(own) is StreamedLayer:
        return PackedLayer(index, passes, own)
    if type(own) is HybridLayer:
        return SlabAndPackedLayer(index, passes, own)
    if type(own) is cache_utils.DynamicSlidingWindowLayer:
        return RingLayer(own.sliding_window)
    if type(own) is cache_utils.LinearAttentionLayer:
        return SlabLayer(number_of_states=own.number_of_states)
    if is_stateless(own):
        return own
    raise ValueError(f"its {type(own).__name__} holds one length for all rows")
