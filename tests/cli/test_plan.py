import json
import re
import shlex

import pytest
import transformers

from kvstream_torch import plan
from kvstream_torch._memory import machine
from tests.cli.running import error_of, json_of, kvstream
from tests.helpers import ROOT
from tests.hf.models import tiny
from tests.memory.models import LLAMA_8B, QWEN_9B


def verdict_on(config, folder, *flags):
    config.save_pretrained(folder)
    result = kvstream("plan", "--model", folder, "--device", "cpu", "--ram", "64g", *flags)
    assert result.status == 0, result.err
    return result.out


def test_the_command_needs_only_a_config_and_its_flags_can_be_pasted(tmp_path):
    LLAMA_8B.save_pretrained(tmp_path)
    command = ("plan", "--model", tmp_path, "--context", "500k", "--device-memory", "24GB")
    result = json_of(*command, "--ram", "24g")
    assert (result["fits"], result["dtype"]) == (False, "bfloat16")
    assert json_of(*command, "--ram", "24g", *shlex.split(result["flags"]))["fits"]
    assert result["flags"] in kvstream(*command, "--ram", "24g").out.splitlines()
    assert "--ram" in error_of(*command, "--ram", "lots")
    assert "indexer" in error_of(*command, "--kv-select", "none")


def test_four_users_and_a_model_in_four_bits(tmp_path):
    said = verdict_on(
        QWEN_9B, tmp_path, "--context", "128k", "--batch", 4, "--device-memory", "24g"
    )
    assert "4 x 131,072 tokens" in said and "It fits" in said and "recurrent layers" in said
    said = verdict_on(QWEN_9B, tmp_path, "--bits", 4, "--device-memory", "12g")
    assert re.search(r"1 x 262,144 tokens.*memory: 262,144 tokens in a request", said, re.DOTALL)


def test_weights_that_do_not_fit_are_named_beside_what_four_bits_would_hold(tmp_path):
    said = verdict_on(LLAMA_8B, tmp_path, "--device-memory", "8g")
    assert "the weights alone need 14.96 GiB of the GPU where 7.60 GiB" in said
    assert "A 4-bit checkpoint would take 5.61 GiB and leave room for" in said
    assert "still too much" in verdict_on(LLAMA_8B, tmp_path, "--device-memory", "4g")


@pytest.mark.parametrize("command", [("generate", "--prompt", "Hi"), ("serve", "--port", 0)])
def test_a_job_that_will_not_fit_is_refused_before_the_model_loads(folder, command, monkeypatch):
    monkeypatch.delattr("kvstream_torch._cli.models.Checkpoint.load")
    monkeypatch.setattr(machine, "available_ram", lambda: 2**19 - machine.held_ram())
    assert "of RAM where 512 KiB" in error_of(*command, "--model", folder, "--device", "cpu")


@pytest.mark.parametrize("gpu", [(), ("--device-memory", "24g")])
def test_python_and_the_command_pick_one_dtype_when_the_config_names_none(
    gpu, tmp_path, monkeypatch
):
    monkeypatch.setattr("kvstream_torch._measure.hardware._cpu", lambda: "flags: avx512_bf16")
    (config := transformers.LlamaConfig(num_hidden_layers=1)).save_pretrained(tmp_path)
    command = json_of("plan", "--model", tmp_path, "--context", 99, "--device", "cpu", *gpu)
    assert plan(config, 99, 1, *gpu[1:], device="cpu").dtype == command["dtype"] == "bfloat16"


@pytest.mark.parametrize(
    ("changes", "flags", "words"),
    [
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


def test_the_manuals_four_bit_weights_are_planned_run_and_resumed(folder, tmp_path, monkeypatch):
    pytest.importorskip("bitsandbytes")
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs" / "memory.md").read_text("utf-8")
    program = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    exec(program.replace("meta-llama/Llama-3.1-8B-Instruct", str(folder)), {})
    assert "counted at 4 bits" in kvstream("plan", "--model", "4-bit", "--context", 99).out
    command = ("generate", "--model", "4-bit", "--prompt", "Chapter. " * 35, "--max-new-tokens", 2)
    first, second = (json_of(*command, "--reuse-dir", "prompts") for _ in range(2))
    assert first["reused_tokens"] == 0 and second["reused_tokens"] >= 300
