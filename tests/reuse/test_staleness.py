"""Keys serve only a model that would make the same keys."""

import pytest
import torch

from kvstream_torch import StreamingCache, enable
from tests.hf.models import build, logits, prompt
from tests.reuse.asking import EXACT, reused, settings


def set_all(name, value):
    def edit(model):
        owners = [module for module in model.modules() if name in vars(module)]
        assert owners
        for module in owners:
            setattr(module, name, value)

    return edit


EDITS = {
    "an integer": ("mixtral", set_all("top_k", 1)),
    "a float": ("llama", set_all("scaling", 0.3)),
    "a buffer": ("gemma3_text", lambda model: model.model.embed_tokens.embed_scale.mul_(0.1)),
    "a block of a weight": (
        "llama",
        lambda model: model.model.layers[0].mlp.down_proj.weight.data[8:, 8:].zero_(),
    ),
    "a buffer's data": (
        "gemma3_text",
        lambda model: model.model.embed_tokens.embed_scale.data.mul_(0.1),
    ),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_beside_the_weights_is_a_miss_also_after_a_restart(tmp_path, name):
    family, edit = EDITS[name]
    model, ids = build(family), prompt(60)
    logits(model, cache := StreamingCache(model), ids, 60)
    cache.save(tmp_path / "cache")
    with enable(model, reuse_dir=tmp_path / "same", **EXACT):
        assert reused(model, ids) == 0
    with enable(model, **EXACT):
        assert reused(model, ids) == 0
        edit(model)
        assert reused(model, ids) == 0
        assert reused(model, ids) > 40
    for each, hit in ((model, False), (build(family), True)):
        with enable(each, reuse_dir=tmp_path / "same", **EXACT):
            assert bool(reused(each, ids)) == hit
    with pytest.raises(ValueError, match="another model"):
        StreamingCache.load(tmp_path / "cache", model)


def test_keys_made_with_dropout_are_never_kept(tmp_path):
    model, ids = build("gpt2", attn_pdrop=0.0), prompt(60)
    with enable(model, reuse_dir=tmp_path, **EXACT) as switch:
        with pytest.warns(UserWarning, match="train mode"):
            model.train().generate(ids, **settings(ids))
        assert switch.stats().ram_bytes == switch.stats().disk_bytes == 0
        assert [reused(model.eval(), ids) for _ in range(2)] == [0, 59]


def test_an_adapters_dropout_counts_too():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["k_proj"], lora_dropout=0.5, init_lora_weights=False)
    model, ids = peft.get_peft_model(build("llama"), config), prompt(60)
    with enable(model, **EXACT) as switch:
        with pytest.warns(UserWarning, match="train mode"):
            model.train().generate(ids, **settings(ids))
        assert switch.stats().ram_bytes == 0


def test_train_mode_without_dropout_has_prompts_of_its_own():
    model, ids = build("llama"), prompt(60)
    with enable(model, **EXACT):
        assert [reused(model.train(mode), ids) for mode in (True, True, False)] == [0, 59, 0]


def test_a_cache_filled_with_dropout_is_refused_in_eval_mode(tmp_path):
    model = build("gpt2", attn_pdrop=0.0).train()
    logits(model, cache := StreamingCache(model), prompt(30), 30)
    cache.save(tmp_path / "cache")
    with pytest.raises(ValueError, match="train mode"):
        StreamingCache.load(tmp_path / "cache", model.eval())
    with enable(model) as switch, pytest.raises(ValueError, match="another model"):
        switch.remember(cache)


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5_text", "mixtral", "gpt2"])
def test_running_a_model_does_not_change_it(family):
    """A setting that a forward pass writes would make every request a miss."""
    model, ids = build(family), prompt(60)
    with enable(model, **EXACT), torch.inference_mode():
        assert reused(model, ids) == 0
        assert reused(model, ids) > 40


def steer(model):
    """At one position, which a chunk or a resumed prompt would move, and in one row."""

    def hook(module, args, out):
        if out.shape[1] > 30:
            out[0, 30] += 5

    return model.model.layers[0].mlp.register_forward_hook(hook)


def test_an_altered_model_gives_what_plain_generate_gives_and_leaves_nothing(tmp_path):
    model, ids = build("llama"), prompt(60)
    with enable(model, chunk=32, reuse_dir=tmp_path, **EXACT) as switch:
        assert reused(model, ids) == 0
        before = switch.stats()
        with steer(model), pytest.warns(UserWarning, match="mlp has a forward hook") as warned:
            assert reused(model, ids) == 0
            assert reused(model, torch.cat([prompt(70), prompt(70)])) == 0
        after = switch.stats()
        assert len(warned) == 1 and after.host_bytes + after.device_bytes  # it still streams
        assert (after.ram_bytes, after.disk_bytes) == (before.ram_bytes, before.disk_bytes)
        assert reused(model, ids) == 59


def test_a_trusted_hook_watches_every_token_that_is_read():
    model, ids, seen = build("llama"), prompt(60), []
    model.model.norm.register_forward_hook(lambda _, __, out: seen.append(out.shape[1]))
    with enable(model, trust_hooks=True, **EXACT):
        seen.clear()  # of `enable`'s own trial passes
        for _ in range(2):
            model.generate(ids, **settings(ids))
    assert sum(seen) == (60 + 2) + (1 + 2)
