"""A symmetric operator's largest eigenpairs. For analysis, not scoring."""

from collections.abc import Callable

import numpy as np
from scipy.sparse.linalg import LinearOperator, eigsh

from occfm.kernels.arrays import Floats

_LARGEST_DENSE = 400
_COLUMNS_AT_ONCE = 16


def largest_eigenpairs(
    times: Callable[[Floats], Floats], size: int, count: int, tolerance: float
) -> tuple[Floats, Floats]:
    """At most `count` eigenvalues, largest |λ| first, and their vectors as columns.

    `times` multiplies the operator by an array of shape (size, k).
    """
    start = np.random.default_rng(0).normal(size=(size, 1))
    if size <= max(_LARGEST_DENSE, 2 * count):
        parts = np.array_split(np.eye(size), size // _COLUMNS_AT_ONCE + 1, axis=1)
        values, vectors = np.linalg.eigh(np.hstack([times(part) for part in parts]))
    elif not times(start).any():  # ARPACK fails on the zero operator.
        values, vectors = np.zeros(1), start / np.linalg.norm(start)
    else:
        operator = LinearOperator((size, size), lambda vector: times(vector.reshape(-1, 1)), dtype=np.float64)
        width = min(size, 2 * count + 40)
        values, vectors = eigsh(operator, count, v0=start[:, 0], ncv=width, tol=tolerance)
    order = np.argsort(-np.abs(values))[:count]
    return values[order], vectors[:, order]
