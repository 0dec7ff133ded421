"""A model with one of transformers' own caches, at that cache's best."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from importlib.util import find_spec
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import cache_utils

from ..._hf.feeding import cache_keyword, feed
from .entrants import Entrant
from .model import layer_heads, random_kv
from .steps import Usage
from .timing import SkippedError, check_room, growing_attention


class PeerDecoder:
    def __init__(self, model: Any, entrant: Entrant, room: int, chunk: int) -> None:
        """`room` is the most tokens that it will hold."""
        self._model, self._kind, self.chunk = model, entrant.kind, chunk
        self.cache = self._new_cache(room)
        self._chosen = [torch.zeros(1, 1, dtype=torch.long, device=model.device)]
        self._arguments = {cache_keyword(model): self.cache, "use_cache": True}
        self._forward = model
        if entrant.compiled:  # as `generate` compiles a step on a GPU
            config = transformers.CompileConfig(fullgraph=True, dynamic=False)
            self._forward = model.get_compiled_call(config)

    @property
    def answer(self) -> list[int]:
        return torch.cat(self._chosen).flatten().tolist()

    def read(self, tokens: Sequence[int], varied: bool = False) -> None:
        """Prefills, up to the choice of the first new token. `varied` asks for an answer that does
        not repeat itself, which makes no difference to a dense cache's time."""
        self._chosen = [feed(self._model, self.cache, tokens, chunk=self.chunk).argmax(-1)]

    def fill(self, tokens: int) -> None:
        """Stores random keys and values, with no forward pass."""
        for index, kv in enumerate(random_kv(self._model, tokens)):
            self.cache.update(*kv, index)

    def step(self) -> None:
        """Decodes one token, greedily."""
        with nullcontext() if self._kind == "static" else growing_attention(self._model.device):
            logits = self._forward(input_ids=self._chosen[-1], **self._arguments).logits
        self._chosen.append(logits.argmax(-1))

    def usage(self) -> Usage:
        held = list(_tensors([vars(layer) for layer in self.cache.layers]))
        host = sum(part.nbytes for part in held if part.device.type != self._model.device.type)
        total = sum(part.nbytes for part in held)
        return Usage(total - host, host, total)

    def _new_cache(self, room: int) -> Any:
        kind, config, device = self._kind, self._model.config, self._model.device
        if kind == "offloaded" and device.type != "cuda":
            raise SkippedError("it needs a GPU")
        values = 2 * room * sum(heads * size for heads, size in layer_heads(self._model))
        size = values * (1 if kind == "quantized" else self._model.dtype.itemsize)
        check_room(size, torch.device("cpu") if kind == "offloaded" else device)
        if kind == "static":  # it attends over all its room, so it gets none to spare
            return transformers.StaticCache(config=config, max_cache_len=room)
        if kind == "quantized":
            try:
                return transformers.QuantizedCache(_quantizer(), config)
            except (ValueError, ImportError) as error:
                raise SkippedError(error) from None
        return transformers.DynamicCache(config=config, offloading=kind == "offloaded")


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
