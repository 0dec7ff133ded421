"""When memory is short, a request that fits alone still gets its answer, with the same bits."""

import pytest
import torch

from kvstream_torch._base.ram import RamLimit, held_ram
from kvstream_torch._hf.rows.anatomy import RowLayers
from kvstream_torch._stream.packed import PackedCache
from tests.helpers import SPARSE, same_bits
from tests.hf.models import EXACT, tiny
from tests.run.running import Scripted, engine_for, ids, run

KINDS = ["llama", "gemma3_text", "qwen3_5_text"]
ERRORS = [
    MemoryError(),
    torch.OutOfMemoryError("CUDA out of memory"),
    RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes"),
]


def within(monkeypatch, tokens):
    """A RAM that holds so many tokens of running sequences. Admission does not see it coming."""
    begin = PackedCache.begin

    def limited(cache, feeds, *args, **kwargs):
        held = sum(each.cells for each in cache._sequences if each)
        if held + sum(count for _, count in feeds) > tokens:
            raise MemoryError("no RAM")
        return begin(cache, feeds, *args, **kwargs)

    monkeypatch.setattr(PackedCache, "begin", limited)


@pytest.mark.parametrize("family", [*KINDS, "lfm2"])
def test_a_parked_request_goes_on_with_the_same_bits(family, monkeypatch):
    """Once it is alone again, that is: products round by their number of rows."""
    model, prompt, options = tiny(family), ids(400), SPARSE | {"reuse_ram": 0, "drafts": False}
    (alone,) = run(engine_for(model, **options), Scripted(prompt, 40))
    engine = engine_for(model, **options)
    first, second = Scripted(ids(300), 100), Scripted(prompt, 40)
    monkeypatch.setattr(engine, "_passes", lambda *kinds: [[x] for kind in kinds for x in kind])
    within(monkeypatch, 730)
    run(engine, first, second)
    assert engine.counters().parked and first.finish == "length"
    assert same_bits(second.answered(), alone.answered())


def test_only_a_request_that_does_not_fit_alone_fails(monkeypatch):
    engine = engine_for(tiny("llama"), **EXACT)
    within(monkeypatch, 300)
    generations = [Scripted(ids(n), 60) for n in (200, 290, 150, 100)]
    run(engine, *generations)
    assert isinstance(generations.pop(1).error, MemoryError)
    for each in generations:
        each.check(tiny("llama"))


def test_kept_prompts_make_way_under_the_limit_on_ram():
    engine = engine_for(tiny("llama"), **EXACT, chunk=1024)
    before = held_ram()
    run(engine, Scripted(ids(3000), 1))
    limit = RamLimit(held_ram() + (held_ram() - before) // 2)
    try:
        generations = run(engine, *(Scripted(ids(3000), 2) for _ in range(3)))
    finally:
        limit.close()
    assert [each.finish for each in generations] == ["length"] * 3


@pytest.mark.parametrize("family", KINDS)
@pytest.mark.parametrize(("at", "error"), [*zip((2, 12, 13), ERRORS, strict=True)], ids=str)
def test_an_allocation_that_fails_after_the_layers_have_run_loses_nothing(
    family, at, error, monkeypatch
):
    engine, calls, logits = engine_for(tiny(family), **EXACT), [], RowLayers.logits

    def failing(*args):
        calls.append(out := logits(*args))
        if len(calls) == at:
            raise error
        return out

    monkeypatch.setattr(RowLayers, "logits", failing)
    for each in run(engine, Scripted(ids(100), 20), Scripted(ids(30), 20)):
        each.check(tiny(family))


def test_a_chunk_that_does_not_fit_is_halved(monkeypatch):
    engine, logits = engine_for(tiny("llama"), **EXACT, chunk=1024), RowLayers.logits

    def small(layers, line, *rest):
        if line.numel() > 200:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return logits(layers, line, *rest)

    monkeypatch.setattr(RowLayers, "logits", small)
    with pytest.warns(UserWarning, match="tokens at a time"):
        (generation,) = run(engine, Scripted(ids(700)))
    generation.check(tiny("llama"))


def test_an_allocation_that_fails_between_passes_costs_only_the_newest_request(monkeypatch):
    engine, errors = engine_for(tiny("llama"), **EXACT), ERRORS[2:]
    first, second = Scripted(ids(20), 9), Scripted(ids(30), 9)

    def tend():
        if second.tokens and errors:
            raise errors.pop()

    monkeypatch.setattr(engine.library, "tend", tend)
    run(engine, first, second)
    first.check(tiny("llama"))
    assert second.error is ERRORS[2]


@pytest.mark.filterwarnings("ignore:memory is short")
@pytest.mark.parametrize("error", [ERRORS[2], RuntimeError("could not create a primitive")])
def test_a_failure_while_a_prompt_is_kept_costs_at_most_its_request(error, monkeypatch):
    engine, errors, snapshot = engine_for(tiny("llama"), **EXACT), [error], PackedCache.snapshot

    def failing(*args):
        if errors:
            raise errors.pop()
        return snapshot(*args)

    monkeypatch.setattr(PackedCache, "snapshot", failing)
    short, long = run(engine, Scripted(ids(20), 1), Scripted(ids(30), 9))
    long.check(tiny("llama"))
    assert not errors and short.error is (None if error in ERRORS else error)
