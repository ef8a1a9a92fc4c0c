"""Choosing a device, and starting the local engine on it."""

from typing import Any

import torch

from tvc.core.errors import InputError
from tvc.engine.feature_store import FeatureStore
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


def has_narrow_instructions() -> bool:
    from llvmlite.binding import get_host_cpu_features

    return all(get_host_cpu_features().get(name) for name in ("avx512bf16", "avx512vnni"))


def settle_dtype(family: Family, device_type: str, name: str) -> str:
    """On a CPU `auto` is bfloat16 where both the checkpoint and the instructions are, and otherwise float32."""
    if name == "int8" and not (device_type == "cpu" and has_narrow_instructions()):
        raise InputError("--dtype int8 needs a CPU with AVX-512's bfloat16 and VNNI instructions; leave it out.")
    if name != "auto" or device_type != "cpu":
        return name
    return "bfloat16" if family.config.dtype == torch.bfloat16 and has_narrow_instructions() else "float32"


def start_engine(family: Family, device: torch.device, options: ModelOptions) -> LocalEngine:
    name, disk = settle_dtype(family, device.type, options.dtype_name), None
    # Kernels are imported here: a CPU machine may lack Triton, and a GPU has no use for Numba's start-up time.
    if device.type == "cuda":
        if name == "auto" and torch.cuda.get_device_capability(device) < (8, 0):
            name = "float16" if family.fits_float16 else "float32"  # such a GPU has no bfloat16
        model = family.load_weights(name)
        kernels = _cuda_kernels(device, model, options.device)
    else:
        from tvc.engine.cpu.kernels import CpuKernels

        # The kernels widen narrow weights, which is exact.
        model = family.load_weights({"float32": "auto", "int8": "bfloat16"}.get(name, name))
        precision = name if name != "float16" and has_narrow_instructions() else "float32"
        kernels = CpuKernels(precision)
        if options.feature_cache == "on":
            disk = FeatureStore(f"{family.checkpoint.identity()} {name} {precision}")
    return LocalEngine(family, model, kernels, options.max_batch, options.cache_tokens, options.speculate == "on", disk)


def _cuda_kernels(device: torch.device, model: Any, asked: str) -> Kernels:
    from tvc.engine.cuda.kernels import CudaKernels

    too_large = model.get_memory_footprint() > 0.85 * torch.cuda.mem_get_info(device)[0]
    spread = asked == "cuda:all" or (asked == "auto" and too_large)
    return CudaKernels(device, model.dtype, torch.cuda.device_count() if spread else 1)
