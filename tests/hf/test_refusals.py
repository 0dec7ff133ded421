"""Calls that could only be answered wrongly."""

import pytest
import torch

from kvstream_torch import StreamingCache
from tests.helpers import SPARSE, relative_error, same_bits
from tests.hf.models import build, generate, logits, prompt, tiny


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
    with pytest.raises(ValueError, match="use_cache"):
        generate(tiny(), StreamingCache(tiny()), prompt(20), use_cache=False)


def test_attention_that_was_switched_back_is_refused():
    model = build("llama")
    cache = StreamingCache(model)
    model.set_attn_implementation("eager")
    with pytest.raises(ValueError, match="changed after the cache was made"):
        logits(model, cache, prompt(3), 3)


def interrupt(model, cache, layer):
    def fail(*args):
        raise KeyboardInterrupt

    with (
        model.model.layers[layer].register_forward_pre_hook(fail),
        pytest.raises(KeyboardInterrupt),
    ):
        logits(model, cache, prompt(3), 3)


def test_an_interrupted_pass_is_refused_until_it_is_mended(tmp_path):
    model, ids = tiny(), prompt(410)
    clean, broken = (StreamingCache(model, **SPARSE) for _ in range(2))
    for cache in (clean, broken):
        logits(model, cache, ids[:, :400], 400)
    interrupt(model, broken, 1)
    for use in (lambda: logits(model, broken, ids[:, 400:]), lambda: broken.save(tmp_path / "c")):
        with pytest.raises(RuntimeError, match=r"interrupted.*crop\(0\)"):
            use()
    broken.crop(0)
    assert same_bits(*(logits(model, cache, ids[:, 400:]) for cache in (clean, broken)))


@pytest.mark.parametrize(
    ("family", "layer"),
    [("gemma3_text", 1), ("lfm2", 1), *(("qwen3_5_text", layer) for layer in (1, 2, 3))],
)
def test_an_interrupted_hybrid_is_refused(family, layer):
    model = tiny(family)
    cache = StreamingCache(model)
    logits(model, cache, prompt(40), 40)
    interrupt(model, cache, layer)
    with pytest.raises(RuntimeError, match=r"interrupted.*reset"):
        logits(model, cache, prompt(1))
    cache.reset()
    assert logits(model, cache, prompt(2)).isfinite().all()
