"""The decoder's operations on a GPU: cuBLAS products, flash attention for prefill, Triton for the rest."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
import triton
from torch.nn.attention import sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

from tvc.engine.batch import Batch, slots_of
from tvc.engine.cuda.triton_kernels import attend_split, merge_splits, rotate_and_store, silu_gate
from tvc.engine.kernels import Attention, AttentionShape, Projection, biases
from tvc.engine.pages import PAGE_TOKENS
from tvc.models.packed import ATTENTION_BACKENDS

_PROGRAMS_TO_FILL_A_GPU = 1024
_MAX_SPLITS = 16
_GATE_BLOCK = 1024


class FusedProjection:
    def __init__(self, linears: Sequence[torch.nn.Linear], norm: Any, gated: bool, device: torch.device) -> None:
        self._gated = gated
        self._norm = (norm.weight.to(device), norm.variance_epsilon) if norm else None
        self._weight = torch.cat([layer.weight.to(device) for layer in linears])
        has_bias = any(layer.bias is not None for layer in linears)
        self._bias = torch.cat(biases(linears)).to(device) if has_bias else None
        for layer in linears:
            del layer.weight

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if self._norm:
            x = F.rms_norm(x, x.shape[-1:], *self._norm)
        fused = F.linear(x, self._weight, self._bias)
        if not self._gated:
            return fused
        tokens, width = len(x), fused.shape[1] // 2
        out = fused.new_empty(tokens, width)
        silu_gate[tokens, triton.cdiv(width, _GATE_BLOCK)](fused, out, width, _GATE_BLOCK)
        return out


class CudaCache:
    def __init__(self, shape: AttentionShape, pages: int, dtype: torch.dtype, device: torch.device) -> None:
        self._shape = shape
        size = (shape.layers, pages * PAGE_TOKENS, shape.kv_heads, shape.head_dim)
        self._keys, self._values = (torch.empty(size, dtype=dtype, device=device).unbind() for _ in range(2))
        self._dim_block = max(16, triton.next_power_of_2(shape.head_dim))
        # Tiles of 128 half-precision keys need Hopper's shared memory.
        hopper = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9
        self._key_block = (256 if hopper else 128) // dtype.itemsize

    def attention(self, batch: Batch, cos: torch.Tensor, sin: torch.Tensor) -> Attention:
        shape, tokens = self._shape, len(batch.token_ids)
        cos, sin = cos.contiguous(), sin.contiguous()
        singles = sum(stop - start == 1 for start, stop in batch.spans)
        prefills, row = [], singles
        for sequence, (start, stop) in enumerate(batch.spans[singles:], singles):
            prefills.append((slice(row, row + stop - start), self._slots(batch.page_table[sequence], stop)))
            row += stop - start

        def attend_layer(layer: int, fused: torch.Tensor) -> torch.Tensor:
            qkv, keys, values = fused.view(tokens, -1, shape.head_dim), self._keys[layer], self._values[layer]
            rotate_and_store[tokens, shape.heads + shape.kv_heads](
                qkv, cos, sin, batch.slots, keys, values,
                shape.heads, shape.kv_heads, shape.head_dim, self._dim_block, num_warps=1,
            )  # fmt: skip
            out = qkv.new_empty(tokens, shape.heads, shape.head_dim)
            if singles:
                self._decode(qkv, keys, values, batch, out[:singles])
            for rows, slots in prefills:
                out[rows] = self._prefill(qkv[rows, : shape.heads], keys[slots], values[slots])
            return out.view(tokens, -1)

        return attend_layer

    def keys(self, layer: int, pages: torch.Tensor, length: int) -> torch.Tensor:
        return self._keys[layer][self._slots(pages, length)].permute(1, 2, 0)

    @staticmethod
    def _slots(pages: torch.Tensor, length: int) -> torch.Tensor:
        return slots_of(pages, torch.arange(length, device=pages.device))

    def _decode(
        self, qkv: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, batch: Batch, out: torch.Tensor
    ) -> None:
        shape, sequences = self._shape, len(out)
        wanted_splits = triton.cdiv(_PROGRAMS_TO_FILL_A_GPU, sequences * shape.kv_heads)
        splits = min(_MAX_SPLITS, triton.next_power_of_2(wanted_splits))
        partials = out.new_empty(sequences, shape.heads, splits, shape.head_dim, dtype=torch.float32)
        log_sums = out.new_empty(sequences, shape.heads, splits, dtype=torch.float32)
        group_block = max(16, triton.next_power_of_2(shape.heads // shape.kv_heads))
        attend_split[sequences, shape.kv_heads, splits](
            qkv, keys, values, batch.page_table, batch.page_table.stride(0), batch.lengths, partials, log_sums,
            shape.head_dim**-0.5, shape.heads, shape.kv_heads, shape.head_dim, self._dim_block, group_block,
            self._key_block, PAGE_TOKENS, splits,
        )  # fmt: skip
        merge_splits[(sequences * shape.heads,)](partials, log_sums, out, shape.head_dim, self._dim_block, splits)

    def _prefill(self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        group = self._shape.heads // self._shape.kv_heads
        inputs = (queries, keys.repeat_interleave(group, 1), values.repeat_interleave(group, 1))
        query, key, value = (tensor.transpose(0, 1)[None] for tensor in inputs)
        with sdpa_kernel(ATTENTION_BACKENDS):
            out = F.scaled_dot_product_attention(query, key, value, causal_lower_right(len(queries), len(keys)))
        return out[0].transpose(0, 1)


class CudaKernels:
    max_batch = 256
    max_step_tokens = 8192
    # Well under where a GPU's arithmetic starts to count, since each drafted token reads the cache for itself.
    free_rows = 16
    max_draft_rows = 32
    fixed_shape_decode = True

    def __init__(self, device: torch.device, dtype: torch.dtype, gpus: int = 1) -> None:
        self.device, self.dtype, self.gpus = device, dtype, gpus

    def active(self) -> torch.cuda.device:
        """Triton launches on the current GPU. Under its interpreter there is none, and -1 changes nothing."""
        return torch.cuda.device(self.device.index if self.device.type == "cuda" else -1)

    def activations(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def projection(self, linears: Sequence[torch.nn.Linear], norm: Any = None, gated: bool = False) -> FusedProjection:
        return FusedProjection(linears, norm, gated, self.device)

    def head_norm(self, weights: torch.Tensor, epsilon: float) -> Projection:
        scales = weights.to(self.device)

        def normalise(qkv: torch.Tensor) -> torch.Tensor:
            heads = qkv[:, : scales.numel()].unflatten(1, scales.shape)
            torch.mul(F.rms_norm(heads, scales.shape[1:], eps=epsilon), scales, out=heads)
            return qkv

        return normalise

    def adopt(self, modules: torch.nn.Module) -> None:
        modules.to(self.device)

    def paged_cache(self, shape: AttentionShape, pages: int) -> CudaCache:
        return CudaCache(shape, pages, self.dtype, self.device)

    def spare_bytes(self) -> int:
        torch.cuda.empty_cache()
        devices = range(self.gpus) if self.gpus > 1 else [self.device]
        free = self.gpus * min(torch.cuda.mem_get_info(device)[0] for device in devices)
        return int(0.6 * free)  # the rest is for the vision tower's and a prefill's activations
