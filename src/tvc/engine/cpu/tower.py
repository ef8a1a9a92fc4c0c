"""What stands in for a vision tower's modules. Each packs its weights at first use, which a job may never reach."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from transformers.activations import GELUTanh

from tvc.engine.cpu.activations import gelu_in_place
from tvc.engine.cpu.norms import layer_norm
from tvc.engine.cpu.products import ADD, GELU, STORE
from tvc.engine.cpu.projections import PackedProjection
from tvc.engine.cpu.simd import LANES
from tvc.engine.cpu.tower_attention import attend_patches

Packer = Callable[[Sequence[torch.nn.Linear]], PackedProjection]


def can_fuse(layer: Any) -> bool:
    shaped = {name for name, _ in layer.named_children()} == {"layer_norm1", "self_attn", "layer_norm2", "mlp"}
    return shaped and type(getattr(layer.mlp, "activation_fn", None)) is GELUTanh and not layer.embed_dim % (2 * LANES)


class FusedLayer(torch.nn.Module):
    """The usual layer, SigLIP's. Its running sum stays in float32, and all else that it writes is of type `between`."""

    def __init__(self, layer: Any, pack: Packer, between: type, threads: int) -> None:
        super().__init__()
        attention, mlp = layer.self_attn, layer.mlp
        groups = ([attention.q_proj, attention.k_proj, attention.v_proj], [attention.out_proj], [mlp.fc1], [mlp.fc2])
        self._projections = cache(lambda: list(map(pack, groups)))
        norms = (layer.layer_norm1, layer.layer_norm2)
        self._norms = [(norm.weight.float().numpy(), norm.bias.float().numpy(), norm.eps) for norm in norms]
        self._heads, self._between, self._threads = attention.num_heads, between, threads

    def forward(self, hidden_states: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        """In place. Tiles are whole, so there is no mask."""
        hidden_states, (qkv, out, up, down) = hidden_states.contiguous(), self._projections()
        x, fused, wide = (
            np.empty((hidden_states.shape[1], each.padded_width), self._between) for each in (out, qkv, up)
        )
        for hidden in hidden_states.numpy():
            layer_norm(hidden, *self._norms[0], x)
            attend_patches(qkv.into(fused, x, STORE), self._heads, x, self._threads)
            out.into(hidden, x, ADD)
            layer_norm(hidden, *self._norms[1], x)
            down.into(hidden, up.into(wide, x, GELU), ADD)
        return hidden_states


class PackedLinear(torch.nn.Module):
    """A `Linear`, at half the memory of float32 weights."""

    weight = torch.empty(0)  # some models ask it for the precision of their inputs

    def __init__(self, linear: torch.nn.Linear, pack: Packer) -> None:
        super().__init__()
        self._projection = cache(partial(pack, [linear]))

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
