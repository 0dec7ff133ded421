"""What --model and --context accept."""

import re
import shutil

import pytest
import transformers

from kvstream_torch._memory.positions import most_positions, trained_context
from kvstream_torch._memory.shapes import outline
from tests.cli.running import error_of, json_of, kvstream
from tests.cli.serving import serving
from tests.hf.models import build, qwen_vl
from tests.hf.tokenizer import byte_tokenizer

ORIGINAL = "original_max_position_embeddings"
LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONG = ("--raw", "--prompt", "a" * 300, "--max-new-tokens", 2, "--device", "cpu")


def saved(folder, family="llama", **changes):
    build(family, vocab_size=257, max_position_embeddings=128, **changes).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("stated", "rope", "context"),
    [
        (40960, {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 32768}, 131072),  # Qwen3
        (32768, {"rope_type": "yarn", "factor": 4.0}, 131072),
        (131072, {"rope_type": "yarn", "factor": 32.0, ORIGINAL: 4096}, 131072),  # gpt-oss
        (4096, {"rope_type": "dynamic", "factor": 2.0}, 8192),
        (16384, {"rope_type": "linear", "factor": 4.0}, 16384),
        (131072, {"rope_type": "llama3", "factor": 32.0, ORIGINAL: 8192} | LLAMA3, 131072),
    ],
)
def test_the_trained_context_follows_the_scaling(stated, rope, context):
    config = transformers.LlamaConfig(
        num_hidden_layers=1,
        max_position_embeddings=stated,
        rope_parameters=rope | {"rope_theta": 1e4},
    )
    model = outline(config)
    assert (trained_context(model), most_positions(model)) == (context, None)


def test_scaling_may_belong_to_one_kind_of_layer():
    model = outline(transformers.Gemma3TextConfig(num_hidden_layers=1, max_position_embeddings=99))
    model.config.rope_parameters["full_attention"] |= {"rope_type": "yarn", "factor": 2.0}
    assert trained_context(model) == 198


def test_a_context_that_yarn_extends_needs_no_flag(tmp_path):
    rope = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 128, "rope_theta": 1e4}
    result = kvstream("generate", "--model", saved(tmp_path, rope_parameters=rope), *LONG)
    assert result.status == 0 and "trained for" not in result.err


def test_an_explicit_context_past_the_trained_one_warns_and_runs(tmp_path, document, capsys):
    model = saved(tmp_path / "model")
    assert "--context" in error_of("generate", "--model", model, *LONG)
    for command in (("generate", *LONG), ("eval", document, "--tokens", 8, "--no-split")):
        result = kvstream(*command, "--model", model, "--context", 400)
        assert result.status == 0 and "is trained for 128 tokens" in result.err
    with serving(model, "--context", 400) as served:
        assert served.complete("a" * 300, max_tokens=2).usage.prompt_tokens == 300
    assert "is trained for 128 tokens" in capsys.readouterr().err


@pytest.mark.parametrize("family", ["gpt2", "opt"])
def test_a_table_of_positions_cannot_be_exceeded(family, tmp_path):
    model = saved(tmp_path, family, head_dim=..., num_key_value_heads=...)
    assert "lower --context" in error_of("generate", "--model", model, *LONG, "--context", 400)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (b'{\n"eos_token_id": 5,\n}', "line 3"),
        (b"\xef\xbb\xbf{}", "BOM"),
        (b"\xff\xfe{\0}\0", "UTF-8"),
    ],
)
def test_a_generation_config_that_does_not_parse_is_refused(text, words, tmp_path, folder):
    shutil.copy(folder / "config.json", tmp_path)
    assert json_of("plan", "--model", tmp_path, "--context", 9)["fits"]  # it may be absent
    (tmp_path / "generation_config.json").write_bytes(text)
    error = error_of("generate", "--model", tmp_path, *LONG)
    assert "generation_config.json" in error and words in error


def test_a_model_that_plan_accepts_as_one_that_sees_also_loads(tmp_path):
    model = qwen_vl()
    model.resize_token_embeddings(257, mean_resizing=False)
    model.save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    assert json_of("generate", "--model", tmp_path, *LONG)["prompt_tokens"] == 300


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("{", "\ufeff{", "BOM"),
        ('"yarn"', '"yarn",', r"line \d+ column"),
        ('"yarn"', '"YaRN"', "does not know 'YaRN'"),
        ("4.25", "Infinity", "RoPE factor"),
        ('"hidden_size": 4096', '"hidden_size": "4096"', "hidden_size.*expected int"),
    ],
)
def test_a_slip_in_a_config_that_was_edited_by_hand_is_named(old, new, words, tmp_path):
    rope = {"rope_type": "yarn", "factor": 4.25, "rope_theta": 1e4}
    text = transformers.LlamaConfig(num_hidden_layers=1, rope_parameters=rope).to_json_string()
    (tmp_path / "config.json").write_text(text.replace(old, new, 1), encoding="utf-8")
    assert re.search(words, error_of("plan", "--model", tmp_path, "--context", 9))
