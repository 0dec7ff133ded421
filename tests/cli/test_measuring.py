"""parity, bench and eval. Nothing here asserts a speed."""

from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch
import transformers

from kvstream_torch import StreamingCache
from kvstream_torch._base.options import Options
from kvstream_torch._cli.eval.comparison import Comparison
from kvstream_torch._cli.eval.needles import hide_needles
from kvstream_torch._measure import shapes
from kvstream_torch._stream import store as _store
from kvstream_torch.kernels.backend import load_kernels
from tests.cli.running import error_of, json_of, kvstream
from tests.hf.models import logits, prompt, tiny
from tests.hf.tokenizer import byte_tokenizer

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

    monkeypatch.setattr(_store, "load_kernels", corrupting)
    result = kvstream(*PARITY, "--kv", "int8", "--kv-evict", "clock")
    assert result.status == 1
    assert "FAIL" in result.out and "PASS" not in result.out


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
    assert "of 12" in kvstream(*flags, "--needles").out
    assert "longer text" in error_of(*flags, "--context", 3000)


@pytest.mark.parametrize("family", ["llama", "gemma4_text", "qwen3_5_text", "qwen4_text"])
def test_eval_scores_what_a_real_prefill_would(family):
    model, ids = tiny(family), prompt(409)
    tokens, options = ids[0].tolist(), {"budget": 256, "format": "q4"}
    measured = Comparison(model, None, tokens[:400], tokens[400:], []).measure(Options(**options))
    dense, ours = (
        logits(model, cache, ids[:, :408], [400, *[1] * 8])[0, 400:].log_softmax(-1)
        for cache in (
            transformers.DynamicCache(config=model.config),
            StreamingCache(model, **options),
        )
    )
    kl = torch.nn.functional.kl_div(ours, dense, log_target=True, reduction="batchmean")
    assert measured["kl"] == pytest.approx(float(kl), rel=0.02)


def test_needles_are_distinct_and_spread_through_the_prompt():
    tokenizer = byte_tokenizer()
    tokens, needles = hide_needles(tokenizer.encode("." * 1300), tokenizer)
    text = tokenizer.decode(tokens)
    depths = [text.index(f"{tokenizer.decode(asked)} {code}.") for asked, code in needles]
    assert (len(text), depths) == (1300, list(range(100, 1300, 100)))
    assert len({needle.code for needle in needles}) == 12
