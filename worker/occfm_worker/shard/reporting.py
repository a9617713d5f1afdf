"""Keeps a shard's status up to date, for the metrics and the logs."""

import math
from collections.abc import Mapping

import numpy as np

from occfm.analysis.regret import Review
from occfm_worker.codecs.mapping import paths_never_met
from occfm_worker.engine.records import Predictions
from occfm_worker.engine.statistics import Statistics
from occfm_worker.formats.journal import Entry, InputRole
from occfm_worker.intake.intake import Batch, Intake
from occfm_worker.monitoring.status import LATENCY_BOUNDS_S
from occfm_worker.settings.section import rough_duration
from occfm_worker.shard.context import ShardContext
from occfm_worker.shard.state import MERGE_DELTA, ShardState
from occfm_worker.shard.unlearned import UnlearnedWatch

_EVENTS_TO_CHECK_FIELD_NAMES = 1000
"""After this many events, a field that the settings name and that no event had is likely a misspelling."""
_MIN_REVIEWED_ROWS = 512
"""The fewest rows of the regret's sample that are scored after a step. A large step hardly notices an eighth
of its own rows, so it scores that many."""
_REVIEW_TIME_FRACTION = 0.002
_SUMMARIES_VALID_S = 1.0


class StatusReporter:
    """Writes what a shard has committed to its `ShardStatus`, and logs warnings about the data."""

    def __init__(self, context: ShardContext, state: ShardState) -> None:
        self._context = context
        self._state = state
        self._status = context.status
        self._review: Review | None = None
        """The estimate of the regret that is being computed."""
        self._review_cost_s = 0.0
        self._next_review_s = 0.0
        self._is_regret_stale = True
        self._last_step_predictions = 0
        self._summarized_s = -math.inf
        self._are_summaries_stale = False
        self._has_checked_field_names = False
        self._waiting_since_ms: dict[tuple[InputRole, int, int], int] = {}
        """By role, partition and offset: when a record was first known to be on the broker."""
        self._unlearned = UnlearnedWatch(context, state.engine.statistics())

    def recovered(self, *, gap_accepted: bool) -> None:
        """Report the state that recovery has left, and that the shard is running."""
        self._status.version = self._state.version
        self.refresh_regret(now=True)
        if gap_accepted:
            self._status.unlearned_s["gap"] = self._context.clock.now_ms() / 1000
        self._status.recovered(self._state.engine.statistics())
        self._status.progress_s = self._context.clock.monotonic_s()

    def statistics_after(self, entry: Entry) -> Statistics:
        """The statistics after a step. Under steady traffic, their summaries are up to a second old."""
        now_s = self._context.clock.monotonic_s()
        self._are_summaries_stale = not entry.actions and now_s < self._summarized_s + _SUMMARIES_VALID_S
        if self._are_summaries_stale:
            return self._state.engine.statistics(summaries_of=self._status.statistics)
        self._summarized_s = now_s
        return self._state.engine.statistics()

    def refresh_summaries(self) -> None:
        """Bring the reported summaries up to date. Call it between steps, when there is time to spare."""
        if self._are_summaries_stale:
            self._are_summaries_stale = False
            self._status.statistics = self._state.engine.statistics()

    def committed(self, entry: Entry, batch: Batch, predictions: Predictions, statistics: Statistics) -> None:
        """Report a step that has just been committed, and the statistics that it left."""
        status = self._status
        if not entry.letters:  # A replayed dead letter is old by design.
            self._record_latencies(predictions)
        status.dead_letters.update(bad.reject.reason.value for bad in batch.rejected)
        status.skipped.update(batch.skipped)
        status.merges += sum(action.do == MERGE_DELTA for action in entry.actions)
        status.predictions += len(predictions)
        status.version = entry.step
        if status.statistics:
            self._report_join_changes(status.statistics, statistics)
        status.statistics = statistics
        self._is_regret_stale = True
        self._last_step_predictions = len(predictions)

        self._warn_of_dead_letters(batch)
        self._report_retimed(batch)
        if statistics.labels_silent:
            self._warn_of_silence(statistics)
        self._unlearned.check(statistics)
        if not self._has_checked_field_names and status.predictions >= _EVENTS_TO_CHECK_FIELD_NAMES:
            self._has_checked_field_names = True
            for text in self._state.engine.monitors.unknown_fields():
                self._context.log.warning(text)
            for path in paths_never_met(
                self._state.settings.input.features, self._state.engine.monitors.fields
            ):
                self._context.log.warning("no event so far has a value for %s: is it misspelt?", path)

    def refresh_regret(self, *, now: bool = False) -> None:
        """Work on the estimate of the regret, and report it when it is complete, which with `now` is at once.

        The estimate scores a whole sample of past examples. So it is spread over several steps, and is
        repeated only so often that it takes little of the time.
        """
        clock = self._context.clock
        engine = self._state.engine
        began_s = clock.monotonic_s()
        is_due = self._review is None and began_s >= self._next_review_s
        if self._is_regret_stale and (now or is_due):
            self._review = engine.review()
            self._review_cost_s = 0.0
            self._is_regret_stale = False
        review = self._review
        if review is None:
            return
        rows = review.left if now else max(_MIN_REVIEWED_ROWS, self._last_step_predictions // 8)
        review.score(engine.learner, rows)
        self._review_cost_s += clock.monotonic_s() - began_s
        if not review.left:
            self._status.regret, self._status.hindsight_error = review.report()
            self._review = None
            pause_s = min(max(1.0, self._review_cost_s / _REVIEW_TIME_FRACTION), 30.0)
            self._next_review_s = began_s + pause_s

    def refresh_lag(self, intake: Intake, ends: Mapping[InputRole, Mapping[int, int]]) -> None:
        """Report how far the shard is behind these end offsets, in records and in time."""
        now_ms = self._context.clock.now_ms()
        records: dict[str, int] = {"features": 0, "labels": 0}
        ages_s: dict[str, float] = {"features": 0.0, "labels": 0.0}
        waiting_since_ms = {}
        for role, number, buffer in intake.buffers():
            behind = ends[role][number] - buffer.start
            if behind <= 0:
                continue
            next_record = (role, number, buffer.start)
            waiting_since_ms[next_record] = self._waiting_since_ms.get(next_record, now_ms)
            if len(buffer.merge_ms):
                oldest_ms = int(buffer.merge_ms[0])
            elif buffer.reached_ms and not intake.topics[role].reader.drained:
                oldest_ms = buffer.reached_ms
            else:  # A record that is not fetched has no known time, but is as old as our wait for it.
                oldest_ms = waiting_since_ms[next_record]
            records[role] += behind
            ages_s[role] = max(ages_s[role], (now_ms - oldest_ms) / 1000)
        self._waiting_since_ms = waiting_since_ms
        self._status.lag_records = records
        self._status.lag_s = ages_s

    def _record_latencies(self, predictions: Predictions) -> None:
        status = self._status
        latencies_s = np.maximum(self._context.clock.now_ms() - predictions.time_ms, 0) / 1000
        buckets = np.searchsorted(LATENCY_BOUNDS_S, latencies_s)
        counts = np.bincount(buckets, minlength=len(status.latency_counts))
        # Not in place, since the metrics thread may be reading the array.
        status.latency_counts = status.latency_counts + counts
        status.latency_sum_s += float(latencies_s.sum())

    def _report_join_changes(self, before: Statistics, now: Statistics) -> None:
        log = self._context.log
        labels = self._state.settings.labels
        if labels.follows_delays and now.window_s != before.window_s:
            advice = ""
            if labels.mode == "implicit" and not labels.learns_early:
                advice = '. The model learns that much later, unless you set labels.learn = "early"'
            window = rough_duration(1000 * now.window_s)
            log.info("labels.window follows the labels' delays, and is now %s%s", window, advice)
        if now.learns_corrections and not before.learns_corrections:
            log.info(
                "positive labels often follow a 0 for the same event, so they are learned as corrections"
            )
        elif before.learns_corrections and not now.learns_corrections:
            log.info("corrections have ceased, so an event's first label counts again")

    def _warn_of_silence(self, statistics: Statistics) -> None:
        labels = self._context.names.inputs["labels"]
        silent = statistics.silent_partitions
        where = f"{labels.place(silent[0])}," if len(silent) == 1 else f"topic {labels}"
        text = f"events are flowing, but {where} has no new labels"
        if len(silent) > 1:
            text += f" on {len(silent)} partitions, such as {labels.place(silent[0])}"
        self._context.warn("silent", text)

    def _warn_of_dead_letters(self, batch: Batch) -> None:
        if rejected := batch.rejected:
            offset, message, reject = rejected[0]
            self._context.warn(
                "dead",
                f"{len(rejected)} dead letter(s); the first is {reject.reason.value}, at topic "
                f"{message.topic()}, partition {message.partition()}, offset {offset}",
            )

    def _report_retimed(self, batch: Batch) -> None:
        context = self._context
        for role, spans in batch.spans.items():
            for number, span in spans.items():
                if span.retimed:
                    self._status.retimed[role] += len(span.retimed)
                    context.warn(
                        f"clock of {role}",
                        f"{len(span.retimed)} record(s) of {context.names.inputs[role].place(number)}, "
                        f"between offsets {span.start} and {span.end - 1}, were stamped ahead of "
                        "the rest, and are joined at their neighbours' time. Check the clocks of the "
                        "producers and of this worker",
                    )
