"""The published model: the hedge of the blend and two baselines, as one matrix inside the ball.

The mix, the blend and the hedge are all weighted sums. So together they are one linear **form**, of shape
(lanes + 2,): a factor for each member's f, a factor for the linear expert's score, and an offset. To the
blend, history adds one more feature, whose weight is the trust in it.
"""

import math

import numpy as np

from occfm.kernels.arrays import Floats, Floats32
from occfm.kernels.jit import kernel
from occfm.kernels.lanes import LANES, load, magnitude, splat, store
from occfm.solvers.adaptive.blend import BIAS_TERM, LINEAR_TERM, MIX_TERM
from occfm.solvers.adaptive.history.fit import trust
from occfm.solvers.adaptive.hyperparameters import LINEAR
from occfm.solvers.adaptive.mix import weighted_sum
from occfm.solvers.adaptive.model import Model
from occfm.solvers.adaptive.target import base_log_odds, has_floor
from occfm.solvers.baselines.linear import VALUE
from occfm.solvers.hedge import FAVOURITE, WEIGHTS

LINEAR_EXPERT, CONSTANT_EXPERT, EXPERTS = range(FAVOURITE + 1, FAVOURITE + 4)
"""The hedge's columns after the blend, which is its favourite, and their count."""

OF_LINEAR, OFFSET = range(LANES, LANES + 2)
"""The parts of a form, after those for the members."""

FORMS = np.dtype(
    [
        ("blend", "f8", (OFFSET + 1,)),
        ("published", "f8", (OFFSET + 1,)),
        # The published weight of the history feature.
        ("of_history", "f8"),
        # The score of the running constant.
        ("constant", "f8"),
        # Whether a score below zero is raised to it.
        ("has_floor", "i8"),
        ("radius", "f8"),
        ("radius_is_fixed", "i8"),
    ]
)

_MARGIN = 1.0 + 1e-4
"""Covers what float32 rounding can hide from the norms' running sums."""


@kernel(inline=True)
def score_by(form: Floats, member_scores: Floats32, linear_score: float) -> float:
    """The score that a form makes of the members' f and the linear expert's score."""
    return float(form[OFFSET] + weighted_sum(form, member_scores) + form[OF_LINEAR] * linear_score)


@kernel(inline=True)
def publish(model: Model, norms: Floats32) -> None:
    """Set the forms from the mix, the blend and the hedge. `norms` is scratch space of shape (lanes,)."""
    forms, target = model.forms, model.target
    forms.constant = base_log_odds(target) if target.logistic else target.mean
    forms.has_floor = has_floor(target)

    # The blend weighs departures from the constant, so the constant gets whatever weight the others leave.
    weights = model.blend.weights
    of_members = weights[MIX_TERM]
    for lane in range(LANES):
        of_members += weights[lane]
        forms.blend[lane] = target.unit * (weights[lane] + weights[MIX_TERM] * model.mix.weights[lane])
    of_constant = 1.0 - of_members - weights[LINEAR_TERM]
    forms.blend[OF_LINEAR] = weights[LINEAR_TERM]
    forms.blend[OFFSET] = of_members * target.offset + weights[BIAS_TERM] * target.unit
    forms.blend[OFFSET] += of_constant * forms.constant

    hedge = model.hedge[WEIGHTS]
    for part in range(OFFSET + 1):
        forms.published[part] = hedge[FAVOURITE] * forms.blend[part]
    forms.published[OF_LINEAR] += hedge[LINEAR_EXPERT]
    forms.published[OFFSET] += hedge[CONSTANT_EXPERT] * forms.constant
    forms.of_history = hedge[FAVOURITE] * trust(model.history_fit)
    if forms.radius_is_fixed:
        _pull_into_ball(model, norms)


@kernel
def norm_bound(model: Model, norms: Floats32) -> float:
    """A bound on the published matrix's nuclear norm. Leaves each member's own in `norms`, of shape (lanes,).

    By the triangle inequality, a member's is 2‖(b, w)‖ + Σ_j ‖u_j‖² + Σ_i |Σ_j s_j u_ij²| + 2 Σ_i |z_i|.
    """
    members, dense = model.members, model.dense
    square_mass = splat(0.0)
    if dense.square_count:
        for slot in range(dense.size):
            square_mass += magnitude(load(dense.squares, slot))
    store(norms, square_mass)

    form = model.forms.published
    linear_expert = math.sqrt(abs(members.linear_square) + model.linear.bias[VALUE] ** 2)
    bound: float = 2.0 * (abs(form[OFFSET]) + abs(form[OF_LINEAR]) * linear_expert + model.forms.of_history)
    for lane in range(LANES):
        linear_part = math.sqrt(abs(members.weight_square[lane]) + np.float64(members.bias[lane]) ** 2)
        norms[lane] = 2.0 * (linear_part + norms[lane]) + abs(members.atom_mass[lane])
        bound += abs(form[lane]) * norms[lane]
    return bound * _MARGIN


@kernel
def _pull_into_ball(model: Model, norms: Floats32) -> None:
    """Publish the first model that fits on the path: whole model → linear member → offset alone → zero.

    Every point of that path is a weighted mean of two sound models.
    """
    target = model.target
    radius = model.forms.radius
    whole_norm = norm_bound(model, norms)
    if whole_norm <= radius:
        return
    offset_norm = 2.0 * abs(target.offset) * _MARGIN
    linear_norm = offset_norm + target.unit * norms[LINEAR] * _MARGIN
    of_whole = of_member = 0.0
    of_offset = 1.0
    if linear_norm <= radius:
        of_whole = (radius - linear_norm) / (whole_norm - linear_norm)
        of_member = of_offset = 1.0 - of_whole
    elif offset_norm <= radius:
        of_member = (radius - offset_norm) / (linear_norm - offset_norm)
    else:
        of_offset = radius / offset_norm

    form = model.forms.published
    for part in range(OFFSET + 1):
        form[part] *= of_whole
    model.forms.of_history *= of_whole
    form[LINEAR] += of_member * target.unit
    form[OFFSET] += of_offset * target.offset
