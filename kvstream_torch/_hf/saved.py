"""A whole cache, to and from a file: streams, and the stock layers beside them."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from transformers.cache_utils import CacheLayerMixin

from .._base.files import StrPath
from .._saving.archive import Archive, DamagedError, Entry, open_archive, write_archive
from .._saving.options import describe_options, merged_options
from .._saving.snapshot import restore, snapshot
from .identity import Stamp, difference, unwrapped, version_1_difference
from .rotary import regime
from .states import pack, set_state, unpack, whole_state
from .support import stock_layers

Cache = TypeVar("Cache", bound=Any)
_PLACEHOLDERS = {"DummyLayer", "LinearAttentionLayer"}  # releases differ in which they use


def save_cache(cache: Any, path: StrPath, document: str | None = None) -> None:
    """`document` is the text that a command read; the tokens can stop short of its end."""
    entries: dict[str, Entry] = {}
    layers = [_describe(layer, f"layers.{i}", entries) for i, layer in enumerate(cache.layers)]
    length, tokens = int(cache.get_seq_length()), cache.tokens
    description = {
        "model": cache._origin.identity(),
        "options": describe_options(cache._options),
        "length": length,
        "tokens": tokens[0].tolist() if tokens is not None and len(tokens) == 1 else None,
        "history": pack(cache._history.state(length), "history", entries),
        "layers": layers,
    }
    write_archive(path, entries, description | ({"document": document} if document else {}))


def load_cache(
    make: Callable[..., Cache], path: StrPath, model: Any, options: Mapping[str, Any]
) -> Cache:
    stamp = Stamp(unwrapped(model))
    with open_archive(path) as archive:
        description = archive.description
        _check_same_model(archive, model, stamp, path)
        cache = make(model, **merged_options(archive, options))
        devices, length = layer_devices(model), description["length"]
        _keep_stock_hybrids(cache, description["layers"], model)
        for index, layer in enumerate(cache.layers[: len(description["layers"])]):
            _restore(layer, index, archive, devices.get(index, model.device))
        attention = [layer for layer in cache.layers if isinstance(layer, CacheLayerMixin)]
        if any(layer.get_seq_length() != length for layer in attention):
            raise DamagedError("its layers differ in length")
        _restore_history(cache, archive, model)
    cache._origin.mark(stamp)
    return cache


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


def _check_same_model(archive: Archive, model: Any, stamp: Stamp, path: StrPath) -> None:
    saved = archive.description["model"]
    if "release" not in saved:
        what = version_1_difference(saved, model)
    else:
        what = difference(saved, stamp.identity(unwrapped(model)))
    if what:
        raise ValueError(
            f"{path} was saved for another model, {saved['name'] or saved['type']}, with {what}; "
            "load it with that model, or prefill again"
        )


def _keep_stock_hybrids(cache: Any, saved: list[dict[str, Any]], model: Any) -> None:
    """Version 1 did not stream these layers, and so did not record where their padding is."""
    for index, (layer, state) in enumerate(zip(cache.layers, saved, strict=False)):
        if state["kind"] == "LinearAttentionAndFullAttentionLayer" and hasattr(layer, "stream"):
            cache.layers[index] = stock_layers(unwrapped(model))[index]
            cache._sort_layers()


def _restore_history(cache: Any, archive: Archive, model: Any) -> None:
    description, device = archive.description, cache._history.ids.device
    if "history" in description:
        cache._history.restore(unpack(description["history"], archive), device)
    else:  # past a rotary switch, version 1 may have mixed rotations
        rotation = "unknown" if regime(model, description["length"]) else ""
        cache._history.assume(description["length"], description["tokens"], device, rotation)


def _describe(layer: Any, prefix: str, entries: dict[str, Entry]) -> dict[str, Any]:
    state: dict[str, Any] = {"kind": type(layer).__name__}
    state["attributes"] = pack(whole_state(layer), prefix, entries)
    if hasattr(layer, "stream"):
        state["stream"] = snapshot(layer.stream, f"{prefix}.stream", entries)
    return state


def _restore(layer: Any, index: int, archive: Archive, device: torch.device) -> None:
    state = archive.description["layers"][index]
    if len(kinds := {state["kind"], type(layer).__name__}) > 1 and kinds != _PLACEHOLDERS:
        raise ValueError(
            f"the cache was saved for another model, whose layer {index} was a {state['kind']}"
        )
    set_state(layer, unpack(state["attributes"], archive), archive.description["length"], device)
    if "stream" in state:
        restore(layer.stream, archive, f"layers.{index}.stream", state["stream"], device)
