"""The usual layer of a vision tower (SigLIP's), fused, in bfloat16 or int8. Its running sum stays in float32.

T patches, D features, d the size of a head.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numba import prange
from transformers.activations import GELUTanh

from tvc.engine.cpu.narrow import ADD, GELU, STORE, UNSCALED, multiply, pack, quantise
from tvc.engine.cpu.simd import (
    DOT_COLUMNS,
    DOT_ROWS,
    LANES,
    at,
    dot_product,
    kernel,
    lane_max,
    lane_sum,
    load,
    maximum,
    rough_exp2,
    splat,
    store,
)
from tvc.engine.kernels import biases


def can_fuse(layer: Any) -> bool:
    shaped = [name for name, _ in layer.named_children()] == ["self_attn", "layer_norm1", "mlp", "layer_norm2"]
    shaped |= [name for name, _ in layer.named_children()] == ["layer_norm1", "self_attn", "layer_norm2", "mlp"]
    return shaped and type(getattr(layer.mlp, "activation_fn", None)) is GELUTanh and not layer.embed_dim % DOT_COLUMNS


class _Linear:
    def __init__(self, linears: Sequence[torch.nn.Linear], int8: bool, threads: int) -> None:
        self._panels, self._columns = pack(
            torch.cat([each.weight for each in linears]), torch.cat(biases(linears)), int8
        )
        self._int8, self._threads = int8, threads

    def __call__(self, x: np.ndarray, then: int, out: np.ndarray | None = None) -> np.ndarray:
        out = np.empty((len(x), self._columns.shape[1]), np.uint16) if out is None else out
        words, scales = quantise(x) if self._int8 else (x.view(np.uint32), UNSCALED)
        multiply(words, scales, self._panels, self._columns, then, out, self._threads)
        return out


class FusedLayer(torch.nn.Module):
    def __init__(self, layer: Any, int8: bool, threads: int) -> None:
        super().__init__()
        attention, self._heads, self._threads = layer.self_attn, layer.self_attn.num_heads, threads
        groups = (
            [attention.q_proj, attention.k_proj, attention.v_proj],
            [attention.out_proj],
            [layer.mlp.fc1],
            [layer.mlp.fc2],
        )
        self._qkv, self._out, self._up, self._down = (_Linear(group, int8, threads) for group in groups)
        norms = (layer.layer_norm1, layer.layer_norm2)
        self._norms = [(norm.weight.float().numpy(), norm.bias.float().numpy(), norm.eps) for norm in norms]

    def forward(self, hidden_states: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        """In place. Tiles are whole, so there is no mask."""
        hidden_states = hidden_states.contiguous()
        for hidden in hidden_states.numpy():
            qkv = self._qkv(_layer_norm(hidden, *self._norms[0]), STORE)
            self._out(_attend(qkv, self._heads, self._threads), ADD, hidden)
            self._down(self._up(_layer_norm(hidden, *self._norms[1]), GELU), ADD, hidden)
        return hidden_states


@kernel(parallel=True)
def _layer_norm(x: np.ndarray, weight: np.ndarray, bias: np.ndarray, epsilon: float) -> np.ndarray:
    out, width = np.empty(x.shape, np.uint16), x.shape[1]
    for token in prange(len(x)):
        total = squares = splat(0)
        for feature in range(0, width, LANES):
            total = total + load(at(x, (token, feature)))
        mean = splat(lane_sum(total) / width)
        for feature in range(0, width, LANES):
            centred = load(at(x, (token, feature))) - mean
            squares = squares + centred * centred
        scale = splat(1 / np.sqrt(lane_sum(squares) / width + epsilon))
        for feature in range(0, width, LANES):
            normal = (load(at(x, (token, feature))) - mean) * scale
            store(at(out, (token, feature)), normal * load(at(weight, (feature,))) + load(at(bias, (feature,))))
    return out


@kernel()
def _softmax(scores: np.ndarray, row: int, tokens: int, scale: float, weights: np.ndarray) -> float:
    """Writes a row's unnormalised weights, and returns their sum."""
    width = scores.shape[1] - LANES
    for column in range(tokens, width):
        scores[row, column] = -np.inf
    peaks = more_peaks = splat(-np.inf)
    for column in range(0, width, DOT_COLUMNS):
        peaks = maximum(peaks, load(at(scores, (row, column))))
        more_peaks = maximum(more_peaks, load(at(scores, (row, column + LANES))))
    peak, total = splat(lane_max(maximum(peaks, more_peaks))), splat(0)
    for column in range(0, width, LANES):
        value = rough_exp2((load(at(scores, (row, column))) - peak) * splat(scale))
        store(at(weights, (row, column)), value)
        total = total + value
    return lane_sum(total)


@kernel()
def _panels_of(qkv: np.ndarray, first: int, head_dim: int) -> tuple[np.ndarray, np.ndarray]:
    """One head's keys as [T/32, d/2, 32] words, and its values as [d/32, T/2, 32] words of two patches each."""
    tokens, width, words = len(qkv), qkv.shape[1] // 3, qkv.view(np.uint32)
    blocks = -(-tokens // DOT_COLUMNS)
    keys = np.zeros((blocks, head_dim // 2, DOT_COLUMNS), np.uint32)
    values = np.zeros((-(-head_dim // DOT_COLUMNS), blocks * LANES, DOT_COLUMNS), np.uint32)
    for token in range(tokens):
        key, block, column = words[token, (width + first) // 2 :], keys[token // DOT_COLUMNS], token % DOT_COLUMNS
        for word in range(head_dim // 2):
            block[word, column] = key[word]
        for start in range(0, head_dim, DOT_COLUMNS):
            value, pair = qkv[token, 2 * width + first + start :], values[start // DOT_COLUMNS, token // 2]
            for feature in range(min(DOT_COLUMNS, head_dim - start)):
                pair[feature] |= np.uint32(value[feature]) << np.uint32(16 * (token % 2))
    return keys, values


@kernel()
def _attend_head(qkv: np.ndarray, first: int, head_dim: int, out: np.ndarray) -> None:
    tokens, words = len(qkv), qkv.view(np.uint32)
    keys, values = _panels_of(qkv, first, head_dim)
    # Rows are a little longer than a power of two, at which they would fight over the same lines of the cache.
    stride, mixed_width = len(keys) * DOT_COLUMNS + LANES, len(values) * DOT_COLUMNS
    scores, weights = np.empty((DOT_ROWS, stride), np.float32), np.empty((DOT_ROWS, stride + LANES), np.uint16)
    mixed, rounded = np.empty((DOT_ROWS, mixed_width), np.float32), np.empty(mixed_width, np.uint16)
    totals, pairs = np.empty(DOT_ROWS, np.float32), weights.view(np.uint32)
    for start in range(0, tokens, DOT_ROWS):
        rows, queries = min(DOT_ROWS, tokens - start), (at(words, (start, first // 2)), words.shape[1])
        for block in range(len(keys)):
            ahead = (at(keys, (block + 1, 0, 0)), DOT_COLUMNS)
            dot_product(
                (at(scores, (0, block * DOT_COLUMNS)), stride),
                queries,
                at(keys, (block, 0, 0)),
                (rows, head_dim // 2),
                ahead,
            )
        for row in range(rows):
            totals[row] = _softmax(scores, row, tokens, np.log2(np.e) / np.sqrt(head_dim), weights)
        for panel in range(len(values)):
            target, ahead = (at(mixed, (0, panel * DOT_COLUMNS)), mixed_width), (at(values, (panel, 8, 0)), DOT_COLUMNS)
            dot_product(
                target, (at(pairs, (0, 0)), pairs.shape[1]), at(values, (panel, 0, 0)), (rows, values.shape[1]), ahead
            )
        for row in range(rows):
            for feature in range(0, mixed_width, LANES):
                store(at(rounded, (feature,)), load(at(mixed, (row, feature))) * splat(1 / totals[row]))
            own = out[start + row, first:]
            for feature in range(head_dim):
                own[feature] = rounded[feature]


@kernel(parallel=True)
def _attend(qkv: np.ndarray, heads: int, threads: int) -> np.ndarray:
    """[T, 3D] -> [T, D]."""
    out, head_dim = np.empty((len(qkv), qkv.shape[1] // 3), np.uint16), qkv.shape[1] // 3 // heads
    for thread in prange(threads):
        for head in range(np.intp(thread), heads, threads):
            _attend_head(qkv, head * head_dim, head_dim, out)
    return out
