import json
import re
import shlex
import sys
import tracemalloc

import pytest
import torch
import transformers
from torch.profiler import profile

from kvstream_torch import StreamingCache
from kvstream_torch._base.options import Options
from kvstream_torch._measure.plan import plan
from kvstream_torch._measure.plan_model import Shapes
from kvstream_torch._measure.shapes import SHAPES
from kvstream_torch._stream.packed import LayerShape, PackedCache
from kvstream_torch.kernels.layout import FORMATS
from tests.cli.running import error_of, json_of, kvstream
from tests.hf.models import build, generate, prompt, tiny

GIB = 2**30
LLAMA = transformers.LlamaConfig(
    **SHAPES["llama-3.1-8b"]._asdict(), max_position_embeddings=2**20, dtype="bfloat16"
)
MAMBA = {"layer_types": ["mamba", "attention"], "mamba_d_state": 16, "mamba_chunk_size": 16}


def held_by_stock_layers(cache):
    values = [value for layer in cache.layers for value in vars(layer).values()]
    values += [part for value in values if isinstance(value, dict) for part in value.values()]
    return sum(v.nbytes for v in values if isinstance(v, torch.Tensor) and v.is_floating_point())


def check_against_a_run(model, batch=1, **options):
    cache = StreamingCache(model, **options)
    generate(model, cache, prompt(1196, batch), tokens=5)
    stats = cache.stats()
    for subject in (model, model.config):
        planned = plan(subject, 1200, batch, device="cpu", **options)
        assert planned.cache.host_bytes == pytest.approx(stats.host_bytes, rel=0.1)
        assert planned.cache.device_bytes == pytest.approx(stats.device_bytes, rel=0.1)
        assert planned.other_layers_bytes == pytest.approx(held_by_stock_layers(cache), rel=0.1)
        weights = sum(parameter.nbytes for parameter in model.parameters())
        assert planned.weights_bytes == pytest.approx(weights, rel=0.01)


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_is_planned_as_it_runs(format):
    check_against_a_run(tiny(), batch=2, format=format, budget=256, resident=512)


@pytest.mark.parametrize(
    "family", ["gemma3_text", "gemma4_text", "qwen3_5_text", "lfm2", "qwen4_text", "mamba"]
)
def test_every_kind_of_layer_is_planned_as_it_runs(family):
    check_against_a_run(build("granitemoehybrid", **MAMBA) if family == "mamba" else tiny(family))


@pytest.mark.parametrize(
    ("device_memory", "ram", "changed"),
    [
        ("80g", "64g", []),
        ("22g", "64g", ["resident"]),
        ("21.3g", "64g", ["resident", "reuse_device"]),
        ("20.2g", "64g", ["resident", "prefill_chunk"]),
        ("19g", "64g", ["resident", "reuse_device", "prefill_chunk"]),
        ("80g", "14g", ["format"]),
    ],
)
def test_the_remedy_is_the_least_harmful_that_fits(device_memory, ram, changed):
    job = LLAMA, "256k", 1, device_memory, ram
    planned = plan(*job)
    assert (planned.fits, list(planned.changes)) == (not changed, changed)
    assert planned.changes_output == bool({"prefill_chunk", "format"} & {*changed})
    assert plan(*job, **planned.changes).fits
    assert planned.weights_bytes == 2 * 8_030_261_248
    for name in {"resident", "prefill_chunk"} & set(changed):
        assert not plan(*job, **planned.changes | {name: 2 * planned.changes[name]}).fits


def test_when_nothing_fits_and_the_longest_context():
    planned = plan(LLAMA, "2m", device_memory="24g", ram="16g")
    assert (planned.fits, planned.changes, planned.flags) == (False, None, None)
    assert "1,048,576" in planned.notes[0]
    for more, fits in ((0, True), (1, False)):
        assert plan(LLAMA, planned.longest_context + more, 1, "24g", "16g").fits == fits
    assert plan(LLAMA, 100, device_memory="8g").longest_context == 0


def test_without_a_gpu_everything_is_in_ram():
    planned = plan(LLAMA, "32k", ram="64g", device="cpu")
    parts = planned.weights_bytes, planned.prefill_bytes, *vars(planned.cache).values()
    assert (planned.device_bytes, planned.ram_bytes) == (0, sum(parts))


def test_a_quantised_checkpoint_is_counted_at_its_bits():
    config = transformers.LlamaConfig.from_dict(LLAMA.to_dict())
    config.quantization_config = {"quant_method": "awq", "bits": 4}
    planned = plan(config, "8k", device_memory="12g")
    assert planned.fits and 5 * GIB < planned.weights_bytes < 6 * GIB


def test_the_command_needs_only_a_config_and_its_flags_can_be_pasted(tmp_path):
    LLAMA.save_pretrained(tmp_path)
    command = ("plan", "--model", tmp_path, "--context", "500k", "--device-memory", "24GB")
    result = json_of(*command, "--ram", "24g")
    assert (result["fits"], result["dtype"]) == (False, "bfloat16")
    assert json_of(*command, "--ram", "24g", *shlex.split(result["flags"]))["fits"]
    assert result["flags"] in kvstream(*command, "--ram", "24g").out.splitlines()
    assert "--ram" in error_of(*command, "--ram", "lots")
    assert "indexer" in error_of(*command, "--kv-select", "none")


@pytest.mark.parametrize("command", [("generate", "--prompt", "Hi"), ("serve", "--port", 0)])
def test_a_job_that_will_not_fit_is_refused_before_the_model_loads(folder, command, monkeypatch):
    monkeypatch.delattr("kvstream_torch._cli.models.Checkpoint.load")
    monkeypatch.setattr(sys.modules[plan.__module__], "available_ram", lambda: 2**19)
    assert "GiB of RAM" in error_of(*command, "--model", folder, "--device", "cpu")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [(("a/name", 9), "AutoConfig"), ((LLAMA, 0), "context"), ((transformers.T5Config(), 9), "t5")],
)
def test_wrong_arguments(arguments, words):
    with pytest.raises(ValueError, match=words):
        plan(*arguments)


def test_a_huge_batch_takes_no_memory_to_plan():
    one = plan(config := tiny().config, 1000, device="cpu")
    tracemalloc.start()
    try:
        many = plan(config, 1000, "1m", device="cpu")
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()
    assert many.cache.host_bytes == pytest.approx(2**20 * one.cache.host_bytes, rel=0.1)


def profiled_peak(work):
    with profile(profile_memory=True) as profiler:
        work()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return int(torch.tensor([event.nbytes() for event in events]).cumsum(0).max())


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("granitemoehybrid", MAMBA | {"mamba_n_heads": 16, "mamba_chunk_size": 128}),
        ("jamba", {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1}),
        ("qwen3_5_text", {"linear_num_value_heads": 16}),
    ],
)
def test_the_scratch_of_recurrent_layers_is_counted(family, sizes):
    model, ids = build(family, **sizes), prompt(500)
    peak = profiled_peak(lambda: model(ids, logits_to_keep=1))
    assert 0.9 < Shapes(model).activations(500, 500, torch.float32, gpu=False) / peak < 1.4


def test_scratch_that_cannot_be_measured_is_named(monkeypatch):
    model = build("granitemoehybrid", **MAMBA)
    assert not plan(model, 100).notes
    assert "mamba_ssm" in plan(model, 100, device_memory="8g").notes[0]
    mixer = type(Shapes(model).mixers[0])
    monkeypatch.setattr(mixer, "forward", lambda self, hidden: hidden.sum().item())
    assert "could not be measured" in plan(model, 100).notes[0]


@pytest.mark.parametrize("gpu", [(), ("--device-memory", "24g")])
def test_python_and_the_command_pick_one_dtype_when_the_config_names_none(
    gpu, tmp_path, monkeypatch
):
    monkeypatch.setattr("kvstream_torch._measure.hardware._cpu", lambda: "flags: avx512_bf16")
    (config := transformers.LlamaConfig(num_hidden_layers=1)).save_pretrained(tmp_path)
    command = json_of("plan", "--model", tmp_path, "--context", 99, "--device", "cpu", *gpu)
    assert plan(config, 99, 1, *gpu[1:], device="cpu").dtype == command["dtype"] == "bfloat16"


def test_rows_have_their_own_pools_and_share_the_memory_for_tokens():
    job, small = (LLAMA, "64k"), {"device_memory": "40g", "ram": "10g", "resident": 8192}
    one, rows, batch = (plan(*job, **small | n) for n in ({}, {"parallel": 8}, {"batch": 8}))
    assert rows.cache.host_bytes == one.cache.host_bytes
    assert 4 * one.cache.device_bytes < rows.cache.device_bytes < batch.cache.device_bytes
    assert (one.capacity, batch.capacity) == (65536, 0)
    assert rows.capacity == pytest.approx(one.longest_context, rel=0.02)  # both fill the RAM
    assert plan(*job, **small | {"parallel": 8, "ram": "1t"}).capacity == 8 * 65536


def test_as_many_requests_run_at_once_as_have_room_for_their_pools():
    most = plan(LLAMA, "64k", 1, "26g", "64g", parallel=8).most_parallel
    assert [plan(LLAMA, "64k", 1, "26g", "64g", parallel=most + n).fits for n in (0, 1)] == [1, 0]
    assert most > 1 and plan(LLAMA, "64k", 1, "16g", parallel=8).most_parallel == 0


def test_a_servers_rows_are_planned_as_they_are_built():
    options = {"budget": 256, "resident": 1024}
    planned = plan(model := tiny(), 4096, parallel=5, **options)
    layers = dict(enumerate(Shapes(model).streams))
    rest = torch.float32, torch.device("cpu")
    parsed = Options.parse(**options)
    shapes = {i: LayerShape(parsed, s.kv_heads, s.head_dim, *rest) for i, s in layers.items()}
    cache = PackedCache(shapes, rows=5, tokens=4096)
    cache.reserve(row := cache.admit(4096), 4096)
    with cache.passing([(row, 1)]) as step:
        for index, shape in layers.items():
            q, kv = (torch.ones(1, n, shape.head_dim) for n in (shape.query_heads, shape.kv_heads))
            cache.attend(step, index, q, kv, kv)
    assert planned.cache.host_bytes == cache.stats().host_bytes
    assert 1 <= planned.cache.device_bytes / cache.stats().device_bytes < 1.1


def test_kept_prompts_are_counted_on_a_gpu(tmp_path):
    def kept(**limits):
        return plan(LLAMA, "8k", 1, "24g", **limits).device_bytes - none.device_bytes

    none = plan(LLAMA, "8k", 1, "24g", reuse_ram=0)
    assert (kept(), kept(reuse_device="2g"), kept(reuse_ram="1m")) == (GIB // 2, 2 * GIB, 2**20)
    assert plan(LLAMA, "8k", device="cpu").kept_device_bytes == 0
    flags = ("--context", "128k", "--device-memory", "24g", "--reuse-device", "1g")
    said = verdict_on(LLAMA, tmp_path, *flags)
    assert re.search(r"kept prompts \(at most\) +1,024.0", said) and "--reuse-ram to 10g" in said


def verdict_on(config, folder, *flags):
    config.save_pretrained(folder)
    result = kvstream("plan", "--model", folder, "--device", "cpu", "--ram", "64g", *flags)
    assert result.status == 0, result.err
    return result.out


def test_weights_that_do_not_fit_are_named_beside_what_four_bits_would_hold(tmp_path):
    flags = ("--context", "128k", "--device-memory")
    said = verdict_on(LLAMA, tmp_path, *flags, "8g")
    assert "the weights alone need 14.96 GiB of the GPU where 7.60 GiB" in said
    assert "still too much" in verdict_on(LLAMA, tmp_path, *flags, "4g")

    small = transformers.LlamaConfig.from_dict(LLAMA.to_dict())
    small.quantization_config = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    real = plan(small, "128k", 1, "8g", "64g")
    assert real.four_bit is None and plan(LLAMA, "128k", 1, "8g", "64g").four_bit == real
    assert f"room for {real.longest_context:,} tokens, or for this job with {real.flags}." in said


@pytest.mark.parametrize(
    ("changes", "flags", "words"),
    [
        ({}, ("--context", 5000), "needs --context 5000"),
        ({"model_type": "gpt2", "n_positions": 4096}, ("--context", 5000), "no positions"),
        ({}, ("--kv-backend", "cpu", "--device-memory", "24g"), "cannot serve"),
        ({"quantization_config": {"quant_method": "aqlm"}}, (), "cannot load here"),
    ],
)
def test_a_job_that_the_commands_refuse_is_not_said_to_fit(changes, flags, words, tmp_path):
    settings = json.loads(tiny().config.to_json_string()) | changes
    config = transformers.AutoConfig.for_model(**settings)
    said = verdict_on(config, tmp_path, "--context", 99, *flags)
    assert words in said and "fits" not in said


def test_a_size_with_no_unit_is_pointed_out(folder):
    command = ("plan", "--model", folder, "--context", 99, "--reuse-ram", 0, "--device-memory")
    assert "--device-memory 24 means 24 bytes" in kvstream(*command, 24).err
    assert "bytes" not in kvstream(*command, "24g").err
