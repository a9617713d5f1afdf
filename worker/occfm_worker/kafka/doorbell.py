"""Lets a shard with no traffic wait for its next record, instead of asking for one again and again.

A reader's fetches return within 10 ms, even if they are empty, and a client cannot change that as it runs. So
the readers are suspended, and one consumer with long fetches watches all their partitions in their place.
"""

from collections.abc import Sequence

from confluent_kafka import Consumer, KafkaError, TopicPartition

from occfm_worker.kafka.reader import TopicReader


class Doorbell:
    """Tells when anything is added to the partitions of some readers. It gives out no record itself."""

    def __init__(self, consumer: Consumer) -> None:
        """The `consumer` must be one for topics that are not busy."""
        self._consumer = consumer
        self._readers: Sequence[TopicReader] = ()
        self._ends: list[TopicPartition] = []

    @property
    def is_watching(self) -> bool:
        return bool(self._readers)

    def watch(self, readers: Sequence[TopicReader]) -> None:
        """Suspend these readers until `wait` finds news. Does nothing unless all are at their ends."""
        if not all(reader.is_at_end() for reader in readers):
            return
        # Two readers have the same partition if labels share the topic of the events. The lower offset wins.
        offsets = [offset for reader in readers for offset in reader.next_offsets()]
        offsets.sort(key=lambda each: -each.offset)
        ends = {(each.topic, each.partition): each for each in offsets}
        self._readers = readers
        self._ends = list(ends.values())
        for reader in readers:
            reader.suspend()
        self._consumer.assign(self._ends)

    def wait(self, timeout_s: float) -> None:
        """Return as soon as there is news, with the readers woken, or else after at most this long."""
        event = self._consumer.poll(timeout_s)
        error = None if event is None else event.error()
        is_end = error is not None and error.code() == KafkaError._PARTITION_EOF
        if (event is not None and not is_end) or any(map(self._has_grown, self._ends)):
            self.stop_watching()

    def stop_watching(self) -> None:
        """Wake the readers, if they are suspended."""
        if self._readers:
            for reader in self._readers:
                reader.wake()
            self._consumer.assign([])
            self._readers = ()

    def _has_grown(self, end: TopicPartition) -> bool:
        """A transaction that has just opened gives no message, yet windows must wait for its events."""
        return bool(self._consumer.get_watermark_offsets(end, cached=True)[1] > end.offset)
