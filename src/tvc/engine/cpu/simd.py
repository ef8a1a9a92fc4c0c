"""A 16-float vector type for Numba, and the register-tile product built on it.

LLVM maps the vector onto whatever the machine has (AVX2, AVX-512, NEON), so no C compiler is needed.
Each intrinsic returns its signature and a function that emits its instructions.
"""

import math
import operator
from collections.abc import Callable
from itertools import product
from typing import Any

from llvmlite import ir
from more_itertools import chunked
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from tvc.engine.cpu.host import has_narrow_instructions
from tvc.engine.cpu.instructions import (
    FLOATS,
    HALVES,
    INTS,
    LANES,
    add_bfloat16_products,
    add_int8_products,
    add_int16_products,
    broadcast,
    call,
    fetch_ahead,
    fma,
    load_bfloat16,
    load_vector,
    power_of_two,
    store_vector,
    times_power_of_two,
    to_bfloat16,
)

# Six rows of 16 floats fill 12 of AVX2's 16 registers, leaving room for the operands.
TILE_ROWS = 6
# Twelve rows of two vectors fill 24 of AVX-512's 32.
DOT_ROWS, DOT_COLUMNS = 12, 2 * LANES

Emitter = tuple[Any, Callable[..., Any]]


class _Vector(types.Type):
    def __init__(self) -> None:
        super().__init__(name="tvc.Vector")


vector = _Vector()


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOATS)


def _strided(matrix: Any) -> Any:
    return types.Tuple((matrix[0], types.intp))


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
def exp(_: Any, value: Any) -> Emitter:
    """e^x to fp32 rounding, as 2^n * e^r with |r| <= ln(2)/2.

    Results under e^-60 are zero, which keeps slow subnormal numbers out of later products.
    """

    def emit(_context: Any, builder: Any, _: Any, args: Any) -> Any:
        def constant(number: float) -> Any:
            return FLOATS([number] * LANES)

        too_small = builder.fcmp_ordered("<", args[0], constant(-60))
        x = builder.select(builder.fcmp_ordered(">", args[0], constant(88)), constant(88), args[0])
        x = builder.select(too_small, constant(0), x)
        n = call(builder, f"llvm.rint.v{LANES}f32", FLOATS, builder.fmul(x, constant(1 / math.log(2))))
        coarse_ln2 = 355 / 512  # few enough bits that its product with n is exact
        r = fma(builder, n, constant(coarse_ln2 - math.log(2)), fma(builder, n, constant(-coarse_ln2), x))
        series = constant(1 / math.factorial(7))
        for power in reversed(range(7)):
            series = fma(builder, series, r, constant(1 / math.factorial(power)))
        return builder.select(too_small, constant(0), builder.fmul(series, power_of_two(builder, n)))

    return vector(vector), emit


@intrinsic
def rough_exp2(_: Any, value: Any) -> Emitter:
    """2^x for x <= 0, within 1e-4: closer than bfloat16 can tell."""

    def emit(_context: Any, builder: Any, _: Any, args: Any) -> Any:
        lowest = FLOATS([-100.0] * LANES)
        x = builder.select(builder.fcmp_ordered(">", lowest, args[0]), lowest, args[0])
        whole = call(builder, f"llvm.floor.v{LANES}f32", FLOATS, x)
        series = FLOATS([0.07711909] * LANES)
        for coefficient in (0.22756439, 0.69514614, 1.0):
            series = fma(builder, series, builder.fsub(x, whole), FLOATS([coefficient] * LANES))
        return times_power_of_two(builder, series, whole)

    return vector(vector), emit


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


@intrinsic
def tile_product(_: Any, out: Any, left: Any, right: Any, shape: Any, add: Any, prefetch: Any) -> Emitter:
    """out[rows, 16] = left[rows, depth] @ right[depth, 16], added to `out` if `add`.

    Each matrix is (address, row stride in elements), and `shape` is (rows <= TILE_ROWS, depth). `right` holds
    fp32, or bf16 as uint16; or both hold words of two int16 each, as int32.
    `prefetch` is (address, elements to advance a step): memory needed next.

    Every output is summed in order of depth by its own accumulator, so it does not depend on the other rows.
    That is what makes the CPU engine's results identical, bit for bit, however requests are batched.
    """
    load_right = load_bfloat16 if right[0].dtype == types.uint16 else load_vector
    is_int16 = right[0].dtype == types.int32

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        out_matrix, left_matrix, right_matrix, (rows, depth), ahead = (
            cgutils.unpack_tuple(builder, args[position]) for position in (0, 1, 2, 3, 5)
        )

        def row_of(matrix: Any, index: Any) -> Any:
            return builder.gep(matrix[0], [builder.mul(index, matrix[1])])

        for count in range(1, TILE_ROWS + 1):
            with builder.if_then(builder.icmp_signed("==", rows, rows.type(count))):
                outs = [row_of(out_matrix, rows.type(row)) for row in range(count)]
                lefts = [row_of(left_matrix, rows.type(row)) for row in range(count)]
                sums = [cgutils.alloca_once_value(builder, FLOATS([0.0] * LANES)) for _ in outs]
                with builder.if_then(args[4]):
                    for total, pointer in zip(sums, outs, strict=True):
                        builder.store(load_vector(builder, pointer), total)
                with cgutils.for_range(builder, depth) as loop:
                    fetch_ahead(builder, row_of(ahead, loop.index))
                    weights = load_right(builder, row_of(right_matrix, loop.index))
                    for total, pointer in zip(sums, lefts, strict=True):
                        factor = broadcast(
                            builder, load_vector(builder, builder.gep(pointer, [loop.index]), ir.FloatType())
                        )
                        step = add_int16_products if is_int16 else fma
                        builder.store(step(builder, factor, weights, builder.load(total)), total)
                for total, pointer in zip(map(builder.load, sums), outs, strict=True):
                    store_vector(
                        builder, pointer, builder.sitofp(builder.bitcast(total, INTS), FLOATS) if is_int16 else total
                    )

    pair = types.UniTuple(types.intp, 2)
    return types.void(_strided(out), _strided(left), _strided(right), pair, types.boolean, _strided(prefetch)), emit


@intrinsic
def dot_product(_: Any, out: Any, left: Any, right: Any, shape: Any, prefetch: Any) -> Emitter:
    """out[rows, 32] = left[rows, depth] @ right[depth, 32], in words of 32 bits. Otherwise as `tile_product`.

    In uint32 a word is two bfloat16 values. In int32 it is four bytes, unsigned on the left and signed on the right.
    """
    is_int8 = right.dtype == types.int32
    add_products, kind = (add_int8_products, INTS) if is_int8 else (add_bfloat16_products, FLOATS)

    def emit(_context: Any, builder: Any, _: Any, args: Any) -> None:
        out_matrix, left_matrix, (rows, depth), ahead = (cgutils.unpack_tuple(builder, args[at]) for at in (0, 1, 3, 4))

        def place(matrix: Any, row: Any, column: Any) -> Any:
            return builder.gep(matrix[0], [builder.add(builder.mul(row, matrix[1]), column)])

        def multiply(own_rows: list[Any], halves: list[Any]) -> None:
            sums = {row: [cgutils.alloca_once_value(builder, kind(None)) for _ in halves] for row in own_rows}
            with cgutils.for_range(builder, depth) as loop:
                weights = [
                    load_vector(builder, place((args[2], rows.type(DOT_COLUMNS)), loop.index, half), INTS)
                    for half in halves
                ]
                for half in halves:
                    fetch_ahead(builder, place(ahead, loop.index, half))
                for row, totals in sums.items():
                    word = builder.bitcast(builder.load(place(left_matrix, row, loop.index)), ir.FloatType())
                    factor = builder.bitcast(broadcast(builder, word), INTS)
                    for total, weight in zip(totals, weights, strict=True):
                        builder.store(add_products(builder, factor, weight, builder.load(total)), total)
            for row, totals in sums.items():
                for total, half in zip(map(builder.load, totals), halves, strict=True):
                    store_vector(
                        builder, place(out_matrix, row, half), builder.sitofp(total, FLOATS) if is_int8 else total
                    )

        at_once = (DOT_ROWS, 2) if has_narrow_instructions() else (4, 1)  # rows and halves that the registers hold
        for count in range(1, DOT_ROWS + 1):
            with builder.if_then(builder.icmp_signed("==", rows, rows.type(count))):
                for part in product(*map(chunked, (map(rows.type, range(count)), map(rows.type, (0, LANES))), at_once)):
                    multiply(*part)

    return types.void(_strided(out), _strided(left), right, types.UniTuple(types.intp, 2), _strided(prefetch)), emit


def kernel(*, parallel: bool = False, any_order: bool = False) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Compile once and keep the result on disk; division follows IEEE rules, without a check for zero.

    `any_order` lets a sum be reordered, and so vectorised.
    """
    return njit(
        cache=True, nogil=True, error_model="numpy", parallel=parallel, fastmath={"reassoc"} if any_order else False
    )
