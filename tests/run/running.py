"""Generations whose logits can be compared with those of transformers' own cache."""

import torch

from kvstream_torch._run.generation import Generation
from tests.helpers import relative_error
from tests.hf.models import logits, prompt, stock


def ids(tokens):
    return prompt(tokens)[0].tolist()


class Scripted(Generation):
    """Its tokens are fixed, so that rounding cannot part two runs."""

    def __init__(self, tokens, new=4, **wishes):
        super().__init__(tokens, new, self._choose, **wishes)
        self.logits = []

    def _choose(self, scores):
        self.logits.append(scores.clone())
        return 5 + len(self.logits)

    def answered(self):
        if self.error:
            raise self.error
        return torch.stack(self.logits)

    def check(self, model):
        assert (self.error, self.finish, len(self.tokens)) == (None, "length", self.max_tokens)
        whole = torch.tensor([[*self.prompt, *self.tokens[:-1]]])
        sizes = [len(self.prompt)] + [1] * (self.max_tokens - 1)
        expected = logits(model, stock(model), whole, sizes)[0, -self.max_tokens :]
        assert relative_error(torch.stack(self.logits), expected) < 5e-3


def run(runner, *generations):
    for generation in generations:
        runner.submit(generation)
    runner.drain()
    return generations
