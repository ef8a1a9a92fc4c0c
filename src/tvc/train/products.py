"""float32 matrix products on a CPU through oneDNN. torch gives them to MKL, which is 10 to 35% slower on AMD."""

from functools import partial
from typing import Any

import torch


def through_onednn(modules: torch.nn.Module) -> None:
    for module in modules.modules():
        if type(module).forward is torch.nn.Linear.forward:
            module.forward = partial(_forward, module)


def product(left: torch.Tensor, right: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """left @ right.T + bias, on any device. No gradient flows through it."""
    if left.is_cpu and left.dtype == torch.float32 and left.numel() and torch.backends.mkldnn.is_available():
        return torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")
    return torch.nn.functional.linear(left, right, bias)


def _forward(layer: Any, inputs: torch.Tensor) -> torch.Tensor:
    rows = _Linear.apply(inputs.reshape(-1, layer.in_features), layer.weight, layer.bias)
    return rows.view(*inputs.shape[:-1], layer.out_features)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        ctx.save_for_backward(inputs, weight)
        return product(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, *received: torch.Tensor) -> Any:
        (inputs, weight), (gradient,), wanted = ctx.saved_tensors, received, ctx.needs_input_grad
        return (
            product(gradient, weight.T) if wanted[0] else None,
            gradient.T @ inputs if wanted[1] else None,  # oneDNN would first copy both, transposed
            gradient.sum(0) if wanted[2] else None,
        )
