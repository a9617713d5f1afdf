"""Turns the rules' decisions into a plan for the learners: rows of features, and operations on those rows.

A plan's rows are the step's events, and then the older events that the step learns from. Suppose that the
events A and B come, and between them a label for X, which has waited since an earlier step:

    rows         0: A       1: B       2: X, from its payload
    operations   score row 0, learn from row 2, score row 1
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from occfm.features.rows import Rows
from occfm.kernels.arrays import Bools, Floats, Ints
from occfm.solvers.learner import NO_SNAPSHOT, Operations, PredictionSnapshots
from occfm_worker.engine.join.chunks import RecordArray
from occfm_worker.engine.join.open_events.payloads import Payloads, void_snapshots
from occfm_worker.engine.join.open_events.pending import Pending
from occfm_worker.engine.join.open_events.table import NO_DELAY, NOT_LEARNED
from occfm_worker.engine.join.rules.schedule import Schedule
from occfm_worker.engine.records import Events
from occfm_worker.settings.engine import LabelSettings

_SAMPLING_FACTOR = np.uint64(0x9E3779B97F4A7C15)
"""An odd factor, which decouples the sampling of negatives from the draw that admits events near the cap."""


class Outcomes(NamedTuple):
    """The events whose outcome becomes known in a step: the columns of `Examples` that need no score."""

    number: Ints
    time_ms: Ints
    label: Floats
    weight: Floats
    delay_ms: Floats


class Unfinished(NamedTuple):
    """What the queue cannot take until the learners have run."""

    payloads: Payloads
    """One for each row of the plan. The new events lack their scores, and the learners fill the snapshots."""
    serials: Ints
    """Shape (events,): each new event's entry, or a negative number if it has none."""


class Plan(NamedTuple):
    """What the learners are to do in a step. Hand it back to `LabelJoin.finish` with their scores."""

    features: Rows
    """The rows: the step's events, and then the older events that it learns from."""
    time_ms: Ints
    """Shape (rows,): the time of each one's event."""
    operations: Operations
    """In the order in which every learner takes them. None of them captures its features yet."""
    event_operations: Ints
    """Shape (events,): the operation that scores each event."""
    outcomes: Outcomes
    example_operations: Ints
    """Shape (outcomes,): the operation that learns each one. Early learning may have left it no weight."""
    learned: int
    """How many events the operations learn from for the first time."""
    snapshots: Sequence[PredictionSnapshots] | None
    """For each learner, with a snapshot for each row. None if no label is late, as in inline mode."""
    unfinished: Unfinished | None
    """None if no event waits, as in inline mode without lists."""

    def events_before_learning(self) -> int:
        """How many events are scored before the step learns anything."""
        if len(self.operations.unseen):  # With early learning, updates come before their outcomes.
            updates = np.flatnonzero(self.operations.weight)
        else:
            updates = self.example_operations[self.outcomes.weight > 0]
        if not len(updates):
            return len(self.event_operations)
        return int(np.searchsorted(self.event_operations, updates[0], "right"))


class _RowAssignment(NamedTuple):
    """Which row of the plan each update learns from."""

    of_update: Ints
    older_serials: Ints
    """Rising: the entries of the rows that follow the step's events."""
    was_learned: Bools
    """Shape (rows,): whether an earlier step has learned from the row's event."""


def plan_inline(
    events: Events, first_number: int, labelled: Ints, id_hashes: Ints, settings: LabelSettings
) -> Plan:
    """The plan for events that carry their labels: one operation scores an event and then learns from it.

    `labelled` has the positions of the events to learn from. `first_number` is the first event's number.
    """
    outcomes = Outcomes(
        number=first_number + labelled,
        time_ms=events.time_ms[labelled],
        label=events.label[labelled],
        weight=events.weight[labelled],
        delay_ms=np.zeros(len(labelled)),
    )
    is_sampled = _in_negative_sample(id_hashes[labelled], settings)
    every_event = np.arange(len(events))
    operations = _scoring_only(every_event)
    operations.label[labelled] = outcomes.label
    operations.weight[labelled] = _sampled_weights(outcomes.label, outcomes.weight, is_sampled, settings)
    return Plan(
        features=events.features.trimmed(),
        time_ms=events.time_ms,
        operations=operations,
        event_operations=every_event,
        outcomes=outcomes,
        example_operations=labelled,
        learned=int(np.count_nonzero(operations.weight)),
        snapshots=None,
        unfinished=None,
    )


def plan_joined(
    events: Events,
    first_number: int,
    schedule: Schedule,
    pending: Pending,
    settings: LabelSettings,
) -> Plan:
    """The plan for events that wait for their labels or lists, once the rules have made their `schedule`.

    `first_number` is the first event's number.
    """
    # The rows.
    rows = _assign_rows(schedule)
    new_payloads = _unscored_payloads(events, first_number, pending.snapshot_bytes)
    payloads = Payloads.concat([new_payloads, pending.payloads(rows.older_serials)])
    updates = schedule.updates
    time_ms = np.append(events.time_ms, np.zeros(len(rows.older_serials), np.int64))
    time_ms[rows.of_update] = updates["time_ms"]

    # The operations.
    is_scoring = schedule.operations < len(events)
    update_operations = np.flatnonzero(~is_scoring)
    weights = payloads.weight[rows.of_update] * updates["weight"]
    is_sampled = _in_negative_sample(updates["id_hash"], settings)
    operations = _scoring_only(_in_order(schedule, np.arange(len(events)), rows.of_update))
    operations.label[update_operations] = updates["label"]
    operations.weight[update_operations] = _sampled_weights(updates["label"], weights, is_sampled, settings)
    if not updates["is_final"].all():
        operations = operations._replace(unseen=_in_order(schedule, np.zeros(len(events)), updates["unseen"]))

    # The prediction snapshots. Scoring an event that will wait issues one, and its updates hand it back.
    issued = np.where((schedule.serials >= 0) & schedule.gets_snapshot, np.arange(len(events)), NO_SNAPSHOT)
    is_repeat = updates["learned_as"] != NOT_LEARNED
    handed_back = np.where(is_repeat & (weights == 0), NO_SNAPSHOT, rows.of_update)
    snapshot_of_operation = _in_order(schedule, issued, handed_back)

    # An earlier update as a negative has counted the event, unless sampling left that update out.
    was_counted = is_repeat & is_sampled
    return Plan(
        features=payloads.features,
        time_ms=time_ms,
        operations=operations,
        event_operations=np.flatnonzero(is_scoring),
        outcomes=_outcomes(updates, rows.of_update, payloads),
        example_operations=update_operations[updates["is_final"]],
        learned=int(np.count_nonzero(operations.weight[update_operations[~was_counted]])),
        snapshots=[
            PredictionSnapshots(table, snapshot_of_operation, is_scoring, rows.was_learned)
            for table in payloads.snapshots
        ],
        unfinished=Unfinished(payloads, schedule.serials),
    )


def _assign_rows(schedule: Schedule) -> _RowAssignment:
    """An update learns from the row of one of the step's events, or else from a row after those."""
    event_count = len(schedule.serials)
    update_serials = schedule.updates["serial"]
    kept_events = np.flatnonzero(schedule.serials >= 0)
    kept_serials = schedule.serials[kept_events]
    is_older = update_serials < kept_serials[0] if len(kept_serials) else np.ones(len(update_serials), bool)

    rows = np.empty(len(update_serials), np.int64)
    rows[~is_older] = kept_events[np.searchsorted(kept_serials, update_serials[~is_older])]
    older_serials, first_updates, older_rows = np.unique(
        update_serials[is_older], return_index=True, return_inverse=True
    )
    rows[is_older] = event_count + older_rows

    older_was_learned = schedule.updates["learned_as"][is_older][first_updates] != NOT_LEARNED
    return _RowAssignment(rows, older_serials, np.append(np.zeros(event_count, bool), older_was_learned))


def _unscored_payloads(events: Events, first_number: int, snapshot_bytes: Sequence[int]) -> Payloads:
    return Payloads(
        number=first_number + np.arange(len(events)),
        weight=events.weight,
        scores=np.empty((len(events), len(snapshot_bytes) + 1)),
        snapshots=void_snapshots(len(events), snapshot_bytes),
        features=events.features.trimmed(),
        listing=np.zeros(len(events), np.int64),
    )


def _in_order(schedule: Schedule, of_event: RecordArray, of_update: RecordArray) -> RecordArray:
    """A value for each operation, from one for each event and one for each update."""
    values: RecordArray = np.append(of_event, of_update)[schedule.operations]
    return values


def _scoring_only(rows: Ints) -> Operations:
    """Operations that score these rows, and learn nothing until they are given weights."""
    count = len(rows)
    return Operations(rows, label=np.zeros(count), weight=np.zeros(count), capture=np.zeros(count, bool))


def _outcomes(updates: RecordArray, update_rows: Ints, payloads: Payloads) -> Outcomes:
    chosen = np.flatnonzero(updates["is_final"])
    final = updates.take(chosen)
    rows = update_rows[chosen]
    return Outcomes(
        number=payloads.number[rows],
        time_ms=final["time_ms"].copy(),
        label=final["label"].copy(),
        weight=payloads.weight[rows] * final["label_weight"],
        delay_ms=np.where(final["delay_ms"] == NO_DELAY, np.nan, final["delay_ms"]),
    )


def _in_negative_sample(id_hashes: Ints, settings: LabelSettings) -> Bools:
    """Whether each event is among the `negative_rate` that are learned if they are negatives."""
    if settings.negative_rate == 1:
        return np.ones(len(id_hashes), bool)
    bits = (id_hashes ^ settings.seed).view(np.uint64) * _SAMPLING_FACTOR
    draws = (bits >> np.uint64(11)) * 2.0**-53
    return draws < settings.negative_rate


def _sampled_weights(labels: Floats, weights: Floats, is_sampled: Bools, settings: LabelSettings) -> Floats:
    """Sampled negatives weigh more, to stand for those that are left out, which weigh nothing."""
    if settings.negative_rate == 1:
        return weights
    negative_weights = np.where(is_sampled, weights / settings.negative_rate, 0.0)
    return np.where(labels > 0, weights, negative_weights)
