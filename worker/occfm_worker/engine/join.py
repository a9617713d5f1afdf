"""Turns a step's merged records into a plan: what to score and what to learn, in order."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from occfm.kernels.arrays import Bools, Floats, Ints
from occfm.solvers.learner import NO_RECEIPT, Receipts, Turns
from occfm.storage.records import fill_record, new_record, record_state
from occfm.storage.state import State, nest
from occfm_worker.engine import id_index, join_rules
from occfm_worker.engine.delays import DELAYS, STAGES
from occfm_worker.engine.join_rules import Arrivals, JoinRules, JoinState
from occfm_worker.engine.merge import Merged
from occfm_worker.engine.pending import BLIND, EARLY, UNTAUGHT, Pending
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
    turns: Turns
    """None of them captures yet."""
    event_turns: Ints
    """For each event, the turn that scores it."""
    example_turns: Ints
    """For each outcome, a turn on its event's row. It learns from it, unless an early one has."""
    outcomes: Outcomes
    learned: int
    """How many events the turns learn from for the first time."""
    receipts: Sequence[Receipts | None]
    """For each learner. They are views of the join's own, and last until `finish`."""
    finish: Callable[[Floats], Floats]
    """Keeps the new events' scores, and returns those that the outcomes' events were given."""


class Waiting(NamedTuple):
    """The join's entries, oldest first."""

    id_hash: Ints
    time_ms: Ints
    is_label: Bools
    is_open: Bools
    """An event that has no outcome yet."""


class _Applied(NamedTuple):
    join: JoinState
    closed: int
    admitted: int


class LabelJoin:
    """Holds the open events, each with its scores and with a receipt of the given size for each learner."""

    def __init__(self, score_columns: int, receipt_bytes: Sequence[int]) -> None:
        self.pending = Pending(score_columns, receipt_bytes)
        self.counts = np.zeros(len(Join), np.int64)
        self.progress = np.zeros(1, join_rules.PROGRESS)
        self.delays = new_record(DELAYS)
        self._stage_heads = np.zeros(STAGES, np.int64)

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

        lessons, places = join.lessons, join.lessons["place"].copy()
        is_final, is_repeat = lessons["is_final"], lessons["before"] != UNTAUGHT
        known = join.entries.take(places[is_final])
        delay_ms = np.where(known["delay_ms"] == join_rules.NO_DELAY, np.nan, known["delay_ms"])
        number, time_ms, label, weight, id_hash = (
            known[name].copy() for name in ("number", "time_ms", "label", "weight", "id_hash")
        )
        is_event = join.turns < len(events)
        lesson_turns = np.flatnonzero(~is_event)
        is_sampled = _are_sampled(join.entries["id_hash"][places], settings)
        turns = _turns(join.turns, lesson_turns, lessons["label"], lessons["weight"], is_sampled, settings)
        issued = np.maximum(join.places, NO_RECEIPT)
        if settings.learns_early:
            # Scores that rest on a guess at the delay are off, and a learner would correct for that too long.
            first_number = self.progress["events"][0] - len(events)
            issued[: max(self.delays["events_before_known"] - first_number, 0)] = NO_RECEIPT
            turns = turns._replace(unseen=np.zeros(len(join.turns)))
            turns.unseen[lesson_turns] = lessons["unseen"]
        returned = np.where(is_repeat & (lessons["weight"] == 0), NO_RECEIPT, places)
        of_turn = np.append(issued, returned)[join.turns]
        return Plan(
            concat_tagged([features, self.pending.features(places)]),
            turns,
            np.flatnonzero(is_event),
            lesson_turns[is_final],
            Outcomes(number, time_ms, label, weight, delay_ms, id_hash),
            int(np.count_nonzero(turns.weight[lesson_turns[~(is_repeat & is_sampled)]])),
            [
                Receipts(self.pending.receipts(learner), of_turn, is_event)
                for learner in range(self.pending.learners)
            ],
            functools.partial(self._finish, join, closed),
        )

    def _finish(self, join: JoinState, closed: int, event_scores: Floats) -> Floats:
        kept = join.places >= 0
        self.pending.remember_scores(join.places[kept], event_scores[kept])
        scores = self.pending.scores(join.lessons["place"][join.lessons["is_final"]])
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
            id_hashes(events)[known],
        )
        every = np.arange(len(events))
        no_receipts = [None] * self.pending.learners
        is_sampled = _are_sampled(outcomes.id_hash, settings)
        turns = _turns(every, known, outcomes.label, outcomes.weight, is_sampled, settings)
        learned = int(np.count_nonzero(turns.weight))
        return Plan(
            tagged_rows(events),
            turns,
            every,
            known,
            outcomes,
            learned,
            no_receipts,
            lambda scores: scores[known],
        )

    def _apply_rules(self, merged: Merged, marks: Marks, settings: LabelSettings) -> _Applied:
        events, labels, held = merged.events, merged.labels, len(self.pending)
        entries = self.pending.with_room(len(events) + len(labels))
        most_lessons = len(events) + (held if settings.mode == "implicit" else len(labels))
        if settings.learns_early:
            most_lessons *= 3  # As a negative, as a positive, and with the outcome.
            if self.delays["window_ms"] != millis(settings.window):
                self.delays = new_record(DELAYS)
                self.delays["window_ms"] = millis(settings.window)
        join = JoinState(
            entries,
            self.pending.index,
            self.counts,
            self.delays,
            self._stage_heads,
            places=np.empty(len(events), np.int64),
            turns=np.empty(len(events) + most_lessons, np.int64),
            lessons=np.empty(most_lessons, join_rules.LESSON),
        )
        cursor = np.array([(0, held, self.pending.first_serial, 0, 0)], join_rules.CURSOR)
        join_rules.run_join(
            join,
            JoinRules(
                _MODES[settings.mode],
                millis(settings.window),
                millis(settings.idle),
                min(settings.max_pending, marks.max_pending),
                settings.learns_early,
                marks.fixed_idle,
            ),
            self.progress,
            cursor,
            Arrivals(id_hashes(events), events.time_ms, merged.event_merge_ms, events.label, events.weight),
            Arrivals(id_hashes(labels), labels.time_ms, merged.label_merge_ms, labels.value, labels.weight),
            marks.labels_until_ms,
            marks.quiet_until_ms,
        )
        head, tail, _, turns, lessons = cursor[0].tolist()
        return _Applied(
            join._replace(turns=join.turns[:turns], lessons=join.lessons[:lessons]), head, tail - held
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

    def waiting(self) -> Waiting:
        entries = self.pending.entries.items
        kinds = entries["kind"]
        return Waiting(entries["id_hash"].copy(), entries["time_ms"].copy(), kinds == EARLY, kinds <= BLIND)

    def take_over(self, sources: Sequence[tuple["LabelJoin", Ints]]) -> None:
        """Go on with the entries at these rising places of other joins, from where the slowest one was."""
        self.pending.take_over([(source.pending, places) for source, places in sources])
        now, theirs = self.progress[0], np.concatenate([source.progress for source, _ in sources])
        taken = np.array([(len(places) + 1) / (len(source.pending) + 1) for source, places in sources])
        now["events"] = max(now["events"], theirs["events"].max())
        now["open_events"] = np.count_nonzero(self.pending.entries.items["kind"] <= BLIND)
        now["offered"], now["unlabelled_flow_ms"] = theirs["offered"] @ taken, 0
        started = theirs[theirs["clock_ms"] > 0]
        for name in ("clock_ms", "closed_ms", "last_event_ms", "last_label_ms"):
            now[name] = min(started[name], default=0)
        # A part of a stream has longer gaps, which must not pass for an outage.
        sums, squares = theirs["gap_sum_ms"] / taken, theirs["gap_square_sum"] / taken**2
        sparsest = np.argmax(squares / np.maximum(sums, 1))
        now["gap_sum_ms"], now["gap_square_sum"] = sums[sparsest], squares[sparsest]

    def state(self) -> State:
        totals = {
            "counts": {outcome.name.lower(): int(self.counts[outcome]) for outcome in Join},
            "progress": {name: self.progress[name].item() for name in join_rules.PROGRESS.names or ()},
        }
        return nest(totals=State(totals, {}), delays=record_state(self.delays), pending=self.pending.state())

    def restore(self, state: State) -> None:
        totals = state.part("totals").values
        for name, count in totals["counts"].items():
            self.counts[Join[name.upper()]] = count
        for name, value in totals["progress"].items():
            self.progress[name] = value
        if state.version > 1:
            fill_record(self.delays, state.part("delays"))
        self.pending.restore(state.part("pending"))


def _are_sampled(id_hash: Ints, settings: LabelSettings) -> Bools:
    """Whether each event is among the negatives to learn from, if it is a negative."""
    if settings.negative_rate == 1:
        return np.ones(len(id_hash), bool)
    # Multiplying by an odd constant decouples this draw from the one that admits events near the cap.
    bits = (id_hash ^ settings.seed).view(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return (bits >> np.uint64(11)) * 2.0**-53 < settings.negative_rate


def _turns(
    rows: Ints, learning: Ints, label: Floats, weight: Floats, is_sampled: Bools, settings: LabelSettings
) -> Turns:
    turns = Turns(rows, np.zeros(len(rows)), np.zeros(len(rows)), np.zeros(len(rows), bool))
    if settings.negative_rate < 1:
        weight = np.where(label > 0, weight, weight * is_sampled / settings.negative_rate)
    turns.label[learning], turns.weight[learning] = label, weight
    return turns


def id_hashes(records: Records) -> Ints:
    hashes = np.empty(len(records), np.int64)
    id_index.hash_ids(records.ids.bounds, records.ids.data, hashes)
    return hashes
