"""Builds any causal language model of transformers, tiny and random, from its default config."""

import re

import torch
import transformers

WIDTH, HEADS, DEPTH, VOCABULARY = 64, 4, 4, 128
_MOST_PARAMETERS = 40_000_000
_DEFAULT = object()  # leave the setting to the config's own rules

# The first pattern that matches a setting's whole name gives its value.
_RULES = [
    (r"vocab_size(_per_layer_input)?", VOCABULARY),
    (r"max_(position_embeddings|seq_len|target_positions)|n_positions", 1024),
    (r"(sliding_window|attention_window|window|attention_chunk)(_size)?", 24),
    (r"(mamba_)?n_groups?|num_expert_group|topk_group", 1),
    (r"\w*(key_value|kv|kv_n|num_key)_heads", 2),
    (r"num_experts_per_tok(en)?|moe_(top_?)?k|top_k_experts", 2),
    (r"(swa_)?(num_|\w+coder_)?attention_heads|n_heads?|(linear_)?num_(value_)?heads", HEADS),
    (r"(moe_)?num_(local_)?experts|n_routed_experts", 4),
    (r"qk_\w+_head_dim|rotary_dim|hidden_size_per_layer_input|hc_lowrank|laurel_rank", 8),
    (r"(global|index|indexer)_head_dim|\w+_lora_rank", 32),
    (r"\w*head_dim|d_head|dim_head|kv_channels|mamba_d_state|(ssm_)?state_size", 16),
    (r"(moe|shared|expert)_\w*(intermediate|hidden)_size", 32),
    (r"((attention|ffn|out)_)?hidden_size(_global)?|d_model|n_embe?d|lru_width", WIDTH),
    (r"(emb|embedding|word_embed_proj|projection)_dim|((in|out)put_)?embedding_size", WIDTH),
    (r"(dense_)?intermediate_size(_mlp)?|\w*ffn_dim|[nd]_inner|d(im)?_?ff|mlp_dim", WIDTH),
    (r"feed_forward_size|adapter_(in_dim|out_dim|input_size)", WIDTH),
]
_DEPTHS = re.compile(r"(num_hidden|num|n|decoder|encoder)_layers?|depth")
_UNSET_TOO = re.compile(r"head_dim|num_key_value_heads|(num|n_routed)_experts|num_experts_per_tok")
_SLIDING = {"layer_types": ["sliding_attention", "full_attention"] * 2}
_MAMBA = {"use_mamba_kernels": False, "mamba_n_heads": 4, "mamba_chunk_size": 32, "chunk_size": 32}
_INDEXER = {"indexer_n_heads": 8, "indexer_budget": 64, "head_dim": 32}
# A latent is expanded for every head, and its config works out the head's sizes from their parts.
_LATENT = {"num_key_value_heads": HEADS, "head_dim": 8, "qk_head_dim": _DEFAULT}
_LATENT |= {"index_topk": 64, "index_n_heads": 8, "zero_expert_num": 2}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
# By a pattern of the model's type: what the rules miss, or what brings out its mechanism.
_EXCEPTIONS = {
    r"mistral|ministral": {"sliding_window": None, "layer_types": _DEFAULT},
    r"gemma(3n|4|4_unified)(_text)?": _SLIDING | {"num_kv_shared_layers": 2},
    r"qwen4(_moe)?(_text)?": _INDEXER,
    r"qwen4_exp(_text)?": _INDEXER
    | {"indexer_kv_heads": 1, "indexer_head_dim": 32, "indexer_compress_ratio": 4},
    r"mimo_v2_flash": {"head_dim": 24},  # longer than its values
    r"lfm2(_moe)?": {"layer_types": ["conv", "full_attention"] * 2},
    r"bamba": _MAMBA | {"attn_layer_indices": [1, 3]},
    r"jamba": _MAMBA | {"attn_layer_period": 2, "attn_layer_offset": 1},
    r"granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention"] * 2},
    r"falcon_h1": _MAMBA | {"mamba_d_ssm": 64},
    r"nemotron_h": _MAMBA | {"mamba_num_heads": 4},
    r"mamba2": {"num_heads": 8, "chunk_size": 32},
    r"zamba2?": _MAMBA
    | dict.fromkeys(("attention_hidden_size", "attention_head_dim"), _DEFAULT)
    | {"layers_block_type": ["mamba", "hybrid"] * 2},
    r"zaya": {"num_experts_per_tok": 1},
    r"dots1": {"n_shared_experts": 1},
    r"dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    r"xmod": {"default_language": "en_XX"},
    r"dory": {"n_input_layers": 1, "n_output_layers": 1, "n_recurrent_layers": 2}
    | {"layer_types": _DEFAULT},
    r"cohere_compass_text": {
        "rope_parameters": {"full_attention": _ROPE | {"mrope_section": [2, 3, 3]}}
    },
}


def outline(config):
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config)


def tiny_model(model_type, depth=DEPTH, attention=None):
    """A depth of None keeps every layer, for configs whose settings name layers by number."""
    kind = transformers.CONFIG_MAPPING[model_type]
    exceptions = {}
    for pattern, settings in _EXCEPTIONS.items():
        exceptions |= settings if re.fullmatch(pattern, model_type) else {}
    settings = _shrink(kind(), depth, exceptions)
    if outline(kind(**settings)).num_parameters() > _MOST_PARAMETERS:
        raise ValueError("it stays large")
    chosen = {"attn_implementation": attention} if attention else {}
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(
            kind(**settings), dtype=torch.float32, **chosen
        )
        for name, weight in model.named_parameters():
            # A gate or a bias of zero would switch off what it guards.
            if weight.is_floating_point() and not (weight.any() and weight.isfinite().all()):
                weight.normal_(0, 0.1)
            if name.endswith("sinks"):
                weight.normal_(3)
    return model.eval()


def _shrink(config, depth, exceptions):
    defaults = config.to_dict()
    depths = [n for name, n in defaults.items() if _DEPTHS.fullmatch(name) and type(n) is int]
    by_layer = {
        name: value
        for name, value in defaults.items()
        if isinstance(value, list | tuple) and depths and len(value) == depths[0]
    }
    layers = _layers_to_keep(by_layer, depths[0], depth) if depths else []
    settings = {}
    for name, value in defaults.items():
        if name in config.sub_configs and hasattr(part := getattr(config, name), "model_type"):
            inner = (depth, exceptions) if name == "text_config" else (1, {})
            settings[name] = _shrink(part, *inner) | {"model_type": part.model_type}
        elif name in by_layer:
            size = _size(name.removesuffix("_per_layer"))
            settings[name] = [size or value[layer] for layer in layers]
        elif _DEPTHS.fullmatch(name) and type(value) is int:
            settings[name] = len(layers)
        elif (small := _small(name, value)) is not None:
            settings[name] = small
    if "kv_lora_rank" in defaults:
        settings |= {name: value for name, value in _LATENT.items() if name in defaults}
    if "text_config" not in settings:
        settings |= {name: value for name, value in exceptions.items() if name in defaults}
        settings |= {name: value for name, value in exceptions.items() if name == "head_dim"}
    return {name: value for name, value in settings.items() if value is not _DEFAULT}


def _layers_to_keep(by_layer, count, depth):
    """The first layer of each kind and the last layer, then the earliest others."""
    marks = [values for name, values in by_layer.items() if re.search("type|rope_layers", name)]
    kinds = [repr([values[layer] for values in marks]) for layer in range(count)]
    needed = {kinds.index(kind) for kind in kinds} | ({count - 1} if count else set())
    others = [layer for layer in range(count) if layer not in needed]
    return sorted([*needed, *others[: max((depth or count) - len(needed), 0)]])


def _size(name):
    return next((size for pattern, size in _RULES if re.fullmatch(pattern, name)), None)


def _small(name, value):
    if re.search(r"_token_(id|index)$", name) and value is not None:
        return {"pad": 0, "bos": 1, "eos": 2}.get(name[:3], VOCABULARY - 1)
    if (type(value) is int and value > 0) or (value is None and _UNSET_TOO.fullmatch(name)):
        return 0 if name == "num_kv_shared_layers" else _size(name)
    fixed = {"initializer_range": 0.12, "init_std": 0.12, "is_decoder": True, "use_cache": True}
    return fixed.get(name)
