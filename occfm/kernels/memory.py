"""Spares batches the page faults of fresh memory, which in a VM can cost more than parsing them."""

import functools

import numpy as np

_LARGEST_BLOCK = 31 << 20


@functools.cache
def keep_freed_memory() -> None:
    """glibc holds on to twice as much as the largest block that it has taken back, if that is under 32 MiB.

    The block is never touched, so this costs nothing with another allocator.
    """
    np.empty(_LARGEST_BLOCK, np.uint8)
