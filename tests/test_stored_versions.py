"""Files that releases 0.2 and 0.3 wrote, in versions 2 and 3 of the format, for the model of the
version 1 fixtures. They are never rewritten."""

import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from kvstream_torch import KVStream, StreamingCache, enable
from tests.helpers import ROOT, relative_error

FIXTURES = ROOT / "tests" / "fixtures"
# Stored prompts serve only the options that read them, so these are not left to the defaults.
_BOTH = {"selector": "sketch", "stickiness": 4, "page": 16}
_BOTH |= {"prefill": "sparse", "threshold": 1e-4, "scan": "shortlist"}
OPTIONS = {
    2: _BOTH | {"format": "int8", "budget": 256, "tail": "drop"},
    3: _BOTH | {"format": "k8v4", "budget": 512, "tail": "sample"},
}
each_version = pytest.mark.parametrize("version", OPTIONS)


@pytest.fixture
def model():
    return transformers.AutoModelForCausalLM.from_pretrained(FIXTURES / "version1")


def stored(version):
    return load_file(FIXTURES / f"version{version}" / "continuations.safetensors")


def copy_folder(version, target):
    shutil.copytree(FIXTURES / f"version{version}" / "reuse", target, dirs_exist_ok=True)


def resume(model, version):
    wanted = {"output_logits": True, "return_dict_in_generate": True}
    return model.generate(stored(version)["reuse.ids"], max_new_tokens=1, **wanted).logits[0]


@pytest.mark.parametrize(("version", "length"), [(2, 420), (3, 280)])
def test_a_stream_of_beams_with_levelled_keys(version, length):
    stream = KVStream.load(FIXTURES / f"version{version}" / "stream.safetensors")
    assert (stream.length, stream._options.tail) == (length, OPTIONS[version]["tail"])
    out = stream(*(stored(version)[f"stream.{name}"] for name in "qkv"))
    assert relative_error(out, stored(version)["stream.out"]) < 1e-3


@each_version
def test_a_padded_cache_with_a_sliding_layer(model, version):
    cache = StreamingCache.load(FIXTURES / f"version{version}" / "cache.safetensors", model)
    ids = stored(version)["cache.ids"]
    assert torch.equal(cache.tokens, ids[:, :-4])
    logits = model(ids[:, -4:], attention_mask=ids != 0, past_key_values=cache).logits
    assert relative_error(logits, stored(version)["cache.logits"]) < 1e-3


@each_version
def test_a_reuse_folder(model, version, tmp_path):
    copy_folder(version, tmp_path)
    with enable(model, reuse_dir=tmp_path, **OPTIONS[version]) as switch:
        logits = resume(model, version)
    assert switch.stats().reused_tokens == 400
    assert relative_error(logits, stored(version)["reuse.logits"]) < 1e-3


def test_a_folder_of_version_2_serves_the_default_tail_and_is_left_as_it_was(model, tmp_path):
    copy_folder(2, tmp_path)
    before = {path: path.read_bytes() for path in (tmp_path / "v2").glob("*.*")}
    options = {name: value for name, value in OPTIONS[2].items() if name != "tail"}
    with enable(model, reuse_dir=tmp_path, **options) as switch:
        resume(model, 2)
        assert switch.stats().reused_tokens == 400
        assert {path: path.read_bytes() for path in (tmp_path / "v2").glob("*.*")} == before
        switch.clear()
    assert not list(tmp_path.rglob("*.*"))


@pytest.mark.parametrize(("version", "change"), [(2, {"budget": 512}), (3, {"tail": "drop"})])
def test_other_options_do_not_find_a_folder(model, version, change, tmp_path):
    copy_folder(version, tmp_path)
    with enable(model, reuse_dir=tmp_path, **OPTIONS[version] | change) as switch:
        resume(model, version)
    assert switch.stats().reused_tokens == 0


def test_version_2_does_not_serve_a_model_edited_in_ways_that_it_did_not_record(model, tmp_path):
    copy_folder(2, tmp_path)
    with enable(model, reuse_dir=tmp_path, **OPTIONS[2]) as switch:
        model.model.embed_tokens.embed_scale.mul_(0.1)
        resume(model, 2)
    assert switch.stats().reused_tokens == 0
