"""KVStream.save and load, and the files that they write."""

import json
import os
import stat

import pytest
import torch
from safetensors import safe_open

from kvstream_torch import KVStream, dump_kv_select
from kvstream_torch._base.files import atomic_write
from kvstream_torch._saving import stream_file
from tests.helpers import FAST_BACKENDS, ROOT, SPARSE, decode, filled, part, random_qkv, same_bits


@pytest.mark.parametrize("backend", FAST_BACKENDS)
@pytest.mark.parametrize("format", ["int8", "q4"])
def test_a_loaded_stream_goes_on_as_the_saved_one(tmp_path, backend, format):
    qkv = random_qkv(700, batch=2, dtype=torch.bfloat16, backend=backend)
    stream = KVStream(2, 32, format=format, evict="forecast", prefill="stepwise", **SPARSE)
    stream(*part(qkv, 0, 600), mask=torch.rand(2, 600, device=qkv[0].device) > 0.2)
    stream(*part(qkv, 600, 603))
    stream.save(tmp_path / "stream")
    loaded = KVStream.load(tmp_path / "stream", device=qkv[0].device)
    loaded._check()
    assert repr(loaded) == repr(stream)
    assert same_bits(decode(loaded, qkv, [1, 80, 16]), decode(stream, qkv, [1, 80, 16]))


def test_options_may_change_but_for_those_that_made_the_bytes(tmp_path):
    KVStream(2, 32, format="fp8").save(tmp_path / "unused")
    loaded = KVStream.load(tmp_path / "unused", budget=512)
    assert (loaded.length, repr(loaded)) == (0, repr(KVStream(2, 32, format="fp8", budget=512)))
    with pytest.raises(ValueError, match="format=fp8"):
        KVStream.load(tmp_path / "unused", format="q4")


def test_a_whole_models_file_names_its_own_loader():
    with pytest.raises(ValueError, match=r"StreamingCache\.load"):
        KVStream.load(ROOT / "tests/fixtures/version1/cache.safetensors")


@pytest.fixture
def beams():
    """Sixteen rows with one prompt, which then part into four families."""
    stream = filled(random_qkv(8000, dtype=torch.float16), 8000, **SPARSE)
    for rows in ([0] * 4, [3, 1, 0, 2] * 4):
        stream.reorder(rows)
        stream.append(*random_qkv(150, batch=len(rows), dtype=torch.float16)[1:])
    return stream


def test_shared_pages_are_written_once_and_shared_again(tmp_path, beams):
    beams.save(tmp_path / "beams")
    held = beams.stats().host_bytes
    with safe_open(tmp_path / "beams", "pt") as file:
        assert sum(file.get_tensor(f"stream.pages.{row}").nbytes for row in range(16)) <= held
    loaded = KVStream.load(tmp_path / "beams")
    loaded._check()
    assert loaded.stats().host_bytes <= held
    assert all(map(same_bits, loaded._read(), beams._read()))
    new = random_qkv(2, batch=16, dtype=torch.float16)
    assert same_bits(loaded(*new), beams(*new))


@pytest.mark.parametrize("share", [[1, 3], [-1, 3], [0, 999], [0, -1], [0, 1.0], [0], [0, 3]])
def test_shares_that_cannot_be_are_refused(tmp_path, monkeypatch, beams, share):
    write = stream_file.write_archive

    def write_wrongly(path, entries, description, **options):
        description = json.loads(json.dumps(description))
        description["stream"]["shares"][1] = share
        write(path, entries, description, **options)

    monkeypatch.setattr(stream_file, "write_archive", write_wrongly)
    beams.save(tmp_path / "beams")
    with pytest.raises(ValueError, match="damaged"):
        KVStream.load(tmp_path / "beams")


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("earlier", [0o600, 0o640, 0o666])
def test_saving_over_a_file_keeps_its_mode_unless_it_is_private(tmp_path, earlier):
    path, plain = tmp_path / "stream", tmp_path / "plain"
    KVStream(2, 32).save(path)
    plain.touch()
    assert mode(path) == mode(plain)
    path.chmod(earlier)
    KVStream(2, 32).save(path)
    assert mode(path) == earlier
    with atomic_write(path, private=True) as file:
        assert stat.S_IMODE(os.fstat(file.fileno()).st_mode) == 0o600
    assert mode(path) == 0o600


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    stream = filled(random_qkv(20), 20)
    with dump_kv_select(stream, "~/trace"):
        stream.save("~/stream")
    assert KVStream.load("~/stream").length == 20
    assert {path.name for path in tmp_path.iterdir()} == {"stream", "trace", "trace.json"}


@pytest.mark.parametrize("ending", ["/", "/."])
def test_a_path_that_names_a_folder_is_refused_though_there_is_none(tmp_path, ending):
    stream, path = KVStream(2, 32), f"{tmp_path}/absent{ending}"
    with pytest.raises(ValueError, match="folder"):
        stream.save(path)
    with pytest.raises(ValueError, match="folder"), dump_kv_select(stream, path):
        pass
    assert not list(tmp_path.iterdir())
