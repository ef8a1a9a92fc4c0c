"""Matrix products over packed weights, on all threads. Sums are wide in every precision."""

import numpy as np
from numba import prange

from tvc.engine.cpu.activations import gelu, silu
from tvc.engine.cpu.formats import BIAS, SCALE, WEIGHT_SUM, as_input
from tvc.engine.cpu.simd import LANES, at, claim, kernel, load, splat, store
from tvc.engine.cpu.tiles import tile_product, tile_shape

# What becomes of a product. With GATED, 16 gates and their 16 values take turns, and out = silu(gate) * value.
STORE, ADD, GELU, GATED = range(4)
_BLOCK_BYTES = 256 * 1024  # of inputs, which stay in L2 while the panels pass by
_PREFETCH_BYTES = 3072
_FEW_TOKENS = 16  # as in decoding, where there is nothing to help with


@kernel()
def _multiply_share(
    x: np.ndarray,
    scales: np.ndarray,
    panels: np.ndarray,
    outputs: np.ndarray,
    then: int,
    out: np.ndarray,
    first: int,
    last: int,
    taken: np.ndarray,
) -> None:
    """The panels from `first` to `last`, for each block of tokens that no other thread has taken."""
    (tokens, depth), (tile_rows, columns, step) = x.shape, tile_shape(x)
    block, steps = max(1, _BLOCK_BYTES // (x.strides[0] * tile_rows)) * tile_rows, depth // step
    sums = np.empty((tile_rows, columns), np.float32)
    while True:
        block_start = block * claim(at(taken, (0,)))
        if block_start >= tokens:
            return
        block_rows = min(block, tokens - block_start)
        tiles = -(-block_rows // tile_rows)
        for panel in range(first, last):
            for tile in range(tiles):
                start = block_start + tile * block_rows // tiles
                rows = block_start + (tile + 1) * block_rows // tiles - start
                # A lone tile runs just behind its own weights; several share the fetching of the next panel.
                ahead = _PREFETCH_BYTES // panels.strides[1] if tiles == 1 else steps + tile * steps // tiles
                tile_product(
                    (at(sums, (0, 0)), columns),
                    (at(x, (start, 0)), depth),
                    (at(panels, (panel, 0, 0)), columns * step),
                    (rows, depth),
                    False,
                    (at(panels, (panel, ahead, 0)), -(-columns // tiles) * step),
                )
                for offset in range(0, columns, LANES):
                    column = panel * columns + offset
                    pair, is_value = divmod(column // LANES, 2)
                    for row in range(rows):
                        value, token = load(at(sums, (row, offset))), start + row
                        if len(scales):
                            shift = load(at(outputs, (WEIGHT_SUM, column))) * splat(scales[token, 1])
                            value = (value * splat(scales[token, 0]) + shift) * load(at(outputs, (SCALE, column)))
                        value = value + load(at(outputs, (BIAS, column)))
                        target = at(out, (token, pair * LANES if then == GATED else column))
                        if then == GATED and is_value:
                            value = silu(load(target), out) * value
                        elif then == GELU:
                            value = gelu(value, out)
                        elif then == ADD:
                            value = value + load(target)
                        store(target, value)


@kernel(parallel=True)
def multiply(
    x: np.ndarray, like: np.ndarray, panels: np.ndarray, outputs: np.ndarray, then: int, out: np.ndarray, threads: int
) -> None:
    """x @ W.T + bias, with `x` first brought to the type of `like`."""
    inputs, scales = as_input(x, like)
    together = 2 * LANES // tile_shape(like)[1] if then == GATED else 1  # a gate's panel stays with its value's
    units = len(panels) // together
    taken = np.zeros((threads, LANES), np.intp)  # each share's count of blocks, in a line of the cache of its own
    for thread in prange(threads):
        # Once its own share is done, a thread helps with the next: a shared machine slows one core more.
        for turn in range(2 if len(x) > _FEW_TOKENS else 1):
            share = (np.intp(thread) + turn) % threads
            first, last = share * units // threads * together, (share + 1) * units // threads * together
            _multiply_share(inputs, scales, panels, outputs, then, out, first, last, taken[share])
