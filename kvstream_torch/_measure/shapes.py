"""The sizes of well-known models, from which the benchmark builds Llama-style decoders."""

from typing import NamedTuple


class ModelShape(NamedTuple):
    """The field names are LlamaConfig's."""

    num_hidden_layers: int
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    vocab_size: int
    tie_word_embeddings: bool


SHAPES = {
    "granite-4.0-350m": ModelShape(28, 1024, 2048, 16, 4, 64, 100352, True),
    "smollm2-135m": ModelShape(30, 576, 1536, 9, 3, 64, 49152, True),
    "llama-3.2-1b": ModelShape(16, 2048, 8192, 32, 8, 64, 128256, True),
    "llama-3.1-8b": ModelShape(32, 4096, 14336, 32, 8, 128, 128256, False),
}
