"""Vector operations that gather lanes, or combine them."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .simd import LANES, _call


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


@intrinsic
def add_quad_products(typing: Any, sums: Any, codes: Any, levels: Any) -> Any:
    """Adds to each int32 its four unsigned bytes times four signed ones. It needs AVX-512 VNNI."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call(builder, "llvm.x86.avx512.vpdpbusd.512", args[0].type, *args)

    return sums(sums, codes, levels), emit
