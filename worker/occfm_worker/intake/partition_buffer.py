"""One partition's decoded records, between the fetch and the step that takes them.

Sizes here are *step fractions*: how much of a step's allowance of bytes or features something fills.
"""

import bisect
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Generic, NamedTuple

import numpy as np
from confluent_kafka import Message
from numpy.typing import NDArray

from occfm.kernels.arrays import Floats, Ints
from occfm_worker.codecs.rejects import Reject
from occfm_worker.engine.merge import merge_times
from occfm_worker.formats.journal import Span
from occfm_worker.intake.wrong_clocks import R, TimeLimits, confirmed_ms, correct_times, fill_if_steady
from occfm_worker.kafka.reader import record_id

_LEAST_JOURNALED_FRACTION = 1 / 5000
"""The journal lists each bad or retimed record. Counting them for at least this much keeps an entry small."""
_OFFSET = attrgetter("offset")


class Rejected(NamedTuple):
    """A message that could not be decoded, and why."""

    offset: int
    message: Message
    reject: Reject


class _SkippedRun(NamedTuple):
    """A run of messages that gave no record. Only its last is kept, so any number of them fit in memory."""

    offset: int
    message: Message
    length: int


class Breaker:
    """Spots a run in which more than `max_fraction` of the last `window` records are bad."""

    def __init__(self, window: int, max_fraction: float) -> None:
        self._window = window
        self._most_bad = int(window * max_fraction)
        self._seen = 0
        self._recent_bad = np.empty(0, np.int64)
        """The positions, among all records seen, of the bad ones in the last window."""

    def pass_over(self, good: int) -> None:
        """Count so many good records."""
        self._seen += good

    def first_to_hold(self, good_offsets: Ints, bad_offsets: Ints) -> int | None:
        """Count the next records. If they trip the breaker, returns which of the bad ones begins that run."""
        new_bad = self._seen + np.searchsorted(good_offsets, bad_offsets) + np.arange(len(bad_offsets))
        self._seen += len(good_offsets) + len(bad_offsets)
        earlier_count = len(self._recent_bad)
        bad = np.concatenate([self._recent_bad, new_bad])
        self._recent_bad = bad[bad >= self._seen - self._window]

        # The breaker trips where one bad record too many lies within a window.
        run_ends = bad[self._most_bad :]
        run_starts = bad[: len(run_ends)]
        crowded = np.flatnonzero(run_ends - run_starts < self._window)
        return max(0, int(crowded[0]) - earlier_count) if len(crowded) else None


@dataclass(frozen=True)
class DecodedBatch(Generic[R]):
    """What one fetch brought from one partition."""

    messages: list[Message]
    offsets: Ints
    message_fractions: Floats
    """For each message: the fraction of a step's bytes that it takes."""
    records: R
    sources: Ints
    """For each record: the position of its message. A message may give no record, or many."""
    record_fractions: Floats
    """For each record: the fraction of a step's bytes or features that it takes, whichever is more."""
    rejected: list[Rejected]
    is_one_to_one: bool = False
    """Whether each message is known to have given exactly one record."""

    def rejected_positions(self) -> Ints:
        return np.searchsorted(self.offsets, [each.offset for each in self.rejected])

    def before_rejected(self, number: int) -> "DecodedBatch[R]":
        """The part that comes before `rejected[number]`."""
        messages = int(np.searchsorted(self.offsets, self.rejected[number].offset))
        records = int(np.searchsorted(self.sources, messages))
        return DecodedBatch(
            self.messages[:messages],
            self.offsets[:messages],
            self.message_fractions[:messages],
            self.records.slice(0, records),
            self.sources[:records],
            self.record_fractions[:records],
            self.rejected[:number],
        )


class Taken(NamedTuple, Generic[R]):
    """What a step takes from one partition."""

    records: R
    """With the times that they came with."""
    messages: list[Message]
    """The message of each record."""
    span: Span
    rejected: list[Rejected]
    skipped: int
    """How many messages gave no record, and are not bad."""


class PartitionBuffer(Generic[R]):
    """Holds a partition's records in offset order, with the bad and skipped messages between them.

    A step takes only records that are *ready*: their times have been checked for a wrong clock, as have those
    of all earlier records and of all others from the same message. Skipped messages take no room and have no
    time: they are as if they were not in the partition.
    """

    def __init__(self, kind: type[R], start: int, reached_ms: int, breaker: Breaker | None) -> None:
        self.start = start
        """The first offset that no step has taken."""
        self.reached_ms = reached_ms
        """The merge time of the last record that became ready. No later one will have less."""
        self.reached_s: float | None = None
        """When that was, by the monotonic clock."""
        self.confirmed_ms = reached_ms
        """`reached_ms`, less a jump that was accepted for want of records after it."""
        self.merge_ms: Ints = np.empty(0, np.int64)
        """The merge times of the ready records."""
        self.step_fractions: Floats = np.empty(0)
        """The sizes of all records, ready or not."""
        self.tripped: Rejected | None = None
        """The record at which the breaker stopped this buffer."""
        self.last_arrival_s: float | None = None
        """When a record last came, good or bad."""
        self.is_idle = False
        """Whether this partition of labels has been empty for so long that windows do not wait for it."""
        self.has_skipped = False
        """Whether any message has ever been skipped."""
        self._kind: type[R] = kind
        self._breaker = breaker
        self._batches: list[R] = []
        # For each record: its message, that message's offset, and the time that the engine is to use.
        self._messages: list[Message] = []
        self._offsets: Ints = np.empty(0, np.int64)
        self._times_ms: Ints = np.empty(0, np.int64)
        self._has_retimed = False
        self._skipped: list[_SkippedRun] = []
        self._rejected: list[Rejected] = []
        self._rejected_fractions: Floats = np.empty(0)

    def __len__(self) -> int:
        """The count of records, with the bad ones."""
        return len(self._offsets) + len(self._rejected)

    @property
    def ready(self) -> int:
        """How many records a step may take."""
        return len(self.merge_ms)

    @property
    def unchecked(self) -> int:
        """How many records are not ready yet."""
        return len(self._offsets) - len(self.merge_ms)

    @property
    def held_steps(self) -> float:
        """How many steps all the records would fill, by their sizes."""
        return _total(self.step_fractions) + self.rejected_steps

    @property
    def rejected_steps(self) -> float:
        """How many steps the bad records alone would fill."""
        return _total(self._rejected_fractions)

    @property
    def front_ms(self) -> int:
        """No record that a step has yet to take is merged before this time."""
        return int(self.merge_ms[0]) if self.ready else self.reached_ms

    def add(self, batch: DecodedBatch[R]) -> None:
        """Hold what a fetch has brought, up to any run of bad records that trips the breaker."""
        if self.tripped:
            return
        if batch.is_one_to_one:
            if self._breaker:
                self._breaker.pass_over(len(batch.messages))
            self._hold_records(batch.records, batch.messages, batch.offsets, batch.record_fractions)
            return

        batch = self._up_to_breaker(batch)
        bad = batch.rejected_positions()
        bad_fractions = np.maximum(batch.message_fractions[bad], _LEAST_JOURNALED_FRACTION)
        self._rejected += batch.rejected
        self._rejected_fractions = np.concatenate([self._rejected_fractions, bad_fractions])
        self._hold_skipped(batch, bad)
        if len(batch.records):
            messages = [batch.messages[source] for source in batch.sources.tolist()]
            self._hold_records(batch.records, messages, batch.offsets[batch.sources], batch.record_fractions)

    def accept_steady_times(self, tolerance_ms: int, now_s: float) -> bool:
        """Make all records ready if none of them jumps ahead, and say whether that is so."""
        merge_ms = np.empty(len(self._times_ms), np.int64)
        if not fill_if_steady(merge_ms, self.merge_ms, self._times_ms, self.reached_ms, tolerance_ms):
            return False
        self.merge_ms = merge_ms
        self.reached_ms = self.confirmed_ms = int(merge_ms[-1])
        self.reached_s = now_s
        return True

    def check_times(self, limits: TimeLimits, now_s: float) -> None:
        """Correct wrong clocks, and make ready as many records as can be."""
        times_ms = self._times_ms[self.ready :]
        fractions = self.step_fractions[self.ready :]
        stamps_ms = times_ms.copy()
        count = correct_times(times_ms, fractions, self.reached_ms, limits)
        if count < len(times_ms):  # A record has to wait, and so do the others from its message.
            waiting_offset = self._offsets[self.ready + count]
            count = int(np.searchsorted(self._offsets, waiting_offset)) - self.ready
            times_ms[count:] = stamps_ms[count:]
        if not count:
            return
        is_retimed = times_ms != stamps_ms
        self._has_retimed |= bool(is_retimed.any())
        np.maximum(fractions, _LEAST_JOURNALED_FRACTION, out=fractions, where=is_retimed)
        merge_ms = merge_times(times_ms[:count], self.reached_ms)
        self.confirmed_ms = confirmed_ms(merge_ms, self.reached_ms, limits)
        self.merge_ms = np.concatenate([self.merge_ms, merge_ms])
        self.reached_ms = int(merge_ms[-1])
        self.reached_s = now_s

    def to_end_of_message(self, count: int) -> int:
        """A count of the first records, raised to include all others from the last one's message."""
        if count in (0, len(self._offsets)):
            return count
        return int(np.searchsorted(self._offsets, self._offsets[count - 1], "right"))

    def take(self, count: int, reader_position: int) -> Taken[R]:
        """Remove the next `count` records, and the bad and skipped messages up to the record after them."""
        if count < len(self._offsets):
            end = int(self._offsets[count])
        elif self.tripped:
            end = self.tripped.offset
        else:
            end = reader_position
        records = self._pop_records(count)
        if end == self.start and not count:
            return Taken(records, [], Span(end, end, 0, []), [], 0)
        messages = self._messages[:count]
        rejected = self._rejected[: bisect.bisect_left(self._rejected, end, key=_OFFSET)]
        skipped = self._skipped[: bisect.bisect_left(self._skipped, end, key=_OFFSET)]

        last_of_each_kind = messages[-1:]
        last_of_each_kind += [bad.message for bad in rejected[-1:]]
        last_of_each_kind += [run.message for run in skipped[-1:]]
        span = Span(
            start=self.start,
            end=end,
            accepted=count,
            dead=[each.offset for each in rejected],
            last=max(map(record_id, last_of_each_kind), default=None),
            retimed=self._corrections(records) if self._has_retimed else (),
        )

        self.start = end
        self.merge_ms = self.merge_ms[count:]
        self.step_fractions = self.step_fractions[count:]
        self._offsets = self._offsets[count:]
        self._times_ms = self._times_ms[count:]
        self._rejected_fractions = self._rejected_fractions[len(rejected) :]
        del self._messages[:count]
        del self._rejected[: len(rejected)]
        del self._skipped[: len(skipped)]
        return Taken(records, messages, span, rejected, sum(run.length for run in skipped))

    def _corrections(self, records: R) -> tuple[tuple[int, int], ...]:
        """For the first records, as in `Span.retimed`."""
        (retimed,) = (records.time_ms != self._times_ms[: len(records)]).nonzero()
        return tuple(zip(retimed.tolist(), self._times_ms[retimed].tolist(), strict=True))

    def _up_to_breaker(self, batch: DecodedBatch[R]) -> DecodedBatch[R]:
        if not self._breaker:
            return batch
        bad = batch.rejected_positions()
        first = self._breaker.first_to_hold(np.delete(batch.offsets, bad), batch.offsets[bad])
        if first is None:
            return batch
        self.tripped = batch.rejected[first]
        return batch.before_rejected(first)

    def _hold_records(self, records: R, messages: list[Message], offsets: Ints, fractions: Floats) -> None:
        self._batches.append(records)
        self._messages += messages
        self._offsets = _joined(self._offsets, offsets)
        self._times_ms = _joined(self._times_ms, records.time_ms)
        self.step_fractions = _joined(self.step_fractions, fractions)

    def _hold_skipped(self, batch: DecodedBatch[R], bad: Ints) -> None:
        is_skipped = np.ones(len(batch.offsets), bool)
        is_skipped[batch.sources] = False
        is_skipped[bad] = False
        edges = np.flatnonzero(np.diff(is_skipped, prepend=False, append=False))
        for start, stop in edges.reshape(-1, 2).tolist():
            last = stop - 1
            self._skipped.append(_SkippedRun(int(batch.offsets[last]), batch.messages[last], stop - start))
            self.has_skipped = True

    def _pop_records(self, count: int) -> R:
        parts = []
        while count:
            records = self._batches.pop(0)
            if len(records) > count:
                self._batches.insert(0, records.slice(count, len(records)))
                records = records.slice(0, count)
            parts.append(records)
            count -= len(records)
        if not parts:
            return self._kind.empty()
        return parts[0] if len(parts) == 1 else self._kind.concat(parts)


def _total(fractions: Floats) -> float:
    return float(fractions.sum()) if len(fractions) else 0.0


def _joined(held: NDArray[Any], added: NDArray[Any]) -> NDArray[Any]:
    return np.concatenate([held, added]) if len(held) else added.copy()
