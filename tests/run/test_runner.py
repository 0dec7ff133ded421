"""Generations that come and go: each gets its own answer, whatever the others do."""

import gc
import threading
import weakref

import pytest
import torch

from kvstream_torch import StreamingCache, enable
from kvstream_torch._hf.feeding import feed
from kvstream_torch._run import runner as runner_module
from kvstream_torch._run.generation import Generation
from kvstream_torch._run.runner import DeviceError, Runner
from kvstream_torch._stream import packed
from kvstream_torch._stream.pool import Pool
from tests.helpers import SPARSE, relative_error
from tests.hf.models import EXACT, build, logits, stock, tiny
from tests.reuse.asking import counting
from tests.run.running import Scripted, ids, run

SHARING = ["llama", "mixtral", "gpt2", "granitemoehybrid"]
TAKING_TURNS = ["gemma3_text", "qwen3_5_text"]
BOTH = ["llama", "gemma3_text"]


def runner_for(family="llama", **options):
    return Runner.open(tiny(family), **{"rows": 3, "chunk": 64} | EXACT | options)


@pytest.mark.parametrize("family", SHARING + TAKING_TURNS)
def test_generations_of_any_length_join_and_leave(family):
    runner = runner_for(family)
    assert runner.shares_passes == (family in SHARING)
    generations = [Scripted(ids(n), new) for n, new in ((150, 3), (1, 9), (20, 5), (70, 2), (9, 1))]
    for generation in generations:
        runner.submit(generation)
        runner.step()
    runner.drain()
    for generation in generations:
        generation.check(tiny(family))
    counters = runner.counters()
    assert (counters.requests, counters.prompt_tokens, counters.generated_tokens) == (5, 250, 20)


def test_decoding_rows_share_a_pass():
    runner = runner_for()
    with counting(tiny("llama")) as widths:
        run(runner, *(Scripted(ids(n)) for n in (30, 10, 20)))
    assert widths == [60, 3, 3, 3]


@pytest.mark.parametrize("family", BOTH)
def test_a_short_prompt_waits_for_one_chunk_of_a_long_one(family):
    runner, long, short = runner_for(family), Scripted(ids(640)), Scripted(ids(10), 1)
    runner.submit(long)
    runner.step()
    runner.submit(short)
    with counting(tiny(family)) as widths:
        while not short.finish:
            runner.step()
    assert sum(widths) <= 64 + 10
    runner.drain()
    long.check(tiny(family))


@pytest.mark.parametrize("family", [*BOTH, "qwen3_5_text"])
@pytest.mark.parametrize("reuse_ram", [0, "1g"])
def test_questions_that_arrive_together_read_their_document_once(family, reuse_ram):
    runner, document = runner_for(family, reuse_ram=reuse_ram), ids(200)
    questions = [Scripted([*document, first, *ids(9)]) for first in range(2, 7)]
    with counting(tiny(family)) as widths:
        run(runner, *questions)
    assert [each.reused for each in questions] == [0, 200, 200, 200, 200]
    assert sum(widths) == 200 + 5 * (10 + 3)
    for question in questions:
        question.check(tiny(family))


@pytest.mark.parametrize("family", BOTH)
def test_what_a_departed_request_has_read_serves_those_that_waited_for_it(family):
    runner, document = runner_for(family, reuse_ram=0), ids(300)
    first, second = Scripted(document), Scripted(document)
    first.on_chunk = lambda held: held > 100 and first.cancel()
    run(runner, first, second)
    assert (first.finish, second.reused) == ("cancelled", 128)
    second.check(tiny(family))


@pytest.mark.parametrize("family", BOTH)
def test_a_failure_harms_no_other(family):
    model, ended = tiny(family), []
    runner = runner_for(family, rows=4)
    good, poisoned, raising, gone = (Scripted(ids(20), on_end=ended.append) for _ in range(4))
    poisoned.choose, raising.on_token = lambda scores: 1, lambda token, scores: 1 / 0
    gone.cancel()

    def refuse(module, args):
        if (args[0] == 1).any():
            raise RuntimeError("this token")

    runner.submit(good)
    with model.get_input_embeddings().register_forward_pre_hook(refuse):
        run(runner, poisoned, raising, gone)
    good.check(model)
    assert (str(poisoned.error), type(raising.error)) == ("this token", ZeroDivisionError)
    assert len(ended) == 4 and set(ended) == {gone, raising, poisoned, good}
    assert runner.counters().failed == 2


def test_a_request_that_does_not_fit_yet_waits(monkeypatch):
    runner, most = runner_for(reuse_ram=0), []
    provide = packed.PackedCache._provide

    def within_3000(cache, wanted, *rest):
        held = {row: each.capacity for row, each in enumerate(cache._sequences) if each}
        if sum(max(cells, wanted.get(row, 0)) for row, cells in held.items()) > 3000:
            raise MemoryError("no RAM")
        most.append(len(held))
        provide(cache, wanted, *rest)

    monkeypatch.setattr(packed.PackedCache, "_provide", within_3000)
    first, second = (Scripted(ids(1600), 2) for _ in range(2))
    huge, small = Scripted(ids(3100)), Scripted(ids(10))
    run(runner, first, second, huge, small)
    for generation in (first, second, small):
        generation.check(tiny("llama"))
    assert isinstance(huge.error, MemoryError) and max(most) == 1


def test_a_broken_device_ends_every_generation_and_the_runner(monkeypatch):
    def broken(*args):
        raise RuntimeError("an illegal memory access")

    runner, ended = runner_for(rows=1), []
    monkeypatch.setattr(runner_module, "synchronize", broken)
    for _ in range(2):
        runner.submit(Scripted(ids(5), on_end=ended.append))
    hook = tiny("llama").register_forward_pre_hook(broken)
    with hook, pytest.raises(DeviceError, match="illegal"):
        runner.run_forever()
    assert [type(each.error) for each in ended] == [DeviceError] * 2
    with pytest.raises(RuntimeError, match="closed"):
        runner.submit(Scripted(ids(5)))


def test_closing_from_another_thread_cancels_and_keeps(tmp_path):
    runner, began = runner_for(reuse_dir=tmp_path), threading.Event()
    endless = Generation(ids(100), 4000, lambda scores: 5, lambda *token: began.set())
    thread = threading.Thread(target=runner.run_forever)
    thread.start()
    runner.submit(endless)
    assert began.wait(60)
    runner.close()
    thread.join()
    (again,) = run(runner_for(reuse_dir=tmp_path), Scripted(endless.prompt))
    assert (endless.finish, again.reused) == ("cancelled", 99)


@pytest.mark.parametrize("family", BOTH)
def test_a_prompt_is_scored_stepwise_and_never_from_what_is_kept(family):
    model, tokens, scores = tiny(family), ids(400), {}
    runner = Runner.open(model, **SPARSE)
    run(runner, Scripted(tokens))
    (scored,) = run(runner, Generation(tokens, 0, on_scores=lambda at, x: scores.update({at: x})))
    assert (scored.finish, scored.reused) == ("length", 0)
    cache = StreamingCache(model, **SPARSE, prefill="stepwise")
    expected = logits(model, cache, torch.tensor([tokens[:-1]]), [256, 143])[0]
    assert relative_error(torch.cat(list(scores.values())), expected) < 5e-3


def test_every_way_in_announces_the_same_ending(monkeypatch):
    monkeypatch.setattr("kvstream_torch._stream.prefill.ending._ENDING", 256)
    model, tokens, options = tiny("llama"), ids(1024), {"budget": 256, "threshold": 0}
    expected = feed(model, StreamingCache(model, **options), tokens, chunk=256)[0]
    runners = Runner.open(model, chunk=256, **options), None
    for runner in runners:
        runner = runner or Runner.on(StreamingCache(model, **options), None, 256)
        (generation,) = run(runner, Scripted(tokens, 1))
        assert relative_error(generation.logits[0], expected[0]) < 1e-5
    with enable(model, chunk=256, **options):
        wishes = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
        out = model.generate(torch.tensor([tokens]), **wishes)
    assert relative_error(out.logits[0], expected) < 1e-5


@pytest.mark.parametrize("family", BOTH)
@pytest.mark.parametrize("way", ["runner", "enable"])
def test_a_finished_requests_pools_do_not_wait_for_the_collector(family, way, monkeypatch):
    model, pools, make = build(family), weakref.WeakSet(), Pool.__init__
    monkeypatch.setattr(Pool, "__init__", lambda pool, *a: make(pool, *a) or pools.add(pool))
    runner = Runner.open(model, rows=2) if way == "runner" else enable(model)
    gc.disable()
    try:
        for _ in range(3):
            if way == "runner":
                run(runner, Scripted(ids(200)))
                runner.rest()
            else:
                model.generate(torch.tensor([ids(200)]), max_new_tokens=3)
            assert not any(pool.data.numel() for pool in pools)
    finally:
        gc.enable()


def test_a_model_that_reads_only_whole_prompts_runs_too():
    layers = {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1}
    model = build("jamba", use_mamba_kernels=False, **layers)
    with pytest.warns(UserWarning, match="Mamba-1"):
        runner = Runner.open(model, chunk=8, **EXACT)
    scores, tokens = [], ids(30)
    scored = Generation(tokens, 0, on_scores=lambda at, x: scores.append(x))
    for generation in run(runner, Scripted(tokens), Scripted(tokens), scored)[:2]:
        generation.check(model)
    expected = logits(model, stock(model), torch.tensor([tokens]), 30)[0, :-1]
    assert relative_error(torch.cat(scores), expected) < 5e-3


@pytest.mark.parametrize(
    ("tokens", "new", "message"),
    [([], 1, "empty"), ([5] * 90, 11, "context is 100"), ([96], 1, "from 0 to 95"), ([-1], 1, "0")],
)
def test_what_cannot_run_is_refused_when_it_is_submitted(tokens, new, message):
    with pytest.raises(ValueError, match=message):
        runner_for(context=100).submit(Scripted(tokens, new))
