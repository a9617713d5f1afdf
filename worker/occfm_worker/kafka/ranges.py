"""Reads a topic again, one journaled range after another."""

import bisect

from confluent_kafka import Message

from occfm_worker.kafka.reader import FETCH_RECORDS, TopicReader
from occfm_worker.retrier import Retrier


class RangeReader:
    def __init__(self, reader: TopicReader, retrier: Retrier) -> None:
        self._reader = reader
        self._retrier = retrier
        self._held: dict[int, list[Message]] = {number: [] for number in reader.positions}

    def read(self, partition: int, start: int, end: int) -> list[Message]:
        """The records that the partition still has in this range. Ranges must come in order."""
        reader = self._reader
        while reader.positions[partition] < end and not reader.caught_up(partition):
            self._retrier.pulse()
            sizes = {number: len(messages) for number, messages in self._held.items()}
            reader.throttle(sizes | {partition: 0}, 5 * FETCH_RECORDS)
            messages, partitions, _ = reader.fetch()
            for number, message in zip(partitions.tolist(), messages, strict=True):
                self._held[number].append(message)
            if not messages:
                self._retrier.sleep(0.002)
        held = self._held[partition]
        first, last = (bisect.bisect_left(held, offset, key=_offset) for offset in (start, end))
        self._held[partition] = held[last:]
        return held[first:last]


def _offset(message: Message) -> int:
    return message.offset() or 0
