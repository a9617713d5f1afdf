"""The join as the engine sees it: a step's merged records go in, and a plan for the learners comes out."""

from collections.abc import Container, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from occfm.kernels.arrays import Floats, Ints
from occfm.storage.checked import array_in, require
from occfm.storage.records import fill_record, new_record, record_state
from occfm.storage.state import State, nest
from occfm_worker.engine.join import migrations
from occfm_worker.engine.join.arrivals import arrivals_of, id_hashes
from occfm_worker.engine.join.chunks import ChunkStore, RecordArray
from occfm_worker.engine.join.handover import Portion, count_open_events, fill_from
from occfm_worker.engine.join.label_paths import LabelPaths
from occfm_worker.engine.join.label_window import LabelWindow
from occfm_worker.engine.join.open_events.pending import Pending
from occfm_worker.engine.join.open_events.table import LABELLED, MOST_ENTRIES, STAGES
from occfm_worker.engine.join.plan import Plan, plan_inline, plan_joined
from occfm_worker.engine.join.rules import outages, paths
from occfm_worker.engine.join.rules.corrections import expect_corrections
from occfm_worker.engine.join.rules.delays import DELAYS, quantiles_s
from occfm_worker.engine.join.rules.lists import LONGEST_LIST_MS
from occfm_worker.engine.join.rules.matching import run_join
from occfm_worker.engine.join.rules.schedule import UPDATE, Schedule
from occfm_worker.engine.join.rules.state import (
    CURSOR,
    DUPLICATE,
    EXPLICIT,
    IMPLICIT,
    INLINE,
    PROGRESS,
    JoinRules,
    JoinState,
)
from occfm_worker.engine.merge import Merged
from occfm_worker.engine.records import FOREVER, LIST_ENDS, Watermarks
from occfm_worker.engine.statistics import JoinOutcome
from occfm_worker.settings.engine import LabelSettings
from occfm_worker.settings.section import millis

_MODES = {"explicit": EXPLICIT, "implicit": IMPLICIT, "inline": INLINE}
_OUTCOME_NAMES = [outcome.name.lower() for outcome in JoinOutcome]


class LabelFlow(NamedTuple):
    """What the join has made of the labels' timing. The fields are those of `Statistics`."""

    window_s: float
    labels_silent: bool
    silent_partitions: tuple[int, ...]
    silence_limit_s: float
    learns_corrections: bool
    learned_delay_s: dict[float, float] | None


class LabelJoin:
    """Matches labels with events across steps. Each step calls `plan`, runs the learners, and calls `finish`.

    `counts`, `progress` and `delays` are as in `JoinState`.
    """

    def __init__(self, pending: Pending, *, is_classification: bool) -> None:
        self.pending = pending
        self._is_classification = is_classification
        self._window = LabelWindow()
        self._paths = LabelPaths()
        self.lost_in_restore = 0
        """How many open events `restore` had to do without, since their chunks were written off."""
        self.counts = np.zeros(len(JoinOutcome), np.int64)
        self.progress = new_record(PROGRESS)
        self.progress["held_from"] = FOREVER
        self.delays = new_record(DELAYS)
        self._stage_heads = np.zeros(STAGES, np.int64)
        self._outages = np.zeros((0, outages.OUTAGE_COLUMNS), np.int64)

    @property
    def events(self) -> int:
        """How many events the join has taken."""
        return int(self.progress["events"])

    @property
    def open_events(self) -> int:
        """How many of them have no outcome yet."""
        return int(self.progress["open_events"])

    @property
    def _holds_lists(self) -> bool:
        return bool(self.progress["held_from"] != FOREVER)

    def counts_by_name(self) -> dict[str, int]:
        """The count of each `JoinOutcome`, by its name in lower case."""
        return dict(zip(_OUTCOME_NAMES, self.counts.tolist(), strict=True))

    def plan(self, merged: Merged, watermarks: Watermarks, settings: LabelSettings) -> Plan:
        """Take a step's records, and say what the learners are to score and to learn."""
        first_number = self.events
        has_lists = merged.events.rest_of_list is not None
        if settings.mode == "inline" and not (has_lists or self.open_events):
            labelled = self._match_inline(merged, watermarks, settings)
            return plan_inline(merged.events, first_number, labelled, id_hashes(merged.events), settings)
        if not has_lists and (settings.mode == "inline" or self._holds_lists):
            # The settings have stopped naming lists, while some items wait.
            ends = np.full(len(merged.events), LIST_ENDS)
            merged = merged._replace(events=replace(merged.events, rest_of_list=ends))
        schedule = self._apply_rules(merged, watermarks, settings)
        return plan_joined(merged.events, first_number, schedule, self.pending, settings)

    def finish(self, plan: Plan, event_scores: Floats) -> Floats:
        """Keep the events that stay open, with their scores, of shape (events, learners + 1).

        Returns the scores that the events of the plan's outcomes were given when they came.
        """
        example_rows = plan.operations.row[plan.example_operations]
        if plan.unfinished is None:
            return event_scores.take(example_rows, axis=0)
        payloads, serials = plan.unfinished
        payloads.scores[: len(event_scores)] = event_scores
        self.pending.add(payloads, serials)
        self.pending.tidy()
        return payloads.scores.take(example_rows, axis=0)

    def needs_history(self, settings: LabelSettings) -> bool:
        """Whether the next step should say, in its `Watermarks`, what the topics' history shows."""
        lacks_window = settings.follows_delays and not self._window.record["window_ms"]
        return lacks_window or (settings.mode == "explicit" and not self.progress["has_history"])

    def window_ms(self, settings: LabelSettings) -> int:
        """How long an event waits for its label now."""
        return self._window.in_force_ms(settings)

    def next_close_ms(self, settings: LabelSettings) -> int | None:
        """The earliest time at which the oldest entry's window can close, or a list can end."""
        entries = self.pending.entries
        if not len(entries):
            return None
        if self.progress["held_from"] < entries.tail:
            return int(entries.of(np.array([self.progress["held_from"]]))["time_ms"][0]) + LONGEST_LIST_MS + 1
        oldest = entries.of(np.array([entries.head]))[0]
        rules = self._rules(settings, Watermarks())
        end_ms = int(oldest["time_ms"]) + rules.window_ms
        closes_ms = paths.closes_at_ms(self._paths.rows, self.progress, self._window.record, rules, end_ms)
        return closes_ms if oldest["kind"] <= LABELLED else end_ms + 1

    def label_flow(self, settings: LabelSettings) -> LabelFlow:
        """The join's part of the statistics that is no count."""
        rules = self._rules(settings, Watermarks())
        all_are_silent, silent_partitions = self._paths.silent(self.progress, rules)
        return LabelFlow(
            window_s=rules.window_ms / 1000,
            labels_silent=rules.mode != INLINE and (all_are_silent or bool(silent_partitions)),
            silent_partitions=silent_partitions,
            silence_limit_s=paths.silence_limit_ms(self._paths.rows[paths.ALL], rules) / 1000,
            learns_corrections=rules.may_learn_corrections and rules.awaits_positives,
            learned_delay_s=quantiles_s(self.delays) if rules.learns_early else None,
        )

    def take_over(
        self, sources: Sequence[tuple["LabelJoin", Ints]], chunk_store: ChunkStore, partitions: Container[int]
    ) -> None:
        """Replace the queue by entries of other joins, as resharding needs.

        Each source comes with the rising positions, in its queue, of the entries to take.
        `partitions` are those from which this join will get its labels.
        """
        portions = [Portion(join.pending, join._outages, positions) for join, positions in sources]
        pending = Pending(self.pending.snapshot_bytes, self.pending.dropped, chunk_store)
        fill_from(portions, pending)
        self.pending = pending
        self._outages = self._outages[:0]
        self._stage_heads[:] = 0
        self.progress["held_from"] = FOREVER
        self.progress["open_events"] = count_open_events(self.pending)
        self._inherit_progress(sources, partitions)

    def state(self, *, self_contained: bool) -> State:
        """The join as it is saved. `self_contained` is as in `Pending.state`."""
        totals = {
            "counts": self.counts_by_name(),
            "progress": {name: self.progress[name].item() for name in PROGRESS.names or ()},
        }
        arrays = {"stage_heads": self._stage_heads, "outages": self._outages}
        pending = self.pending.state(self_contained=self_contained)
        return nest(
            totals=State(totals, arrays),
            delays=record_state(self.delays),
            window=self._window.state(),
            paths=self._paths.state(),
            pending=pending,
        )

    def restore(self, state: State) -> None:
        """Fill a new join from a saved one."""
        totals = state.part("totals")
        for name, count in totals.values["counts"].items():
            self.counts[JoinOutcome[name.upper()]] = count
        progress = totals.values["progress"]
        if state.version < 3:
            progress = migrations.progress_from_format_2(progress, self._paths.rows[paths.ALL])
        else:
            self._window.restore(state.part("window"))
            self._paths.restore(state.part("paths"))
        for name, value in progress.items():
            self.progress[name] = value
        if state.version == 1:
            migrations.fill_from_format_1(self.pending, state.part("pending"))
            return
        fill_record(self.delays, state.part("delays"))
        self._stage_heads = array_in(totals, "stage_heads", np.int64, (STAGES,))
        self._outages = array_in(totals, "outages", np.int64, (None, outages.OUTAGE_COLUMNS))
        self.pending = self.pending.restored(state.part("pending"))
        self.pending.entries.restore_stages(self._stage_heads)
        saved_open_events = self.open_events
        entries = self.pending.entries
        is_in_queue = entries.head <= self.progress["held_from"] <= entries.tail
        require(is_in_queue or not self._holds_lists, "the list that is being scored is not in the queue")
        self.progress["open_events"] = count_open_events(self.pending)
        self.lost_in_restore = max(saved_open_events - self.open_events, 0)
        self.counts[JoinOutcome.LOST] += self.lost_in_restore

    def _match_inline(self, merged: Merged, watermarks: Watermarks, settings: LabelSettings) -> Ints:
        """The positions of the events to learn from. In inline mode the rules only find duplicates."""
        events = merged.events
        is_shown = events.is_shown
        if settings.least_window or len(self.pending):
            is_first = is_shown & (self._apply_rules(merged, watermarks, settings).serials != DUPLICATE)
            self.pending.tidy()
        else:
            is_first = is_shown
            self.progress["events"] += len(events)
            self.counts[JoinOutcome.NOT_SHOWN] += np.count_nonzero(~is_shown)
        labelled = np.flatnonzero(is_first & ~np.isnan(events.label))
        self.counts[JoinOutcome.MATCHED] += len(labelled)
        self.counts[JoinOutcome.EXPIRED] += np.count_nonzero(is_first) - len(labelled)
        return labelled

    def _rules(self, settings: LabelSettings, watermarks: Watermarks) -> JoinRules:
        is_explicit = settings.mode == "explicit"
        corrects = is_explicit and bool(self.progress["learns_corrections"])
        awaits_positives = settings.mode == "implicit" or corrects
        rules = JoinRules(
            mode=_MODES[settings.mode],
            window_ms=self.window_ms(settings),
            window_is_auto=settings.follows_delays,
            idle_ms=millis(settings.idle),
            max_pending=min(settings.max_pending, watermarks.max_pending, MOST_ENTRIES),
            max_updates=watermarks.max_updates,
            awaits_positives=awaits_positives,
            may_learn_corrections=is_explicit,
            # Explicit labels are learned at once, so corrections should not have to wait for a window.
            learns_early=settings.learns_early or (corrects and self._is_classification),
            judges_paths=settings.mode != "inline",
            usual_gaps_in_a_silence=paths.USUAL_GAPS_IN_A_SILENCE,
            positives_win=awaits_positives,
        )
        return migrations.rules_of_its_format(rules, watermarks)

    def _begin_from_history(self, watermarks: Watermarks, settings: LabelSettings) -> None:
        window = self._window.record
        if not settings.follows_delays:
            window["window_ms"] = 0
        if not watermarks.history_window_ms:
            return
        if settings.follows_delays and not window["window_ms"]:
            window["window_ms"] = watermarks.history_window_ms
        if watermarks.history_corrects and not self.progress["has_history"]:
            expect_corrections(self.progress)
            self._paths.forget_partitions()
        self.progress["has_history"] = 1

    def _apply_rules(self, merged: Merged, watermarks: Watermarks, settings: LabelSettings) -> Schedule:
        self._begin_from_history(watermarks, settings)
        rules = self._rules(settings, watermarks)
        if rules.judges_paths:
            label_paths = self._paths.rows_of(merged.label_partitions)
        else:
            label_paths = np.full(len(merged.labels), paths.ALL)
        events, labels = arrivals_of(merged, label_paths)
        join = self._state_with_room(len(merged.events), len(merged.labels), len(events.rest_of_list))
        has_lists = self._holds_lists or len(events.rest_of_list) > 0
        while True:
            span_ms = self._window.stage_span_ms(settings)
            if rules.learns_early and self.delays["window_ms"] != span_ms:
                self.delays = new_record(DELAYS)
                self.delays["window_ms"] = span_ms
                join = join._replace(delays=self.delays)
            if run_join(join, rules, events, labels, watermarks.labels_until_ms, watermarks.quiet_until_ms):
                break
            former_rules = rules
            rules = self._rules(settings, watermarks)
            if rules.awaits_positives != former_rules.awaits_positives:
                self._paths.forget_partitions()
            if join.cursor["updates"] == len(join.updates):
                more = 2 * len(join.updates) + 1024
                join = join._replace(
                    operations=_extended(join.operations, more), updates=_extended(join.updates, more)
                )

        filled = join.cursor
        recorded = join.outages[: filled["outages"]]
        self._outages = recorded[recorded[:, outages.STOP_SERIAL] > self.pending.entries.head]
        updates = join.updates[: filled["updates"]]
        # Early learning and the end of a list change entries that no record of this step has touched.
        learned = updates["serial"] if has_lists else updates["serial"][~updates["is_final"]]
        self.pending.note_changes(np.append(join.changes[: filled["changes"]], learned))
        return Schedule(join.serials, join.gets_snapshot, join.operations[: filled["operations"]], updates)

    def _state_with_room(self, events: int, labels: int, listed_events: int) -> JoinState:
        """There is room for all that these records can cause. Closing windows may need more for updates."""
        records = events + labels
        cursor = np.zeros(1, CURSOR)[0]
        cursor["outages"] = len(self._outages)
        return JoinState(
            table=self.pending.entries.with_room(records, labels + listed_events + 1),
            progress=self.progress,
            counts=self.counts,
            delays=self.delays,
            window=self._window.record,
            closed_ids=self._window.closed_ids,
            paths=self._paths.rows,
            stage_heads=self._stage_heads,
            outages=_extended(self._outages, 2 * labels + len(self._paths.rows)),
            cursor=cursor,
            serials=np.empty(events, np.int64),
            gets_snapshot=np.empty(events, bool),
            changes=np.empty(records, np.int64),
            operations=np.empty(events + records + 1, np.int64),
            updates=np.empty(records + 1, UPDATE),
        )

    def _inherit_progress(
        self, sources: Sequence[tuple["LabelJoin", Ints]], partitions: Container[int]
    ) -> None:
        """Go on from where the slowest source was, and expect as much traffic as was taken from each."""
        progress = self.progress
        theirs = np.array([join.progress for join, _ in sources])
        fractions = np.array([(len(positions) + 1) / (len(join.pending) + 1) for join, positions in sources])
        progress["events"] = max(progress["events"], theirs["events"].max())
        progress["offered"] = theirs["offered"] @ fractions
        progress["flow_ms"] = 0
        started = theirs[theirs["clock_ms"] > 0]
        for name in ("clock_ms", "watermark_ms", "closed_ms", "last_event_ms"):
            progress[name] = min(started[name], default=0)
        for name in ("censored_ms", "positives", "corrections", "learns_corrections", "has_history"):
            progress[name] = theirs[name].max()
        self._window.inherit([join._window for join, _ in sources])
        flows = [(join._paths, int(join.progress["flow_ms"])) for join, _ in sources]
        self._paths.inherit(flows, fractions, partitions)


def _extended(array: RecordArray, more_rows: int) -> RecordArray:
    longer = np.empty((len(array) + more_rows, *array.shape[1:]), array.dtype)
    longer[: len(array)] = array
    return longer
