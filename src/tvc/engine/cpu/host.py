"""What this CPU can do."""

from functools import cache


@cache
def _has(*features: str) -> bool:
    from llvmlite.binding import get_host_cpu_features

    return all(map(get_host_cpu_features().get, features))


def has_narrow_instructions() -> bool:
    """AVX-512's, for bfloat16 and int8."""
    return _has("avx512bf16", "avx512vnni")


def has_byte_products() -> bool:
    """AVX2's, which are enough for int8."""
    return _has("avx2")
