"""Calls that could only be answered wrongly."""

import pytest
import torch

from kvstream_torch import StreamingCache
from tests.helpers import relative_error
from tests.hf.models import generate, logits, prompt, tiny


def test_a_custom_mask_is_refused_and_a_spelled_out_causal_one_is_not():
    model, ids = tiny(), prompt(30)
    cache, mask = StreamingCache(model), torch.ones(1, 1, 30, 30).tril().bool()
    holed = mask.clone()
    holed[..., 20, 3] = False
    for custom in (holed, torch.ones_like(mask), torch.where(mask, torch.rand(30), -torch.inf)):
        with pytest.raises(ValueError, match=r"llama.*custom attention mask"):
            model(ids, attention_mask=custom, past_key_values=cache)
    out = model(ids, attention_mask=mask, past_key_values=cache).logits
    assert relative_error(out, model(ids).logits) < 1e-5


def test_masking_a_token_that_is_already_cached_is_refused():
    model = tiny()
    cache, mask = StreamingCache(model), torch.ones(1, 31, dtype=torch.long)
    logits(model, cache, prompt(30), 30)
    mask[0, 4] = 0
    with pytest.raises(ValueError, match="already cached"):
        model(prompt(1), attention_mask=mask, past_key_values=cache)


def test_use_cache_false_is_refused():
    with pytest.raises(ValueError, match="pass use_cache=True"):
        generate(tiny(), StreamingCache(tiny()), prompt(20), use_cache=False)


def test_a_mask_that_is_missing_or_short_is_refused_and_nothing_is_lost():
    model, ids, cache = tiny(), prompt(30, batch=2), StreamingCache(tiny())
    ids[0, :4] = 0
    model(ids, attention_mask=ids != 0, past_key_values=cache)
    with pytest.raises(ValueError, match="pass attention_mask in every call"):
        model(ids[:, -1:], past_key_values=cache)
    with pytest.raises(ValueError, match="covers 1 positions"):
        model(ids[:, -1:], attention_mask=ids[:, -1:] != 0, past_key_values=cache)
    assert torch.equal(cache.tokens, ids)
