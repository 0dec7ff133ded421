"""What each kind of cache layer holds beside a stream, by name."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._saving.archive import Archive, ParseError, TensorParts

State = dict[str, Any]

# By stock class. A layer has the attributes of all its bases, as far as its release has them.
_ATTRIBUTES = {
    "DynamicLayer": ("keys", "values", "is_initialized", "dtype", "device"),
    "DynamicSlidingWindowLayer": ("sliding_window", "cumulative_length"),
    "DynamicCompressedLayer": ("compressed_states", "compression_tails"),
    "LinearAttentionLayer": (
        "conv_states",
        "conv_kernel_size",
        "is_conv_states_initialized",
        "recurrent_states",
        "is_recurrent_states_initialized",
        "has_previous_state",
        "dtype",
        "device",
    ),
    "DynamicSlidingWindowCompressedLayer": (),
    "LinearAttentionAndFullAttentionLayer": (),
    "LinearAttentionAndSlidingWindowAttentionLayer": (),
    "DummyLayer": (),
    "CacheLayerMixin": (),
    "LinearAttentionCacheLayerMixin": (),
    "ABC": (),
    "object": (),
}
# What such layers keep for `crop` once `activate_past_recording` is called.
_RECORDED = (
    "record_past",
    "recurrent_states_to_keep",
    "recurrent_states_history",
    "compression_history",
)


def state_names(layer: Any) -> list[str]:
    """Our own layer classes add only a stream, which holds their keys and values."""
    stock = [kind for kind in type(layer).__mro__ if not kind.__module__.startswith(__package__)]
    for kind in stock:
        if kind.__name__ not in _ATTRIBUTES:
            raise ValueError(
                f"kvstream does not know what a {kind.__name__} holds, so it cannot save or reuse "
                "this model's cache; use a StreamingCache, and prefill each prompt"
            )
    names = dict.fromkeys(name for kind in stock for name in _ATTRIBUTES[kind.__name__])
    streamed = ("keys", "values") if hasattr(layer, "stream") else ()
    return [name for name in names if name not in streamed]


def is_stateless(layer: Any) -> bool:
    """Whether the layer can go back to any length: it holds a stream alone, or nothing."""
    return set(state_names(layer)) <= set(_ATTRIBUTES["DynamicLayer"][2:])


def whole_state(layer: Any) -> State:
    """The layer's own tensors, not copies."""
    names = (*state_names(layer), *_RECORDED)
    return {name: getattr(layer, name) for name in names if hasattr(layer, name)}


def present_state(layer: Any) -> State:
    """A copy in RAM of what the next token needs, without the recorded past."""
    state = {name: value for name, value in whole_state(layer).items() if name not in _RECORDED}
    if "sliding_window" in state and state["keys"] is not None:
        for name in ("keys", "values"):
            state[name] = state[name][:, :, 1 - state["sliding_window"] :]
    if "conv_states" in state:
        sizes = state["conv_kernel_size"]
        state["conv_states"] = {
            index: held if held is None else pad(held, (sizes[index] - held.shape[-1], 0))
            for index, held in state["conv_states"].items()
        }
    return copied(state, torch.device("cpu"))


def set_state(layer: Any, state: State, length: int, device: torch.device) -> None:
    """Gives an empty layer copies of the state that it had after `length` tokens."""
    if (window := state.get("sliding_window")) != getattr(layer, "sliding_window", None):
        raise ValueError(f"the cache was saved for another model, with a window of {window}")
    if state.get("record_past") and hasattr(layer, "activate_past_recording"):
        layer.activate_past_recording()
    for name in (*state_names(layer), *_RECORDED):
        if name in state:
            value, current = copied(state[name], device), getattr(layer, name, None)
            if isinstance(current, dict):
                current.update(value)  # it may be a defaultdict
            else:
                setattr(layer, name, value)
    if hasattr(layer, "cumulative_length_linear"):  # transformers 5.17 has none
        layer.cumulative_length_linear = torch.tensor(length, device=device)


def copied(value: Any, device: torch.device) -> Any:
    if isinstance(value, Tensor):
        return value.detach().to(device, copy=True, memory_format=torch.contiguous_format)
    if isinstance(value, dict):
        return {key: copied(part, device) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [copied(part, device) for part in value]
    return device if isinstance(value, torch.device) else value


def state_bytes(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(state_bytes, value.values() if isinstance(value, dict) else value))
    return value.nbytes if isinstance(value, Tensor) else 0


def pack(state: State, prefix: str, tensors: dict[str, TensorParts]) -> dict[str, Any]:
    """JSON, whose tensors go to `tensors`."""
    return {name: _pack(value, f"{prefix}.{name}", tensors) for name, value in state.items()}


def unpack(packed: dict[str, Any], archive: Archive) -> State:
    return {name: _unpack(value, archive) for name, value in packed.items()}


def _pack(value: Any, name: str, tensors: dict[str, TensorParts]) -> Any:
    if isinstance(value, Tensor):
        tensors[name] = TensorParts.of(value)
        return {"tensor": name}
    if isinstance(value, dict):
        return {
            "dict": [[key, _pack(part, f"{name}.{key}", tensors)] for key, part in value.items()]
        }
    if isinstance(value, list | tuple):
        return [_pack(part, f"{name}.{index}", tensors) for index, part in enumerate(value)]
    if isinstance(value, torch.dtype):
        return {"dtype": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"device": None}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise ValueError(f"cannot save {name}, which is a {type(value).__name__}")


def _unpack(packed: Any, archive: Archive) -> Any:
    if isinstance(packed, list):
        return [_unpack(part, archive) for part in packed]
    if not isinstance(packed, dict):
        return packed
    if "tensor" in packed:
        return archive.any_tensor(packed["tensor"])
    if "dict" in packed:
        return {pair[0]: _unpack(pair[1], archive) for pair in packed["dict"]}
    if "device" in packed:
        return torch.device("cpu")  # `set_state` puts the layer's own in its place
    if not isinstance(dtype := getattr(torch, packed["dtype"]), torch.dtype):
        raise ParseError("it names an unknown dtype")
    return dtype
