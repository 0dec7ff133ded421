"""Settings against dense attention. One dense prefill serves them all."""

from copy import deepcopy
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from ..._base.options import Options
from ..._hf.cache import StreamingCache
from ..models import stepper
from ..output import progress
from .needles import Needle

_PREFILL_CHUNK, _SCORE_CHUNK = 1024, 128
_ANSWER_TOKENS = 8


class Comparison:
    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        prompt: list[int],
        scored: list[int],
        needles: list[Needle],
    ) -> None:
        self.model, self.tokenizer, self.needles = model, tokenizer, needles
        self.inputs, self.targets = scored[:-1], torch.tensor(scored[1:])
        self.prefilled = _prefill(model, prompt)
        self.expected = self._score(_fork(self.prefilled), "dense", _SCORE_CHUNK)
        found = self._ask(self.prefilled, one_by_one=False)
        self.dense = {"perplexity": self._perplexity(self.expected), "needles": found}

    def measure(self, options: Options) -> dict[str, Any]:
        cache = self._streaming(options)
        found = self._ask(cache, one_by_one=True)  # or dense prefill would answer for the selector
        actual, expected = self._score(cache, "decode", 1), self.expected
        kl = (expected.exp() * (expected - actual)).nansum(-1)
        stats = cache.stats()
        return asdict(stats) | {
            "kl": max(float(kl.mean()), 0),
            "top_agreement": float((actual.argmax(-1) == expected.argmax(-1)).float().mean()),
            "perplexity": self._perplexity(actual),
            "hit_rate": stats.hit_rate if stats.lookups else None,
            "needles": found,
        }

    def _streaming(self, options: Options) -> StreamingCache:
        """What prefilling in one call would have left, since that call is dense and unquantised."""
        cache = StreamingCache(self.model, **asdict(options))
        streams = cache.streams
        for index, layer in enumerate(_fork(self.prefilled).layers):
            if index not in streams:
                cache.layers[index] = layer
                continue
            streams[index]._adopt_shape(layer.keys.shape[1], layer.keys.shape[3])
            streams[index].append(layer.keys, layer.values)
            vars(cache.layers[index]).update(vars(layer), keys=None, values=None)
        return cache

    def _score(self, cache: Any, label: str, chunk: int) -> Tensor:
        """Log-probabilities [tokens, vocabulary]."""
        feed, rows = stepper(self.model, cache), []
        with progress(label, len(self.inputs)) as bar:
            for start in range(0, len(self.inputs), chunk):
                tokens = self.inputs[start : start + chunk]
                rows.append(feed(tokens, len(tokens)).float().log_softmax(-1).cpu())
                bar.update(len(tokens))
        scores = torch.cat(rows)
        if scores.isnan().any():
            raise ValueError("the model's logits are not finite; try --dtype float32")
        return scores

    def _perplexity(self, scores: Tensor) -> float:
        return float(torch.nn.functional.nll_loss(scores, self.targets).exp())

    def _ask(self, cache: Any, one_by_one: bool) -> list[bool] | None:
        found = []
        with progress("needles", len(self.needles), "needle") as bar:
            for question, code in self.needles:
                feed = stepper(self.model, _fork(cache))
                for tokens in [[token] for token in question] if one_by_one else [question]:
                    logits = feed(tokens)
                answer = [int(logits.argmax())]
                while len(answer) < _ANSWER_TOKENS and code not in self.tokenizer.decode(answer):
                    answer.append(int(feed(answer[-1:]).argmax()))
                found.append(code in self.tokenizer.decode(answer))
                bar.update()
        return found or None


def _prefill(model: Any, prompt: list[int]) -> Any:
    cache = DynamicCache(config=model.config)
    feed = stepper(model, cache)
    with progress("prefill", len(prompt)) as bar:
        for start in range(0, len(prompt), _PREFILL_CHUNK):
            feed(chunk := prompt[start : start + _PREFILL_CHUNK])
            bar.update(len(chunk))
    return cache


def _fork(cache: Any) -> Any:
    """A copy that shares the keys and values, which a dynamic layer replaces and never alters."""
    dynamic = [layer for layer in cache.layers if isinstance(layer, DynamicLayer)]
    shared = {id(part): part for layer in dynamic for part in (layer.keys, layer.values)}
    with torch.inference_mode():
        return deepcopy(cache, shared)
