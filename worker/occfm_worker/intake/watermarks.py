"""How far windows may close, given the records that are still to come."""

from collections.abc import Mapping
from typing import Any

from occfm_worker.engine.records import FOREVER, Watermarks
from occfm_worker.intake.input_topic import Now
from occfm_worker.intake.intake import Batch, Intake
from occfm_worker.intake.partition_buffer import PartitionBuffer
from occfm_worker.intake.wrong_clocks import tolerance_ms
from occfm_worker.settings.root import Settings
from occfm_worker.settings.section import millis


class LiveWatermark:
    """Gives a live shard's watermarks. Windows close on the slowest label partition, and only as far as the
    events agree."""

    def __init__(self, intake: Intake, settings: Settings, now_s: float) -> None:
        self.abandoned: set[int] = set()
        """Partitions of events for whose open transaction windows have stopped waiting."""
        self._intake = intake
        self._settings = settings
        self._started_s = now_s
        self._last_record_s = now_s
        self._held_since_s: dict[tuple[int, int], float] = {}
        """By partition and offset: since when an open transaction has held events back there."""
        self._earlier_ends: Mapping[int, int] = {}
        self._newest_event_ms = self._newest_events().reached_ms
        """As of the last batch that had records."""
        self._stalled_at_ms = 0
        self._resuming_until_s = now_s

    def watermarks(self, batch: Batch, now: Now, *, connected: bool) -> Watermarks:
        """The watermarks for the batch that the intake made last. `connected` is to the broker."""
        if batch.records:
            self._note_records(batch, now)
        is_quiet = not batch.records and self._intake.is_drained() and connected
        quiet_until_ms = self._quiet_until_ms(now) if is_quiet else 0
        if "labels" not in self._intake.topics:
            return Watermarks(FOREVER, quiet_until_ms)
        label_buffers = self._intake.topics["labels"].buffers.values()
        limits_ms = [
            *(buffer.front_ms for buffer in label_buffers if not buffer.is_idle),
            self._events_reached_ms(now.monotonic_s),
            *self._unread_events_ms(now.monotonic_s),
            *self._resuming_events_ms(now.monotonic_s),
        ]
        return Watermarks(min(limits_ms), quiet_until_ms)

    def mark_idle_labels(self, ends: Mapping[int, int], now_s: float) -> None:
        """Stop waiting for the label partitions that have had no record for `labels.idle`, and are read out.

        `ends` are their fresh high watermarks. An EOF is no proof: it also shows behind an open transaction.
        """
        idle_s = self._settings.labels.idle.total_seconds()
        for role, number, buffer in self._intake.buffers():
            if role != "labels":
                continue
            if buffer.last_arrival_s is None:
                buffer.last_arrival_s = now_s
            # Under a steady flow of skipped messages, a partition is never quite at its newest end.
            ends_to_reach = self._earlier_ends if buffer.has_skipped and ends else ends
            is_read_out = not len(buffer) and buffer.start >= ends_to_reach.get(number, FOREVER)
            buffer.is_idle = is_read_out and now_s - buffer.last_arrival_s >= idle_s
        self._earlier_ends = ends

    def _note_records(self, batch: Batch, now: Now) -> None:
        """Old records after a pause in all traffic mean that it was a stall, which is now ending."""
        labels = self._settings.labels
        paused_ms = 1000 * (now.monotonic_s - self._last_record_s)
        if self._newest_event_ms and paused_ms > tolerance_ms(labels):
            parts = [*batch.inputs.events.values(), *batch.inputs.labels.values()]
            oldest_ms = min((int(part.time_ms.min()) for part in parts if len(part)), default=FOREVER)
            if now.clock_ms - oldest_ms > millis(labels.least_window) // 2:
                self._stalled_at_ms = self._newest_event_ms
                self._resuming_until_s = now.monotonic_s + labels.idle.total_seconds()
        self._last_record_s = now.monotonic_s
        self._newest_event_ms = self._newest_events().reached_ms

    def _resuming_events_ms(self, now_s: float) -> list[int]:
        """Partitions resume one by one after a stall, and the first must not make the others' events late."""
        if now_s >= self._resuming_until_s:
            return []
        labels = self._settings.labels
        in_use_from_ms = self._stalled_at_ms - millis(labels.least_window)
        buffers = self._intake.topics["features"].buffers.values()
        return [
            each.reached_ms + tolerance_ms(labels) for each in buffers if each.reached_ms >= in_use_from_ms
        ]

    def _newest_events(self) -> PartitionBuffer[Any]:
        return max(self._intake.topics["features"].buffers.values(), key=lambda buffer: buffer.reached_ms)

    def _quiet_until_ms(self, now: Now) -> int:
        """Event time may lie far behind the wall clock, so it moves on only by the time that has passed."""
        reached_ms = max(buffer.reached_ms for _, _, buffer in self._intake.buffers())
        quiet_ms = int(1000 * (now.monotonic_s - self._last_record_s))
        return min(now.clock_ms, reached_ms + quiet_ms)

    def _events_reached_ms(self, now_s: float) -> int:
        """The newest event, plus the time since it came: labels alone, by any clock, close nothing."""
        newest = self._newest_events()
        if not newest.reached_ms:
            return FOREVER
        came_s = self._started_s if newest.reached_s is None else newest.reached_s
        return newest.reached_ms + int(1000 * (now_s - came_s)) + tolerance_ms(self._settings.labels)

    def _unread_events_ms(self, now_s: float) -> list[int]:
        """The labels of events that no step has taken must not expire before those are."""
        events = self._intake.topics["features"]
        waited_for = self._behind_open_transactions(now_s)
        return [
            buffer.front_ms
            for number, buffer in events.buffers.items()
            if number in waited_for or len(buffer) or events.is_open(number)
        ]

    def _behind_open_transactions(self, now_s: float) -> set[int]:
        """The partitions whose events a transaction holds back, except those that are now `abandoned`."""
        events = self._intake.topics["features"]
        reader = events.reader
        held = [
            (number, reader.positions[number]) for number in events.buffers if reader.is_held_back(number)
        ]
        self._held_since_s = {position: self._held_since_s.get(position, now_s) for position in held}
        limit_s = self._settings.merge.max_open_transaction.total_seconds()
        self.abandoned = {
            number for (number, _), since_s in self._held_since_s.items() if now_s - since_s >= limit_s
        }
        return {number for number, _ in held} - self.abandoned


def range_watermarks(intake: Intake) -> Watermarks:
    """The watermarks for a fixed range of the topics, as a backtest reads.

    All that is in doubt there is a jump in time among a partition's last records.
    """
    return Watermarks(max(buffer.confirmed_ms for _, _, buffer in intake.buffers()))
