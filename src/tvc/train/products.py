"""float32 matrix products on a CPU: by the faster library, and with no copy of a weight's gradient."""

from functools import partial
from typing import Any

import torch

# torch's own choice is MKL. On AMD that leaves AVX-512 unused, but with AVX2 alone it is a tenth faster than oneDNN.
_PREFERS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def speed_up_linears(modules: torch.nn.Module) -> None:
    for module in modules.modules():
        if type(module).forward is torch.nn.Linear.forward:
            module.forward = partial(_forward, module)


def product(left: torch.Tensor, right: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """left @ right.T + bias, on any device. No gradient flows through it."""
    if _PREFERS_ONEDNN and left.is_cpu and left.dtype == torch.float32 and left.numel():
        return torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")
    return torch.nn.functional.linear(left, right, bias)


def _forward(layer: Any, inputs: torch.Tensor) -> torch.Tensor:
    rows = _Linear.apply(inputs.reshape(-1, layer.in_features), layer.weight, layer.bias)
    return rows.view(*inputs.shape[:-1], layer.out_features)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        ctx.save_for_backward(inputs)
        ctx.weight = weight
        return product(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, *received: torch.Tensor) -> Any:
        (inputs,), weight, (gradient,), wanted = ctx.saved_tensors, ctx.weight, received, ctx.needs_input_grad
        if wanted[1]:
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
            weight.grad.addmm_(gradient.T, inputs)
        return (product(gradient, weight.T) if wanted[0] else None, None, gradient.sum(0) if wanted[2] else None)
