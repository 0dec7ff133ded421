"""Generations whose logits can be compared with those of transformers' own cache."""

import torch

from kvstream_torch._run.generation import Generation
from kvstream_torch._run.opening import choose_job, open_engine
from tests.helpers import relative_error
from tests.hf.models import logits, prompt, stock

_SIZES = {"rows": 3, "context": 4096, "chunk": 64, "reuse_ram": "1g", "ram": None}
_WISHES = ("reuse_dir", "drafts", "graphs", "lingers", "warm_up")


def ids(tokens):
    return prompt(tokens)[0].tolist()


def opened(model, **given):
    sizes = {name: given.pop(name, size) for name, size in _SIZES.items()}
    wishes = {name: given.pop(name) for name in _WISHES if name in given}
    return open_engine(model, choose_job(model, given, **sizes), **wishes)


def engine_for(model, **given):
    return opened(model, **given).engine


class Script:
    """A sampler whose tokens are fixed, so that rounding cannot part two runs."""

    def __init__(self, tokens):
        self.tokens, self.logits = tokens, []

    def choose(self, scores, draft=()):
        self._lines = list(scores.clone())
        coming = self.tokens[len(self.logits) :][: len(scores)]
        return torch.tensor(coming, device=scores.device)

    def accept(self, token):
        self.logits.append(self._lines.pop(0))


class Scripted(Generation):
    def __init__(self, tokens, new=4, **wishes):
        """`new` is the answer, or its length."""
        answer = [6 + at % 80 for at in range(new)] if isinstance(new, int) else new
        super().__init__(tokens, len(answer), Script(answer), **wishes)

    def answered(self):
        if self.error:
            raise self.error
        return torch.stack(self.sampler.logits)

    def check(self, model):
        answered = self.answered()
        assert (self.finish, self.tokens) == ("length", self.sampler.tokens)
        whole = torch.tensor([[*self.prompt, *self.tokens[:-1]]], device=model.device)
        sizes = [len(self.prompt)] + [1] * (self.max_tokens - 1)
        expected = logits(model, stock(model), whole, sizes)[0, -self.max_tokens :]
        assert relative_error(answered, expected) < 5e-3


def run(engine, *generations):
    for generation in generations:
        engine.submit(generation)
    engine.drain()
    return generations
