"""A prediction snapshot: what every expert said of an event when it was scored.

The caller keeps it, as 120 plain bytes, until the label comes. Checkpoints hold those bytes.
"""

import math

import numpy as np

from occfm.kernels.arrays import Record
from occfm.kernels.jit import kernel
from occfm.kernels.lanes import LANES
from occfm.solvers.adaptive.history.signals import SIGNALS

SNAPSHOT = np.dtype(
    [
        # The running constant's score.
        ("constant", "f8"),
        # The event's number among those that were given a snapshot, from 1. Zero makes a snapshot void.
        ("clock", "i8"),
        # The blend's `fade` when the event joined its open events, or `NEVER_OPENED`, or `CLOSED`.
        ("fade", "f8"),
        # The labels' unit. While that is unknown it is zero, and the snapshot tells only its lag.
        ("unit", "f8"),
        # Each of these scores is kept as its departure from the constant, in units.
        ("mix", "f4"),
        ("linear", "f4"),
        ("blend", "f4"),
        ("hedged", "f4"),
        ("members", "i2", (LANES,)),
        # What history added to the blend, in units; its correction before any trust; and its signals.
        ("history", "f4"),
        ("correction", "f4"),
        ("signals", "i1", (SIGNALS,)),
    ]
)

HISTORY_BYTES = 8 + SIGNALS
"""The size of the last three fields, which format 2 lacks."""

NEVER_OPENED = -1.0
CLOSED = math.inf

STEPS_IN_A_UNIT = 512.0
FARTHEST = 63.0
"""The members' scores are kept in fixed point, up to this many units."""


@kernel(inline=True)
def departure(snapshot: Record, score: float) -> float:
    """A score as the snapshot keeps it: its distance above the constant, in units, within float32."""
    return max(-1e30, min(float(score - snapshot.constant) / float(snapshot.unit), 1e30))


@kernel(inline=True)
def score_at(snapshot: Record, units: float) -> float:
    """The score that lies this many units above the snapshot's constant. It undoes `departure`."""
    return float(snapshot.constant + snapshot.unit * units)


@kernel(inline=True)
def clipped(units: float) -> float:
    """A departure, held within ±`FARTHEST`."""
    return max(-FARTHEST, min(units, FARTHEST))
