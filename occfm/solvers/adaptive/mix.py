"""The mix: the members' weights for labels that come at once, learned by a Kalman filter."""

import numpy as np

from occfm.kernels.arrays import Floats, Floats32, Record
from occfm.kernels.jit import kernel
from occfm.kernels.lanes import LANES
from occfm.solvers.adaptive.recipes import LINEAR

MIX = np.dtype(
    [("weights", "f8", (LANES,)), ("covariance", "f8", (LANES, LANES)), ("direction", "f8", (LANES,))]
)

_LINEAR_START = 0.5
_CONTRAST_PRIOR, _SUM_PRIOR = 0.08, 0.05
_WANDER = 5e-7
"""The variance that each weight gains with each example, so that the mix can always change its mind."""


def start_mix(mix: Record) -> None:
    mix["weights"] = (1 - _LINEAR_START) / (LANES - 1)
    mix["weights"][LINEAR] = _LINEAR_START
    mix["covariance"] = _CONTRAST_PRIOR * (np.eye(LANES) - 1 / LANES) + _SUM_PRIOR / LANES**2


@kernel(inline=True)
def weighted_sum(weights: Floats, scores: Floats32) -> float:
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
