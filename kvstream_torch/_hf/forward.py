"""A forward pass with a StreamingCache: its one beginning, and its one end."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .changes import State, Step, detached, put_back
from .layered import LayeredCache
from .passes import Pass
from .rotary import pinned_total, regime_at
from .support import offset_holder, refusal

# Tensors that leave the keys a function of the ids. Token types only mark an image's tokens in a
# model that sees, but a text model embeds them.
_BESIDE_IDS = frozenset(
    ("input_ids", "attention_mask", "position_ids", "cache_position", "labels", "logits_to_keep")
)
_MARKS = frozenset(("token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids"))


def run_pass(
    cache: LayeredCache,
    forward: Callable[..., Any],
    model: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Runs `forward`. If it raises, or is interrupted, the cache holds what it held before."""
    passes = cache._passes
    compiling = torch.compiler.is_compiling()
    captured = not compiling and _capturing()
    start, states = _begin_in_graph(cache) if compiling or captured else _begin(cache)
    # Without position_ids the model works them out, and then its offset must be this cache's.
    lends = cache._has_offsets and kwargs.get("position_ids") is None
    holder = offset_holder(model) if lends else None
    if holder is not None:
        holder.rope_deltas = cache._history.offset
    try:
        passes.current = current = Pass(captured)
        output = forward(model, *args, **kwargs)
        if current.unread:
            raise refusal(passes.model_type, "it caches keys that its attention does not read")
        _record(cache, start, args, kwargs)
        if holder is not None and start is not None:
            cache._history.record_offset(start, holder.rope_deltas)
        passes.current = None
    except BaseException:
        passes.current = None
        if start is not None:
            cache._damaged = True
            cache._finish(_undoing(cache, start, states))
        raise
    return output


def _capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _begin(cache: LayeredCache) -> tuple[int, list[State]]:
    start = cache._check_whole()
    if not start:
        cache._origin.mark()
    return start, [detached(vars(layer)) for layer in cache._stateful]


def _begin_in_graph(cache: LayeredCache) -> tuple[None, list[State]]:
    """A graph cannot undo a pass that stops between layers, so the next one checks for that."""
    cache._take_back()
    if len(cache._streamed) > 1:
        first, last = (cache._streamed[end].stream._length_tensor() for end in (0, -1))
        message = "kvstream: a compiled forward pass stopped between layers; call cache.reset()"
        torch._assert_async(first == last.to(first.device), message)
    return None, []


def _record(
    cache: LayeredCache, start: int | None, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    ids = args[0] if args else kwargs.get("input_ids")
    if not isinstance(ids, Tensor) or ids.dim() != 2 or ids.is_floating_point():
        return
    alone = cache._holds_all_state and not any(isinstance(arg, Tensor) for arg in args[2:])
    for name, value in kwargs.items():
        if name not in _BESIDE_IDS and not (name in _MARKS and cache._sees) and _has_tensor(value):
            alone = False
    if start is None:
        if cache._streamed:
            length = cache._streamed[0].stream._length_tensor()
            cache._history.record_in_graph(length, ids, alone and not cache._switches)
    elif (end := cache._length) == start + ids.shape[1]:
        regime = regime_at(cache._switches, max(end, pinned_total())) if cache._switches else ""
        cache._history.record(start, ids, alone, regime)


def _has_tensor(value: Any) -> bool:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return any(_has_tensor(part) for part in value)
    return isinstance(value, Tensor)


def _undoing(cache: LayeredCache, start: int, states: list[State]) -> list[Step]:
    if not start:  # the batch size and dtype are free again
        return cache._emptying(keep_reserve=True)
    return [
        *(partial(layer.stream.truncate, start) for layer in cache._streamed),
        *map(put_back, cache._stateful, states),
        partial(cache._history.forget, start),
    ]
