"""A whole cache, to and from a file: streams, and the stock layers beside them."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from transformers.cache_utils import CacheLayerMixin

from .._base.files import StrPath
from .._saving.archive import Archive, ParseError, TensorParts, opened, parsing, write_archive
from .._saving.layers import read_layer, write_layer
from .._saving.migrations import match_model
from .._saving.options import describe_options, merged_options
from .._stream.snapshot import exported_rows, imported_rows
from .identity import ModelState, check_unaltered, difference, unwrapped
from .rotary import regime
from .states import pack, set_state, unpack, whole_state
from .support import layer_devices, stock_layers

Cache = TypeVar("Cache", bound=Any)
_PLACEHOLDERS = {"DummyLayer", "LinearAttentionLayer"}  # releases differ in which they use


def save_cache(cache: Any, path: StrPath, document: str | None = None) -> None:
    """`document` is the text that a command read; the tokens can stop short of its end."""
    tensors: dict[str, TensorParts] = {}
    layers = [_describe(layer, f"layers.{i}", tensors) for i, layer in enumerate(cache.layers)]
    length, tokens = int(cache.get_seq_length()), cache.tokens
    description = {
        "model": cache.contents.origin.identity(),
        "options": describe_options(cache.contents.options),
        "length": length,
        "tokens": tokens[0].tolist() if tokens is not None and len(tokens) == 1 else None,
        "history": pack(cache.contents.history.state(length), "history", tensors),
        "layers": layers,
    }
    write_archive(path, tensors, description | ({"document": document} if document else {}))


def load_cache(
    make: Callable[..., Cache],
    path: StrPath,
    model: Any,
    trust_hooks: bool,
    options: Mapping[str, Any],
) -> Cache:
    """Only what reads the file's contents is `parsing`: any other failure is not the file's."""
    with opened(path) as archive:
        with parsing(path):
            saved, merged = archive.description, merged_options(archive, options)
        state = ModelState(unwrapped(model), trust_hooks)
        _check_same_model(saved, unwrapped(model), state, path)
        cache, devices = make(model, trust_hooks=trust_hooks, **merged), layer_devices(model)
        places = [devices.get(index, model.device) for index in range(len(cache.layers))]
        with parsing(path):
            _keep_stock_hybrids(cache, saved["layers"], model)
            layers = enumerate(cache.layers[: len(saved["layers"])])
            read = [_read(layer, index, archive, places[index]) for index, layer in layers]
            cache.contents.history.restore(unpack(saved["history"], archive))
    for layer, (rows, real), device in zip(cache.layers, read, places, strict=False):
        if rows:
            layer.hold(imported_rows(rows, layer.options, device), real)
    with parsing(path):
        attention = [layer for layer in cache.layers if isinstance(layer, CacheLayerMixin)]
        if any(layer.get_seq_length() != saved["length"] for layer in attention):
            raise ParseError("its layers differ in length")
    cache.contents.origin.mark(state)
    cache.contents.unite()
    return cache


def _check_same_model(description: Any, model: Any, state: ModelState, path: StrPath) -> None:
    ours = state.identity(model)
    with parsing(path):
        check_unaltered(description["model"], state, path)
        name = description["model"]["name"] or description["model"]["type"]
        rotation = regime(model, description["length"])
        what = match_model(description, model, rotation, lambda saved: difference(saved, ours))
    if what:
        raise ValueError(
            f"{path} was saved for another model, {name}, with {what}; "
            "load it with that model, or prefill again"
        )


def _keep_stock_hybrids(cache: Any, saved: list[dict[str, Any]], model: Any) -> None:
    """One that was saved unstreamed stays so, since nothing says where its padding is."""
    for index, (layer, state) in enumerate(zip(cache.layers, saved, strict=False)):
        if state["kind"] == "LinearAttentionAndFullAttentionLayer" and hasattr(layer, "stream"):
            cache.layers[index] = stock_layers(unwrapped(model))[index]
            cache.contents.sort_layers()


def _describe(layer: Any, prefix: str, tensors: dict[str, TensorParts]) -> dict[str, Any]:
    state: dict[str, Any] = {"kind": type(layer).__name__}
    state["attributes"] = pack(whole_state(layer), prefix, tensors)
    if hasattr(layer, "stream"):
        rows, real = exported_rows(layer.snapshots()), layer.real()
        state["stream"] = write_layer(rows, real, f"{prefix}.stream", tensors)
    return state


def _read(layer: Any, index: int, archive: Archive, device: torch.device) -> tuple[Any, Any]:
    """Gives a layer its attributes, and returns what its stream is to hold."""
    state = archive.description["layers"][index]
    if len(kinds := {state["kind"], type(layer).__name__}) > 1 and kinds != _PLACEHOLDERS:
        raise ValueError(
            f"the cache was saved for another model, whose layer {index} was a {state['kind']}"
        )
    set_state(layer, unpack(state["attributes"], archive), archive.description["length"], device)
    if "stream" not in state:
        return [], None
    return read_layer(archive, f"layers.{index}.stream", state["stream"], layer.options)
