"""Launching a Triton kernel."""

from typing import Any

import torch


def is_hopper(device: torch.device) -> bool:
    """AMD's cards have a generation 9 too."""
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device)[0] == 9


def launch(kernel: Any, grid: tuple[int, ...], *inputs: Any, **settings: Any) -> None:
    kernel[grid](*inputs, **settings)
