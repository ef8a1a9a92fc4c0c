"""Choosing a device, and starting the local engine on it."""

from typing import Any

import torch

from tvc.core.errors import InputError
from tvc.engine.kernels import Kernels
from tvc.engine.local import LocalEngine
from tvc.models.family import Family
from tvc.options import ModelOptions


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name.removesuffix(":all"))
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"Device {name!r} is not there (torch sees {torch.cuda.device_count()} GPUs); use cpu.")
    return torch.device("cuda", device.index or 0) if device.type == "cuda" else device


def default_model(device: torch.device) -> str:
    """On a GPU, the paper's base model, or its small sibling where the weights would leave no room for a cache."""
    if device.type == "cpu":
        return "HuggingFaceTB/SmolVLM-256M-Instruct"
    roomy = torch.cuda.get_device_properties(device).total_memory >= 22 * 2**30
    return "Qwen/Qwen2-VL-7B-Instruct" if roomy else "Qwen/Qwen2-VL-2B-Instruct"


def start_engine(family: Family, device: torch.device, options: ModelOptions) -> LocalEngine:
    name = options.dtype_name
    if name == "auto" and device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        name = "float16" if family.fits_float16 else "float32"  # such a GPU has no bfloat16
    model = family.load_weights(name if name == "auto" else getattr(torch, name))
    kernels = _kernels(device, model, options.device)
    return LocalEngine(family, model, kernels, options.max_batch, options.cache_tokens, options.speculate == "on")


def _kernels(device: torch.device, model: Any, asked: str) -> Kernels:
    # Imported here: a CPU machine may lack Triton, and a GPU has no use for Numba's start-up time.
    if device.type == "cuda":
        from tvc.engine.cuda.kernels import CudaKernels

        too_large = model.get_memory_footprint() > 0.85 * torch.cuda.mem_get_info(device)[0]
        spread = asked == "cuda:all" or (asked == "auto" and too_large)
        return CudaKernels(device, model.dtype, torch.cuda.device_count() if spread else 1)
    from tvc.engine.cpu.kernels import CpuKernels

    return CpuKernels()
