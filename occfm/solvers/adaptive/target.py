"""The labels' offset and unit, so that members see a standard problem, and the loss's derivatives."""

import math

import numpy as np

from occfm.kernels.arrays import Floats, Record
from occfm.kernels.jit import kernel
from occfm.kernels.lanes import Lanes, larger, smaller, splat

TARGET = np.dtype(
    [
        ("logistic", "i8"),
        ("offset", "f8"),
        ("unit", "f8"),
        ("weight", "f8"),
        ("mean", "f8"),
        ("variance", "f8"),
        # The mean squared error of late, in units.
        ("noise", "f8"),
        ("count", "i8"),
        # The largest recent distances of a label from the mean, falling.
        ("extremes", "f8", (4,)),
    ]
)

FIRST_LABELS = 16
"""Up to this many labels, `start_from` sets the moments."""

_USUAL_DEVIATIONS = 6.0
_FARTHEST = 100.0
_EXTREMES_FADE = 1.0 - 1e-4
_NOISE_MEMORY = 1000.0
_LEAST_NOISE = 0.01
_UNIT_SLACK = 1.25
_SETTLED_COUNT = 30.0


@kernel(inline=True)
def observe_label(target: Record, label: float, weight: float) -> float:
    """Update the moments, and return the label to learn from."""
    given, deviation = label, label - target.mean
    target.count += 1
    if not target.logistic:
        # A far label is clipped unless several as far came lately: rare large values are real, one is not.
        size = abs(deviation)
        for place in range(len(target.extremes)):
            faded = target.extremes[place] * _EXTREMES_FADE
            target.extremes[place], size = max(faded, size), min(faded, size)
        reach = max(_USUAL_DEVIATIONS * math.sqrt(target.variance), 2.0 * target.extremes[3])
        deviation = max(-reach, min(deviation, reach))
        label = target.mean + deviation if target.count > FIRST_LABELS else given
    target.weight += weight
    rate = weight / target.weight
    target.mean += rate * deviation
    target.variance = (1.0 - rate) * (target.variance + rate * deviation * deviation)
    if target.logistic and target.weight * target.variance < _SETTLED_COUNT:
        # Newton steps alone near a rare class's log-odds very slowly.
        positives = target.mean * target.weight
        target.offset = math.log((positives + 1.0) / (max(target.weight - positives, 0.0) + 1.0))
    return label


@kernel(inline=True)
def standard_label(target: Record, label: float) -> float:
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
def observe_error(target: Record, error: float) -> None:
    target.noise += (error * error - target.noise) * max(2.0 / (target.count + 8), 1.0 / _NOISE_MEMORY)


@kernel
def unit_is_stale(target: Record) -> bool:
    """The unit follows the labels' spread in rare steps, so that the members' problem holds still."""
    if target.logistic or target.variance == 0.0:
        return False
    square, slack = target.unit * target.unit, _UNIT_SLACK * _UNIT_SLACK
    return not square / slack <= target.variance <= square * slack


@kernel(inline=True)
def derivatives(target: Record, scores: Lanes, label: float) -> tuple[Lanes, Lanes]:
    """The first and second derivative of each member's loss, given a standard label."""
    if not target.logistic:
        return smaller(larger(scores - label, -_FARTHEST), _FARTHEST), splat(1.0)
    # exp(−t) as the 256th power of its series at −t/256, within 0.1%.
    small = smaller(larger(scores + target.offset, -15.0), 15.0) * (-1.0 / 256.0)
    odds = 1.0 + small * (1.0 + small * (0.5 + small * (1.0 / 6.0)))
    for _ in range(8):
        odds *= odds
    chance = 1.0 / (1.0 + odds)
    return chance - label, chance * chance * odds


@kernel(inline=True)
def derivatives_of_one(target: Record, score: float, label: float) -> tuple[float, float]:
    if not target.logistic:
        return max(-_FARTHEST, min(score - label, _FARTHEST)), 1.0
    chance = 1.0 / (1.0 + math.exp(-max(-30.0, min(score + target.offset, 30.0))))
    return chance - label, chance * (1.0 - chance)


def start_from(target: Record, labels: Floats, weights: Floats) -> None:
    """Set the moments from the first labels, around their median: any one of them may be wild."""
    middle = np.sort(labels)[[(len(labels) - 1) // 2, len(labels) // 2]]
    centre = middle[np.abs(middle).argmin()]
    distances = np.sort(np.abs(labels - centre))
    reach = _USUAL_DEVIATIONS * distances[-2:][0]
    clipped = np.clip(labels, centre - reach, centre + reach)
    mean = np.average(clipped, weights=weights)
    target["offset"] = target["mean"] = mean
    target["variance"] = np.average((clipped - mean) ** 2, weights=weights)
    target["unit"] = math.sqrt(target["variance"])
    target["extremes"] = np.append(np.minimum(distances[::-1], reach), np.zeros(4))[:4]
