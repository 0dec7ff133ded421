"""Capacity, refusals, and vLLM for those who do not ask for us."""

import logging
import re
from importlib.metadata import entry_points
from types import SimpleNamespace

import pytest
import vllm
from vllm.v1.attention.backends.registry import AttentionBackendEnum

import kvstream_torch
from kvstream_torch._vllm import plugin
from tests.helpers import ROOT

from .engines import BLOCK, ENGINE, EXACT, engine, generate, greedy, stats, text, worker


@pytest.fixture
def log(caplog):
    logger = logging.getLogger("vllm")
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)


def test_the_manuals_example(monkeypatch):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/vllm.md").read_text(), re.DOTALL)
    monkeypatch.setattr(vllm, "LLM", lambda name, **ours: ours)
    exec(code.replace("64g", "64m"), names := {})
    with engine(**names["llm"]) as llm:
        assert worker(llm).passes.cache.layers[0].options.evict == "lrfu"


def test_the_cache_is_consistent_after_the_last_capture(monkeypatch):
    from vllm.v1.worker.cpu_worker import CPUWorker

    def capture(self):
        self.passes.prepare_capture(SimpleNamespace(num_actual_tokens=2))
        return warm_up(self)

    warm_up = CPUWorker.compile_or_warm_up_model
    monkeypatch.setattr(CPUWorker, "compile_or_warm_up_model", capture)
    with engine() as llm:
        assert worker(llm).passes.plan is None
        llm.collective_rpc("kvstream_check")


def test_the_entry_point_makes_the_backend_known():
    (ours,) = entry_points(group="vllm.general_plugins", name="kvstream")
    ours.load()()
    assert AttentionBackendEnum["KVSTREAM"].get_class().get_name() == "KVSTREAM"


def test_the_log_gives_the_capacity_that_vllm_counts_beside_the_stock_backends(log):
    with engine(ours={"ram": "1g", "resident": 256}, block_size=None) as llm:
        capacity = stats(llm)["capacity"]
        assert capacity == 512 * (llm.llm_engine.vllm_config.cache_config.num_gpu_blocks - 1)
        assert stats(llm)["device_limit"] <= ENGINE["kv_cache_memory_bytes"]
    stock = ENGINE["kv_cache_memory_bytes"] // (2 * 2 * 2 * 32 * 4)
    assert capacity > 4 * stock
    assert re.search(f"holds {capacity:,} tokens, .* stock backend .* {stock:,};", log.text)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_an_automatic_length_is_what_ram_holds(family):
    with engine(family, EXACT | {"ram": "1m"}, max_model_len=-1, max_num_seqs=1) as llm:
        assert llm.llm_engine.model_config.max_model_len == stats(llm)["capacity"] == 8 * BLOCK
        generate(llm, [text(8 * BLOCK - 2)], greedy(2))


@pytest.mark.parametrize(
    ("ours", "theirs", "message"),
    [
        ({}, {"kv_cache_dtype": "fp8"}, "kv_cache_dtype=fp8.*with format"),
        ({}, {"kv_offloading_size": 1}, "offloading"),
        ({}, {"hf_overrides": {"index_topk": 2048}}, "own indexer"),
        ({}, {"runner": "pooling"}, "pooling runner"),
        (
            {},
            {"hf_overrides": {"sliding_window": 64, "architectures": ["MistralForCausalLM"]}},
            "no layer of plain full attention",
        ),
        ({}, {"num_gpu_blocks_override": 10**6}, "num_gpu_blocks_override above"),
        ({}, {"additional_config": {"kvstream": {"formt": "q4"}}}, "unknown option 'formt'"),
        ({}, {"worker_cls": "auto", "attention_backend": "KVSTREAM"}, "pass --worker-cls"),
        ({"ram": "256k"}, {}, "2,048 tokens needs .* of RAM.*raise ram"),
        ({"ram": "900t"}, {}, "only .* is available"),
        (
            {"resident": "32k"},
            {"kv_cache_memory_bytes": 2**20},
            "on the device.*leave out resident",
        ),
    ],
)
def test_what_we_cannot_serve_is_refused_by_name(ours, theirs, message):
    plugin.register()
    with pytest.raises((ValueError, MemoryError), match=message), engine(ours=ours, **theirs):
        pass


def test_another_release_is_refused_only_for_those_who_ask(monkeypatch):
    monkeypatch.setattr(plugin, "version", lambda name: "0.36.1")
    plugin.register()
    for ask in (kvstream_torch.vllm_args, lambda: kvstream_torch.VllmWorker):
        with pytest.raises(ValueError, match=r"vLLM 0\.35, and 0\.36\.1 is installed"):
            ask()
