"""From tokens to text, one token at a time."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

_INCOMPLETE = "\ufffd"  # what the first bytes of a character decode to
FOLLOWED_TOKENS = 256  # longer than a word that is spelled in bytes


class Decoder:
    """`follows` is the text's tokens so far, which decide on the next one's leading space.

    tokenizers' own DecodeStream would do, but it raises when a model writes a stray byte.
    """

    def __init__(self, tokenizer: Any, follows: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._before = list(follows[-FOLLOWED_TOKENS:])
        self._pending: list[int] = []

    def step(self, token: int) -> str:
        """The text that `token` completes. It never holds a part of a character."""
        self._pending.append(token)
        if (text := self.rest()).endswith(_INCOMPLETE):
            return ""
        if text:
            self._before, self._pending = self._pending, []
        return text

    def rest(self) -> str:
        """What is left when the tokens end inside a character."""
        before, whole = map(self._decode, (self._before, self._before + self._pending))
        return whole[len(before) :]

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False))


@lru_cache(maxsize=4)
def special_tokens(tokenizer: Any) -> dict[int, str]:
    """The spelling of each token that is no part of a text."""
    added = getattr(tokenizer, "added_tokens_decoder", {})
    named = {i: tokenizer.convert_ids_to_tokens(i) for i in tokenizer.all_special_ids}
    return named | {i: token.content for i, token in added.items() if token.special or i in named}
