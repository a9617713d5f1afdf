"""The doorbell of a quiet shard, on a real broker."""

from contextlib import closing

import pytest
from confluent_kafka import Producer

from occfm_worker.kafka.cluster import Cluster
from occfm_worker.kafka.doorbell import Doorbell
from occfm_worker.kafka.reader import TopicReader
from occfm_worker.settings.kafka import KafkaSettings
from tests.support.topics import new_topic, produce, unique_name
from tests.support.waiting import wait_for


@pytest.fixture
def quiet(bootstrap):
    """A reader that has read the one record of its topic, and a doorbell that watches in its place."""
    topic = new_topic(bootstrap, partitions=2)
    produce(bootstrap, topic, [{"value": b"old", "partition": 0}])
    cluster = Cluster(KafkaSettings(bootstrap_servers=bootstrap), unique_name())
    with closing(cluster.reader()) as busy, closing(cluster.reader(busy=False)) as patient:
        reader, doorbell = TopicReader(busy, topic, {0: 0, 1: 0}), Doorbell(patient)
        doorbell.watch([reader])
        assert not doorbell.is_watching, "a record is still unread"
        read = []
        wait_for(lambda: read.extend(reader.fetch().messages) or reader.is_at_end(), "the end")
        doorbell.watch([reader])
        for _ in range(4):
            doorbell.wait(0.2)
        assert len(read) == 1 and doorbell.is_watching and reader.caught_up(0) and reader.caught_up(1)
        yield reader, doorbell


def await_ring(doorbell):
    wait_for(lambda: doorbell.wait(0.2) or not doorbell.is_watching, "the doorbell")


def test_a_record_wakes_the_reader_which_goes_on_where_it_was(bootstrap, quiet):
    reader, doorbell = quiet
    produce(bootstrap, reader.topic, [{"value": b"new", "partition": 0}])
    assert not reader.fetch().messages
    await_ring(doorbell)
    messages = wait_for(lambda: reader.fetch().messages, "the record")
    assert [(message.offset(), message.value()) for message in messages] == [(1, b"new")]


def test_an_open_transaction_wakes_the_reader_and_keeps_it_awake(bootstrap, quiet):
    reader, doorbell = quiet
    producer = Producer({"bootstrap.servers": bootstrap, "transactional.id": unique_name()})
    producer.init_transactions()
    producer.begin_transaction()
    producer.produce(reader.topic, b"held", partition=1)
    producer.flush()
    await_ring(doorbell)
    wait_for(lambda: not reader.fetch().messages and reader.is_held_back(1), "the transaction to show")
    doorbell.watch([reader])
    assert not doorbell.is_watching
    producer.abort_transaction()
