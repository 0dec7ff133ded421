"""How models depart from a plain decoder. The rest of the package asks here, and names no model.

| Trait | Models |
|---|---|
| `rotary_changes` | LongRoPE (Phi-3, PhiMoE) and dynamic NTK |
| `restarts_past` | Phi-3 |
| `why_not_in_chunks` | Mamba-1 (Jamba, Zamba), RecurrentGemma, Moshi |
| not `cache_holds_all_state` | RecurrentGemma |
| `takes_images`, `has_offsets` | any model with a vision tower; Qwen-VL and its like |
| `looped_layers` | Dory |
| `adds_distance_bias` | Inkling |
| `Handle.repeat`, which needs no asking | JetMoE |
"""

import inspect
import sys
import warnings
from dataclasses import dataclass
from functools import cache as memoised
from types import ModuleType
from typing import Any, Self

from transformers import GenerationMixin

from .rotary import RotaryChange, regime_at, rotary_changes

CACHE_KEYWORDS = ("cache", "past_key_values", "cache_params")
_MAMBA_1_TYPES = ("falcon_mamba", "jamba", "mamba", "zamba")


@dataclass(frozen=True)
class Traits:
    model_type: str
    cache_keyword: str  # transformers is renaming it, and a model ignores the name that it lacks
    arguments: frozenset[str]  # of `forward`
    rotary_changes: tuple[RotaryChange, ...]
    restarts_past: int  # the length past which `generate` reads everything again, or 0
    why_not_in_chunks: str | None  # why it can continue from its cache only token by token
    cache_holds_all_state: bool
    takes_images: bool
    has_offsets: bool  # an image shifts the positions that follow it

    @classmethod
    def of(cls, model: Any) -> Self:
        """`model` is the transformers model itself, without wrappers."""
        config, stock = model.config, GenerationMixin.prepare_inputs_for_generation
        restarts = getattr(type(model), "prepare_inputs_for_generation", stock) is not stock
        return cls(
            model_type=config.model_type,
            cache_keyword=keyword_of(type(model)) or "past_key_values",
            arguments=arguments_of(type(model)),
            rotary_changes=rotary_changes(model),
            restarts_past=getattr(config, "original_max_position_embeddings", 0) if restarts else 0,
            why_not_in_chunks=_why_not_in_chunks(model),
            cache_holds_all_state=not hasattr(model.base_model, "_setup_cache"),
            takes_images=config.get_text_config(decoder=True) is not config,
            has_offsets=offset_holder(model) is not None,
        )

    def regime(self, total: int) -> str:
        """Names the rotation of a prompt of `total` tokens. Keys hold only under the same name."""
        return regime_at(self.rotary_changes, total)


def arguments_of(kind: Any) -> frozenset[str]:
    return _parameters(kind.forward)


@memoised
def _parameters(function: Any) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def keyword_of(kind: type) -> str | None:
    return next((name for name in CACHE_KEYWORDS if name in arguments_of(kind)), None)


def offset_holder(model: Any) -> Any:
    """The module that records how far images have moved the text's positions, or None."""
    return next((part for part in (model, model.base_model) if "rope_deltas" in vars(part)), None)


def looped_layers(config: Any) -> list[int]:
    """The layers that run again, once for each further run. Each run has a cache layer."""
    if getattr(config, "recurrent_kv_cache_mode", None) != "per_loop":
        return []
    first = config.n_input_layers
    return [*range(first, first + config.n_recurrent_layers)] * (config.n_recurrent_loops - 1)


def adds_distance_bias(config: Any) -> bool:
    return hasattr(config, "rel_extent")


def files_defining(name: str, model: Any) -> set[ModuleType]:
    """Of the Python modules that the model's parts come from, those that have this name."""
    files = {sys.modules.get(kind.__module__) for kind in set(map(type, model.modules()))}
    return {file for file in files if file and hasattr(file, name)}


def _why_not_in_chunks(model: Any) -> str | None:
    """In transformers, these get a call of several tokens after others wrong, with any cache, and
    say nothing. So Mamba-1 is known by three signs, of which any is enough."""
    if model.config.model_type == "recurrent_gemma":
        return "its convolutions forget their state in a call of several tokens"
    if model.config.model_type == "moshi":
        return "without padding it makes no causal mask, which a later chunk needs"
    parts = model.modules()
    scans = bool(files_defining("mamba_selective_scan", model))
    shaped = any("A_log" in part._parameters and "x_proj" in part._modules for part in parts)
    if not (scans or shaped or model.config.model_type in _MAMBA_1_TYPES):
        return None
    if not scans:
        warnings.warn(
            f"{model.config.model_type} has Mamba-1 layers, but not the mamba_selective_scan that "
            "kvstream knows; to be safe its prompts are read in one call. Upgrade kvstream-torch",
            stacklevel=2,
        )
    return "its Mamba-1 layers forget their state in a call of several tokens"
