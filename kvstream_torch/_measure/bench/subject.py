"""A whole model, which each entrant runs in its own way."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

from transformers.cache_utils import DynamicLayer

from ..._hf.support import stock_layers, text_config
from .entrants import OURS, Entrant
from .model import random_tokens
from .ours import EngineDecoder, as_commands_run_it
from .peer import PeerDecoder
from .steps import Contender, Usage
from .timing import SkippedError, timed

_WARM_TOKENS = 256

Decoder = EngineDecoder | PeerDecoder


class TimedModel:
    def __init__(self, model: Any, longest_prefill: int = 0) -> None:
        """A step after a longer context than `longest_prefill` is timed over random keys."""
        self.model, self.device, self._longest_prefill = model, model.device, longest_prefill

    def check_context(self, tokens: int) -> None:
        longest = getattr(text_config(self.model), "max_position_embeddings", None)
        if longest and tokens > longest:
            raise SkippedError(
                f"it needs {tokens:,} positions, and the model's context is {longest:,}"
            )

    def decoder(self, entrant: Entrant, room: int, chunk: int | None = None) -> Decoder:
        """`room` is the most tokens that it will hold."""
        if entrant.kind == OURS:
            return EngineDecoder(self._ours, entrant, room, chunk)
        return PeerDecoder(self.model, entrant, room, chunk or room)

    def warm_up(self, entrant: Entrant) -> None:
        """Brings the weights into memory, and loads the kernels of a short prompt."""
        decoder = self.decoder(entrant._replace(compiled=False), _WARM_TOKENS + 1)
        decoder.read(random_tokens(self.model, _WARM_TOKENS))
        decoder.step()

    def empty(self, floor: Entrant, steps: int) -> Callable[[], object]:
        decoder = self.decoder(floor, steps + 1)
        decoder.read([0], varied=True)
        return decoder.step

    def contender(self, entrant: Entrant, context: int, steps: int) -> Contender:
        self.check_context(context + steps)
        fills, seconds = context > self._longest_prefill, None
        decoder = self.decoder(entrant, context + steps, None if fills else context)
        if not fills:
            self.warm_up(entrant)
            prompt = random_tokens(self.model, context)
            seconds = timed(lambda: decoder.read(prompt, varied=True), self.device)
        elif all(type(layer) is DynamicLayer for layer in stock_layers(self.model)):
            decoder.fill(context)
        else:
            raise SkippedError("this model's layers cannot be filled directly; raise --prefill")

        def usage() -> Usage:
            own = decoder.usage()
            return replace(own, step_bytes=own.step_bytes + self._weight_bytes())

        return Contender(decoder.step, usage, seconds)

    @cached_property
    def _ours(self) -> Any:
        return as_commands_run_it(self.model)

    def _weight_bytes(self) -> int:
        """That a step reads. Of a table of embeddings it reads one row."""
        model = self.model
        tied, table = text_config(model).tie_word_embeddings, model.get_input_embeddings().weight
        return sum(weight.nbytes for weight in model.parameters() if tied or weight is not table)
