"""A model with one cache, ours or one of transformers' own, at that cache's best."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import asdict
from importlib.util import find_spec
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import cache_utils

from ..._base.options import Options
from ..._hf.cache import StreamingCache
from ..._hf.feeding import cache_keyword, feed
from ..._hf.support import head_shape, stock_layers, text_config
from .entrants import OURS, Entrant
from .steps import Usage, streamed_usage
from .timing import SkippedError, check_room, growing_attention


class TimedModel:
    def __init__(self, model: Any, entrant: Entrant, room: int) -> None:
        """`room` is the most tokens that it will hold."""
        self.model, self.entrant, self.room = model, entrant, room
        self.heads = layer_heads(model)
        self.cache = self._new_cache()
        self.token = torch.zeros(1, 1, dtype=torch.long, device=model.device)  # the next to feed
        self.steps = 0
        self._arguments = {cache_keyword(model): self.cache, "use_cache": True}
        self._forward = model
        if entrant.compiled:  # as `generate` compiles a step on a GPU
            config = transformers.CompileConfig(fullgraph=True, dynamic=False)
            self._forward = model.get_compiled_call(config)

    @classmethod
    def empty(cls, model: Any, compiled: bool, steps: int) -> "TimedModel":
        """The floor that a token's time is set against."""
        kind = "static" if compiled else "dynamic"
        decoder = cls(model, Entrant(kind, kind, Options(), compiled), steps + 1)
        decoder.read([0], 1)
        return decoder

    def read(self, tokens: Sequence[int], chunk: int) -> None:
        """Prefills, up to the choice of the first new token."""
        self.token = feed(self.model, self.cache, tokens, chunk=chunk).argmax(-1)
        self._reserve()

    def fill(self, tokens: int) -> None:
        """Stores random keys and values, with no forward pass."""
        drawn: dict[tuple[int, int], Tensor] = {}
        like = {"dtype": self.model.dtype, "device": self.model.device}
        for index, (heads, size) in enumerate(self.heads):
            if (heads, size) not in drawn:
                drawn[heads, size] = torch.randn(2, 1, heads, tokens, size, **like)
            if self.entrant.kind == OURS:
                self.cache.streams[index].append(*drawn[heads, size])
            else:
                self.cache.update(*drawn[heads, size], index)
        self._reserve()

    def step(self) -> None:
        """Decodes one token, greedily."""
        grows = self.entrant.kind not in (OURS, "static")
        with growing_attention(self.token.device) if grows else nullcontext():
            self.token = self._forward(input_ids=self.token, **self._arguments).logits.argmax(-1)
        self.steps += 1

    def usage(self) -> Usage:
        if self.entrant.kind == OURS:
            return streamed_usage(self.cache.streams.values(), self.steps)
        held = list(_tensors([vars(layer) for layer in self.cache.layers]))
        host = sum(part.nbytes for part in held if part.device.type != self.token.device.type)
        total = sum(part.nbytes for part in held)
        return Usage(total - host, host, total)

    def _reserve(self) -> None:
        if self.entrant.kind == OURS and self.entrant.compiled:
            self.cache.reserve(self.room)

    def _new_cache(self) -> Any:
        kind, config, device = self.entrant.kind, self.model.config, self.model.device
        if kind == OURS:
            return StreamingCache(self.model, **asdict(self.entrant.options))
        if kind == "offloaded" and device.type != "cuda":
            raise SkippedError("it needs a GPU")
        values = 2 * self.room * sum(heads * size for heads, size in self.heads)
        size = values * (1 if kind == "quantized" else self.model.dtype.itemsize)
        check_room(size, torch.device("cpu") if kind == "offloaded" else device)
        if kind == "static":  # it attends over all its room, so it gets none to spare
            return transformers.StaticCache(config=config, max_cache_len=self.room)
        if kind == "quantized":
            try:
                return transformers.QuantizedCache(_quantizer(), config)
            except (ValueError, ImportError) as error:
                raise SkippedError(error) from None
        return transformers.DynamicCache(config=config, offloading=kind == "offloaded")


def layer_heads(model: Any) -> list[tuple[int, int]]:
    """Each layer's KV heads and head size."""
    return [head_shape(text_config(model), index) for index in range(len(stock_layers(model)))]


def _quantizer() -> str:
    """The fastest that is installed."""
    if hasattr(cache_utils, "Fp8QuantizedLayer"):
        return "fp8"
    if not find_spec("hqq") and not find_spec("optimum"):
        raise ImportError("it needs hqq, or a newer transformers")
    return "hqq" if find_spec("hqq") else "quanto"


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _tensors(part)
