"""The members' weights in the published model, learned by a Kalman filter and held inside the ball."""

import math

import numpy as np

from occfm.kernels.arrays import Floats32
from occfm.kernels.jit import kernel
from occfm.kernels.lanes import LANES, load, magnitude, splat, store
from occfm.solvers.adaptive.model import Model, Record
from occfm.solvers.adaptive.recipes import LINEAR

MIX = np.dtype(
    [
        ("weights", "f8", (LANES,)),
        ("covariance", "f8", (LANES, LANES)),
        ("direction", "f8", (LANES,)),
        # The published score is offset + Σ published · f.
        ("published", "f8", (LANES,)),
        ("offset", "f8"),
        # An upper bound on the published matrix's nuclear norm, and on each member's.
        ("norm", "f8"),
        ("norms", "f8", (LANES,)),
        ("square_mass", "f4", (LANES,)),
        ("radius", "f8"),
        ("radius_is_fixed", "i8"),
    ]
)

_LINEAR_START = 0.5
_CONTRAST_PRIOR, _SUM_PRIOR = 0.08, 0.05
_WANDER = 5e-7
"""The variance that each weight gains with each example, so that the mix can always change its mind."""
_MARGIN = 1.0 + 1e-4
"""Covers what float32 rounding can hide from the norms' running sums."""


def start_mix(mix: Record) -> None:
    mix["weights"] = (1 - _LINEAR_START) / (LANES - 1)
    mix["weights"][LINEAR] = _LINEAR_START
    mix["covariance"] = _CONTRAST_PRIOR * (np.eye(LANES) - 1 / LANES) + _SUM_PRIOR / LANES**2


@kernel(inline=True)
def weighted_sum(weights: Floats32, scores: Floats32) -> float:
    total = 0.0
    for lane in range(LANES):
        total += weights[lane] * scores[lane]
    return total


@kernel(inline=True)
def update_mix(mix: Record, scores: Floats32, gradient: float, curvature: float) -> None:
    direction, covariance = mix.direction, mix.covariance
    for lane in range(LANES):
        direction[lane] = 0.0
    for other in range(LANES):
        score = scores[other]
        for lane in range(LANES):
            direction[lane] += covariance[other, lane] * score
    damping = 1.0 / (1.0 + curvature * max(weighted_sum(direction, scores), 0.0))
    for lane in range(LANES):
        mix.weights[lane] -= direction[lane] * (gradient * damping)
        for other in range(LANES):
            covariance[lane, other] -= (direction[lane] * direction[other]) * (curvature * damping)
    for lane in range(LANES):
        covariance[lane, lane] += _WANDER


@kernel
def publish(model: Model) -> None:
    """Set the published model from the mix. An automatic radius doubles to hold it.

    Under a fixed radius, the model is the first that fits on the path from the mix through the linear member
    and the constant to zero. Every point of that path is a blend of two sound models.
    """
    mix, target = model.mix, model.target
    _bound_members(model)
    constant = whole = 2.0 * abs(target.offset) * _MARGIN
    for lane in range(LANES):
        whole += abs(mix.weights[lane]) * mix.norms[lane]
    while not mix.radius_is_fixed and mix.radius < whole:
        mix.radius *= 2.0
    linear = constant + mix.norms[LINEAR]
    of_mix, of_linear, of_offset = 1.0, 0.0, 1.0
    if whole > mix.radius:
        if linear <= mix.radius:
            of_mix = (mix.radius - linear) / (whole - linear)
            of_linear = 1.0 - of_mix
        elif constant <= mix.radius:
            of_mix, of_linear = 0.0, (mix.radius - constant) / (linear - constant)
        else:
            of_mix, of_offset = 0.0, mix.radius / constant
    for lane in range(LANES):
        mix.published[lane] = target.unit * of_mix * mix.weights[lane]
    mix.published[LINEAR] += target.unit * of_linear
    mix.offset = of_offset * target.offset
    mix.norm = min(whole, mix.radius)


@kernel(inline=True)
def _bound_members(model: Model) -> None:
    """‖C‖_* ≤ 2‖(b, w)‖ + Σ_j ‖u_j‖² + Σ_i |Σ_j s_j u_ij²| + 2 Σ_i |z_i|, by the triangle inequality."""
    members, dense, mix = model.members, model.dense, model.mix
    square_mass = splat(0.0)
    for slot in range(dense.size if dense.square_count else 0):
        square_mass += magnitude(load(dense.squares, slot))
    store(mix.square_mass, square_mass)
    for lane in range(LANES):
        bias = np.float64(members.bias[lane])
        border = math.sqrt(abs(members.weight_square[lane]) + bias * bias)
        bound = 2.0 * (border + mix.square_mass[lane]) + abs(members.atom_mass[lane])
        mix.norms[lane] = bound * (model.target.unit * _MARGIN)
