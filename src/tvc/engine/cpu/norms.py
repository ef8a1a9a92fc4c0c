"""Each token's features, normalised."""

import numpy as np
from numba import prange

from tvc.engine.cpu.simd import LANES, at, kernel, lane_sum, load, splat, store


@kernel(any_order=True)
def sum_of_squares(row: np.ndarray) -> float:
    total = 0.0
    for feature in range(len(row)):
        total += row[feature] * row[feature]
    return total


@kernel()
def rms_norm(x: np.ndarray, weight: np.ndarray, epsilon: float) -> np.ndarray:
    tokens, width = x.shape
    out = np.empty_like(x)
    for token in range(tokens):
        scale = np.float32(1 / np.sqrt(sum_of_squares(x[token]) / width + epsilon))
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


@kernel(parallel=True)
def layer_norm(x: np.ndarray, weight: np.ndarray, bias: np.ndarray, epsilon: float, out: np.ndarray) -> None:
    width = x.shape[1]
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
