"""A forward pass with a StreamingCache: its one beginning, and its one end."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from .._stream.room import check_room
from ..kernels.layout import MAX_QUERIES
from .contents import Contents
from .passes import Pass
from .rotary import rotate_as
from .support import refusal
from .traits import offset_holder

# Tensors that leave the keys a function of the ids. Token types only mark an image's tokens in a
# model that takes images, but a text model embeds them.
_BESIDE_IDS = frozenset(
    ("input_ids", "attention_mask", "position_ids", "cache_position", "labels", "logits_to_keep")
)
_MARKS = frozenset(("token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids"))


def run_pass(
    contents: Contents,
    forward: Callable[..., Any],
    model: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Runs `forward`. If it raises, or is interrupted, the cache holds what it held before."""
    passes, compiling = contents.passes, torch.compiler.is_compiling()
    causal = _outputs_read(contents, model, kwargs)
    if compiling or _capturing():
        _check_last_graph(contents)
        try:
            passes.current = Pass(not compiling, causal)
            return _forward(contents, None, forward, model, args, kwargs)
        finally:
            passes.current = None
            for each in () if compiling else contents.rows:
                each.abort()  # a capture that has failed between layers ran nothing

    start, outputs = contents.checked_length(), []
    given = (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds"))
    shapes = (each.shape[:2] for each in given if isinstance(each, Tensor) and each.dim() > 1)
    rows, tokens = next(shapes, (0, 0))
    if tokens > MAX_QUERIES:
        _check_room(contents, rows, start + tokens, kwargs.get("attention_mask"))
    if start:
        contents.origin.note_pass()
    else:
        contents.origin.mark()
    contents.run_pass(
        start,
        tokens,
        Pass(False, causal),
        lambda: outputs.append(_forward(contents, start, forward, model, args, kwargs)),
    )
    return outputs[0]


def _outputs_read(contents: Contents, model: Any, kwargs: dict[str, Any]) -> int:
    """For how many of its last tokens the caller gets a result, or 0 for all."""
    states = kwargs.get("output_hidden_states")
    if states is None:
        states = getattr(getattr(model, "config", None), "output_hidden_states", False)
    if states or kwargs.get("labels") is not None:
        return 0
    if (keep := kwargs.get("logits_to_keep")) is None:
        return 1 if contents.prompt_length else 0  # a prompt, for a model without that argument
    return 0 if isinstance(keep, Tensor) else int(keep)


def _check_room(contents: Contents, rows: int, end: int, mask: Any) -> None:
    """Before a chunk is read, RAM must have room for it and for the rest of its prompt."""
    rest = max(contents.prompt_length - end, 0)
    cells = [end + rest] * rows
    if isinstance(mask, Tensor) and mask.shape == (rows, end):  # padding takes no memory
        cells = (mask.bool().sum(1) + rest * mask[:, -1].bool()).tolist()
    decodes = bool(contents.prompt_length)
    check_room(contents.streams.values(), cells, contents.history.ids.device, decodes)


def _capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _check_last_graph(contents: Contents) -> None:
    """A graph cannot undo a pass that stops between layers, so the next one checks for that."""
    contents.take_back()
    if len(contents.streamed) > 1:
        first, last = (contents.streamed[end].length_on_device() for end in (0, -1))
        message = "kvstream: a compiled forward pass stopped between layers; call cache.reset()"
        torch._assert_async(first == last.to(first.device), message)


def _forward(
    contents: Contents,
    start: int | None,
    forward: Callable[..., Any],
    model: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """`start` is the length before the pass, or None in a graph."""
    ids = args[0] if args else kwargs.get("input_ids")
    # Without position_ids the model works them out, and then its offset must be this cache's.
    lends = contents.traits.has_offsets and kwargs.get("position_ids") is None
    holder = offset_holder(model) if lends else None
    if holder is not None:
        holder.rope_deltas = contents.history.offset
    whole = _rotate_as_whole(contents, ids, kwargs) if contents.rotated_as else None
    output = forward(model, *args, **kwargs)
    if whole:
        whole.check()
    assert contents.passes.current is not None
    if contents.passes.current.unread:
        raise refusal(contents.traits.model_type, "it caches keys that its attention does not read")
    if isinstance(ids, Tensor) and ids.dim() == 2 and not ids.is_floating_point():
        _record(contents, start, ids, _ids_alone(contents, args, kwargs))
    if holder is not None and start is not None:
        contents.history.record_offset(start, holder.rope_deltas)
    return output


@torch.compiler.disable
def _rotate_as_whole(contents: Contents, ids: Tensor | None, kwargs: dict[str, Any]) -> Any:
    inputs, start = kwargs["inputs_embeds"] if ids is None else ids, contents.length
    is_last = start + inputs.shape[1] >= contents.prompt_length
    return None if is_last else rotate_as(contents.rotated_as, kwargs, start, inputs)


def _ids_alone(contents: Contents, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the ids are all that makes this pass's keys."""
    traits = contents.traits
    alone = traits.cache_holds_all_state and not any(isinstance(arg, Tensor) for arg in args[2:])
    for name, value in kwargs.items():
        idle = name in _BESIDE_IDS or (name in _MARKS and traits.takes_images)
        if not idle and has_tensor(value):
            alone = False
    return alone


def _record(contents: Contents, start: int | None, ids: Tensor, alone: bool) -> None:
    traits, history = contents.traits, contents.history
    if start is None:
        if contents.streamed:
            end = contents.streamed[0].length_on_device()
            history.record_in_graph(end, ids, alone and not traits.rotary_changes)
    elif (length := contents.length) == start + ids.shape[1]:
        history.record(start, ids, alone, traits.regime(max(length, contents.rotated_as)))


def has_tensor(value: Any) -> bool:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return any(has_tensor(part) for part in value)
    return isinstance(value, Tensor)
