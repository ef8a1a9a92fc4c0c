"""Launching a Triton kernel."""

from functools import cache
from typing import Any

import torch


@cache
def generation(device: torch.device) -> int:
    """NVIDIA's: 9 is Hopper. An AMD card, and Triton's interpreter on a CPU, are 0."""
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" and not torch.version.hip else 0


def launch(kernel: Any, grid: tuple[int, ...], *inputs: Any, **settings: Any) -> None:
    early = generation(inputs[0].device) >= 9
    kernel[grid](*inputs, EARLY=early, **settings, **({"launch_pdl": True} if early else {}))
