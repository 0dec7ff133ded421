"""A whole model's token, through our cache and through transformers' own."""

import argparse
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from importlib.util import find_spec
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import cache_utils

from ..._base.options import Options
from ..._hf.cache import StreamingCache
from ..._hf.support import head_shape, stock_layers, text_config
from ..._measure.shapes import SHAPES
from ..models import Checkpoint, stepper
from .timing import Bench, Contender, Row, SkippedError, Usage, streamed_usage

_PEERS = ("static", "dynamic", "quantized", "offloaded")


class ModelBench(Bench):
    def __init__(self, args: argparse.Namespace, options: Options) -> None:
        super().__init__(args, options, _PEERS)
        if args.caches is None and self.device.type != "cuda":
            self.names.remove("offloaded")
        if args.model:
            checkpoint = Checkpoint(args.model, args.device, args.dtype)
            self.subject, self.longest, self.model = (
                args.model,
                checkpoint.context,
                checkpoint.load(),
            )
        else:
            self.subject = f"{args.shape}'s shape with random weights"
            self.subject += f" ({args.layers} layers)" if args.layers else ""
            self.longest, self.model = sys.maxsize, self._build(args.shape, args.layers)
        self.config, layers = text_config(self.model), stock_layers(self.model)
        self.fillable = all(type(layer) is cache_utils.DynamicLayer for layer in layers)
        self.heads = [head_shape(self.config, index) for index in range(len(layers))]
        self.stock_attention = self.config._attn_implementation
        weights = [*self.model.parameters()]
        if not self.config.tie_word_embeddings:  # a step reads one row of this
            weights = [w for w in weights if w is not self.model.get_input_embeddings().weight]
        self.weight_bytes = sum(weight.nbytes for weight in weights)
        self._prefills: dict[tuple[str, int], list[float]] = defaultdict(list)

    def _build(self, shape: str, layers: int | None) -> Any:
        sizes = SHAPES[shape]._asdict() | ({"num_hidden_layers": layers} if layers else {})
        config = transformers.LlamaConfig(**sizes)
        build = transformers.AutoModelForCausalLM.from_config
        with torch.device("meta"):
            size = build(config).num_parameters() * self.dtype.itemsize
        try:
            self.check_room(size)
        except SkippedError as error:
            raise MemoryError(f"{shape} does not fit: {error}; pass a few --layers") from None
        with self.device:
            return build(config, dtype=self.dtype).eval()

    def measure(self, context: int) -> list[Row]:
        for _ in range(self.args.prefill_rounds - 1 if context <= self.args.prefill else 0):
            for name in self.names:
                try:
                    self.contender(name, context)
                except (SkippedError, MemoryError, torch.OutOfMemoryError):
                    continue  # the last round reports it
        return super().measure(context)

    def prefill_seconds(self, name: str, context: int) -> float | None:
        return min(self._prefills[name, context], default=None)

    def empty(self) -> Contender:
        cache = transformers.DynamicCache(config=self.model.config)
        return self._decoding(self._feeder(cache), cache)

    def contender(self, name: str, context: int) -> Contender:
        if context + self.steps > self.longest:
            raise SkippedError(f"the model's context is {self.longest:,}")
        if context > self.args.prefill and not self.fillable:
            raise SkippedError("this model's layers cannot be filled directly; raise --prefill")
        if context <= self.args.prefill:
            self._feeder(self._new_cache(name, 256))(self._tokens(256))  # loads the kernels
        cache = self._new_cache(name, context)
        feed = self._feeder(cache)
        if context <= self.args.prefill:
            prompt = self._tokens(context)
            self._prefills[name, context].append(self.timed(lambda: feed(prompt)))
        else:
            self._fill(cache, context)
        return self._decoding(feed, cache)

    def _new_cache(self, name: str, context: int) -> Any:
        config = self.model.config
        if name in self.ours:
            return StreamingCache(self.model, **asdict(self.ours[name]))
        if name == "offloaded" and self.device.type != "cuda":
            raise SkippedError("it needs a GPU")
        values = 2 * context * sum(heads * size for heads, size in self.heads)
        size = values * (1 if name == "quantized" else self.dtype.itemsize)
        self.check_room(size, on_host=name == "offloaded")
        if name == "static":  # it attends over all its room, so it gets none to spare
            return transformers.StaticCache(config=config, max_cache_len=context + self.steps)
        if name == "quantized":
            try:
                return transformers.QuantizedCache(_quantizer(), config)
            except (ValueError, ImportError) as error:
                raise SkippedError(error) from None
        return transformers.DynamicCache(config=config, offloading=name == "offloaded")

    def _feeder(self, cache: Any) -> Callable[[list[int]], Tensor]:
        """Peers run on the model's own attention function, not on our wrapper of it."""
        ours = isinstance(cache, StreamingCache)
        attention = self.config._attn_implementation if ours else self.stock_attention
        step = stepper(self.model, cache)

        def feed(tokens: list[int]) -> Tensor:
            self.config._attn_implementation = attention
            return step(tokens)

        return feed

    def _fill(self, cache: Any, context: int) -> None:
        drawn: dict[tuple[int, int], Tensor] = {}
        for index, (heads, size) in enumerate(self.heads):
            if (heads, size) not in drawn:
                shape = (2, 1, heads, context, size)
                drawn[heads, size] = torch.randn(shape, dtype=self.dtype, device=self.device)
            if isinstance(cache, StreamingCache):
                cache.streams[index].append(*drawn[heads, size])
            else:
                cache.update(*drawn[heads, size], index)

    def _decoding(self, feed: Callable[[list[int]], Tensor], cache: Any) -> Contender:
        tokens = self._tokens(self.steps)

        def usage() -> Usage:
            if isinstance(cache, StreamingCache):
                own = streamed_usage(cache.streams.values(), self.steps)
            else:
                held = list(_tensors([vars(layer) for layer in cache.layers]))
                host = sum(part.nbytes for part in held if part.device.type != self.device.type)
                total = sum(part.nbytes for part in held)
                own = Usage(total - host, host, total)
            return replace(own, step_bytes=own.step_bytes + self.weight_bytes)

        return Contender(lambda: feed([tokens.pop()]), usage)

    def _tokens(self, count: int) -> list[int]:
        return torch.randint(self.config.vocab_size, (count,)).tolist()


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
