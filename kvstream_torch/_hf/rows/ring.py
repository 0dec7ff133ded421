"""A sliding layer for many sequences. Each has a ring of fixed size, so a step can be captured."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers.cache_utils import DynamicSlidingWindowLayer

from ...kernels.layout import MAX_QUERIES
from .call import RowCall


class RingLayer(DynamicSlidingWindowLayer):
    """Position p lies in slot p % size. A ring is longer than the window by the longest draft, so
    a step overwrites only cells that no query sees again: nothing has to be undone after a rejected
    draft or a failure. A chunk runs the stock layer's code, and reaches the ring in `commit`."""

    call: RowCall
    keys: Any  # the stock layer's, during a chunk
    values: Any
    rings: tuple[Tensor, ...] = ()  # keys and values, [rows, heads, size, head_dim]

    def allocate(self, rows: int, longest: int | None) -> None:
        """After a chunk, which has shown the shapes."""
        size = min(self.sliding_window, longest or self.sliding_window) + MAX_QUERIES
        like = self.rings or (self.keys, self.values)
        self.rings = tuple(t.new_zeros(rows, t.shape[1], size, t.shape[3]) for t in like)
        self.keys = self.values = None

    def tensors(self) -> list[Tensor]:
        """Those whose first dimension is the place."""
        return list(self.rings)

    def begin(self, call: RowCall) -> None:
        self.call, self.cumulative_length = call, call.past or 0

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        call, new = self.call, (key_states, value_states)
        if call.past is None:
            slots = call.positions.to(key_states.device)[:, None, :, None] % self.rings[0].shape[2]
            return tuple(
                ring[call.places].scatter_(2, slots.expand_as(part), part)
                for ring, part in zip(self.rings, new, strict=True)
            )
        if self.rings:
            self.keys, self.values = self._newest(call.places, call.past)
        seen = super().update(*new)
        self.keys, self.values = self.keys.clone(), self.values.clone()  # views hold all the chunk
        return seen

    def commit(self) -> None:
        """Ends a chunk."""
        self._write(self.call.places, self.cumulative_length, self.keys, self.values)
        self.keys = self.values = None

    def state(self, place: int, length: int) -> dict[str, Any]:
        """What the stock layer would hold."""
        keys, values = self._newest(slice(place, place + 1), length)
        sizes = {"sliding_window": self.sliding_window, "cumulative_length": length}
        form = {"is_initialized": True, "dtype": keys.dtype, "device": keys.device}
        return {"keys": keys, "values": values} | sizes | form

    def load(self, place: int, length: int, state: dict[str, Any]) -> None:
        """Into a place that has been zeroed."""
        kv = (state[name][:, :, 1 - self.sliding_window :] for name in ("keys", "values"))
        self._write(slice(place, place + 1), length, *kv)

    def get_seq_length(self) -> Any:
        return self.call.length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        if self.call.past is not None:
            return super().get_mask_sizes(query_length)
        size = self.rings[0].shape[2]
        return size, RingOffset.of(self.call.positions, size, self.sliding_window)

    def _slots(self, length: int, count: int) -> Tensor:
        ring = self.rings[0]
        return torch.arange(length - count, length, device=ring.device) % ring.shape[2]

    def _newest(self, places: slice, length: int) -> list[Tensor]:
        slots = self._slots(length, min(length, self.sliding_window - 1))
        return [ring[places].index_select(2, slots) for ring in self.rings]

    def _write(self, places: slice, length: int, *kv: Tensor) -> None:
        slots = self._slots(length, kv[0].shape[2])
        for ring, part in zip(self.rings, kv, strict=True):
            ring[places].index_copy_(2, slots, part.to(ring))


class RingOffset(int):
    """A ring's `kv_offset` in a step. It brings the rows' positions to the mask function."""

    queries: Tensor  # [rows, 1, width, 1]
    keys: Tensor  # [rows, 1, 1, size]; negative where the slot is empty
    window: int

    @classmethod
    def of(cls, positions: Tensor, size: int, window: int) -> "RingOffset":
        offset, last = cls(0), positions[:, None, -1:, None]
        offset.queries, offset.window = positions[:, None, :, None], window
        offset.keys = last - (last - torch.arange(size, device=positions.device)) % size
        return offset

    def mask(self, sees: Callable[..., Tensor]) -> "RingMask":
        """`sees(row, head, query, key)` is the model's own rule, such as a window or a chunk.
        Moshi's has no window, and relies on the stock layer to hold no more."""
        rows = torch.arange(len(self.keys), device=self.keys.device).view(-1, 1, 1, 1)
        held = self.keys > (self.queries - self.window).clamp(min=-1)
        return RingMask(sees(rows, rows[:1], self.queries, self.keys) & held)


@dataclass(frozen=True)
class RingMask:
    """It is not a tensor on purpose: a model that applies it by itself then raises."""

    visible: Tensor  # bool [rows, 1, width, size]

    def __getitem__(self, index: Any) -> "RingMask":
        """Gemma 4 picks the queries that its later layers need."""
        return RingMask(self.visible[index])

    def attend(self, module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **kwargs: Any) -> Any:
        """In place of the model's attention function. Flash attention would ignore the mask, and
        the others would copy the ring for each query head."""
        (rows, heads, width, size), kv_heads = q.shape, k.shape[1]
        scale, softcap, sinks = kwargs.get("scaling"), kwargs.get("softcap"), kwargs.get("s_aux")
        for name, given in kwargs.items():
            if name not in ("s_aux", "position_ids") and isinstance(given, Tensor):
                raise ValueError(f"its sliding attention takes {name}")
        q, k = q.reshape(rows, kv_heads, -1, size).to(v.dtype), k.to(v.dtype)
        visible = self.visible.to(q.device).repeat(1, 1, heads // kv_heads, 1)
        if softcap or sinks is not None:
            scores = (q @ k.mT).float() * (size**-0.5 if scale is None else scale)
            if softcap:
                scores = softcap * torch.tanh(scores / softcap)
            scores = pad(scores.where(visible, -torch.inf), (0, 1), value=-torch.inf)
            if sinks is not None:  # a key with no value
                sinks = sinks.to_local() if hasattr(sinks, "to_local") else sinks
                scores[..., -1] = sinks[:, None].expand(-1, width).reshape(kv_heads, -1)
            out = scores.softmax(3)[..., :-1].to(v.dtype) @ v
        else:
            out = scaled_dot_product_attention(q, k, v, visible, scale=scale)
        return out.reshape(rows, heads, width, -1).transpose(1, 2).contiguous()
