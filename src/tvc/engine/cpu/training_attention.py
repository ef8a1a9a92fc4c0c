"""Causal attention and its gradients on a CPU, in float32. Below 512 tokens, torch's own also computes the masked half.

G key-value heads, T tokens, d the size of a head. A row is one query head of one token, and the R rows that share a
key-value head are multiplied together. Weights are formed a block of rows at a time, and again for the gradients.
"""

import math
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numba import prange

from tvc.engine.cpu.activations import softmax
from tvc.engine.cpu.kernels import CpuKernels
from tvc.engine.cpu.simd import LANES, at, kernel, lane_sum, load, splat, store
from tvc.engine.cpu.tiles import tile_product, tile_shape

_BLOCK_ROWS = 96
_kernels = cache(CpuKernels)


def attend_causally(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float) -> torch.Tensor:
    """[H, T, d], [G, T, d], [G, T, d] -> [T, H, d], where d is a multiple of 16."""
    rows = query.unflatten(0, (len(key), -1)).transpose(1, 2).flatten(1, 2)
    out = _Attention.apply(rows.contiguous(), key.contiguous(), value.contiguous(), scale)
    return out.unflatten(1, (key.shape[1], -1)).transpose(0, 1).flatten(1, 2)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float) -> torch.Tensor:
        ctx.save_for_backward(rows, key, value)
        ctx.scale = scale
        return _run(_forward, scale, rows, _transposed(key), value, torch.empty_like(rows))

    @staticmethod
    def backward(ctx: Any, *received: torch.Tensor) -> Any:
        rows, key, value = ctx.saved_tensors
        both = torch.stack([_transposed(key), _transposed(value)])
        sums = both.new_zeros(_count_parts(rows), *both.shape)
        by_row = _run(_backward, ctx.scale, rows, key, both, received[0].contiguous(), sums, torch.empty_like(rows))
        return by_row, *sums.sum(0)[..., : key.shape[1]].mT, None


def _transposed(tokens: torch.Tensor) -> torch.Tensor:
    """[G, d, an odd number of vectors]: at a power of two, rows would fight over the same lines of the cache."""
    return F.pad(tokens.mT, (0, (LANES - tokens.shape[1]) % (2 * LANES))).contiguous()


def _count_parts(rows: torch.Tensor) -> int:
    """Each head's blocks are dealt into so many, which gives every thread an equal share."""
    threads = _kernels().threads
    return min(threads // math.gcd(threads, len(rows)), -(-rows.shape[1] // _BLOCK_ROWS))


def _run(function: Any, scale: float, *tensors: torch.Tensor) -> torch.Tensor:
    with _kernels().active():
        function(_count_parts(tensors[0]), scale, *(each.detach().numpy() for each in tensors))
    return tensors[-1]


@kernel()
def _multiply(out: np.ndarray, left: np.ndarray, right: np.ndarray, depth: int, columns: int, add: bool) -> None:
    """out[:, :columns] = left[:, :depth] @ right[:depth, :columns], added to `out` if `add`."""
    tile_rows = tile_shape(left)[0]
    for column in range(0, columns, LANES):
        for row in range(0, len(left), tile_rows):
            tile_product(
                (at(out, (row, column)), out.shape[1]),
                (at(left, (row, 0)), left.shape[1]),
                (at(right, (0, column)), right.shape[1]),
                (min(tile_rows, len(left) - row), depth),
                add,
                (at(right, (0, column + LANES)), right.shape[1]),
            )


@kernel()
def _weigh(rows: np.ndarray, first: int, group: int, keys: np.ndarray, scale: float, weights: np.ndarray) -> int:
    """Writes a block's attention weights, and returns how many tokens it sees."""
    seen = (first + len(rows) - 1) // group + 1
    width = -(-seen // LANES) * LANES
    _multiply(weights, rows, keys, len(keys), width, False)
    for row in range(len(rows)):
        share = splat(1 / softmax(weights, row, (first + row) // group + 1, width, scale, weights))
        for token in range(0, width, LANES):
            store(at(weights, (row, token)), load(at(weights, (row, token))) * share)
    return seen


@kernel(parallel=True)
def _forward(parts: int, scale: float, rows: np.ndarray, keys: np.ndarray, values: np.ndarray, out: np.ndarray) -> None:
    (heads, count, head_dim), group = rows.shape, rows.shape[1] // values.shape[1]
    for share in prange(parts * heads):
        part, head = divmod(np.intp(share), heads)
        weights = np.empty((_BLOCK_ROWS, keys.shape[2]), np.float32)
        for first in range(part * _BLOCK_ROWS, count, parts * _BLOCK_ROWS):
            own = rows[head][first : first + _BLOCK_ROWS]
            seen = _weigh(own, first, group, keys[head], scale, weights)
            _multiply(out[head][first:], weights[: len(own)], values[head], seen, head_dim, False)


@kernel()
def _through_softmax(weights: np.ndarray, errors: np.ndarray, seen: int, scale: float) -> None:
    """`errors` are the weights' gradients, and become the scores'."""
    for row in range(len(errors)):
        total = splat(0)
        for token in range(0, seen, LANES):
            total = total + load(at(weights, (row, token))) * load(at(errors, (row, token)))
        mean = splat(lane_sum(total))
        for token in range(0, seen, LANES):
            error = at(errors, (row, token))
            store(error, (load(error) - mean) * load(at(weights, (row, token))) * splat(scale))


@kernel()
def _add_transposed(sums: np.ndarray, rows: np.ndarray, factors: np.ndarray, seen: int) -> None:
    columns = np.empty(rows.shape[::-1], np.float32)
    for row in range(len(rows)):
        for feature in range(len(columns)):
            columns[feature, row] = rows[row, feature]
    _multiply(sums, columns, factors, len(rows), seen, True)


@kernel(parallel=True)
def _backward(
    parts: int,
    scale: float,
    rows: np.ndarray,
    keys: np.ndarray,
    transposed: np.ndarray,
    gradients: np.ndarray,
    sums: np.ndarray,
    out: np.ndarray,
) -> None:
    """`transposed` are keys and values. Each part adds their gradients to its own `sums`; the rows' go to `out`."""
    (heads, count, head_dim), group = rows.shape, rows.shape[1] // keys.shape[1]
    for share in prange(parts * heads):
        part, head = divmod(np.intp(share), heads)
        weights = np.empty((_BLOCK_ROWS, transposed.shape[3]), np.float32)
        errors = np.empty_like(weights)
        for first in range(part * _BLOCK_ROWS, count, parts * _BLOCK_ROWS):
            own, gradient = rows[head][first : first + _BLOCK_ROWS], gradients[head][first : first + _BLOCK_ROWS]
            seen = _weigh(own, first, group, transposed[0, head], scale, weights)
            _multiply(errors, gradient, transposed[1, head], head_dim, seen, False)
            _through_softmax(weights, errors[: len(own)], seen, scale)
            _multiply(out[head][first:], errors[: len(own)], keys[head], seen, head_dim, False)
            _add_transposed(sums[part, 0, head], own, errors, seen)
            _add_transposed(sums[part, 1, head], gradient, weights, seen)
