"""The benchmarks do the work that they report. Nothing here asserts a speed."""

import shutil

import pytest
import torch
import transformers

from benchmarks import prefill
from kvstream_torch._measure.bench import chunks, job
from kvstream_torch._measure.bench.entrants import PEERS, parse_entrants
from kvstream_torch._measure.peak import Peak
from kvstream_torch._run.engine import Engine
from tests.helpers import dense_attention, random_qkv, relative_error
from tests.hf.models import build, generate, prompt, tiny


def test_every_cache_gives_the_answer_that_generate_does():
    model, ids = tiny(), prompt(1100)
    entrants = parse_entrants("kvstream:budget=all:format=fp16,static,dynamic", {}, PEERS)
    jobs = list(job.run_jobs(model, entrants, ids[0].tolist(), tokens=5))
    expected = generate(model, transformers.DynamicCache(), ids, 6)[0, 1100:].tolist()
    assert [each.token_ids for each in jobs] == [expected] * 3
    assert jobs[0].cells == 1103 and jobs[0].chunk == 1024 and jobs[2].chunk in (256, 1100)


def test_ours_runs_in_the_engine_and_the_peers_keep_their_model(monkeypatch):
    model, passes, step = build("gemma3_text"), [], Engine.step
    monkeypatch.setattr(Engine, "step", lambda engine: passes.append(engine) or step(engine))
    ids = prompt(100)
    (ours,) = job.run_jobs(
        model, parse_entrants("kvstream", {}, PEERS), ids[0].tolist(), 4, chunk=64
    )
    assert passes.count(max(passes, key=lambda engine: engine.context == 106)) == 2 + 4
    assert ours.chunk == 64 and len(ours.token_ids) == 5
    assert not any("forward" in vars(module) for module in model.modules())


def test_caches_take_turns_and_keep_their_best_round(monkeypatch):
    seconds, order = [3, 5, 1, 6, 2, 4], []

    def run(model, entrant, prompt, tokens, chunk):
        order.append((entrant.name, chunk))
        return job.JobResult(entrant.name, 1, chunk or 77, seconds.pop(0))

    monkeypatch.setattr(job, "_run", run)
    entrants = parse_entrants("kvstream,dynamic", {}, PEERS)
    jobs = job.run_jobs(tiny(), entrants, [1], 1, rounds=3, chunk=9)
    assert [each.first_token_s for each in jobs] == [1, 4]
    assert order == [("kvstream", 9), ("dynamic", None), *[("kvstream", 9), ("dynamic", 77)] * 2]


@pytest.mark.parametrize("fastest", [256, 1024, 4096])
def test_a_peer_gets_the_chunk_that_is_fastest_for_each_token(monkeypatch, fastest):
    pasts = {}

    def read(decoder, tokens):
        pasts[chunk := decoder.chunk] = decoder.cache.get_seq_length()
        return chunk * (1 if chunk == fastest else 1.1)

    monkeypatch.setattr(chunks.PeerDecoder, "read", read)
    monkeypatch.setattr(chunks, "timed", lambda work, device: work())
    assert chunks.best_chunk(tiny(), False, 4096) == fastest
    assert pasts == {256: 1920, 1024: 1536, 4096: 0}


def test_the_peak_sees_memory_that_has_been_freed_again():
    peak = Peak(torch.device("cpu"))
    torch.ones(2**24).sum()
    assert peak.host_bytes() == pytest.approx(2**26, rel=0.2) and peak.device_bytes() is None


def test_each_dense_way_is_causal_attention():
    q, k, v = random_qkv(300)
    q = q[:, :, -40:].contiguous()
    for way in prefill.dense_ways(q, k, v).values():
        assert relative_error(way(), dense_attention(q, k, v)) < 1e-5


@pytest.mark.skipif(not shutil.which("llama-completion"), reason="needs llama.cpp")
def test_llama_cpp_reads_the_same_prompt(tmp_path, capsys):
    pytest.importorskip("gguf")
    from benchmarks import llama_cpp

    (text := tmp_path / "text.txt").write_text("A short text, told many times over. " * 50)
    flags = ["--layers", "1", "--contexts", "200", "--tokens", "2", "--types", "Q8_0"]
    llama_cpp.main([str(text), *flags, "--setting=-fa on"])
    assert capsys.readouterr().out.count("200 tokens in") == 2

    text.write_text("A long text, told many times over. " * 5000)
    with pytest.raises(SystemExit, match="33,002 positions, and the model's context is 32,768"):
        llama_cpp.main([str(text), *flags, "--contexts", "33000"])
    assert "llama.cpp" not in capsys.readouterr().out


def test_a_prefills_growth_and_kernels_are_reported(capsys):
    flags = ["--past", "4000", "--attention", "1x2x32", "--options", "budget=256"]
    prefill.main(["growth", "kernels", *flags, "--device", "cpu", "--dtype", "float32"])
    printed = capsys.readouterr().out
    assert printed.count(" times\n") == printed.count("multiply-adds a second") == 2
