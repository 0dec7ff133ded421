"""Files that each release wrote, for the model of the version 1 fixtures. They are never rewritten.

`dense.safetensors` holds how release 0.3, or a later file's own, went on from them with
`budget=None`, which does not depend on how pages are selected. Folders are tested in tests/reuse.
"""

import copy

import pytest
import torch
import transformers
from safetensors.torch import load_file

from kvstream_torch import KVStream, StreamingCache
from tests.helpers import ROOT, relative_error, same_bits

FIXTURES = ROOT / "tests" / "fixtures"


@pytest.fixture(scope="module")
def model():
    return transformers.AutoModelForCausalLM.from_pretrained(FIXTURES / "version1")


def path(version, name):
    return FIXTURES / f"version{version}" / f"{name}.safetensors"


@pytest.mark.parametrize(("version", "length"), [(2, 420), (3, 280), (4, 300)])
def test_a_stream_of_beams_with_levelled_keys(version, length):
    stream = KVStream.load(path(version, "stream"), budget=None)
    given = path(version, "continuations")
    assert stream.length == length
    out = stream(*(load_file(given)[f"stream.{name}"] for name in "qkv"))
    assert relative_error(out, load_file(path(version, "dense"))["stream.out"]) < 1e-3


def test_a_stream_that_was_saved_with_minmax_gets_a_sketch():
    stream = KVStream.load(path(3, "minmax"), budget=256)
    keys, values = stream._read()
    assert abs(keys[..., 3].mean() - 300) < 0.2  # a levelled channel
    centred = keys - keys.mean(2, keepdim=True)
    for cell in centred[0, 0, 16:272].norm(dim=1).topk(4).indices + 16:
        out = stream(20 * centred[:, :, [cell]], keys[:, :, :1], values[:, :, :1])
        assert relative_error(out, values[:, :, [cell]]) < 0.01


def test_a_cache_of_version_1(model):
    cache = StreamingCache.load(path(1, "cache"), model, budget=None)
    logits = model(load_file(path(1, "continuation"))["ids"], past_key_values=cache).logits
    assert relative_error(logits, load_file(path(1, "dense"))["cache.logits"]) < 1e-3
    other = copy.deepcopy(model)
    other.model.embed_tokens.weight.data *= 2
    with pytest.raises(ValueError, match="other weights"):
        StreamingCache.load(path(1, "cache"), other)


@pytest.mark.parametrize("version", [2, 3, 4])
def test_a_padded_cache_with_a_sliding_layer(model, version):
    cache = StreamingCache.load(path(version, "cache"), model, budget=None)
    ids = load_file(path(version, "continuations"))["cache.ids"]
    assert torch.equal(cache.tokens, ids[:, :-4])
    logits = model(ids[:, -4:], attention_mask=ids != 0, past_key_values=cache).logits
    assert relative_error(logits, load_file(path(version, "dense"))["cache.logits"]) < 1e-3


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_an_old_cache_selects_under_its_own_options_and_saves_as_todays(model, version, tmp_path):
    old = StreamingCache.load(path(version, "cache"), model)
    old.save(tmp_path / "cache")
    new = StreamingCache.load(tmp_path / "cache", model)
    real = torch.nn.functional.pad(old.streams[1]._real(), (0, 1), value=True)
    step = {"input_ids": torch.full((len(real), 1), 5), "attention_mask": real}
    assert same_bits(*(model(**step, past_key_values=cache).logits for cache in (old, new)))
    assert new.stats().lookups
