"""What the solver keeps, laid out for kernels.

A member is a CCFM, with atoms u_j and signs s_j:

    f = b + wᵀx + ½ Σ_j s_j [(u_jᵀx)² − Σ_i u_ij² x_i²] + Σ_i z_i x_i²

Member k lives in lane k of every array. The model's score is offset + unit · Σ_k weight_k · f_k.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from occfm.features.table import aligned_zeros
from occfm.kernels.arrays import Floats32
from occfm.kernels.lanes import LANES
from occfm.solvers.adaptive.recipes import Recipe

Record = Any
"""One element of a structured array. Kernels take it by reference, as a single pointer."""


WEIGHT, WEIGHT_CURVATURE, ATOM_CURVATURE, SELF, ATOMS = range(5)
"""A feature's cell holds w_i, the curvature sums of w_i and of u_i, Σ_j s_j u_ij², and then u_i."""

MEMBERS = np.dtype(
    [
        *((name, "f4", (LANES,)) for name in Recipe._fields),
        ("bias", "f4", (LANES,)),
        ("bias_curvature", "f4", (LANES,)),
        # ‖w‖², and Σ_i (‖u_i‖² + |Σ_j s_j u_ij²|).
        ("weight_square", "f8", (LANES,)),
        ("atom_mass", "f8", (LANES,)),
        # The mean of ‖x‖², and at least 1.
        ("width", "f8"),
        # No member has an atom at this place or after.
        ("rank", "i8"),
    ]
)


class Model(NamedTuple):
    members: Record
    dense: Record
    mix: Record
    target: Record
    drift: Record
    cells: Floats32
    """(features, 4 + rank, lanes): all that an example needs of a feature lies together."""
    dense_slots: NDArray[np.uint8]
    """Each feature's slot in the dense covariance, or zero."""
    signs: Floats32
    """(rank, lanes): ±1, or 0 where a member has no atom."""


class Scratch(NamedTuple):
    """What one example's passes hand to each other."""

    scores: Floats32
    """(lanes,): f."""
    sums: Floats32
    """(rank, lanes): u_jᵀx."""
    steps: Floats32
    """(features, 3, lanes)."""


def scratch_for(model: Model, width: int) -> Scratch:
    start = 1 + len(model.signs)
    memory = aligned_zeros((start + 3 * width, LANES), np.float32)
    return Scratch(memory[0], memory[1:start], memory[start:].reshape(width, 3, LANES))


def new_record(dtype: np.dtype[np.void]) -> Record:
    return aligned_zeros((1,), dtype)[0]


def fields_of(record: Record) -> dict[str, NDArray[Any]]:
    return {name: np.array(record[name], ndmin=1) for name in record.dtype.names}


def fill_record(record: Record, fields: dict[str, NDArray[Any]]) -> None:
    for name in record.dtype.names:
        record[name] = fields[name].reshape(record.dtype[name].shape)
