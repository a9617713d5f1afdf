"""Topics of a test's own on the shared broker, written and read by clients that are not the worker's."""

import uuid

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewPartitions, NewTopic

from tests.support.waiting import wait_for


def unique_name(prefix="test"):
    return f"{prefix}-{uuid.uuid4().hex[:10]}"


def create_topics(bootstrap, partitions, config=None):
    """`partitions` maps each topic's name to its partition count."""
    admin = AdminClient({"bootstrap.servers": bootstrap})
    topics = [NewTopic(name, count, config=config or {}) for name, count in partitions.items()]
    for future in admin.create_topics(topics).values():
        future.result()
    with Reader(bootstrap) as reader:
        for name in partitions:
            wait_for(lambda name=name: reader.has_leaders(name), f"topic {name} to be served")


def new_topic(bootstrap, partitions=1, config=None):
    name = unique_name()
    create_topics(bootstrap, {name: partitions}, config)
    return name


def produce(bootstrap, topic, records):
    """Sends dicts of `Producer.produce`'s arguments (value, key, timestamp, partition), and waits."""
    failures = []
    producer = Producer(
        {
            "bootstrap.servers": bootstrap,
            "enable.idempotence": True,
            "partitioner": "murmur2_random",
            "queue.buffering.max.messages": 0,
            "delivery.report.only.error": True,
            "on_delivery": lambda error, _: failures.append(error),
        }
    )
    for record in records:
        producer.produce(topic, **record)
    assert producer.flush(120) == 0 and not failures, failures[:1]


class Reader:
    """Reads committed records, from the beginning."""

    def __init__(self, bootstrap, group="test-reader"):
        self.consumer = Consumer(
            {
                "bootstrap.servers": bootstrap,
                "group.id": group,
                "enable.auto.commit": False,
                "isolation.level": "read_committed",
                "enable.partition.eof": True,
                "fetch.wait.max.ms": 50,
                "fetch.queue.backoff.ms": 10,
            }
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.consumer.close()

    def partitions(self, topic):
        numbers = self.consumer.list_topics(topic, timeout=60).topics[topic].partitions
        return [TopicPartition(topic, number, OFFSET_BEGINNING) for number in numbers]

    def has_leaders(self, topic):
        try:
            return [self.consumer.get_watermark_offsets(each, timeout=60) for each in self.partitions(topic)]
        except KafkaException:
            return False

    def read(self, topic, at_least=0, timeout=240.0):
        unfinished = {each.partition for each in self.partitions(topic)}
        assert unfinished, f"there is no topic {topic}"
        self.consumer.assign(self.partitions(topic))
        messages = []

        def has_read_all():
            for message in self.consumer.consume(10_000, 0.05):
                if message.error() is None:
                    messages.append(message)
                    unfinished.add(message.partition())
                elif message.error().code() == KafkaError._PARTITION_EOF:
                    unfinished.discard(message.partition())
                else:
                    raise KafkaException(message.error())
            return not unfinished and len(messages) >= at_least

        wait_for(has_read_all, f"the end of {topic}, with {at_least} records", timeout, every=0)
        return messages


def read_topic(bootstrap, topic, at_least=0, timeout=240.0):
    """All of a topic's committed messages, once there are `at_least` that many."""
    with Reader(bootstrap) as reader:
        return reader.read(topic, at_least, timeout)


def drop_before(bootstrap, topic, offset, partition=0):
    """Removes a partition's oldest records, as retention would."""
    admin = AdminClient({"bootstrap.servers": bootstrap})
    for future in admin.delete_records([TopicPartition(topic, partition, offset)]).values():
        future.result()


def delete_topic(bootstrap, topic):
    admin = AdminClient({"bootstrap.servers": bootstrap})
    admin.delete_topics([topic])[topic].result()
    wait_for(lambda: topic not in admin.list_topics(timeout=60).topics, f"topic {topic} to be gone")


def add_partitions(bootstrap, topic, count):
    admin = AdminClient({"bootstrap.servers": bootstrap})
    admin.create_partitions([NewPartitions(topic, count)])[topic].result()
    with Reader(bootstrap) as reader:
        wait_for(lambda: len(reader.has_leaders(topic) or ()) == count, f"the new partitions of {topic}")
