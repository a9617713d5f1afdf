"""The topics of one role: fetched, decoded, and sorted into a buffer for each partition."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from itertools import pairwise
from operator import attrgetter
from typing import Any, Generic, NamedTuple

import numpy as np
from confluent_kafka import Message

from occfm.kernels.arrays import Floats, Ints
from occfm_worker.codecs.decoder import Decoded, TooMuchOutput, in_parts
from occfm_worker.codecs.rejects import Reason
from occfm_worker.engine.records import FOREVER, Events
from occfm_worker.intake.partition_buffer import Breaker, DecodedBatch, PartitionBuffer, Rejected
from occfm_worker.intake.wrong_clocks import R, TimeLimits, tolerance_ms
from occfm_worker.kafka.reader import FETCH_RECORDS, Fetched, TopicReader
from occfm_worker.settings.root import Settings
from occfm_worker.settings.topic_list import TOPIC_STRIDE

Decode = Callable[[Sequence[Message]], Decoded[Any]]
"""Decodes some messages of one topic."""

_NEIGHBOUR_WAIT_S = 0.25
"""How long a record at the end of a live partition waits for others, if it jumps further than the clock."""
_MOST_REJECTED_STEPS = 2
"""Bad records cannot vote on a jump, and no more than this may pile up behind a record that waits."""


class Now(NamedTuple):
    """One moment, by the monotonic clock and by the wall clock. Only a live shard has one to give."""

    monotonic_s: float
    clock_ms: int


class InputTopic(Generic[R]):
    """Reads about a step ahead in the topics of the events, or of the labels.

    `decoder_of` gives the decoder of a topic by name. `reached_ms` has each partition's merge time so far.
    """

    def __init__(
        self,
        kind: type[R],
        reader: TopicReader,
        decoder_of: Callable[[str], Decode],
        settings: Settings,
        reached_ms: Mapping[int, int] | None = None,
        new_breaker: Callable[[], Breaker | None] = lambda: None,
    ) -> None:
        self.reader = reader
        reached_ms = reached_ms or {}
        self.buffers: dict[int, PartitionBuffer[R]] = {
            number: PartitionBuffer(kind, start, reached_ms.get(number, 0), new_breaker())
            for number, start in sorted(reader.positions.items())
        }
        self._decoders = {topic: decoder_of(topic) for topic in reader.topics.names}
        self._step = settings.step
        self._tolerance_ms = tolerance_ms(settings.labels)
        self._may_outrun_clock = settings.merge.max_future >= timedelta(days=1)
        self._waiting_since_s: dict[int, float] = {}
        """For the partitions in which a jump in time waits for neighbours."""
        self._ends_before_fill: dict[int, int] = {}
        """For the partitions that have skipped messages."""
        self._most_messages = FETCH_RECORDS

    def fill(self, now: Now | None) -> None:
        """Fetch until a step's worth is held and no buffer is starved, or nothing more has arrived.

        A step's worth of skipped messages ends it too.
        """
        reader = self.reader
        reader.drained = False
        now_s = now.monotonic_s if now else 0.0
        if now:
            skipping = [number for number, buffer in self.buffers.items() if buffer.has_skipped]
            self._ends_before_fill = {number: reader.cached_end(number) for number in skipping}
        skipped_steps = 0.0
        while not reader.drained and skipped_steps < 1 and (not self._holds_a_step() or self._is_starved()):
            reader.throttle({number: self._fullness(buffer) for number, buffer in self.buffers.items()})
            for topic, fetched in self._by_topic(reader.fetch(self._most_messages)):
                try:
                    decoded = self._decoders[topic](fetched.messages)
                except TooMuchOutput:
                    reader.give_back(fetched)
                    self._most_messages = max(1, len(fetched.messages) // 16)
                    continue
                self._distribute(fetched, decoded, now_s)
                skipped_steps += len(decoded.skipped) / self._step.max_records
            self._check_times(now)
        self._check_times(now)

    def is_open(self, number: int) -> bool:
        """Whether the partition has records that are not ready yet, in its buffer or on the broker."""
        buffer = self.buffers[number]
        return buffer.tripped is not None or buffer.unchecked > 0 or not self._is_caught_up(number)

    def rejects_too(self, rejected: Sequence[Rejected]) -> list[bool]:
        """For messages that the other role refuses: whether this one reads them too, and fails alike."""
        alike = [False] * len(rejected)
        for topic, decode in self._decoders.items():
            positions = [at for at, bad in enumerate(rejected) if bad.message.topic() == topic]
            if not positions:
                continue
            for part, decoded in in_parts([rejected[at].message for at in positions], decode):
                for reject in decoded.rejects:
                    at = positions[reject.index]
                    # Whether a time is too far ahead depends on when each role gets there.
                    is_same = reject.reason == rejected[at].reject.reason
                    alike[at] = is_same and reject.reason != Reason.BAD_TIME
                del positions[: len(part)]
        return alike

    def _is_caught_up(self, number: int) -> bool:
        """Skipped messages do not move a partition's time, so a steady flow of them would hold all others
        back for ever. Such a partition need only get as far as it reached when this fill began."""
        end = self._ends_before_fill.get(number, -1)
        return 0 <= end <= self.reader.positions[number] or self.reader.caught_up(number)

    def _holds_a_step(self) -> bool:
        buffers = list(filter(len, self.buffers.values()))
        records = sum(map(len, buffers))
        return records >= self._step.max_records or sum(buffer.held_steps for buffer in buffers) >= 1

    def _is_starved(self) -> bool:
        """Whether an open partition has nothing for a step, and so holds back all the others."""
        for number, buffer in self.buffers.items():
            if self.is_open(number) and not buffer.ready:
                is_empty = not len(buffer) and not buffer.tripped
                if is_empty or buffer.unchecked:
                    return True
        return False

    def _fullness(self, buffer: PartitionBuffer[R]) -> float:
        """Above 1, the reader pauses the partition. Together, the buffers may hold about two steps."""
        if buffer.unchecked and not buffer.ready:
            return 0.0  # It waits for neighbours, and so needs more, however much it holds.
        if buffer.tripped:
            return math.inf
        if not len(buffer):
            return 0.0
        most_records = max(2 * self._step.max_records // len(self.buffers), FETCH_RECORDS)
        most_steps = max(2 / len(self.buffers), 0.25)
        return max(len(buffer) / most_records, buffer.held_steps / most_steps)

    def _check_times(self, now: Now | None) -> None:
        now_s = now.monotonic_s if now else 0.0
        latest_ms = FOREVER if now is None or self._may_outrun_clock else now.clock_ms
        for number, buffer in self.buffers.items():
            if not buffer.unchecked:
                continue
            if not buffer.accept_steady_times(self._tolerance_ms, now_s):
                limits = TimeLimits(self._tolerance_ms, latest_ms, self._trusted_ms(number, now))
                buffer.check_times(limits, now_s)
            if not buffer.unchecked:
                self._waiting_since_s.pop(number, None)

    def _trusted_ms(self, number: int, now: Now | None) -> int:
        """The time up to which a jump in this partition is accepted without all its neighbours."""
        buffer = self.buffers[number]
        if buffer.rejected_steps > _MOST_REJECTED_STEPS:
            return FOREVER
        if not buffer.tripped and not self._is_caught_up(number):
            return 0  # More neighbours are on the broker.
        if now is None or not buffer.reached_ms:
            return FOREVER
        waiting_since_s = self._waiting_since_s.setdefault(number, now.monotonic_s)
        if now.monotonic_s - waiting_since_s >= _NEIGHBOUR_WAIT_S:
            return FOREVER
        passed_s = 0.0 if buffer.reached_s is None else now.monotonic_s - buffer.reached_s
        return buffer.reached_ms + int(1000 * passed_s) + self._tolerance_ms

    def _by_topic(self, fetched: Fetched) -> Iterator[tuple[str, Fetched]]:
        """Each partition's messages come together, so that its records can be sliced and need no copy."""
        if not fetched.messages:
            return
        order = fetched.partitions.argsort(kind="stable")
        if len(self.reader.topics.names) == 1:
            yield self.reader.topics.names[0], fetched.take(order)
            return
        topics = fetched.partitions[order] // TOPIC_STRIDE
        for start, stop in pairwise(_run_edges(topics)):
            yield self.reader.topics.names[topics[start]], fetched.take(order[start:stop])

    def _distribute(self, fetched: Fetched, decoded: Decoded[R], now_s: float) -> None:
        """Give each buffer its part of one topic's messages, which are sorted by partition."""
        message_fractions = fetched.sizes / self._step.max_bytes
        has_no_gaps = not (decoded.rejects or len(decoded.skipped))
        is_one_to_one = has_no_gaps and len(decoded.accepted) == len(fetched.messages)
        record_fractions = self._record_fractions(message_fractions, decoded, is_one_to_one)
        self._adapt_fetch_size(len(fetched.messages), float(record_fractions.sum()))

        message_edges = _run_edges(fetched.partitions)
        record_edges = (
            message_edges if is_one_to_one else decoded.accepted.searchsorted(message_edges).tolist()
        )
        for (start, stop), (first, last) in zip(pairwise(message_edges), pairwise(record_edges), strict=True):
            batch = DecodedBatch(
                messages=fetched.messages[start:stop],
                offsets=fetched.offsets[start:stop],
                message_fractions=message_fractions[start:stop],
                records=decoded.records.slice(first, last),
                sources=decoded.accepted[first:last] - start,
                record_fractions=record_fractions[first:last],
                rejected=_rejected_within(fetched, decoded, start, stop) if decoded.rejects else [],
                is_one_to_one=is_one_to_one,
            )
            buffer = self.buffers[int(fetched.partitions[start])]
            buffer.add(batch)
            if len(batch.records) or batch.rejected:
                buffer.last_arrival_s = now_s
                buffer.is_idle = False

    def _record_fractions(
        self, message_fractions: Floats, decoded: Decoded[R], is_one_to_one: bool
    ) -> Floats:
        """A record has an equal part of its message's bytes, and its own features."""
        sources = decoded.accepted
        fractions = message_fractions
        if not is_one_to_one:
            fractions = message_fractions[sources] / np.bincount(sources)[sources]
        if isinstance(decoded.records, Events):
            bounds = decoded.records.features.bounds
            feature_counts = bounds[1:] - bounds[:-1]
            fractions = np.maximum(fractions, feature_counts / self._step.max_features)
        return fractions

    def _adapt_fetch_size(self, messages: int, steps: float) -> None:
        """Fetch about a step's worth at once, judging by the last fetch, so that little is given back."""
        messages_in_a_step = int(messages / max(steps, 1e-9))
        self._most_messages = min(FETCH_RECORDS, max(1, messages_in_a_step))


def _rejected_within(fetched: Fetched, decoded: Decoded[Any], start: int, stop: int) -> list[Rejected]:
    """The bad ones among the messages `start` to `stop - 1`."""
    low = bisect_left(decoded.rejects, start, key=attrgetter("index"))
    high = bisect_left(decoded.rejects, stop, key=attrgetter("index"))
    return [
        Rejected(int(fetched.offsets[reject.index]), fetched.messages[reject.index], reject)
        for reject in decoded.rejects[low:high]
    ]


def _run_edges(values: Ints) -> list[int]:
    """Where each run of equal values starts, and where the last one stops."""
    if not len(values):
        return []
    changes = (values[1:] != values[:-1]).nonzero()[0] + 1
    return [0, *changes.tolist(), len(values)]
