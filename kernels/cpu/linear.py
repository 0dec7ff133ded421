"""A linear layer for the few rows of a decoding pass, whose time goes to reading the weights.

Each weight is read from RAM once, as float32 or as bfloat16, and the arithmetic is float32 either
way. A row's result depends on neither the other rows nor the number of threads.
"""

from typing import TYPE_CHECKING, Any

import numpy as np
from numba import prange

from .compile import borrowing, inline, threaded_kernel
from .simd import Vec, convert, has_feature, loader, matrix, multiply_add, prefetch, total, view
from .vector_math import Array

if TYPE_CHECKING:
    from torch import Tensor

WIDTH = 16 if has_feature("avx512f") else 8  # one register
_BAND = 3  # outputs at a time: with four rows, their sums fill 12 of AVX2's 16 registers
_LINE = 64  # bytes
_ZEROS = np.zeros(WIDTH, np.float32)

_load = loader(WIDTH)


def linear(x: "Tensor", weight: "Tensor") -> "Tensor":
    """x @ weight.T. Both are contiguous, x is float32, and its last axis a multiple of WIDTH."""
    outputs, inputs = weight.shape
    out = x.new_empty((*x.shape[:-1], outputs))
    addresses = x.data_ptr(), weight.data_ptr(), out.data_ptr()
    _linear(*addresses, x.numel() // inputs, inputs, outputs, weight.element_size())
    return out


@threaded_kernel
def _linear(
    threads: int, x: int, weight: int, out: int, rows: int, inputs: int, outputs: int, size: int
) -> None:
    share = -(-outputs // threads)
    for thread in prange(threads):
        first = np.int64(thread) * share
        end = min(first + share, outputs)
        if size == 2:
            _from_bfloat16(x, weight, out, rows, inputs, outputs, first, end)
        else:
            _from_float32(x, weight, out, rows, inputs, outputs, first, end)


def _multiplier(bits: Any) -> Any:
    """For weights that are the upper `bits` of a float32."""
    size = np.dtype(bits).itemsize
    shift, step_bytes = 32 - 8 * size, _BAND * WIDTH * size

    @inline
    def widened(weights: Array, band: Any, at: int) -> Any:
        ahead = np.int64(weights.ctypes.data) + (band[2] + 1) * weights.shape[1] * size
        for line in range(0, step_bytes, _LINE):  # the next band, at the pace of this one
            prefetch(ahead + at * _BAND * size + line)
        return (
            view(convert(_load(weights, (band[0], at)), np.uint32) << shift, np.float32),
            view(convert(_load(weights, (band[1], at)), np.uint32) << shift, np.float32),
            view(convert(_load(weights, (band[2], at)), np.uint32) << shift, np.float32),
        )

    @borrowing
    def multiply(
        x_at: int, at: int, out_at: int, rows: int, inputs: int, outputs: int, first: int, end: int
    ) -> None:
        """Past the last output or row, a tile repeats that one."""
        x, out = matrix(x_at, np.float32, inputs), matrix(out_at, np.float32, outputs)
        weights, zero, last = matrix(at, bits, inputs), _load(_ZEROS, 0), rows - 1
        for output in range(first, end, _BAND):
            band = output, min(output + 1, end - 1), min(output + 2, end - 1)
            for row in range(0, rows, 4):
                a = b = c = d = zero, zero, zero
                if row == last:
                    for i in range(0, inputs, WIDTH):
                        a = _add(widened(weights, band, i), _load(x, (row, i)), a)
                else:
                    third, fourth = min(row + 2, last), min(row + 3, last)
                    for i in range(0, inputs, WIDTH):
                        w = widened(weights, band, i)
                        a, b = _add(w, _load(x, (row, i)), a), _add(w, _load(x, (row + 1, i)), b)
                        c, d = _add(w, _load(x, (third, i)), c), _add(w, _load(x, (fourth, i)), d)
                    _write(out, row + 1, band, b)
                    _write(out, third, band, c)
                    _write(out, fourth, band, d)
                _write(out, row, band, a)

    return multiply


@inline
def _add(weights: Any, x: Vec, sums: Any) -> Any:
    return (
        multiply_add(weights[0], x, sums[0]),
        multiply_add(weights[1], x, sums[1]),
        multiply_add(weights[2], x, sums[2]),
    )


@inline
def _write(out: Array, row: int, band: Any, sums: Any) -> None:
    out[row, band[0]] = total(sums[0])
    out[row, band[1]] = total(sums[1])
    out[row, band[2]] = total(sums[2])


_from_bfloat16, _from_float32 = _multiplier(np.uint16), _multiplier(np.uint32)
