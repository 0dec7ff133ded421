"""Latent attention in transformers. tests/hf/test_families.py and the sweep have the basics."""

import copy
import json

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from kvstream_torch import KVStream, StreamingCache, dump_kv_select, enable, evaluate, plan
from kvstream_torch._stream.prefill import expanded
from tests.helpers import SPARSE, relative_error, same_bits
from tests.hf.models import EXACT, both, build, generated_logits, logits, prompt, stock, tiny
from tests.run.running import Scripted, engine_for, ids, run

FAMILY, CLOSE = "deepseek_v3", 0.004


def matches(model, tokens):
    return relative_error(*both(model, lambda c: generated_logits(model, c, tokens))) < CLOSE


@pytest.mark.parametrize("expands", [False, True])
def test_both_forms_of_prefill_match(monkeypatch, expands):
    monkeypatch.setattr(expanded, "pays", lambda *_: expands)
    monkeypatch.setattr(expanded, "_HEAD_BYTES", 2 * 300 * 40 * 4 * 3)  # three heads, and then one
    model, tokens = tiny(FAMILY), prompt(300)
    assert relative_error(*both(model, lambda c: logits(model, c, tokens, [200, 100]))) < CLOSE


def test_a_prompt_is_expanded_early_and_absorbed_late(monkeypatch):
    model, tokens, seen, attend = tiny(FAMILY), prompt(2048), [], expanded.attend
    monkeypatch.setattr(expanded, "attend", lambda *a: seen.append(a[2].shape[1]) or attend(*a))
    logits(model, StreamingCache(model, budget=1024), tokens, 512)
    assert seen == [512, 512, 1024, 1024, 1536, 1536]  # in two layers


def test_a_right_padded_row_matches():
    tokens = prompt(200, batch=2)
    tokens[1, 150:] = 0
    assert matches(tiny(FAMILY), tokens)


def test_an_adapter_on_the_expanding_layer_counts_while_it_is_on():
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(target_modules=["kv_b_proj"], init_lora_weights=False, lora_alpha=32)
    model, tokens = peft.get_peft_model(build(FAMILY), settings).eval(), prompt(200)
    adapted = generated_logits(model, stock(model), tokens)
    assert matches(model, tokens)
    with model.disable_adapter():
        assert relative_error(generated_logits(model, stock(model), tokens), adapted) > 20 * CLOSE
        assert matches(model, tokens)
    with torch.no_grad():
        next(weight for name, weight in model.named_parameters() if "lora_B" in name).mul_(-1)
    assert matches(model, tokens)


def test_quantised_expanding_weights():
    quantization, model = pytest.importorskip("torchao.quantization"), build(FAMILY)
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    assert matches(model, prompt(200))


def test_a_bias_on_the_expanding_layer_is_refused():
    model = build(FAMILY)
    linear = model.model.layers[1].self_attn.kv_b_proj
    linear.bias = torch.nn.Parameter(torch.ones(linear.out_features))
    with pytest.raises(ValueError, match=r"deepseek_v3.*expands its latent has a bias"):
        logits(model, StreamingCache(model), prompt(1))


def test_keys_and_values_are_the_latent_and_the_rotated_channels():
    model, tokens = tiny(FAMILY), prompt(202)
    ours, theirs = both(model, lambda cache: (logits(model, cache, tokens[:, :200], 200), cache)[1])
    for name in ("keys", "values"):
        assert relative_error(*(getattr(c.layers[1], name) for c in (ours, theirs))) < CLOSE
    for cache in (ours, theirs):
        cache.layers[1].keys = cache.layers[1].keys * 0.5
    assert relative_error(*(logits(model, c, tokens[:, 200:]) for c in (ours, theirs))) < CLOSE


def test_a_step_compiles_as_one_graph():
    torch.compiler.reset()
    model, tokens = tiny(FAMILY), prompt(403)
    cache, counter = StreamingCache(model, **SPARSE), CompileCounterWithBackend("aot_eager")
    logits(model, cache, tokens[:, :400], 400)
    eager = copy.deepcopy(cache)
    cache.reserve(403)
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    for token in tokens[:, 400:].split(1, 1):
        token = token.clone(memory_format=torch.contiguous_format)
        assert same_bits(compiled(token, past_key_values=cache).logits, logits(model, eager, token))
    assert counter.frame_count == 1


@pytest.mark.parametrize("family", [FAMILY, "glm_moe_dsa"])
def test_the_engine_serves_and_reuses(family):
    engine = engine_for(tiny(family), **EXACT)
    assert bool(engine.why_turns) == (family != FAMILY)
    document = ids(200)
    questions = [Scripted([*document, first, *ids(9)]) for first in range(2, 5)]
    run(engine, *questions)
    assert all(question.reused >= 128 for question in questions[1:])
    for question in questions:
        question.check(tiny(family))


def test_a_folder_of_prompts_serves_another_process_s_model(tmp_path):
    tokens, answers = prompt(300), []
    for model in (build(FAMILY), build(FAMILY)):
        switch = enable(model, reuse_dir=tmp_path, **EXACT)
        answers.append(generated_logits(model, None, tokens))
    assert switch.stats().reused_tokens == 299
    assert relative_error(*answers) < CLOSE


def test_evaluate_measures_what_the_selection_loses():
    result = evaluate(tiny(FAMILY), prompt(700), 16, format="fp16", budget=256)
    assert result.losses["format"] < 1e-5 < result.losses["selection"]


def test_plan_traces_and_a_stream_s_own_file_know_the_latent(tmp_path):
    model = build(FAMILY, kv_lora_rank=512, qk_rope_head_dim=64)
    cache, tokens = StreamingCache(model, **SPARSE), prompt(1024)
    with dump_kv_select(cache, tmp_path / "trace"):
        logits(model, cache, tokens, [1023, 1])
    page_bytes = json.loads((tmp_path / "trace.json").read_text())["bytes_per_page"]
    assert page_bytes == 16 * (576 + 2 * 9)
    planned, stats = plan(model, 1024, parallel=1, **SPARSE).cache, cache.stats()
    assert planned.host_bytes == stats.host_bytes
    assert planned.device_bytes == pytest.approx(stats.device_bytes, rel=0.01)
    cache.streams[0].save(tmp_path / "stream")
    assert same_bits(KVStream.load(tmp_path / "stream")._read()[0], cache.streams[0]._read()[0])
