"""One partition's decoded records, between the fetch and the step that takes them."""

import bisect
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from confluent_kafka import Message

from occfm.kernels.arrays import Ints
from occfm_worker.avro.rejects import Reject
from occfm_worker.engine.merge import merge_times
from occfm_worker.engine.records import Events, Labels
from occfm_worker.formats.journal import Span

R = TypeVar("R", Events, Labels)


class Rejected(NamedTuple):
    offset: int
    message: Message
    reject: Reject


class Breaker:
    """Spots a run in which more than `max_fraction` of the last `window` records are bad."""

    def __init__(self, window: int, max_fraction: float) -> None:
        self._window, self._most_bad = window, int(window * max_fraction)
        self._seen = 0
        self._bad = np.empty(0, np.int64)

    def first_to_hold(self, good_offsets: Ints, bad_offsets: Ints) -> int | None:
        """If these next records trip the breaker: which of the bad ones is the first of that run."""
        places = self._seen + np.searchsorted(good_offsets, bad_offsets) + np.arange(len(bad_offsets))
        self._seen += len(good_offsets) + len(bad_offsets)
        earlier, bad = len(self._bad), np.concatenate([self._bad, places])
        self._bad = bad[bad >= self._seen - self._window]
        crowded = np.flatnonzero(
            bad[self._most_bad :] - bad[: max(0, len(bad) - self._most_bad)] < self._window
        )
        return max(0, int(crowded[0]) - earlier) if len(crowded) else None


class PartitionBuffer(Generic[R]):
    def __init__(self, kind: type[R], start: int, reached_ms: int, breaker: Breaker | None) -> None:
        self.start = start
        """The first offset that no step has taken."""
        self.reached_ms = reached_ms
        """The merge time of the last record fetched. No later one will have less."""
        self.merge_ms: Ints = np.empty(0, np.int64)
        self.tripped: Rejected | None = None
        """The record at which the breaker stopped this buffer."""
        self.heard_s: float | None = None
        self.excused = False
        self._kind: type[R] = kind
        self._chunks: list[R] = []
        self._offsets: Ints = np.empty(0, np.int64)
        self._rejected: list[Rejected] = []
        self._breaker = breaker

    def __len__(self) -> int:
        return len(self._offsets) + len(self._rejected)

    def add(self, records: R, offsets: Ints, rejected: list[Rejected]) -> None:
        if self.tripped:
            return
        bad_offsets = np.array([each.offset for each in rejected], np.int64)
        if self._breaker and (first := self._breaker.first_to_hold(offsets, bad_offsets)) is not None:
            self.tripped, rejected = rejected[first], rejected[:first]
            offsets = offsets[offsets < self.tripped.offset]
            records = records.slice(0, len(offsets))
        self._rejected += rejected
        if len(records):
            self._chunks.append(records)
            self._offsets = np.concatenate([self._offsets, offsets])
            self.merge_ms = np.concatenate([self.merge_ms, merge_times(records, self.reached_ms)])
            self.reached_ms = int(self.merge_ms[-1])

    def take(self, count: int, position: int) -> tuple[R, Span, list[Rejected]]:
        """The next `count` records, and the bad ones around them. `position` is the reader's."""
        end = self.tripped.offset if self.tripped else position
        if count < len(self._offsets):
            end = int(self._offsets[count])
        cut = bisect.bisect_left(self._rejected, end, key=lambda each: each.offset)
        rejected, self._rejected = self._rejected[:cut], self._rejected[cut:]
        span = Span(self.start, end, count, [each.offset for each in rejected])
        self.start, self._offsets, self.merge_ms = end, self._offsets[count:], self.merge_ms[count:]
        return self._pop(count), span, rejected

    def _pop(self, count: int) -> R:
        parts = []
        while count:
            chunk = self._chunks.pop(0)
            if len(chunk) > count:
                self._chunks.insert(0, chunk.slice(count, len(chunk)))
                chunk = chunk.slice(0, count)
            parts.append(chunk)
            count -= len(chunk)
        return self._kind.concat(parts) if parts else self._kind.empty()
