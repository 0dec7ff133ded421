"""Vectors of four lanes: one for each query head of a block."""

from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from .simd import LANES, Vector, _call, _multiply_pairs, _shuffle, has_feature, loader

load_quad = loader(4)

# Two shuffles, whose results are combined. These stay within 128 bits, which is the cheap kind.
_ZIP = [0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15]
_ZIP_PAIRS = [0, 1, 8, 9, 4, 5, 12, 13], [2, 3, 10, 11, 6, 7, 14, 15]
_HALVES_OF_16, _HALVES_OF_8 = (range(8), range(8, 16)), (range(4), range(4, 8))


def _reduction(combine: Callable[..., Any]) -> Any:
    """Lane i gets the result for the i-th of four vectors."""

    @intrinsic
    def apply(typing: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            def fold(x: Any, y: Any, shuffles: Any) -> Any:
                return combine(builder, *(_shuffle(builder, x, y, lanes) for lanes in shuffles))

            w, x, y, z = (fold(vector, vector, _HALVES_OF_16) for vector in args)
            left, right = fold(w, x, _ZIP), fold(y, z, _ZIP)
            both = fold(left, right, _ZIP_PAIRS)
            return fold(both, both, _HALVES_OF_8)

        return Vector(a.element, 4)(a, b, c, d), emit

    return apply


def _add(builder: Any, a: Any, b: Any) -> Any:
    return builder.add(a, b) if isinstance(a.type.element, ir.IntType) else builder.fadd(a, b)


quad_totals = _reduction(_add)
quad_largest = _reduction(lambda ir_, a, b: ir_.select(ir_.fcmp_ordered(">", a, b), a, b))


@intrinsic
def add_quads(typing: Any, vector: Any) -> Any:
    """The sum of a whole vector's four quads."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = args[0]
        for shuffles in (_HALVES_OF_16, _HALVES_OF_8):
            value = _add(builder, *(_shuffle(builder, value, value, lanes) for lanes in shuffles))
        return value

    return Vector(vector.element, 4)(vector), emit


@intrinsic
def multiply_words(typing: Any, a: Any, b: Any) -> Any:
    """For 32 int16 in each, the 16 int32 sums of neighbouring products."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _multiply_pairs(builder, args[0], args[1], ("pmaddw.d", "pmadd.wd"))

    return Vector(types.int32, LANES)(a, b), emit


@intrinsic
def pack_levels(typing: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """Rounds four heads' 16 channels, all within 127, to int8. Word 4 * i + head of the result
    has that head's channels 4 * i to 4 * i + 3."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        packed = (_pack_on_avx2 if has_feature("avx2") else _pack)(builder, args)
        return builder.bitcast(packed, ir.VectorType(ir.IntType(32), LANES))

    return Vector(types.int32, LANES)(a, b, c, d), emit


def _pack(builder: Any, heads: Any) -> Any:
    wholes = (_call(builder, f"llvm.rint.v{LANES}f32", x.type, x) for x in heads)
    bytes_ = ir.VectorType(ir.IntType(8), LANES)
    a, b, c, d = (_call(builder, "llvm.fptosi.sat.v16i8.v16f32", bytes_, x) for x in wholes)
    left, right = _shuffle(builder, a, b, range(32)), _shuffle(builder, c, d, range(32))
    order = (at // 4 % 4 * LANES + at // LANES * 4 + at % 4 for at in range(4 * LANES))
    return _shuffle(builder, left, right, order)


def _pack_on_avx2(builder: Any, heads: Any) -> Any:
    """The pack instructions work within 128 bits, which leaves just the order that is wanted."""

    def x86(name: str, bits: int, *args: Any) -> Any:
        return _call(
            builder, f"llvm.x86.{name}", ir.VectorType(ir.IntType(bits), 256 // bits), *args
        )

    to_int, to_words = partial(x86, "avx.cvt.ps2dq.256", 32), partial(x86, "avx2.packssdw", 16)
    halves = []
    for lanes in _HALVES_OF_16:
        a, b, c, d = (to_int(_shuffle(builder, x, x, lanes)) for x in heads)
        halves.append(x86("avx2.packsswb", 8, to_words(a, b), to_words(c, d)))
    return _shuffle(builder, halves[0], halves[1], range(4 * LANES))
