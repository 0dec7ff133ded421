"""The ranges that sizes are chosen from, and the search in one. It needs no transformers model."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

from .._base.options import Options

LEAST_CHUNK = 512
FEW_ROWS, MOST_ROWS = 4, 8  # the first come before a larger chunk, and the rest after it
RAM_SHARE = 0.9  # of the RAM that is left, the most that sequences take unless they are told to
NO_LIMIT = 2**60  # bytes


def largest(values: Sequence[int], fits: Callable[[int], bool]) -> int | None:
    """Of ascending values, the last that fits. Ample memory takes one trial."""
    if values and fits(values[-1]):
        return values[-1]
    count = bisect_left(values, True, hi=max(len(values) - 1, 0), key=lambda each: not fits(each))
    return values[count - 1] if count else None


def doublings(least: int, most: int) -> list[int]:
    """Both ends, and the powers of two between them."""
    between = (1 << power for power in range(least.bit_length(), (most - 1).bit_length()))
    return [least, *between, most] if least < most else [most]


def pool_sizes(options: Options) -> list[int]:
    """From the budget up. A smaller pool would read RAM again at every step."""
    least = -(-(options.limit or Options.budget or 0) // options.page) * options.page
    return doublings(least, Options.resident)
