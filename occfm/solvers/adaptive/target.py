"""The labels' statistics, and the derivatives of the loss.

Members see a standard problem. A regression's label becomes (label − offset) / unit. A classifier's unit is
1, and its offset is the log-odds of the first labels.
"""

import math

import numpy as np

from occfm.kernels.arrays import Floats, Record
from occfm.kernels.jit import kernel
from occfm.kernels.lanes import Lanes, larger, smaller, splat

_EXTREMES = 4

TARGET = np.dtype(
    [
        ("logistic", "i8"),
        ("offset", "f8"),
        ("unit", "f8"),
        # The labels' total weight, and their weighted mean and variance.
        ("weight", "f8"),
        ("mean", "f8"),
        ("variance", "f8"),
        # The mix's recent mean squared error, in units.
        ("noise", "f8"),
        # The count of labels.
        ("count", "i8"),
        # The largest recent distances of a label from the mean, largest first.
        ("extremes", "f8", (_EXTREMES,)),
        # From this count of labels on, a regression's estimates have a floor at zero. See `has_floor`.
        ("floor_from", "i8"),
        # What `weighting.py` adds to a classifier's log-odds where they are compared with a label.
        ("tilt", "f8"),
    ]
)

FIRST_LABELS = 16
"""Up to this many labels, `start_from` sets a regression's moments."""

NEVER = 2**62

_USUAL_DEVIATIONS = 6.0
_FARTHEST = 100.0
"""In units: the limit of a standard label, and of an error."""
_EXTREMES_DECAY = 1.0 - 1e-4
_BEYOND_THE_EXTREMES = 4.0
"""A label may lie this many times as far from the mean as the nearest of the extremes."""
_NOISE_MEMORY = 3000.0
_FIRST_ERRORS = 200
_LEAST_NOISE = 0.01
_UNIT_SLACK = 1.25
_SETTLED_COUNT = 30.0
"""A classifier's offset follows the labels until the rarer class has about this many."""


@kernel(inline=True)
def observe_label(target: Record, label: float, weight: float) -> float:
    """Update the labels' moments. Returns the label to learn from, which is clipped if it is wild."""
    target.count += 1
    if label < 0.0:
        target.floor_from = NEVER
    deviation = label - target.mean
    if not target.logistic:
        deviation = _clip_deviation(target, deviation)
        if target.count > FIRST_LABELS:
            label = target.mean + deviation
    target.weight += weight
    rate = weight / target.weight
    target.mean += rate * deviation
    target.variance = (1.0 - rate) * (target.variance + rate * deviation * deviation)
    if target.logistic and target.weight * target.variance < _SETTLED_COUNT:
        # Newton steps alone would approach a rare class's log-odds very slowly.
        target.offset = base_log_odds(target)
    return label


@kernel(inline=True)
def _clip_deviation(target: Record, deviation: float) -> float:
    """Clip a far label, unless several as far came lately: rare large values are real, but one is not."""
    distance = abs(deviation)
    for position in range(_EXTREMES):  # Insert it in order.
        decayed = target.extremes[position] * _EXTREMES_DECAY
        target.extremes[position] = max(decayed, distance)
        distance = min(decayed, distance)
    nearest = target.extremes[_EXTREMES - 1]
    limit: float = max(_USUAL_DEVIATIONS * math.sqrt(target.variance), _BEYOND_THE_EXTREMES * nearest)
    return max(-limit, min(deviation, limit))


@kernel(inline=True)
def has_floor(target: Record) -> bool:
    """Whether estimates below zero are raised to it, as in a regression that has had no negative label."""
    return bool(not target.logistic and target.count >= max(target.floor_from, 1))


@kernel(inline=True)
def base_log_odds(target: Record) -> float:
    """The log-odds of the labels so far, with one of each class added."""
    positives = target.mean * target.weight
    negatives = max(target.weight - positives, 0.0)
    return math.log((positives + 1.0) / (negatives + 1.0))


@kernel(inline=True)
def standard_label(target: Record, label: float) -> float:
    """The label as the members see it."""
    if target.logistic:
        return label
    if target.unit == 0.0:
        return 0.0
    farthest = _FARTHEST if target.count > FIRST_LABELS else _USUAL_DEVIATIONS
    return max(-farthest, min(float(label - target.offset) / float(target.unit), farthest))


@kernel(inline=True)
def is_settled(target: Record) -> bool:
    """Whether the first labels, any of which may be wild, have stopped moving the offset and the unit."""
    return bool(target.logistic or target.count > FIRST_LABELS)


@kernel(inline=True)
def precision(target: Record) -> float:
    """What an example of weight one is worth. Labels with little noise are believed sooner."""
    return 1.0 if target.logistic else 1.0 / (target.noise + _LEAST_NOISE)


@kernel(inline=True)
def observe_error(target: Record, error: float) -> float:
    """Update the labels' noise with the mix's error on a standard label. Returns the example's `precision`.

    Once the noise is known, an example's own error has no say in that, or a long tail would count for less.
    """
    earlier = precision(target)
    rate = max(2.0 / (target.count + 8), 1.0 / _NOISE_MEMORY)
    target.noise += (error * error - target.noise) * rate
    return earlier if target.count > _FIRST_ERRORS else precision(target)


@kernel
def unit_is_stale(target: Record) -> bool:
    """Whether the labels' spread has left the unit behind.

    The unit follows it in rare steps, so that the members' problem holds still in between.
    """
    if target.logistic or target.variance == 0.0:
        return False
    square = target.unit * target.unit
    slack = _UNIT_SLACK * _UNIT_SLACK
    return not square / slack <= target.variance <= square * slack


@kernel(inline=True)
def derivatives(target: Record, scores: Lanes, label: float) -> tuple[Lanes, Lanes]:
    """The first and second derivative of each member's loss in its score, given a standard label."""
    if not target.logistic:
        return smaller(larger(scores - label, -_FARTHEST), _FARTHEST), splat(1.0)
    log_odds = smaller(larger(scores + (target.offset + target.tilt), -15.0), 15.0)
    # exp(−t) as the 256th power of its series at −t/256, which is within 0.1%.
    small = log_odds * (-1.0 / 256.0)
    odds_against = 1.0 + small * (1.0 + small * (0.5 + small * (1.0 / 6.0)))
    for _ in range(8):
        odds_against *= odds_against
    probability = 1.0 / (1.0 + odds_against)
    return probability - label, probability * probability * odds_against


@kernel(inline=True)
def derivatives_of_one(target: Record, score: float, label: float) -> tuple[float, float]:
    """The same as `derivatives`, for a single score."""
    if not target.logistic:
        return max(-_FARTHEST, min(score - label, _FARTHEST)), 1.0
    log_odds = max(-30.0, min(score + target.offset + target.tilt, 30.0))
    probability = 1.0 / (1.0 + math.exp(-log_odds))
    return probability - label, probability * (1.0 - probability)


def start_from(target: Record, labels: Floats, weights: Floats) -> None:
    """Set a regression's moments from its first labels, around their median, since any one may be wild."""
    middle_two = np.sort(labels)[[(len(labels) - 1) // 2, len(labels) // 2]]
    centre = middle_two[np.abs(middle_two).argmin()]
    distances = np.sort(np.abs(labels - centre))
    second_farthest = distances[max(len(distances) - 2, 0)]
    limit = _USUAL_DEVIATIONS * second_farthest
    clipped = np.clip(labels, centre - limit, centre + limit)
    mean = np.average(clipped, weights=weights)
    target["offset"] = target["mean"] = mean
    target["variance"] = np.average((clipped - mean) ** 2, weights=weights)
    target["unit"] = math.sqrt(target["variance"])
    target["extremes"] = np.append(np.minimum(distances[::-1], limit), np.zeros(_EXTREMES))[:_EXTREMES]
