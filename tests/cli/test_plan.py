import shlex
import sys

import pytest
import torch
import transformers

from kvstream_torch import StreamingCache
from kvstream_torch._measure.plan import plan
from kvstream_torch._measure.shapes import SHAPES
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
        ("19g", "64g", ["resident", "prefill_chunk"]),
        ("80g", "14g", ["format"]),
    ],
)
def test_the_remedy_is_the_least_harmful_that_fits(device_memory, ram, changed):
    job = LLAMA, "256k", 1, device_memory, ram
    planned = plan(*job)
    assert (planned.fits, list(planned.changes)) == (not changed, changed)
    assert planned.changes_output == (changed not in ([], ["resident"]))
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
    assert kvstream(*command, "--ram", "24g").out.endswith(f"\n{result['flags']}\n")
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
