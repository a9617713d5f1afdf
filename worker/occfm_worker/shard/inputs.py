"""Reads a live shard's input topics, and makes sure that they are still the logs that it began with."""

import functools
import math
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from typing import Any

from occfm.features.signature import Signature
from occfm_worker.codecs.decoder import Reading
from occfm_worker.engine.records import FOREVER, Events, Labels, StepInput, Watermarks
from occfm_worker.errors import WorkerError
from occfm_worker.formats.journal import InputRole, LogIds
from occfm_worker.formats.journaled_settings import JournaledSettings
from occfm_worker.formats.progress import Position
from occfm_worker.intake.input_topic import InputTopic, Now
from occfm_worker.intake.intake import Batch, Intake
from occfm_worker.intake.label_history import LabelHistory, StoredRecords, read_label_history
from occfm_worker.intake.partition_buffer import Breaker
from occfm_worker.intake.watermarks import LiveWatermark
from occfm_worker.kafka.admin import BrokerUnavailable
from occfm_worker.kafka.reader import Gap, TopicReader, record_id
from occfm_worker.settings.section import format_duration
from occfm_worker.settings.topic_list import base_role
from occfm_worker.shard.context import ShardContext
from occfm_worker.shard.reading import LiveReading
from occfm_worker.shard.recovery.history import describe_replacement, describe_truncation
from occfm_worker.shard.state import ShardState

_END_OFFSETS_INTERVAL_S = 1.0
_TOPIC_IDS_VALID_S = 0.25
"""Too short for a topic to be deleted, created, filled and found again by the client."""
_FEATURES_PER_PENDING_RECORD = 32
_MIN_PENDING_FEATURES = 64_000_000
"""The join may hold 32 features for each record of `labels.max_pending`, or this many if that is more."""
_MIN_EVENTS_TO_CLOSE = 10_000
"""However low `step.max_records` is, a step may close the windows of this many events."""
_LEARNED_FEATURES_FACTOR = 4
"""The events that a step's labels match may have this many times `step.max_features`."""


class LiveInputs:
    """Gives a live shard its batches, each with its watermarks and with the limits that bound its memory."""

    def __init__(
        self,
        context: ShardContext,
        state: ShardState,
        settings: JournaledSettings,
        reading: LiveReading,
        logs: LogIds,
        partition_counts: Mapping[str, int],
    ) -> None:
        self._context = context
        self._state = state
        self._settings = settings
        self._logs = logs
        self._partition_counts = partition_counts
        self._reading = reading
        self._consumers = {role: context.reader() for role in settings.inputs}
        self._start_reading()
        self._ends_asked_s = -_END_OFFSETS_INTERVAL_S
        self._ids_checked_s = context.clock.monotonic_s()
        self._has_new_partitions = False
        self._history: LabelHistory | None = None
        self._thread = ThreadPoolExecutor(1, "reading")
        self._reading_ahead: Future[float] | None = None
        self._broker_retries = context.retrier.retries["broker"]

    def batch(self) -> Batch:
        """Take the records for the next step. Raises `Gap` if a topic has been replaced or truncated."""
        context = self._context
        needs_history = self._state.engine.needs_history(self._settings)
        if needs_history and self._history is None:
            self._history = context.from_broker(self._read_history)
        now = self._now()
        features_per_event = self._features_per_open_event()
        if self._settings.labels.mode == "explicit":
            step = context.settings.step
            label_load = (
                features_per_event * step.max_records / (_LEARNED_FEATURES_FACTOR * step.max_features)
            )
            self.intake.label_load = max(1.0, label_load)
        with self._explaining_gaps():
            batch = self.intake.batch(now)
        if self._reading.revisions != self._revisions:  # What has been decoded may now read otherwise.
            self._start_reading()
            return self.intake.empty_batch()
        if batch.size:
            if context.clock.monotonic_s() >= self._ids_checked_s + _TOPIC_IDS_VALID_S:
                context.from_broker(self._require_same_topics)
            self._require_same_records()
        watermarks = self._watermark.watermarks(batch, now, connected="broker" not in context.retrier.outages)
        if self._has_new_partitions:
            # They may hold labels, so no window closes until the worker has restarted the shard to read them.
            watermarks = Watermarks(0, 0)
        watermarks = watermarks._replace(
            max_pending=self._max_pending(), max_updates=self._max_updates(features_per_event)
        )
        if needs_history and self._history:
            watermarks = self._history.told_in(watermarks)
        return batch._replace(inputs=batch.inputs._replace(watermarks=watermarks))

    def read_ahead(self) -> None:
        """Begin to fetch and decode the next batch on another thread. Call `await_reading` next."""
        self._reading_ahead = self._thread.submit(self._fill, self._now())

    def await_reading(self) -> None:
        """Wait until the other thread has let go of the intake and its consumers."""
        if self._reading_ahead:
            wait([self._reading_ahead])

    def collect_reading(self) -> float:
        """The CPU seconds of any reading ahead since the last call. Raises what `batch` would have."""
        reading_ahead, self._reading_ahead = self._reading_ahead, None
        if reading_ahead is None:
            return 0.0
        with self._explaining_gaps():
            return reading_ahead.result()

    def close(self) -> None:
        """End the thread that reads ahead."""
        self._thread.shutdown()

    def batch_of(self, letters: StepInput) -> Batch:
        """A batch of records from replayed dead letters, which leaves the input topics where they are."""
        watermarks = letters.watermarks._replace(max_pending=self._max_pending())
        return self.intake.empty_batch()._replace(inputs=letters._replace(watermarks=watermarks))

    def poll_end_offsets(self) -> dict[InputRole, dict[int, int]] | None:
        """About once a second, return the end of each input partition. Otherwise, or in an outage, None.

        Asking also shows an idle shard an outage, and finds the label partitions that are idle.
        """
        context = self._context
        now_s = context.clock.monotonic_s()
        if now_s < self._ends_asked_s + _END_OFFSETS_INTERVAL_S:
            return None
        try:
            self._require_same_topics()
            ends = {
                role: context.offsets.ends(topic.reader.topics, topic.buffers)
                for role, topic in self.intake.topics.items()
            }
            context.retrier.succeeded("broker")
        except BrokerUnavailable as error:
            context.retrier.failed("broker", error)
            ends = {}
        self._ends_asked_s = context.clock.monotonic_s()
        self._watermark.mark_idle_labels(ends.get("labels", {}), now_s)
        self._warn_of_open_transaction()
        return ends or None

    def _fill(self, now: Now) -> float:
        began_s = time.thread_time()
        self.intake.fill(now)
        return time.thread_time() - began_s

    def _now(self) -> Now:
        return Now(self._context.clock.monotonic_s(), self._context.clock.now_ms())

    @contextmanager
    def _explaining_gaps(self) -> Iterator[None]:
        try:
            yield
        except Gap:
            self._context.from_broker(
                self._require_same_topics
            )  # A replaced topic is the better explanation.
            raise

    def _start_reading(self) -> None:
        """Read from the committed positions, with new decoders."""
        context = self._context
        merger = self._state.engine.merger
        events = self._input_topic("features", Events, merger.event_reached_ms)
        labels = None
        if "labels" in self._settings.topics:
            labels = self._input_topic("labels", Labels, merger.label_reached_ms)
        max_wait_s = context.settings.merge.max_wait.total_seconds()
        self.intake = Intake(events, labels, context.settings.step.max_records, max_wait_s)
        self._watermark = LiveWatermark(self.intake, context.settings, context.clock.monotonic_s())
        self._revisions = self._reading.revisions

    def _read_history(self) -> LabelHistory:
        """Of all partitions, so that every shard begins alike."""
        context = self._context
        reading = Reading(Signature())  # The model's signature must not take in what no step has read.
        with closing(context.cluster.reader()) as consumer:
            stored = {}
            for role, topics in self._settings.inputs.items():
                decoder_of = functools.partial(
                    context.decoder, self._settings, role, reading=reading, live=True
                )
                stored[role] = StoredRecords.of(consumer, topics, self._partition_counts, decoder_of)
            return read_label_history(
                consumer, context.retrier, stored["features"], stored["labels"], self._settings.labels
            )

    def _warn_of_open_transaction(self) -> None:
        context = self._context
        if abandoned := self._watermark.abandoned:
            limit = format_duration(context.settings.merge.max_open_transaction)
            context.warn(
                "transaction",
                f"a transaction on {context.names.inputs['features'].place(min(abandoned))}, has been "
                f"open for over {limit}. Windows close without its events, and those behind it: end the "
                "transaction, or raise merge.max_open_transaction",
            )

    def _require_same_topics(self) -> None:
        """Raise if a topic has been deleted and created again, and notice partitions that were added."""
        context = self._context
        asked_s = context.clock.monotonic_s()
        found = context.describe(self._logs.topics)
        present = self._logs._replace(topics={role: topic.topic_id for role, topic in found.items()})
        for role in found:
            if self._logs.replaced(present, role):
                problem = describe_replacement(context.names.by_role[role])
                if role == "commands":
                    raise WorkerError(f"{problem}: restart the worker")
                raise Gap(problem)
        self._has_new_partitions = any(
            found[role].partitions > self._partition_counts[role]
            for role in found
            if base_role(role) in self.intake.topics
        )
        self._ids_checked_s = asked_s

    def _require_same_records(self) -> None:
        """After an outage or a change of leader, raise `Gap` unless the last record read is still there."""
        context = self._context
        broker_retries = context.retrier.retries["broker"]
        had_outage = broker_retries > self._broker_retries
        self._broker_retries = broker_retries
        for role, topic in self.intake.topics.items():
            reader = topic.reader
            to_check = dict(self._state.positions[role]) if had_outage else {}
            for number, message in reader.new_leaders.items():
                last = record_id(message)
                to_check[number] = Position(last.offset + 1, last)
            reader.new_leaders.clear()
            if not to_check:
                continue
            for number in context.truncations(reader.topics, to_check):
                raise Gap(describe_truncation(reader.topics, number, to_check[number].offset))

    def _features_per_open_event(self) -> float:
        statistics = self._context.status.statistics
        return statistics.pending_features / max(statistics.open_events, 1) if statistics else 0.0

    def _max_pending(self) -> int:
        """How many records the join has room for, if they have as many features as those that it holds."""
        statistics = self._context.status.statistics
        max_features = max(
            _MIN_PENDING_FEATURES, _FEATURES_PER_PENDING_RECORD * self._settings.labels.max_pending
        )
        if statistics is None or statistics.pending_features < max_features // 4:
            return FOREVER
        return max(10, max_features * statistics.pending // statistics.pending_features)

    def _max_updates(self, features_per_event: float) -> int:
        """How many updates a step may make as it closes windows.

        Without a limit, a lull in the traffic or a shorter window would close millions in one step. The limit
        is more than a full step's events can cause, so that windows still close faster than they open.
        """
        step = self._context.settings.step
        events_by_count = max(step.max_records, _MIN_EVENTS_TO_CLOSE)
        events_by_features = max(step.max_features / max(features_per_event, 1), 1)
        labels = self._settings.labels
        may_learn_early = labels.learns_early or labels.mode == "explicit"  # If it has corrections.
        updates_per_event = 3 if may_learn_early else 1.5
        return math.ceil(updates_per_event * min(events_by_count, events_by_features))

    def _input_topic(self, role: InputRole, kind: type[Any], reached_ms: dict[int, int]) -> InputTopic[Any]:
        context = self._context
        breaker = context.settings.breaker
        starts = {number: position.offset for number, position in self._state.positions[role].items()}
        return InputTopic(
            kind,
            TopicReader(self._consumers[role], self._settings.inputs[role], starts),
            functools.partial(self._reading.decoder, role),
            context.settings,
            reached_ms,
            lambda: Breaker(breaker.window, breaker.max_share) if breaker.enabled else None,
        )
