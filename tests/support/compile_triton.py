"""Compile every kernel through the real `launch`, as for Qwen2-VL-7B. It needs no GPU. Prints: architecture, bytes."""

from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from tvc.engine.batch import Batch
from tvc.engine.cuda import cache, kernels
from tvc.engine.kernels import AttentionShape

_RUN = JITFunction.run


def most_shared_bytes(target):
    needs = []
    JITFunction.run = lambda *given, warmup, **more: needs.append(_RUN(*given, warmup=True, **more).metadata.shared)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: target.arch, get_current_stream=lambda _: 0, get_current_target=lambda: target
        )
    )
    cache.is_hopper = lambda _: target.arch == 90
    device, rows = torch.device("cpu"), torch.zeros(3, 4608, dtype=torch.bfloat16)
    norm = torch.nn.RMSNorm(4608, dtype=rows.dtype)
    norm.variance_epsilon = 1e-6
    kernels.FusedProjection([torch.nn.Linear(4608, 32, dtype=rows.dtype)], norm, True, device)(rows)
    ids, table, turns = torch.arange(3), torch.zeros(2, 1).int(), torch.zeros(3, 64)
    batch = Batch(ids, None, ids, table, table[:, 0], [(0, 1), (0, 2)])
    cache.CudaCache(AttentionShape(1, 28, 4, 128), 1, rows.dtype, device).attention(batch, turns, turns)(0, rows)
    assert len(needs) == 6
    return max(needs)


if __name__ == "__main__":
    for target in (GPUTarget("cuda", 90, 32), GPUTarget("cuda", 86, 32), GPUTarget("hip", "gfx942", 64)):
        print(target.arch, most_shared_bytes(target))
