"""Log probabilities: OpenAI's two forms of them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from llguidance import LLTokenizer

from .._run.logprobs import Logprobs

_IMPOSSIBLE = -9999.0  # OpenAI's figure; JSON has no infinity


class Scored(NamedTuple):
    token: int
    logprob: float | None  # None for a prompt's first token
    likeliest: Sequence[tuple[int, float]] = ()
    offset: int = 0  # of its text, in characters from the prompt's start

    @classmethod
    def of(cls, token: int, logprobs: Logprobs, offset: int) -> "Scored":
        likeliest = [(other, max(value, _IMPOSSIBLE)) for other, value in logprobs.likeliest]
        return cls(token, max(logprobs.own, _IMPOSSIBLE), likeliest, offset)


def for_chat(scores: Sequence[Scored], vocabulary: LLTokenizer) -> dict[str, Any]:
    def entry(token: int, logprob: float | None) -> dict[str, Any]:
        data = _bytes(token, vocabulary)
        return {"token": _spelling(data), "logprob": logprob, "bytes": list(data)}

    content = [
        entry(each.token, each.logprob) | {"top_logprobs": [entry(*o) for o in each.likeliest]}
        for each in scores
    ]
    return {"content": content, "refusal": None}


def for_text(scores: Sequence[Scored], vocabulary: LLTokenizer) -> dict[str, Any]:
    def top(each: Scored) -> dict[str, float] | None:
        if each.logprob is None:
            return None
        found: dict[str, float] = {}
        for token, logprob in [*each.likeliest, (each.token, each.logprob)]:
            found.setdefault(_spelling(_bytes(token, vocabulary)), logprob)
        return found

    return {
        "tokens": [_spelling(_bytes(each.token, vocabulary)) for each in scores],
        "token_logprobs": [each.logprob for each in scores],
        "top_logprobs": list(map(top, scores)),
        "text_offset": [each.offset for each in scores],
    }


def _bytes(token: int, vocabulary: LLTokenizer) -> bytes:
    """A model's output may have more rows than its tokenizer has tokens."""
    return vocabulary.decode_bytes([token]) if token < vocabulary.vocab_size else b""


def _spelling(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:  # a part of a character
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
