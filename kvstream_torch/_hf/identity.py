"""Telling one model from another, by all that shapes its keys and values."""

import hashlib
import json
import math
import operator
import re
import warnings
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import transformers
from torch import Tensor

from .._base.files import StrPath
from .altered import why_altered
from .module_settings import (
    IDLE,
    derived_tensors,
    is_model_code,
    is_random,
    plain_attributes,
    same_summaries,
    summary,
)
from .support import text_config
from .weights import digests, plain_parts, weight_digests

_TRAINING_ONLY = (torch.nn.Dropout, torch.nn.Identity)
_SETTINGS = "adapters", "modules", "config", "attributes", "buffers", "frequencies", "has_dropout"
# Models that nobody edits, each with its weights' digests once they have been needed.
_unchanging: "weakref.WeakKeyDictionary[Any, dict[str, str]]" = weakref.WeakKeyDictionary()


def unwrapped(model: Any) -> Any:
    """The transformers model inside the wrappers of PEFT and torch.compile."""
    text_config(model)
    inner = (part for part in model.modules() if isinstance(part, transformers.PreTrainedModel))
    return next(inner, model)


def mark_unchanging(model: Any) -> None:
    """A promise, from whoever owns the model, that nobody edits or hooks it from now on. Its
    weights are then read at most once."""
    _unchanging.setdefault(unwrapped(model), {})


class ModelState:
    """A model at one moment. It reads all the weights, as decoding one token does, since torch does
    not count edits through `.data` or in inference mode."""

    def __init__(self, model: Any, trust_hooks: bool = False) -> None:
        self.trust_hooks = trust_hooks or model in _unchanging
        self.altered = why_altered(model, self.trust_hooks)
        weights = None if model in _unchanging else weight_digests(model)  # this may move some
        self.unused: set[str] = set()  # name prefixes of adapters that are off
        self.adapters: list[Any] = []  # each adapted layer's scales
        self.modules: list[Any] = []  # kinds of activation and the like, and constants such as eps
        self.adapters_vary = False  # PEFT is choosing them by row or by token, for this call only
        self.attributes: dict[str, list[Any]] = defaultdict(list)  # by kind of module, and name
        self.training: bool = model.training
        self.has_dropout = False  # so that no two passes give the same keys
        self.addresses: list[int] = []  # of the tensors in use, which a CUDA graph holds
        self.dtype = str(model.dtype).removeprefix("torch.")
        self.config = _settings(model.config.to_dict())
        modules = list(self._visit(model, model, ""))
        self.frequencies = _listed(t for module in modules for t in _rotary_frequencies(module))
        self.buffers = _summaries(
            each for module in modules for each in derived_tensors(module, model)
        )
        self._identity: dict[str, Any] | None = None
        self._weights = None if weights is None else self._in_use(weights)

    def _visit(self, model: Any, module: Any, prefix: str) -> Iterator[Any]:
        """Takes note of the modules in use, and yields them."""
        yield module
        own = vars(module)
        tensors = [*own["_parameters"].values(), *own["_buffers"].values()]
        self.addresses += [part.data_ptr() for part in plain_parts(tensors) if not part.is_meta]
        constants = {k: v for k, v in own.items() if type(v) is float and not IDLE.search(k)}
        if constants or not (own["_modules"] or own["_parameters"] or own["_buffers"]):
            self.modules.append([type(module).__name__, constants])
        if is_model_code(module, model):
            for name, value in plain_attributes(module):
                self.attributes[f"{type(module).__name__}.{name}"].append(value)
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
                yield from self._visit(model, child, path)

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
        self.adapters_vary |= any(map(_is_pefts, layer._forward_pre_hooks.values()))

    def _in_use(self, weights: dict[str, str]) -> dict[str, str]:
        unused = tuple(self.unused)
        return {
            name.replace(".base_layer.", "."): value
            for name, value in weights.items()
            if not f"{name}.".startswith(unused)
        }

    def makes_keys_as(self, other: "ModelState") -> bool:
        """As far as weights and settings show."""
        return self._weights == other._weights and all(
            getattr(self, part) == getattr(other, part) for part in _SETTINGS
        )

    def same(self, other: "ModelState") -> bool:
        """With its tensors in the same places too."""
        return self.addresses == other.addresses and self.makes_keys_as(other)

    def has_weights_of(self, model: Any) -> bool:
        """Whether the weights that were in use are unchanged, whichever are in use now."""
        if self._weights is None:
            return True
        return self._weights.items() <= self._in_use(weight_digests(model)).items()

    def identity(self, model: Any) -> dict[str, Any]:
        """JSON for `difference`. Do not change it."""
        self._identity = self._identity or self._described(model)
        return self._identity

    def _described(self, model: Any) -> dict[str, Any]:
        if (weights := self._weights) is None:
            _unchanging[model] = _unchanging.get(model) or weight_digests(model)
            weights = self._in_use(_unchanging[model])
        # Releases rename parameters, so `weights` knows each one only by its layer's number.
        numbered = {(*re.findall(r"\.(\d+)\.", name)[:1], value) for name, value in weights.items()}
        return {
            "name": str(model.config.name_or_path),
            "type": model.config.model_type,
            "dtype": self.dtype,
            "release": transformers.__version__,
            "weights": _hashed(sorted(numbered)),
            "names": _hashed(sorted(weights)),
            "named_weights": _hashed(sorted(weights.items())),
            "adapters": _hashed(self.adapters),
            "modules": _hashed(self.modules),
            "frequencies": self.frequencies,
            "config": self.config,
            "attributes": {name: _hashed(values)[:12] for name, values in self.attributes.items()},
            "buffers": self.buffers,
            "dropout": self.has_dropout,
        }


class Origin:
    """The model that fills a cache, as it was when the first token went in."""

    def __init__(self, model: Any, trust_hooks: bool = False) -> None:
        self.model, self.trust_hooks = unwrapped(model), trust_hooks
        self._state: ModelState | None = None
        self._altered: str | None = None  # during any pass since

    def __copy__(self) -> "Origin":
        copy = Origin(self.model, self.trust_hooks)
        copy._state, copy._altered = self._state, self._altered
        return copy

    def __deepcopy__(self, memo: dict[int, Any]) -> "Origin":
        return self.__copy__()

    def mark(self, state: ModelState | None = None) -> None:
        self._state = state or ModelState(self.model, self.trust_hooks)
        self._altered = self._state.altered

    def note_pass(self) -> None:
        """A hook may come and go between a cache's first pass and its last."""
        trusted = self.trust_hooks or (self._state is not None and self._state.trust_hooks)
        self._altered = self._altered or why_altered(self.model, trusted)

    def note_generation(self) -> None:
        """So may an edit, or another adapter. Seeing those costs too much for every pass."""
        if self._state and not self._state.makes_keys_as(ModelState(self.model, True)):
            self._altered = self._altered or "the model's weights or settings changed midway"

    def is_at(self, state: ModelState) -> bool:
        """Whether the model in that state would make the keys that the cache holds."""
        if state.altered or (self._altered and not state.trust_hooks):
            return False
        return self._state is None or self._state.makes_keys_as(state)

    def is_current(self) -> bool:
        state = ModelState(self.model, self.trust_hooks)
        if reason := state.altered or self._altered:
            warnings.warn(f"no prefix is kept: {_unknown_keys(reason)}", stacklevel=3)
        return self.is_at(state)

    def check_is_at(self, state: ModelState) -> None:
        if self.is_at(state):
            return
        if reason := state.altered or self._altered:
            raise ValueError(f"this cache cannot be reused: {_unknown_keys(reason)}")
        raise ValueError("another model or adapter filled this cache; prefill it again")

    def identity(self) -> dict[str, Any]:
        """Another adapter may have been chosen since, but the weights must be unchanged."""
        if self._state and not self._state.has_weights_of(self.model):
            raise ValueError(
                "the model's weights were cast or edited after this cache was filled, so a file "
                "could not say which model it belongs to; save before changing the model"
            )
        identity = (self._state or ModelState(self.model)).identity(self.model)
        return identity | ({"altered": self._altered} if self._altered else {})


def check_unaltered(saved: dict[str, Any], state: ModelState, path: StrPath) -> None:
    """A file cannot show that a user's code does today what it did then."""
    if (reason := state.altered or saved.get("altered")) and not state.trust_hooks:
        raise ValueError(f"cannot load {path}: {_unknown_keys(reason)}")


def _unknown_keys(reason: str) -> str:
    return (
        f"now or while the cache was filled, {reason}, so the model may make other keys than it "
        "holds; prefill again, or pass trust_hooks=True if you know that it makes the same"
    )


def difference(saved: dict[str, Any], ours: dict[str, Any]) -> str | None:
    """What sets two identities apart, in words, or None."""
    same_release = saved["release"] == ours["release"]
    # Releases add and drop settings, and build the same model from other modules.
    theirs, mine = saved["config"], ours["config"]
    settings = theirs.keys() | mine.keys() if same_release else theirs.keys() & mine.keys()
    changed = sorted(name for name in settings if theirs.get(name) != mine.get(name))
    moved = saved["names"] == ours["names"] and saved["named_weights"] != ours["named_weights"]
    setting = same_release and _settings_difference(saved, ours)
    differences = {
        "another type": saved["type"] != ours["type"],
        f"dtype {saved['dtype']}, not {ours['dtype']}": saved["dtype"] != ours["dtype"],
        "other weights or adapters": saved["weights"] != ours["weights"] or moved,
        "adapters at another scale": saved["adapters"] != ours["adapters"],
        "another rotary embedding": not _close(saved["frequencies"], ours["frequencies"]),
        ", ".join(f"{name}={theirs.get(name)}" for name in changed): bool(changed),
        "other activations or constants": same_release and saved["modules"] != ours["modules"],
        f"another {setting}": bool(setting),
        "dropout on, in train mode": saved["dropout"] and not ours["dropout"],
    }
    return next((what for what, applies in differences.items() if applies), None)


def _settings_difference(saved: dict[str, Any], ours: dict[str, Any]) -> str | None:
    """A plain attribute or a derived buffer that both have, with other values. One that only one
    has may have been set on first use."""
    for part, same in (("attributes", operator.eq), ("buffers", same_summaries)):
        for name, value in saved[part].items():
            if name in ours[part] and not same(value, ours[part][name]):
                return name.split()[0]
    return None


def _is_pefts(hook: Any) -> bool:
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("peft.")


def _summaries(named: Iterable[tuple[str, Tensor]]) -> dict[str, list[list[float]]]:
    """By name, shape and dtype, so that a table which has grown or been cast is not compared."""
    named = list(named)
    known: dict[str, list[float]] = {}  # each layer may hold the same table
    summaries = defaultdict(list)
    for (name, tensor), digest in zip(named, digests(t for _, t in named), strict=True):
        known[digest] = known.get(digest) or summary(tensor)
        summaries[f"{name} {list(tensor.shape)} {tensor.dtype}"].append(known[digest])
    return dict(summaries)


def _rotary_frequencies(module: Any) -> list[Tensor]:
    """They are in no checkpoint, and a cast rounds them. Where they follow the length of the
    input, the original ones stand for them."""
    buffers = module._buffers
    names = sorted(name for name in buffers if name.endswith("inv_freq") and "original" not in name)
    if names and re.search("dynamic|longrope", str(getattr(module, "rope_type", ""))):
        names = sorted(name for name in buffers if name.endswith("original_inv_freq"))
    return [buffers[name] for name in names if not buffers[name].is_meta]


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
