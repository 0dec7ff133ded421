"""A whole model's token, after random tokens or random keys."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import transformers
from transformers.cache_utils import DynamicLayer

from ..._hf.support import stock_layers, text_config
from ..shapes import ModelShape
from .decoder import TimedModel
from .entrants import Entrant
from .steps import Contender, Usage
from .timing import SkippedError, check_room, timed

_WARM_TOKENS = 256
_ANY_CONTEXT = 2**30


def random_model(shape: ModelShape, dtype: torch.dtype, device: torch.device) -> Any:
    config = transformers.LlamaConfig(**shape._asdict(), max_position_embeddings=_ANY_CONTEXT)
    build = transformers.AutoModelForCausalLM.from_config
    with torch.device("meta"):
        size = build(config).num_parameters() * dtype.itemsize
    try:
        check_room(size, device)
    except SkippedError as error:
        raise MemoryError(f"the model does not fit: {error}; pass a few --layers") from None
    with device:
        return build(config, dtype=dtype).eval()


def random_tokens(model: Any, count: int) -> list[int]:
    return torch.randint(text_config(model).vocab_size, (count,)).tolist()


def check_context(model: Any, tokens: int) -> None:
    longest = getattr(text_config(model), "max_position_embeddings", None)
    if longest and tokens > longest:
        raise SkippedError(f"it needs {tokens:,} positions, and the model's context is {longest:,}")


def warm_up(model: Any, entrant: Entrant) -> None:
    """Brings the weights into memory, and loads the kernels of a short prompt."""
    decoder = TimedModel(model, entrant._replace(compiled=False), _WARM_TOKENS + 1)
    decoder.read(random_tokens(model, _WARM_TOKENS), _WARM_TOKENS)
    decoder.step()


class ModelSteps:
    def __init__(self, model: Any, longest_prefill: int) -> None:
        """A longer context than `longest_prefill` is filled with random keys and values."""
        self.model, self.device, self.longest_prefill = model, model.device, longest_prefill
        self.fillable = all(type(layer) is DynamicLayer for layer in stock_layers(model))
        weights = [*model.parameters()]
        if not text_config(model).tie_word_embeddings:  # a step reads one row of this
            weights = [w for w in weights if w is not model.get_input_embeddings().weight]
        self.weight_bytes = sum(weight.nbytes for weight in weights)

    def empty(self, compiled: bool, steps: int) -> Callable[[], object]:
        return TimedModel.empty(self.model, compiled, steps).step

    def contender(self, entrant: Entrant, context: int, steps: int) -> Contender:
        check_context(self.model, context + steps)
        if context > self.longest_prefill and not self.fillable:
            raise SkippedError("this model's layers cannot be filled directly; raise --prefill")
        decoder, seconds = TimedModel(self.model, entrant, context + steps), None
        if context > self.longest_prefill:
            decoder.fill(context)
        else:
            warm_up(self.model, entrant)
            prompt = random_tokens(self.model, context)
            seconds = timed(lambda: decoder.read(prompt, context), self.device)
        tokens = list(torch.tensor(random_tokens(self.model, steps), device=self.device))

        def step() -> None:
            decoder.token = tokens.pop().view(1, 1).clone()  # random weights repeat one token
            decoder.step()

        def usage() -> Usage:
            own = decoder.usage()
            return replace(own, step_bytes=own.step_bytes + self.weight_bytes)

        return Contender(step, usage, seconds)
