"""The campaign's stream: implicit labels, framed for a registry, with a ledger of what must come of them."""

import itertools
import json
from contextlib import suppress

from confluent_kafka import KafkaException

from occfm_worker.codecs.avro.schemas import schema_text
from tests.chaos.stalls import StallingProducer
from tests.support import messages
from tests.support.stream import Stream, truncated
from tests.support.waiting import wait_for


class Traffic(Stream):
    """Only positives have a label. So `labels` holds (0, 1) for each other event that must be learned."""

    def __init__(self, deployment, registry, examples, rate, seed, partitions, linger_ms):
        # Fewer and larger batches leave the brokers more time for the faults.
        super().__init__(deployment, examples, rate, seed, linger_ms=linger_ms)
        self._producer = self.stalling = StallingProducer(self._producer)
        self.partitions = partitions
        """How many of each input topic's are in use. An event and its label go to the same one."""
        self.times = {}
        self._registry = registry
        self._numbers = itertools.count()
        self._frames = {}
        self.evolve()

    def evolve(self):
        """From now on, records name new versions of their schemas, which no worker has seen."""
        topics = self._deployment.topics
        for name, topic in ("event", topics.features), ("label", topics.labels):
            schema = json.loads(schema_text(name)) | {"doc": f"Version {next(self._numbers)}."}
            self._frames[topic] = b"\0" + self._registry.register(f"{topic}-value", schema)["id"].to_bytes(4)

    def use_partitions(self, count):
        """Once the producer knows that both topics have that many."""

        def is_known():
            with suppress(KafkaException):
                found = (self._producer.list_topics(topic, 5).topics[topic] for topic in self._frames)
                return all(len(topic.partitions) == count for topic in found)

        wait_for(is_known, "the new partitions", every=0.5)
        self.partitions = count

    def new_id(self):
        return f"extra-{next(self._numbers)}"

    def event(self, name, time_ms, partition, indices=(0,), **fields):
        """A record of the features topic. `expect` enters it in the ledger."""
        fields["categorical"] = {"group": str(sum(indices[:2]) % 5)}
        record = messages.event(name, time_ms, indices=list(indices), values=[1.0] * len(indices), **fields)
        return self._framed(self._deployment.topics.features, record, partition)

    def label(self, name, time_ms, partition, weight=1.0):
        record = messages.label(name, time_ms, 1.0, weight=weight)
        return self._framed(self._deployment.topics.labels, record, partition)

    def expect(self, name, time_ms):
        self.events.append(name)
        self.times[name] = time_ms
        self.labels[name] = (0.0, 1.0)

    def send(self, topic, record):
        self._producer.produce(topic, **record)

    def _framed(self, topic, record, partition):
        return record | {"value": self._frames[topic] + record["value"], "partition": partition}

    def _records(self, name, time_ms, indices, value):
        topics = self._deployment.topics
        draw = self._random.random()
        partition = int(name) % self.partitions
        event = self.event(name, time_ms, partition, indices)
        if draw < 0.005:
            self.broken_events.append(name)
            return [(time_ms, topics.features, truncated(event))]
        self.expect(name, time_ms)
        records = [(time_ms, topics.features, event)]
        if not value:
            return records
        weight, label_ms = self._weight_and_time(time_ms)
        label = self.label(name, label_ms, partition, weight)
        if draw < 0.015:
            self.broken_labels.append(name)
            return [*records, (label_ms, topics.labels, truncated(label))]
        self.labels[name] = 1.0, weight
        records.append((label_ms, topics.labels, label))
        if draw < 0.04:
            records.append((label_ms + 50, topics.labels, self.label(name, label_ms + 50, partition, 3.0)))
        return records
