"""Which models and layers can be streamed. The rest are refused by name."""

from typing import Any

from transformers import cache_utils

# Models with a trained indexer have this layer; transformers 5.17 does not.
COMPRESSED_LAYER = getattr(cache_utils, "DynamicCompressedLayer", None)


def text_config(model: Any) -> Any:
    if not hasattr(getattr(model, "config", None), "get_text_config"):
        raise ValueError(f"model must be a transformers model, not {type(model).__name__}")
    return model.config.get_text_config(decoder=True)


def refusal(model_type: str, reason: str) -> ValueError:
    return ValueError(f"kvstream cannot serve {model_type}: {reason}; use a transformers cache")


def stock_layers(model: Any) -> list[Any]:
    """The layers that DynamicCache would use, once the model is known to be one that we serve."""
    config = text_config(model)

    def has(*names: str) -> bool:
        return any(getattr(c, name, None) for c in (config, model.config) for name in names)

    reasons = {
        "it is an encoder-decoder, or has cross-attention": has(
            "is_encoder_decoder", "add_cross_attention", "cross_attention_layers"
        ),
        "it caches a latent (multi-head latent attention), not keys and values": has(
            "kv_lora_rank"
        ),
        "it uses ALiBi": has("alibi") or hasattr(model.base_model, "build_alibi_tensor"),
        "its attention is not causal": getattr(config, "is_causal", True) is False
        or getattr(config, "use_bidirectional_attention", None) in (True, "all"),
        "it does not use transformers' attention interface": (
            not model._can_set_attn_implementation()
        ),
        "its indexer does not select positions as Qwen4's does": has(
            "index_topk", "index_topk_blocks"
        ),
    }
    for reason, applies in reasons.items():
        if applies:
            raise refusal(model.config.model_type, reason)
    return list(cache_utils.DynamicCache(config=config).layers)


def is_indexed(layer: Any, config: Any) -> bool:
    return type(layer) is COMPRESSED_LAYER and bool(getattr(config, "indexer_budget", None))


def is_streamed(layer: Any, config: Any) -> bool:
    return type(layer) is cache_utils.DynamicLayer or is_indexed(layer, config)


def head_shape(config: Any, layer: int) -> tuple[int, int]:
    """KV heads and head size, as far as the config knows; the first keys have the last word."""
    if per_layer := getattr(config, "per_layer_config", None):
        config = per_layer[layer]
    heads = config.num_attention_heads
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    return kv_heads, getattr(config, "head_dim", None) or config.hidden_size // heads
