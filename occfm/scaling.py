"""Online scaling of numeric values, from the past alone.

A value stays linear within a few times its feature's typical size and grows as a logarithm beyond, and is
then divided by the root mean square of such values. So units do not matter, a linear relation stays
linear, and neither a heavy tail nor one wild value can swamp the rest. A feature that is always 1 stays 1.
"""

import math

import numpy as np

from occfm.jit import kernel

SCALE = np.dtype([("count", "f8"), ("typical", "f8"), ("rms", "f8")])
"""One feature's statistics. `typical` is a geometric mean of magnitudes. All are zero at first."""

LARGEST = 8.0
"""No scaled value is larger in magnitude."""

_KNEE = 5.0


@kernel(_nrt=False)
def _compressed(size: float, typical: float) -> float:
    knee = _KNEE * typical
    return size if size <= knee else knee * (1.0 + math.log(size / knee))


@kernel(_nrt=False)
def scaled_value(scale: np.void, value: float) -> float:
    if scale["count"] == 0.0:
        return math.copysign(1.0, value)
    return math.copysign(min(_compressed(abs(value), scale["typical"]) / scale["rms"], LARGEST), value)


@kernel(_nrt=False)
def observe_value(scale: np.void, value: float) -> None:
    size, count = abs(value), scale["count"] + 1.0
    scale["count"] = count
    if count == 1.0:
        scale["typical"] = scale["rms"] = size
    elif size != scale["typical"] or size != scale["rms"]:
        # Later values weigh more, and early steps may be long, so that a wild first value is soon forgotten.
        rate, longest = 2.0 / (count + 1.0), 3.0 + 100.0 / count
        typical = scale["typical"] * math.exp(
            rate * max(-longest, min(math.log(size / scale["typical"]), longest))
        )
        kept = min(_compressed(size, typical), LARGEST * _KNEE * typical)
        square = scale["rms"] ** 2
        scale["typical"] = typical
        scale["rms"] = min(math.sqrt(square + rate * (kept * kept - square)), LARGEST * typical)
