"""Matrix products for prefill, with a query in each lane.

A panel is PANEL queries side by side. Logits are [cells, PANEL] and sums [width, PANEL], so a
softmax needs no shuffle, and one routine serves both products. Where the input is bfloat16 and the
processor multiplies it, the factors are *paired*: two neighbours along the sum share a word.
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
from .simd import LANES, Vec, convert, has_feature, load, memory, store, view
from .vector_math import Array

_ROWS = 4  # of a product, computed at once
_I32, _I64 = ir.IntType(32), ir.IntType(64)
_WORDS = ir.VectorType(ir.FloatType(), LANES)


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


_PAIRS = ir.VectorType(_BFloat(), 2 * LANES)


def pairs_for(dtype: torch.dtype) -> bool:
    return dtype == torch.bfloat16 and has_feature("avx512bf16")


def _multiply_add(builder: Any, paired: bool, a: Any, b: Any, sums: Any) -> Any:
    name, args = f"llvm.fmuladd.v{LANES}f32", [a, b, sums]
    if paired and has_feature("avx512bf16"):  # elsewhere this variant is compiled and never run
        name = "llvm.x86.avx512bf16.dpbf16ps.512"
        args = [sums, builder.bitcast(a, _PAIRS), builder.bitcast(b, _PAIRS)]
    kind = ir.FunctionType(_WORDS, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def _block_product(paired: bool) -> Any:
    """_ROWS rows of `multiply`, unrolled so that their sums just fill the vector registers."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        out, a, row_step, depth_step, b, depth, fresh = args

        def at(address: Any, kind: Any, *offsets: Any) -> Any:
            pointer = builder.inttoptr(address, ir.FloatType().as_pointer())
            for offset in offsets:
                pointer = builder.gep(pointer, [offset])
            return builder.bitcast(pointer, kind.as_pointer())

        def spread(word: Any) -> Any:
            first = builder.insert_element(_WORDS(ir.Undefined), word, _I32(0))
            return builder.shuffle_vector(first, first, ir.VectorType(_I32, LANES)(None))

        wide = PANEL if has_feature("avx512f") else LANES
        for first in range(0, PANEL, wide):
            lanes = range(first, first + wide, LANES)
            homes = {
                (row, lane): at(out, _WORDS, _I64(row * PANEL + lane))
                for row in range(_ROWS)
                for lane in lanes
            }
            sums = {
                key: cgutils.alloca_once_value(
                    builder, builder.select(fresh, _WORDS(None), builder.load(home, align=1))
                )
                for key, home in homes.items()
            }
            with cgutils.for_range(builder, depth) as loop:
                line = builder.mul(loop.index, _I64(PANEL))
                right = [builder.load(at(b, _WORDS, line, _I64(lane)), align=1) for lane in lanes]
                for row in range(_ROWS):
                    steps = builder.mul(row_step, _I64(row)), builder.mul(depth_step, loop.index)
                    left = spread(builder.load(at(a, ir.FloatType(), *steps)))
                    for lane, factor in zip(lanes, right, strict=True):
                        so_far = builder.load(sums[row, lane])
                        added = _multiply_add(builder, paired, left, factor, so_far)
                        builder.store(added, sums[row, lane])
            for key, home in homes.items():
                builder.store(builder.load(sums[key]), home, align=1)

    @intrinsic
    def product(
        typing: Any,
        out: Any,
        a: Any,
        row_step: Any,
        depth_step: Any,
        b: Any,
        depth: Any,
        fresh: Any,
    ) -> Any:
        return types.void(*[types.int64] * 6, types.boolean), emit

    return product


_plain_block, _paired_block = _block_product(False), _block_product(True)


@inline
def multiply(
    out: Array, a: Array, steps: tuple[int, int], b: Array, depth: int, paired: bool, fresh: bool
) -> None:
    """out[row] += the sum over i < depth of a.flat[row * steps[0] + i * steps[1]] * b[i].

    `out` and `b` are panels, and `out` has a multiple of four rows. `fresh` starts it from zero.
    """
    right = np.int64(b.ctypes.data)
    for row in range(0, len(out), _ROWS):
        target = np.int64(out.ctypes.data) + 4 * row * PANEL
        left = np.int64(a.ctypes.data) + 4 * row * steps[0]
        if paired:
            _paired_block(target, left, steps[0], steps[1], right, depth // 2, fresh)
        else:
            _plain_block(target, left, steps[0], steps[1], right, depth, fresh)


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
