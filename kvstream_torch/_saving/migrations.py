"""Brings what earlier releases stored into today's form, in memory. No other code knows theirs.

Version 1 is release 0.1's, version 2 release 0.2's, and version 3 release 0.3's. No version stores
the sketch, which is always made from the pages.
"""

import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from .._base.options import Options

Description = dict[str, Any]

_HOW_VERSION_1_RAN = {"prefill": "dense", "threshold": 0}
_REMOVED_OPTIONS = ("tail", "scan")  # they chose how pages were read, never how they were stored
_VERSION_1_SAMPLES = 64  # of each matrix


def upgrade(version: int, description: Description, file: Any) -> dict[str, Tensor]:
    """Changes an archive's description in place. Returns the tensors that replace the file's."""
    if version < 4 and "options" in description:
        description["options"] = upgraded_options(description["options"])
    if version < 3 and "model" in description:
        description["model"] = upgraded_model(description["model"])
    return _upgrade_version_1(description, file) if version == 1 else {}


def upgraded_options(recorded: Mapping[str, Any]) -> dict[str, Any]:
    options = _HOW_VERSION_1_RAN | dict(recorded)
    if options.get("selector") == "minmax":
        options["selector"] = "sketch"
    return {name: value for name, value in options.items() if name not in _REMOVED_OPTIONS}


def upgraded_model(identity: Mapping[str, Any]) -> dict[str, Any]:
    """What an identity does not record is not compared."""
    return {"attributes": {}, "buffers": {}, "dropout": False} | dict(identity)


def upgraded_scope(recorded: Mapping[str, Any]) -> dict[str, Any]:
    """Of a prompt in a reuse folder, whose file is named by the scope as it was recorded."""
    conditions = {"training": False} | upgraded_options(recorded["conditions"])
    return dict(recorded) | {"model": upgraded_model(recorded["model"]), "conditions": conditions}


def _upgrade_version_1(description: Description, file: Any) -> dict[str, Tensor]:
    """Its rows shared no pages, only q4 keys had headers, and it knew only one row's ids."""
    ids = torch.tensor([description["tokens"] or []], dtype=torch.int32)
    tensors = {"history.ids": ids[:, : description["length"]]}
    unmoved: Description = {"regime": "", "mixed_from": None, "offsets": []}
    description["history"] = {"ids": {"tensor": "history.ids"}} | unmoved
    stored = Options(**{name: description["options"][name] for name in ("format", "page")})
    for index, layer in enumerate(description["layers"]):
        if stream := layer.get("stream"):
            stream["shares"] = [(0, 0)] * len(stream["raw_from"])
            for row in range(len(stream["raw_from"])):
                name = f"layers.{index}.stream.headers.{row}"
                groups, heads, size = file.get_slice(name).get_shape()
                if not size:  # no block of keys was levelled, so nothing reads these
                    shape = groups, heads, stored.layout(stream["head_dim"]).header_bytes
                    tensors[name] = torch.zeros((), dtype=torch.uint8).expand(shape)
    return tensors


def match_model(
    description: Description,
    model: Any,
    regime: str,
    difference: Callable[[dict[str, Any]], str | None],
) -> str | None:
    """The part of a cache's migration that needs its model, whose rotation at the cache's length is
    `regime`. Returns what sets the two apart, which for today's identities `difference` says."""
    if "release" in (saved := description["model"]):
        return difference(saved)
    if regime:  # past a rotary switch, version 1 may have mixed rotations
        description["history"]["regime"] = "unknown"
    dtype, config = str(model.dtype).removeprefix("torch."), model.config
    rope = getattr(config.get_text_config(decoder=True), "rope_parameters", None) or {}
    weights = _version_1_weights(model)
    differences = {
        "weights that are not quantised": weights is None,
        "another type": saved["type"] != config.model_type,
        f"dtype {saved['dtype']}, not {dtype}": saved["dtype"] != dtype,
        "other weights": saved["weights"] != weights,
        "another rotary embedding": saved["positions"] != _version_1_positions(rope),
    }
    return next((what for what, applies in differences.items() if applies), None)


def _version_1_weights(model: Any) -> str | None:
    """A hash of samples of each matrix, in bfloat16, in any order. None for quantised weights."""
    samples = []
    for parameter in model.parameters():
        if parameter.dim() == 2 and not parameter.is_meta and parameter.numel():
            local = parameter.to_local() if hasattr(parameter, "to_local") else parameter
            if type(local.data) is not Tensor:
                return None
            flat = local.detach().reshape(-1)
            sample = flat[:: len(flat) // _VERSION_1_SAMPLES + 1].cpu().bfloat16()
            samples.append(sample.view(torch.int16).contiguous().numpy().tobytes())
    return hashlib.sha256(b"".join(sorted(samples))).hexdigest()[:32]


def _version_1_positions(rope: dict[str, Any]) -> list[Any]:
    nested: list[Any] = [
        _version_1_positions(part) for _, part in sorted(rope.items()) if isinstance(part, dict)
    ]
    return nested or [rope.get(key) for key in ("rope_type", "rope_theta", "factor")]
