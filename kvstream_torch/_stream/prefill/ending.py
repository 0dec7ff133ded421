"""Where a prompt's ending begins. The answer attends mostly to it, so its tiles take more pages."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_ENDING = 4096  # positions
_prompt_length: ContextVar[int | None] = ContextVar("prompt_length", default=None)


@contextmanager
def reading_until(length: int) -> Iterator[None]:
    """Says that the calls in the block are chunks of one prompt, which ends at this position."""
    earlier = _prompt_length.set(length)
    try:
        yield
    finally:
        _prompt_length.reset(earlier)


def announced_length() -> int | None:
    return _prompt_length.get()


def ending_tokens(start: int, tokens: int, length: int | None) -> int:
    """How many of a call's last tokens are in the ending. An unannounced call may be a whole
    prompt or one chunk of many, so only an eighth of it counts."""
    if length is None:
        return min(-(-tokens // 8), _ENDING)
    return max(start + tokens - (length - _ENDING), 0)
