"""The product of one tile whose sums stay in registers, in every precision.

The type of its left side decides which: float32, int16, bfloat16 (held as uint16) or uint8.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.numpy_support import as_dtype

from tvc.engine.cpu.host import has_narrow_instructions
from tvc.engine.cpu.instructions import (
    FLOATS,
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
    store_vector,
)
from tvc.engine.cpu.simd import Emitter


class Tile(NamedTuple):
    rows: int
    columns: int
    step: int  # the features in a word of 32 bits, which one instruction takes together
    add_products: Callable[..., Any]
    sums: Any


# Six rows of one vector fill 12 of AVX2's 16 registers, and twelve rows of two fill 24 of AVX-512's 32.
TILES = {
    np.float32: Tile(6, LANES, 1, fma, FLOATS),
    np.int16: Tile(6, LANES, 2, add_int16_products, INTS),
    np.uint16: Tile(12, 2 * LANES, 2, add_bfloat16_products, FLOATS),
    np.uint8: Tile(12, 2 * LANES, 4, add_int8_products, INTS),
}
_PART_OF_A_WIDE_TILE = (4, LANES)  # the rows and columns that AVX2 takes at a time


def _tile_for(left: Any) -> Tile:
    return TILES[as_dtype(left.dtype).type]


def _strided(matrix: Any) -> Any:
    return types.Tuple((matrix[0], types.intp))


@contextmanager
def _rolled_loop(builder: Any, count: Any) -> Iterator[Any]:
    """Unrolled, a loop that nearly fills the registers would spill its sums to memory."""
    with cgutils.for_range(builder, count) as loop:
        yield loop
        body = builder.block
    hints = builder.module.add_metadata([body.name, builder.function.name])  # a node of its own, which names itself
    hints.operands = (hints, builder.module.add_metadata(["llvm.loop.unroll.disable"]))
    body.terminator.set_metadata("llvm.loop", hints)


@intrinsic
def tile_shape(_: Any, left: Any) -> Emitter:
    """(rows, columns, step) for this array's type, as constants."""
    shape = types.UniTuple(types.intp, 3)
    return shape(left), lambda context, builder, _s, _a: context.get_constant_generic(
        builder, shape, _tile_for(left)[:3]
    )


@intrinsic
def tile_product(_: Any, out: Any, left: Any, right: Any, shape: Any, add: Any, prefetch: Any) -> Emitter:
    """out[rows, columns] = left[rows, depth] @ right[depth, columns], added to `out` if `add` (not for integers).

    Each matrix is (address, row stride in elements), and `shape` is (rows, depth). A row of `right` holds a word of
    features for each column; beside float32, it may hold bfloat16. `prefetch` is (address, elements to advance a
    step): memory needed next.

    Every output is summed in order of depth by its own accumulator, so it does not depend on the other rows.
    That is what makes the CPU engine's results identical, bit for bit, however requests are batched.
    """
    tile = _tile_for(left[0])
    load_right = load_bfloat16 if right[0].dtype.bitwidth < left[0].dtype.bitwidth else load_vector
    fits_registers = tile.columns == LANES or has_narrow_instructions()
    part_rows, part_columns = (tile.rows, tile.columns) if fits_registers else _PART_OF_A_WIDE_TILE

    def emit(_context: Any, builder: Any, _: Any, args: Any) -> None:
        outs, lefts, rights, (rows, depth), ahead = (cgutils.unpack_tuple(builder, args[at]) for at in (0, 1, 2, 3, 5))
        index = rows.type

        def place(matrix: Any, row: Any, word: Any, step: int = tile.step) -> Any:
            return builder.gep(builder.gep(matrix[0], [builder.mul(row, matrix[1])]), [builder.mul(word, index(step))])

        def multiply(own_rows: list[Any], columns: list[Any]) -> None:
            targets = {at: place(outs, *at, step=1) for at in product(own_rows, columns)}
            sums = {at: cgutils.alloca_once_value(builder, tile.sums(None)) for at in targets}
            with builder.if_then(args[4]):
                for at, target in targets.items():
                    builder.store(load_vector(builder, target, tile.sums), sums[at])
            with _rolled_loop(builder, builder.udiv(depth, index(tile.step))) as loop:
                weights = {column: load_right(builder, place(rights, loop.index, column)) for column in columns}
                for column in columns:
                    fetch_ahead(builder, place(ahead, loop.index, column))
                for row in own_rows:
                    factor = broadcast(builder, load_vector(builder, place(lefts, row, loop.index), ir.FloatType()))
                    for column, weight in weights.items():
                        total = sums[row, column]
                        builder.store(tile.add_products(builder, factor, weight, builder.load(total)), total)
            for at, target in targets.items():
                total = builder.load(sums[at])
                store_vector(builder, target, builder.sitofp(total, FLOATS) if tile.sums is INTS else total)

        with (
            cgutils.for_range_slice(builder, *map(index, (0, tile.rows, part_rows))) as (top, _),
            cgutils.for_range_slice(builder, *map(index, (0, tile.columns, part_columns))) as (edge, _),
        ):
            remaining = call(builder, "llvm.smin.i64", index, builder.sub(rows, top), index(part_rows))
            columns = [builder.add(edge, index(column)) for column in range(0, part_columns, LANES)]
            for count in range(1, part_rows + 1):
                with builder.if_then(builder.icmp_signed("==", remaining, index(count))):
                    multiply([builder.add(top, index(row)) for row in range(count)], columns)

    pair = types.UniTuple(types.intp, 2)
    return types.void(_strided(out), _strided(left), _strided(right), pair, types.boolean, _strided(prefetch)), emit
