"""parity, bench and eval. Nothing here asserts a speed."""

import json
import re
from dataclasses import replace
from importlib.util import find_spec

import pytest

from kvstream_torch._measure import shapes
from kvstream_torch._stream import backends
from kvstream_torch.kernels.backend import load_kernels
from tests.cli.running import error_of, json_of, kvstream

PARITY = ("parity", "--context", "2k", "--calls", 8)


def plot_flags(tmp_path):
    return ("--plot", tmp_path / "plot.png") if find_spec("matplotlib") else ()


def test_parity_passes_for_every_format_and_policy():
    result = json_of(*PARITY)
    assert len(result["cases"]) == 18
    assert all(case["passed"] and case["overflows"] for case in result["cases"])


@pytest.mark.parametrize("everywhere", [False, True])
def test_parity_fails_on_a_corrupted_slot(monkeypatch, everywhere):
    def corrupting(backend):
        def fetch(store, pool, selection):
            load_kernels(backend).fetch(store, pool, selection)
            if everywhere:
                pool.data[..., :1024] = 0
            elif pool.max_slots == 16:
                pool.data[0, 0, 3, 1100] ^= 64

        return replace(load_kernels(backend), fetch=fetch)

    monkeypatch.setattr(backends, "load_kernels", corrupting)
    result = kvstream(*PARITY, "--kv", "int8", "--kv-evict", "clock")
    assert result.status == 1
    assert "FAIL" in result.out and "PASS" not in result.out


def test_parity_fails_when_selection_looks_the_wrong_way(monkeypatch):
    def misled(backend):
        def scan(store, query, *rest):
            load_kernels(backend).scan(store, replace(query, q=-query.q), *rest)

        return replace(load_kernels(backend), scan=scan)

    monkeypatch.setattr(backends, "load_kernels", misled)
    result = kvstream(*PARITY, "--kv", "int8", "--kv-evict", "clock", "--json")
    (case,) = json.loads(result.out)["cases"]
    assert result.status == 1 and case["identical"]
    assert case["error"] < 0.02 and case["selection_error"] > 0.5


def test_bench_runs_ours_beside_the_peers(monkeypatch, tmp_path):
    monkeypatch.setitem(shapes.SHAPES, "tiny", shapes.ModelShape(2, 64, 64, 4, 2, 32, 96, False))
    flags = ("--shape", "tiny", "--contexts", "300,2k", "--tokens", 2, "--kv-budget", 256)
    flags += ("--device", "cpu", "--dtype", "float32", *plot_flags(tmp_path))
    result = json_of("bench", *flags, "--prefill-rounds", 2)
    rows = {(row["cache"], row["context"]): row for row in result["rows"]}
    assert {name for name, _ in rows} == {"kvstream", "static", "dynamic", "quantized"}
    assert rows["dynamic", 2048]["device_bytes"] == 2 * 2 * 2 * (2048 + 5) * 32 * 4
    assert rows["kvstream", 300]["prefill_s"] and rows["kvstream", 2048]["prefill_s"] is None
    assert rows["kvstream", 2048]["host_bytes"] and result["floor_ms"]
    text = kvstream("bench", *flags, "--caches", "kvstream:lrfu,offloaded").out
    assert "random data" in text and "Skipped offloaded" in text


def test_bench_of_a_real_model_skips_what_it_cannot_hold(folder):
    flags = ("--model", folder, "--contexts", "2k,8k", "--tokens", 1, "--caches", "kvstream")
    short, long = json_of("bench", *flags)["rows"]
    assert short["ms_per_token"] and "4,096" in long["skipped"]


def test_bench_of_the_whole_job_on_a_text(folder, document, tmp_path):
    flags = ("bench", "--model", folder, "--text", document, "--tokens", 3, "--kv-budget", 256)
    result = kvstream(*flags, "--contexts", 900, "--json", *plot_flags(tmp_path))
    rows = json.loads(result.out)["rows"]
    assert [row["cache"] for row in rows] == ["kvstream", "static", "dynamic"]
    assert all(row["total_s"] > row["first_token_s"] and row["empty_ms"] for row in rows)
    assert rows[0]["cells"] <= 256 and "random" not in result.out
    assert "dynamic at 900: chunk 900, first token s" in result.err
    assert "longer text" in error_of(*flags, "--contexts", "3k")
    assert "real model" in error_of("bench", "--text", document, "--shape", "smollm2-135m")
    assert "compiled" in error_of(*flags, "--caches", "dynamic+compiled")
    assert "unknown option" in error_of(*flags, "--caches", "kvstream:size=1")


def test_bench_of_one_layer():
    ours, dense = json_of("bench", "--attention", "2x3x32", "--contexts", "9k", "--tokens", 2)[
        "rows"
    ]
    assert (ours["cache"], dense["cache"]) == ("kvstream", "dense")
    assert ours["device_bytes"] < dense["device_bytes"]
    assert "4x4x64" in error_of("bench", "--attention", "big")
    assert "--caches" in error_of("bench", "--attention", "1x1x32", "--caches", "static")


def test_eval_ranks_settings_by_their_loss(folder, document, tmp_path):
    flags = ("eval", document, "--model", folder, "--tokens", 16, "--dtype", "float32")
    result = json_of(*flags, "--kv", "fp16,q4", "--kv-budget", "all,256", *plot_flags(tmp_path))
    kl = {row["label"]: row["kl"] for row in result["settings"]}
    assert kl["format=fp16 budget=all"] < 1e-5 < kl["format=q4 budget=all"]
    assert kl["format=q4 budget=all"] < kl["format=fp16 budget=256"]
    exact = result["settings"][0]
    assert exact["top_agreement"] == 1
    assert exact["perplexity"] == pytest.approx(result["dense"]["perplexity"], rel=1e-3)
    assert exact["intervals"]["kl"][1] < 1e-5
    assert set(exact["losses"]) == {"prefill", "selection", "format"}
    assert "longer text" in error_of(*flags, "--context", 3000)


def test_eval_asks_each_task_beside_dense_attention(folder, document, tmp_path):
    flags = ("eval", document, "--model", folder, "--tokens", 4, "--tasks", "copying,chain")
    flags += ("--items", 32, "--keep", tmp_path / "runs")
    result = json_of(*flags, "--no-split")
    (row,) = result["settings"]
    assert row["tasks"]["chain"]["recall"]["items"] == 8 and not row["losses"]
    assert sum(part["items"] for part in row["by_depth"]) == row["recall"]["items"] == 24
    assert len(list((tmp_path / "runs").iterdir())) == 3
    assert re.search(r"copying +\d+ of 16 .*\nchain +0 of 8", kvstream(*flags).out)
    assert "removed; 'keys'" in error_of(*flags, "--needles")
    assert "cannot keep runs" in error_of(*flags, "--keep", document)
    assert "fewer tasks" in error_of(*flags, "--context", 400)
