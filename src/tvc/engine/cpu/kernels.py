"""The decoder's operations on a CPU."""

import ctypes
import mmap
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import numba
import numpy as np
import psutil
import torch
import torch.nn.functional as F
from transformers.activations import GELUTanh

from tvc.engine.batch import Batch
from tvc.engine.cpu import narrow
from tvc.engine.cpu.attention import BLOCK_ROWS, attend, rotate_and_store
from tvc.engine.cpu.linear import NO_STEPS, gelu_in_place, multiply, norm_heads, pack, pack_int16, rms_norm, to_int16
from tvc.engine.cpu.simd import DOT_COLUMNS, LANES
from tvc.engine.cpu.tower import FusedLayer, can_fuse
from tvc.engine.kernels import Attention, AttentionShape, Transform, biases
from tvc.engine.pages import PAGE_TOKENS

assert PAGE_TOKENS == LANES, "a page of keys is one vector wide"


_SLAB_BYTES = 64 * 2**20


class Slabs:
    """NumPy asks for huge pages, but only for a large array. Small matrices that share one are read faster."""

    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)

    def hold(self, array: np.ndarray) -> np.ndarray:
        if array.nbytes > len(self._free):
            slab = np.empty(max(array.nbytes + mmap.PAGESIZE, _SLAB_BYTES), np.uint8)
            self._free = slab[-slab.ctypes.data % mmap.PAGESIZE :]
        held, self._free = self._free[: array.nbytes].view(array.dtype), self._free[array.nbytes :]
        held[:] = array.ravel()
        return held.reshape(array.shape)


class PackedProjection:
    def __init__(self, linears: Sequence[torch.nn.Linear], norm: Any, gated: bool, threads: int, slabs: Slabs) -> None:
        self._gated, self._threads = gated, threads
        self._norm = (norm.weight.float().numpy(), norm.variance_epsilon) if norm else None
        self._width = linears[0].out_features if gated else sum(layer.out_features for layer in linears)
        self._padded_width = -(-self._width // LANES) * LANES
        bias = self._fuse([bias[:, None] for bias in biases(linears)]).flatten().float()
        panels, self._bias = self._pack(self._fuse([layer.weight for layer in linears]), bias)
        self._panels = slabs.hold(panels)
        for layer in linears:
            _discard_weight(layer)

    def _pack(self, weight: torch.Tensor, bias: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
        return pack(weight), bias.numpy()

    def _multiply(self, x: np.ndarray, out: np.ndarray) -> None:
        multiply(x, self._panels, NO_STEPS, self._bias, self._gated, out, self._threads)

    def _fuse(self, matrices: list[torch.Tensor]) -> torch.Tensor:
        def padded(matrix: torch.Tensor) -> torch.Tensor:
            return F.pad(matrix, (0, 0, 0, -len(matrix) % LANES)) if len(matrix) % LANES else matrix

        if self._gated:  # panels of gate and up take turns
            return torch.stack([padded(matrix).unflatten(0, (-1, LANES)) for matrix in matrices], 1).flatten(0, 2)
        return padded(torch.cat(matrices) if len(matrices) > 1 else matrices[0])

    def __call__(self, x: np.ndarray) -> np.ndarray:
        if self._norm:
            x = rms_norm(x, *self._norm)
        out = np.empty((len(x), self._padded_width), np.float32)
        self._multiply(x, out)
        return out if self._padded_width == self._width else out[:, : self._width].copy()

    def add_to(self, hidden: np.ndarray, x: np.ndarray) -> None:
        hidden += self(x)


class Bfloat16Projection(PackedProjection):
    """Rounds its input to bfloat16, in decoding too, so that a token's result does not depend on its pass."""

    def _pack(self, weight: torch.Tensor, bias: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
        self._padded_width = self._padded_width if self._gated else narrow.padded(self._width)
        return narrow.pack(weight, bias)

    def _multiply(self, x: np.ndarray, out: np.ndarray) -> None:
        if missing := -x.shape[1] % DOT_COLUMNS:
            x = np.pad(x, ((0, 0), (0, missing)))
        narrow.project(x, self._panels, self._bias, narrow.GATED if self._gated else narrow.STORE, out, self._threads)


class Int16Projection(PackedProjection):
    """For a CPU without narrower instructions: AVX2 multiplies these half as fast again as floats."""

    def _pack(self, weight: torch.Tensor, bias: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
        panels, self._steps = pack_int16(weight)
        return panels, bias.numpy()

    def _multiply(self, x: np.ndarray, out: np.ndarray) -> None:
        words, steps = to_int16(x)
        multiply(words, self._panels, (steps, self._steps), self._bias, self._gated, out, self._threads)


_PROJECTIONS = {
    "float32": PackedProjection,
    "int16": Int16Projection,
    "bfloat16": Bfloat16Projection,
    "int8": Bfloat16Projection,
}


def _discard_weight(layer: torch.nn.Linear) -> None:
    """Give a packed weight's memory back. It lies in a mapped file, which would keep it resident."""
    weight = layer.weight
    del layer.weight
    start = -(-weight.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    length = (weight.data_ptr() + weight.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if sys.platform == "linux" and length > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)


class PackedLinear(torch.nn.Module):
    """Stands in for a stock `Linear`, at half the memory of float32 weights. A text-only job never packs it."""

    weight = torch.empty(0)  # some models ask it for the precision of their inputs

    def __init__(self, pack_later: Callable[[], PackedProjection]) -> None:
        super().__init__()
        self._projection = cache(pack_later)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows = x.reshape(-1, x.shape[-1]).contiguous().numpy()
        return torch.from_numpy(self._projection()(rows)).unflatten(0, x.shape[:-1])


class InPlaceGelu(GELUTanh):
    """An activation's input is a product that nothing else reads."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if input.numel() % LANES or not input.is_contiguous():
            return super().forward(input)
        gelu_in_place(input.view(-1, LANES).numpy())
        return input


class CpuCache:
    def __init__(self, shape: AttentionShape, pages: int, threads: int) -> None:
        self._shape, self._threads = shape, threads
        # Allocated by torch: NumPy asks for huge pages, which would make a nearly empty cache resident.
        leading = (shape.kv_heads, pages)
        value_width = -(-shape.head_dim // LANES) * LANES
        self._keys = [torch.empty(*leading, shape.head_dim, LANES).numpy() for _ in range(shape.layers)]
        self._values = [torch.empty(*leading, LANES, value_width).numpy() for _ in range(shape.layers)]

    def attention(self, batch: Batch, cos: torch.Tensor, sin: torch.Tensor) -> Attention:
        shape, tokens = self._shape, len(batch.token_ids)
        rotation = (cos.contiguous().numpy(), sin.contiguous().numpy())
        slots, page_table, blocks = batch.slots.numpy(), batch.page_table.numpy(), self._blocks(batch)

        def attend_layer(layer: int, fused: np.ndarray) -> np.ndarray:
            qkv, keys, values = (
                fused.reshape(tokens, -1, shape.head_dim),
                self._keys[layer],
                self._values[layer],
            )
            rotate_and_store(qkv, *rotation, slots, keys, values)
            out = np.empty((tokens, shape.heads, shape.head_dim), np.float32)
            attend(qkv, keys, values, page_table, blocks, out, self._threads)
            return out.reshape(tokens, -1)

        return attend_layer

    def keys(self, layer: int, pages: torch.Tensor, length: int) -> torch.Tensor:
        return torch.from_numpy(self._keys[layer]).transpose(1, 2)[:, :, pages].flatten(2)[..., :length]

    def _blocks(self, batch: Batch) -> np.ndarray:
        blocks, first_token = [], 0
        for sequence, (start, stop) in enumerate(batch.spans):
            rows = (stop - start) * (self._shape.heads // self._shape.kv_heads)
            for first_row in range(0, rows, BLOCK_ROWS):
                blocks.append((sequence, first_token, start, first_row, min(BLOCK_ROWS, rows - first_row)))
            first_token += stop - start
        # Threads take blocks in turn, so in order of cost each gets an even share.
        return np.array(sorted(blocks, key=lambda block: (block[2] + 1) * block[4]), np.int64)


class CpuKernels:
    device = torch.device("cpu")
    dtype = torch.float32
    has_kernels = True
    gpus = 0
    max_batch = 32
    max_step_tokens = 512
    free_rows = 6
    max_proposal_rows = 512
    fixed_shape_decode = False

    def __init__(self, precision: str = "float32") -> None:
        """`precision` of the products: float32, int16, bfloat16, or int8 in the vision tower and bfloat16 elsewhere."""
        self.precision, self._slabs = precision, Slabs()
        wanted = torch.get_num_threads()
        self._threads = min(wanted, numba.get_num_threads())
        torch.set_num_threads(wanted)  # Numba's pool, as it started, gave their shared OpenMP every core

    @contextmanager
    def active(self) -> Iterator[None]:
        # Numba and torch share OpenMP's threads, which are started anew whenever their number changes.
        before = numba.get_num_threads()
        numba.set_num_threads(self._threads)
        try:
            yield
        finally:
            numba.set_num_threads(before)

    def activations(self, tensor: torch.Tensor) -> np.ndarray:
        return tensor.numpy()

    def projection(self, linears: Sequence[torch.nn.Linear], norm: Any = None, gated: bool = False) -> PackedProjection:
        return _PROJECTIONS[self.precision](linears, norm, gated, self._threads, self._slabs)

    def head_norm(self, weights: torch.Tensor, epsilon: float) -> Transform:
        scales = weights.float().numpy()
        return lambda qkv: norm_heads(qkv, scales, epsilon)

    def adopt(self, modules: torch.nn.Module) -> None:
        for name, module in list(modules.named_modules()) if self.precision in ("bfloat16", "int8") else ():
            if can_fuse(module):
                modules.set_submodule(name, FusedLayer(module, self.precision == "int8", self._threads))
                for linear in (each for each in module.modules() if type(each) is torch.nn.Linear):
                    _discard_weight(linear)
        for name, module in list(modules.named_modules()):
            if type(module) is torch.nn.Linear:
                modules.set_submodule(name, PackedLinear(partial(self.projection, [module])))
            elif type(module) is GELUTanh:
                modules.set_submodule(name, InPlaceGelu())
        modules.float()

    def paged_cache(self, shape: AttentionShape, pages: int) -> CpuCache:
        return CpuCache(shape, pages, self._threads)

    def spare_bytes(self, config: Any) -> int:
        return psutil.virtual_memory().available // 2
