"""Tiny models of one shape, so that the tests in this folder compile each kernel once.

Another head size, number of query heads for a KV head, dtype, format or policy costs about 15 s
on a cold cache.
"""

from tests.hf.models import build

SPARSE = {"budget": 256, "resident": 256}  # selects and evicts from about 350 tokens on
SPARSE_FLAGS = "--kv-budget", 256, "--kv-resident", 256, "--dtype", "fp32"
PLAIN, HYBRID = "llama", "qwen3_5_text"
_LAYERS = {HYBRID: {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}}


def model_of(family=PLAIN, device="cuda", **changes):
    """In float32, with heads of 32 and two query heads for each KV head. It reads bytes."""
    settings = {"vocab_size": 257, "initializer_range": 0.25} | _LAYERS.get(family, {}) | changes
    return build(family, **settings).to(device)
