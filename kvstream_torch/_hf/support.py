"""Which models and layers can be streamed. The rest are refused by name."""

from copy import deepcopy
from typing import Any

import torch
from transformers import PreTrainedModel, cache_utils

from .._stream.latent import key_size
from .traits import adds_distance_bias, looped_layers

# Models with a trained indexer have this layer; transformers 5.17 does not.
COMPRESSED_LAYER = getattr(cache_utils, "DynamicCompressedLayer", None)


def text_config(model: Any) -> Any:
    if not hasattr(getattr(model, "config", None), "get_text_config"):
        raise ValueError(f"model must be a transformers model, not {type(model).__name__}")
    return model.config.get_text_config(decoder=True)


def refusal(model_type: str, reason: str, remedy: str = "use a transformers cache") -> ValueError:
    return ValueError(f"kvstream cannot serve {model_type}: {reason}; {remedy}")


def expands_first(model_type: str) -> ValueError:
    reason = "this transformers caches its keys expanded, and not as a latent"
    return refusal(model_type, reason, "upgrade transformers")


def latent_modules(model: Any) -> dict[int, Any]:
    """The attention modules that cache a latent, by their layer."""
    return {part.layer_idx: part for part in model.modules() if hasattr(part, "expand_kv")}


def latent_shape(module: Any) -> tuple[int, int]:
    """The size of its stored key, and of the latent in that."""
    return key_size(module.kv_lora_rank, module.qk_rope_head_dim), module.kv_lora_rank


def stock_layers(model: Any) -> list[Any]:
    """The layers that DynamicCache would use, once the model is known to be one that we serve."""
    config = text_config(model)
    # A setting that varies between layers is not an attribute of the whole config.
    settings = [vars(model.config), vars(config), *_layer_overrides(config)]

    def has(*names: str) -> bool:
        return any(each.get(name) for each in settings for name in names)

    latent = bool(latent_modules(model))
    if latent and has("index_topk") and not COMPRESSED_LAYER:
        raise expands_first(model.config.model_type)
    reasons = {
        "it is an encoder-decoder, or has cross-attention": has(
            "is_encoder_decoder", "add_cross_attention", "cross_attention_layers"
        ),
        "its latent attention is not transformers' own": has("kv_lora_rank") and not latent,
        "it uses ALiBi": has("alibi") or hasattr(model.base_model, "build_alibi_tensor"),
        "its attention is not causal": getattr(config, "is_causal", True) is False
        or getattr(config, "use_bidirectional_attention", None) in (True, "all"),
        "it does not use transformers' attention interface": (
            not _decoder(model, config)._can_set_attn_implementation()
        ),
        "its indexer does not select positions as Qwen4's does": has("index_topk_blocks")
        or (has("index_topk") and not latent),
        "it keeps its state in a cache class of its own": (
            hasattr(model, "_supports_default_dynamic_cache")
            and not model._supports_default_dynamic_cache()
        ),
    }
    for reason, applies in reasons.items():
        if applies:
            raise refusal(model.config.model_type, reason, "call it without a StreamingCache")
    layers = list(cache_utils.DynamicCache(config=config).layers)
    return layers + [deepcopy(layers[index]) for index in looped_layers(config)]


def _layer_overrides(config: Any) -> list[dict[str, Any]]:
    return list((config.to_dict().get("per_layer_config") or {}).values())


def _decoder(model: Any, config: Any) -> Any:
    """The innermost model of the text's config. A vision tower's attention is not our concern."""
    parts = [part for part in model.modules() if isinstance(part, PreTrainedModel)]
    return next((part for part in reversed(parts) if part.config is config), model)


def is_indexed(layer: Any, config: Any) -> bool:
    settings = [vars(config), *_layer_overrides(config)] if type(layer) is COMPRESSED_LAYER else []
    return any(each.get(name) for each in settings for name in ("indexer_budget", "index_topk"))


def is_hybrid(layer: Any, config: Any) -> bool:
    kind = cache_utils.LinearAttentionAndFullAttentionLayer
    return type(layer) is kind and not adds_distance_bias(config)


def is_streamed(layer: Any, config: Any) -> bool:
    plain = type(layer) is cache_utils.DynamicLayer
    return plain or is_indexed(layer, config) or is_hybrid(layer, config)


def head_shape(config: Any, layer: int) -> tuple[int, int]:
    """KV heads and head size, as far as the config knows; the first keys have the last word."""
    if per_layer := getattr(config, "per_layer_config", None):
        config = per_layer[layer]
    heads = config.num_attention_heads
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    return kv_heads, getattr(config, "head_dim", None) or config.hidden_size // heads


def tensor_parallel_rank(model: Any) -> int:
    if (mesh := getattr(model, "_device_mesh", None)) is None:
        return 0
    if "tp" in (mesh.mesh_dim_names or ()):
        return int(mesh.get_local_rank("tp"))
    return int(mesh.get_local_rank()) if mesh.ndim == 1 else 0


def is_recurrent(layer: Any) -> bool:
    return isinstance(layer, cache_utils.LinearAttentionCacheLayerMixin)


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
