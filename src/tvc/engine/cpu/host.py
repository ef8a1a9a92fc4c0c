"""What this CPU can do."""

from functools import cache


@cache
def has_narrow_instructions() -> bool:
    """AVX-512's, for bfloat16 and int8."""
    from llvmlite.binding import get_host_cpu_features

    return all(get_host_cpu_features().get(name) for name in ("avx512bf16", "avx512vnni"))
