"""What a shard relies on. Each test runs on the real broker, and on the fake that the simulation uses."""

import time
from contextlib import ExitStack, closing

import pytest
from confluent_kafka import TopicPartition
from confluent_kafka.admin import AdminClient

from occfm_worker.kafka.cluster import Cluster
from occfm_worker.kafka.continuity import first_messages
from occfm_worker.kafka.offsets import Offsets
from occfm_worker.kafka.reader import Gap, TopicReader
from occfm_worker.kafka.transactions import Fenced, Outgoing, Transactions
from occfm_worker.retrier import Retrier
from occfm_worker.settings.kafka import KafkaSettings
from tests.support import topics
from tests.support.fake_kafka import FakeCluster
from tests.support.waiting import wait_for


class RealCluster(Cluster):
    def __init__(self, bootstrap):
        super().__init__(KafkaSettings(bootstrap_servers=bootstrap), topics.unique_name())
        self.bootstrap = bootstrap

    def append(self, topic, records):
        topics.produce(self.bootstrap, topic, [{"partition": 0} | record for record in records])

    def delete_before(self, topic, partition, offset):
        admin = AdminClient({"bootstrap.servers": self.bootstrap})
        for future in admin.delete_records([TopicPartition(topic, partition, offset)]).values():
            future.result()


class Bench:
    def __init__(self, cluster, topic, clients):
        self.cluster = cluster
        self.topic = topic
        self._clients = clients
        self.offset_consumer = clients.enter_context(closing(cluster.offset_consumer()))
        self.offsets = Offsets(self.offset_consumer, timeout_s=60)

    def reader(self, starts=None, ends=None):
        consumer = self._clients.enter_context(closing(self.cluster.reader()))
        return TopicReader(consumer, self.topic, starts or {0: 0}, ends)

    def transactions(self):
        group = self.offset_consumer.consumer_group_metadata()
        transactions = Transactions(self.cluster.producer(0), group, TopicPartition(self.topic, 0), Retrier())
        transactions.fence_predecessor()
        return transactions

    def left_open(self, value):
        producer = self.cluster.producer(0)
        producer.init_transactions(60)
        producer.begin_transaction()
        producer.produce(self.topic, value, partition=0)
        producer.send_offsets_to_transaction(
            [TopicPartition(self.topic, 1, 99)], self.offset_consumer.consumer_group_metadata(), 60
        )
        producer.flush(60)
        return producer


@pytest.fixture(params=["fake", "real"])
def bench(request):
    with ExitStack() as clients:
        if request.param == "fake":
            yield Bench(FakeCluster(), "topic", clients)
        else:
            bootstrap = request.getfixturevalue("bootstrap")
            yield Bench(RealCluster(bootstrap), topics.new_topic(bootstrap, 2), clients)


def read_until(reader, done):
    values = []

    def fetch():
        values.extend(message.value() for message in reader.fetch().messages)
        return done(values)

    wait_for(fetch, "the reader to get there", every=0.005)
    return values


def numbered(count, **fields):
    return [{"value": b"%d" % number, **fields} for number in range(count)]


def test_a_commit_publishes_records_and_offsets_together_and_its_marker_takes_an_offset(bench):
    transactions = bench.transactions()
    assert transactions.commit([], [TopicPartition(bench.topic, 1, 7, "note")], b"first") == 0
    assert transactions.commit([], [], b"second") == 2
    reader = bench.reader()
    assert read_until(reader, lambda _: reader.positions[0] == 4) == [b"first", b"second"]
    assert reader.caught_up(0)
    assert bench.offsets.committed(bench.topic, [0, 1]) == {1: (7, "note")}


def test_a_consumer_that_was_left_paused_reads_from_wherever_it_is_next_assigned(bench):
    bench.cluster.append(bench.topic, numbered(100))
    retrier = Retrier()
    deadline_s = time.monotonic() + 120

    def require_progress():
        assert time.monotonic() < deadline_s, "the partition is not being fetched"

    retrier.on_heartbeat = require_progress
    with closing(bench.cluster.reader()) as consumer:
        for offset in [37 * number % 100 for number in range(40)]:
            found = first_messages(consumer, bench.topic, {0: offset}, {0: 100}, retrier)
            assert found[0].offset() == offset


def test_what_is_given_back_is_fetched_again_in_order_but_not_while_paused(bench):
    transactions = bench.transactions()
    values = [b"%d" % number for number in range(5)]
    for value in values:
        transactions.commit([], [], value)
    reader = bench.reader()
    first = wait_for(lambda: (fetched := reader.fetch(3)).messages and fetched, "a message")
    reader.give_back(first)
    reader.throttle({0: 2})
    assert not reader.fetch().messages and (reader.positions[0], reader.caught_up(0)) == (0, False)
    reader.throttle({0: 0})
    assert read_until(reader, lambda _: reader.positions[0] == 10) == values


def test_fencing_aborts_what_the_predecessor_left_open(bench):
    _predecessor = bench.left_open(b"lost")
    bench.transactions().commit([], [], b"kept")
    reader = bench.reader()
    assert read_until(reader, lambda _: reader.positions[0] == 4) == [b"kept"]
    assert bench.offsets.committed(bench.topic, [1]) == {}


def test_a_fenced_producer_commits_nothing(bench):
    zombie = bench.transactions()
    zombie.commit([], [], b"before")
    successor = bench.transactions()
    with pytest.raises(Fenced):
        zombie.commit(
            [Outgoing(bench.topic, [None], [b"ghost"])], [TopicPartition(bench.topic, 1, 5)], b"ghost"
        )
    successor.commit([], [], b"after")
    assert read_until(bench.reader({0: 0, 1: 0}), lambda values: b"after" in values) == [b"before", b"after"]
    assert bench.offsets.committed(bench.topic, [1]) == {}


def test_eof_shows_behind_an_open_transaction_but_the_offset_consumer_sees_past_it(bench):
    bench.cluster.append(bench.topic, numbered(2))
    _upstream = bench.left_open(b"undecided")
    bench.cluster.append(bench.topic, numbered(1))
    reader = bench.reader()
    assert read_until(reader, lambda _: reader.caught_up(0)) == [b"0", b"1"]
    assert (reader.positions[0], bench.offsets.ends(bench.topic, [0])) == (2, {0: 4})


def test_a_bounded_reader_stops_at_its_ends(bench):
    bench.cluster.append(bench.topic, numbered(5))
    reader = bench.reader({0: 1, 1: 0}, {0: 3, 1: 0})
    assert reader.caught_up(1) and not reader.caught_up(0)
    assert read_until(reader, lambda _: reader.caught_up(0)) == [b"1", b"2"]


def test_pausing_and_resuming_neither_skips_nor_repeats(bench):
    for partition in (0, 1):
        bench.cluster.append(bench.topic, numbered(3000, partition=partition))
    reader = bench.reader({0: 0, 1: 0})
    seen = {0: [], 1: []}

    def fetch_from_the_one_behind():
        behind = min(len(offsets) for offsets in seen.values())
        reader.throttle({number: (len(offsets) - behind) / 500 for number, offsets in seen.items()})
        _, partitions, offsets, _ = reader.fetch(200)
        for number, offset in zip(partitions.tolist(), offsets.tolist(), strict=True):
            seen[number].append(offset)
        assert abs(len(seen[0]) - len(seen[1])) <= 700
        return behind >= 3000

    wait_for(fetch_from_the_one_behind, "both partitions", every=0.001)
    assert seen == {0: list(range(3000)), 1: list(range(3000))}


def test_deleted_records_are_a_gap(bench):
    now_ms = time.time_ns() // 1_000_000
    bench.cluster.append(bench.topic, [{"value": b"x", "timestamp": now_ms + number} for number in range(5)])
    bench.cluster.delete_before(bench.topic, 0, 2)
    assert bench.offsets.starts(bench.topic, [0, 1]) == {0: 2, 1: 0}
    assert bench.offsets.at_time(bench.topic, [0], now_ms + 3) == {0: 3}
    assert bench.offsets.at_time(bench.topic, [0], now_ms + 9) == {0: 5}
    with pytest.raises(Gap, match="partition 0, no longer has offset 1"):
        read_until(bench.reader({0: 1}), len)
