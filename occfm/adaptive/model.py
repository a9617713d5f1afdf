"""What the solver keeps, laid out for kernels.

A member is a CCFM: f = b + wᵀx + ½ Σ_j s_j [(u_jᵀx)² − Σ_i u_ij² x_i²] + Σ_i z_i x_i², with atoms u_j and signs
s_j. Member k lives in lane k of every array. The published score is offset + unit · Σ_k weight_k · f_k.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from occfm.adaptive.lanes import LANES
from occfm.arrays import Floats32
from occfm.jit import kernel

Record = Any
"""One element of a structured array. Kernels take it by reference, as a single pointer."""

entry = kernel(_nrt=False)
"""A kernel that Python calls. None here allocates, so none needs reference counts."""

inner = kernel(_nrt=False, no_cpython_wrapper=True, forceinline=True)
"""A kernel that only other kernels call."""

WEIGHT, WEIGHT_CURVATURE, ATOM_CURVATURE, SELF, ATOMS = range(5)
"""A feature's cell holds w_i, the curvature sums of w_i and of u_i, Σ_j s_j u_ij², and then u_i."""

LINEAR = 0
"""The member that never has atoms. It is the yardstick for drift, and the fallback for a small radius."""

_EACH = ("f4", (LANES,))
_EACH_WIDE = ("f8", (LANES,))

MEMBERS = np.dtype(
    [
        # How each member learns: see `recipes`.
        ("weight_prior", *_EACH),
        ("atom_prior", *_EACH),
        ("atom_thinning", *_EACH),
        ("weight_boldness", *_EACH),
        ("atom_boldness", *_EACH),
        ("pace", *_EACH),
        ("seed", *_EACH),
        ("memory", *_EACH),
        ("joint", *_EACH),
        ("apart", *_EACH),
        ("bias_prior", *_EACH),
        ("bias", *_EACH),
        ("bias_curvature", *_EACH),
        # The latest example's f.
        ("scores", *_EACH),
        # ‖w‖², and Σ_i (‖u_i‖² + |Σ_j s_j u_ij²|).
        ("weight_square", *_EACH_WIDE),
        ("atom_mass", *_EACH_WIDE),
        ("knobs", "f8", (48,)),
        # The mean of ‖x‖².
        ("width", "f8"),
        ("examples", "i8"),
        # No member has an atom at this place or after.
        ("rank", "i8"),
    ],
    align=True,
)


class Scratch(NamedTuple):
    """What one example's passes hand to each other."""

    sums: Floats32
    """(rank, lanes): u_jᵀx."""
    trace: Floats32
    steps: Floats32
    """(features, 4, lanes)."""


def new_record(dtype: np.dtype[np.void]) -> Record:
    return np.zeros(1, dtype)[0]


def fields_of(record: Record) -> dict[str, NDArray[Any]]:
    return {name: np.array(record[name], ndmin=1) for name in record.dtype.names}


def fill_record(record: Record, fields: dict[str, NDArray[Any]]) -> None:
    for name in record.dtype.names:
        record[name] = fields[name].reshape(record.dtype[name].shape)
