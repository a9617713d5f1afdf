"""Publishes a stream by the wall clock, at a given rate."""

import secrets
import threading
import time
from collections.abc import Callable, Iterable
from datetime import timedelta

import numpy as np

from occfm.kernels.arrays import Ints
from occfm_worker.datafiles.batch import FileBatch
from occfm_worker.datafiles.delay import TimeSpan
from occfm_worker.errors import UsageError
from occfm_worker.feed.publisher import Publisher, require_own_schemas
from occfm_worker.feed.streams import at_own_times, slices
from occfm_worker.kafka.topics import ensure_inputs
from occfm_worker.settings.engine import LabelSettings
from occfm_worker.settings.root import Settings
from occfm_worker.settings.section import format_duration, millis

_LARGEST_SLICE = 1000
_SLICE_S = 0.01
_MOST_CATCH_UP_S = 1.0


class Pace:
    """Holds events to a rate, and gives them rising times that are never ahead of the clock."""

    def __init__(self, rate: float | None) -> None:
        self.slice_size = _LARGEST_SLICE if rate is None else int(np.clip(rate * _SLICE_S, 1, _LARGEST_SLICE))
        self._rate = rate
        self._due_s: float | None = None
        self._last_ms = 0

    def wait_s(self, count: int, now_s: float) -> float:
        """How long to wait before sending `count` events. A long stall is not made up for by a burst."""
        if self._rate is None:
            return 0.0
        due_s = now_s if self._due_s is None else max(self._due_s, now_s - _MOST_CATCH_UP_S)
        self._due_s = due_s + count / self._rate
        return max(due_s - now_s, 0.0)

    def stamps(self, count: int, now_ms: int) -> Ints:
        """Times for the next `count` events, in milliseconds.

        They are spread over the time since the last slice, because a label is handled after all the events
        that have the same time.
        """
        now_ms = max(now_ms, self._last_ms)
        span_ms = min(now_ms - self._last_ms, count)
        self._last_ms = now_ms
        events_after = np.arange(count - 1, -1, -1)
        return now_ms - events_after * span_ms // count


class Feeder:
    """Publishes events at up to `rate` a second, and their labels later. It creates missing input topics.

    `delay` is a count of events, or the span of a file that has label times. The worker's default window
    would be too short for a file's own times, and topics in use would not take old ones. So they are kept
    only with `may_keep_times` and if `labels.window` is set; otherwise the clock stamps the records, and only
    their order is the file's.
    """

    def __init__(
        self, settings: Settings, delay: int | TimeSpan, rate: float | None, *, may_keep_times: bool = False
    ) -> None:
        require_own_schemas(settings)
        labels = settings.labels
        self.notes: list[str] = []
        """What the user should know before the feeding starts."""
        self._own_times: TimeSpan | None = None
        if isinstance(delay, int):
            label_delay = delay
            _require_delay_in_window(delay, labels, rate)
        else:
            label_delay = None
            if may_keep_times and labels.window != "auto":
                self._own_times = delay
            self.notes = _notes_on_times(delay, labels, rate, keeps_times=bool(self._own_times))
            self.notes += delay.warnings()
        ensure_inputs(settings.kafka, settings.topic_names, settings.shards, labels=labels.mode != "inline")
        self.id_prefix = f"{secrets.token_hex(5)}-"
        self.publisher = Publisher(settings, label_delay, self.id_prefix)
        self._pace = Pace(rate)

    def run(
        self,
        batches: Iterable[FileBatch],
        limit: int | None,
        stop: threading.Event,
        on_progress: Callable[[float], None],
    ) -> None:
        """Publishes up to `limit` events, and tells `on_progress` the fraction that is done.

        Every event that was sent gets its label, also after `stop` or a fault deep in the file.
        """
        if self._own_times:
            batches = at_own_times(batches, self._own_times)
        try:
            for piece in slices(batches, self._pace.slice_size, limit):
                count = len(piece.events)
                if stop.wait(self._pace.wait_s(count, time.monotonic())):
                    break
                stamps = None if self._own_times else self._pace.stamps(count, time.time_ns() // 1_000_000)
                self.publisher.send_labels(self.publisher.send_events(piece, stamps))
                on_progress(piece.progress)
        except UsageError as fault:
            self.publisher.finish()
            raise UsageError(f"{fault} (the first {self.publisher.events:,} events were published)") from None
        self.publisher.finish()


def _require_delay_in_window(label_delay: int, labels: LabelSettings, rate: float | None) -> None:
    if not rate or not label_delay or labels.mode == "inline":
        return
    if label_delay / rate >= labels.least_window.total_seconds():
        raise UsageError(
            f"at this --rate, labels that are {label_delay:,} events late would miss labels.window; "
            "lower --label-delay, or raise either of the others"
        )


def _notes_on_times(
    span: TimeSpan, labels: LabelSettings, rate: float | None, *, keeps_times: bool
) -> list[str]:
    """Raises `UsageError` if a file's label times cannot be honoured under these settings."""
    if labels.mode == "inline":
        raise UsageError('--label-time does not go with labels.mode = "inline", where no label comes late')
    longest = format_duration(timedelta(milliseconds=span.longest_delay_ms))
    if keeps_times:
        if span.longest_delay_ms > millis(labels.least_window):
            return [f"Labels come up to {longest} late, so some will miss labels.window."]
        return []
    to_keep_times = f"give --label-time and set labels.window to {longest}"
    if rate and span.events / rate >= labels.least_window.total_seconds():
        raise UsageError(
            "at this --rate, labels that come in the order of the file's times could miss labels.window; "
            f"give --label-delay, or, to keep those times, {to_keep_times}"
        )
    return [
        "Labels come in the order of the file's label times, and records are stamped by the clock. "
        f"To keep the file's times, {to_keep_times}."
    ]
