"""Online scaling of numeric values, from the past alone.

A value stays linear within a few times its feature's typical size, and grows as a logarithm beyond. It is
then standardised, and also centred if nearly every example has the feature. So units do not matter, a linear
relation stays linear, and neither a heavy tail nor one wild value can swamp the rest. A feature that is
always 1 stays 1.
"""

import math

import numpy as np

from occfm.kernels.jit import kernel

SCALE = np.dtype([(name, "f8") for name in ("count", "typical", "tail", "mean", "variance", "absences")])
"""One feature's statistics, all zero at first.

`typical` is the geometric mean of the values' sizes. `tail` is the mean of log²(size / typical) over the
larger values, with their signs: near zero unless one side is long. `mean` and `variance` are those of the
compressed values.
"""

LARGEST = 8.0
"""No scaled value is larger in size."""

# Zero means absent, so centring would make a zero look average. Whether a feature has too many for that is
# settled early, since a later change would upset what the model has learned.
_TRIAL = 1024
_MOST_ABSENCES = 0.01


@kernel
def _compressed(value: float, typical: float, tail: float) -> float:
    # Counts and amounts that span orders of magnitude do best as logarithms, so their knee comes early.
    size, knee = abs(value), typical * max(1.0, min(20.0 - 36.0 * abs(tail), 8.0))
    return value if size <= knee else math.copysign(knee * (1.0 + math.log(size / knee)), value)


@kernel
def scaled_value(scale: np.void, value: float) -> float:
    count, mean, square = scale["count"], scale["mean"], scale["variance"]
    if count == 0.0 or (square == 0.0 and value == mean):
        return math.copysign(1.0, value)
    value = _compressed(value, scale["typical"], scale["tail"])
    if square > 0.0 and scale["absences"] <= _MOST_ABSENCES * _TRIAL:
        # A mean near zero does no harm, and following its noise would.
        centre = mean**3 / (mean * mean + 0.1 * square)
        value, mean = value - centre, mean - centre
    square += mean * mean
    # Counting the value itself keeps it modest while the statistics rest on few.
    value /= math.sqrt((count * square + value * value) / (count + 1.0))
    return max(-LARGEST, min(value, LARGEST))


@kernel
def observe_value(scale: np.void, value: float, absences: int) -> None:
    """Take in a value that is not zero, after `absences` examples without the feature."""
    count = scale["count"] + 1.0
    scale["count"] = count
    if count == 1.0:
        scale["typical"], scale["mean"] = abs(value), value
        return
    if count <= _TRIAL:
        scale["absences"] += absences * (1.0 if count > 32 else 32.0)  # An early one decides at once.
    if scale["variance"] == 0.0 and value == scale["mean"]:
        return
    # Later values weigh more, and early steps may be long, so that a wild first value is soon forgotten.
    rate, slack = 2.0 / (count + 1.0), 100.0 / count
    step = max(-3.0 - slack, min(math.log(abs(value) / scale["typical"]), 3.0 + slack))
    typical = scale["typical"] * math.exp(rate * step)
    scale["tail"] += (math.copysign(max(0.0, min(step, 3.0)) ** 2, value) - scale["tail"]) / (count + 8.0)
    deviation, variance = _compressed(value, typical, scale["tail"]) - scale["mean"], scale["variance"]
    if variance > 0.0:
        reach = (LARGEST + slack) * math.sqrt(variance)
        deviation = max(-reach, min(deviation, reach))
    widest = LARGEST * typical
    scale["typical"] = typical
    scale["mean"] = max(-widest, min(scale["mean"] + rate * deviation, widest))
    scale["variance"] = min((1.0 - rate) * (variance + rate * deviation * deviation), widest * widest)
