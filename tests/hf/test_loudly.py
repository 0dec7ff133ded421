"""What would go wrong in silence: a change inside transformers."""

import sys
import warnings

import pytest
import transformers

from kvstream_torch import StreamingCache
from kvstream_torch._hf.traits import Traits
from tests.hf.models import build, generate, prompt, tiny


def test_a_mask_that_is_dropped_without_a_trace_is_refused(monkeypatch):
    model = tiny()
    cache = StreamingCache(model)
    ids, prefill = generate(model, cache, prompt(20), 2), transformers.GenerationMixin._prefill

    def renamed(model, input_ids, config, inputs, **kwargs):
        inputs.pop("attention_mask", None)
        config._mask_length = None
        return prefill(model, input_ids, config, inputs, **kwargs)

    monkeypatch.setattr(transformers.GenerationMixin, "_prefill", renamed)
    with pytest.raises(RuntimeError, match="_mask_length"):
        generate(model, cache, ids, 2)
    assert cache.get_seq_length() == 21


def test_mamba_1_is_known_without_the_name_of_its_scan(monkeypatch):
    layers = {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1}
    model = build("jamba", use_mamba_kernels=False, **layers)
    with warnings.catch_warnings(action="error"):
        assert "Mamba-1" in Traits.of(model).why_not_in_chunks
    monkeypatch.delattr(sys.modules[type(model).__module__], "mamba_selective_scan")
    monkeypatch.setattr(model.config, "model_type", "a_new_name")
    with pytest.warns(UserWarning, match="mamba_selective_scan"):
        assert "Mamba-1" in Traits.of(model).why_not_in_chunks
