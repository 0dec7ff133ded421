"""One request in the engine, as the commands run it, taken a pass at a time."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import asdict
from typing import Any

import torch

from ..._hf.cache import StreamingCache
from ..._hf.identity import mark_unchanging
from ..._hf.rows.base import Resumption
from ..._hf.rows.moving import resumption_of
from ..._run.generation import Generation
from ..._run.linears import speed_up_linears
from ..._run.opening import choose_job, open_engine
from ..._run.sampling import Sampler, Sampling
from ..._stream.layer import Layer
from ..._stream.packed import PackedCache
from .entrants import Entrant
from .model import random_kv, random_tokens
from .steps import Usage, streamed_usage

_GREEDY = Sampling(temperature=0)
_VARIED = Sampling(temperature=0, presence_penalty=1e4)  # random weights would repeat one token


def as_commands_run_it(model: Any) -> Any:
    """A twin with the same weights, so that the peers keep the model that transformers made."""
    tensors = [*model.parameters(), *model.buffers()]
    twin = deepcopy(model, {id(tensor): tensor for tensor in tensors})
    mark_unchanging(twin)
    job = choose_job(twin, {}, copies_weights=True, rows=1, context=1)
    speed_up_linears(twin, job.cost.weight_copy)
    return twin


class EngineDecoder:
    """It drafts nothing, so that each step is one token whatever the text."""

    def __init__(self, model: Any, entrant: Entrant, room: int, chunk: int | None = None) -> None:
        """`room` is the most tokens that it will hold."""
        # Two more: the token that the last step chooses, and one that keeps the request running.
        self._model, self._context, self._steps = model, room + 2, 0
        job = choose_job(
            model, entrant.given, rows=1, context=self._context, chunk=chunk, reuse_ram=0
        )
        on_gpu = model.device.type == "cuda"  # where warming up captures the graph
        self._engine = open_engine(model, job, warm_up=on_gpu, drafts=False).engine
        self.chunk = self._engine.chunk
        if isinstance(source := self._engine.rows.source, PackedCache):
            source.zero_counters()

    @property
    def answer(self) -> list[int]:
        return self._generation.tokens

    def read(self, tokens: Sequence[int], varied: bool = False) -> None:
        """Prefills, up to the choice of the first new token."""
        self._submit(tokens, _VARIED if varied else _GREEDY, Resumption())
        while not self.answer:
            self._pass()

    def fill(self, tokens: int) -> None:
        """Stores random keys and values, with no forward pass."""
        cache = StreamingCache(self._model, **asdict(self._engine.anatomy.options))
        for index, kv in enumerate(random_kv(self._model, tokens)):
            cache.streams[index].append(*kv)
        start = resumption_of(cache.contents)
        self._submit(random_tokens(self._model, tokens + 1), _VARIED, start)

    def step(self) -> None:
        self._pass()
        self._steps += 1

    def usage(self) -> Usage:
        length = len(self._generation.prompt) + len(self.answer) - 1
        return streamed_usage(self._layers(), length, self._steps)

    def prefill_cells(self) -> float | None:
        """The mean that a query of the prompt attended to."""
        tallies = [layer.prefill_tally.tolist() for layer in self._layers()]
        means = [cells / queries for cells, queries in tallies if queries]
        return sum(means) / len(means) if means else None

    def _submit(self, prompt: Sequence[int], sampling: Sampling, start: Resumption) -> None:
        sampler, most = Sampler(sampling, prompt), self._context - len(prompt)
        self._generation = Generation(prompt, most, sampler, start=start)
        self._engine.submit(self._generation)

    @torch.inference_mode()
    def _pass(self) -> None:
        self._engine.step()
        if self._generation.error:
            raise self._generation.error

    def _layers(self) -> list[Layer]:
        if isinstance(source := self._engine.rows.source, PackedCache):
            return list(source.layers.values())
        return [stream._layer for stream in source.streams.values()]
