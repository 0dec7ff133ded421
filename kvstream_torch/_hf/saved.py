"""A whole cache, to and from a file: streams, and the stock layers beside them."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from .._base.options import Options
from .._base.tensors import working_on
from .._saving.archive import Archive, DamagedError, Entry
from .._saving.snapshot import restore, snapshot
from .layers import StreamedLayer

_NOT_STATE = ("stream", "passes", "new_padding")
_FIXED = ("format", "page")  # these made the stored bytes
_SAVED = (*_FIXED, "budget", "selector", "stickiness", "resident", "evict", "half_life")


def describe_options(options: Options) -> dict[str, Any]:
    return {name: value for name, value in asdict(options).items() if name in _SAVED}


def merged_options(archive: Archive, given: Mapping[str, Any]) -> dict[str, Any]:
    """The saved options, under those that the caller gives."""
    saved = {name: archive.description["options"][name] for name in _SAVED}
    wanted = Options.parse(**saved | dict(given))
    for name in _FIXED:
        if getattr(wanted, name) != saved[name]:
            raise ValueError(
                f"the cache was saved with {name}={saved[name]}, which cannot change; leave "
                f"{name} out, or prefill again"
            )
    return asdict(wanted)


def describe_layer(layer: Any, prefix: str, entries: dict[str, Entry]) -> dict[str, Any]:
    attributes = {name: value for name, value in vars(layer).items() if name not in _NOT_STATE}
    state = {"attributes": {k: _pack(v, f"{prefix}.{k}", entries) for k, v in attributes.items()}}
    if isinstance(layer, StreamedLayer) and layer.stream._engine:
        with working_on(layer.stream._engine.store.device):
            state["stream"] = snapshot(layer.stream._engine, f"{prefix}.stream", entries)
    return state | {"kind": type(layer).__name__}


def restore_layer(
    layer: Any, prefix: str, state: dict[str, Any], archive: Archive, device: torch.device
) -> None:
    stock = {"DummyLayer", "LinearAttentionLayer"}  # releases differ in their placeholder
    if state["kind"] != type(layer).__name__ and not {state["kind"], type(layer).__name__} <= stock:
        raise ValueError(f"the cache was saved for another model: {prefix} was a {state['kind']}")
    for name, packed in state["attributes"].items():
        if name in _NOT_STATE or (name not in vars(layer) and hasattr(layer, name)):
            continue
        value, current = _unpack(packed, archive, device), getattr(layer, name, None)
        if name == "sliding_window" and value != current:
            raise ValueError(f"the cache was saved for another model, with a window of {value}")
        if isinstance(current, dict):
            current.update(value)  # it may be a defaultdict
        else:
            setattr(layer, name, value)
    if "stream" in state:
        stream = layer.stream
        with working_on(device):
            engine = restore(archive, f"{prefix}.stream", state["stream"], stream._options, device)
        stream._adopt_shape(state["stream"]["heads"], state["stream"]["head_dim"])
        stream._engine = engine


def layer_devices(model: Any) -> dict[int, torch.device]:
    """Where each layer computes; with offloading, that is not where its weights rest."""
    devices = {}
    for module in model.modules():
        if isinstance(index := getattr(module, "layer_idx", None), int):
            hooks = (getattr(part, "_hf_hook", None) for part in module.modules())
            places = [getattr(hook, "execution_device", None) for hook in hooks]
            places += [parameter.device for parameter in module.parameters()]
            if found := [place for place in places if place is not None]:
                devices[index] = torch.device(found[0])
    return devices


def _pack(value: Any, name: str, entries: dict[str, Entry]) -> Any:
    if isinstance(value, Tensor):
        entries[name] = Entry.of(value)
        return {"tensor": name}
    if isinstance(value, dict):
        return {
            "dict": [[key, _pack(part, f"{name}.{key}", entries)] for key, part in value.items()]
        }
    if isinstance(value, list | tuple):
        return [_pack(part, f"{name}.{index}", entries) for index, part in enumerate(value)]
    if isinstance(value, torch.dtype):
        return {"dtype": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"device": None}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise ValueError(f"cannot save {name}, which is a {type(value).__name__}")


def _unpack(packed: Any, archive: Archive, device: torch.device) -> Any:
    if isinstance(packed, list):
        return [_unpack(part, archive, device) for part in packed]
    if not isinstance(packed, dict):
        return packed
    if "tensor" in packed:
        return archive.file.get_tensor(packed["tensor"]).to(device, copy=True)
    if "dict" in packed:
        return {pair[0]: _unpack(pair[1], archive, device) for pair in packed["dict"]}
    if "device" in packed:
        return device
    if not isinstance(dtype := getattr(torch, packed["dtype"]), torch.dtype):
        raise DamagedError("it names an unknown dtype")
    return dtype
