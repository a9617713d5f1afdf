"""What history learns from a label: the entries' errors, the signals' weights, and how far to trust them.

An **error** is the label less the prediction without history, as that stood when the event was scored. The
signals are those of that time too, which the prediction snapshot keeps in a byte each.

The weights come from a Kalman filter, with the prediction as its offset. The **trust** is the slope of the
errors on the corrections that were made before their labels came, held within 0 and 1. So history that only
seems to help is not used.
"""

import math

import numpy as np

from occfm.kernels.arrays import Floats32, Record, unsigned
from occfm.kernels.jit import kernel
from occfm.kernels.lanes import LANES, load, splat, store, total
from occfm.solvers.adaptive.history.entries import ABSENT, MOST_COUNTED, Entries, bucket_of, way_of
from occfm.solvers.adaptive.history.signals import (
    KEYS,
    SIGNALS,
    STEPS_IN_A_DEVIATION,
    VECTORS,
    Signals,
    correction,
)
from occfm.solvers.losses import sigmoid

HISTORY_FIT = np.dtype(
    [
        ("covariance", "f4", (SIGNALS, VECTORS, LANES)),
        # Scratch space for the covariance times the signals.
        ("direction", "f4", (SIGNALS,)),
        # For each signal, the snapshots' clock when its key was last given to another field.
        ("since", "i8", (SIGNALS,)),
        # The same clock when tracking began.
        ("tracking_since", "i8"),
        # The leverage of the labels that the covariance has not yet taken in, and their count.
        ("owed", "f8"),
        ("owed_labels", "i8"),
        # Fading sums of correction · error, and of correction² · curvature.
        ("agreement", "f8"),
        ("mass", "f8"),
        # The count of labels, and the running mean of a regression's clipped errors.
        ("labels", "i8"),
        ("mean_error", "f8"),
        # The blend's `overtaken_events`, as of its last fit.
        ("overtaken", "f8"),
    ]
)

PRIOR = 0.005
"""The variance of a signal's weight before any label."""

_WANDER = 1e-8
"""The variance that each weight gains with each label."""
_LEVERAGE_PER_UPDATE = 0.05
_PRIOR_MASS = 2.0
_TRUST_KEPT = 0.9999
_PRIOR_LABELS = 5.0
"""A mean error counts this many errors of zero besides its own."""
_RECENT_KEPT = 0.7071
_LARGEST_ERROR = 6.0
_LARGEST_FOR_SPREAD = 12.0
"""These two are in spreads."""
_MEMORY = 3000


@kernel(inline=True)
def trust(fit: Record) -> float:
    """The weight of the history feature in the blend's score.

    Labels that have overtaken others speak only for their share of the events.
    """
    slope = max(0.0, min(float(fit.agreement) / float(fit.mass + _PRIOR_MASS), 1.0))
    return slope * float(fit.labels + 1) / float(fit.labels + 1 + fit.overtaken)


@kernel(inline=True)
def keep_signals(snapshot: Record, z: Floats32) -> None:
    """Write an event's signals into its snapshot."""
    for at in range(SIGNALS):
        snapshot.signals[at] = np.int8(z[at] * np.float32(STEPS_IN_A_DEVIATION))


@kernel(inline=True)
def recall_signals(fit: Record, snapshot: Record, z: Floats32) -> None:
    """Read them back, but for those that have since come to mean another field."""
    for at in range(SIGNALS):
        is_current = snapshot.clock > fit.since[at]
        z[at] = snapshot.signals[at] * np.float32(is_current / STEPS_IN_A_DEVIATION)


@kernel(inline=True)
def learn_history(
    history: Record,
    fit: Record,
    entries: Entries,
    signals: Signals,
    logistic: bool,
    score: float,
    corrected_by: float,
    label: float,
    weight: float,
) -> None:
    """Learn the label of an event that had this `score` without history, and this `correction` then."""
    fit.labels += 1
    today = correction(history, signals.z)
    if logistic:
        probability, corrected = sigmoid(score), sigmoid(score + today)
        error, curvature = label - probability, probability * (1.0 - probability)
        error_left, curvature_left = label - corrected, corrected * (1.0 - corrected)
    else:
        error = _clipped_error(history, fit, label - score)
        error_left = error - today
        curvature = curvature_left = 1.0
    fit.agreement = _TRUST_KEPT * fit.agreement + weight * corrected_by * error
    fit.mass = _TRUST_KEPT * fit.mass + weight * corrected_by * corrected_by * curvature
    _record_error(history, entries, signals, max(-_LARGEST_ERROR, min(weight * error, _LARGEST_ERROR)))
    _filter(history, fit, signals.z, weight * error_left, weight * curvature_left)


@kernel(inline=True)
def _clipped_error(history: Record, fit: Record, error: float) -> float:
    """Update a regression's spread with an error, and return that in spreads.

    It is centred, since clipping a long tail would otherwise teach the signals to lower every estimate.
    """
    rate = 1.0 / min(fit.labels, _MEMORY)
    if history.spread == 0.0 or fit.labels == 1:
        history.spread = abs(error)
    if history.spread == 0.0:
        return 0.0
    size = min(abs(error) / history.spread, _LARGEST_FOR_SPREAD)
    history.spread *= math.sqrt(1.0 + rate * (size * size - 1.0))
    clipped = max(-_LARGEST_ERROR, min(error / history.spread, _LARGEST_ERROR))
    fit.mean_error += rate * (clipped - fit.mean_error)
    return float(clipped - fit.mean_error)


@kernel(inline=True)
def _record_error(history: Record, entries: Entries, signals: Signals, error: float) -> None:
    for key in range(KEYS):
        if not signals.keys[key]:
            continue
        bucket = bucket_of(entries, signals.keys[key])
        way = way_of(entries, bucket, signals.keys[key])
        if way != ABSENT:
            entry = entries[bucket, unsigned(way)]
            entry.labels += entry.labels < MOST_COUNTED
            entry.mean_error += (error - entry.mean_error) / (entry.labels + _PRIOR_LABELS)
            entry.recent_error = _RECENT_KEPT * entry.recent_error + error
            entry.labelled_at = history.clock


@kernel(inline=True)
def _filter(history: Record, fit: Record, z: Floats32, error: float, curvature: float) -> None:
    """d = Σz, and w += error · d / (1 + curvature · z·d)."""
    d0 = d1 = d2 = d3 = d4 = d5 = splat(0.0)  # Six sums in registers, so that no addition waits for another.
    for at in range(SIGNALS):
        if history.variances[at // LANES, at % LANES] == 0.0:  # The signal has never been other than zero.
            continue
        row, value = fit.covariance[at], z[at]
        d0, d1, d2 = d0 + value * load(row, 0), d1 + value * load(row, 1), d2 + value * load(row, 2)
        d3, d4, d5 = d3 + value * load(row, 3), d4 + value * load(row, 4), d5 + value * load(row, 5)
    products = splat(0.0)
    for vector, part in enumerate((d0, d1, d2, d3, d4, d5)):
        store(fit.direction, vector * LANES, part)
        products += part * load(z, vector * LANES)
    variance = max(float(total(products)), 0.0)
    step = error / (1.0 + curvature * variance)
    for vector in range(VECTORS):
        moved = load(history.weights, vector) + step * load(fit.direction, vector * LANES)
        store(history.weights, vector, moved)
    _shrink_covariance(fit, variance, curvature)


@kernel(inline=True)
def _shrink_covariance(fit: Record, variance: float, curvature: float) -> None:
    """As in `dense_covariance.py`, one label stands in for all since the last, by their leverage."""
    fit.owed += curvature * variance
    fit.owed_labels += 1
    if fit.owed < _LEVERAGE_PER_UPDATE or variance == 0.0:
        return
    # With a square root on both sides of ddᵀ, rounding leaves the covariance symmetric.
    factor = math.sqrt(min(fit.owed / (1.0 + fit.owed), 0.99) / variance)
    for at in range(SIGNALS):
        fit.direction[at] *= factor
    for at in range(SIGNALS):
        row = fit.covariance[at]
        for vector in range(VECTORS):
            store(row, vector, load(row, vector) - fit.direction[at] * load(fit.direction, vector * LANES))
        if row[at // LANES, at % LANES] < PRIOR:
            row[at // LANES, at % LANES] += _WANDER * min(fit.owed_labels, 100_000)
    fit.owed = 0.0
    fit.owed_labels = 0
