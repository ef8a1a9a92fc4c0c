"""Triton kernels and graph-captured decoding. All of it also runs on a CPU under Triton's interpreter."""
