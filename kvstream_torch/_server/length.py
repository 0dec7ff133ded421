"""Refusing a prompt that the context cannot hold, without tokenising all of a huge one."""

from typing import Any

from .errors import ApiError

_BYTES_A_TOKEN = 5  # few texts have more, so one that fits is seldom tokenised twice
_SLICE = 2**15  # characters
_MARGIN = 1.1  # for the tokens that slicing cuts in two


class TooLongError(ApiError):
    """Agents and LiteLLM know it by these words, and then shorten their history."""

    def __init__(self, tokens: int, context: int, param: str, exact: bool = True) -> None:
        message = (
            f"prompt is too long: {'' if exact else 'about '}{tokens} tokens > {context - 1} "
            f"maximum; this model's maximum context length is {context} tokens, with the answer, "
            "so shorten the prompt"
        )
        super().__init__(400, message, param, "context_length_exceeded")
        self.tokens = tokens


def may_be_huge(text: str, context: int) -> bool:
    return len(text.encode()) > _BYTES_A_TOKEN * context + _SLICE


def refuse_if_huge(tokenizer: Any, text: str, context: int, param: str) -> None:
    """A tokenizer takes hundreds of bytes for each token. So this counts a slice at a time, and
    stops once it is past the context."""
    if not may_be_huge(text, context):
        return
    tokens = 0
    for start in range(0, len(text), _SLICE):
        piece = text[start : start + _SLICE]
        tokens += len(tokenizer.encode(piece, add_special_tokens=False, verbose=False))
        if tokens > _MARGIN * context:
            estimate = tokens * len(text) // (start + len(piece))
            raise TooLongError(estimate, context, param, exact=False)
