"""The compiled loop over operations.

It hands back to Python for rare work: growing the table, and maintenance such as finding atoms.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from occfm.features.example import (
    Captured,
    Example,
    admit,
    capture,
    capture_one_more,
    count_bins,
    gather,
    has_room,
)
from occfm.features.keys import HISTORY_KEY
from occfm.features.rows import Rows
from occfm.features.table import CLOCK, LIMIT, Index
from occfm.kernels.arrays import CACHE_LINE, Bools, Floats, Ints, Record, unsigned
from occfm.kernels.jit import kernel
from occfm.kernels.lanes import LANES, larger, load, magnitude, narrowed
from occfm.kernels.prefetch import prefetch
from occfm.solvers.adaptive import blend
from occfm.solvers.adaptive.bins import add_bins, sample_values
from occfm.solvers.adaptive.cells import count_sightings, has_spare_cells
from occfm.solvers.adaptive.dense_covariance import update_covariance
from occfm.solvers.adaptive.drift import detect_drift
from occfm.solvers.adaptive.field_priors import find_fields, update_scales
from occfm.solvers.adaptive.history.entries import is_crowded
from occfm.solvers.adaptive.history.fit import keep_signals, learn_history, recall_signals, trust
from occfm.solvers.adaptive.history.signals import (
    KEYS,
    correction,
    feature_value,
    find_keys,
    read_signals,
    record_event,
)
from occfm.solvers.adaptive.look_ahead import look_ahead
from occfm.solvers.adaptive.members import (
    LossTerms,
    cancel_offset_change,
    observe_width,
    refine,
    score_members,
)
from occfm.solvers.adaptive.mix import update_mix, weighted_sum
from occfm.solvers.adaptive.model import Model, Scratch
from occfm.solvers.adaptive.publishing import CONSTANT_EXPERT, LINEAR_EXPERT, publish, score_by
from occfm.solvers.adaptive.snapshot import (
    NEVER_OPENED,
    SNAPSHOT,
    STEPS_IN_A_UNIT,
    clipped,
    departure,
    score_at,
)
from occfm.solvers.adaptive.target import (
    derivatives,
    derivatives_of_one,
    is_settled,
    observe_error,
    observe_label,
    standard_label,
    unit_is_stale,
)
from occfm.solvers.adaptive.weighting import levelled, observe_weight, rescaled, tilt_of
from occfm.solvers.adaptive.window import Window, remember
from occfm.solvers.baselines.linear import learn_linear, score_linear
from occfm.solvers.hedge import FAVOURITE, SCORES, WEIGHTS, judge
from occfm.solvers.learner import NO_SNAPSHOT, Operations
from occfm.solvers.look_ahead import is_worth_looking_ahead
from occfm.solvers.losses import label_confidence

FINISHED, NEEDS_ROOM, NEEDS_ROOM_FOR_HISTORY, NEEDS_MAINTENANCE = range(4)
"""Why `run_operations` stopped."""

# With an example's weight between these, the sums stay well inside float32.
_LIGHTEST = 1e-20
_HEAVIEST = 1e6
_LONGEST_STEP = 12.0
"""In log-odds. A confident mistake has almost no curvature, and a plain Newton step would have no end."""
_EMPIRICAL_FISHER = 0.25
"""The fraction of a logistic example's evidence that is its squared gradient, and not its curvature."""
_SNAPSHOT_LINES = SNAPSHOT.itemsize // CACHE_LINE + 2
"""The most cache lines that a snapshot lies across, since it may begin anywhere in one."""


class Workspace(NamedTuple):
    """The input, scratch space and output of one call to the solver."""

    rows: Rows
    operations: Operations
    snapshots: NDArray[Any]
    """Records of the type `SNAPSHOT`."""
    snapshot_of: Ints
    issues: Bools
    """These two are `of_operation` and `issues` of the caller's `PredictionSnapshots`."""
    prescaled: bool
    """Whether the rows are already scaled, and have their bins."""
    example: Example
    scratch: Scratch
    captured: Captured
    scores: Floats
    linear_scores: Floats
    """These two have the shape (operations,): the published scores, and the linear expert's."""


@kernel
def run_operations(
    model: Model, index: Index, window: Window, work: Workspace, first: int
) -> tuple[int, int]:
    """Run the operations from `first` on. Returns the next one to run, and the reason for stopping."""
    operations, example, scratch = work.operations, work.example, work.scratch
    upcoming = 0
    for position in range(first, len(operations.row)):
        operation = unsigned(position)
        if is_worth_looking_ahead(index, operations, position):
            upcoming = look_ahead(model, index, work.rows, operations, position, scratch, upcoming)
            for line in range(_SNAPSHOT_LINES):
                prefetch(work.snapshots, work.snapshot_of[unsigned(position + 2)], line)

        # 1. Look the features up. Nothing has changed yet, so the operation can be run again.
        size = gather(index, work.rows, operations.row[operation], example, work.prescaled)
        if not work.prescaled:
            size = add_bins(model, index, example, size)
        bins = count_bins(example)
        learns = operations.weight[operation] > 0.0
        is_kept = work.snapshot_of[operation] != NO_SNAPSHOT
        snapshot = work.snapshots[work.snapshot_of[operation]] if is_kept else scratch.snapshot
        is_late = is_kept and not work.issues[operation]
        is_new_event = not is_late and (learns or is_kept)
        if learns and not (has_room(index, example, size) and has_spare_cells(model, index, size)):
            return position, NEEDS_ROOM
        if is_new_event and is_crowded(model.entries, model.history.filled, index.counters[LIMIT]):
            return position, NEEDS_ROOM_FOR_HISTORY
        _find_history(model, work, position, first)

        # 2. Score.
        score_members(model, scratch, example.rows, example.values, size)
        linear_score = score_linear(model.linear, example, bins)
        if work.prescaled:
            history = _given_history(example, bins)
        else:
            history = _history_feature(model, scratch, snapshot, is_late)
        score = score_by(model.forms.published, scratch.scores, linear_score)
        score += model.forms.of_history * history
        work.scores[operation] = max(score, 0.0) if model.forms.has_floor else score
        work.linear_scores[operation] = linear_score
        if operations.capture[operation]:
            capture(work.captured, example, size)
            capture_one_more(work.captured, HISTORY_KEY, history)

        # 3. Write down what the experts said, unless the operation brings back an earlier snapshot.
        if is_new_event:
            _write_snapshot(model, scratch, linear_score, history, snapshot, is_kept)
            if model.history.is_tracking:
                record_event(model.history, model.entries, scratch.signals)
        if not learns:
            if is_late:
                _take_back(model, scratch, snapshot, 0.0, 0.0)
            continue

        # 4. Take in the features, and teach the linear expert.
        admit(index, example, size)
        find_fields(model.fields, model.learned_under, example, size, scratch.fields)
        count_sightings(model, example, size)
        sample_values(model, index, example, bins, size)
        label = operations.label[operation]
        linear_weight = operations.weight[operation] * label_confidence(operations, position, linear_score)
        model.members.linear_square += learn_linear(
            model.linear, example, bins, index.counters[CLOCK], linear_score, label, linear_weight
        )

        # 5. Take in the label, which is clipped if it is wild, and its weight.
        confidence = label_confidence(operations, position, score)
        given_weight = _bounded(operations.weight[operation] * confidence)
        observe_weight(model.weighting, model.target.logistic, label, _bounded(operations.weight[operation]))
        model.target.tilt = tilt_of(model.weighting)
        weight = _bounded(rescaled(model.weighting, model.target.mean, given_weight))
        old_offset = model.target.offset
        label = observe_label(model.target, label, weight)
        cancel_offset_change(model.members, scratch.scores, model.target.offset - old_offset)

        # 6. Teach the hedge, the blend and history from the snapshot, and the rest from today's scores.
        if is_late:
            _take_back(model, scratch, snapshot, label, weight)
        _judge_experts(model, scratch, snapshot, is_late, label, weight, given_weight)
        label, weight = levelled(model.weighting, label, given_weight)
        weight = _bounded(weight)
        _teach_history(model, scratch, snapshot, is_late, label, weight)
        remember(window, example, size, label, weight)
        observe_width(model, scratch, example, bins)
        has_drifted = _teach_members(model, scratch, example, size, label, weight, confidence)
        publish(model, scratch.norms)
        if has_drifted or model.target.count >= model.drift.due or unit_is_stale(model.target):
            return position + 1, NEEDS_MAINTENANCE
    return len(operations.row), FINISHED


@kernel(inline=True)
def _bounded(weight: float) -> float:
    return max(_LIGHTEST, min(weight, _HEAVIEST))


@kernel(inline=True)
def _find_history(model: Model, work: Workspace, position: int, first: int) -> None:
    """Set the operation's keys. Each is found one operation ahead, so that its entry has time to arrive."""
    if not model.history.is_tracking:
        return
    operations, keys, upcoming = work.operations, work.scratch.signals.keys, work.scratch.upcoming_keys
    if position == first:
        find_keys(model.history, model.entries, work.rows, operations.row[position], upcoming)
    for key in range(KEYS):
        keys[key] = upcoming[key]
    if position + 1 < len(operations.row):
        find_keys(model.history, model.entries, work.rows, operations.row[position + 1], upcoming)


@kernel(inline=True)
def _given_history(example: Example, bins: int) -> float:
    """The history feature of a scaled row. It sorts as the last of the bins."""
    return float(example.values[bins - 1]) if bins and example.keys[bins - 1] == HISTORY_KEY else 0.0


@kernel(inline=True)
def _history_feature(model: Model, scratch: Scratch, snapshot: Record, is_late: bool) -> float:
    """It is made of the event's signals now or, for an event that was scored earlier, of those of then."""
    if not model.history.is_tracking:
        return 0.0
    if is_late:
        recall_signals(model.history_fit, snapshot, scratch.signals.z)
    else:
        read_signals(model.history, model.entries, scratch.signals)
    return feature_value(model.history, scratch.signals.z)


@kernel(inline=True)
def _teach_history(
    model: Model, scratch: Scratch, snapshot: Record, is_late: bool, label: float, weight: float
) -> None:
    """`label` and `weight` are levelled. An event that was scored without history teaches it nothing."""
    if not model.history.is_tracking or snapshot.unit == 0.0:
        return
    if is_late and not model.history_fit.tracking_since < snapshot.clock <= model.blend.clock:
        return
    score = score_at(snapshot, snapshot.blend) + model.target.tilt
    learn_history(
        model.history,
        model.history_fit,
        model.entries,
        scratch.signals,
        model.target.logistic,
        score,
        snapshot.correction,
        label,
        weight,
    )


@kernel(inline=True)
def _write_snapshot(
    model: Model, scratch: Scratch, linear_score: float, history: float, snapshot: Record, is_kept: bool
) -> None:
    """Record what the experts say now. If the caller keeps the snapshot, its event becomes an open one."""
    target = model.target
    if is_kept:
        model.blend.clock += 1
    snapshot.clock = max(model.blend.clock, 1)
    snapshot.fade = NEVER_OPENED
    snapshot.constant = model.forms.constant
    snapshot.unit = target.unit if is_settled(target) else 0.0
    if snapshot.unit == 0.0:
        return
    snapshot.linear = departure(snapshot, linear_score)
    snapshot.blend = departure(snapshot, score_by(model.forms.blend, scratch.scores, linear_score))
    hedge = model.hedge[WEIGHTS]
    snapshot.history = departure(snapshot, snapshot.constant + trust(model.history_fit) * history)
    snapshot.correction = correction(model.history, scratch.signals.z)
    favourite = snapshot.blend + snapshot.history
    snapshot.hedged = hedge[FAVOURITE] * favourite + hedge[LINEAR_EXPERT] * snapshot.linear
    if not is_kept:
        return
    if model.history.is_tracking:
        keep_signals(snapshot, scratch.signals.z)
    offset = departure(snapshot, target.offset)
    snapshot.mix = offset + weighted_sum(model.mix.weights, scratch.scores)
    for lane in range(LANES):
        snapshot.members[lane] = np.int16(clipped(offset + scratch.scores[lane]) * STEPS_IN_A_UNIT)
    if model.blend.lag > 0.0 and target.count > 0:
        blend.open_event(model.blend, target.logistic, snapshot, scratch.blend)


@kernel(inline=True)
def _was_issued(blend_state: Record, snapshot: Record) -> bool:
    """Whether this model wrote the snapshot. One that is void, or from the model's future, is ignored."""
    return bool(0 < snapshot.clock <= blend_state.clock)


@kernel(inline=True)
def _take_back(model: Model, scratch: Scratch, snapshot: Record, label: float, weight: float) -> None:
    """End an event's time as an open one. The weight is zero if no label is learned."""
    if _was_issued(model.blend, snapshot):
        blend.observe_lag(model.blend, model.blend.clock - snapshot.clock, label, weight)
        blend.close_event(model.blend, model.target.logistic, snapshot, scratch.blend)


@kernel(inline=True)
def _judge_experts(
    model: Model,
    scratch: Scratch,
    snapshot: Record,
    is_late: bool,
    label: float,
    weight: float,
    given_weight: float,
) -> None:
    """Teach the hedge and the blend, by comparing the label with the scores in the snapshot.

    The hedge's guarantee is about the weights as they were given.
    """
    target, hedge = model.target, model.hedge
    if target.unit > 0.0:
        deviation = clipped((label - target.mean) / target.unit)
        blend.observe_deviation(model.blend, weight * deviation, target.count)
    if snapshot.unit > 0.0 and (not is_late or _was_issued(model.blend, snapshot)):
        lag = model.blend.clock - snapshot.clock if is_late else 0
        hedge[SCORES, FAVOURITE] = score_at(snapshot, snapshot.blend + snapshot.history)
        hedge[SCORES, LINEAR_EXPERT] = score_at(snapshot, snapshot.linear)
        hedge[SCORES, CONSTANT_EXPERT] = snapshot.constant
        judge(hedge, target.logistic, score_at(snapshot, snapshot.hedged), label, given_weight, lag)
        if snapshot.fade >= 0.0:  # The event has been among the blend's open ones.
            blend.add_labelled_event(model.blend, target.logistic, snapshot, label, weight, scratch.blend)
    if is_late and blend.is_fit_due(model.blend, target.count):
        blend.fit(model.blend, target, scratch.blend)
        model.history_fit.overtaken = blend.overtaken_events(model.blend)


@kernel(inline=True)
def _teach_members(
    model: Model,
    scratch: Scratch,
    example: Example,
    size: int,
    label: float,
    weight: float,
    confidence: float,
) -> bool:
    """Update the mix and the members, given today's scores in `scratch`. Says whether a drift test fired."""
    target = model.target
    label = standard_label(target, label)
    gradient, curvature = derivatives(target, load(scratch.scores), label)
    mix_score = weighted_sum(model.mix.weights, scratch.scores)
    mix_gradient, mix_curvature = derivatives_of_one(target, mix_score, label)
    weight *= observe_error(target, mix_gradient)

    evidence, mix_evidence = curvature, mix_curvature
    if target.logistic:
        evidence += (gradient * gradient - curvature) * _EMPIRICAL_FISHER
        curvature = larger(curvature, magnitude(gradient) * (1.0 / _LONGEST_STEP))
        mix_curvature = max(mix_curvature, abs(mix_gradient) * (1.0 / _LONGEST_STEP))

    of_members = narrowed(model.mix.weights)
    update_mix(model.mix, scratch.scores, mix_gradient * weight, mix_curvature * weight)
    loss = LossTerms(
        gradient * weight, curvature * weight, evidence * weight, of_members * (mix_gradient * weight)
    )
    dense_variance = refine(model, scratch, example, size, loss)
    update_scales(model.fields, target.count, mix_evidence * weight)
    update_covariance(model.dense, dense_variance, mix_evidence * weight)
    return detect_drift(model.drift, target, load(scratch.scores), gradient, mix_gradient, label, confidence)
