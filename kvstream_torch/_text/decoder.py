"""From tokens to text, one token at a time."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from tokenizers import Tokenizer, decoders, models

_INCOMPLETE = "\ufffd"  # what the first bytes of a character decode to
_LOOK_BACK = 8  # tokens of a prompt in which to find a whole character


class Decoder:
    """`follows` is the text's tokens so far, which decide on the next one's leading space."""

    def __init__(self, tokenizer: Any, follows: Sequence[int] = ()) -> None:
        self._backend = getattr(tokenizer, "backend_tokenizer", None) or _as_backend(tokenizer)
        endings = (list(follows[-count:]) for count in range(1, _LOOK_BACK + 1))
        self._stream = decoders.DecodeStream(next(filter(self._is_whole, endings), None))
        self._pending: list[int] = []

    def step(self, token: int) -> str:
        """The text that `token` completes. It never holds a part of a character."""
        self._pending.append(token)
        try:
            text = self._stream.step(self._backend, token)
        except Exception:  # a stray byte makes SentencePiece garble the bytes before it too
            self._stream = decoders.DecodeStream([token])
            return self.flush()
        if text:
            self._pending.clear()
        return text or ""

    def flush(self) -> str:
        """What is left when the tokens end inside a character."""
        pending, self._pending = self._pending, []
        return self._decode(pending) if pending else ""

    def _is_whole(self, tokens: list[int]) -> bool:
        return (text := self._decode(tokens)).strip(_INCOMPLETE) == text != ""

    def _decode(self, tokens: list[int]) -> str:
        return str(self._backend.decode(tokens, skip_special_tokens=False))


@lru_cache(maxsize=4)
def special_tokens(tokenizer: Any) -> dict[int, str]:
    """The spelling of each token that is no part of a text."""
    added = getattr(tokenizer, "added_tokens_decoder", {})
    ids = {*tokenizer.all_special_ids, *(i for i, token in added.items() if token.special)}
    return {i: tokenizer.convert_ids_to_tokens(i) for i in ids}


@lru_cache(maxsize=4)
def _as_backend(tokenizer: Any) -> Tokenizer:
    """DecodeStream takes only a Rust tokenizer. This one hands its ids to a Python tokenizer."""

    class Forward:
        def decode_chain(self, ids: list[str]) -> list[str]:
            return [tokenizer.decode(list(map(int, ids)), clean_up_tokenization_spaces=False)]

    backend = Tokenizer(models.WordLevel({str(i): i for i in range(len(tokenizer))}, "0"))
    backend.decoder = decoders.Decoder.custom(Forward())
    return backend
