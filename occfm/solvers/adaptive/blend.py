"""The blend: weights for late labels, fitted to what the experts said when each event was scored.

The mix is judged by scores that are computed when the label comes. By then the members have learned the
event's neighbours in time, so the mix trusts the fastest of them, which is the worst when labels are late.

The blend is a ridge regression of the label on z, the scores in the event's prediction snapshot. Its weights
w minimise

    Σ_labelled loss(w·z, label) + open_weight · Σ_open loss(w·z, open_label) + ½ Σ_k ridge_k (w_k − prior_k)²

- **Labelled events** each count as the quadratic that touches their loss at the weights of the time.
- **Open events** are scored but not yet labelled. The labels that come first may be no fair sample, so each
  open event counts as a faint example, whose label is the mean to be expected of an open event.
- **The prior** is the mix if the stream looks shuffled, since lateness then changes nothing. The more that
  labels depend on their neighbours, the more it is a cautious model. Until labels come, it is all there is.

A lag is the count of events scored between an event and its label.
"""

import math

import numpy as np

from occfm.kernels.arrays import Floats, Record
from occfm.kernels.jit import kernel
from occfm.kernels.lanes import LANES
from occfm.solvers.adaptive.hyperparameters import LINEAR
from occfm.solvers.adaptive.normal_equations import RIGHT_SIDE, TERMS, add_observation, scale_equations, solve
from occfm.solvers.adaptive.snapshot import CLOSED, STEPS_IN_A_UNIT, clipped, score_at
from occfm.solvers.losses import sigmoid

MIX_TERM, LINEAR_TERM, BIAS_TERM = range(LANES, TERMS)
"""z has a term for each member, and then the mix, the linear expert and the constant 1."""

BLEND = np.dtype(
    [
        ("weights", "f8", (TERMS + 1,)),
        # The normal equations of the labelled events, and of the open ones as if their labels were zero.
        ("labelled", "f8", (TERMS, TERMS + 1)),
        ("open", "f8", (TERMS, TERMS + 1)),
        # Σ z / unit over open events. Times their expected label, it completes their right-hand side.
        ("open_terms", "f8", (TERMS,)),
        ("open_count", "f8"),
        # Open events fade, since some never get a label. One weighs exp(its snapshot's `fade` − this).
        ("fade", "f8"),
        # The count of snapshots issued, and the longest recent lag.
        ("clock", "i8"),
        ("lag", "f8"),
        # Sums over the snapshots that came back: of 1, the weight v, v · lag, v · lag² and v · lag · label.
        ("returns", "f8", (5,)),
        # A leaky sum of the labels' deviations from their mean, its mean square, and their mean square.
        ("run", "f8"),
        ("run_square", "f8"),
        ("label_square", "f8"),
        # How far the mix's latest predictions lie above the constant's, and how many there have been.
        ("shift", "f8"),
        ("shift_count", "i8"),
        # The count of labels and the clock at the last fit.
        ("fitted_labels", "i8"),
        ("fitted_clock", "i8"),
    ]
)
_COUNT, _WEIGHT, _LAG, _LAG_SQUARE, _LAG_LABEL = range(5)
"""The sums in `returns`."""

BLEND_SCRATCH = np.dtype(
    [
        ("z", "f8", (TERMS + 1,)),
        ("row", "f8", (TERMS + 1,)),
        ("equations", "f8", (TERMS, TERMS + 1)),
        ("prior", "f8", (TERMS,)),
        ("ridges", "f8", (TERMS,)),
    ]
)

# The loss of one event.
_LONGEST_STEP = 12.0
"""In units of the label. It bounds the Newton step that one event asks for."""
_LEAST_OPEN_CURVATURE = 0.02
_OPEN_WEIGHT = 0.1
"""What an open event counts for, against a labelled one."""
_UNORDERED_OPEN_WEIGHT = 0.3
"""It counts for up to this much more where labels overtake each other."""

# The prior.
_RIDGE = 180.0
_BIAS_RIDGE = 4.0
_CAUTIOUS_LINEAR_EXPERT = 0.4
_CAUTIOUS_LINEAR_MEMBER = 0.2
"""The cautious model is this much of the two linear models, and the rest is the constant."""
_SHUFFLED_DEPENDENCE = 1.5
"""A shuffled stream's dependence stays under this."""
_HALF_CAUTIOUS_EXCESS = 3.0
"""With this much more dependence, the prior is half way to the cautious model."""
_LEAST_CAUTION = 0.05
_SHORT_LAG = 30.0
"""Labels with this lag count as half late."""

# The lengths of running means, in events.
_RUN_LENGTH = 128.0
_RUN_MEMORY = 20_000.0
_SHIFT_PRIOR_COUNT = 32.0
_SHIFT_MEMORY = 300.0
_SHIFT_WEIGHT = 100.0
_LAG_DECAY = 1.0 - 1e-5
_LEAST_MEMORY = 20_000.0
_INDEPENDENT_LABELS_OF_MEMORY = 1000.0
_LAGS_OF_MEMORY = 10.0
_MOST_LABELS_BETWEEN_FITS = 32


def start_blend(blend: Record) -> None:
    """Make a new blend equal to the mix."""
    blend["weights"][MIX_TERM] = 1.0


def forget_open_events(blend: Record) -> None:
    """Take every open event out of the regression."""
    blend["open"] = blend["open_terms"] = blend["open_count"] = 0


@kernel
def open_event(blend: Record, logistic: bool, snapshot: Record, scratch: Record) -> None:
    """Add an event that has just been scored to the open ones."""
    snapshot.fade = blend.fade
    _add_open_event(blend, logistic, snapshot, 1.0, scratch)
    if logistic:
        shift = sigmoid(score_at(snapshot, snapshot.mix)) - sigmoid(snapshot.constant)
    else:
        shift = clipped(snapshot.mix)
    blend.shift_count += 1
    blend.shift += (shift - blend.shift) / min(blend.shift_count + _SHIFT_PRIOR_COUNT, _SHIFT_MEMORY)


@kernel
def close_event(blend: Record, logistic: bool, snapshot: Record, scratch: Record) -> None:
    """Take an event out of the open ones, if it is among them."""
    if 0.0 <= snapshot.fade <= blend.fade:
        faded_weight = math.exp(snapshot.fade - blend.fade)
        _add_open_event(blend, logistic, snapshot, -faded_weight, scratch)
        snapshot.fade = CLOSED


@kernel
def add_labelled_event(
    blend: Record, logistic: bool, snapshot: Record, label: float, weight: float, scratch: Record
) -> None:
    """Add the second-order expansion of an event's loss around the score that today's weights give it."""
    _read_terms(snapshot, scratch.z)
    score = 0.0
    for term in range(TERMS):
        score += blend.weights[term] * scratch.z[term]
    if logistic:
        probability = sigmoid(snapshot.constant + score)
        gradient = probability - label
        curvature = max(probability * (1.0 - probability), abs(gradient) / _LONGEST_STEP)
    else:
        error = score - (label - snapshot.constant) / snapshot.unit
        gradient = max(-_LONGEST_STEP, min(error, _LONGEST_STEP))
        curvature = 1.0
    response = curvature * score - gradient
    add_observation(blend.labelled, scratch.z, weight * curvature, weight * response, scratch.row)


@kernel(inline=True)
def observe_lag(blend: Record, lag: int, label: float, weight: float) -> None:
    """Record that a snapshot came back after `lag` events. The weight is zero if no label is learned."""
    blend.lag = max(blend.lag * _LAG_DECAY, lag)
    blend.returns[_COUNT] += 1.0
    if weight > 0.0:
        blend.returns[_WEIGHT] += weight
        blend.returns[_LAG] += weight * lag
        blend.returns[_LAG_SQUARE] += weight * lag * lag
        blend.returns[_LAG_LABEL] += weight * lag * label


@kernel(inline=True)
def observe_deviation(blend: Record, deviation: float, labels: int) -> None:
    """Follow how far labels come in runs, given the latest one's weighted deviation from their mean.

    If labels are independent, `run_square` tends to `label_square`.
    """
    blend.run = blend.run * (1.0 - 1.0 / _RUN_LENGTH) + deviation
    rate = 1.0 / min(labels, _RUN_MEMORY)
    blend.run_square += rate * (blend.run * blend.run * (2.0 / _RUN_LENGTH) - blend.run_square)
    blend.label_square += rate * (deviation * deviation - blend.label_square)


@kernel(inline=True)
def is_fit_due(blend: Record, labels: int) -> bool:
    """Whether labels are late, and enough of them have come since the last fit."""
    interval = min(labels // 8, _MOST_LABELS_BETWEEN_FITS)
    return bool(blend.lag > 0.0 and labels - blend.fitted_labels > interval)


@kernel
def fit(blend: Record, target: Record, scratch: Record) -> None:
    """Solve for the blend's weights."""
    # `dependence` is how many of this stream's labels say as much as one label of a shuffled stream.
    autocorrelation_time = max(blend.run_square / max(blend.label_square, 1e-300), 1.0)
    dependence = autocorrelation_time + _dependence_from_shift(blend, target)
    # These two lie between 0 and 1. Caution is needed only where labels are both late and dependent.
    lateness = blend.lag / (blend.lag + _SHORT_LAG)
    excess = max(dependence - _SHUFFLED_DEPENDENCE, 0.0)
    caution = lateness * excess / (excess + _HALF_CAUTIOUS_EXCESS)

    _forget_labelled_events(blend, target.count, dependence)
    _fade_open_events(blend)
    open_label, open_weight = _expect_of_open_events(blend.returns, target.mean)
    open_weight *= caution * math.sqrt(dependence / autocorrelation_time)

    # With labels that come at once, the prior is so strong that the blend is the mix.
    prior_strength = dependence / (lateness * (caution + _LEAST_CAUTION) + 1e-6)
    _set_prior(scratch, caution, prior_strength)
    _sum_equations(blend, open_label, open_weight, scratch)
    solve(scratch.equations, scratch.ridges, blend.weights)


@kernel(inline=True)
def _dependence_from_shift(blend: Record, target: Record) -> float:
    """Old labels say less about a stream that has moved on. That shows as a shift in its predictions."""
    variance = target.variance + 1 / target.count if target.logistic else 1.0
    return float(_SHIFT_WEIGHT * blend.shift**2 / variance)


@kernel(inline=True)
def _forget_labelled_events(blend: Record, labels: int, dependence: float) -> None:
    """Decay their sums by the labels since the last fit."""
    open_events = max(blend.open_count, 0.0)
    memory = _LEAST_MEMORY + _INDEPENDENT_LABELS_OF_MEMORY * dependence + _LAGS_OF_MEMORY * open_events
    kept = max(math.exp((blend.fitted_labels - labels) / memory), 0.5)
    blend.fitted_labels = labels
    scale_equations(blend.labelled, kept)
    for part in range(len(blend.returns)):
        blend.returns[part] *= kept


@kernel(inline=True)
def _fade_open_events(blend: Record) -> None:
    """Decay their sums by the events since the last fit. They last for about the longest lag."""
    fade = (blend.clock - blend.fitted_clock) / (blend.lag + _MOST_LABELS_BETWEEN_FITS)
    blend.fitted_clock = blend.clock
    blend.fade += fade
    kept = math.exp(-fade)
    scale_equations(blend.open, kept)
    blend.open_count *= kept
    for term in range(TERMS):
        blend.open_terms[term] *= kept


@kernel(inline=True)
def _expect_of_open_events(returns: Floats, mean_label: float) -> tuple[float, float]:
    """The mean label of the open events, and the weight that each deserves.

    An event stays open for as long as its lag. So by Little's law, the open events are like the labelled
    ones weighted by their lags.
    """
    if returns[_LAG] == 0.0:
        return mean_label, 0.0
    mean_lag = returns[_LAG] / returns[_WEIGHT]
    label = (returns[_LAG_LABEL] + mean_lag * mean_label) / (returns[_LAG] + mean_lag)
    mean_weight = returns[_WEIGHT] / returns[_COUNT]
    return label, mean_weight * (_OPEN_WEIGHT + _UNORDERED_OPEN_WEIGHT * _disorder(returns))


@kernel(inline=True)
def _disorder(returns: Floats) -> float:
    """The squared coefficient of variation of the lags: zero if labels come in the order of their events."""
    mean_lag = returns[_LAG] / returns[_WEIGHT]
    return float(min(returns[_LAG_SQUARE] / returns[_LAG] / mean_lag - 1.0, 1.0))


@kernel(inline=True)
def overtaken_events(blend: Record) -> float:
    """About how many open events have been overtaken by later ones, whose labels may be no fair sample."""
    if blend.returns[_LAG] == 0.0:
        return 0.0
    return float(max(blend.open_count, 0.0) * max(_disorder(blend.returns), 0.0))


@kernel(inline=True)
def _set_prior(scratch: Record, caution: float, strength: float) -> None:
    """Set the prior to (1 − caution) · the mix + caution · the cautious model, and set its ridges."""
    for term in range(TERMS):
        scratch.prior[term] = 0.0
        scratch.ridges[term] = _RIDGE * strength
    scratch.prior[MIX_TERM] = 1.0 - caution
    scratch.prior[LINEAR_TERM] = caution * _CAUTIOUS_LINEAR_EXPERT
    scratch.prior[LINEAR] = caution * _CAUTIOUS_LINEAR_MEMBER
    scratch.ridges[BIAS_TERM] = _BIAS_RIDGE * strength


@kernel(inline=True)
def _sum_equations(blend: Record, open_label: float, open_weight: float, scratch: Record) -> None:
    """Add up the normal equations of the labelled events, the open events and the prior."""
    equations = scratch.equations
    for term in range(TERMS):
        for column in range(TERMS + 1):
            equations[term, column] = blend.labelled[term, column] + open_weight * blend.open[term, column]
        equations[term, term] += scratch.ridges[term]
        from_prior = scratch.ridges[term] * scratch.prior[term]
        from_open_labels = open_weight * open_label * blend.open_terms[term]
        equations[term, RIGHT_SIDE] += from_prior + from_open_labels


@kernel
def _add_open_event(blend: Record, logistic: bool, snapshot: Record, weight: float, scratch: Record) -> None:
    """Add an event's loss, but for the label's part, which `fit` supplies. A negative weight takes it out.

    The expansion is around the blend's score in the snapshot, so it is the same both times.
    """
    _read_terms(snapshot, scratch.z)
    score = clipped(snapshot.blend)
    prediction = snapshot.constant / snapshot.unit + score
    curvature = 1.0
    if logistic:
        prediction = sigmoid(prediction)
        curvature = max(prediction * (1.0 - prediction), _LEAST_OPEN_CURVATURE)
    response = curvature * score - prediction
    add_observation(blend.open, scratch.z, weight * curvature, weight * response, scratch.row)
    for term in range(TERMS):
        blend.open_terms[term] += scratch.z[term] * (weight / snapshot.unit)
    blend.open_count += weight


@kernel(inline=True)
def _read_terms(snapshot: Record, z: Floats) -> None:
    for lane in range(LANES):
        z[lane] = snapshot.members[lane] * (1.0 / STEPS_IN_A_UNIT)
    z[MIX_TERM] = clipped(snapshot.mix)
    z[LINEAR_TERM] = clipped(snapshot.linear)
    z[BIAS_TERM] = 1.0
