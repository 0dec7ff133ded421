import errno
import json
import os
import random
import tracemalloc
import zlib
from itertools import accumulate

import pytest
import torch
from safetensors import safe_open

from kvstream_torch import StreamingCache
from tests.helpers import SPARSE, same_bits
from tests.hf.models import build, generate, logits, prompt, tiny


@pytest.fixture
def saved(tmp_path):
    cache = StreamingCache(tiny(), **SPARSE)
    logits(tiny(), cache, prompt(300), [298, 2])
    cache.save(tmp_path / "cache")
    return tmp_path / "cache"


def sealed(body):
    return body + zlib.crc32(body).to_bytes(4, "little")


def test_the_file_is_safetensors_with_a_version_and_a_model(saved):
    with safe_open(saved, "pt") as file:
        assert file.metadata()["version"] == "4"
        assert json.loads(file.metadata()["description"])["model"]["type"] == "llama"


def test_an_empty_cache_and_a_padded_batch(tmp_path):
    model, ids = tiny(), prompt(400, batch=2)
    ids[0, :150] = 0
    StreamingCache(model, **SPARSE).save(tmp_path / "cache")
    cache = StreamingCache.load(tmp_path / "cache", model)
    ids = generate(model, cache, ids)
    cache.save(tmp_path / "cache")
    loaded = StreamingCache.load(tmp_path / "cache", model)
    assert torch.equal(generate(model, loaded, ids), generate(model, cache, ids))


def test_a_loaded_cache_rolls_back_as_its_original_does(tmp_path):
    model, ids = tiny(), prompt(470)
    cache = StreamingCache(model, **SPARSE)
    logits(model, cache, ids, [450, 10, 10])
    cache.save(tmp_path / "cache")
    loaded = StreamingCache.load(tmp_path / "cache", model)
    for each in (cache, loaded):
        each.crop(-12)
    assert same_bits(*(logits(model, each, ids[:, :9]) for each in (cache, loaded)))


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: build("llama", seed=1), "another model"),
        (lambda: build("qwen2"), "another model"),
        (lambda: build("llama", rope_theta=5.0), "rotary"),
        (lambda: build("llama").half(), "dtype"),
    ],
)
def test_another_models_file_is_refused(saved, other, message):
    with pytest.raises(ValueError, match=message):
        StreamingCache.load(saved, other())


def test_the_format_cannot_change(saved):
    with pytest.raises(ValueError, match="format=int8"):
        StreamingCache.load(saved, tiny(), format="q4")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-100], "cut short"),
        (lambda data: b"", "cut short"),
        (lambda data: data[:-999] + bytes([data[-999] ^ 1]) + data[-998:], "checksum"),
        (lambda data: data.replace(b'"version": "4"', b'"version": "5"'), "newer"),
    ],
)
def test_a_damaged_or_newer_file_is_refused(saved, damage, message):
    saved.write_bytes(damage(saved.read_bytes()))
    with pytest.raises(ValueError, match=message):
        StreamingCache.load(saved, tiny())


def test_fuzzed_files_with_a_true_checksum_load_or_are_refused(saved):
    data, rng, refused = saved.read_bytes()[:-4], random.Random(0), 0
    header = 8 + int.from_bytes(data[:8], "little")
    digits = [at for at in range(header) if data[at : at + 1].isdigit()]
    for trial in range(300):
        body = bytearray(data)
        at = rng.choice([rng.choice(digits), rng.randrange(header), header + rng.randrange(9000)])
        body[at] = rng.choice(b"0123456789-") if trial % 2 else rng.randrange(256)
        saved.write_bytes(sealed(body))
        try:
            cache = StreamingCache.load(saved, tiny())
        except ValueError:
            refused += 1
        else:
            assert logits(tiny(), cache, prompt(1)).shape == (1, 1, 96)
    assert 0 < refused < 300


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "full"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_earlier_file(saved, monkeypatch, error):
    def fail(descriptor):
        raise error

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(error)):
        StreamingCache(tiny()).save(saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


def test_saving_holds_no_second_copy_of_the_pages(tmp_path):
    cache = StreamingCache(tiny())
    for stream in cache.streams.values():
        stream.append(*torch.randn(2, 1, 2, 90_000, 32))
    tracemalloc.start()
    with torch.profiler.profile(profile_memory=True) as profile:
        cache.save(tmp_path / "cache")
        in_python = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    changes = sorted(profile.events(), key=lambda event: event.time_range.start)
    in_torch = max(accumulate(event.self_cpu_memory_usage for event in changes))
    assert in_python + in_torch < (tmp_path / "cache").stat().st_size / 8
