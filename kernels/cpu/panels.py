"""Matrix products for prefill, with a query in each lane.

A panel is PANEL queries side by side. Logits are [cells, PANEL] and sums [width, PANEL], so a
softmax needs no shuffle, and one routine serves every product. A factor is a 32-bit word, which
holds one float32 or several narrower neighbours along the sum. Results are always float32.
"""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ..tiles import PANEL
from .compile import inline
from .simd import (
    LANES,
    Vec,
    _call,
    _multiply_pairs,
    convert,
    has_feature,
    load,
    memory,
    store,
    view,
)
from .vector_math import Array

# Added to a float below 2^22, it leaves the nearest integer in the low bits.
ROUNDER = np.float32(1.5 * 2**23)
# Whether int16 products beat float32. AVX-512 without VNNI has no spare port for their additions.
FAST_INT16 = has_feature("avx512vnni") or (has_feature("avx2") and not has_feature("avx512f"))

_UNROLLED = 2  # words of a sum in one turn of the loop
_I32, _I64 = ir.IntType(32), ir.IntType(64)
_FLOATS, _INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(_I32, LANES)
_SHORTS, _BYTES = ir.VectorType(ir.IntType(16), 2 * LANES), ir.VectorType(ir.IntType(8), 4 * LANES)


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


_BFLOATS = ir.VectorType(_BFloat(), 2 * LANES)


def pairs_for(dtype: torch.dtype) -> bool:
    """Whether the factors are to be pairs of bfloat16."""
    return dtype == torch.bfloat16 and has_feature("avx512bf16")


def _add_floats(builder: Any, sums: Any, a: Any, b: Any) -> Any:
    return _call(builder, f"llvm.fmuladd.v{LANES}f32", _FLOATS, a, b, sums)


def _add_bfloat16(builder: Any, sums: Any, a: Any, b: Any) -> Any:
    if not has_feature("avx512bf16"):  # it is compiled all the same, and never run
        return sums
    pairs = (builder.bitcast(x, _BFLOATS) for x in (a, b))
    return _call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", _FLOATS, sums, *pairs)


def _short_products(builder: Any, a: Any, b: Any) -> Any:
    a, b = (builder.bitcast(x, _SHORTS) for x in (a, b))
    return _multiply_pairs(builder, a, b, ("pmaddw.d", "pmadd.wd"))


def _add_int16(builder: Any, sums: Any, a: Any, b: Any) -> Any:
    return builder.add(sums, _short_products(builder, a, b))  # LLVM makes this one VNNI instruction


def _add_codes(builder: Any, sums: Any, a: Any, b: Any) -> Any:
    if sums.type == _INTS:
        quads = (builder.bitcast(x, _INTS) for x in (a, b))
        return _call(builder, "llvm.x86.avx512.vpdpbusd.512", _INTS, sums, *quads)
    a, b = (builder.bitcast(x, _BYTES) for x in (a, b))
    return builder.add(sums, _multiply_pairs(builder, a, b, ("pmaddubs.w", "pmadd.ub.sw")))


def _as_floats(builder: Any, sums: Any) -> Any:
    if sums.type == _SHORTS:
        sums = _short_products(builder, sums, _SHORTS([1] * _SHORTS.count))
    return builder.sitofp(sums, _FLOATS) if sums.type == _INTS else sums


def _product(add_products: Any, sum_type: Any, rows: int = 4, wide: int = LANES) -> Any:
    """Makes `multiply(out, a, steps, b, depth, fresh, lanes)`, which does

        out[row] += the sum over i < depth of a.flat[row * steps[0] + i * steps[1]] * b[i]

    `out` and `b` are panels. `depth`, in words, and the rows of `out` are multiples of four.
    `fresh` starts `out` from zero. Only the first `lanes` are sure to be computed. The sums of
    `rows` rows and `wide` lanes stay in registers.
    """
    if has_feature("avx512f"):
        rows, wide = 4, PANEL

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        out, a, row_step, depth_step, b, depth, wanted, fresh = args

        def at(address: Any, kind: Any, *offsets: Any) -> Any:
            pointer = builder.inttoptr(address, ir.FloatType().as_pointer())
            for offset in offsets:
                pointer = builder.gep(pointer, [offset])
            return builder.bitcast(pointer, kind.as_pointer())

        def add_word(sums: dict[tuple[int, int], Any], lanes: range, index: Any) -> None:
            line = builder.mul(index, _I64(PANEL))
            right = [builder.load(at(b, _FLOATS, line, _I64(lane)), align=1) for lane in lanes]
            for row in range(rows):
                steps = builder.mul(row_step, _I64(row)), builder.mul(depth_step, index)
                word = builder.load(at(a, ir.FloatType(), *steps))
                left = builder.insert_element(_FLOATS(ir.Undefined), word, _I32(0))
                left = builder.shuffle_vector(left, left, _INTS(None))
                for lane, factor in zip(lanes, right, strict=True):
                    added = add_products(builder, builder.load(sums[row, lane]), left, factor)
                    builder.store(added, sums[row, lane])

        lanes = range(0, wide, LANES)
        with cgutils.for_range_slice(builder, _I64(0), wanted, _I64(wide)) as (first, _):
            b, out = (builder.add(x, builder.mul(first, _I64(4))) for x in (b, out))
            places = [(row, lane) for row in range(rows) for lane in lanes]
            sums = {place: cgutils.alloca_once_value(builder, sum_type(None)) for place in places}
            with cgutils.for_range_slice(builder, _I64(0), depth, _I64(_UNROLLED)) as (index, _):
                for word in range(_UNROLLED):
                    add_word(sums, lanes, builder.add(index, _I64(word)))
            homes = [at(out, _FLOATS, _I64(row * PANEL + lane)) for row, lane in places]
            totals = [_as_floats(builder, builder.load(sums[place])) for place in places]
            with builder.if_else(fresh) as (replacing, adding):
                with replacing:
                    for total, home in zip(totals, homes, strict=True):
                        builder.store(total, home, align=1)
                with adding:
                    for total, home in zip(totals, homes, strict=True):
                        builder.store(
                            builder.fadd(total, builder.load(home, align=1)), home, align=1
                        )

    @intrinsic
    def block(
        typing: Any, out: Any, a: Any, row: Any, step: Any, b: Any, depth: Any, n: Any, fresh: Any
    ) -> Any:
        return types.void(*[types.int64] * 7, types.boolean), emit

    def multiply(
        out: Array, a: Array, steps: tuple[int, int], b: Array, depth: int, fresh: bool, lanes: int
    ) -> None:
        for row in range(0, len(out), rows):
            target = np.int64(out.ctypes.data) + 4 * row * PANEL
            left = np.int64(a.ctypes.data) + 4 * row * steps[0]
            block(target, left, steps[0], steps[1], np.int64(b.ctypes.data), depth, lanes, fresh)

    multiply.__qualname__ += add_products.__name__
    return inline(multiply)


_multiply_floats = _product(_add_floats, _FLOATS)
_multiply_bfloat16 = _product(_add_bfloat16, _FLOATS)
# Each sum must fit in int32. A product takes two instructions, which leaves time for a load with
# each, and none for more broadcasts.
multiply_int16 = _product(_add_int16, _INTS, rows=1, wide=PANEL)
# Four 2-bit codes in bytes times four int8, to a depth of at most MAX_QUADS.
multiply_codes = _product(_add_codes, _INTS if has_feature("avx512vnni") else _SHORTS)


@inline
def multiply(
    out: Array, a: Array, steps: tuple[int, int], b: Array, depth: int, paired: bool, fresh: bool
) -> None:
    """For `depth` float32, or as many bfloat16 that are `paired`."""
    if paired:
        _multiply_bfloat16(out, a, steps, b, depth // 2, fresh, PANEL)
    else:
        _multiply_floats(out, a, steps, b, depth, fresh, PANEL)


@inline
def int16_pairs(low: Vec, high: Vec) -> Vec:
    """Words of two numbers, to each of which ROUNDER has been added."""
    return view((view(low, np.int32) & 0xFFFF) | (view(high, np.int32) << 16), np.float32)


@inline
def _to_bfloat16(x: Vec) -> Vec:
    """In the upper half of each word, above leftover bits."""
    bits = view(x, np.int32)
    return bits + 0x7FFF + ((bits >> 16) & 1)


@inline
def paired_words(low: Vec, high: Vec) -> Vec:
    return view((_to_bfloat16(low) >> 16) | (_to_bfloat16(high) & -0x10000), np.float32)


@inline
def pair_rows(rows: Array) -> None:
    """Packs rows 2i and 2i + 1 into row i."""
    for pair in range(len(rows) // 2):
        for at in range(0, rows.shape[1], LANES):
            low, high = load(rows, (2 * pair, at)), load(rows, (2 * pair + 1, at))
            store(rows, (pair, at), paired_words(low, high))


@inline
def pair_columns(rows: Array) -> None:
    """Packs each row into its own first half."""
    for row in range(len(rows)):
        halves = memory(np.int64(rows[row].ctypes.data), np.uint16)
        for at in range(0, rows.shape[1], LANES):
            store(halves, at, convert(_to_bfloat16(load(rows, (row, at))) >> 16, np.uint16))


@intrinsic
def take_task(typing: Any, counter: Any) -> Any:
    """Adds 1 to int64 counter[0], and returns what it was. Tiles differ widely in their work."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(counter)(context, builder, args[0]).data
        return builder.atomic_rmw("add", data, _I64(1), "monotonic")

    return types.int64(counter), emit
