"""Starting the local engine: the weights, and the device's kernels."""

import logging
import math
from typing import Any

import torch

from tvc.core.errors import InputError, first_line
from tvc.engine.cuda.device import CudaDevice
from tvc.engine.cuda.self_test import check_kernels
from tvc.engine.decoder import attention_shape
from tvc.engine.devices import cpu_precision, is_old_gpu, settle_dtype
from tvc.engine.feature_store import FeatureStore
from tvc.engine.local import LocalEngine
from tvc.models.family import Family
from tvc.models.language import fits_fused_decoder
from tvc.options import ModelOptions

_LOG = logging.getLogger("tvc")


def start_engine(family: Family, device: torch.device, options: ModelOptions) -> LocalEngine:
    name, disk = settle_dtype(family, device.type, options.dtype_name), None
    if device.type == "cuda":
        if name == "auto" and is_old_gpu(device):
            name = "float16" if family.fits_float16 else "float32"
        dtype = (family.config.dtype or torch.float32) if name == "auto" else getattr(torch, name)
        gpus = _gpus_needed(family, device, dtype, options.device)
        kernels = cuda_kernels(family, device, dtype, gpus, wanted=options.decoder == "auto")
        model, precision = family.load_weights(dtype), str(dtype).removeprefix("torch.")
    else:
        # The kernels widen narrow weights, which is exact.
        model = family.load_weights({"float32": "auto", "int16": "auto", "int8": "bfloat16"}.get(name, name))
        kernels, disk = cpu_kernels(family, model, name, keeps_features=options.feature_cache == "on")
        precision, kernels.has_kernels = kernels.tower_precision, options.decoder == "auto"
    engine = LocalEngine(
        family, model, kernels, options.max_batch, options.cache_tokens, options.speculate == "on", disk
    )
    # Less than the model's own context is something that a user must know.
    level = (
        logging.WARNING
        if engine.context_length < min(family.context_length, options.cache_tokens or math.inf)
        else logging.INFO
    )
    _LOG.log(
        level,
        f"Model on {device} in {precision}: {engine.decoder_name} decoder, context {engine.context_length:,}.",
    )
    return engine


def cpu_kernels(family: Family, model: Any, dtype: str, keeps_features: bool) -> tuple[Any, FeatureStore | None]:
    from tvc.engine.cpu.kernels import CpuKernels  # a GPU has no use for Numba's start-up time

    precision = cpu_precision(dtype)
    disk = FeatureStore(family, family.vision(model).encoder, f"{dtype} {precision}") if keeps_features else None
    return CpuKernels(precision, int8_tower=dtype == "int8"), disk


def cuda_kernels(family: Family, device: torch.device, dtype: torch.dtype, gpus: int, wanted: bool) -> Any:
    """Our own only where they are seen to work."""
    if wanted and gpus == 1 and not is_old_gpu(device) and fits_fused_decoder(family.text_config):
        try:
            from tvc.engine.cuda.kernels import CudaKernels

            check_kernels(kernels := CudaKernels(device, dtype), attention_shape(family.text_config))
            return kernels
        except Exception as error:  # no Triton, no C compiler, another maker's card, too little shared memory
            _LOG.warning("Using transformers' decoder, since tvc's kernels do not work here: %s.", first_line(error))
    return CudaDevice(device, dtype, gpus)


def _gpus_needed(family: Family, device: torch.device, dtype: torch.dtype, asked: str) -> int:
    """Known before the weights are downloaded."""
    needed, count = family.count_weights() * dtype.itemsize, torch.cuda.device_count()
    spread = asked == "cuda:all" or (asked == "auto" and needed > 0.85 * torch.cuda.mem_get_info(device)[0])
    free = sum(
        torch.cuda.mem_get_info(each)[0] + torch.cuda.memory_reserved(each) - torch.cuda.memory_allocated(each)
        for each in (range(count) if spread else [device])
    )
    if needed > 0.95 * free:
        raise InputError(
            f"The model's weights need {needed / 2**30:,.1f} GiB but {free / 2**30:,.1f} GiB of GPU memory are free; "
            "name a smaller --model, or use --device cuda:all, --device cpu or --base-url."
        )
    return count if spread else 1
