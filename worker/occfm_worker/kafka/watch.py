"""Notices partitions that are added to the input topics, and a cluster that has stopped answering."""

import logging
import time

from confluent_kafka import Consumer, KafkaException

from occfm_worker.kafka.topics import INPUTS, partition_problem
from occfm_worker.settings.kafka import TopicNames

log = logging.getLogger(__name__)

_PAUSE_S = 5.0


class TopicWatch:
    def __init__(self, consumer: Consumer, names: TopicNames, shards: int, counts: dict[str, int]) -> None:
        self.counts = counts
        self._consumer = consumer
        self._names = names
        self._shards = shards
        self._asked_s = time.monotonic()
        self._reachable = True
        self._problem: str | None = None

    def poll(self) -> bool:
        """Whether the cluster answered when it was last asked."""
        if time.monotonic() >= self._asked_s + _PAUSE_S:
            try:
                self._update(
                    {
                        role: max(count, self._count(role))
                        for role, count in self.counts.items()
                        if role in INPUTS
                    }
                )
                self._reachable = True
            except KafkaException:
                self._reachable = False
            self._asked_s = time.monotonic()
        return self._reachable

    def _count(self, role: str) -> int:
        topic = getattr(self._names, role)
        return len(self._consumer.list_topics(topic, timeout=3.0).topics[topic].partitions)

    def _update(self, inputs: dict[str, int]) -> None:
        counts = self.counts | inputs
        if counts == self.counts:
            return
        # Two topics cannot grow at the same instant, so wait for the second.
        if problem := partition_problem(self._names, counts, self._shards):
            if problem != self._problem:
                log.error("not reading the new partitions yet: %s", problem)
            self._problem = problem
        else:
            log.info("the input topics have new partitions")
            self.counts = counts
