"""The cost function beside what real runs hold."""

import tracemalloc

import pytest
import torch
from torch.profiler import profile

from kvstream_torch import StreamingCache, plan
from kvstream_torch._base.options import Options
from kvstream_torch._memory.choose import choose
from kvstream_torch._memory.shapes import Shapes, outline
from kvstream_torch._memory.weights import Weights
from kvstream_torch.kernels.layout import FORMATS
from tests.hf.models import build, generate, prompt, tiny
from tests.memory.models import FOUR_BITS, GEMMA_27B, LLAMA_8B, QWEN_9B, QWEN_27B, quantised

GIB = 2**30
MAMBA = {"layer_types": ["mamba", "attention"], "mamba_d_state": 16, "mamba_chunk_size": 16}
WIDE = {"hidden_size": 256, "intermediate_size": 896, "num_attention_heads": 8}


def held_by_stock_layers(cache):
    values = [value for layer in cache.layers for value in vars(layer).values()]
    values += [part for value in values if isinstance(value, dict) for part in value.values()]
    return sum(v.nbytes for v in values if isinstance(v, torch.Tensor) and v.is_floating_point())


def check_against_a_run(model, batch=1, **options):
    options = {"budget": 256, "resident": 512} | options
    cache = StreamingCache(model, **options)
    generate(model, cache, prompt(1196, batch), tokens=5)
    stats = cache.stats()
    planned = plan(model.config, 1200, batch, parallel=batch, dtype=model.dtype, **options)
    assert planned.cache.host_bytes == pytest.approx(stats.host_bytes, rel=0.1)
    assert planned.cache.device_bytes == pytest.approx(stats.device_bytes, rel=0.1)
    state = batch * Shapes(model).other_layers(1200, model.dtype)
    assert state == pytest.approx(held_by_stock_layers(cache), rel=0.1)
    weights = sum(parameter.nbytes for parameter in model.parameters())
    assert planned.weights_bytes == weights == pytest.approx(plan(model).weights_bytes, rel=0.01)


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_is_planned_as_it_runs(format):
    check_against_a_run(tiny(), batch=2, format=format)


@pytest.mark.parametrize(
    "family", ["gemma3_text", "gemma4_text", "qwen3_5_text", "lfm2", "qwen4_text", "mamba"]
)
def test_every_kind_of_layer_is_planned_as_it_runs(family):
    check_against_a_run(build("granitemoehybrid", **MAMBA) if family == "mamba" else tiny(family))


def profiled_peak(work):
    with profile(profile_memory=True) as profiler, torch.inference_mode():
        work()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return int(torch.tensor([event.nbytes() for event in events]).cumsum(0).max())


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("llama", {}),
        ("gemma3_text", {}),
        ("qwen3_moe", {"num_experts": 8, "num_experts_per_tok": 4, "moe_intermediate_size": 96}),
        ("gpt_oss", {"attention": "eager", "num_local_experts": 4, "intermediate_size": 256}),
        ("granitemoehybrid", MAMBA | {"mamba_n_heads": 16, "mamba_chunk_size": 64}),
        ("qwen3_5_text", {"linear_num_value_heads": 16}),
    ],
)
def test_the_peak_of_a_chunk(family, sizes):
    model = build(family, **WIDE | sizes)
    cache = StreamingCache(model)
    peak = profiled_peak(lambda: model(prompt(512), past_key_values=cache, logits_to_keep=1))
    assert choose(model, Options(), context=512).cost.prefill == pytest.approx(peak, rel=0.15)


def test_scratch_that_cannot_be_measured_is_named(monkeypatch):
    model = build("granitemoehybrid", **MAMBA)
    assert not plan(model, 100).notes
    assert "mamba_ssm" in plan(model, 100, device_memory="8g").notes[0]
    mixer = type(Shapes(model).mixers[0])
    monkeypatch.setattr(mixer, "forward", lambda self, hidden: hidden.sum().item())
    assert "could not be measured" in plan(model, 100).notes[0]


@pytest.mark.parametrize(
    ("config", "billions"), [(LLAMA_8B, 8.0), (GEMMA_27B, 27.0), (QWEN_9B, 9.0), (QWEN_27B, 26.9)]
)
def test_the_named_models_have_their_sizes(config, billions):
    assert round(outline(config).num_parameters() / 1e9, 1) == billions


def test_quantised_weights_are_counted_as_transformers_loads_them(monkeypatch):
    def gib(config, settings, **place):
        return Weights(outline(quantised(config, settings)), **place).bytes(torch.bfloat16) / GIB

    assert gib(LLAMA_8B, {"quant_method": "awq", "bits": 4}) == pytest.approx(5.61, abs=0.01)
    assert gib(LLAMA_8B, FOUR_BITS | {"llm_int8_skip_modules": ["mlp"]}) > 13
    assert gib(LLAMA_8B, {"quant_method": "compressed-tensors", "num_bits": 4}) > 14.9
    assert gib(LLAMA_8B, {"quant_method": "fp8"}, elsewhere=True) < 9
    if not torch.cuda.is_available():
        assert gib(LLAMA_8B, {"quant_method": "fp8"}) > 14.9

    gpt_oss = type(tiny("gpt_oss").config)(num_hidden_layers=24, num_local_experts=32)
    for has_kernels, size in ((True, 13.4), (False, 39.0)):
        available = "kvstream_torch._memory.weights.is_kernels_available"
        monkeypatch.setattr(available, lambda answer=has_kernels: answer)
        assert gib(gpt_oss, {"quant_method": "mxfp4"}, elsewhere=True) == pytest.approx(size, 0.01)


def test_one_prefill_is_counted_and_rows_share_the_memory_for_tokens():
    def cost(**sizes):
        return choose(model, Options(), context=4096, chunk=512, **sizes).changed(spare=0).cost

    model = tiny()
    one, rows, batch = cost(rows=1), cost(rows=4), cost(rows=4, batch=4)
    assert one.prefill == rows.prefill == batch.prefill
    assert 4 * one.pools == rows.pools == batch.pools
    assert 4 * one.pages == 4 * rows.pages == batch.pages


def test_a_huge_batch_takes_no_memory_to_plan():
    one = plan(config := tiny().config, 1000, device="cpu")
    tracemalloc.start()
    try:
        many = plan(config, 1000, "1m", device="cpu")
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()
    assert many.cache.host_bytes == 2**20 * one.cache.host_bytes
