"""Generations that come and go: each gets its own answer, whatever the others do."""

import gc
import threading
import weakref

import pytest
import torch

from kvstream_torch import StreamingCache, enable
from kvstream_torch._hf.feeding import feed
from kvstream_torch._hf.rows.slab import SlabLayer
from kvstream_torch._run import engine as engine_module
from kvstream_torch._run.engine import DeviceError
from kvstream_torch._run.generation import Generation
from kvstream_torch._stream.pool import Pool
from tests.helpers import SPARSE, relative_error
from tests.hf.models import EXACT, build, logits, stock, tiny
from tests.reuse.asking import counting
from tests.run.running import Scripted, engine_for, ids, run

PLAIN = ["llama", "mixtral", "gpt2", "granitemoehybrid"]
HYBRID = ["gemma2", "gemma3_text", "gemma4_text", "gpt_oss", "qwen3_5_text", "lfm2"]
TAKING_TURNS = ["qwen4_text"]
KINDS = ["llama", "gemma3_text", "qwen3_5_text"]


def tiny_engine(family="llama", **options):
    return engine_for(tiny(family), **EXACT | options)


@pytest.mark.parametrize("family", PLAIN + HYBRID + TAKING_TURNS)
def test_generations_of_any_length_join_and_leave(family):
    engine = tiny_engine(family)
    assert bool(engine.why_turns) == (family in TAKING_TURNS)
    generations = [Scripted(ids(n), new) for n, new in ((150, 3), (1, 9), (20, 5), (70, 2), (9, 1))]
    for generation in generations:
        engine.submit(generation)
        engine.step()
    engine.drain()
    for generation in generations:
        generation.check(tiny(family))
    counters = engine.counters()
    assert (counters.requests, counters.prompt_tokens, counters.generated_tokens) == (5, 250, 20)


def test_decoding_rows_share_a_pass():
    engine = tiny_engine()
    with counting(tiny("llama")) as widths:
        run(engine, *(Scripted(ids(n)) for n in (30, 10, 20)))
    assert widths == [60, 3, 3, 3]


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5_text"])
def test_the_rows_of_a_hybrid_share_a_pass_too(family):
    engine = tiny_engine(family, reuse_ram=0)
    run(engine, *(Scripted(ids(n), 30) for n in (30, 10, 20)))
    assert engine.counters().passes == 3 + 29


def test_no_token_copies_a_recurrent_state(monkeypatch):
    engine, copies, commit = tiny_engine("qwen3_5_text"), [], SlabLayer.commit
    monkeypatch.setattr(SlabLayer, "commit", lambda layer: copies.append(1) or commit(layer))
    monkeypatch.setattr(SlabLayer, "state", counted(SlabLayer.state, copies))
    counts = []
    for new in (3, 40):
        copies.clear()
        run(engine, Scripted(ids(50), new), Scripted(ids(60), new))
        counts.append(len(copies))
    assert counts[0] == counts[1] > 0


def counted(method, calls):
    return lambda *args: calls.append(1) or method(*args)


def test_tenants_share_no_reading():
    engine, document = tiny_engine(), ids(200)
    asked = [Scripted(document, tenant=name) for name in ("a", "b", "a", "")]
    assert [each.reused for each in run(engine, *asked)] == [0, 0, 199, 0]


@pytest.mark.parametrize("family", KINDS)
def test_a_short_prompt_waits_for_one_chunk_of_a_long_one(family):
    engine, long, short = tiny_engine(family), Scripted(ids(640)), Scripted(ids(10), 1)
    engine.submit(long)
    engine.step()
    engine.submit(short)
    with counting(tiny(family)) as widths:
        while not short.finish:
            engine.step()
    assert sum(widths) <= 64 + 10
    engine.drain()
    long.check(tiny(family))


@pytest.mark.parametrize("family", KINDS)
@pytest.mark.parametrize("reuse_ram", [0, "1g"])
def test_questions_that_arrive_together_read_their_document_once(family, reuse_ram):
    engine, document = tiny_engine(family, reuse_ram=reuse_ram), ids(200)
    questions = [Scripted([*document, first, *ids(9)]) for first in range(2, 7)]
    with counting(tiny(family)) as widths:
        run(engine, *questions)
    assert [each.reused for each in questions] == [0, 200, 200, 200, 200]
    assert engine.counters().passes < 30 and sum(widths) <= 200 + 5 * (10 + 3)
    for question in questions:
        question.check(tiny(family))


@pytest.mark.parametrize("family", KINDS)
def test_what_a_departed_request_has_read_serves_those_that_waited_for_it(family):
    engine, document = tiny_engine(family, reuse_ram=0), ids(300)
    first, second = Scripted(document), Scripted(document)
    first.on_chunk = lambda held: held > 100 and first.cancel()
    run(engine, first, second)
    assert (first.finish, second.reused) == ("cancelled", 128)
    second.check(tiny(family))


@pytest.mark.parametrize("family", KINDS)
def test_a_failure_harms_no_other(family):
    model, ended = tiny(family), []
    engine = tiny_engine(family, rows=4)
    good, poisoned, raising, gone = (Scripted(ids(20), on_end=ended.append) for _ in range(4))
    poisoned.sampler.tokens[2], raising.on_token = 1, lambda token, scores: 1 / 0
    gone.cancel()

    def refuse(module, args):
        if (fed[-1] == 1).any():  # once the earlier layers have changed their state
            raise RuntimeError("this token")

    engine.submit(good)
    fed, embedding = [], model.get_input_embeddings()
    with (
        embedding.register_forward_pre_hook(lambda module, args: fed.append(args[0])),
        model.model.norm.register_forward_pre_hook(refuse),
    ):
        run(engine, poisoned, raising, gone)
    good.check(model)
    assert (str(poisoned.error), type(raising.error)) == ("this token", ZeroDivisionError)
    assert len(ended) == 4 and set(ended) == {gone, raising, poisoned, good}
    assert engine.counters().failed == 2


def test_a_broken_device_ends_every_generation_and_the_engine(monkeypatch):
    def broken(*args):
        raise RuntimeError("an illegal memory access")

    engine, ended = tiny_engine(rows=1), []
    monkeypatch.setattr(engine_module, "synchronize", broken)
    for _ in range(2):
        engine.submit(Scripted(ids(5), on_end=ended.append))
    hook = tiny("llama").register_forward_pre_hook(broken)
    with hook, pytest.raises(DeviceError, match="illegal"):
        engine.run_forever()
    assert [type(each.error) for each in ended] == [DeviceError] * 2
    with pytest.raises(RuntimeError, match="closed"):
        engine.submit(Scripted(ids(5)))


def test_closing_from_another_thread_cancels_and_keeps(tmp_path):
    engine, began = tiny_engine(reuse_dir=tmp_path), threading.Event()
    endless = Scripted(ids(100), 3900, on_token=lambda *token: began.set())
    thread = threading.Thread(target=engine.run_forever)
    thread.start()
    engine.submit(endless)
    assert began.wait(60)
    engine.close()
    thread.join()
    (again,) = run(tiny_engine(reuse_dir=tmp_path), Scripted(endless.prompt))
    assert (endless.finish, again.reused) == ("cancelled", 99)


@pytest.mark.parametrize("family", KINDS)
def test_a_prompts_scores_are_causal_and_never_from_what_is_kept(family):
    model, tokens = tiny(family), ids(600)
    engine = engine_for(model, **SPARSE, chunk=512)
    run(engine, Scripted(tokens))

    def scored(tokens):
        scores = []
        generation = Generation(tokens, 0, on_scores=lambda at, more: scores.extend(more))
        run(engine, generation)
        assert (generation.finish, generation.reused, len(scores)) == ("length", 0, 599)
        return torch.tensor([each.own for each in scores])

    first, second = scored(tokens), scored(tokens[:450] + ids(150))
    assert torch.equal(first[:449], second[:449])
    whole = torch.tensor([tokens])
    expected = model(whole).logits[0, :-1].log_softmax(1).gather(1, whole[0, 1:, None])[:, 0]
    assert relative_error(first, expected) < 0.02


def test_every_way_in_announces_the_same_ending(monkeypatch):
    monkeypatch.setattr("kvstream_torch._stream.prefill.ending._ENDING", 256)
    model, tokens, options = tiny("llama"), ids(1024), {"budget": 256, "threshold": 0}
    expected = feed(model, StreamingCache(model, **options), tokens, chunk=256)[0]
    (generation,) = run(engine_for(model, chunk=256, **options), Scripted(tokens, 1))
    assert relative_error(generation.answered(), expected) < 1e-5
    with enable(model, chunk=256, **options):
        wishes = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
        out = model.generate(torch.tensor([tokens]), **wishes)
    assert relative_error(out.logits[0], expected) < 1e-5


@pytest.mark.parametrize("family", [*KINDS, "qwen4_text"])
def test_a_lingering_row_goes_on_to_the_next_turn(family):
    engine = tiny_engine(family, rows=1, reuse_ram=0, lingers=True)
    (first,) = run(engine, Scripted(ids(100)))
    (second,) = run(engine, Scripted([*first.prompt, *first.tokens, *ids(5)]))
    (edited,) = run(engine, Scripted([*first.prompt[:50], 1, 1]))
    assert (second.reused, edited.reused) == (103, 50 if family == "llama" else 0)
    for each in (second, edited):
        each.check(tiny(family))


@pytest.mark.parametrize("family", KINDS)
@pytest.mark.parametrize("way", ["engine", "enable"])
def test_a_finished_requests_pools_do_not_wait_for_the_collector(family, way, monkeypatch):
    model, pools, make = build(family), weakref.WeakSet(), Pool.__init__
    monkeypatch.setattr(Pool, "__init__", lambda pool, *a: make(pool, *a) or pools.add(pool))
    engine = engine_for(model, rows=2) if way == "engine" else enable(model)
    gc.disable()
    try:
        for _ in range(3):
            if way == "engine":
                run(engine, Scripted(ids(200)))
                engine.rest()
            else:
                model.generate(torch.tensor([ids(200)]), max_new_tokens=3)
            assert not any(pool.data.numel() for pool in pools)
    finally:
        gc.enable()


def test_a_model_that_reads_only_whole_prompts_runs_too():
    layers = {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1}
    model = build("jamba", use_mamba_kernels=False, **layers)
    with pytest.warns(UserWarning, match="Mamba-1"):
        engine = engine_for(model, chunk=8, **EXACT)
    scores, tokens = [], ids(30)
    scored = Generation(tokens, 0, on_scores=lambda at, x: scores.extend(x))
    for generation in run(engine, Scripted(tokens), Scripted(tokens), scored)[:2]:
        generation.check(model)
    expected = logits(model, stock(model), torch.tensor([tokens]), 30)[0].log_softmax(1)
    own = torch.tensor([each.own for each in scores])
    assert relative_error(own, expected[range(29), tokens[1:]]) < 5e-3


@pytest.mark.parametrize(
    ("tokens", "new", "message"),
    [([], 1, "empty"), ([5] * 90, 11, "context is 100"), ([96], 1, "from 0 to 95"), ([-1], 1, "0")],
)
def test_what_cannot_run_is_refused_when_it_is_submitted(tokens, new, message):
    with pytest.raises(ValueError, match=message):
        tiny_engine(context=100).submit(Scripted(tokens, new))
