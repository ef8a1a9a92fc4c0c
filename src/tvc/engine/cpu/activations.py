"""GELU, SiLU and softmax."""

from typing import Any

import numpy as np
from numba import prange

from tvc.engine.cpu.simd import LANES, at, exp2, kernel, lane_max, lane_sum, load, maximum, splat, store

_LOG2_E = np.log2(np.e)


@kernel()
def _times_sigmoid(x: Any, exponent: Any, out: np.ndarray) -> Any:
    """x / (1 + 2^-exponent)."""
    return x / (splat(1) + exp2(splat(0) - maximum(splat(-126), exponent), out))


@kernel()
def gelu(x: Any, out: np.ndarray) -> Any:
    """The tanh form, of a vector that is meant for `out`. (1 + tanh(u)) / 2 is the sigmoid of 2u."""
    slope = 2 * np.sqrt(2 / np.pi) * _LOG2_E
    return _times_sigmoid(x, x * (splat(slope) + splat(0.044715 * slope) * x * x), out)


@kernel()
def silu(x: Any, out: np.ndarray) -> Any:
    return _times_sigmoid(x, x * splat(_LOG2_E), out)


@kernel(parallel=True)
def gelu_in_place(vectors: np.ndarray) -> None:
    """Of [any, 16]."""
    for row in prange(len(vectors)):
        store(at(vectors, (row, 0)), gelu(load(at(vectors, (row, 0))), vectors))


@kernel()
def softmax(scores: np.ndarray, row: int, visible: int, width: int, scale: float, weights: np.ndarray) -> float:
    """Writes a row's unnormalised weights, zero from `visible` to `width`, and returns their sum."""
    for column in range(visible, width):
        scores[row, column] = -np.inf
    peaks = more_peaks = load(at(scores, (row, width - LANES)))  # two, so that neither waits for the other
    for column in range(0, width - LANES, 2 * LANES):
        peaks = maximum(peaks, load(at(scores, (row, column))))
        more_peaks = maximum(more_peaks, load(at(scores, (row, column + LANES))))
    peak, total = splat(lane_max(maximum(peaks, more_peaks))), splat(0)
    for column in range(0, width, LANES):
        value = exp2((load(at(scores, (row, column))) - peak) * splat(scale * _LOG2_E), weights)
        store(at(weights, (row, column)), value)
        total = total + value
    return lane_sum(total)
