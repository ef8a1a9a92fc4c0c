"""Numba kernels: exact float32 arithmetic on any CPU, and bfloat16 and int8 where it has instructions for them."""
