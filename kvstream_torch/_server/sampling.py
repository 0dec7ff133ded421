"""From a request's sampling fields to the arguments of `generate`."""

from typing import Any

import torch
from torch import Tensor

from .._text.answer import samples
from .protocol import Request


def sampling_arguments(request: Request, defaults: Any, prompt_tokens: int) -> dict[str, Any]:
    """`defaults` is the checkpoint's generation config."""

    def setting(name: str, neutral: float) -> Any:
        values = getattr(request, name), getattr(defaults, name, None), neutral
        return next(value for value in values if value is not None)

    arguments = {
        "temperature": setting("temperature", 1.0),
        "repetition_penalty": float(setting("repetition_penalty", 1.0)),
    }
    if samples(arguments["temperature"]):
        arguments["top_p"] = setting("top_p", 1.0)
        arguments["top_k"] = max(setting("top_k", 0), 0)  # unset, transformers would take 50
        arguments["min_p"] = setting("min_p", 0.0) or None
    if request.presence_penalty or request.frequency_penalty or request.logit_bias:
        arguments["logits_processor"] = [_Offsets(request, prompt_tokens)]
    return arguments


class _Offsets:
    """OpenAI's penalties, which count the answer's tokens and not the prompt's, and its bias."""

    def __init__(self, request: Request, prompt_tokens: int) -> None:
        self.presence = request.presence_penalty or 0.0
        self.frequency = request.frequency_penalty or 0.0
        bias = request.logit_bias or {}
        self.biased = torch.tensor(list(bias), dtype=torch.int64)
        self.bias = torch.tensor(list(bias.values()), dtype=torch.float32)
        self.prompt_tokens = prompt_tokens

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        counts = ids[0, self.prompt_tokens :].bincount(minlength=scores.shape[1])
        scores = scores - self.frequency * counts - self.presence * (counts > 0)
        return scores.index_add_(1, self.biased.to(scores.device), self.bias.to(scores)[None])
