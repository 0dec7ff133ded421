"""Telling one model from another, by all that shapes its keys and values."""

import hashlib
import json
import math
import operator
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
import transformers
from torch import Tensor

from .module_settings import (
    IDLE,
    derived_buffers,
    is_model_code,
    is_random,
    plain_attributes,
    same_summaries,
    summary,
)
from .support import text_config
from .weights import WeightSamples, digest, stored_weights

_TRAINING_ONLY = (torch.nn.Dropout, torch.nn.Identity)
_VERSION_1_SAMPLES = 64
_SMALL_BUFFER = 4096  # elements. Such a buffer is copied, so that a later edit does not count


def unwrapped(model: Any) -> Any:
    """The transformers model inside the wrappers of PEFT and torch.compile."""
    text_config(model)
    inner = (part for part in model.modules() if isinstance(part, transformers.PreTrainedModel))
    return next(inner, model)


class ModelState:
    """A model at one moment. It costs milliseconds; `identity` is a pass over the weights."""

    def __init__(self, model: Any) -> None:
        self.names: list[str] = []  # of the tensors in use
        self.unused: set[str] = set()  # name prefixes of adapters that are off
        self.adapters: list[Any] = []  # each adapted layer's scales
        self.modules: list[Any] = []  # kinds of activation and the like, and constants such as eps
        self.frequencies: list[Tensor] = []
        self.adapters_vary = False  # PEFT is choosing them by row or by token, for this call only
        self.attributes: dict[str, list[Any]] = defaultdict(list)  # by kind of module, and name
        self.buffers: list[tuple[str, Tensor]] = []  # those that no checkpoint holds
        self.training: bool = model.training
        self.has_dropout = False  # so that no two passes give the same keys
        tensors: list[Tensor] = []
        self._visit(model, model, "", tensors)
        self.samples = WeightSamples(tensors)
        self.buffer_samples = WeightSamples(buffer for _, buffer in self.buffers)
        self.buffers = [
            (n, b.clone() if b.numel() <= _SMALL_BUFFER else b) for n, b in self.buffers
        ]
        self.dtype = str(model.dtype).removeprefix("torch.")
        self.config = _settings(model.config.to_dict())

    def _visit(self, model: Any, module: Any, prefix: str, tensors: list[Tensor]) -> None:
        own = vars(module)
        for name, tensor in (own["_parameters"] | own["_buffers"]).items():
            if tensor is not None and name not in own["_non_persistent_buffers_set"]:
                self.names.append(prefix + name)
                tensors.append(tensor)
        self.frequencies += _rotary_frequencies(module)
        constants = {k: v for k, v in own.items() if type(v) is float and not IDLE.search(k)}
        if constants or not (own["_modules"] or own["_parameters"] or own["_buffers"]):
            self.modules.append([type(module).__name__, constants])
        if is_model_code(module, model):
            self._note_settings(module)
        self.has_dropout |= is_random(module)
        if hasattr(type(module), "adapter_layer_names"):
            self._note_adapters(module, prefix)
        for name, child in own["_modules"].items():
            path = f"{prefix}{name}."
            is_empty = isinstance(child, torch.nn.ModuleDict | torch.nn.ParameterDict) and not child
            if child is None or is_empty or path in self.unused:
                continue
            if isinstance(child, _TRAINING_ONLY):
                self.has_dropout |= is_random(child)
            else:
                self._visit(model, child, path, tensors)

    def _note_settings(self, module: Any) -> None:
        kind = type(module).__name__
        for name, value in plain_attributes(module):
            self.attributes[f"{kind}.{name}"].append(value)
        self.buffers += [(f"{kind}.{name}", buffer) for name, buffer in derived_buffers(module)]

    def _note_adapters(self, layer: Any, prefix: str) -> None:
        """A PEFT layer. Adapters count by their weights, whatever they are called."""
        active = [] if layer.disable_adapters else list(layer.active_adapters)
        for holder, child in layer.named_children():
            names = child.keys() if hasattr(child, "keys") else ()
            self.unused |= {f"{prefix}{holder}.{name}." for name in names if name not in active}
        scales = getattr(layer, "scaling", None)
        if isinstance(scales, dict):
            self.adapters += [float(scales[name]) for name in active if name in scales]
        if layer.disable_adapters and getattr(layer, "merged", False):
            self.adapters.append("about to be unmerged")
        self.adapters_vary |= bool(layer._forward_pre_hooks)

    def same(self, other: "ModelState") -> bool:
        return (
            self.samples.addresses == other.samples.addresses
            and all(
                getattr(self, part) == getattr(other, part)
                for part in ("names", "adapters", "modules", "config", "attributes", "has_dropout")
            )
            and _listed(self.frequencies) == _listed(other.frequencies)
            and self.samples.same_values(other.samples)
            and self.buffer_samples.same_values(other.buffer_samples)
        )

    def identity(self, model: Any) -> dict[str, Any]:
        """JSON for `difference`. The model's tensors must not have changed since."""
        unused = tuple(self.unused)
        digests = {
            name.replace(".base_layer.", "."): digest(value).hex()
            for name, value in stored_weights(model)
            if not f"{name}.".startswith(unused)
        }
        # Releases rename parameters, so `weights` knows each one only by its layer's number.
        numbered = {(*re.findall(r"\.(\d+)\.", name)[:1], value) for name, value in digests.items()}
        buffers = defaultdict(list)
        for name, buffer in self.buffers:  # a table that has grown or been cast gets another key
            buffers[f"{name} {list(buffer.shape)} {buffer.dtype}"].append(summary(buffer))
        return {
            "name": str(model.config.name_or_path),
            "type": model.config.model_type,
            "dtype": self.dtype,
            "release": transformers.__version__,
            "weights": _hashed(sorted(numbered)),
            "names": _hashed(sorted(digests)),
            "named_weights": _hashed(sorted(digests.items())),
            "adapters": _hashed(self.adapters),
            "modules": _hashed(self.modules),
            "frequencies": _listed(self.frequencies),
            "config": self.config,
            "attributes": {name: _hashed(values)[:12] for name, values in self.attributes.items()},
            "buffers": dict(buffers),
            "dropout": self.has_dropout,
        }


class Origin:
    """The model that fills a cache, as it was when the first token went in."""

    def __init__(self, model: Any) -> None:
        self.model = unwrapped(model)
        self._state: ModelState | None = None

    def __copy__(self) -> "Origin":
        copy = Origin(self.model)
        copy._state = self._state
        return copy

    def __deepcopy__(self, memo: dict[int, Any]) -> "Origin":
        return self.__copy__()

    def mark(self, state: ModelState | None = None) -> None:
        self._state = state or ModelState(self.model)

    def is_at(self, state: ModelState) -> bool:
        return self._state is None or self._state.same(state)

    def identity(self) -> dict[str, Any]:
        """Another adapter may have been chosen since, but the weights must be unchanged."""
        state = self._state or ModelState(self.model)
        now = self.model.state_dict(keep_vars=True)
        if not state.samples.same_values(
            WeightSamples(now[name] for name in state.names if name in now)
        ):
            raise ValueError(
                "the model's weights were cast or edited after this cache was filled, so a file "
                "could not say which model it belongs to; save before changing the model"
            )
        return state.identity(self.model)


def difference(saved: dict[str, Any], ours: dict[str, Any]) -> str | None:
    """What sets two identities apart, in words, or None."""
    same_release = saved["release"] == ours["release"]
    # Releases add and drop settings, and build the same model from other modules.
    theirs, mine = saved["config"], ours["config"]
    settings = theirs.keys() | mine.keys() if same_release else theirs.keys() & mine.keys()
    changed = sorted(name for name in settings if theirs.get(name) != mine.get(name))
    moved = saved["names"] == ours["names"] and saved["named_weights"] != ours["named_weights"]
    setting = same_release and settings_difference(saved, ours)
    differences = {
        "another type": saved["type"] != ours["type"],
        f"dtype {saved['dtype']}, not {ours['dtype']}": saved["dtype"] != ours["dtype"],
        "other weights or adapters": saved["weights"] != ours["weights"] or moved,
        "adapters at another scale": saved["adapters"] != ours["adapters"],
        "another rotary embedding": not _close(saved["frequencies"], ours["frequencies"]),
        ", ".join(f"{name}={theirs.get(name)}" for name in changed): bool(changed),
        "other activations or constants": same_release and saved["modules"] != ours["modules"],
        f"another {setting}": bool(setting),
        "dropout on, in train mode": saved.get("dropout") and not ours["dropout"],
    }
    return next((what for what, applies in differences.items() if applies), None)


def settings_difference(saved: dict[str, Any], ours: dict[str, Any]) -> str | None:
    """A plain attribute or a derived buffer that both have, with other values. One that only one
    has may have been set on first use. Version 2 files record none."""
    for part, same in (("attributes", operator.eq), ("buffers", same_summaries)):
        for name, value in saved.get(part, {}).items():
            if name in ours[part] and not same(value, ours[part][name]):
                return name.split()[0]
    return None


def version_1_identity(model: Any) -> dict[str, Any]:
    """Those files hold 64 samples of each matrix, in bfloat16, in any order."""
    samples = []
    for parameter in model.parameters():
        if parameter.dim() == 2 and not parameter.is_meta and parameter.numel():
            local = parameter.to_local() if hasattr(parameter, "to_local") else parameter
            if type(local.data) is not Tensor:
                return {"quantised": True}
            flat = local.detach().reshape(-1)
            sample = flat[:: len(flat) // _VERSION_1_SAMPLES + 1].cpu().bfloat16()
            samples.append(sample.view(torch.int16).contiguous().numpy().tobytes())
    rope = getattr(text_config(model), "rope_parameters", None) or {}
    return {
        "type": model.config.model_type,
        "dtype": str(model.dtype).removeprefix("torch."),
        "weights": hashlib.sha256(b"".join(sorted(samples))).hexdigest()[:32],
        "positions": _version_1_positions(rope),
    }


def version_1_difference(saved: dict[str, Any], ours: dict[str, Any]) -> str | None:
    if "quantised" in ours:
        return "weights that are not quantised"
    differences = {
        "another type": saved["type"] != ours["type"],
        f"dtype {saved['dtype']}, not {ours['dtype']}": saved["dtype"] != ours["dtype"],
        "other weights": saved["weights"] != ours["weights"],
        "another rotary embedding": saved["positions"] != ours["positions"],
    }
    return next((what for what, applies in differences.items() if applies), None)


def _version_1_positions(rope: dict[str, Any]) -> list[Any]:
    nested: list[Any] = [
        _version_1_positions(part) for _, part in sorted(rope.items()) if isinstance(part, dict)
    ]
    return nested or [rope.get(key) for key in ("rope_type", "rope_theta", "factor")]


def _rotary_frequencies(module: Any) -> list[Tensor]:
    """They are in no checkpoint, and a cast rounds them. Where they follow the length of the
    input, the original ones stand for them."""
    buffers = module._buffers
    names = sorted(name for name in buffers if name.endswith("inv_freq") and "original" not in name)
    if names and re.search("dynamic|longrope", str(getattr(module, "rope_type", ""))):
        names = sorted(name for name in buffers if name.endswith("original_inv_freq"))
    return [buffers[name].clone() for name in names if not buffers[name].is_meta]


def _settings(config: dict[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Flat, and as JSON gives them back."""
    flat: dict[str, Any] = {}
    stretches = re.search("dynamic|longrope|yarn", str(config.get("rope_parameters")))
    for name, value in config.items():
        if IDLE.search(str(name)) or (name == "max_position_embeddings" and not stretches):
            continue
        if isinstance(value, dict):
            flat |= _settings(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return json.loads(json.dumps(flat, default=str))


def _listed(frequencies: Iterable[Tensor]) -> list[float]:
    """Distinct values only, since a release may keep one table, or one for each layer."""
    tables = {tuple(table.flatten().tolist()) for table in frequencies}
    return [value for table in sorted(tables) for value in table]


def _close(saved: list[float], ours: list[float]) -> bool:
    """Processors round a power differently."""
    return len(saved) == len(ours) and all(
        math.isclose(a, b, rel_tol=1e-6) for a, b in zip(saved, ours, strict=True)
    )


def _hashed(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]
