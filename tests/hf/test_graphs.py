"""A whole model's decode step: one graph, and no wait for the device."""

import copy

import pytest
import torch
import transformers
from torch._dynamo.testing import CompileCounterWithBackend

from kvstream_torch import StreamingCache
from kvstream_torch._stream import lockstep
from kvstream_torch._stream.positions import Positions
from tests.helpers import SPARSE, needs_gpu, relative_error, same_bits
from tests.hf.models import build, generate, generated_logits, logits, prompt, tiny


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def padded_prompt(length, padded=True):
    ids = prompt(length, batch=2)
    ids[0, : 30 * padded] = 0
    return ids


@pytest.mark.parametrize("padded", [False, True])
def test_one_graph_serves_seals_and_evictions(padded):
    model, ids = tiny(), padded_prompt(470, padded)
    mask = {"attention_mask": ids != 0} if padded else {}  # one mask, of the final length
    cache = StreamingCache(model, budget=256, resident=192)
    model(ids[:, :400], past_key_values=cache, **mask)
    eager = copy.deepcopy(cache)
    assert not cache.is_compileable
    cache.reserve(470)
    assert cache.is_compileable
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    for token in ids[:, 400:].split(1, 1):
        token = token.clone(memory_format=torch.contiguous_format)
        actual = compiled(token, past_key_values=cache, **mask).logits
        assert same_bits(actual, model(token, past_key_values=eager, **mask).logits)
    assert counter.frame_count == 1
    assert all(stream._evicted for stream in cache.streams.values())
    assert torch.equal(cache.tokens, ids)


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_generate_compiles_a_reserved_cache_once(family):
    model, ids = build(family), padded_prompt(400)
    options = {"tokens": 70, "prefill_chunk_size": 256}
    expected = generated_logits(model, StreamingCache(model, **SPARSE), ids, **options)
    counter = CompileCounterWithBackend("aot_eager")
    # `generate` copies its config deeply, which spares a function.
    config = transformers.CompileConfig(fullgraph=True, backend=lambda *a: counter(*a), mode=None)
    config._compile_all_devices = True
    cache = StreamingCache(model, **SPARSE)
    cache.reserve(410)  # `generate` adds what is missing
    actual = generated_logits(model, cache, ids, compile_config=config, **options)
    assert relative_error(actual, expected) < 1e-5
    assert counter.frame_count == 1
    assert cache.tokens.shape == (2, 469)


def test_a_captured_generate_does_not_ask_the_device_for_lengths(monkeypatch):
    """As on CUDA: the compiled step's Python runs only to be captured, and the stop is deferred."""
    model, waits, steps, inside = build("llama"), [], [], []

    def capturing(graph, inputs):
        def step(*args):
            inside.append(True)
            outputs = graph(*args)
            inside.clear()
            return outputs

        return step

    def watch(ids, scores):
        cache.crop(0)  # which transformers' deferred stop calls at every step
        steps.append(len(waits))
        return scores

    wait = Positions.report
    monkeypatch.setattr(Positions, "report", lambda own: waits.append(1) or wait(own))
    monkeypatch.setattr(lockstep, "is_capturing", lambda device: bool(inside))
    config = transformers.CompileConfig(fullgraph=True, backend=capturing, mode=None)
    config._compile_all_devices = True
    cache = StreamingCache(model, **SPARSE)
    cache.reserve(420)
    generate(model, cache, padded_prompt(400), compile_config=config, logits_processor=[watch])
    assert all(stream._rows.captured for stream in cache.streams.values())
    assert len(steps) == 12 and steps[0] == steps[-1]
    assert cache.get_seq_length() == 411 and len(waits) > steps[-1]


@pytest.mark.parametrize("family", ["gemma3_text", "qwen4_text"])
def test_layers_that_change_shape_are_not_called_compileable(family):
    cache = StreamingCache(tiny(family))
    cache.reserve(100)
    assert not cache.is_compileable


def test_a_compiled_pass_that_stopped_between_layers_is_noticed():
    model, cache = tiny(), StreamingCache(tiny())
    logits(model, cache, prompt(20), 20)
    cache.streams[0].append(torch.randn(1, 2, 1, 32), torch.randn(1, 2, 1, 32))
    with pytest.raises(RuntimeError, match="between layers"):
        logits(torch.compile(model, backend="aot_eager", fullgraph=True), cache, prompt(1))


@needs_gpu
@pytest.mark.gpu
@pytest.mark.parametrize("padded", [False, True])
def test_a_step_does_not_wait_for_the_gpu(padded):
    model, ids = build("llama").cuda(), padded_prompt(480, padded).cuda()
    cache = StreamingCache(model, **SPARSE)
    cache.reserve(480)

    def call(start, end):
        mask = {"attention_mask": ids[:, :end] != 0} if padded else {}
        return model(ids[:, start:end], past_key_values=cache, **mask).logits

    call(0, 400)
    call(400, 401)
    torch.cuda.set_sync_debug_mode("error")
    try:
        outputs = [call(position, position + 1) for position in range(401, 480)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cat(outputs).isfinite().all()
    assert torch.equal(cache.tokens, ids.cpu())


@needs_gpu
@pytest.mark.gpu
def test_generate_captures_a_cuda_graph():
    model, ids = build("llama").cuda(), padded_prompt(400).cuda()
    expected = generated_logits(model, StreamingCache(model, **SPARSE), ids, tokens=80)
    cache = StreamingCache(model, **SPARSE)
    cache.reserve(480)
    assert relative_error(generated_logits(model, cache, ids, tokens=80), expected) < 0.02
    assert all(stream._rows.captured for stream in cache.streams.values())
    assert cache.tokens.shape == (2, 479)


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_a_compiled_forward_without_a_reserve(family):
    model, ids = build(family), padded_prompt(400)
    expected = generate(model, StreamingCache(model, **SPARSE), ids, tokens=4)
    model.forward = torch.compile(model.forward, backend="eager")
    assert torch.equal(generate(model, StreamingCache(model, **SPARSE), ids, tokens=4), expected)
