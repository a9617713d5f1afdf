"""One input topic: fetched, decoded, and sorted into a buffer for each partition."""

from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any, Generic, NamedTuple

import numpy as np
from confluent_kafka import Message

from occfm_worker.avro.decoder import Decoded
from occfm_worker.engine.records import FOREVER, Events
from occfm_worker.intake.partition_buffer import Batch, Breaker, PartitionBuffer, Rejected
from occfm_worker.intake.wrong_clocks import R, TimeLimits, tolerance_ms
from occfm_worker.kafka.reader import FETCH_RECORDS, Fetched, TopicReader
from occfm_worker.settings.root import Settings

Decode = Callable[[Sequence[Message]], Decoded[Any]]

_WITNESS_WAIT_S = 0.25
"""How long a record at the end of a live partition waits for others, if it jumps further than the clock."""


class Now(NamedTuple):
    monotonic_s: float
    clock_ms: int


class InputTopic(Generic[R]):
    def __init__(
        self,
        kind: type[R],
        reader: TopicReader,
        decode: Decode,
        settings: Settings,
        reached_ms: Mapping[int, int] | None = None,
        new_breaker: Callable[[], Breaker | None] = lambda: None,
    ) -> None:
        self.reader = reader
        self.buffers: dict[int, PartitionBuffer[R]] = {
            number: PartitionBuffer(kind, start, (reached_ms or {}).get(number, 0), new_breaker())
            for number, start in sorted(reader.positions.items())
        }
        self._decode = decode
        self._step = settings.step
        self._tolerance_ms = tolerance_ms(settings.labels)
        self._may_outrun_clock = settings.merge.max_future >= timedelta(days=1)
        self._waiting_since_s: dict[int, float] = {}

    def fill(self, now: Now | None) -> None:
        """Fetch until a step's worth is held and no buffer is starved, or nothing more has arrived.

        Only a live shard gives the time.
        """
        self.reader.drained = False
        most_records = max(2 * self._step.max_records // len(self.buffers), FETCH_RECORDS)
        most_bulk = max(2 / len(self.buffers), 0.25)
        while not self.reader.drained and (not self._holds_a_step() or self._starved()):
            fullness = {
                number: max(
                    len(buffer) / most_records, buffer.held_bulk / most_bulk, 2 * bool(buffer.tripped)
                )
                # One that waits for witnesses needs more, however much it holds.
                * (not buffer.unjudged or len(buffer.merge_ms) > 0)
                for number, buffer in self.buffers.items()
            }
            self.reader.throttle(fullness)
            fetched = self.reader.fetch()
            if fetched.messages:
                self._sort(fetched, now.monotonic_s if now else 0.0)
            self._judge_times(now)
        self._judge_times(now)

    def is_open(self, number: int) -> bool:
        """Whether the partition has records that are not ready yet."""
        buffer = self.buffers[number]
        return buffer.tripped is not None or buffer.unjudged > 0 or not self.reader.caught_up(number)

    def _holds_a_step(self) -> bool:
        buffers = self.buffers.values()
        return sum(map(len, buffers)) >= self._step.max_records or sum(b.held_bulk for b in buffers) >= 1

    def _starved(self) -> bool:
        return any(
            not len(buffer.merge_ms) and (buffer.unjudged or not (len(buffer) or buffer.tripped))
            for number, buffer in self.buffers.items()
            if self.is_open(number)
        )

    def _judge_times(self, now: Now | None) -> None:
        for number, buffer in self.buffers.items():
            if buffer.unjudged:
                trusted_ms = self._trusted_ms(number, now)
                now_ms = FOREVER if now is None or self._may_outrun_clock else now.clock_ms
                limits = TimeLimits(self._tolerance_ms, now_ms, trusted_ms)
                buffer.judge_times(limits, now.monotonic_s if now else 0.0)
                if not buffer.unjudged:
                    self._waiting_since_s.pop(number, None)

    def _trusted_ms(self, number: int, now: Now | None) -> int:
        buffer = self.buffers[number]
        if buffer.rejected_bulk > 2:  # Bad records are no witnesses, and must not pile up behind the wait.
            return FOREVER
        if not buffer.tripped and not self.reader.caught_up(number):
            return 0
        if now is None or not buffer.reached_ms:
            return FOREVER
        if now.monotonic_s - self._waiting_since_s.setdefault(number, now.monotonic_s) >= _WITNESS_WAIT_S:
            return FOREVER
        passed_s = 0.0 if buffer.reached_s is None else now.monotonic_s - buffer.reached_s
        return buffer.reached_ms + int(1000 * passed_s) + self._tolerance_ms

    def _sort(self, fetched: Fetched, now_s: float) -> None:
        decoded = self._decode(fetched.messages)
        records, accepted = decoded.records, decoded.accepted
        bulk = fetched.sizes / self._step.max_bytes
        if isinstance(records, Events):
            bulk[accepted] = np.maximum(
                bulk[accepted], np.diff(records.features.bounds) / self._step.max_features
            )
        rejected: dict[int, list[Rejected]] = {}
        for reject in decoded.rejects:
            bad = Rejected(int(fetched.offsets[reject.index]), fetched.messages[reject.index], reject)
            rejected.setdefault(int(fetched.partitions[reject.index]), []).append(bad)
        partitions = fetched.partitions[accepted]
        for number in np.flatnonzero(np.bincount(fetched.partitions)).tolist():
            places, mine = np.flatnonzero(fetched.partitions == number), np.flatnonzero(partitions == number)
            if places[-1] - places[0] == len(places) - 1 and len(mine):
                messages = fetched.messages[places[0] : places[-1] + 1]
                part = records.slice(int(mine[0]), int(mine[-1]) + 1)
            else:
                messages, part = [fetched.messages[place] for place in places.tolist()], records.take(mine)
            buffer = self.buffers[number]
            buffer.add(Batch(messages, fetched.offsets[places], bulk[places], part, rejected.get(number, [])))
            buffer.heard_s, buffer.excused = now_s, False
