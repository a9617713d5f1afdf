"""Reads a topic again, one journaled range after another."""

import bisect

from confluent_kafka import Message

from occfm_worker.kafka.reader import FETCH_BYTES, FETCH_RECORDS, TopicReader
from occfm_worker.retrier import Retrier


class RangeReader:
    def __init__(self, reader: TopicReader, retrier: Retrier) -> None:
        self._reader = reader
        self._retrier = retrier
        self._held: dict[int, list[Message]] = {number: [] for number in reader.positions}
        self._held_bytes = dict.fromkeys(reader.positions, 0)

    def read(self, partition: int, start: int, end: int) -> list[Message]:
        """The records that the partition still has in this range. Ranges must come in order."""
        reader = self._reader
        while reader.positions[partition] < end and not reader.caught_up(partition):
            self._retrier.pulse()
            fullness = {
                number: max(len(messages) / FETCH_RECORDS, self._held_bytes[number] / FETCH_BYTES) / 5
                for number, messages in self._held.items()
            }
            reader.throttle(fullness | {partition: 0})
            messages, partitions, _, sizes = reader.fetch()
            for number, message, size in zip(partitions.tolist(), messages, sizes.tolist(), strict=True):
                self._held[number].append(message)
                self._held_bytes[number] += size
            if not messages:
                self._retrier.sleep(0.002)
        held = self._held[partition]
        first, last = (bisect.bisect_left(held, offset, key=_offset) for offset in (start, end))
        self._held[partition] = held[last:]
        self._held_bytes[partition] -= sum(map(len, held[:last]))
        return held[first:last]


def _offset(message: Message) -> int:
    return message.offset() or 0
