"""Producers that stall, and then deliver all that they held, with its true times."""

import contextlib
import threading
import time

from tests.chaos.faults import fault, unaimed_fault
from tests.chaos.steering import Steering

_PAST_THE_WINDOW_S = 10


class StallingProducer:
    """Stands in front of a producer, and holds back the records of chosen partitions in their order."""

    def __init__(self, producer):
        self._producer = producer
        self._lock = threading.Lock()
        self._stalls = []
        self._held = []

    def __getattr__(self, name):
        return getattr(self._producer, name)

    def produce(self, topic, **record):
        with self._lock:
            self._send_or_hold(topic, record)

    @contextlib.contextmanager
    def stall(self, is_stalled):
        """Within the block, holds the records for whose topic and partition this is true."""
        with self._lock:
            self._stalls.append(is_stalled)
        try:
            yield
        finally:
            with self._lock:
                self._stalls.remove(is_stalled)
                held = self._held
                self._held = []
                for topic, record in held:
                    self._send_or_hold(topic, record)

    def _send_or_hold(self, topic, record):
        if any(is_stalled(topic, record["partition"]) for is_stalled in self._stalls):
            self._held.append((topic, record))
        else:
            self._producer.produce(topic, **record)


class Stalls(Steering):
    """Each outlasts the window and `labels.idle`. Those of labels alone go on through later faults."""

    @unaimed_fault
    def stall_label_partition(self, shard):
        self._stall_meanwhile(lambda topic, partition: (topic, partition) == (self._topics.labels, shard))

    @unaimed_fault
    def stall_labels(self, _):
        self._stall_meanwhile(lambda topic, _: topic == self._topics.labels)

    @fault
    def stall_both_topics(self, shard):
        """One topic resumes some seconds before the other. Half of the time a worker is killed meanwhile."""
        producer = self._traffic.stalling
        last = self._random.choice([self._topics.features, self._topics.labels])
        with producer.stall(lambda topic, _: topic == last):
            with producer.stall(lambda *_: True):
                time.sleep(self._stall_s / 2)
                if self._random.random() < 0.5:
                    self._fleet.kill(self._fleet.successor(shard))
                time.sleep(self._stall_s / 2)
            time.sleep(self._random.uniform(2, 8))

    @property
    def _stall_s(self):
        return self._window_s + _PAST_THE_WINDOW_S

    def _stall_meanwhile(self, is_stalled):
        def stall():
            with self._traffic.stalling.stall(is_stalled):
                time.sleep(self._stall_s)

        self._lasting_fault(stall, stall)  # Under a name of its own, so that it waits for no other.


def no_positive_became_a_negative(learned, traffic):
    """`learned` has (id, label, weight) for each example."""
    wrong = [name for name, label, _ in learned if traffic.labels[name][0] and not label]
    assert not wrong, f"{len(wrong)} true positives were learned as negatives, such as {wrong[:5]}"
