"""The members' weights in the published model, learned by a Kalman filter and held inside the ball."""

import math

import numpy as np

from occfm.adaptive.lanes import LANES, load, magnitude, splat, store
from occfm.adaptive.model import LINEAR, Record, entry, inner

MIX = np.dtype(
    [
        ("weights", "f8", (LANES,)),
        ("covariance", "f8", (LANES, LANES)),
        ("direction", "f8", (LANES,)),
        # The published score is `offset` + Σ published · f.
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

# Covers what float32 rounding can hide from the running sums.
_MARGIN = 1.0 + 1e-4


def open_mix(mix: Record, knobs) -> None:
    mix["weights"] = (1 - knobs[5]) / (LANES - 1)
    mix["weights"][LINEAR] = knobs[5]
    mix["covariance"] = knobs[6] * (np.eye(LANES) - 1 / LANES) + knobs[7] / LANES**2


@inner
def mixed(mix: Record, members: Record) -> float:
    total = 0.0
    for lane in range(LANES):
        total += mix.weights[lane] * members.scores[lane]
    return total


@inner
def published_score(mix: Record, members: Record) -> float:
    total: float = mix.offset
    for lane in range(LANES):
        total += mix.published[lane] * members.scores[lane]
    return total


@inner
def update_mix(mix: Record, members: Record, slope: float, bend: float) -> None:
    spread = 0.0
    for lane in range(LANES):
        total = 0.0
        for other in range(LANES):
            total += mix.covariance[lane, other] * members.scores[other]
        mix.direction[lane] = total
        spread += total * members.scores[lane]
    damping = 1.0 / (1.0 + bend * max(spread, 0.0))
    for lane in range(LANES):
        mix.weights[lane] -= mix.direction[lane] * slope * damping
        for other in range(LANES):
            mix.covariance[lane, other] -= bend * damping * (mix.direction[lane] * mix.direction[other])
        mix.covariance[lane, lane] += members.knobs[8]


@entry
def publish(mix: Record, members: Record, head: Record, target: Record) -> None:
    """Set the published model from the mix. An automatic radius doubles to hold it.

    Under a fixed one, the model is the point nearest the mix that fits, on the path from the mix through the
    linear member and the constant to zero. Every point of that path is a blend of two sound models.
    """
    square_mass = splat(0.0)
    if head.square_count:
        for seat in range(head.size):
            square_mass += 2.0 * magnitude(load(head.squares, seat))
    store(mix.square_mass, square_mass)
    constant = whole = 2.0 * abs(target.offset) * _MARGIN
    for lane in range(LANES):
        border = 2.0 * math.sqrt(max(members.weight_square[lane], 0.0) + float(members.bias[lane]) ** 2)
        mass = max(members.atom_mass[lane], 0.0) + mix.square_mass[lane]
        mix.norms[lane] = target.unit * (border + mass) * _MARGIN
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
