"""Choosing a device, and the model and the precision that suit it."""

import torch

from tvc.core.errors import InputError
from tvc.engine.cpu.host import has_byte_products, has_narrow_instructions
from tvc.models.family import Family


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name.removesuffix(":all"))
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"Device {name!r} is not there (torch sees {torch.cuda.device_count()} GPUs); use cpu.")
    return torch.device("cuda", device.index or 0) if device.type == "cuda" else device


def default_models(device: torch.device) -> list[str]:
    """The best first. On a GPU, the paper's base model if it leaves room for a cache, and then its small sibling."""
    if device.type == "cpu":
        return ["HuggingFaceTB/SmolVLM-256M-Instruct"]
    roomy = torch.cuda.get_device_properties(device).total_memory >= 22 * 2**30
    return ["Qwen/Qwen2-VL-7B-Instruct"] * roomy + ["Qwen/Qwen2-VL-2B-Instruct"]


def is_old_gpu(device: torch.device) -> bool:
    """One from before bfloat16, on which our prefill would also crawl."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)


def settle_dtype(family: Family, device_type: str, name: str) -> str:
    """On a CPU `auto` is bfloat16 where both the checkpoint and the instructions are, and otherwise float32."""
    if name in ("int8", "int16") and device_type != "cpu":
        raise InputError(f"--dtype {name} is for a CPU; leave it out, or add --device cpu.")
    if name == "int8" and not has_byte_products():
        return "int16"
    if name != "auto" or device_type != "cpu":
        return name
    return "bfloat16" if family.config.dtype == torch.bfloat16 and has_narrow_instructions() else "float32"


def cpu_precision(dtype: str) -> str:
    """That of the products, for weights in `dtype`. With int8, that of all but the tower's."""
    if dtype == "int8":
        return "bfloat16" if has_narrow_instructions() else "int16"
    return dtype if dtype == "int16" or (dtype != "float16" and has_narrow_instructions()) else "float32"
