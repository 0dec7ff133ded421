"""Telling one model from another, cheaply enough to do on every save and load."""

import hashlib
from typing import Any

import torch

from .support import text_config

_SAMPLES = 64


def identify(model: Any) -> dict[str, Any]:
    """Names and formats of parameters change between releases of transformers, so this samples
    values only: of the matrices, in bfloat16, in any order."""
    digests = []
    for parameter in model.parameters():
        if parameter.dim() == 2 and not parameter.is_meta and parameter.numel():
            local = parameter.to_local() if hasattr(parameter, "to_local") else parameter
            flat = local.detach().reshape(-1)
            sample = flat[:: len(flat) // _SAMPLES + 1].cpu().bfloat16().view(torch.int16)
            digests.append(sample.contiguous().numpy().tobytes())
    config = text_config(model)
    return {
        "name": str(model.config.name_or_path),
        "type": model.config.model_type,
        "dtype": str(model.dtype).removeprefix("torch."),
        "weights": hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:32],
        "positions": _position_encoding(getattr(config, "rope_parameters", None) or {}),
    }


def _position_encoding(rope: dict[str, Any]) -> list[Any]:
    nested: list[Any] = [
        _position_encoding(part) for _, part in sorted(rope.items()) if isinstance(part, dict)
    ]
    return nested or [rope.get(key) for key in ("rope_type", "rope_theta", "factor")]


def check_same_model(saved: dict[str, Any], model: Any, path: object) -> None:
    ours = identify(model)
    for key, what in (("type", "type"), ("weights", "weights"), ("positions", "rotary embedding")):
        if saved[key] != ours[key] and (key != "weights" or saved["dtype"] == ours["dtype"]):
            raise ValueError(
                f"{path} was saved for another model, {saved['name'] or saved['type']}, with "
                f"other {what}; load it with that model, or prefill again"
            )
    if saved["dtype"] != ours["dtype"]:
        raise ValueError(
            f"{path} was saved for a model with dtype {saved['dtype']}, and this one has "
            f"{ours['dtype']}; load the model in {saved['dtype']}, or prefill again"
        )
