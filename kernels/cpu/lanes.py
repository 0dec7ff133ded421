"""Vector operations that gather lanes, or combine them."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .simd import LANES, Vector, _call, _shuffle


@intrinsic
def load_quads(typing: Any, array: Any, starts: Any) -> Any:
    """Four neighbours from each of four places in a flat array."""
    vector = Vector(array.dtype, LANES)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(array)(context, builder, args[0]).data
        quad = ir.IntType(4 * array.dtype.bitwidth)
        quads = ir.Constant(ir.VectorType(quad, 4), ir.Undefined)
        for place, start in enumerate(cgutils.unpack_tuple(builder, args[1])):
            pointer = builder.bitcast(builder.gep(data, [start]), quad.as_pointer())
            quads = builder.insert_element(quads, builder.load(pointer, align=1), quad(place))
        return builder.bitcast(quads, context.get_value_type(vector))

    return vector(array, starts), emit


@intrinsic
def lanes_from(typing: Any, vector: Any, least: Any) -> Any:
    """A bit for each int32 lane that is at least `least`'s."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        flags = builder.bitcast(builder.icmp_signed(">=", *args), ir.IntType(LANES))
        return builder.zext(flags, ir.IntType(64))

    return types.int64(vector, least), emit


@intrinsic
def lowest_bit(typing: Any, bits: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], cgutils.true_bit)

    return types.int64(types.int64), emit


def _fold(builder: Any, combine: Callable[..., Any], a: Any, b: Any, run: int) -> Any:
    """Combines each lane with the one `run` after it: a's results, and then b's."""
    lanes = [lane for lane in range(2 * LANES) if not lane & run]
    return combine(builder, *(_shuffle(builder, a, b, [i + j for i in lanes]) for j in (0, run)))


@intrinsic
def square_root(typing: Any, a: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call(builder, f"llvm.sqrt.v{LANES}f32", args[0].type, args[0])

    return a(a), emit


@intrinsic
def copy_quad(typing: Any, source: Any, target: Any) -> Any:
    """Copies 16 bytes from one address to another."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = ir.VectorType(ir.IntType(32), 4).as_pointer()
        quad = builder.load(builder.inttoptr(args[0], pointer), align=1)
        builder.store(quad, builder.inttoptr(args[1], pointer), align=1)

    return types.void(types.intp, types.intp), emit


def _four_reductions(combine: Callable[..., Any]) -> Any:
    """Lanes 4i to 4i + 3 get the result for the i-th vector, in the order that `total` adds."""

    @intrinsic
    def apply(typing: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            left, right = (_fold(builder, combine, args[i], args[i + 1], 8) for i in (0, 2))
            value = _fold(builder, combine, left, right, 4)
            for run in (2, 1):
                partners = _shuffle(builder, value, value, [i ^ run for i in range(LANES)])
                value = combine(builder, value, partners)
            return value

        return a(a, b, c, d), emit

    return apply


four_totals = _four_reductions(lambda ir_, a, b: ir_.fadd(a, b))
four_largest = _four_reductions(lambda ir_, a, b: ir_.select(ir_.fcmp_ordered(">", a, b), a, b))


@intrinsic
def add_quad_products(typing: Any, sums: Any, codes: Any, levels: Any) -> Any:
    """Adds to each int32 its four unsigned bytes times four signed ones. It needs AVX-512 VNNI."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call(builder, "llvm.x86.avx512.vpdpbusd.512", args[0].type, *args)

    return sums(sums, codes, levels), emit
