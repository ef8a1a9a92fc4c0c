"""Compile every Triton kernel as it is launched for Qwen2-VL-7B, which needs no GPU. Prints: architecture, bytes."""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from tvc.engine.batch import Batch
from tvc.engine.cuda import cache, kernels
from tvc.engine.kernels import AttentionShape


def most_shared_bytes(architecture):
    needs = []

    def compile_only(kernel, _grid, *given, **settings):
        options = {name: settings.pop(name) for name in ("num_warps", "num_stages") if name in settings}
        values = dict(zip(kernel.arg_names, given, strict=False)) | settings | {"EARLY": architecture >= 90}
        signature = {name: "constexpr" if name.isupper() else mangle_type(values[name]) for name in kernel.arg_names}
        fixed = {name: value for name, value in values.items() if name.isupper()}
        wide = [at for at, name in enumerate(signature) if torch.is_tensor(values[name]) or name == "head_stride"]
        source = ASTSource(kernel, signature, fixed, {(at,): [["tt.divisibility", 16]] for at in wide})
        needs.append(triton.compile(source, GPUTarget("cuda", architecture, 32), options).metadata.shared)

    cache.launch = kernels.launch = compile_only
    cache.generation = lambda _: architecture // 10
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
    for architecture in (90, 86):
        print(architecture, most_shared_bytes(architecture))
