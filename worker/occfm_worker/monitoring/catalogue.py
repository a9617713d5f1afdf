"""Every metric. The endpoint and the table in docs/reference/monitoring.md both come from here.

Names, labels and label values are public: add to them, and never rename or remove one.
"""

import itertools
import math
from collections.abc import Callable
from typing import get_args

from occfm_worker.codecs.rejects import Reason
from occfm_worker.engine.join.rules.delays import DELAY_QUANTILES
from occfm_worker.engine.statistics import CALIBRATION_EDGES, JoinOutcome
from occfm_worker.monitoring.metric import Buckets, Label, Metric, Reading
from occfm_worker.monitoring.status import LATENCY_BOUNDS_S, Cause, Phase
from occfm_worker.monitoring.views import ModelView, ShardView, WorkerView
from occfm_worker.retrier import System

STATE = Label("state", ("starting", "standby", *get_args(Phase)))
PHASE = Label("phase", get_args(Phase))
SYSTEM = Label("system", get_args(System))
INPUT = Label("input", ("features", "labels"))
OUTCOME = Label("outcome", tuple(outcome.name.lower() for outcome in JoinOutcome))
REASON = Label("reason", tuple(reason.value for reason in Reason))
CAUSE = Label("cause", get_args(Cause))
PREDICTOR = Label("predictor", ("model", "linear"))
COMPARATOR = Label("comparator", ("constant", "linear", "hindsight"))
ANY_PREDICTOR = PREDICTOR._replace(more="and for `occfm_loss_total` each challenger's name")
SEGMENT = Label("segment", (), "each of `metrics.segments`. A second label, `value`, has the segment's value")
FRACTION = Label("share", tuple(f"{fraction:g}" for fraction in DELAY_QUANTILES))
BIN = Label("bin", tuple(f"{tenth / 10:.1f}-{(tenth + 1) / 10:.1f}" for tenth in range(10)))
_RANGES = tuple(itertools.pairwise((0, *CALIBRATION_EDGES, 1)))
RANGE = Label("range", tuple(f"{low:g}-{high:g}" for low, high in _RANGES), within=BIN)
_RANGE_LABELS = [
    {BIN.name: BIN.values[int(10 * low)], RANGE.name: value}
    for (low, _), value in zip(_RANGES, RANGE.values, strict=True)
]


def _recent_auc(shard: ModelView) -> Reading:
    if shard.fixed.task != "classification":
        return None
    return math.nan if shard.statistics.recent_auc is None else shard.statistics.recent_auc


def _learned_delays(shard: ModelView) -> Reading:
    delays_s = shard.statistics.learned_delay_s
    if delays_s is None:
        return None
    return dict(zip(FRACTION.values, delays_s.values(), strict=True)) if delays_s else {}


def _segment_errors(shard: ModelView) -> Reading:
    return [
        ({"segment": name, "value": value}, float(predicted - observed))
        for name, segment in shard.statistics.segments.items()
        for value, (_weight, _loss, predicted, observed) in segment.since().items()
    ]


def _recent_column(column: int) -> Callable[[ModelView], Reading]:
    """A reader of one column of `Statistics.recent_calibration`."""

    def read(shard: ModelView) -> Reading:
        table = shard.statistics.recent_calibration
        if table is None or shard.fixed.task != "classification":
            return None
        return list(zip(_RANGE_LABELS, table[:, column].tolist(), strict=True))

    return read


# One entry a paragraph reads better than one argument a line.
# fmt: off
WORKER_METRICS: tuple[Metric[WorkerView], ...] = (
    Metric("occfm_worker_state", "gauge",
           "1 for the state that `/readyz` reports.",
           lambda worker: {worker.state: 1}, STATE),
    Metric("occfm_loop_age_seconds", "gauge",
           "The longest time since the worker or one of its shards last showed that it is not hung.",
           lambda worker: worker.loop_age_s),
    Metric("occfm_outage", "gauge",
           "1 while the worker cannot reach the system and is retrying.",
           lambda worker: dict.fromkeys(worker.outages, 1), SYSTEM),
    Metric("occfm_inputs_misaligned", "gauge",
           "1 while there are several shards, and the input topics have unequal partition counts.",
           lambda worker: worker.status.inputs_misaligned),
    Metric("occfm_recoveries_total", "counter",
           "Times that the worker began to recover a shard, a first start included.",
           lambda worker: worker.status.recoveries),
)

SHARD_METRICS: tuple[Metric[ShardView], ...] = (
    Metric("occfm_shard_phase", "gauge",
           "1 for the shard's phase. `paused`: too many records are bad, or the disk is full. `stalled`: no "
           "progress for 15 s.",
           lambda shard: {shard.status.phase_now: 1}, PHASE),
    Metric("occfm_shard_start_timestamp_seconds", "gauge",
           "When this worker last began to recover the shard. The shard's counters start then.",
           lambda shard: shard.status.started_s),
    Metric("occfm_predictions_total", "counter",
           "Predictions committed: one for each accepted event.",
           lambda shard: shard.status.predictions),
    Metric("occfm_labels_total", "counter",
           "Labels accepted.",
           lambda shard: shard.growth(lambda counts: counts.labels)),
    Metric("occfm_examples_total", "counter",
           "Events whose outcome became known.",
           lambda shard: shard.growth(lambda counts: counts.examples)),
    Metric("occfm_learned_examples_total", "counter",
           "Examples that the model learned from. It leaves out those that came while it was frozen, and "
           "the negatives that `labels.negative_rate` dropped.",
           lambda shard: shard.growth(lambda counts: counts.learned)),
    Metric("occfm_example_weight_total", "counter",
           "The total weight of the examples. Divide `occfm_loss_total` by it for the mean loss.",
           lambda shard: shard.growth(lambda counts: counts.weight)),
    Metric("occfm_loss_total", "counter",
           "The weighted sum of log loss or squared error, for the published scores and for each other "
           "learner.",
           lambda shard: shard.growth_by(lambda counts: counts.loss | counts.challenger_loss), ANY_PREDICTOR),
    Metric("occfm_segment_weight_total", "counter",
           "The total weight of the examples in each value of a segment. Divide the other segment metrics "
           "by it for their means.",
           lambda shard: shard.segments("weight"), SEGMENT),
    Metric("occfm_segment_loss_total", "counter",
           "The weighted sum of the loss in each value of a segment.",
           lambda shard: shard.segments("loss"), SEGMENT),
    Metric("occfm_segment_predicted_total", "counter",
           "The weighted sum of the published probabilities or estimates in each value of a segment.",
           lambda shard: shard.segments("predicted"), SEGMENT),
    Metric("occfm_segment_observed_total", "counter",
           "The weighted sum of the labels in each value of a segment. Where labels can be negative, use "
           "`occfm_lifetime_segment_error`.",
           lambda shard: shard.segments("observed"), SEGMENT),
    Metric("occfm_join_outcomes_total", "counter",
           "What happened to events and labels in the join.",
           lambda shard: shard.growth_by(lambda counts: counts.join), OUTCOME),
    Metric("occfm_label_delay_seconds", "histogram",
           "The delay from an event to its label, in event time.",
           lambda shard: shard.label_delays()),
    Metric("occfm_prediction_latency_seconds", "histogram",
           "The delay from an event's own time to the commit of its prediction.",
           lambda shard: Buckets(LATENCY_BOUNDS_S, shard.status.latency_counts, shard.status.latency_sum_s)),
    Metric("occfm_dead_letters_total", "counter",
           "Records sent to the dead-letter topic.",
           lambda shard: shard.status.dead_letters, REASON),
    Metric("occfm_skipped_records_total", "counter",
           "Records that `where` left out, or whose exploded array was empty.",
           lambda shard: shard.status.skipped, INPUT),
    Metric("occfm_retimed_records_total", "counter",
           "Records whose time was far ahead of the rest of their partition, and was corrected to that of "
           "their neighbours.",
           lambda shard: shard.status.retimed, INPUT),
    Metric("occfm_unlearned_timestamp_seconds", "gauge",
           "When this worker last saw many events or labels go unlearned for this cause, or 0.",
           lambda shard: shard.status.unlearned_s, CAUSE),
    Metric("occfm_model_evictions_total", "counter",
           "Features that were dropped from the model to stay within `model.max_features`.",
           lambda shard: shard.growth(lambda counts: counts.model.evictions)),
    Metric("occfm_merges_total", "counter",
           "Model deltas from other shards that were merged into the model.",
           lambda shard: shard.status.merges),
    Metric("occfm_checkpoints_total", "counter",
           "Checkpoints written.",
           lambda shard: shard.status.checkpoints),
    Metric("occfm_checkpoint_failures_total", "counter",
           "Attempts to write a checkpoint that failed.",
           lambda shard: shard.status.checkpoint_failures),
    Metric("occfm_prune_failures_total", "counter",
           "Failed attempts to delete old checkpoints, models or model deltas from the store.",
           lambda shard: shard.status.prune_failures),
    Metric("occfm_corrupt_checkpoints_total", "counter",
           "Checkpoints that recovery skipped because they were corrupt.",
           lambda shard: shard.status.corrupt_checkpoints),
    Metric("occfm_replayed_steps_total", "counter",
           "Steps that recovery repeated from the journal.",
           lambda shard: shard.status.replayed_steps),
    Metric("occfm_replay_mismatches_total", "counter",
           "Repeated steps whose scores differed from the published ones.",
           lambda shard: shard.status.digest_mismatches),
    Metric("occfm_aborted_transactions_total", "counter",
           "Transactions that aborted on this worker. Each is followed by a recovery.",
           lambda shard: shard.status.aborted_transactions),
    Metric("occfm_retries_total", "counter",
           "Calls to an outside system that failed and were repeated.",
           lambda shard: shard.status.retries, SYSTEM),
)

MODEL_METRICS: tuple[Metric[ModelView], ...] = (
    Metric("occfm_lag_records", "gauge",
           "Offsets on the broker that no committed step has taken.",
           lambda shard: shard.status.lag_records, INPUT),
    Metric("occfm_lag_seconds", "gauge",
           "The age of the oldest record that no committed step has taken, or 0.",
           lambda shard: shard.status.lag_s, INPUT),
    Metric("occfm_open_events", "gauge",
           "Events whose outcome is not known yet.",
           lambda shard: shard.statistics.open_events),
    Metric("occfm_pending_records", "gauge",
           "Records that the join holds: open events, labels that wait for their event, and ids kept to "
           "detect duplicates.",
           lambda shard: shard.statistics.pending),
    Metric("occfm_pending_records_limit", "gauge",
           "The setting `labels.max_pending`.",
           lambda shard: shard.fixed.max_pending),
    Metric("occfm_label_window_seconds", "gauge",
           "How long an event waits for its label: `labels.window`, or what `auto` has come to.",
           lambda shard: shard.statistics.window_s),
    Metric("occfm_learns_corrections", "gauge",
           "1 while explicit labels often bring a positive after a 0, so that the positive replaces it.",
           lambda shard: shard.statistics.learns_corrections),
    Metric("occfm_labels_silent", "gauge",
           "1 while events flow and no label has come for longer than `occfm_label_silence_limit_seconds`, "
           "or on one partition for longer than its own limit.",
           lambda shard: shard.statistics.labels_silent),
    Metric("occfm_label_silence_limit_seconds", "gauge",
           "The gap between labels that counts as an outage: `labels.idle`, or more where labels are rare.",
           lambda shard: shard.statistics.silence_limit_s),
    Metric("occfm_learned_delay_seconds", "gauge",
           "The estimated delay within which a fraction of the positives arrive. The label `share` is that "
           "fraction. Only with early learning.",
           _learned_delays, FRACTION),
    Metric("occfm_regret", "gauge",
           "The model's lifetime loss minus the comparator's. It can fall and can be negative.",
           lambda shard: shard.status.regret or None, COMPARATOR),
    Metric("occfm_regret_standard_error", "gauge",
           "The sampling error of the regret against `hindsight`. 0 while that is exact.",
           lambda shard: shard.status.hindsight_error),
    Metric("occfm_lifetime_events", "gauge",
           "Events scored since the shard's first step.",
           lambda shard: shard.statistics.events),
    Metric("occfm_lifetime_weight", "gauge",
           "The total weight of the examples since the first step. Divide regret and the other lifetime "
           "sums by it for their means.",
           lambda shard: shard.statistics.weight),
    Metric("occfm_lifetime_loss", "gauge",
           "The weighted sum of losses since the first step.",
           lambda shard: shard.statistics.loss, PREDICTOR),
    Metric("occfm_lifetime_predicted", "gauge",
           "The weighted sum of the examples' published probabilities or estimates since the first step.",
           lambda shard: shard.statistics.prediction_sum),
    Metric("occfm_lifetime_observed", "gauge",
           "The weighted sum of the examples' labels since the first step.",
           lambda shard: shard.statistics.label_sum),
    Metric("occfm_lifetime_segment_error", "gauge",
           "The weighted sum of prediction minus label in each value of a segment, since the segment began.",
           _segment_errors, SEGMENT),
    Metric("occfm_recent_auc", "gauge",
           "AUC of the recent examples; NaN until both classes are seen. Classification only.",
           _recent_auc),
    Metric("occfm_recent_group_auc", "gauge",
           "The mean AUC within the lists of the recent examples, with position held fixed. Absent until "
           "some list has had different labels.",
           lambda shard: shard.statistics.recent_group_auc),
    Metric("occfm_recent_weight", "gauge",
           "The weight of the recent examples in each `range` of published probability. The ranges are about "
           "evenly spaced in log-odds, and `bin` is the tenth that holds each. Classification only.",
           _recent_column(0), RANGE),
    Metric("occfm_recent_predicted", "gauge",
           "The weighted sum of the recent examples' probabilities in each range.",
           _recent_column(1), RANGE),
    Metric("occfm_recent_observed", "gauge",
           "The weighted sum of the recent examples' labels in each range.",
           _recent_column(2), RANGE),
    Metric("occfm_model_version", "gauge",
           "The number of the last committed step.",
           lambda shard: shard.status.version),
    Metric("occfm_model_frozen", "gauge",
           "1 while the model does not learn: from `occfm model freeze`, or a freeze by the guard, until "
           "`occfm model resume`.",
           lambda shard: shard.statistics.frozen),
    Metric("occfm_guard_tripped", "gauge",
           "1 from when the guard trips until `occfm model resume` or a rollback.",
           lambda shard: shard.statistics.guard_tripped),
    Metric("occfm_model_examples", "gauge",
           "Examples that the current model has learned.",
           lambda shard: shard.statistics.model.examples),
    Metric("occfm_model_features", "gauge",
           "Features in the model.",
           lambda shard: shard.statistics.model.features),
    Metric("occfm_model_rank", "gauge",
           "Factors in the model.",
           lambda shard: shard.statistics.model.rank),
    Metric("occfm_model_nuclear_norm", "gauge",
           "An upper bound on the nuclear norm of the model's matrix.",
           lambda shard: shard.statistics.model.nuclear_norm),
    Metric("occfm_model_radius", "gauge",
           "The radius: the limit on the nuclear norm of the model's matrix.",
           lambda shard: shard.statistics.model.radius),
    Metric("occfm_checkpoint_timestamp_seconds", "gauge",
           "When the newest checkpoint was written, or 0. `time()` minus this is its age.",
           lambda shard: shard.status.checkpoint_time_s or 0),
    Metric("occfm_checkpoint_size_bytes", "gauge",
           "The size of the newest checkpoint.",
           lambda shard: shard.status.checkpoint_bytes),
    Metric("occfm_checkpoint_interval_seconds", "gauge",
           "The setting `checkpoint.interval`.",
           lambda shard: shard.fixed.checkpoint_interval_s),
)

INFO: Metric[WorkerView] = Metric(
    "occfm_info", "gauge",
    "Always 1, with the labels `version`, `task` and `solver`.",
    lambda _: 1)

ASSIGNED: Metric[bool] = Metric(
    "occfm_shard_assigned", "gauge",
    "For every `shard` of the application: 1 if this worker runs it.",
    lambda assigned: assigned)
# fmt: on
