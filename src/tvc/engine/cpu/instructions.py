"""The vector instructions that the CPU's kernels are made of, as LLVM code.

Four of them exist only with AVX-512's bfloat16 and int8 extensions. Elsewhere they are spelt out to the same result,
which in bfloat16 gains no speed, but lets any CPU test those kernels and measure their accuracy.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from tvc.engine.cpu.host import has_narrow_instructions

LANES = 16
INT32 = ir.IntType(32)
FLOATS = ir.VectorType(ir.FloatType(), LANES)
INTS = ir.VectorType(INT32, LANES)
HALVES = ir.VectorType(ir.IntType(16), LANES)
_SHORTS = ir.VectorType(ir.IntType(16), 2 * LANES)
_WIDENED = ir.VectorType(INT32, 2 * LANES)
_BYTES = ir.VectorType(ir.IntType(8), 2 * LANES)
_PAIRS = ir.VectorType(INT32, LANES // 2)


def call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def broadcast(builder: Any, scalar: Any) -> Any:
    first = builder.insert_element(FLOATS(ir.Undefined), scalar, INT32(0))
    return builder.shuffle_vector(first, first, INTS([0] * LANES))


def fma(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    return call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, left, right, addend)


def _add_neighbours(builder: Any, values: Any) -> Any:
    """32 lanes of int32 -> 16. After a product of int16, or their mere widening, LLVM makes `pmaddwd` of it."""
    return builder.add(*(builder.shuffle_vector(values, values, INTS(list(range(at, 2 * LANES, 2)))) for at in (0, 1)))


def add_int16_products(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    """Each lane is a word of two int16, whose products add up in int32."""
    factors = (builder.sext(builder.bitcast(each, _SHORTS), _WIDENED) for each in (left, right))
    return builder.add(addend, _add_neighbours(builder, builder.mul(*factors)))


def load_vector(builder: Any, pointer: Any, kind: Any = FLOATS) -> Any:
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=2)


def store_vector(builder: Any, pointer: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=1)


def fetch_ahead(builder: Any, pointer: Any) -> None:
    call(
        builder,
        "llvm.prefetch.p0",
        ir.VoidType(),
        builder.bitcast(pointer, cgutils.voidptr_t),
        INT32(0),
        INT32(3),
        INT32(1),
    )


def load_bfloat16(builder: Any, pointer: Any) -> Any:
    """Widen 16 bf16 values stored as pairs (i, i + 8): one shift and one mask, both exact."""
    pairs = load_vector(builder, pointer, _PAIRS)
    low = builder.shl(pairs, _PAIRS([16] * _PAIRS.count))
    high = builder.and_(pairs, _PAIRS([-0x10000] * _PAIRS.count))
    return builder.bitcast(builder.shuffle_vector(low, high, INTS(list(range(LANES)))), FLOATS)


def to_bfloat16(builder: Any, value: Any) -> Any:
    """To the nearest, and ties to even."""
    if has_narrow_instructions():
        return call(builder, "llvm.x86.avx512bf16.cvtneps2bf16.512", HALVES, value)
    bits = builder.bitcast(value, INTS)
    half = builder.add(_ints(0x7FFF), builder.and_(builder.lshr(bits, _ints(16)), _ints(1)))
    return builder.trunc(builder.lshr(builder.add(bits, half), _ints(16)), HALVES)


def times_power_of_two(builder: Any, value: Any, power: Any) -> Any:
    """`power` holds whole floats from -126 to 127."""
    if has_narrow_instructions():
        everywhere, current_rounding = ir.IntType(16)(-1), INT32(4)
        return call(
            builder, "llvm.x86.avx512.mask.scalef.ps.512", FLOATS, value, power, value, everywhere, current_rounding
        )
    exponent = builder.shl(builder.add(builder.fptosi(power, INTS), _ints(127)), _ints(23))
    return builder.fmul(value, builder.bitcast(exponent, FLOATS))


def add_bfloat16_products(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    """Each lane is a word of two bfloat16, whose products add up in float32."""
    left, right = builder.bitcast(left, INTS), builder.bitcast(right, INTS)
    if has_narrow_instructions():
        return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, addend, left, right)
    for widen, operand in ((builder.and_, -0x10000), (builder.shl, 16)):
        factors = [builder.bitcast(widen(each, _ints(operand)), FLOATS) for each in (left, right)]
        addend = fma(builder, factors[0], factors[1], addend)
    return addend


def add_int8_products(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    """Each lane is a word of four bytes, unsigned on the left, whose products add up in int32. Two must fit int16."""
    left, right = builder.bitcast(left, INTS), builder.bitcast(right, INTS)
    if has_narrow_instructions():
        return call(builder, "llvm.x86.avx512.vpdpbusd.512", INTS, addend, left, right)
    halves = []
    for start in (0, LANES // 2):
        lanes = _PAIRS(list(range(start, start + LANES // 2)))
        factors = (builder.bitcast(builder.shuffle_vector(each, each, lanes), _BYTES) for each in (left, right))
        halves.append(call(builder, "llvm.x86.avx2.pmadd.ub.sw", HALVES, *factors))
    pairs = builder.shuffle_vector(*halves, _WIDENED(list(range(2 * LANES))))
    return builder.add(addend, _add_neighbours(builder, builder.sext(pairs, _WIDENED)))


def _ints(value: int) -> Any:
    return INTS([value] * LANES)
