"""Measures what waits in an input topic, from outside the worker that reads it."""

import time
from collections.abc import Mapping
from typing import NamedTuple

from confluent_kafka import Consumer

from occfm_worker.kafka.admin import BrokerUnavailable
from occfm_worker.kafka.offsets import Offsets
from occfm_worker.kafka.reader import TopicReader
from occfm_worker.settings.topic_list import TopicList

_TIMEOUT_S = 15.0


class Backlog(NamedTuple):
    """The part of one partition that no step has taken."""

    records: int
    oldest_ms: int | None
    """The Kafka timestamp of the first of them, if there is any."""
    expired: int
    """Offsets that retention has deleted before they were read."""


def read_backlogs(consumer: Consumer, topics: TopicList, positions: Mapping[int, int]) -> dict[int, Backlog]:
    """The backlog of each partition, given the next offset to read in it."""
    offsets = Offsets(consumer, _TIMEOUT_S)
    firsts = offsets.starts(topics, positions)
    ends = offsets.ends(topics, positions)
    starts = {number: max(position, firsts[number]) for number, position in positions.items()}
    backlogs = {number: Backlog(0, None, starts[number] - positions[number]) for number in positions}

    # Transaction markers take offsets too, so only reading tells whether a record waits.
    reader = TopicReader(consumer, topics, starts, ends)
    unknown = set(positions)
    deadline_s = time.monotonic() + _TIMEOUT_S
    while unknown := {number for number in unknown if not reader.caught_up(number)}:
        if time.monotonic() > deadline_s:
            raise BrokerUnavailable(f"could not read {topics.place(min(unknown))}")
        time.sleep(0.005)
        fetched = reader.fetch()
        for number, message in zip(fetched.partitions.tolist(), fetched.messages, strict=True):
            if number in unknown:
                unknown.remove(number)
                _, time_ms = message.timestamp()
                records = ends[number] - (message.offset() or 0)
                backlogs[number] = backlogs[number]._replace(records=records, oldest_ms=time_ms)
        reader.throttle({number: 0.0 if number in unknown else 1.0 for number in positions})
    consumer.unassign()
    return backlogs
