"""Tiny random models, with weights large enough that wrong attention shows in the logits."""

import copy
from functools import cache

import pytest
import torch
import transformers

from kvstream_torch import StreamingCache
from kvstream_torch._hf.support import COMPRESSED_LAYER

VOCABULARY = 96
EXACT = {"format": "fp16", "budget": None, "resident": 64}
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 4096,
    "initializer_range": 0.12,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
_SLIDING = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
_LINEAR = {
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "num_hidden_layers": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
_INDEXED = _LINEAR | {
    "hc_lowrank": 8,
    "indexer_n_heads": 8,
    "indexer_head_dim": 32,
    "indexer_budget": 64,
}
_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}
_LATENT = {  # the latent does not fill a block of the quantiser
    "kv_lora_rank": 48,
    "q_lora_rank": 32,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "num_key_value_heads": 4,
    "head_dim": ...,
    "n_routed_experts": 2,
    "num_experts_per_tok": 2,
}
FAMILIES = {
    "llama": {},
    "qwen2": {},
    "qwen3": {},
    "mistral": {"sliding_window": None},
    "mixtral": _EXPERTS,
    "phi3": {},
    "gpt2": {"head_dim": ..., "num_key_value_heads": ..., "scale_attn_by_inverse_layer_idx": True},
    "granitemoehybrid": {
        "layer_types": ["attention"] * 2,
        "num_local_experts": 0,
        "shared_intermediate_size": 64,
        "mamba_n_heads": 4,
        "position_embedding_type": "rope",
        "attention_multiplier": 0.2,
    },
    "gemma2": _SLIDING | {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 16},
    "gemma3_text": _SLIDING | {"query_pre_attn_scalar": 16},
    "gemma4_text": {
        "sliding_window": 24,
        "layer_types": _SLIDING["layer_types"] * 2,
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "global_head_dim": 64,
        "vocab_size_per_layer_input": VOCABULARY,
        "hidden_size_per_layer_input": 8,
    },
    "gpt_oss": _SLIDING | _EXPERTS,
    "qwen3_5_text": _LINEAR,
    "lfm2": {"layer_types": ["conv", "full_attention"], "head_dim": ...},
    "deepseek_v3": _LATENT,
    "glm_moe_dsa": _LATENT
    | {"index_topk": 64, "index_n_heads": 8, "index_head_dim": 32}
    | {"indexer_types": ["full", "shared"]},
    "qwen4_text": _INDEXED,
    "qwen4_moe_text": _INDEXED
    | {"num_experts": 2, "num_experts_per_tok": 2}
    | {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
}


def build(family, seed=0, attention="sdpa", **changes):
    """In `changes`, ... leaves a setting at the family's default."""
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {family}")
    if family == "glm_moe_dsa" and not COMPRESSED_LAYER:
        pytest.skip(f"transformers {transformers.__version__} does not cache {family}'s latent")
    given = _COMMON | FAMILIES.get(family, {}) | changes
    settings = {name: value for name, value in given.items() if value is not ...}
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(settings))
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
        for name, parameter in model.named_parameters():
            if name.endswith("sinks"):
                parameter.data.normal_(4)
            elif name.endswith("k_proj.bias"):
                parameter.data.normal_()
    return model.eval()


@cache
def tiny(family="llama"):
    """Shared between tests, which must leave it as it was."""
    return build(family, attention="eager" if family in ("gpt_oss", "gemma2") else "sdpa")


def _seeing(family, text, vision, **tokens):
    config = transformers.AutoConfig.for_model(
        family, text_config=_COMMON | text, vision_config=vision, **tokens
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = transformers.AutoModelForImageTextToText.from_config(config)
        for parameter in model.parameters():
            if parameter.dim() == 2 and not parameter.any():  # Gemma's projection of images
                parameter.data.normal_(0, 0.12)
    return model.eval()


def gemma3():
    """An image of 32 x 32 pixels takes 16 tokens, whose id is 90."""
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 8}
    return _seeing("gemma3", _SLIDING, vision, mm_tokens_per_image=16, image_token_index=90)


def qwen_vl():
    """Four patches of 96 numbers take one token, whose id is 90, between 92 and 93."""
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 64, "num_heads": 2, "patch_size": 4}
    tokens = {"image_token_id": 90, "video_token_id": 91, "vision_start_token_id": 92}
    return _seeing(
        "qwen2_vl",
        {"rope_parameters": rope, "head_dim": 16},
        vision,
        **tokens,
        vision_end_token_id=93,
    )


def stock(model):
    return transformers.DynamicCache(config=model.config)


def both(model, use):
    """What `use` gives with our cache, exact, and with transformers' own."""
    return use(StreamingCache(model, **EXACT)), use(stock(model))


def prompt(tokens, batch=1):
    return torch.randint(2, VOCABULARY, (batch, tokens))


def logits(model, cache, ids, sizes=1):
    """Feeds ids in calls of the given size or sizes."""
    calls = [model(chunk, past_key_values=cache, use_cache=True) for chunk in ids.split(sizes, 1)]
    return torch.cat([call.logits for call in calls], 1)


def generate(model, cache, ids, tokens=12, **options):
    options = {"do_sample": False, "attention_mask": (ids != 0).long()} | options
    return model.generate(input_ids=ids, past_key_values=cache, max_new_tokens=tokens, **options)


def generated_logits(model, cache, ids, tokens=4, **options):
    """[tokens, batch, vocabulary]. The tokens are fixed, so rounding cannot part two runs."""
    options |= {"output_logits": True, "return_dict_in_generate": True}
    options["prefix_allowed_tokens_fn"] = lambda row, held: [2 + len(held) % 80]
    return torch.stack(generate(model, cache, ids, tokens, **options).logits)
