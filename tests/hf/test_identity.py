"""A saved cache belongs to the model that filled it, and to no other."""

import copy

import pytest
import torch
import transformers

from kvstream_torch import StreamingCache
from kvstream_torch._hf.identity import ModelState, difference
from kvstream_torch._hf.weights import digests
from tests.hf.models import build, logits, prompt


def filled(model):
    logits(model, cache := StreamingCache(model), prompt(30), 30)
    return cache


def swap(owner, first, second):
    a, b = getattr(owner, first), getattr(owner, second)
    setattr(owner, first, b)
    setattr(owner, second, a)


EDITS = {
    "one weight": lambda m: m.layers[0].mlp.up_proj.weight.data[33, 21].add_(1e-6),
    "a bias": lambda m: m.layers[0].self_attn.k_proj.bias.data[5].add_(1),
    "a norm": lambda m: m.layers[0].input_layernorm.weight.mul_(2),
    "two layers swapped": lambda m: swap(m.layers, "0", "1"),
    "keys and values swapped": lambda m: swap(m.layers[0].self_attn, "k_proj", "v_proj"),
    "an activation": lambda m: setattr(m.layers[0].mlp, "act_fn", torch.nn.GELU()),
    "an epsilon": lambda m: setattr(m.layers[0].input_layernorm, "variance_epsilon", 0.1),
    "the frequencies": lambda m: m.rotary_emb.inv_freq.div_(2),
    "a cast and back": lambda m: m.half().float(),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_changed_model_is_another_model(tmp_path, edit):
    filled(model := build("qwen2")).save(tmp_path / "cache")
    EDITS[edit](model.model)
    with pytest.raises(ValueError, match="another model"):
        StreamingCache.load(tmp_path / "cache", model)


def test_a_setting_that_differs_is_named(tmp_path):
    filled(build("llama")).save(tmp_path / "cache")
    with pytest.raises(ValueError, match="hidden_act=silu"):
        StreamingCache.load(tmp_path / "cache", build("llama", hidden_act="gelu"))


@pytest.mark.parametrize("offloaded", [False, True])
def test_the_same_model_loaded_again_is_the_same(tmp_path, offloaded):
    filled(model := build("llama")).save(tmp_path / "cache")
    model.save_pretrained(tmp_path / "model")
    places = {"model.layers.1": "disk", "model.layers.0": "cpu", "lm_head": "cpu"}
    places |= dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb"], "cpu")
    options = {"device_map": places, "offload_folder": tmp_path / "offload"} if offloaded else {}
    again = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "model", attn_implementation="eager", **options
    )
    again.config.update({"pad_token_id": 5, "use_cache": False, "max_position_embeddings": 9999})
    cache = StreamingCache.load(tmp_path / "cache", again)
    logits(again, cache, prompt(2))
    cache.save(tmp_path / "cache")
    assert StreamingCache.load(tmp_path / "cache", model).get_seq_length() == 32


def test_another_release_may_rename_and_add():
    ours = ModelState(model := build("llama")).identity(model)
    theirs = copy.deepcopy(ours) | dict.fromkeys(["release", "names", "named_weights", "modules"])
    theirs["config"]["a_setting_since_dropped"] = 1
    assert difference(theirs, ours) is None
    theirs["config"]["rms_norm_eps"] = 0.5
    assert difference(theirs, ours) == "rms_norm_eps=0.5"


def test_a_cache_belongs_to_the_model_at_its_first_token(tmp_path):
    cache = StreamingCache(model := build("llama"))
    logits(model.bfloat16(), cache, prompt(30), 30)
    cache.save(tmp_path / "cache")
    assert StreamingCache.load(tmp_path / "cache", model).get_seq_length() == 30
    model.model.layers[0].mlp.up_proj.weight[33, 21] += 1
    with pytest.raises(ValueError, match="cast or edited"):
        cache.save(tmp_path / "cache")


def test_adapters_count_by_their_weights_and_scale(tmp_path):
    peft = pytest.importorskip("peft")

    def adapted(name):
        torch.manual_seed(1)
        config = peft.LoraConfig(target_modules=["k_proj"], init_lora_weights=False)
        return peft.get_peft_model(build("llama"), config, name).eval()

    cache = filled(model := adapted("one"))
    with model.disable_adapter():
        cache.save(tmp_path / "cache")  # as it was filled
        with pytest.raises(ValueError, match="adapters"):
            StreamingCache.load(tmp_path / "cache", model)
    assert StreamingCache.load(tmp_path / "cache", adapted("two")).get_seq_length() == 30
    model.get_base_model().model.layers[0].self_attn.k_proj.scale_layer(0.5)
    with pytest.raises(ValueError, match="scale"):
        StreamingCache.load(tmp_path / "cache", model)


def test_quantised_weights(tmp_path):
    ao = pytest.importorskip("torchao.quantization")
    models = [build("llama", seed=seed) for seed in (0, 0, 1)]
    for model in models:
        ao.quantize_(model, ao.Int8WeightOnlyConfig())
    filled(models[0]).save(tmp_path / "cache")
    assert StreamingCache.load(tmp_path / "cache", models[1]).get_seq_length() == 30
    for other in (models[2], build("llama")):
        with pytest.raises(ValueError, match="other weights"):
            StreamingCache.load(tmp_path / "cache", other)


def test_the_digest_sees_patterns_that_a_sum_would_miss():
    weight = torch.randn(512, 512)
    negated = weight * torch.tensor([1.0, -1.0]).repeat(256)
    others = [weight, -weight, negated, weight.T, weight.flip(0), weight.roll(2, 1)]
    assert len(set(digests(others))) == len(others)
    assert digests([weight.T]) == digests([weight.T.contiguous()])


def test_an_unknown_kind_of_layer_is_not_saved(tmp_path):
    cache = filled(build("gemma3_text"))
    cache.layers[0].__class__ = type("NovelLayer", (type(cache.layers[0]),), {})
    with pytest.raises(ValueError, match="NovelLayer"):
        cache.save(tmp_path / "cache")
