"""Cross-entropy a few rows at a time: whole logits for 8,000 tokens and 150,000 words would take 5 GB, thrice."""

from typing import Any

import torch

from tvc.models.language import soft_capped
from tvc.train.products import product

_LOGITS_AT_ONCE = {"cpu": 2**24, "cuda": 2**27}


def token_losses(
    states: torch.Tensor, head: torch.Tensor, targets: torch.Tensor, cap: float | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """(the sum, through which gradients flow; each token's own) for [N, D] states and a [V, D] output matrix."""
    return _ChunkedLoss.apply(states, head, targets, cap, torch.is_grad_enabled())


class _ChunkedLoss(torch.autograd.Function):
    """The gradients are formed while a chunk's logits are at hand, so that nothing is computed twice."""

    @staticmethod
    def forward(
        ctx: Any, states: torch.Tensor, head: torch.Tensor, targets: torch.Tensor, cap: float | None, learning: bool
    ) -> Any:
        device = states.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else head.dtype
        losses = states.new_empty(len(states), dtype=torch.float32)
        states_grad = torch.empty_like(states) if learning else None
        head_grad = torch.zeros_like(head, dtype=torch.float32) if learning and head.requires_grad else None
        states, head = states.to(dtype), head.to(dtype)
        step = max(1, _LOGITS_AT_ONCE[device] // len(head))
        for start in range(0, len(states), step):
            rows = slice(start, start + step)
            logits = soft_capped(product(states[rows], head), cap)
            log_probabilities = logits.log_softmax(-1, dtype=torch.float32)
            chosen = (torch.arange(len(log_probabilities), device=states.device), targets[rows])
            losses[rows] = -log_probabilities[chosen]
            if states_grad is not None:
                errors = log_probabilities.clamp_(min=-60).exp_()  # lower would be slow subnormals, and nothing
                errors[chosen] -= 1
                errors = (errors * (1 - (logits / cap) ** 2) if cap else errors).to(dtype)
                states_grad[rows] = product(errors, head.T)
                if head_grad is not None and dtype == torch.float32:
                    head_grad.addmm_(errors.T, states[rows])
                elif head_grad is not None:
                    head_grad += errors.T @ states[rows]
        ctx.gradients = (states_grad, head_grad)
        ctx.mark_non_differentiable(losses)
        return losses.sum(), losses

    @staticmethod
    def backward(ctx: Any, *received: torch.Tensor) -> Any:
        gradients = vars(ctx).pop("gradients")
        return *(None if gradient is None else gradient.mul_(received[0]) for gradient in gradients), None, None, None
