import errno
import json
import os
from pathlib import Path

import pytest
import torch

from kvstream_torch import KVStream, StreamingCache, dump_kv_select, read_trace, replay
from tests.helpers import FAST_BACKENDS, SPARSE, decode, filled, part, random_qkv, same_bits
from tests.hf.models import generate, prompt, tiny
from tests.stream.packing import next_tokens, packed_cache, run_pass


@pytest.mark.parametrize("backend", FAST_BACKENDS)
@pytest.mark.parametrize("evict", ["clock", "lrfu"])
@pytest.mark.parametrize(("resident", "half_life"), [(64, 64), (320, 64), (320, 2.5), (2048, 64)])
def test_a_replay_gives_the_live_runs_misses(tmp_path, backend, evict, resident, half_life):
    qkv = random_qkv(1000, batch=2, backend=backend)
    options = {"evict": evict, "resident": resident, "half_life": half_life, "stickiness": 1}
    stream = filled(qkv, 100, budget=256, **options)
    with dump_kv_select(stream, tmp_path / "trace"):
        out = decode(stream, qkv, [1, 1, 3, 1] * 150)
    report, stats = replay(tmp_path / "trace"), stream.stats()
    row = report["policies"][evict]
    assert (report["lookups"], row["misses"]) == (stats.lookups, stats.misses)
    assert row["overflows"] == stats.overflows
    assert same_bits(out, decode(filled(qkv, 100, budget=256, **options), qkv, [1, 1, 3, 1] * 150))


def test_a_models_trace_names_its_pools_and_holds_softmax_weights(tmp_path):
    cache = StreamingCache(tiny(), **SPARSE)
    with dump_kv_select(cache, tmp_path / "trace"):
        generate(tiny(), cache, prompt(500, batch=2), tokens=4)
    pools = json.loads((tmp_path / "trace.json").read_text())["pools"]
    assert len({(pool["layer"], pool["sequence"], pool["head"]) for pool in pools}) == 8
    calls = list(read_trace(tmp_path / "trace"))
    assert [call.pool for call in calls] == [pool["pool"] for pool in pools] * 3
    assert all(0 < call.weights.sum() < 2 for call in calls)  # two query heads for each pool
    assert not any(stream._select_hooks for stream in cache.streams.values())


def test_a_short_context_leaves_a_trace_of_no_calls(tmp_path):
    stream = KVStream(2, 32)
    with dump_kv_select(stream, tmp_path / "trace"):
        decode(stream, random_qkv(20))
    assert replay(tmp_path / "trace")["calls"] == 0


def test_the_sidecar_records_what_a_trace_cannot_express(tmp_path):
    qkv = random_qkv(402, batch=2)
    stream = filled(qkv, 400, **SPARSE)
    with dump_kv_select(stream, tmp_path / "trace"):
        decode(stream, qkv)
        stream.truncate(400), stream.reorder(torch.tensor([1, 0])), stream.reset()
    events = json.loads((tmp_path / "trace.json").read_text())["events"]
    assert events == {"rollback": 1, "reorder": 1, "reset": 1}
    with pytest.warns(UserWarning, match="rollback"):
        replay(tmp_path / "trace")


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "full"), KeyboardInterrupt()])
def test_a_write_that_stops_part_way_leaves_whole_records(tmp_path, monkeypatch, error):
    qkv, write = random_qkv(402), os.write
    stream = filled(qkv, 400, **SPARSE)

    def write_some(descriptor, data):
        write(descriptor, data[:10])
        raise error

    with pytest.raises(type(error)), dump_kv_select(stream, tmp_path / "trace"):
        stream(*part(qkv, 400, 401))
        assert len(read_trace(tmp_path / "trace")) == 2  # already on disk
        monkeypatch.setattr(os, "write", write_some)
        stream(*part(qkv, 401))
    monkeypatch.undo()
    assert (len(read_trace(tmp_path / "trace")), stream.length) == (2, 401)


def test_a_path_that_is_unwritable_or_in_use_is_refused(tmp_path):
    stream = KVStream(2, 32)
    with dump_kv_select(stream, tmp_path / "trace"):
        for path in (tmp_path / "trace", tmp_path, Path(tmp_path, "absent", "trace")):
            with pytest.raises(ValueError, match="writ"), dump_kv_select(stream, path):
                pass


def test_a_packed_caches_trace_gives_its_misses_and_notes_a_row_that_is_reused(tmp_path):
    cache, qkv = packed_cache(rows=2, layers=2, budget=256, resident=320), random_qkv(700)
    rows = [cache.admit(600), cache.admit(500)]
    with dump_kv_select(cache, tmp_path / "trace"):
        for counts in [(600, 500), *[(1, 1)] * 40]:
            feeds = zip(rows, counts, strict=True)
            run_pass(cache, {row: next_tokens(cache, row, qkv, n) for row, n in feeds})
        cache.release(rows[0])
    with pytest.warns(UserWarning, match="the live run had reset"):
        report, stats = replay(tmp_path / "trace"), cache.stats()
    assert report["lookups"] == stats.lookups
    assert report["policies"]["clock"]["misses"] == stats.misses
    sidecar = json.loads((tmp_path / "trace.json").read_text())
    assert len(sidecar["pools"]) == 8 and sidecar["events"]["reset"] == 1
    assert not any(cache.hooks.values())
