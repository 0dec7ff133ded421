"""The sweep of all architectures, on one model of each mechanism that test_families lacks."""

import pytest
import transformers

from kvstream_torch._hf import attention
from tests.programs import sweep

VERDICTS = {
    "olmo3": sweep.SOME,  # its layers pass use_cache=False of their own accord
    "falcon_h1": sweep.EVERY,  # a recurrent state and attention in one layer
    "jetmoe": sweep.EVERY,  # repeats its KV heads
    "mimo_v2_flash": sweep.SOME,  # values shorter than keys
    "bigbird_pegasus": sweep.EVERY,  # causal by its mask alone
    "dory": sweep.SOME,  # runs its layers in loops, each with a cache layer
    "recurrent_gemma": sweep.NONE,  # keeps state on the model
    "moshi": sweep.NONE,  # its mask has no window
    "mamba2": sweep.NONE,
    "minimax": sweep.REFUSED + "it keeps its state in a cache class of its own",
    "diffllama": sweep.REFUSED + "it works on cached keys or values outside",
    "dots3_note_text": sweep.SOME,  # latents in sliding layers, and an indexer in the others
    "kimi_linear": sweep.SOME,  # latents beside recurrent layers
}


@pytest.mark.parametrize("model_type", VERDICTS)
def test_a_model_of_each_mechanism(model_type):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {model_type}")
    assert sweep.verdict(model_type).startswith(VERDICTS[model_type])


def test_the_sweep_notices_wrong_attention(monkeypatch):
    monkeypatch.setattr(attention, "widened", lambda v, k: v * 0.9)
    assert "a chat is off by" in sweep.verdict("llama")


def test_the_docs_table_agrees():
    rows = sweep.PAGE.read_text("utf-8").splitlines()
    for model_type, expected in VERDICTS.items():
        assert any(row.startswith(f"| {expected}") and f"`{model_type}`" in row for row in rows)
