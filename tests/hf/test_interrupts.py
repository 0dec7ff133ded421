"""A forward pass, and each operation on a cache, changes every layer or none."""

import copy
import itertools
import sys
from pathlib import Path

import pytest
import torch
from torch.overrides import TorchFunctionMode

from kvstream_torch import StreamingCache, _hf
from tests.helpers import SPARSE, same_bits
from tests.hf.models import logits, prompt, tiny

ADAPTER = str(Path(_hf.__file__).parent)


def fail(*args):
    raise KeyboardInterrupt


@pytest.mark.parametrize("family", ["llama", "gemma4_text", "lfm2", "qwen3_5_text", "qwen4_text"])
def test_an_interrupted_pass_is_undone(family):
    model, ids = tiny(family), prompt(403)
    clean, broken = (StreamingCache(model, **SPARSE) for _ in range(2))

    def interrupt(module, tokens):
        with module.register_forward_pre_hook(fail), pytest.raises(KeyboardInterrupt):
            logits(model, broken, tokens, tokens.shape[1])

    interrupt(model.lm_head, prompt(30, batch=2))
    for cache in (clean, broken):
        logits(model, cache, ids[:, :400], 400)
        logits(model, cache, ids[:, 400:401])  # after one step, recurrent states are not copied
    for module, tokens in itertools.product((*model.model.layers, model.lm_head), (1, 3, 20)):
        interrupt(module, prompt(tokens))
    interrupt(model.lm_head, prompt(300))
    assert torch.equal(broken.tokens, ids[:, :401])
    assert same_bits(*(logits(model, cache, ids[:, 401:]) for cache in (clean, broken)))


class Copies(TorchFunctionMode):
    """Counts the clones of tensors of one shape."""

    def __init__(self, shape):
        super().__init__()
        self.shape, self.count = shape, 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ == "clone" and args[0].shape == self.shape
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("in_place", [False, True])
def test_a_step_copies_a_recurrent_state_only_if_the_model_overwrites_it(in_place, monkeypatch):
    model, ids = tiny("qwen3_5_text"), prompt(33)
    clean, cache = (StreamingCache(model) for _ in range(2))
    layer = next(layer for layer in cache.layers if hasattr(layer, "recurrent_states"))

    def overwrite(state, index, *args, **kwargs):  # as Mamba's kernels may
        states = cache.layers[index].recurrent_states
        return states[0].copy_(state)

    for each in (clean, cache):
        logits(model, each, ids[:, :30], 30)
    if in_place:
        monkeypatch.setattr(cache, "update_recurrent_state", overwrite)
    for each in (clean, cache):
        logits(model, each, ids[:, 30:31])
    state = layer.recurrent_states[0]
    with Copies(state.shape) as copies:
        logits(model, cache, ids[:, 31:32])
    assert bool(copies.count) == in_place and layer.recurrent_states[0] is state
    with model.lm_head.register_forward_pre_hook(fail), pytest.raises(KeyboardInterrupt):
        logits(model, cache, prompt(1))
    assert same_bits(logits(model, cache, ids[:, 32:]), logits(model, clean, ids[:, 31:])[:, 1:])


def strike(operation, cache, line, error):
    """Raises before the adapter's `line`th line. Returns False if there are not so many."""
    lines = itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == line:
            raise error
        return trace if frame.f_code.co_filename.startswith(ADAPTER) else None

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        operation(cache)
    except error:
        return True
    finally:
        sys.settrace(previous)
    return False


def contents(cache):
    length = cache.contents.checked_length()
    for stream in cache.streams.values():
        stream._check()
    held = [cache.tokens]
    for layer in cache.layers if length else ():
        held += layer.conv_states.values() if hasattr(layer, "conv_states") else [layer.keys]
    return held


OPERATIONS = {
    "crop": lambda cache: cache.crop(-2),
    "reorder": lambda cache: cache.reorder_cache(torch.tensor([1, 1, 0])),
    "reset": lambda cache: cache.reset(),
    "forward": lambda cache: logits(tiny("lfm2"), cache, torch.full((2, 1), 5)),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_interrupt_at_any_line_leaves_the_old_cache_or_the_new(name):
    model, operation = tiny("lfm2"), OPERATIONS[name]
    start = StreamingCache(model, resident=64)
    start.activate_past_recording()
    logits(model, start, prompt(30, batch=2), 30)
    operation(done := copy.deepcopy(start))
    old, new, outcomes = contents(copy.deepcopy(start)), contents(done), set()
    for line in itertools.count():
        cache = copy.deepcopy(start)
        struck = strike(operation, cache, line, (KeyboardInterrupt, MemoryError)[line % 2])
        held = contents(cache)
        same = [len(held) == len(each) and all(map(torch.equal, held, each)) for each in (old, new)]
        assert any(same), line
        outcomes.add(same.index(True))
        if not struck:
            break
    assert outcomes == {0, 1}


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5_text"])
def test_a_crop_that_one_layer_refuses_changes_none(family):
    model, ids = tiny(family), prompt(60)
    logits(model, cache := StreamingCache(model), ids, 60)
    cache.layers.reverse()  # so that streams go first
    with pytest.raises(RuntimeError, match="activate_past_recording"):
        cache.crop(-5)
    assert torch.equal(cache.tokens, ids)
    assert {stream.length for stream in cache.streams.values()} == {60}
