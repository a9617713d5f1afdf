"""Reads bounded stretches of a topic, without joining a group or committing an offset."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from datetime import datetime

from confluent_kafka import Message

from occfm_worker.kafka.admin import BrokerUnavailable
from occfm_worker.kafka.cluster import Cluster
from occfm_worker.kafka.offsets import Offsets
from occfm_worker.kafka.reader import TopicReader
from occfm_worker.settings.topic_list import Topics

_SILENCE_S = 15.0
_ASK_TIMEOUT_S = 10.0


class TopicSampler:
    """Reads samples from these partitions of one topic, or of a list of topics."""

    def __init__(self, cluster: Cluster, topic: Topics, partitions: Sequence[int]) -> None:
        self.topic = topic
        self.cut_short = False
        """Whether the last reading left out older records."""
        self._cluster = cluster
        self._partitions = partitions

    def newest(self, count: int) -> list[Message]:
        """About `count` messages, equally many from the end of each partition."""
        return [message for batch in self.batches(count) for message in batch]

    def first(self, start: str | datetime, count: int) -> list[Message]:
        """About `count` messages that a new shard would begin with. For `latest`, the newest stand in."""
        if start == "latest":
            return self.newest(count)
        with closing(self._cluster.reader()) as consumer:
            time_ms = int(start.timestamp() * 1000) if isinstance(start, datetime) else 0
            starts = Offsets(consumer, _ASK_TIMEOUT_S).at_time(self.topic, self._partitions, time_ms)
        quota = math.ceil(count / len(starts))
        return [message for batch in self.following(starts, quota) for message in batch]

    def counts_since(self, time_ms: int) -> dict[int, int]:
        """For each partition, how many offsets it has from this Kafka timestamp on.

        Transaction markers count too, and are few on a busy topic.
        """
        with closing(self._cluster.reader()) as consumer:
            offsets = Offsets(consumer, _ASK_TIMEOUT_S)
            starts = offsets.at_time(self.topic, self._partitions, max(time_ms, 0))
            return {number: end - starts[number] for number, end in offsets.ends(self.topic, starts).items()}

    def batches(self, count: int, around_ms: int | None = None) -> Iterator[list[Message]]:
        """About `count` records from the end, or mostly from before the Kafka timestamp `around_ms`."""
        quota = math.ceil(count / len(self._partitions))
        with closing(self._cluster.reader()) as consumer:
            offsets = Offsets(consumer, _ASK_TIMEOUT_S)
            oldest = offsets.starts(self.topic, self._partitions)
            ends = offsets.ends(self.topic, self._partitions)
            if around_ms is not None:
                for number, offset in offsets.at_time(self.topic, self._partitions, around_ms).items():
                    # A tenth comes from after that time, or more if the partition has too few before it.
                    wanted_end = max(offset + quota // 10, oldest[number] + quota)
                    ends[number] = min(ends[number], wanted_end)
            starts = {number: max(oldest[number], end - quota) for number, end in ends.items()}
            self.cut_short = starts != oldest
            yield from self._read(TopicReader(consumer, self.topic, starts, ends))

    def following(self, starts: dict[int, int], count: int) -> Iterator[list[Message]]:
        """Up to `count` records of each partition, from these offsets on."""
        with closing(self._cluster.reader()) as consumer:
            ends = Offsets(consumer, _ASK_TIMEOUT_S).ends(self.topic, starts)
            ends = {number: min(end, starts[number] + count) for number, end in ends.items()}
            yield from self._read(TopicReader(consumer, self.topic, starts, ends))

    def _read(self, reader: TopicReader) -> Iterator[list[Message]]:
        last_message_s = time.monotonic()
        while not all(map(reader.caught_up, reader.positions)):
            if messages := reader.fetch().messages:
                yield messages
                last_message_s = time.monotonic()
            elif time.monotonic() - last_message_s > _SILENCE_S:
                raise BrokerUnavailable(f"the brokers stopped sending the records of {self.topic}")
            else:
                time.sleep(0.01)
