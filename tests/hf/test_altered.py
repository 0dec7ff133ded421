"""Which code in a model is a user's, and what a cache does about it."""

import functools
from contextlib import ExitStack
from types import MethodType
from unittest.mock import patch

import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook
from transformers.models.llama import modeling_llama

from kvstream_torch import StreamingCache, enable
from kvstream_torch._hf import identity
from kvstream_torch._hf.altered import why_altered
from kvstream_torch._hf.identity import ModelState, mark_unchanging
from tests.hf.models import build, logits, prompt

hooks = pytest.importorskip("accelerate.hooks")


class Steered(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.vector = inner, None

    def forward(self, x):
        return self.inner(x) if self.vector is None else self.inner(x) + self.vector


class Watcher(hooks.ModelHook):
    pass


def watch(*args):
    return None


def disguised(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


def mlp(model, layer=0):
    return model.model.layers[layer].mlp


def under_accelerate(model):
    mlp(model).forward = disguised(mlp(model).forward)
    hooks.add_hook_to_module(mlp(model), hooks.ModelHook())


Mlp, Norm = modeling_llama.LlamaMLP, modeling_llama.LlamaRMSNorm
# Those that outlive the model return a context manager.
ALTERATIONS = {
    "hook": lambda m: mlp(m).register_forward_hook(watch),
    "pre-hook": lambda m: m.register_forward_pre_hook(functools.partial(watch)),
    "global hook": lambda m: register_module_forward_hook(watch),
    "accelerate's kind of hook": lambda m: [hooks.add_hook_to_module(mlp(m), Watcher())],
    "a builtin": lambda m: setattr(mlp(m), "forward", torch.zeros_like),
    "torch's function": lambda m: setattr(mlp(m), "forward", torch.nn.functional.relu),
    "another layer's": lambda m: setattr(mlp(m), "forward", mlp(m, 1).forward),
    "another class's": lambda m: setattr(mlp(m), "forward", MethodType(Norm.forward, mlp(m))),
    "under accelerate": under_accelerate,
    "on the class": lambda m: patch.object(Mlp, "forward", disguised(Mlp.forward)),
    "on torch's class": lambda m: patch.object(torch.nn.Linear, "forward", lambda self, x: x),
    "a helper": lambda m: patch.object(modeling_llama, "rotate_half", lambda x: x),
    "a wrapper": lambda m: setattr(m.model.layers[0], "mlp", Steered(mlp(m))),
}


@pytest.mark.parametrize("name", ALTERATIONS)
def test_a_users_code_is_found(name):
    StreamingCache(model := build("llama"))  # which wraps methods itself
    assert why_altered(model) is None
    with ExitStack() as stack:
        if hasattr(made := ALTERATIONS[name](model), "__enter__"):
            stack.enter_context(made)
        assert why_altered(model)
        assert why_altered(model, trust_hooks=True) is None


def test_the_reason_names_the_module():
    mlp(model := build("llama")).register_forward_hook(watch)
    assert why_altered(model) == "model.layers.0.mlp has a forward hook"


def test_what_libraries_do_to_a_model_does_not_count():
    peft = pytest.importorskip("peft")
    model = build("mixtral")
    model(prompt(3), output_hidden_states=True)  # transformers leaves its hooks in place
    model.enable_input_require_grads()
    hooks.add_hook_to_module(mlp(model), hooks.ModelHook())
    hooks.remove_hook_from_module(hooks.add_hook_to_module(mlp(model, 1), hooks.ModelHook()))
    model.forward = torch.compile(model.forward, backend="eager")
    model.model.norm = torch.compile(model.model.norm, backend="eager")
    peft.get_peft_model(model, peft.LoraConfig(target_modules=["k_proj"]))
    assert why_altered(model) is None


def test_tensors_in_plain_attributes_count_though_their_module_is_trusted():
    model = build("llama")
    steered = model.model.layers[0].mlp = Steered(mlp(model))
    states = [ModelState(model, trust_hooks=True)]
    steered.vector = torch.ones(64)
    states.append(ModelState(model, trust_hooks=True))
    steered.vector.data[7] = 2
    states.append(ModelState(model, trust_hooks=True))
    first, second, third = (state.identity(model) for state in states)
    assert identity.difference(first, second) == "another Steered.vector"
    assert identity.difference(second, third) == "another Steered.vector"


def test_an_unchanging_models_weights_are_read_once_and_only_if_needed():
    mark_unchanging(model := build("llama"))
    with patch.object(identity, "weight_digests", wraps=identity.weight_digests) as read:
        logits(model, StreamingCache(model), prompt(4))
        assert not read.called
        identities = [ModelState(model).identity(model) for _ in range(2)]
        assert read.call_count == 1
    assert identities == [ModelState(twin := build("llama")).identity(twin)] * 2


def steering(model):
    return mlp(model).register_forward_hook(lambda _, __, out: out + 1)


@pytest.mark.parametrize("when", ["first pass", "later pass", "afterwards"])
def test_a_cache_that_a_hook_has_met_is_not_reused_unless_trusted(tmp_path, when):
    model, ids, path = build("llama"), prompt(40), tmp_path / "cache"
    cache = StreamingCache(model)
    for part, moment in zip(ids.split(20, 1), ("first pass", "later pass"), strict=True):
        with steering(model) if when == moment else ExitStack():
            logits(model, cache, part, 20)
    cache.save(path)
    if when == "afterwards":
        steering(model)
    with pytest.raises(ValueError, match=r"mlp has a forward hook.*trust_hooks=True"):
        StreamingCache.load(path, model)
    with enable(model) as switch, pytest.raises(ValueError, match="forward hook"):
        switch.remember(cache)
    with pytest.warns(UserWarning, match="forward hook"):
        assert cache.keep_prefix(ids) == 0
    assert StreamingCache.load(path, model, trust_hooks=True).keep_prefix(ids) == 39


def test_no_prefix_is_kept_across_an_edit_of_the_weights():
    model, ids = build("llama"), prompt(40)
    logits(model, cache := StreamingCache(model), ids, 40)
    assert cache.keep_prefix(ids) == 39
    mlp(model).down_proj.weight.data[8:, 8:].zero_()
    assert cache.keep_prefix(ids) == 0
