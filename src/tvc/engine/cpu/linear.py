"""Matrix products over weights packed in panels of 16 output columns.

T tokens, K input features, N output features.
"""

from typing import Any

import numpy as np
import torch
from numba import prange

from tvc.engine.cpu.simd import LANES, TILE_ROWS, at, claim, exp, kernel, load, splat, store, tile_product

# Inputs are taken in blocks of this size, so that a block stays in L2 while the panels pass by.
_BLOCK_BYTES = 256 * 1024
_PREFETCH_STEPS = 64
_FEW_TOKENS = 16  # as in decoding, where there is nothing to help with
_INT16_NORM = 32_700
NO_STEPS = (np.empty(0, np.float32), np.empty(0, np.float32))


def pack(weight: torch.Tensor) -> np.ndarray:
    """[N, K] -> [N/16, K, 16], as bf16 bits where that loses nothing and as fp32 otherwise."""
    panels = weight.unflatten(0, (-1, LANES))
    narrow = panels.bfloat16()
    if narrow is not panels and not torch.equal(narrow.to(panels.dtype), panels):
        return panels.float().transpose(1, 2).contiguous().numpy()
    paired = narrow.unflatten(1, (2, LANES // 2)).permute(0, 3, 2, 1)  # column i beside column i + 8
    return paired.contiguous().flatten(2).view(torch.uint16).numpy()


def pack_int16(weight: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
    """[N, K] -> ([N/16, K/2, 16] words, and each output's step)."""
    words, steps = to_int16(weight.float().numpy())
    return np.ascontiguousarray(words.reshape(len(words) // LANES, LANES, -1).transpose(0, 2, 1)), steps


@kernel(parallel=True, any_order=True)
def to_int16(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(words of two int16, each row's step). Every row gets one norm, so that no product of two overflows int32."""
    rows, width = x.shape
    whole, steps = np.zeros((rows, width + width % 2), np.int16), np.empty(rows, np.float32)
    for row in prange(rows):
        steps[row] = max(np.sqrt(_sum_of_squares(x[row])) / _INT16_NORM, 1e-30)
        source, target, scale = x[row], whole[row], np.float32(1) / steps[row]
        for feature in range(width):
            target[feature] = np.int32(np.rint(source[feature] * scale))
    return whole.view(np.int32), steps


@kernel(any_order=True)
def _sum_of_squares(row: np.ndarray) -> float:
    total = 0.0
    for feature in range(len(row)):
        total += row[feature] * row[feature]
    return total


@kernel()
def rms_norm(x: np.ndarray, weight: np.ndarray, epsilon: float) -> np.ndarray:
    tokens, width = x.shape
    out = np.empty_like(x)
    for token in range(tokens):
        scale = np.float32(1 / np.sqrt(_sum_of_squares(x[token]) / width + epsilon))
        for feature in range(width):
            out[token, feature] = x[token, feature] * scale * weight[feature]
    return out


@kernel()
def norm_heads(qkv: np.ndarray, weights: np.ndarray, epsilon: float) -> np.ndarray:
    heads, head_dim = weights.shape
    for token in range(len(qkv)):
        for head in range(heads):
            own = qkv[token, head * head_dim : (head + 1) * head_dim]
            own[:] = rms_norm(own[None], weights[head], epsilon)[0]
    return qkv


@kernel()
def gelu(x: Any) -> Any:
    """The tanh form, of a vector. (1 + tanh(u)) / 2 is the sigmoid of 2u."""
    return x / (splat(1) + exp(x * (splat(1) + splat(0.044715) * x * x) * splat(-2 * np.sqrt(2 / np.pi))))


@kernel()
def silu(x: Any) -> Any:
    return x / (splat(1) + exp(splat(0) - x))


@kernel(parallel=True)
def gelu_in_place(vectors: np.ndarray) -> None:
    """Of [any, 16]."""
    for row in prange(len(vectors)):
        store(at(vectors, (row, 0)), gelu(load(at(vectors, (row, 0)))))


@kernel()
def shares_a_thread(tokens: int, threads: int) -> int:
    """Once its own columns are done, it helps with the next thread's: a shared machine slows one core more."""
    return 2 if threads > 1 and tokens > _FEW_TOKENS else 1


@kernel()
def block_counters(threads: int) -> np.ndarray:
    """A row for each thread's columns, whose first item counts the blocks of tokens that have been taken."""
    return np.zeros((threads, LANES), np.intp)  # rows lie in different lines of the cache


@kernel()
def _multiply_columns(
    x: np.ndarray,
    panels: np.ndarray,
    steps: Any,
    bias: np.ndarray,
    gated: bool,
    out: np.ndarray,
    first: int,
    last: int,
    taken: np.ndarray,
) -> None:
    (tokens, depth), (token_steps, output_steps) = x.shape, steps
    is_int16 = len(token_steps) > 0
    per_column = 2 if gated else 1
    block = max(1, _BLOCK_BYTES // (4 * depth * TILE_ROWS)) * TILE_ROWS
    sums = np.empty((TILE_ROWS, LANES), np.float32)
    while True:
        block_start = block * claim(at(taken, (0,)))
        if block_start >= tokens:
            return
        block_rows = min(block, tokens - block_start)
        tiles = -(-block_rows // TILE_ROWS)
        for panel in range(first * per_column, last * per_column):
            column = panel // per_column * LANES
            offset = load(at(bias, (panel * LANES,)))
            for tile in range(tiles):
                start = block_start + tile * block_rows // tiles
                rows = block_start + (tile + 1) * block_rows // tiles - start
                # A lone tile runs just behind its own weights; several share the fetching of the next panel.
                ahead = _PREFETCH_STEPS if tiles == 1 else depth + tile * depth // tiles
                tile_product(
                    (at(sums, (0, 0)), LANES),
                    (at(x, (start, 0)), depth),
                    (at(panels, (panel, 0, 0)), LANES),
                    (rows, depth),
                    False,
                    (at(panels, (panel, ahead, 0)), -(-LANES // tiles)),
                )
                for row in range(rows * is_int16):
                    step = splat(token_steps[start + row]) * load(at(output_steps, (panel * LANES,)))
                    store(at(sums, (row, 0)), load(at(sums, (row, 0))) * step)
                for row in range(rows):
                    target = at(out, (start + row, column))
                    value = load(at(sums, (row, 0))) + offset
                    if panel % per_column:
                        value = silu(load(target)) * value
                    store(target, value)


@kernel(parallel=True)
def multiply(
    x: np.ndarray, panels: np.ndarray, steps: Any, bias: np.ndarray, gated: bool, out: np.ndarray, threads: int
) -> None:
    """out = x @ W.T + bias. If `gated`, panels alternate gate and up, and out = silu(gate) * up.

    In int16, `steps` are what 1 stands for in each token, and in each output's weights.
    """
    columns, taken = out.shape[1] // LANES, block_counters(threads)
    for thread in prange(threads):
        for turn in range(shares_a_thread(len(x), threads)):
            share = (np.intp(thread) + turn) % threads
            first, last = share * columns // threads, (share + 1) * columns // threads
            _multiply_columns(x, panels, (steps[0], steps[1]), bias, gated, out, first, last, taken[share])
