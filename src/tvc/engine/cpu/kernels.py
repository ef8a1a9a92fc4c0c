"""The decoder's operations on a CPU."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numba
import numpy as np
import psutil
import torch
from transformers.activations import GELUTanh

from tvc.engine.batch import Batch
from tvc.engine.cpu.attention import BLOCK_ROWS, attend, rotate_and_store
from tvc.engine.cpu.norms import norm_heads
from tvc.engine.cpu.projections import PackedProjection, Slabs, aligned_bytes
from tvc.engine.cpu.simd import LANES
from tvc.engine.cpu.tower import FusedLayer, InPlaceGelu, PackedLinear, can_fuse
from tvc.engine.kernels import Attention, AttentionShape, Transform
from tvc.engine.pages import PAGE_TOKENS

assert PAGE_TOKENS == LANES, "a page of keys is one vector wide"


class CpuCache:
    def __init__(self, shape: AttentionShape, pages: int, threads: int) -> None:
        self._shape, self._threads = shape, threads
        # Page after page, so that a nearly empty cache touches few of the system's huge pages.
        value_width = -(-shape.head_dim // LANES) * LANES
        size = (pages, shape.layers, shape.kv_heads, shape.head_dim + value_width, LANES)
        self._pages = aligned_bytes(4 * math.prod(size)).view(np.float32).reshape(size)
        keys, values = np.split(self._pages.transpose(1, 2, 0, 3, 4), [shape.head_dim], 3)
        self._keys, self._values = list(keys), list(values.reshape(*values.shape[:3], LANES, -1, copy=False))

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

    def copy_pages(self, sources: torch.Tensor, targets: torch.Tensor) -> None:
        self._pages[targets.numpy()] = self._pages[sources.numpy()]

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

    def __init__(self, precision: str = "float32", int8_tower: bool = False) -> None:
        """`precision` of the products: float32, int16 or bfloat16."""
        self.precision, self._slabs = precision, Slabs()
        self.tower_precision = "int8" if int8_tower else precision
        wanted = torch.get_num_threads()
        self.threads = min(wanted, numba.get_num_threads())
        torch.set_num_threads(wanted)  # Numba's pool, as it started, gave their shared OpenMP every core

    @contextmanager
    def active(self) -> Iterator[None]:
        # Numba and torch share OpenMP's threads, which are started anew whenever their number changes.
        before = numba.get_num_threads()
        numba.set_num_threads(self.threads)
        try:
            yield
        finally:
            numba.set_num_threads(before)

    def activations(self, tensor: torch.Tensor) -> np.ndarray:
        return tensor.numpy()

    def projection(
        self, linears: Sequence[torch.nn.Linear], norm: Any = None, gated: bool = False, precision: str = ""
    ) -> PackedProjection:
        return PackedProjection(linears, norm, gated, precision or self.precision, self.threads, self._slabs)

    def head_norm(self, weights: torch.Tensor, epsilon: float) -> Transform:
        scales = weights.float().numpy()
        return lambda qkv: norm_heads(qkv, scales, epsilon)

    def adopt(self, modules: torch.nn.Module) -> None:
        pack = partial(self.projection, precision=self.tower_precision)
        between = np.uint16 if self.precision == "bfloat16" else np.float32
        for name, module in list(modules.named_modules()):
            if can_fuse(module):
                modules.set_submodule(name, FusedLayer(module, pack, between, self.threads))
        for name, module in list(modules.named_modules()):
            if type(module) is torch.nn.Linear:
                modules.set_submodule(name, PackedLinear(module, self.projection))
            elif type(module) is GELUTanh:
                modules.set_submodule(name, InPlaceGelu())
        modules.float()

    def paged_cache(self, shape: AttentionShape, pages: int) -> CpuCache:
        return CpuCache(shape, pages, self.threads)

    def spare_bytes(self, config: Any) -> int:
        return psutil.virtual_memory().available // 2
