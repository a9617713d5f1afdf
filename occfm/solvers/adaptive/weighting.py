"""Brings weights that are far from 1 back to it, without changing what the model estimates.

A step is damped by its example's weight, and a prior counts as so many examples of weight 1. So a weight of
100 on one class, as from sampled negatives, would bias the scores, and weights of 0.001 would teach little.

Each weight is therefore divided by the **usual** weight of its class. That multiplies the odds of the
examples by a known factor. Its logarithm, the **tilt**, is added to a member's log-odds wherever those are
compared with a label. A regression has one class, and no tilt.
"""

import math

import numpy as np

from occfm.kernels.arrays import Record
from occfm.kernels.jit import kernel

WEIGHTING = np.dtype(
    [
        # For each class: a fading count of its examples, and the sum of the logarithms of their weights.
        ("counts", "f8", (2,)),
        ("logarithms", "f8", (2,)),
        # The logarithm of each class's usual weight, or zero if that is near 1.
        ("usual", "f8", (2,)),
        # The logarithm of what usual weights are brought to. It is zero, unless a model of format 1 or 2 has
        # gathered its evidence under heavy weights, beside which new examples would count for nothing.
        ("level", "f8"),
    ]
)

NEAR_ONE = math.log(3.5)
"""A usual weight whose logarithm is no larger in size does no harm, and is left as it is."""

_NEGATIVE, _POSITIVE = range(2)
_KEPT = 1.0 - 1e-3
_RAREST = 1e-6


@kernel(inline=True)
def observe_weight(weighting: Record, logistic: bool, label: float, weight: float) -> None:
    """Update the usual weights. They are geometric means, so that one wild weight hardly counts.

    A classifier's label between 0 and 1 stands for as many trials as its weight says, so it is left out.
    """
    if logistic and 0.0 < label < 1.0:
        return
    own = _POSITIVE if logistic and label == 1.0 else _NEGATIVE
    logarithm = 0.0 if weight == 1.0 else math.log(weight)
    weighting.counts[own] = _KEPT * weighting.counts[own] + 1.0
    weighting.logarithms[own] = _KEPT * weighting.logarithms[own] + logarithm - weighting.level
    is_far = abs(weighting.logarithms[own]) > NEAR_ONE * weighting.counts[own]
    weighting.usual[own] = weighting.logarithms[own] / weighting.counts[own] if is_far else 0.0
    other = 1 - own
    if weighting.counts[other] == 0.0:
        weighting.usual[other] = weighting.usual[own]


@kernel(inline=True)
def tilt_of(weighting: Record) -> float:
    """How far the log-odds of the examples, as `levelled` weighs them, lie above the true ones."""
    return float(weighting.usual[_NEGATIVE] - weighting.usual[_POSITIVE])


@kernel(inline=True)
def levelled(weighting: Record, label: float, weight: float) -> tuple[float, float]:
    """The label and the weight, once each class's part of the weight is divided by its usual one."""
    if tilt_of(weighting) == 0.0:
        return label, rescaled(weighting, 0.5, weight)
    positive = weight * label * math.exp(-weighting.usual[_POSITIVE])
    negative = weight * (1.0 - label) * math.exp(-weighting.usual[_NEGATIVE])
    return positive / (positive + negative), positive + negative


@kernel(inline=True)
def rescaled(weighting: Record, mean_label: float, weight: float) -> float:
    """The weight times a factor that both classes share, for the parts of the solver that know no tilt.

    With that factor, the weights claim as much evidence on the log-odds as the levelled examples hold.
    """
    if weighting.usual[_NEGATIVE] == 0.0 and weighting.usual[_POSITIVE] == 0.0:
        return weight
    of_negatives = math.exp(-weighting.usual[_NEGATIVE])
    of_positives = math.exp(-weighting.usual[_POSITIVE])
    positives = max(_RAREST, min(mean_label, 1.0 - _RAREST))
    mean_factor = (1.0 - positives) * of_negatives + positives * of_positives
    return float(weight * of_negatives * of_positives / mean_factor)
