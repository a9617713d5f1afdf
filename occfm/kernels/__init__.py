"""Compiling and caching with numba, SIMD lanes, prefetching, and array types. Start at `jit.py`."""
