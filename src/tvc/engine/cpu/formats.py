"""How weights and inputs are held for a product in each precision.

N output features and K input features, both rounded up to the tile's columns. bfloat16 is held as uint16.
Weights lie in panels of one tile's columns, [N/columns, K/step, columns * step].
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numba import prange, types
from numba.extending import overload

from tvc.engine.cpu.norms import sum_of_squares
from tvc.engine.cpu.simd import LANES, at, kernel, lane_max, load, maximum, splat, store, store_bytes
from tvc.engine.cpu.tiles import TILES

INPUT_TYPES = {"float32": np.float32, "int16": np.int16, "bfloat16": np.uint16, "int8": np.uint8}
BIAS, SCALE, WEIGHT_SUM = range(3)
_INT16_NORM = 32_700


def pack(weight: torch.Tensor, bias: torch.Tensor, precision: str) -> tuple[np.ndarray, np.ndarray]:
    """[N, K] -> (panels; each output's BIAS, SCALE and WEIGHT_SUM, as [3, N])."""
    tile = TILES[INPUT_TYPES[precision]]
    more_outputs, more_inputs = (-size % tile.columns for size in weight.shape)
    weight = F.pad(weight, (0, more_inputs, 0, more_outputs)) if more_outputs or more_inputs else weight
    outputs = F.pad(bias.float()[None], (0, more_outputs, 0, 2))
    if precision == "float32":
        return _exact_panels(weight), outputs.numpy()
    if precision == "int16":
        whole, scales = _to_int16(weight.float().numpy())
        weight, outputs[SCALE] = torch.from_numpy(whole), torch.from_numpy(scales[:, 0])
    elif precision == "int8":
        # AVX2 adds each two neighbours' products in 16 bits, so their sum too must fit a byte.
        weight = weight.float()
        reach = torch.maximum(weight.abs().amax(1), (weight[:, ::2] + weight[:, 1::2]).abs().amax(1))
        outputs[SCALE] = reach.clamp(min=1e-30) / 127
        weight = (weight / outputs[SCALE, :, None]).round().to(torch.int8)
        outputs[WEIGHT_SUM] = weight.sum(1)
    else:
        weight = weight.bfloat16().contiguous().view(torch.uint16)
    words = weight.contiguous().view(torch.int32).unflatten(0, (-1, tile.columns))
    return words.transpose(1, 2).contiguous().view(weight.dtype).numpy(), outputs.numpy()


def _exact_panels(weight: torch.Tensor) -> np.ndarray:
    """In bfloat16 where that loses nothing, and in float32 otherwise."""
    panels = weight.unflatten(0, (-1, LANES))
    narrow = panels.bfloat16()
    if narrow is not panels and not torch.equal(narrow.to(panels.dtype), panels):
        return panels.float().transpose(1, 2).contiguous().numpy()
    paired = narrow.unflatten(1, (2, LANES // 2)).permute(0, 3, 2, 1)  # column i beside column i + 8
    return paired.contiguous().flatten(2).view(torch.uint16).numpy()


def as_input(x: np.ndarray, like: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """In a kernel: (`x` in the type of `like`; scales). A token's integer stands for scales[0] * it + scales[1]."""
    raise NotImplementedError


@overload(as_input)
def _(x, like) -> Callable[..., Any]:  # type: ignore[no-untyped-def]  # Numba wants the lambda's own signature
    if x.dtype == like.dtype:
        return lambda x, like: (x, np.empty((0, 2), np.float32))
    convert = {types.int16: _to_int16, types.uint16: _to_bfloat16, types.uint8: _to_uint8}[like.dtype]
    return lambda x, like: convert(x)


@kernel()
def _to_bfloat16(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    halves = np.empty(x.shape, np.uint16)
    for token in range(len(x)):
        for feature in range(0, x.shape[1], LANES):
            store(at(halves, (token, feature)), load(at(x, (token, feature))))
    return halves, np.empty((0, 2), np.float32)


@kernel(parallel=True)
def _to_int16(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every row gets one norm, so that no product of two overflows int32."""
    whole, scales = np.empty(x.shape, np.int16), np.empty((len(x), 2), np.float32)
    for row in prange(len(x)):
        scales[row, 0], scales[row, 1] = max(np.sqrt(sum_of_squares(x[row])) / _INT16_NORM, 1e-30), 0
        source, target, scale = x[row], whole[row], np.float32(1) / scales[row, 0]
        for feature in range(len(source)):
            target[feature] = np.int32(np.rint(source[feature] * scale))
    return whole, scales


@kernel(parallel=True)
def _to_uint8(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each token's own range in 256 steps."""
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
            value = load(at(x, (token, feature))) * splat(1 / step) + splat(zero + 0.5)
            store_bytes(at(steps, (token, feature)), value)
    return steps, scales
