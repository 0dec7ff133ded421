"""Files that version 2 wrote, for the model of the version 1 fixtures. They are never rewritten."""

import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from kvstream_torch import KVStream, StreamingCache, enable
from tests.helpers import ROOT, relative_error

FIXTURES = ROOT / "tests" / "fixtures"
FOLDER = FIXTURES / "version2"
# Stored prompts serve only the options that read them, so these are not left to the defaults.
OPTIONS = {"format": "int8", "budget": 256, "selector": "sketch", "stickiness": 4, "page": 16}
OPTIONS |= {"prefill": "sparse", "threshold": 1e-4, "scan": "shortlist"}


@pytest.fixture(scope="module")
def model():
    return transformers.AutoModelForCausalLM.from_pretrained(FIXTURES / "version1")


@pytest.fixture(scope="module")
def stored():
    return load_file(FOLDER / "continuations.safetensors")


def test_a_stream_of_beams_with_levelled_keys(stored):
    stream = KVStream.load(FOLDER / "stream.safetensors")
    assert stream.length == 420
    out = stream(*(stored[f"stream.{name}"] for name in "qkv"))
    assert relative_error(out, stored["stream.out"]) < 1e-3


def test_a_padded_cache_with_a_sliding_layer(model, stored):
    cache, ids = StreamingCache.load(FOLDER / "cache.safetensors", model), stored["cache.ids"]
    assert torch.equal(cache.tokens, ids[:, :-4])
    logits = model(ids[:, -4:], attention_mask=ids != 0, past_key_values=cache).logits
    assert relative_error(logits, stored["cache.logits"]) < 1e-3


def test_a_reuse_folder(model, stored, tmp_path):
    shutil.copytree(FOLDER / "reuse", tmp_path, dirs_exist_ok=True)
    with enable(model, reuse_dir=tmp_path, **OPTIONS) as switch:
        wanted = {"output_logits": True, "return_dict_in_generate": True}
        out = model.generate(stored["reuse.ids"], max_new_tokens=1, **wanted)
    assert switch.stats().reused_tokens == 400
    assert relative_error(out.logits[0], stored["reuse.logits"]) < 1e-3
