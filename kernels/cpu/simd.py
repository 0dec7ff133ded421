"""Explicit vectors for numba, whose loop vectoriser does not find these kernels' shapes.

Kernels use 16 lanes of 32 bits. LLVM maps that to one AVX-512 register, two AVX2 registers or four
NEON registers, so here only the integer products know the processor. Nothing reorders or fuses
floating-point operations unless its name says so.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable
from numba.np.arrayobj import populate_array

LANES = 16
Vec = Any  # a Vector, inside compiled code

_I32 = ir.IntType(32)


class Vector(types.Type):
    def __init__(self, element: Any, lanes: int) -> None:
        self.element, self.lanes = element, lanes
        super().__init__(f"Vector({element}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.element).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


def has_feature(name: str) -> bool:
    """Whether numba compiles for a processor with this LLVM feature."""
    return f"+{name}" in cpu_target.target_context.codegen().magic_tuple()[2].split(",")


def _call(builder: Any, name: str, result: Any, *args: Any, fastmath: tuple[str, ...] = ()) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(function, args, fastmath=fastmath)


def _shuffle(builder: Any, a: Any, b: Any, lanes: Any) -> Any:
    picks = list(lanes)
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(_I32, len(picks)), picks))


def _spread(context: Any, builder: Any, value: Any, given: Any, vector: Vector) -> Any:
    """`value` as a vector: a scalar goes into every lane."""
    if isinstance(given, Vector):
        return value
    empty = ir.Constant(context.get_value_type(vector), ir.Undefined)
    scalar = context.cast(builder, value, given, vector.element)
    return _shuffle(
        builder, builder.insert_element(empty, scalar, _I32(0)), empty, [0] * vector.lanes
    )


def _pointer(context: Any, builder: Any, signature: Any, args: Any, target: Any) -> Any:
    array, index = signature.args[:2]
    indices = cgutils.unpack_tuple(builder, args[1]) if array.ndim > 1 else [args[1]]
    kinds = index if array.ndim > 1 else [index]
    indices = [context.cast(builder, i, t, types.intp) for i, t in zip(indices, kinds, strict=True)]
    made = context.make_array(array)(context, builder, args[0])
    first = cgutils.get_item_pointer(context, builder, array, made, indices)
    return builder.bitcast(first, context.get_value_type(target).as_pointer())


def loader(lanes: int) -> Any:
    """A load of this many neighbours from `array[index]` on."""

    @intrinsic
    def load(typing: Any, array: Any, index: Any) -> Any:
        vector = Vector(array.dtype, lanes)

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            builder.function.attributes.add("optsize")  # see keep_loops_rolled
            return builder.load(_pointer(context, builder, signature, args, vector), align=1)

        return vector(array, index), emit

    return load


load = loader(LANES)


@intrinsic
def item(typing: Any, array: Any, index: Any) -> Any:
    """`array[index]`, without numba's test for a negative index."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_pointer(context, builder, signature, args, array.dtype))

    return array.dtype(array, index), emit


@intrinsic
def broadcast(typing: Any, array: Any, index: Any) -> Any:
    """`array[index]` in every lane, without numba's test for a negative index."""
    vector = Vector(array.dtype, LANES)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = builder.load(_pointer(context, builder, signature, args, array.dtype))
        return _spread(context, builder, value, array.dtype, vector)

    return vector(array, index), emit


@intrinsic
def keep_loops_rolled(typing: Any) -> Any:
    """Stops LLVM unrolling this function's loops, which mostly run four times."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.function.attributes.add("optsize")

    return types.void(), emit


@intrinsic
def store(typing: Any, array: Any, index: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _pointer(context, builder, signature, args, vector), align=1)

    return (types.void(array, index, vector), emit) if array.dtype == vector.element else None


@intrinsic
def memory(typing: Any, address: Any, dtype: Any) -> Any:
    """The values from an address on, as an array. The caller knows where they end."""
    kind = types.Array(dtype.instance_type, 1, "C")

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array = context.make_array(kind)(context, builder)
        size = context.get_constant(types.intp, kind.dtype.bitwidth // 8)
        data = builder.inttoptr(args[0], array.data.type)
        populate_array(array, data, [size.type(2**40)], [size], size, meminfo=None)
        return array._getvalue()

    return kind(types.intp, dtype), emit


@intrinsic
def matrix(typing: Any, address: Any, dtype: Any, width: Any) -> Any:
    """The same, as rows of `width` values."""
    kind = types.Array(dtype.instance_type, 2, "C")

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array = context.make_array(kind)(context, builder)
        size = context.get_constant(types.intp, kind.dtype.bitwidth // 8)
        data, strides = (
            builder.inttoptr(args[0], array.data.type),
            [builder.mul(args[2], size), size],
        )
        populate_array(array, data, [size.type(2**30), args[2]], strides, size, meminfo=None)
        return array._getvalue()

    return kind(types.intp, dtype, types.intp), emit


@intrinsic
def prefetch(typing: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = builder.inttoptr(args[0], cgutils.voidptr_t)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, _I32(0), _I32(3), _I32(1))

    return types.void(types.intp), emit


@intrinsic
def splat(typing: Any, value: Any, dtype: Any) -> Any:
    vector = Vector(dtype.instance_type, LANES)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _spread(context, builder, args[0], value, vector)

    return vector(value, dtype), emit


@intrinsic
def convert(typing: Any, vector: Any, dtype: Any) -> Any:
    """The same numbers in another type. Floats become integers by truncation."""
    old, new = vector.element, dtype.instance_type
    is_float = isinstance(old, types.Float), isinstance(new, types.Float)
    wider = new.bitwidth > old.bitwidth
    if is_float[0]:
        name = ("fpext" if wider else "fptrunc") if is_float[1] else "fptosi"
    elif is_float[1]:
        name = "sitofp" if old.signed else "uitofp"
    else:
        name = ("sext" if old.signed else "zext") if wider else "trunc"

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return getattr(builder, name)(args[0], context.get_value_type(signature.return_type))

    return Vector(new, vector.lanes)(vector, dtype), emit


@intrinsic
def view(typing: Any, value: Any, dtype: Any) -> Any:
    """The same bits in another type, for a vector or a scalar."""
    new = dtype.instance_type
    if isinstance(value, Vector):
        new = Vector(new, value.lanes * value.element.bitwidth // new.bitwidth)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(new))

    return new(value, dtype), emit


def _lanewise(build: Callable[..., Any]) -> Any:
    """An operation on a vector and a second vector or scalar."""

    @intrinsic
    def apply(typing: Any, a: Any, b: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return build(builder, a.element, args[0], _spread(context, builder, args[1], b, a))

        return (a(a, b), emit) if a == b or not isinstance(b, Vector) else None

    return apply


def _overload_operator(python_operator: Any, for_floats: str, for_integers: str) -> None:
    """An `overload` would compile a function for each pair of types."""

    @type_callable(python_operator)
    def typing(context: Any) -> Any:
        def result(a: Any, b: Any) -> Any:
            return a if isinstance(a, Vector) and (a == b or not isinstance(b, Vector)) else None

        return result

    @lower_builtin(python_operator, Vector, types.Any)
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        a, b = signature.args
        name = for_floats if isinstance(a.element, types.Float) else for_integers
        return getattr(builder, name)(args[0], _spread(context, builder, args[1], b, a))


for _names in (
    (operator.add, "fadd", "add"),
    (operator.sub, "fsub", "sub"),
    (operator.mul, "fmul", "mul"),
    (operator.truediv, "fdiv", ""),
    (operator.and_, "", "and_"),
    (operator.or_, "", "or_"),
    (operator.lshift, "", "shl"),
    (operator.rshift, "", "lshr"),
):
    _overload_operator(*_names)

# Both give their second argument for a NaN, so a clamp leaves none.
larger = _lanewise(lambda ir_, _, a, b: ir_.select(ir_.fcmp_ordered(">", a, b), a, b))
smaller = _lanewise(lambda ir_, _, a, b: ir_.select(ir_.fcmp_ordered("<", a, b), a, b))
evens = _lanewise(lambda ir_, _, a, b: _shuffle(ir_, a, b, range(0, 2 * a.type.count, 2)))
odds = _lanewise(lambda ir_, _, a, b: _shuffle(ir_, a, b, range(1, 2 * a.type.count, 2)))


@intrinsic
def at_least(typing: Any, a: Any, b: Any) -> Any:
    """int32 1 where a >= b, and 0 elsewhere."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        flags = builder.fcmp_ordered(">=", args[0], _spread(context, builder, args[1], b, a))
        return builder.zext(flags, ir.VectorType(_I32, a.lanes))

    return Vector(types.int32, a.lanes)(a, b), emit


@intrinsic
def where(typing: Any, flags: Any, a: Any, b: Any) -> Any:
    """a where a flag is not 0, and b elsewhere. b may be a scalar."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        chosen = builder.icmp_signed("!=", args[0], args[0].type(None))
        return builder.select(chosen, args[1], _spread(context, builder, args[2], b, a))

    return a(flags, a, b), emit


@intrinsic(prefer_literal=True)
def halves(typing: Any, a: Any, b: Any, size: Any) -> Any:
    """Cuts a and then b into runs of 2 * size lanes, and gives their lower and upper halves.

    Combining the two is one step of a reduction, for several vectors at once.
    """
    if not isinstance(size, types.IntegerLiteral):
        return None

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lower = [lane for lane in range(2 * a.lanes) if not lane & size.literal_value]
        upper = [lane + size.literal_value for lane in lower]
        parts = [_shuffle(builder, args[0], args[1], lanes) for lanes in (lower, upper)]
        return context.make_tuple(builder, signature.return_type, parts)

    return types.UniTuple(a, 2)(a, b, size), emit


@intrinsic
def multiply_add(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c, fused where the processor can. b and c may be scalars."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        parts = [_spread(context, builder, x, t, a) for x, t in zip(args, (a, b, c), strict=True)]
        return _call(builder, f"llvm.fmuladd.v{a.lanes}f32", args[0].type, *parts)

    return a(a, b, c), emit


def _unary(name: str) -> Any:
    @intrinsic
    def apply(typing: Any, a: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            suffix = f"v{a.lanes}f{a.element.bitwidth}"
            return _call(builder, f"llvm.{name}.{suffix}", args[0].type, args[0])

        return a(a), emit

    return apply


absolute, square_root, rounded = _unary("fabs"), _unary("sqrt"), _unary("rint")


def _reduction(combine: Callable[[Any, Any, Any], Any]) -> Any:
    """Folds the upper half of the lanes onto the lower until one is left."""

    @intrinsic
    def apply(typing: Any, a: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            value = args[0]
            while half := value.type.count // 2:
                low = _shuffle(builder, value, value, range(half))
                value = combine(
                    builder, low, _shuffle(builder, value, value, range(half, 2 * half))
                )
            return builder.extract_element(value, _I32(0))

        return a.element(a), emit

    return apply


total = _reduction(lambda ir_, a, b: ir_.fadd(a, b))
largest = _reduction(lambda ir_, a, b: ir_.select(ir_.fcmp_ordered(">", a, b), a, b))


def _multiply_pairs(builder: Any, a: Any, b: Any, x86_names: tuple[str, str]) -> Any:
    """Sums of neighbouring products, in integers twice as wide. Bytes of `a` are below 128."""
    count = a.type.count
    wide = ir.IntType(2 * a.type.element.width)
    result = ir.VectorType(wide, count // 2)
    if has_feature("avx512bw"):
        return _call(builder, f"llvm.x86.avx512.{x86_names[0]}.512", result, a, b)
    if has_feature("avx2"):
        name, half, parts = f"llvm.x86.avx2.{x86_names[1]}", ir.VectorType(wide, count // 4), []
        for lanes in (range(count // 2), range(count // 2, count)):
            parts.append(
                _call(builder, name, half, *(_shuffle(builder, x, x, lanes) for x in (a, b)))
            )
        return _shuffle(builder, parts[0], parts[1], range(count // 2))
    products = [
        builder.mul(
            *(builder.sext(_shuffle(builder, x, x, range(start, count, 2)), result) for x in (a, b))
        )
        for start in (0, 1)
    ]
    return builder.add(*products)


@intrinsic
def multiply_pairs(typing: Any, codes: Any, levels: Any) -> Any:
    """For 64 small bytes and 64 signed ones, the 32 int16 sums of neighbouring products."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        a, b = (builder.bitcast(arg, ir.VectorType(ir.IntType(8), 64)) for arg in args)
        return _multiply_pairs(builder, a, b, ("pmaddubs.w", "pmadd.ub.sw"))

    return Vector(types.int16, 32)(codes, levels), emit


@intrinsic
def add_pairs(typing: Any, pairs: Any) -> Any:
    """32 int16 to the 16 int32 sums of neighbours."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        ones = ir.Constant(args[0].type, [1] * 32)
        return _multiply_pairs(builder, args[0], ones, ("pmaddw.d", "pmadd.wd"))

    return Vector(types.int32, LANES)(pairs), emit


@intrinsic
def to_int8(typing: Any, whole: Any) -> Any:
    """Whole floats to int8. Saturation costs nothing: it is what the pack instructions do."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        words = ir.VectorType(_I32, LANES)
        value = builder.fptosi(args[0], words)
        for name, bound in (("smax", -128), ("smin", 127)):
            limit = ir.Constant(words, [bound] * LANES)
            value = _call(builder, f"llvm.{name}.v16i32", words, value, limit)
        return builder.trunc(value, ir.VectorType(ir.IntType(8), LANES))

    return Vector(types.int8, LANES)(whole), emit
