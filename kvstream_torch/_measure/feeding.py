"""Feeding one sequence to a transformers model, through any cache."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from .._hf.feeding import feed
from .progress import Progress, silent


class Feeder:
    def __init__(self, model: Any, cache: Any) -> None:
        self.model, self.cache = model, cache

    def __call__(self, tokens: Sequence[int], keep: int = 1) -> Tensor:
        """One forward pass. Returns the last `keep` rows of logits."""
        return feed(self.model, self.cache, tokens, keep=keep, chunk=len(tokens))[0]

    def read(
        self, tokens: Sequence[int], chunk: int | None, label: str = "", progress: Progress = silent
    ) -> Tensor:
        """Prefills in calls of `chunk` tokens. Returns the last token's logits."""
        with progress(label, len(tokens)) as bar:
            logits = feed(
                self.model,
                self.cache,
                tokens,
                chunk=chunk,
                progress=lambda n: bar.update(n - bar.n),
            )
        return logits[0]

    def score(
        self, tokens: Sequence[int], chunk: int, label: str = "", progress: Progress = silent
    ) -> Tensor:
        """Log-probabilities after each token: float32 [tokens, vocabulary], in RAM."""
        rows = []
        with progress(label, len(tokens)) as bar:
            for start in range(0, len(tokens), chunk):
                part = tokens[start : start + chunk]
                rows.append(self(part, len(part)).float().log_softmax(-1).cpu())
                bar.update(len(part))
        scores = torch.cat(rows)
        if scores.isnan().any():
            raise ValueError("the model's logits are not finite; try it in float32")
        return scores

    def fork(self) -> "Feeder":
        """Goes on from a copy of the cache. The copy shares sealed pages, and a dense layer's keys
        and values, which that layer replaces and never alters."""
        shared = {
            id(part): part for layer in self.dense_layers() for part in (layer.keys, layer.values)
        }
        with torch.inference_mode():
            return Feeder(self.model, deepcopy(self.cache, shared))

    def dense_layers(self) -> list[Any]:
        layers = self.cache.layers
        return [x for x in layers if isinstance(x, DynamicLayer) and not hasattr(x, "stream")]
