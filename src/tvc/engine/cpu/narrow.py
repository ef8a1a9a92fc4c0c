"""Matrix products in bfloat16 and in int8, on a CPU with AVX-512's instructions for them. Sums are wide.

T tokens, K input features and N output features, both rounded up to 32. bfloat16 is held as uint16.
"""

import numpy as np
import torch
import torch.nn.functional as F
from numba import prange

from tvc.engine.cpu.linear import block_counters, gelu, shares_a_thread, silu
from tvc.engine.cpu.simd import (
    DOT_COLUMNS,
    DOT_ROWS,
    LANES,
    at,
    claim,
    dot_product,
    kernel,
    lane_max,
    load,
    maximum,
    splat,
    store,
    store_bytes,
)

# What becomes of a product. With GATED, each panel holds 16 gates and then their 16 values.
STORE, ADD, GELU, GATED = range(4)
UNSCALED = np.empty((0, 2), np.float32)
_BLOCK_BYTES = 320 * 1024  # of inputs, which stay in L2 while the panels pass by
_PREFETCH_STEPS = 24


def padded(size: int) -> int:
    return -(-size // DOT_COLUMNS) * DOT_COLUMNS


def pack(weight: torch.Tensor, bias: torch.Tensor, int8: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """[N, K] -> ([N/32, words, 32] panels; each output's bias, scale and sum of weights, as [3, N])."""
    more_outputs, more_inputs = (padded(size) - size for size in weight.shape)
    weight = F.pad(weight, (0, more_inputs, 0, more_outputs)) if more_outputs or more_inputs else weight
    columns = F.pad(bias.float()[None], (0, more_outputs, 0, 2))
    if int8:
        columns[1] = weight.abs().amax(1).float().clamp(min=1e-30) / 127
        weight = (weight / columns[1, :, None]).round().to(torch.int8)
        columns[2] = weight.sum(1)
    words = (weight if int8 else weight.bfloat16()).contiguous().view(torch.int32)
    panels = words.unflatten(0, (-1, DOT_COLUMNS)).transpose(1, 2).contiguous().numpy()
    return panels if int8 else panels.view(np.uint32), columns.numpy()


@kernel()
def _multiply_tile(
    out: np.ndarray, x: np.ndarray, start: int, rows: int, panels: np.ndarray, panel: int, ahead: int, pace: int
) -> None:
    depth = x.shape[1]
    dot_product(
        (at(out, (0, 0)), DOT_COLUMNS),
        (at(x, (start, 0)), depth),
        at(panels, (panel, 0, 0)),
        (rows, depth),
        (at(panels, (panel, ahead, 0)), pace),
    )


@kernel()
def _multiply_panels(
    x: np.ndarray,
    scales: np.ndarray,
    panels: np.ndarray,
    columns: np.ndarray,
    then: int,
    out: np.ndarray,
    first: int,
    last: int,
    taken: np.ndarray,
) -> None:
    tokens, depth = x.shape
    block = max(1, _BLOCK_BYTES // (4 * depth * DOT_ROWS)) * DOT_ROWS
    sums = np.empty((DOT_ROWS, DOT_COLUMNS), np.float32)
    while True:
        block_start = block * claim(at(taken, (0,)))
        if block_start >= tokens:
            return
        block_rows = min(block, tokens - block_start)
        tiles = -(-block_rows // DOT_ROWS)
        for panel in range(first, last):
            for tile in range(tiles):
                start = block_start + tile * block_rows // tiles
                rows = block_start + (tile + 1) * block_rows // tiles - start
                # A lone tile runs just behind its own weights; several share the fetching of the next panel.
                ahead = _PREFETCH_STEPS if tiles == 1 else depth + tile * depth // tiles
                _multiply_tile(sums, x, start, rows, panels, panel, ahead, -(-DOT_COLUMNS // tiles))
                for half in range(0, DOT_COLUMNS, LANES):
                    column = panel * DOT_COLUMNS + half
                    for row in range(rows):
                        value, token = load(at(sums, (row, half))), start + row
                        if len(scales):
                            shifted = value * splat(scales[token, 0]) + load(at(columns, (2, column))) * splat(
                                scales[token, 1]
                            )
                            value = shifted * load(at(columns, (1, column)))
                        value = value + load(at(columns, (0, column)))
                        target = at(out, (token, panel * LANES if then == GATED else column))
                        if then == GATED and half:
                            value = silu(load(target)) * value
                        elif then == GELU:
                            value = gelu(value)
                        elif then == ADD:
                            value = value + load(target)
                        store(target, value)


@kernel(parallel=True)
def multiply(
    x: np.ndarray, scales: np.ndarray, panels: np.ndarray, columns: np.ndarray, then: int, out: np.ndarray, threads: int
) -> None:
    """x @ W.T + bias, of [T, words]. In int8, a token's byte stands for scales[0] * byte + scales[1]."""
    taken = block_counters(threads)
    for thread in prange(threads):
        for turn in range(shares_a_thread(len(x), threads)):
            share = (np.intp(thread) + turn) % threads
            first, last = share * len(panels) // threads, (share + 1) * len(panels) // threads
            _multiply_panels(x, scales, panels, columns, then, out, first, last, taken[share])


@kernel()
def project(x: np.ndarray, panels: np.ndarray, columns: np.ndarray, then: int, out: np.ndarray, threads: int) -> None:
    """The same, of float32 [T, K]."""
    halves = np.empty(x.shape, np.uint16)
    for token in range(len(x)):
        for feature in range(0, x.shape[1], LANES):
            store(at(halves, (token, feature)), load(at(x, (token, feature))))
    multiply(halves.view(np.uint32), np.empty((0, 2), np.float32), panels, columns, then, out, threads)


@kernel(parallel=True)
def quantise(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each token's own range in 256 steps. Returns the words and their scales."""
    tokens, width = x.shape
    steps, scales = np.empty(x.shape, np.uint8), np.empty((tokens, 2), np.float32)
    for token in prange(tokens):
        highs = lows = splat(0)
        for feature in range(0, width, LANES):
            value = load(at(x, (token, feature)))
            highs, lows = maximum(highs, value), maximum(lows, splat(0) - value)
        step = max((lane_max(highs) + lane_max(lows)) / 254, 1e-30)
        zero = np.ceil(lane_max(lows) / step)  # a whole step, so that the many values near 0 carry no bias
        scales[token, 0], scales[token, 1] = step, -zero * step
        for feature in range(0, width, LANES):
            store_bytes(
                at(steps, (token, feature)), load(at(x, (token, feature))) * splat(1 / step) + splat(zero + 0.5)
            )
    return steps.view(np.int32), scales
