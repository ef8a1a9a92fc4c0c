"""The few operations in which devices differ."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from tvc.engine.batch import Batch

# [T, features] in the device's own array type. On a CPU that is NumPy's, whose calls cost less than torch's.
Activations = Any
Transform = Callable[[Activations], Activations]
# (layer, fused QKV) -> attention output. It rotates queries and keys in place, and caches keys and values.
Attention = Callable[[int, Activations], Activations]


@dataclass(frozen=True)
class AttentionShape:
    layers: int  # those that attend
    heads: int
    kv_heads: int
    head_dim: int


class Projection(Protocol):
    def __call__(self, x: Activations) -> Activations: ...

    def add_to(self, hidden: Activations, x: Activations) -> None:
        """hidden += self(x), for one with no norm and no gate."""


class KeyCache(Protocol):
    def keys(self, layer: int, pages: torch.Tensor, length: int) -> torch.Tensor:
        """A copy of one sequence's keys: [kv_heads, head_dim, length]."""

    def copy_pages(self, sources: torch.Tensor, targets: torch.Tensor) -> None:
        """All are read before any is written."""


class PagedCache(KeyCache, Protocol):
    def attention(self, batch: Batch, cos: torch.Tensor, sin: torch.Tensor) -> Attention:
        """Prepare once what all layers of a pass share. `cos` and `sin` are [T, head_dim / 2]."""


class Kernels(Protocol):
    device: torch.device
    dtype: torch.dtype  # of activations and of the cache
    has_kernels: bool  # for the fused decoder; without them only `active`, `adopt` and `spare_bytes` are called
    gpus: int  # over which the language model is spread
    max_batch: int
    max_step_tokens: int
    free_rows: int  # a pass costs as much as the arithmetic of so many tokens before it computes any
    max_proposal_rows: int  # proposals fill a pass up to so many tokens
    fixed_shape_decode: bool  # whether decoding runs as captured graphs

    def active(self) -> AbstractContextManager[object]:
        """Directs the calling thread's work to this device."""

    def activations(self, tensor: torch.Tensor) -> Activations: ...

    def projection(self, linears: Sequence[torch.nn.Linear], norm: Any = None, gated: bool = False) -> Projection:
        """Fuse an optional RMS norm and `linears`, taking over their weights.

        The outputs stand side by side or, if `gated`, give silu(first) * second.
        """

    def head_norm(self, weights: torch.Tensor, epsilon: float) -> Transform:
        """RMS norm, in place, of the first heads of a fused QKV. `weights` are [those heads, head_dim]."""

    def adopt(self, modules: torch.nn.Module) -> None:
        """Make stock modules (the vision tower) run on this device."""

    def paged_cache(self, shape: AttentionShape, pages: int) -> PagedCache: ...

    def spare_bytes(self, config: Any) -> int:
        """The memory that the KV cache may take, once the weights of a model with this `config` are in place."""


def biases(linears: Sequence[torch.nn.Linear]) -> list[torch.Tensor]:
    """Each layer's bias, with zeros where it has none."""
    return [layer.weight.new_zeros(layer.out_features) if layer.bias is None else layer.bias for layer in linears]
