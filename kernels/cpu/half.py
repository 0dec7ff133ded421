"""fp16 to and from float32, for vectors and scalars. numba has no fp16 type, so uint16 holds it."""

import platform
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from .simd import Vector, has_feature

_REBIAS = (127 - 15) << 23
_SMALLEST_NORMAL, _OVERFLOW, _INFINITY = 113 << 23, 143 << 23, 255 << 23  # as float32 bits


def _in_hardware() -> bool:
    """Otherwise LLVM calls a routine that numba does not link, and the process crashes."""
    return has_feature("f16c") or platform.machine().lower() in ("aarch64", "arm64")


def _shaped(like: Any, element: Any) -> Any:
    return Vector(element, like.lanes) if isinstance(like, Vector) else element


def _ir_shaped(like: Any, element: Any) -> Any:
    is_vector = isinstance(like.type, ir.VectorType)
    return ir.VectorType(element, like.type.count) if is_vector else element


@intrinsic
def from_half(typing: Any, bits: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if not _in_hardware():
            return _widen(builder, args[0])
        halves = builder.bitcast(args[0], _ir_shaped(args[0], ir.HalfType()))
        return builder.fpext(halves, context.get_value_type(signature.return_type))

    return _shaped(bits, types.float32)(bits), emit


@intrinsic
def half_bits(typing: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result = context.get_value_type(signature.return_type)
        if not _in_hardware():
            return builder.trunc(_narrow(builder, args[0]), result)
        return builder.bitcast(builder.fptrunc(args[0], _ir_shaped(args[0], ir.HalfType())), result)

    return _shaped(value, types.uint16)(value), emit


def _widen(builder: Any, bits: Any) -> Any:
    word, real = _ir_shaped(bits, ir.IntType(32)), _ir_shaped(bits, ir.FloatType())
    bits = builder.zext(bits, word)
    size = builder.and_(bits, word(0x7FFF))
    moved = builder.shl(size, word(13))
    wide = builder.add(moved, word(_REBIAS))
    tiny = builder.bitcast(builder.fmul(builder.sitofp(size, real), real(2.0**-24)), word)
    wide = builder.select(builder.icmp_signed("<", size, word(0x400)), tiny, wide)
    not_finite = builder.icmp_signed(">=", size, word(0x7C00))
    wide = builder.select(not_finite, builder.or_(moved, word(_INFINITY)), wide)
    return builder.bitcast(builder.or_(wide, builder.shl(builder.xor(bits, size), word(16))), real)


def _narrow(builder: Any, value: Any) -> Any:
    """Rounds to the nearest, and a tie to even."""
    word, real = _ir_shaped(value, ir.IntType(32)), value.type
    bits = builder.bitcast(value, word)
    size = builder.and_(bits, word(0x7FFFFFFF))
    odd = builder.and_(builder.lshr(size, word(13)), word(1))
    half = builder.lshr(builder.add(builder.add(size, odd), word(0xFFF - _REBIAS)), word(13))
    # A float32 step at 0.5 is a subnormal fp16 step, so the addition does the rounding.
    tiny = builder.bitcast(builder.fadd(builder.bitcast(size, real), real(0.5)), word)
    for test, bound, instead in (
        ("<", _SMALLEST_NORMAL, builder.and_(tiny, word(0x7FF))),
        (">=", _OVERFLOW, word(0x7C00)),
        (">", _INFINITY, word(0x7E00)),
    ):
        half = builder.select(builder.icmp_signed(test, size, word(bound)), instead, half)
    return builder.or_(half, builder.lshr(builder.xor(bits, size), word(16)))
