"""The decoder's operations on a GPU: cuBLAS products, and Triton for the rest."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
import triton

from tvc.engine.cuda.cache import CudaCache
from tvc.engine.cuda.device import CudaDevice
from tvc.engine.cuda.launch import launch
from tvc.engine.cuda.triton_kernels import rms_norm, silu_gate
from tvc.engine.kernels import AttentionShape, Transform, biases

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
            (weight, epsilon), raw, x = self._norm, x.contiguous(), x.new_empty(x.shape)
            launch(
                rms_norm,
                (len(x),),
                raw,
                weight,
                x,
                epsilon,
                len(weight),
                triton.next_power_of_2(len(weight)),
                num_warps=8,
            )
        fused = F.linear(x, self._weight, self._bias)
        if not self._gated:
            return fused
        tokens, width = len(x), fused.shape[1] // 2
        out = fused.new_empty(tokens, width)
        launch(silu_gate, (tokens, triton.cdiv(width, _GATE_BLOCK)), fused, out, width, _GATE_BLOCK)
        return out

    def add_to(self, hidden: torch.Tensor, x: torch.Tensor) -> None:
        hidden.addmm_(x, self._weight.T)
        if self._bias is not None:
            hidden += self._bias


class CudaKernels(CudaDevice):
    has_kernels = True

    def activations(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def projection(self, linears: Sequence[torch.nn.Linear], norm: Any = None, gated: bool = False) -> FusedProjection:
        return FusedProjection(linears, norm, gated, self.device)

    def head_norm(self, weights: torch.Tensor, epsilon: float) -> Transform:
        scales = weights.to(self.device)

        def normalise(qkv: torch.Tensor) -> torch.Tensor:
            heads = qkv[:, : scales.numel()].unflatten(1, scales.shape)
            torch.mul(F.rms_norm(heads, scales.shape[1:], eps=epsilon), scales, out=heads)
            return qkv

        return normalise

    def paged_cache(self, shape: AttentionShape, pages: int) -> CudaCache:
        return CudaCache(shape, pages, self.dtype, self.device)
