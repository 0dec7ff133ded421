"""--model with a file in llama.cpp's format."""

import re
import shutil

import pytest
import torch
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

pytest.importorskip("gguf")

import gguf

from kvstream_torch._cli.models import Checkpoint
from tests.cli.running import error_of, json_of, kvstream
from tests.hf.tokenizer import byte_tokenizer

TEMPLATE = "{% for m in messages %}{{ m.role }}:{{ m.content }}<|done|>{% endfor %}"
EOS, DONE = 257, 258
SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 259}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 32768}
ORIGINAL = "original_max_position_embeddings"
LLAMA_3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL: 8192}


def llama(**rope):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SIZES, rope_parameters={"rope_theta": 5e5, **rope})
    config.initializer_range = 0.3
    return transformers.LlamaForCausalLM(config).eval()


def written(path, model, kind="F32", architecture="llama", without="", more=lambda writer: None):
    """As llama.cpp's converter writes a Llama."""
    config, writer = model.config, gguf.GGUFWriter(path, architecture)
    rope = config.rope_parameters
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(torch.arange(0, config.head_dim, 2) / config.head_dim)
        divisors = plain / ROPE_INIT_FUNCTIONS["llama3"](config)[0]
        writer.add_tensor("rope_freqs.weight", divisors.numpy())
    elif rope["rope_type"] != "default":
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
        writer.add_rope_scaling_orig_ctx_len(rope.get(ORIGINAL, 8192))
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list([*byte_tokenizer().convert_ids_to_tokens(range(257)), "</s>", "<|done|>"])
    writer.add_token_types([gguf.TokenType.NORMAL] * 257 + [gguf.TokenType.CONTROL] * 2)
    writer.add_token_scores([0.0] * 259)
    writer.add_eos_token_id(EOS)
    writer.add_chat_template(TEMPLATE)
    more(writer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.state_dict().items():
        if re.search("[qk]_proj", name):  # it keeps a rotary pair side by side
            weight = (
                weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        own = gguf.GGMLQuantizationType[kind if weight.dim() == 2 else "F32"]
        if not without or without not in name:
            stored = gguf.quantize(weight.numpy(), own)
            writer.add_tensor(names.get_name(name, (".weight",)), stored, raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize(
    "rope",
    [
        {},
        LLAMA_3 | {"factor": 32.0},
        {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 8192},
        {"rope_type": "linear", "factor": 8.0},
    ],
    ids=["plain", "llama 3", "yarn", "linear"],
)
def test_a_file_gives_its_models_logits_far_into_the_context(tmp_path, rope):
    model = llama(**rope)
    loaded = Checkpoint(str(written(tmp_path / "blob", model)), "cpu", "fp32").load()
    given = {"input_ids": torch.arange(1, 17)[None], "position_ids": torch.arange(16)[None] * 2000}
    given["attention_mask"] = torch.ones(1, 16)
    torch.testing.assert_close(loaded(**given).logits, model(**given).logits, atol=1e-3, rtol=0)
    assert loaded.generation_config.eos_token_id == [EOS, DONE]


def test_the_expansion_is_told_beforehand_and_planned_for(tmp_path, monkeypatch):
    model = llama()
    path = written(tmp_path / "tiny.gguf", model, "Q4_0")
    hub = {("someone/tiny-GGUF", "tiny.gguf"): str(path)}
    monkeypatch.setattr("kvstream_torch._cli.gguf_file.hf_hub_download", lambda *key: hub[key])
    flags = "--model", "someone/tiny-GGUF:tiny.gguf", "--device", "cpu", "--dtype", "fp32"
    result = kvstream("generate", *flags, "--prompt", "Hi", "--max-new-tokens", 2)
    times = 4 * model.num_parameters() / path.stat().st_size
    assert result.status == 0
    assert 0 < result.err.index(f"({times:.1f} times)") < result.err.index("loading")
    model.save_pretrained(tmp_path / "plain")
    plain, own = (
        json_of("plan", "--model", name, *flags[2:], "--context", 9)
        for name in (tmp_path / "plain", path)
    )
    sizes = [key for key in plain if "weight" in key]
    assert sizes and all(own[key] == plain[key] for key in sizes)
    assert "cannot fetch other.gguf" in error_of(
        "plan", "--model", "a/b:other.gguf", "--context", 9
    )


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"architecture": "granite"}, "architecture granite is not supported"),
        ({"without": "up_proj"}, "finds no model.layers.0.mlp.up_proj.weight"),
        ({"more": lambda writer: writer.add_uint16("split.count", 2)}, "llama-gguf-split"),
        ({"model": llama(**LLAMA_3 | {"factor": 8.0, ORIGINAL: 1024})}, "its RoPE frequencies"),
    ],
)
def test_what_transformers_cannot_read_is_refused_with_the_reason(tmp_path, changes, words):
    path = written(tmp_path / "tiny.gguf", **{"model": llama()} | changes)
    with pytest.raises(ValueError, match=f"{words}.*the transformers checkpoint"):
        Checkpoint(str(path), "cpu", "fp32").load()


def test_a_name_that_is_no_whole_file_is_refused(tmp_path, folder):
    whole = written(tmp_path / "tiny.gguf", llama()).read_bytes()
    (tmp_path / "cut.gguf").write_bytes(whole[:-5000])
    shutil.copy(folder / "config.json", tmp_path)  # some GGUF repositories have one
    for name, words in [
        (tmp_path, "one of its files"),
        (tmp_path / "cut.gguf", "cannot load the configuration"),
        ("absent.gguf", "there is no file"),
        ("someone/Model-GGUF", "someone/Model-GGUF:FILE.gguf"),
        ("someone/Model-GGUF:Q4_K_M", "someone/Model-GGUF:FILE.gguf"),
        (folder / "config.json", "is a file"),
    ]:
        assert words in error_of("plan", "--model", name, "--context", 9)
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    assert json_of("plan", "--model", tmp_path, "--context", 9)["fits"]
