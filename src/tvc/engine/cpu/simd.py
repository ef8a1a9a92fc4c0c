"""A 16-float vector type for Numba.

LLVM maps the vector onto whatever the machine has (AVX2, AVX-512, NEON), so no C compiler is needed.
Each intrinsic returns its signature and a function that emits its instructions.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from tvc.engine.cpu.instructions import (
    FLOATS,
    HALVES,
    INTS,
    LANES,
    broadcast,
    call,
    fma,
    load_vector,
    store_vector,
    times_power_of_two,
    to_bfloat16,
)

# Minimax polynomials for 2^x from 0 to 1, within 1e-7 and 1e-4.
_EXP2 = (1.0, 0.693151295, 0.240164444, 0.0557999127, 0.00901702978, 0.00186713017)
_EXP2_FOR_BFLOAT16 = (1.0, 0.695116818, 0.22764498, 0.0770670474)

Emitter = tuple[Any, Callable[..., Any]]


class _Vector(types.Type):
    def __init__(self) -> None:
        super().__init__(name="tvc.Vector")


vector = _Vector()


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOATS)


@intrinsic
def at(_: Any, array: Any, index: Any) -> Emitter:
    """The address of `array[index]`, unchecked."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        items = zip(cgutils.unpack_tuple(builder, args[1]), index, strict=True)
        indices = [context.cast(builder, item, kind, types.intp) for item, kind in items]
        data = context.make_array(array)(context, builder, args[0])
        return cgutils.get_item_pointer(context, builder, array, data, indices)

    return types.CPointer(array.dtype)(array, index), emit


@intrinsic
def load(_: Any, pointer: Any) -> Emitter:
    """From float32, or from bfloat16 held as uint16."""

    def widen(_context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.bitcast(
            builder.shl(builder.zext(load_vector(builder, args[0], HALVES), INTS), INTS([16] * LANES)), FLOATS
        )

    return vector(pointer), widen if pointer.dtype == types.uint16 else lambda _c, builder, _s, args: load_vector(
        builder, args[0]
    )


@intrinsic
def store(_: Any, pointer: Any, value: Any) -> Emitter:
    """As float32, or rounded to bfloat16."""

    def narrow(_context: Any, builder: Any, _: Any, args: Any) -> None:
        store_vector(builder, args[0], to_bfloat16(builder, args[1]))

    return types.void(
        pointer, vector
    ), narrow if pointer.dtype == types.uint16 else lambda _c, builder, _s, args: store_vector(builder, *args)


@intrinsic
def store_bytes(_: Any, pointer: Any, value: Any) -> Emitter:
    """Values from 0 to 255, rounded down."""

    def emit(_context: Any, builder: Any, _: Any, args: Any) -> None:
        store_vector(
            builder, args[0], builder.trunc(builder.fptosi(args[1], INTS), ir.VectorType(ir.IntType(8), LANES))
        )

    return types.void(pointer, vector), emit


@intrinsic
def claim(_: Any, counter: Any) -> Emitter:
    """The count at this address, which it raises by one. No two threads get the same."""
    return counter.dtype(counter), lambda _c, builder, _s, args: builder.atomic_rmw(
        "add", args[0], args[0].type.pointee(1), "monotonic"
    )


@intrinsic
def splat(_: Any, scalar: Any) -> Emitter:
    return vector(types.float32), lambda _c, builder, _s, args: broadcast(builder, args[0])


@intrinsic
def maximum(_: Any, left: Any, right: Any) -> Emitter:
    """The larger lane by lane; a NaN in `right` is kept."""

    def emit(_context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *args), *args)

    return vector(vector, vector), emit


@intrinsic
def lane_max(_: Any, value: Any) -> Emitter:
    name = f"llvm.vector.reduce.fmax.v{LANES}f32"
    return types.float32(vector), lambda _c, builder, _s, args: call(builder, name, ir.FloatType(), *args)


@intrinsic
def lane_sum(_: Any, value: Any) -> Emitter:
    def emit(_context: Any, builder: Any, _: Any, args: Any) -> Any:
        name = f"llvm.vector.reduce.fadd.v{LANES}f32"
        return call(builder, name, ir.FloatType(), ir.FloatType()(0), args[0])

    return types.float32(vector), emit


@intrinsic
def exp2(_: Any, value: Any, out: Any) -> Emitter:
    """2^x for x <= 127, as closely as the array `out` can hold it.

    Results under 2^-87 are zero, which keeps slow subnormal numbers out of later products.
    """
    *coefficients, last = _EXP2_FOR_BFLOAT16 if out.dtype == types.uint16 else _EXP2

    def emit(_context: Any, builder: Any, _: Any, args: Any) -> Any:
        whole = call(builder, f"llvm.floor.v{LANES}f32", FLOATS, args[0])
        series = FLOATS([last] * LANES)
        for coefficient in reversed(coefficients):
            series = fma(builder, series, builder.fsub(args[0], whole), FLOATS([coefficient] * LANES))
        too_small = builder.fcmp_ordered("<", args[0], FLOATS([-87.0] * LANES))
        return builder.select(too_small, FLOATS([0.0] * LANES), times_power_of_two(builder, series, whole))

    return vector(vector, out), emit


def _define_operator(function: Callable[..., Any], instruction: str) -> None:
    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Emitter:
        return vector(vector, vector), lambda _c, builder, _s, args: getattr(builder, instruction)(*args)

    @overload(function)
    def _(left, right):  # type: ignore[no-untyped-def]  # Numba wants the lambda's own signature
        return (lambda left, right: apply(left, right)) if left == right == vector else None


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


def kernel(*, parallel: bool = False, any_order: bool = False) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Compile once and keep the result on disk; division follows IEEE rules, without a check for zero.

    `any_order` lets a sum be reordered, and so vectorised.
    """
    return njit(
        cache=True, nogil=True, error_model="numpy", parallel=parallel, fastmath={"reassoc"} if any_order else False
    )
