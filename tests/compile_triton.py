"""Compile every Triton kernel for Qwen2-VL-7B's shape, which needs no GPU. Prints: architecture, shared bytes."""

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tvc.engine.cuda import triton_kernels as kernels

SIZES = {"HEADS": 28, "KV_HEADS": 4, "HEAD_DIM": 128, "DIM_BLOCK": 128, "GROUP_BLOCK": 16, "PAGE": 16, "SPLITS": 8}
TYPES = {"slots": "*i64", "page_table": "*i32", "lengths": "*i32", "table_stride": "i32", "scale": "fp32"}
TYPES |= dict.fromkeys(["cos", "sin", "partials", "log_sums"], "*fp32")


def shared_bytes(kernel, architecture, key_block):
    sizes = SIZES | {"WIDTH": 18944, "BLOCK": 1024, "KEY_BLOCK": key_block}
    signature = {name: "constexpr" if name in sizes else TYPES.get(name, "*bf16") for name in kernel.arg_names}
    aligned = {(index,): [["tt.divisibility", 16]] for index, kind in enumerate(signature.values()) if kind[0] == "*"}
    source = ASTSource(kernel, signature, {name: sizes[name] for name in signature if name in sizes}, aligned)
    return triton.compile(source, target=GPUTarget("cuda", architecture, 32)).metadata.shared


if __name__ == "__main__":
    every_kernel = [kernels.silu_gate, kernels.rotate_and_store, kernels.attend_split, kernels.merge_splits]
    for architecture, key_block in ((90, 128), (86, 64)):
        print(architecture, max(shared_bytes(kernel, architecture, key_block) for kernel in every_kernel))
