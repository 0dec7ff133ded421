"""The side that settings are compared with: the model's own attention over a DynamicCache."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from .asking import ask, guess_at_once
from .feeding import Feeder
from .progress import Progress, silent
from .tasks import Item

_SCORE_CHUNK = 256


@dataclass(frozen=True)
class DenseRun:
    """Plain data, which pickles. Comparing a setting with it changes nothing in it."""

    prompt: list[int]
    scored: list[int]  # what follows the prompt; each but the first is predicted
    tasks: dict[str, list[Item]]
    cache: Any  # after the prompt
    scores: Tensor  # log-probabilities [len(scored) - 1, vocabulary]
    answered: dict[str, list[bool]]
    noise: Tensor  # each token's KL under another rounding of the cache


def run_dense(
    model: Any,
    prompt: list[int],
    scored: list[int],
    tasks: dict[str, list[Item]],
    progress: Progress = silent,
) -> DenseRun:
    """`prompt` and `tasks` are as `plant` returns them."""
    feeder = Feeder(model, DynamicCache(config=model.config))
    feeder.read(prompt, None, "dense prefill", progress)
    scores = feeder.fork().score(scored[:-1], _SCORE_CHUNK, "dense", progress)
    noisy = _rounded_anew(feeder).score(scored[:-1], _SCORE_CHUNK, "noise floor", progress)
    answered = ask(feeder, tasks, guess_at_once, progress)
    return DenseRun(
        prompt, scored, tasks, feeder.cache, scores, answered, divergence(scores, noisy)
    )


def divergence(expected: Tensor, actual: Tensor) -> Tensor:
    """KL for each row of log-probabilities. Rounding can take a sum below 0, which no KL is."""
    return (expected.exp() * (expected - actual)).nansum(-1).clamp(min=0)


@torch.inference_mode()
def _rounded_anew(feeder: Feeder) -> Feeder:
    """A fork whose keys and values have moved by up to one unit in the last place, as they do
    when a prefill sums in another order. That needs no second prefill."""
    fork, generator = feeder.fork(), torch.Generator()

    def moved(part: Tensor | None) -> Tensor | None:
        if part is None:
            return None
        steps = torch.randint(-1, 2, part.shape, dtype=torch.int8, generator=generator)
        return part.nextafter(part + part * steps.to(part))

    for layer in fork.dense_layers():
        layer.keys, layer.values = moved(layer.keys), moved(layer.values)
    return fork
