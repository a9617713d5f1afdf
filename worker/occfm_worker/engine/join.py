"""Turns a step's merged records into a plan: what to score and what to learn, in order."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from occfm.kernels.arrays import Floats, Ints
from occfm.solvers.learner import NO_RECEIPT, Receipts
from occfm.storage.state import State, nest
from occfm_worker.engine import id_index, join_rules
from occfm_worker.engine.join_rules import Arrivals, JoinRules, JoinState
from occfm_worker.engine.merge import Merged
from occfm_worker.engine.pending import Pending
from occfm_worker.engine.records import Events, Marks, Records
from occfm_worker.engine.statistics import Join
from occfm_worker.engine.tags import TaggedRows, concat_tagged, tagged_rows
from occfm_worker.settings.engine import LabelSettings
from occfm_worker.settings.section import millis

_MODES = {"explicit": join_rules.EXPLICIT, "implicit": join_rules.IMPLICIT, "inline": join_rules.INLINE}


class Outcomes(NamedTuple):
    """The events whose outcome became known."""

    number: Ints
    time_ms: Ints
    label: Floats
    weight: Floats
    delay_ms: Floats
    id_hash: Ints


class Plan(NamedTuple):
    """What the learners are to do in a step. The join is whole again only once `finish` has been called."""

    features: TaggedRows
    turn_rows: Ints
    event_turns: Ints
    """For each event, the turn that scores it."""
    example_turns: Ints
    """For each outcome, the turn that learns from it."""
    outcomes: Outcomes
    receipts: Sequence[Receipts | None]
    """For each learner. They are views of the join's own, and last until `finish`."""
    finish: Callable[[Floats], Floats]
    """Keeps the new events' scores, and returns those that the outcomes' events were given."""


class _Applied(NamedTuple):
    join: JoinState
    closed: int
    admitted: int


class LabelJoin:
    """Holds the open events, each with its scores and with a receipt of the given size for each learner."""

    def __init__(self, score_columns: int, receipt_bytes: Sequence[int]) -> None:
        self.pending = Pending(score_columns, receipt_bytes)
        self._learners = range(len(receipt_bytes))
        self.counts = np.zeros(len(Join), np.int64)
        self.progress = np.zeros(1, join_rules.PROGRESS)

    def plan(self, merged: Merged, marks: Marks, settings: LabelSettings) -> Plan:
        if settings.mode == "inline":
            return self._plan_inline(merged, marks, settings)
        events = merged.events
        join, closed, admitted = self._apply_rules(merged, marks, settings)
        kept = np.flatnonzero(join.places >= 0)
        features = tagged_rows(events)
        self.pending.admit(
            admitted, join.places[kept], features if len(kept) == len(events) else features.take(kept)
        )

        known = join.entries.take(join.examples)
        delay_ms = np.where(known["delay_ms"] == join_rules.NO_DELAY, np.nan, known["delay_ms"])
        number, time_ms, label, weight, id_hash = (
            known[name].copy() for name in ("number", "time_ms", "label", "weight", "id_hash")
        )
        is_event = join.turns < len(events)
        of_turn = np.append(np.maximum(join.places, NO_RECEIPT), join.examples)[join.turns]
        return Plan(
            concat_tagged([features, self.pending.features(join.examples)]),
            join.turns,
            np.flatnonzero(is_event),
            np.flatnonzero(~is_event),
            Outcomes(number, time_ms, label, weight, delay_ms, id_hash),
            [Receipts(self.pending.receipts(learner), of_turn, is_event) for learner in self._learners],
            functools.partial(self._finish, join, closed),
        )

    def _finish(self, join: JoinState, closed: int, event_scores: Floats) -> Floats:
        kept = join.places >= 0
        self.pending.remember_scores(join.places[kept], event_scores[kept])
        scores = self.pending.scores(join.examples)
        self.pending.drop(closed)
        return scores

    def _plan_inline(self, merged: Merged, marks: Marks, settings: LabelSettings) -> Plan:
        events, first_number = merged.events, int(self.progress["events"][0])
        fresh = np.ones(len(events), bool)
        if settings.window or len(self.pending):
            join, closed, admitted = self._apply_rules(merged, marks, settings)
            self.pending.admit(admitted, np.empty(0, np.int64), tagged_rows(Events.empty()))
            self.pending.drop(closed)
            fresh = join.places != join_rules.REPEATED
        else:
            self.progress["events"] += len(events)
        known = np.flatnonzero(fresh & ~np.isnan(events.label))
        self.counts[Join.MATCHED] += len(known)
        self.counts[Join.EXPIRED] += np.count_nonzero(fresh) - len(known)
        outcomes = Outcomes(
            first_number + known,
            events.time_ms[known],
            events.label[known],
            events.weight[known],
            np.zeros(len(known)),
            _id_hashes(events)[known],
        )
        every = np.arange(len(events))
        no_receipts = [None] * len(self._learners)
        return Plan(
            tagged_rows(events), every, every, known, outcomes, no_receipts, lambda scores: scores[known]
        )

    def _apply_rules(self, merged: Merged, marks: Marks, settings: LabelSettings) -> _Applied:
        events, labels, held = merged.events, merged.labels, len(self.pending)
        entries = self.pending.with_room(len(events) + len(labels))
        most_examples = len(events) + (held if settings.mode == "implicit" else len(labels))
        join = JoinState(
            entries,
            self.pending.index,
            self.counts,
            places=np.empty(len(events), np.int64),
            turns=np.empty(len(events) + most_examples, np.int64),
            examples=np.empty(most_examples, np.int64),
        )
        cursor = np.array([(0, held, self.pending.first_serial, 0, 0)], join_rules.CURSOR)
        join_rules.run_join(
            join,
            JoinRules(
                _MODES[settings.mode],
                millis(settings.window),
                millis(settings.idle),
                min(settings.max_pending, marks.max_pending),
                marks.fixed_idle,
            ),
            self.progress,
            cursor,
            Arrivals(_id_hashes(events), events.time_ms, merged.event_merge_ms, events.label, events.weight),
            Arrivals(_id_hashes(labels), labels.time_ms, merged.label_merge_ms, labels.value, labels.weight),
            marks.labels_until_ms,
            marks.quiet_until_ms,
        )
        head, tail, _, turns, examples = cursor[0].tolist()
        return _Applied(
            join._replace(turns=join.turns[:turns], examples=join.examples[:examples]), head, tail - held
        )

    def next_close_ms(self, settings: LabelSettings) -> int | None:
        """The earliest time at which the oldest entry's window can close."""
        entries = self.pending.entries.items
        return int(entries[0]["time_ms"]) + millis(settings.window) + 1 if len(entries) else None

    def labels_silent(self, settings: LabelSettings) -> bool:
        """Whether events have flowed with no label for longer than the limit, and not by mere lag."""
        now = self.progress[0]
        gap_ms, flow_ms = now["closed_ms"] - now["last_label_ms"], now["unlabelled_flow_ms"]
        return settings.mode != "inline" and join_rules.is_outage(
            gap_ms, flow_ms, self.silence_limit_ms(settings)
        )

    def silence_limit_ms(self, settings: LabelSettings) -> int:
        return join_rules.silence_limit_ms(self.progress[0], millis(settings.idle))

    def state(self) -> State:
        totals = {
            "counts": {outcome.name.lower(): int(self.counts[outcome]) for outcome in Join},
            "progress": {name: self.progress[name].item() for name in join_rules.PROGRESS.names or ()},
        }
        return nest(totals=State(totals, {}), pending=self.pending.state())

    def restore(self, state: State) -> None:
        totals = state.part("totals").values
        for name, count in totals["counts"].items():
            self.counts[Join[name.upper()]] = count
        for name, value in totals["progress"].items():
            self.progress[name] = value
        self.pending.restore(state.part("pending"))


def _id_hashes(records: Records) -> Ints:
    hashes = np.empty(len(records), np.int64)
    id_index.hash_ids(records.ids.bounds, records.ids.data, hashes)
    return hashes
