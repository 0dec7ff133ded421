"""A stream's calls as torch operators, so that torch.compile keeps them in one graph.

An operator takes no buffer of the stream, so nothing is compiled again when they grow. It finds the
stream through a ticket, and then runs the very code that an eager call runs.
"""

from typing import Any, Protocol
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from ..kernels.layout import MAX_QUERIES


class Holder(Protocol):
    """What the operators run."""

    def _attend_now(self, *args: Any, **kwargs: Any) -> Tensor: ...

    def _length_now(self) -> Tensor: ...


_streams: WeakValueDictionary[int, Holder] = WeakValueDictionary()  # by their tickets' address


class Ticket:
    """Two tensors that stand for a stream in a graph. Being inputs, and not constants, they let
    one graph serve every stream of the same shape."""

    def __init__(self, stream: Holder, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.name = torch.zeros(1, device=device)  # its address identifies the stream
            # Each operator claims to change this, which keeps calls in order and none is dropped.
            # A compiler may pass a copy of it, so it cannot be the name too.
            self.state = torch.zeros(1, device=device)
        _streams[self.name.data_ptr()] = stream
        if device.type == "cuda":  # a CUDA graph holds the addresses of this ticket's stream
            torch._dynamo.mark_static_address(self.name, guard=True)
            torch._dynamo.mark_static_address(self.state, guard=True)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
        """[batch, tokens, heads, head_dim]. The rest are those of the schema below."""
        operator = (
            torch.ops.kvstream.step if k.shape[2] <= MAX_QUERIES else torch.ops.kvstream.prefill
        )
        return operator(self.name, self.state, q, k, v, *rest)

    def length(self) -> Tensor:
        return torch.ops.kvstream.length(self.name, self.state)


def _attend(name: Tensor, state: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
    return _streams[name.data_ptr()]._attend_now(q, k, v, *rest)


def _attend_shape(
    name: Tensor, state: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any
) -> Tensor:
    size = v.shape[3] if (to_values := rest[-1]) is None else to_values.shape[1]
    return q.new_empty(q.shape[0], q.shape[2], q.shape[1], size)


def _length(name: Tensor, state: Tensor) -> Tensor:
    return _streams[name.data_ptr()]._length_now().to(name.device)


def _length_shape(name: Tensor, state: Tensor) -> Tensor:
    return name.new_empty((), dtype=torch.int64)


_library = torch.library.Library("kvstream", "FRAGMENT")
_ATTEND = (
    ", Tensor q, Tensor k, Tensor v, float? scale, Tensor? mask, Tensor? indices, float? softcap, "
    "Tensor? sinks, int? reader, SymInt causal, Tensor? to_keys, Tensor? to_values"
)
for _name, _arguments, _run, _shape, _tags in (
    ("step", _ATTEND, _attend, _attend_shape, []),
    ("prefill", _ATTEND, _attend, _attend_shape, [torch.Tag.cudagraph_unsafe]),  # it synchronises
    ("length", "", _length, _length_shape, []),
):
    _library.define(f"{_name}(Tensor name, Tensor(a!) state{_arguments}) -> Tensor", tags=_tags)
    _library.impl(_name, _run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"kvstream::{_name}", _shape, lib=_library)
