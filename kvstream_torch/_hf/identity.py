"""Telling one model from another, by all that shapes its keys and values."""

import hashlib
import json
import math
import re
from collections.abc import Iterable
from typing import Any

import torch
import transformers
from torch import Tensor

from .support import text_config
from .weights import Glance, digest, stored_weights

# Settings that change no key or value. The dtype is compared apart.
_IDLE = re.compile(
    r"^(_|output_|return_dict|is_decoder|use_cache|cache_implementation|chunk_size_feed_forward)"
    r"|^(architectures|auto_map|transformers|(torch_)?dtype|quantization_config|tie_word)"
    r"|^(id2label|label2id|num_labels|problem_type|task_specific_params|unsloth)"
    r"|(bos|eos|pad|sep)_token_id|dropout|pdrop|initializer|loss|checkpointing"
)
_TRAINING_ONLY = (torch.nn.Dropout, torch.nn.Identity)
_VERSION_1_SAMPLES = 64


def unwrapped(model: Any) -> Any:
    """The transformers model inside the wrappers of PEFT and torch.compile."""
    text_config(model)
    inner = (part for part in model.modules() if isinstance(part, transformers.PreTrainedModel))
    return next(inner, model)


class Stamp:
    """A model at one moment. It costs milliseconds; `identity` is a pass over the weights."""

    def __init__(self, model: Any) -> None:
        self.names: list[str] = []  # of the tensors in use
        self.unused: set[str] = set()  # name prefixes of adapters that are off
        self.adapters: list[Any] = []  # each adapted layer's scales
        self.modules: list[Any] = []  # kinds of activation and the like, and constants such as eps
        self.frequencies: list[Tensor] = []
        self.adapters_vary = False  # PEFT is choosing them by row or by token, for this call only
        tensors: list[Tensor] = []
        self._visit(model, "", tensors)
        self.glance = Glance(tensors)
        self.dtype = str(model.dtype).removeprefix("torch.")
        self.config = _settings(model.config.to_dict())

    def _visit(self, module: Any, prefix: str, tensors: list[Tensor]) -> None:
        own = vars(module)
        for name, tensor in (own["_parameters"] | own["_buffers"]).items():
            if tensor is not None and name not in own["_non_persistent_buffers_set"]:
                self.names.append(prefix + name)
                tensors.append(tensor)
        self.frequencies += _rotary_frequencies(module)
        constants = {k: v for k, v in own.items() if type(v) is float and not _IDLE.search(k)}
        if constants or not (own["_modules"] or own["_parameters"] or own["_buffers"]):
            self.modules.append([type(module).__name__, constants])
        if hasattr(type(module), "adapter_layer_names"):
            self._note_adapters(module, prefix)
        for name, child in own["_modules"].items():
            path = f"{prefix}{name}."
            is_empty = isinstance(child, torch.nn.ModuleDict | torch.nn.ParameterDict) and not child
            if child is None or is_empty or isinstance(child, _TRAINING_ONLY):
                continue
            if path not in self.unused:
                self._visit(child, path, tensors)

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

    def same(self, other: "Stamp") -> bool:
        return (
            self.glance.addresses == other.glance.addresses
            and all(
                getattr(self, part) == getattr(other, part)
                for part in ("names", "adapters", "modules", "config")
            )
            and _listed(self.frequencies) == _listed(other.frequencies)
            and self.glance.same_values(other.glance)
        )

    def identity(self, model: Any) -> dict[str, Any]:
        """JSON for `difference`. The model's tensors must be as they were when it was stamped."""
        unused = tuple(self.unused)
        digests = {
            name.replace(".base_layer.", "."): digest(value).hex()
            for name, value in stored_weights(model)
            if not f"{name}.".startswith(unused)
        }
        # Releases rename parameters, so `weights` knows each one only by its layer's number.
        numbered = {(*re.findall(r"\.(\d+)\.", name)[:1], value) for name, value in digests.items()}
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
        }


class Origin:
    """The model that fills a cache, as it was when the first token went in."""

    def __init__(self, model: Any) -> None:
        self.model = unwrapped(model)
        self._stamp: Stamp | None = None

    def __copy__(self) -> "Origin":
        copy = Origin(self.model)
        copy._stamp = self._stamp
        return copy

    def __deepcopy__(self, memo: dict[int, Any]) -> "Origin":
        return self.__copy__()

    def mark(self, stamp: Stamp | None = None) -> None:
        self._stamp = stamp or Stamp(self.model)

    def is_at(self, stamp: Stamp) -> bool:
        return self._stamp is None or self._stamp.same(stamp)

    def identity(self) -> dict[str, Any]:
        """Another adapter may have been chosen since, but the weights must be unchanged."""
        stamp = self._stamp or Stamp(self.model)
        now = self.model.state_dict(keep_vars=True)
        if not stamp.glance.same_values(Glance(now[name] for name in stamp.names if name in now)):
            raise ValueError(
                "the model's weights were cast or edited after this cache was filled, so a file "
                "could not say which model it belongs to; save before changing the model"
            )
        return stamp.identity(self.model)


def difference(saved: dict[str, Any], ours: dict[str, Any]) -> str | None:
    """What sets two identities apart, in words, or None."""
    same_release = saved["release"] == ours["release"]
    # Releases add and drop settings, and build the same model from other modules.
    theirs, mine = saved["config"], ours["config"]
    settings = theirs.keys() | mine.keys() if same_release else theirs.keys() & mine.keys()
    changed = sorted(name for name in settings if theirs.get(name) != mine.get(name))
    moved = saved["names"] == ours["names"] and saved["named_weights"] != ours["named_weights"]
    differences = {
        "another type": saved["type"] != ours["type"],
        f"dtype {saved['dtype']}, not {ours['dtype']}": saved["dtype"] != ours["dtype"],
        "other weights or adapters": saved["weights"] != ours["weights"] or moved,
        "adapters at another scale": saved["adapters"] != ours["adapters"],
        "another rotary embedding": not _close(saved["frequencies"], ours["frequencies"]),
        ", ".join(f"{name}={theirs.get(name)}" for name in changed): bool(changed),
        "other activations or constants": same_release and saved["modules"] != ours["modules"],
    }
    return next((what for what, applies in differences.items() if applies), None)


def version_1_difference(saved: dict[str, Any], model: Any) -> str | None:
    """Those files hold 64 samples of each matrix, in bfloat16, in any order."""
    samples = []
    for parameter in model.parameters():
        if parameter.dim() == 2 and not parameter.is_meta and parameter.numel():
            local = parameter.to_local() if hasattr(parameter, "to_local") else parameter
            if type(local.data) is not Tensor:
                return "weights that are not quantised"
            flat = local.detach().reshape(-1)
            sample = flat[:: len(flat) // _VERSION_1_SAMPLES + 1].cpu().bfloat16()
            samples.append(sample.view(torch.int16).contiguous().numpy().tobytes())
    weights = hashlib.sha256(b"".join(sorted(samples))).hexdigest()[:32]
    dtype = str(model.dtype).removeprefix("torch.")
    positions = _version_1_positions(getattr(text_config(model), "rope_parameters", None) or {})
    differences = {
        "another type": saved["type"] != model.config.model_type,
        f"dtype {saved['dtype']}, not {dtype}": saved["dtype"] != dtype,
        "other weights": saved["weights"] != weights,
        "another rotary embedding": saved["positions"] != positions,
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
        if _IDLE.search(str(name)) or (name == "max_position_embeddings" and not stretches):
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
