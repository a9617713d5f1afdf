"""One input topic: fetched, decoded, and sorted into a lane for each partition."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic

import numpy as np
from confluent_kafka import Message

from occfm_worker.avro.decoder import Decoded
from occfm_worker.intake.partition_buffer import Breaker, Lane, R, Rejected
from occfm_worker.kafka.reader import FETCH_RECORDS, Fetched, TopicReader

Decode = Callable[[Sequence[Message]], Decoded[Any]]


class Source(Generic[R]):
    def __init__(
        self,
        kind: type[R],
        reader: TopicReader,
        decode: Decode,
        reached_ms: Mapping[int, int] | None = None,
        new_breaker: Callable[[], Breaker | None] = lambda: None,
    ) -> None:
        self.reader = reader
        self.lanes: dict[int, Lane[R]] = {
            number: Lane(kind, start, (reached_ms or {}).get(number, 0), new_breaker())
            for number, start in sorted(reader.positions.items())
        }
        self._decode = decode

    def fill(self, wanted: int, now_s: float) -> None:
        """Fetch until `wanted` records are held and no lane is starved, or until nothing more has arrived."""
        self.reader.drained = False
        limit = max(2 * wanted // len(self.lanes), FETCH_RECORDS)
        while not self.reader.drained and (sum(map(len, self.lanes.values())) < wanted or self._starved()):
            held = {number: limit + 1 if lane.tripped else len(lane) for number, lane in self.lanes.items()}
            self.reader.throttle(held, limit)
            fetched = self.reader.fetch()
            if fetched.messages:
                self._sort(fetched, now_s)

    def is_open(self, number: int) -> bool:
        """Whether the partition has records that its lane does not hold yet."""
        return self.lanes[number].tripped is not None or not self.reader.caught_up(number)

    def _starved(self) -> bool:
        return any(not len(lane) and not lane.tripped and self.is_open(n) for n, lane in self.lanes.items())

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
            lane = self.lanes[number]
            lane.add(part, offsets[mine], rejected.get(number, []))
            lane.heard_s, lane.excused = now_s, False
