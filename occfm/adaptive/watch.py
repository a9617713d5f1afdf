"""Cumulative-sum tests for a member that has diverged, and for interactions that have changed."""

import numpy as np

from occfm.adaptive.lanes import LANES, Lanes, larger, load, smaller, store
from occfm.adaptive.model import LINEAR, Record, inner

WATCH = np.dtype(
    [
        ("errors", "f4", (LANES,)),
        # How far each member's squared errors have run ahead of a constant's, in variances of the label.
        ("excess", "f4", (LANES,)),
        # How far the mix's have run ahead of the linear member's, and for how many examples.
        ("harm", "f8"),
        ("harm_length", "i8"),
        # The mix's usual lead over the linear member.
        ("lead", "f8"),
        # The count of examples at which Python next has work to do.
        ("due", "i8"),
        ("next_step", "i8"),
        ("next_seating", "i8"),
        ("block", "f8"),
        ("restarts", "i8"),
    ]
)

DIVERGED = 200.0


@inner
def has_drifted(watch: Record, members: Record) -> bool:
    return watch.harm > members.knobs[18] + members.knobs[19] * max(watch.lead, 0.0)


@inner
def watch_losses(
    watch: Record, members: Record, target: Record, errors: Lanes, error: float, label: float, weight: float
) -> bool:
    if target.variance == 0.0 or members.examples <= 16:
        return False
    variance, centre = (target.variance + 1.0 / target.weight, target.mean) if target.logistic else (1.0, 0.0)
    store(watch.errors, errors * errors / variance)
    beyond = smaller(load(watch.errors) - 2.0 * (label - centre) ** 2 / variance, 10.0)
    store(watch.excess, larger(load(watch.excess) + beyond, 0.0))
    harm = max(-4.0, min(error * error / variance - watch.errors[LINEAR], 4.0))
    watch.lead += (-harm - watch.lead) * 2e-4
    watch.harm = max(watch.harm + harm - members.knobs[20], 0.0)
    watch.harm_length = watch.harm_length + 1 if watch.harm > 0.0 else 0
    worst = 0.0
    for lane in range(LANES):
        worst = max(worst, watch.excess[lane])
    return worst > DIVERGED or has_drifted(watch, members)
