"""Numba kernels: fp32 arithmetic over weights kept at the checkpoint's precision."""
