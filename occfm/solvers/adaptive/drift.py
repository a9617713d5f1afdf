"""Cumulative-sum (CUSUM) tests for a member that has diverged, and for interactions that have changed.

Both compare squared errors, in variances of the label, and both cap what one example can add.
"""

import numpy as np

from occfm.kernels.arrays import Record
from occfm.kernels.jit import kernel
from occfm.kernels.lanes import LANES, Lanes, larger, load, magnitude, smaller, splat, store
from occfm.solvers.adaptive.hyperparameters import LINEAR
from occfm.solvers.adaptive.target import FIRST_LABELS, base_log_odds
from occfm.solvers.losses import sigmoid

DRIFT = np.dtype(
    [
        # Each member's squared error on the latest example.
        ("errors", "f4", (LANES,)),
        # The CUSUM of each member's squared errors, less twice those of a constant.
        ("excess", "f4", (LANES,)),
        # The CUSUM of the mix's squared errors less the linear member's, and the examples since it was zero.
        ("harm", "f8"),
        ("harm_length", "i8"),
        # The mix's usual lead over the linear member, on one example.
        ("lead", "f8"),
        # The count of examples at which maintenance is next due.
        ("due", "i8"),
    ]
)

DIVERGED = 200.0
"""A member has diverged when its `excess` passes this."""

_WILD_LOG_ODDS = 30.0
_LARGEST_EXCESS_STEP = 10.0
_LARGEST_HARM_STEP = 4.0
_LEAST_HARM = 60.0
_EXAMPLES_OF_LEAD = 200.0
"""The more that the interactions have been worth, the more harm it takes to give them up."""
_TOLERATED_HARM = 0.02
_LEAD_MEMORY = 5000.0


@kernel
def has_drifted(drift: Record) -> bool:
    """Whether the mix has done so much worse than the linear member that the interactions must be wrong."""
    return bool(drift.harm > _LEAST_HARM + _EXAMPLES_OF_LEAD * max(drift.lead, 0.0))


@kernel(inline=True)
def detect_drift(
    drift: Record,
    target: Record,
    scores: Lanes,
    errors: Lanes,
    mix_error: float,
    label: float,
    confidence: float,
) -> bool:
    """Take in the errors on a standard label, and say whether either test has fired.

    `confidence` is the probability that the label is final.
    """
    if target.variance == 0.0 or target.count <= FIRST_LABELS:
        return False
    mean, scale = _mean_and_scale(target)

    store(drift.errors, errors * errors * scale)
    # A probability's error stops growing at 1, however far the score has run off.
    wildness = larger(magnitude(scores) * (1.0 / _WILD_LOG_ODDS), 1.0) if target.logistic else splat(1.0)
    excess = load(drift.errors) * wildness - 2.0 * scale * (label - mean) * (label - mean)
    store(drift.excess, larger(load(drift.excess) + smaller(excess, _LARGEST_EXCESS_STEP) * confidence, 0.0))

    difference = mix_error * mix_error * scale - drift.errors[LINEAR]
    harm = confidence * max(-_LARGEST_HARM_STEP, min(difference, _LARGEST_HARM_STEP))
    drift.lead -= (harm + drift.lead) * (1.0 / _LEAD_MEMORY)
    drift.harm = max(drift.harm + harm - _TOLERATED_HARM, 0.0)
    drift.harm_length = drift.harm_length + 1 if drift.harm > 0.0 else 0

    fired = has_drifted(drift)
    for lane in range(LANES):
        fired |= drift.excess[lane] > DIVERGED
    return fired


@kernel(inline=True)
def _mean_and_scale(target: Record) -> tuple[float, float]:
    """The mean of the labels as the members see them, and one over their variance."""
    if not target.logistic:
        return 0.0, 1.0
    mean, variance = target.mean, target.variance
    if target.tilt != 0.0:
        mean = sigmoid(base_log_odds(target) + target.tilt)
        variance = mean * (1.0 - mean)
    return mean, 1.0 / (variance + 1.0 / target.count)
