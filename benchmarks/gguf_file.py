"""Writes a dense Granite 4 checkpoint as a GGUF file, so that llama.cpp runs the same weights.

Usage: python -m benchmarks.gguf_file OUT.gguf [--model NAME] [--type F32|F16|BF16|Q8_0]
It needs the gguf package. Packaged builds of llama.cpp come without its own converter.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from kvstream_torch._cli.flags.common import DEFAULT_MODEL

TYPES = ("F32", "F16", "BF16", "Q8_0")


def write_gguf(path: Path, model: Any, tokenizer: Any, kind: str) -> None:
    config = model.config
    if config.model_type != "granitemoehybrid" or config.num_local_experts:
        raise ValueError(f"only a dense Granite 4 can be written, not {config.name_or_path}")
    writer = gguf.GGUFWriter(path, "granite")
    _describe_model(writer, config)
    _describe_tokenizer(writer, tokenizer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GRANITE, config.num_hidden_layers)
    for name, weight in _weights(model):
        own = gguf.GGMLQuantizationType[kind if weight.dim() == 2 else "F32"]
        name = names.get_name(name, try_suffixes=(".weight",))
        writer.add_tensor(name, gguf.quantize(weight.float().numpy(), own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _describe_model(writer: Any, config: Any) -> None:
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.shared_intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_rope_dimension_count(config.hidden_size // config.num_attention_heads)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_attention_scale(config.attention_multiplier)
    writer.add_embedding_scale(config.embedding_multiplier)
    writer.add_residual_scale(config.residual_multiplier)
    writer.add_logit_scale(config.logits_scaling)


def _describe_tokenizer(writer: Any, tokenizer: Any) -> None:
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    kinds = [gguf.TokenType.NORMAL] * len(tokens)
    for index, added in tokenizer.added_tokens_decoder.items():
        kinds[index] = gguf.TokenType.CONTROL if added.special else gguf.TokenType.USER_DEFINED
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("dbrx")  # llama.cpp's name for this way of splitting words
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template)


def _weights(model: Any) -> Iterator[tuple[str, Tensor]]:
    """Under Llama's names, and with each pair of rotated channels side by side."""
    head_dim = model.config.hidden_size // model.config.num_attention_heads
    for name, parameter in model.named_parameters():
        weight = parameter.detach()
        if "q_proj" in name or "k_proj" in name:
            yield name, weight.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)
        elif "input_linear" in name:
            for part, half in zip(("gate", "up"), weight.chunk(2), strict=True):
                yield name.replace("shared_mlp.input_linear", f"mlp.{part}_proj"), half
        else:
            yield name.replace("shared_mlp.output_linear", "mlp.down_proj"), weight


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--type", choices=TYPES, default="BF16")
    args = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
    write_gguf(args.out, model, AutoTokenizer.from_pretrained(args.model), args.type)


if __name__ == "__main__":
    main()
