"""Producers that stall, and then deliver all that they held, with its true times."""

import threading
import time

from tests.chaos.faults import fault
from tests.chaos.steering import Steering

_PAST_THE_WINDOW_S = 10


class StallingProducer:
    """Stands in front of a producer, and holds back the records of chosen partitions in their order."""

    def __init__(self, producer):
        self._producer = producer
        self._lock = threading.Lock()
        self._is_stalled = lambda topic, partition: False
        self._held = []

    def __getattr__(self, name):
        return getattr(self._producer, name)

    def produce(self, topic, **record):
        with self._lock:
            if self._is_stalled(topic, record["partition"]):
                self._held.append((topic, record))
            else:
                self._producer.produce(topic, **record)

    def stall(self, is_stalled):
        """Holds the records for whose topic and partition this is true, and sends those of any others."""
        with self._lock:
            self._is_stalled = is_stalled
            for topic, record in self._held:
                if not is_stalled(topic, record["partition"]):
                    self._producer.produce(topic, **record)
            self._held = [(topic, each) for topic, each in self._held if is_stalled(topic, each["partition"])]


class Stalls(Steering):
    """Each lasts longer than the window, and than `labels.idle`. Half of the time a worker is killed."""

    @fault
    def stall_label_partition(self, shard):
        self._stall(shard, lambda topic, partition: (topic, partition) == (self._topics.labels, shard))

    @fault
    def stall_labels(self, shard):
        self._stall(shard, lambda topic, _: topic == self._topics.labels)

    @fault
    def stall_both_topics(self, shard):
        """One topic resumes some seconds before the other."""
        last = self._random.choice([self._topics.features, self._topics.labels])
        self._stall(shard, lambda *_: True, then=lambda topic, _: topic == last)

    def _stall(self, shard, is_stalled, then=None):
        producer = self._traffic.stalling
        duration_s = self._window_s + _PAST_THE_WINDOW_S
        producer.stall(is_stalled)
        try:
            time.sleep(duration_s / 2)
            if self._random.random() < 0.5:
                self._fleet.kill(self._fleet.successor(shard))
            time.sleep(duration_s / 2)
            if then:
                producer.stall(then)
                time.sleep(self._random.uniform(2, 8))
        finally:
            producer.stall(lambda *_: False)


def no_positive_became_a_negative(learned, traffic):
    """`learned` has (id, label, weight) for each example."""
    wrong = [name for name, label, _ in learned if traffic.labels[name][0] and not label]
    assert not wrong, f"{len(wrong)} true positives were learned as negatives, such as {wrong[:5]}"
