"""Where a prompt's ending begins. The answer attends mostly to it, so its tiles take more pages."""

_ENDING = 4096  # positions


def ending_tokens(start: int, tokens: int, length: int | None) -> int:
    """How many of a call's last tokens are in the ending. An unannounced call may be a whole
    prompt or one chunk of many, so only an eighth of it counts."""
    if length is None:
        return min(-(-tokens // 8), _ENDING)
    return max(start + tokens - (length - _ENDING), 0)
