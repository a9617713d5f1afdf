"""One run of the demo: a feeder, the worker and a reader of predictions, around an embedded broker."""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple

import numpy as np

from occfm.features.keys import INDEXED
from occfm_worker.backtest.result import BacktestResult, result_of_statistics
from occfm_worker.datafiles.batch import FileBatch
from occfm_worker.demo.broker import SAFE_BYTES, MockCluster, TopicCounter
from occfm_worker.demo.plan import DemoPlan
from occfm_worker.engine.records import Labels
from occfm_worker.engine.statistics import Statistics
from occfm_worker.errors import WorkerError
from occfm_worker.feed.publisher import Publisher
from occfm_worker.feed.streams import slices
from occfm_worker.monitoring.status import ShardStatus
from occfm_worker.service import Worker
from occfm_worker.settings.section import millis

_SLICE_EVENTS = 1000
_SLICE_BYTES = 1 << 20
_MOST_UNREAD = 20_000
_MOST_BYTES_AN_EVENT = 64
_MOST_BYTES_A_FEATURE = 14
"""These two leave out the features' names."""
_POLL_S = 0.005


class Progress(NamedTuple):
    """How far the demo's worker has got."""

    fraction: float
    statistics: Statistics
    events_per_second: float


@dataclass(frozen=True)
class DemoResult:
    """What the demo's worker had measured and written when it stopped."""

    result: BacktestResult
    predictions: int
    """As counted in their topic."""
    checkpoint: str | None


class _Totals(NamedTuple):
    """All that had been sent at some moment, and the fraction of the stream that this was."""

    events: int
    labels: int
    bytes: int
    fraction: float


class _FirstScored(NamedTuple):
    """When the first events had been scored, and how many they were."""

    time_s: float
    events: int


class DemoSession:
    """Runs the real worker on a mock broker, and feeds it no faster than it reads.

    The mock drops old records without a word, so only a bounded amount is ever sent and not yet read.
    Setting `stop` ends the feeding early. What was fed is still scored and learned.
    """

    def __init__(
        self, plan: DemoPlan, on_progress: Callable[[Progress], None], stop: threading.Event
    ) -> None:
        self._plan = plan
        self._on_progress = on_progress
        self._stop = stop
        self._unread: deque[_Totals] = deque()
        """The totals after each slice that the worker has not got through yet, oldest first."""
        self._read = _Totals(0, 0, 0, 0.0)
        self._closing_labels = 0
        """How many labels were sent, with one event, only to close the last windows."""
        self._reported: Statistics | None = None
        self._first_scored: _FirstScored | None = None

    def run(self) -> DemoResult:
        """Sends the whole stream, waits for the worker to get through it, and stops the worker."""
        stop_worker = threading.Event()
        with MockCluster() as cluster, ThreadPoolExecutor(1, "worker") as pool:
            settings = self._plan.settings.model_copy(update={"kafka": cluster.kafka})
            names = settings.topic_names
            cluster.create_topics(name for name in asdict(names).values() if isinstance(name, str))
            self._predictions: TopicCounter = cluster.counter(names.predictions)
            self._worker = Worker(settings)
            self._running: Future[None] = pool.submit(self._worker.run, stop_worker)
            try:
                self._feed(Publisher(settings, self._plan.label_delay))
                seconds = self._seconds()
            finally:
                stop_worker.set()
            self._running.result()
            self._predictions.poll()
        return self._result(seconds)

    def _result(self, seconds: float) -> DemoResult:
        """Leaves the records that only closed the last windows out of every count."""
        status = self._worker.finished.get(0)
        if status is None or status.statistics is None:
            raise WorkerError("stopped before the first event")
        counted = status.statistics
        closing_events = 1 if self._closing_labels else 0
        statistics = replace(
            counted,
            events=counted.events - closing_events,
            open_events=max(0, counted.open_events - closing_events),
            labels=counted.labels - self._closing_labels,
            join=counted.join | {"early_label": max(0, counted.join["early_label"] - self._closing_labels)},
        )
        result = result_of_statistics(
            self._plan.settings.task,
            statistics,
            status.regret,
            seconds=seconds,
            dead_letters=status.dead_letters.total(),
            hindsight_error=status.hindsight_error,
        )
        return DemoResult(result, self._predictions.count - closing_events, status.checkpoint_path)

    def _feed(self, publisher: Publisher) -> None:
        self._began_s = time.monotonic()
        last_event_ms = self._send_stream(publisher)
        if self._is_stopped_in_start_up():
            return
        last_labels = publisher.last_labels()
        self._send_labels(publisher, last_labels, 1.0)
        label_settings = self._plan.settings.labels
        if label_settings.mode == "implicit":
            last_close_ms = last_event_ms + millis(label_settings.least_window)
            self._closing_labels = publisher.close_windows(last_labels.time_ms.max(initial=last_close_ms) + 1)
        publisher.finish()
        self._note_sent(publisher, 1.0)
        self._wait_until(lambda: not self._unread)

    def _send_stream(self, publisher: Publisher) -> int:
        """Sends the events, and the labels that fall due among them. Returns the last event's time."""
        start_ms = last_event_ms = time.time_ns() // 1_000_000
        for batch in slices(self._plan.batches, _SLICE_EVENTS, self._plan.limit):
            for piece in slices([batch], _events_in_a_slice(batch)):
                if self._plan.label_delay is None:
                    due = publisher.send_events(piece, None)
                    last_event_ms = int(piece.events.time_ms[-1])
                else:
                    times_ms = start_ms + publisher.events + np.arange(len(piece.events))
                    due = publisher.send_events(piece, times_ms)
                    last_event_ms = int(times_ms[-1])
                self._send_labels(publisher, due, batch.progress)
            if self._stop.is_set():
                break
        return last_event_ms

    def _send_labels(self, publisher: Publisher, labels: Labels, fraction: float) -> None:
        """Sends in slices, and waits for room after each. With no label it still waits, for the events."""
        for start in range(0, max(len(labels), 1), _MOST_UNREAD):
            publisher.send_labels(labels.slice(start, min(start + _MOST_UNREAD, len(labels))))
            self._note_sent(publisher, fraction)
            self._wait_until(lambda: self._has_room() or self._is_stopped_in_start_up())

    def _note_sent(self, publisher: Publisher, fraction: float) -> None:
        self._unread.append(_Totals(publisher.events, publisher.labels, publisher.bytes, fraction))

    def _is_stopped_in_start_up(self) -> bool:
        return self._stop.is_set() and self._first_scored is None

    def _has_room(self) -> bool:
        """The first slice goes alone, so that no compiling is left by the time the rate is measured."""
        if not self._unread:
            return True
        sent = self._unread[-1]
        return (
            self._read.events > 0
            and sent.events - self._read.events < _MOST_UNREAD
            and sent.bytes - self._read.bytes < SAFE_BYTES
        )

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        while True:
            if self._running.done():
                self._running.result()
                raise WorkerError("the worker ended before the stream did")
            self._predictions.poll()
            if status := self._worker.status.shards.get(0):
                self._follow(status)
            if condition():
                return
            time.sleep(_POLL_S)

    def _follow(self, status: ShardStatus) -> None:
        """Drops the slices that the worker has got through from `_unread`, and reports its progress."""
        statistics = status.statistics
        if statistics is None:
            return
        rejected = status.dead_letters.total()

        def is_read(sent: _Totals) -> bool:
            # A dead letter may have been an event or a label.
            return (
                sent.events <= self._predictions.count + rejected
                and sent.labels <= statistics.labels + rejected
                and sent.events + sent.labels <= statistics.events + statistics.labels + rejected
            )

        while self._unread and is_read(self._unread[0]):
            self._read = self._unread.popleft()
        if self._first_scored is None and self._read.events:
            self._first_scored = _FirstScored(time.monotonic(), self._read.events)
        if self._first_scored and statistics is not self._reported:
            self._reported = statistics
            self._on_progress(Progress(self._read.fraction, statistics, self._read.events / self._seconds()))

    def _seconds(self) -> float:
        """The time for all events so far, at the rate since the first slice, which waited for start-up."""
        now_s = time.monotonic()
        events = self._read.events
        first = self._first_scored
        if first is None or events <= first.events:
            return now_s - self._began_s
        return (now_s - first.time_s) * events / (events - first.events)


def _events_in_a_slice(batch: FileBatch) -> int:
    """How many events as wide as this batch's widest take under `_SLICE_BYTES`."""
    bounds, keys, _, _ = batch.events.features.trimmed()
    is_named = keys >> np.uint64(62) != INDEXED
    name_bytes = np.zeros(len(keys), np.int64)
    name_bytes[is_named] = batch.vocabulary.lengths(np.searchsorted(batch.vocabulary.keys, keys[is_named]))
    bytes_before = np.concatenate([[0], np.cumsum(name_bytes + _MOST_BYTES_A_FEATURE)])
    widest = _MOST_BYTES_AN_EVENT + int(np.diff(bytes_before[bounds]).max())
    return max(1, _SLICE_BYTES // widest)
