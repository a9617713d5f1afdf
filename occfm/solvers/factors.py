"""Arithmetic on a model's matrix in factored form."""

import math

import numpy as np

from occfm.kernels.arrays import Floats, Keys
from occfm.solvers.learner import Factors


def select(factors: Factors, keys: Keys) -> Factors:
    """The rows for these keys, in their order. A key that the model lacks gets zeros."""
    present = np.flatnonzero(np.isin(factors.keys, keys))
    present = present[np.argsort(factors.keys[present])]
    known = np.isin(keys, factors.keys[present])
    sources = present[np.searchsorted(factors.keys[present], keys[known])]

    def chosen(array: Floats) -> Floats:
        result = np.zeros((len(keys), *array.shape[1:]))
        result[known] = array[sources]
        return result

    return Factors(
        keys, factors.w0, chosen(factors.w), chosen(factors.u), factors.signs, chosen(factors.diagonal)
    )


def with_linear_feature(factors: Factors, key: np.uint64, weight: float) -> Factors:
    """The model with one more feature, which has a weight and no interactions."""
    return factors._replace(
        keys=np.append(factors.keys, key),
        w=np.append(factors.w, weight),
        u=np.pad(factors.u, ((0, 1), (0, 0))),
        diagonal=np.append(factors.diagonal, 0.0),
    )


def weighted_mean(first: Factors, second: Factors, weight: float) -> Factors:
    """(1 − weight) · first + weight · second, for two models with the same keys."""
    rest = 1.0 - weight
    return Factors(
        first.keys,
        rest * first.w0 + weight * second.w0,
        rest * first.w + weight * second.w,
        np.hstack([np.sqrt(rest) * first.u, np.sqrt(weight) * second.u]),
        np.append(first.signs, second.signs),
        rest * first.diagonal + weight * second.diagonal,
    )


def radius_that_holds(norm: float, radius: float) -> float:
    """An automatic radius: `radius` if that holds the norm, or else the next power of two above it."""
    if norm <= radius:
        return radius
    _, exponent = math.frexp(norm)
    return math.ldexp(1.0, exponent)


def interactions(factors: Factors) -> Floats:
    """The dense matrix Z, of shape (d, d)."""
    return (factors.u * factors.signs) @ factors.u.T + np.diag(factors.diagonal)


def low_rank_part(factors: Factors) -> tuple[Floats, Floats]:
    """The eigenvalues and eigenvectors, as columns, of C without `diagonal`. The constant 1 has index 0."""
    rank = len(factors.signs)
    columns = np.zeros((len(factors.w) + 1, rank + 2))
    columns[1:, :rank] = factors.u
    columns[1:, rank] = factors.w
    columns[0, rank + 1] = 1.0
    core = np.diag(np.append(factors.signs, [0.0, 2.0 * factors.w0]))
    core[rank, rank + 1] = core[rank + 1, rank] = 1.0
    return eigenpairs(columns, core)


def eigenpairs(columns: Floats, core: Floats) -> tuple[Floats, Floats]:
    """The eigenpairs of columns · core · columnsᵀ, largest |λ| first, found without forming that matrix."""
    basis, triangle = np.linalg.qr(columns)
    values, rotation = np.linalg.eigh(triangle @ core @ triangle.T)
    order = np.argsort(-np.abs(values))
    return values[order], basis @ rotation[:, order]
