"""Elementary functions on vectors."""

from typing import Any

import numpy as np

from ..layout import LOG2_E
from .compile import helper, inline
from .simd import (
    LANES,
    Vec,
    at_least,
    convert,
    larger,
    load,
    multiply_add,
    rounded,
    smaller,
    splat,
    view,
    where,
)

Array = Any  # a numpy array, inside compiled code
LOWEST = np.float32(-3e38)  # stands for minus infinity, and leaves no NaN when subtracted

_RAMP = np.repeat(np.array([np.inf, -np.inf], np.float32), LANES)


@inline
def zeros() -> Vec:
    return splat(0, np.float32)


@helper
def aligned_zeros(shape: tuple[int, ...]) -> Array:
    """float32, starting on a cache line, so that no vector straddles two."""
    size = 1
    for extent in shape:
        size *= extent
    spare = np.zeros(size + LANES, np.float32)
    start = -np.int64(spare.ctypes.data) % 64 // 4
    return spare[start : start + size].reshape(shape)


@inline
def clamp(x: Vec, limit: float) -> Vec:
    return smaller(larger(x, -limit), limit)


@inline
def first_lanes(x: Vec, count: int) -> Vec:
    """Minus infinity in the lanes from `count` on."""
    return x if count >= LANES else smaller(load(_RAMP, LANES - count), larger(x, LOWEST))


@inline
def exp2(x: Vec) -> Vec:
    """2^x for x <= 127, to 3e-7 of its value. It gives 0 below -126, and for NaN."""
    x = larger(x, -127.0)
    whole = rounded(x)
    part = x - whole
    series = multiply_add(part, 0.00132764719, 0.00967554133)
    series = multiply_add(series, part, 0.0555071327)
    series = multiply_add(series, part, 0.240221197)
    series = multiply_add(series, part, 0.693146967)
    series = multiply_add(series, part, 1.00000007)
    return series * view((convert(whole, np.int32) + 127) << 23, np.float32)


@inline
def log2(x: Vec) -> Vec:
    """For x >= 0, to 1e-6. Zero gives -127."""
    bits = view(x, np.int32) + (0x3F800000 - 0x3F3504F3)  # so that sqrt(1/2) <= mantissa < sqrt(2)
    mantissa = view((bits & 0x7FFFFF) + 0x3F3504F3, np.float32)
    ratio = (mantissa - 1) / (mantissa + 1)
    square = ratio * ratio
    series = multiply_add(
        multiply_add(multiply_add(square, 1 / 7, 1 / 5), square, 1 / 3), square, 1
    )
    return multiply_add(series * ratio, 2 * LOG2_E, convert((bits >> 23) - 127, np.float32))


@inline
def capped(logits: Vec, softcap: float) -> Vec:
    """softcap * tanh(logits / softcap), or the logits themselves for a cap of 0."""
    if softcap == 0:
        return logits
    ratio = logits * (1 / softcap)
    grown, square = exp2(smaller(ratio * (2 * LOG2_E), 60.0)), ratio * ratio
    # Near zero the quotient loses its digits, and the series needs few terms.
    series = multiply_add(multiply_add(square, -17 / 315, 2 / 15), square, -1 / 3)
    near = logits * multiply_add(series, square, 1)
    return where(at_least(square * -1, -1 / 16), near, (grown - 1) / (grown + 1) * softcap)
