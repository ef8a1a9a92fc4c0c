"""Attention among all the patches of a tile, in float32 or bfloat16.

T patches, D features, d the size of a head.
"""

import numpy as np
from numba import prange

from tvc.engine.cpu.activations import softmax
from tvc.engine.cpu.simd import LANES, at, claim, kernel, load, splat, store
from tvc.engine.cpu.tiles import tile_product, tile_shape

_CLAIMED_ROWS = 192  # the queries of one head that a thread takes at a time
_PREFETCH_STEPS = 16


@kernel()
def _pack_head(qkv: np.ndarray, first: int, keys: np.ndarray, values: np.ndarray) -> None:
    """One head's keys as panels of patches, and its values as panels of features."""
    (_, columns, step), width, head_dim = tile_shape(qkv), qkv.shape[1] // 3, keys.shape[1] * keys.shape[3]
    keys[-1], values[:] = 0, 0
    for token in range(len(qkv)):
        key, panel = qkv[token, width + first :], keys[token // columns]
        for word in range(head_dim // step):
            for part in range(step):
                panel[word, token % columns, part] = key[word * step + part]
        for start in range(0, head_dim, columns):
            value, row = qkv[token, 2 * width + first + start :], values[start // columns, token // step]
            for feature in range(min(columns, head_dim - start)):
                row[feature, token % step] = value[feature]


@kernel()
def _attend_rows(
    qkv: np.ndarray, first: int, keys: np.ndarray, values: np.ndarray, begin: int, end: int, out: np.ndarray
) -> None:
    tile_rows, columns, step = tile_shape(qkv)
    head_dim, width, mixed_width = keys.shape[1] * step, len(keys) * columns, len(values) * columns
    # Rows are a little longer than a power of two, at which they would fight over the same lines of the cache.
    stride, panel_stride = width + columns, columns * step
    scores, weights = np.empty((tile_rows, stride), np.float32), np.empty((tile_rows, stride), qkv.dtype)
    mixed, rounded = np.empty((tile_rows, mixed_width), np.float32), np.empty(mixed_width, qkv.dtype)
    totals = np.empty(tile_rows, np.float32)
    for start in range(begin, end, tile_rows):
        rows = min(tile_rows, end - start)
        for panel in range(len(keys)):
            tile_product(
                (at(scores, (0, panel * columns)), stride),
                (at(qkv, (start, first)), qkv.shape[1]),
                (at(keys, (panel, 0, 0, 0)), panel_stride),
                (rows, head_dim),
                False,
                (at(keys, (panel + 1, 0, 0, 0)), panel_stride),
            )
        for row in range(rows):
            totals[row] = softmax(scores, row, len(qkv), width, head_dim**-0.5, weights)
        for panel in range(len(values)):
            tile_product(
                (at(mixed, (0, panel * columns)), mixed_width),
                (at(weights, (0, 0)), stride),
                (at(values, (panel, 0, 0, 0)), panel_stride),
                (rows, width),
                False,
                (at(values, (panel, _PREFETCH_STEPS, 0, 0)), panel_stride),
            )
        for row in range(rows):
            for feature in range(0, mixed_width, LANES):
                store(at(rounded, (feature,)), load(at(mixed, (row, feature))) * splat(1 / totals[row]))
            own = out[start + row, first:]
            for feature in range(head_dim):
                own[feature] = rounded[feature]


@kernel(parallel=True)
def attend_patches(qkv: np.ndarray, heads: int, out: np.ndarray, threads: int) -> None:
    """[T, 3D] -> [T, D]."""
    (_, columns, step), (tokens, width) = tile_shape(qkv), out.shape
    head_dim, panels, parts = width // heads, -(-tokens // columns), -(-tokens // _CLAIMED_ROWS)
    keys = np.empty((heads, panels, head_dim // step, columns, step), qkv.dtype)
    values = np.empty((heads, -(-head_dim // columns), panels * columns // step, columns, step), qkv.dtype)
    for each in prange(heads):
        _pack_head(qkv, np.intp(each) * head_dim, keys[each], values[each])
    taken = np.empty(1, np.intp)
    taken[0] = 0
    for _thread in prange(threads):
        while True:
            head, part = divmod(claim(at(taken, (0,))), parts)
            if head >= heads:
                break
            begin, end = part * _CLAIMED_ROWS, min(tokens, (part + 1) * _CLAIMED_ROWS)
            _attend_rows(qkv, head * head_dim, keys[head], values[head], begin, end, out)
