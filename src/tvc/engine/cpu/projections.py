"""Linear layers whose weights are packed for the CPU's kernels."""

import ctypes
import mmap
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from tvc.engine.cpu.formats import INPUT_TYPES, pack
from tvc.engine.cpu.norms import rms_norm
from tvc.engine.cpu.products import ADD, GATED, STORE, multiply
from tvc.engine.cpu.simd import LANES
from tvc.engine.cpu.tiles import TILES
from tvc.engine.kernels import biases

_SLAB_BYTES = 64 * 2**20


def aligned_bytes(count: int) -> np.ndarray:
    spacious = np.empty(count + mmap.PAGESIZE, np.uint8)
    return spacious[-spacious.ctypes.data % mmap.PAGESIZE :][:count]


class Slabs:
    """NumPy asks for huge pages, but only for a large array. Small matrices that share one are read faster."""

    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)

    def hold(self, array: np.ndarray) -> np.ndarray:
        if array.nbytes > len(self._free):
            self._free = aligned_bytes(max(array.nbytes, _SLAB_BYTES))
        held, self._free = self._free[: array.nbytes].view(array.dtype), self._free[array.nbytes :]
        held[:] = array.ravel()
        return held.reshape(array.shape)


class PackedProjection:
    """It rounds its input to its precision in decoding too, so that a token's result does not depend on its pass."""

    def __init__(
        self, linears: Sequence[torch.nn.Linear], norm: Any, gated: bool, precision: str, threads: int, slabs: Slabs
    ) -> None:
        self._then, self._threads = GATED if gated else STORE, threads
        self._norm = (norm.weight.float().numpy(), norm.variance_epsilon) if norm else None
        self._like = np.empty(0, INPUT_TYPES[precision])
        bias = _fuse([bias[:, None] for bias in biases(linears)], gated).flatten()
        panels, self._outputs = pack(_fuse([layer.weight for layer in linears], gated), bias, precision)
        self._panels, self._depth = slabs.hold(panels), panels.shape[1] * TILES[self._like.dtype.type].step
        self._width = linears[0].out_features if gated else sum(layer.out_features for layer in linears)
        self.padded_width = self._outputs.shape[1] // (2 if gated else 1)
        for layer in linears:
            _discard_weight(layer)

    def into(self, out: np.ndarray, x: np.ndarray, then: int) -> np.ndarray:
        """`out` has the padded width."""
        if self._norm:
            x = rms_norm(x, *self._norm)
        if missing := self._depth - x.shape[1]:
            x = np.pad(x, ((0, 0), (0, missing)))
        multiply(x, self._like, self._panels, self._outputs, then, out, self._threads)
        return out

    def __call__(self, x: np.ndarray) -> np.ndarray:
        out = self.into(np.empty((len(x), self.padded_width), np.float32), x, self._then)
        return out if self.padded_width == self._width else out[:, : self._width].copy()

    def add_to(self, hidden: np.ndarray, x: np.ndarray) -> None:
        if self.padded_width == self._width:
            self.into(hidden, x, ADD)
        else:
            hidden += self(x)


def _fuse(matrices: list[torch.Tensor], gated: bool) -> torch.Tensor:
    if not gated:
        return torch.cat(matrices) if len(matrices) > 1 else matrices[0]
    missing = -len(matrices[0]) % LANES
    matrices = [F.pad(matrix, (0, 0, 0, missing)) for matrix in matrices] if missing else matrices
    return torch.stack([matrix.unflatten(0, (-1, LANES)) for matrix in matrices], 1).flatten(0, 2)


def _discard_weight(layer: torch.nn.Linear) -> None:
    """Give a packed weight's memory back. It lies in a mapped file, which would keep it resident."""
    weight = layer.weight
    del layer.weight
    start = -(-weight.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    length = (weight.data_ptr() + weight.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if sys.platform == "linux" and length > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)
