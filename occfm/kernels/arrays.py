"""Names for the array types that cross module boundaries, and arrays laid out for the cache."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Bools = NDArray[np.bool_]
Bytes = NDArray[np.uint8]
Floats = NDArray[np.float64]
Floats32 = NDArray[np.float32]
Ints = NDArray[np.int64]
Keys = NDArray[np.uint64]
Record = Any
"""One element of a structured array. Kernels take it by reference."""

CACHE_LINE = 64

_FIRST_CAPACITY, _RESERVED_BYTES = 4096, 2**31
_ALWAYS_FRESH_BYTES = 64 << 20


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Zeros that start on a cache line."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    # glibc takes a block of this size fresh from the system. A smaller one it may clear, page by page.
    memory = np.zeros(max(size + CACHE_LINE, _ALWAYS_FRESH_BYTES * (size > 1 << 20)), np.uint8)
    start = -memory.ctypes.data % CACHE_LINE
    return memory[start : start + size].view(dtype).reshape(shape)


def capacity_for(needed: int, row_bytes: int, most: int) -> int:
    """Rows to allocate. Untouched pages cost no memory, so one long stride saves every copy."""
    if needed <= _FIRST_CAPACITY:
        return min(_FIRST_CAPACITY, most)
    return min(max(_RESERVED_BYTES // row_bytes, 2 * needed), most)


def enlarged(array: NDArray[Any], kept: int, capacity: int) -> NDArray[Any]:
    """The first rows of an array, and zeros after them."""
    larger = aligned_zeros((capacity, *array.shape[1:]), array.dtype)
    larger[:kept] = array[:kept]
    return larger
