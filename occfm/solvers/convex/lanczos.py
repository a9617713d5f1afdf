"""The eigenpair of largest |λ| of a symmetric operator, which is all that the linear step needs.

A power iteration would stall when λ and −λ nearly tie, as they do for users and items. Lanczos finds both
ends of the spectrum at once.
"""

from collections.abc import Callable

import numpy as np

from occfm.features.keys import mix
from occfm.kernels.arrays import Floats
from occfm.kernels.jit import kernel
from occfm.solvers.convex.spectral import orthonormalize

_TOLERANCE = 1e-13
_STEPS_BETWEEN_CHECKS = 12


def extreme_eigenpair(
    times: Callable[[Floats], Floats], size: int, most_steps: int, seed: int
) -> tuple[float, Floats]:
    """Converged to rounding, or the best estimate after `most_steps` products with the operator."""
    most_steps = min(most_steps, size)
    basis, projected = np.zeros((most_steps + 1, size)), np.zeros((most_steps, most_steps + 1))
    _scatter(basis[0], seed)
    orthonormalize(basis, 0, np.zeros(1))
    for steps in range(1, most_steps + 1):
        basis[steps] = times(basis[steps - 1])
        orthonormalize(basis, steps, projected[steps - 1])
        leak = projected[steps - 1, steps]
        if steps % _STEPS_BETWEEN_CHECKS and steps < most_steps and leak > 0:
            continue
        values, vectors = np.linalg.eigh(projected[:steps, :steps], UPLO="L")
        best, other = (0, -1) if -values[0] > values[-1] else (-1, 0)
        errors, enough = leak * np.abs(vectors[-1]), abs(values[best]) * _TOLERANCE
        if errors[best] <= enough and abs(values[other]) + errors[other] <= abs(values[best]) + enough:
            break
    return float(values[best]), vectors[:, best] @ basis[:steps]


@kernel
def _scatter(vector: Floats, seed: int) -> None:
    """A start that no eigenvector is at right angles to, and that is the same in every release."""
    for place in range(len(vector)):
        vector[place] = np.int64(mix(mix(np.uint64(seed)) + np.uint64(place + 1))) / 2.0**63
