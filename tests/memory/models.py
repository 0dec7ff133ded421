"""The published sizes of well-known models."""

from copy import deepcopy

import transformers

from kvstream_torch._measure.shapes import SHAPES

FOUR_BITS = {"quant_method": "bitsandbytes", "load_in_4bit": True}

LLAMA_8B = transformers.LlamaConfig(
    **SHAPES["llama-3.1-8b"]._asdict(), max_position_embeddings=2**20, dtype="bfloat16"
)
GEMMA_27B_SIZES = {
    "hidden_size": 5376,
    "intermediate_size": 21504,
    "num_hidden_layers": 62,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "head_dim": 128,
    "sliding_window": 1024,
    "max_position_embeddings": 2**17,
}
GEMMA_27B = transformers.Gemma3TextConfig(**GEMMA_27B_SIZES, quantization_config=FOUR_BITS)
QWEN_9B = transformers.Qwen3_5TextConfig(max_position_embeddings=2**18)  # the class's own sizes
QWEN_27B = transformers.Qwen3_5TextConfig(
    hidden_size=5120,
    intermediate_size=17408,
    num_hidden_layers=64,
    num_attention_heads=24,
    linear_num_value_heads=48,
    max_position_embeddings=2**18,
    quantization_config=FOUR_BITS,
)


def quantised(config, settings):
    config = deepcopy(config)
    config.quantization_config = settings
    return config
