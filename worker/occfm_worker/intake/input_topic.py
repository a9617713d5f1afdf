"""One input topic: fetched, decoded, and sorted into a buffer for each partition."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic

import numpy as np
from confluent_kafka import Message

from occfm_worker.avro.decoder import Decoded
from occfm_worker.intake.partition_buffer import Breaker, PartitionBuffer, R, Rejected
from occfm_worker.kafka.reader import FETCH_RECORDS, Fetched, TopicReader

Decode = Callable[[Sequence[Message]], Decoded[Any]]


class InputTopic(Generic[R]):
    def __init__(
        self,
        kind: type[R],
        reader: TopicReader,
        decode: Decode,
        reached_ms: Mapping[int, int] | None = None,
        new_breaker: Callable[[], Breaker | None] = lambda: None,
    ) -> None:
        self.reader = reader
        self.buffers: dict[int, PartitionBuffer[R]] = {
            number: PartitionBuffer(kind, start, (reached_ms or {}).get(number, 0), new_breaker())
            for number, start in sorted(reader.positions.items())
        }
        self._decode = decode

    def fill(self, wanted: int, now_s: float) -> None:
        """Fetch until `wanted` records are held and no buffer is starved, or nothing more has arrived."""
        self.reader.drained = False
        limit = max(2 * wanted // len(self.buffers), FETCH_RECORDS)
        while not self.reader.drained and (sum(map(len, self.buffers.values())) < wanted or self._starved()):
            held = {
                number: limit + 1 if buffer.tripped else len(buffer)
                for number, buffer in self.buffers.items()
            }
            self.reader.throttle(held, limit)
            fetched = self.reader.fetch()
            if fetched.messages:
                self._sort(fetched, now_s)

    def is_open(self, number: int) -> bool:
        """Whether the partition has records that its buffer does not hold yet."""
        return self.buffers[number].tripped is not None or not self.reader.caught_up(number)

    def _starved(self) -> bool:
        return any(
            not len(buffer) and not buffer.tripped and self.is_open(n) for n, buffer in self.buffers.items()
        )

    def _sort(self, fetched: Fetched, now_s: float) -> None:
        decoded = self._decode(fetched.messages)
        records, accepted, rejects = decoded.records, decoded.accepted, decoded.rejects
        partitions, offsets = fetched.partitions[accepted], fetched.offsets[accepted]
        rejected: dict[int, list[Rejected]] = {}
        for reject in sorted(rejects, key=lambda reject: reject.index):
            bad = Rejected(int(fetched.offsets[reject.index]), fetched.messages[reject.index], reject)
            rejected.setdefault(int(fetched.partitions[reject.index]), []).append(bad)
        for number in np.flatnonzero(np.bincount(fetched.partitions)).tolist():
            mine = np.flatnonzero(partitions == number)
            if len(mine) and mine[-1] - mine[0] == len(mine) - 1:
                part = records.slice(int(mine[0]), int(mine[-1]) + 1)
            else:
                part = records.take(mine)
            buffer = self.buffers[number]
            buffer.add(part, offsets[mine], rejected.get(number, []))
            buffer.heard_s, buffer.excused = now_s, False
