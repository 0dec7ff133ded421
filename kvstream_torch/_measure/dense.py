"""The side that settings are compared with: the model's own attention over a DynamicCache."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from .._hf.states import State, set_state, whole_state
from .._hf.support import layer_devices
from .asking import ROOM, ask
from .feeding import Feeder
from .kept import KeptRuns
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
    answers: dict[str, Tensor]  # the same at the tokens of each task's answers
    noise: Tensor  # each token's KL under another rounding of the cache


def run_dense(
    model: Any,
    prompt: list[int],
    scored: list[int],
    tasks: dict[str, list[Item]],
    progress: Progress = silent,
    kept: KeptRuns | None = None,
) -> DenseRun:
    """`prompt` and `tasks` are as `plant` returns them. What `kept` has is not run again."""
    feeder = Feeder(model, DynamicCache(config=model.config))

    def read() -> list[State]:
        feeder.read(prompt, None, "dense prefill", progress)
        return [whole_state(layer) for layer in feeder.cache.layers]

    def score() -> tuple[Tensor, dict[str, Tensor], Tensor]:
        scores = feeder.fork().score(scored[:-1], _SCORE_CHUNK, "dense", progress)
        noisy = _rounded_anew(feeder).score(scored[:-1], _SCORE_CHUNK, "noise floor", progress)
        return scores, ask(feeder, tasks, ROOM, progress), divergence(scores, noisy)

    if kept is None:
        read()
        return DenseRun(prompt, scored, tasks, feeder.cache, *score())
    states = kept.remember(kept.path("dense-cache.pt"), lambda: [_plain(s) for s in read()])
    feeder.cache = DynamicCache(config=model.config)
    set_states(feeder.cache, states, len(prompt), model)
    results = kept.remember(kept.path("dense-scores.pt", scored, tasks), score)
    return DenseRun(prompt, scored, tasks, feeder.cache, *results)


def set_states(cache: Any, states: list[State], length: int, model: Any) -> None:
    """Gives an empty cache's layers copies of another's states, but for what a stream holds."""
    devices = layer_devices(model)
    for index, (layer, state) in enumerate(zip(cache.layers, states, strict=True)):
        set_state(layer, state, length, devices.get(index, model.device))


def _plain(state: State) -> State:
    """torch loads no subclass of dict."""
    return {name: dict(part) if isinstance(part, dict) else part for name, part in state.items()}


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
