"""Real examples as a live stream with delayed labels, and a record of exactly what was sent."""

import gzip
import heapq
import itertools
import random
import threading
import time
from collections import Counter

from confluent_kafka import KafkaError, KafkaException, Producer

from tests.support import messages
from tests.support.deployment import now_ms
from tests.support.topics import Reader, read_topic


def frappe(data_folder):
    """(indices, label) for each row."""
    with gzip.open(data_folder / "frappe.libfm.gz", "rt") as lines:
        rows = [line.split() for line in lines]
    return [([int(cell.partition(":")[0]) for cell in row[1:]], float(row[0] == "1")) for row in rows]


def movielens(data_folder, in_time_order=False):
    rows = [list(map(int, line.split())) for line in (data_folder / "ml-100k.tsv").read_text().splitlines()]
    if in_time_order:
        rows.sort(key=lambda row: row[3])
    return [([2 * user, 2 * item + 1], float(rating)) for user, item, rating, _ in rows]


class Stream(threading.Thread):
    """Sends the examples over and over, under new ids, from the start of a `with` block to its end.

    Labels come up to two seconds late, or a little early. One record in a hundred is truncated, and one label
    in a hundred is followed by a second that says the opposite. Weights differ, so that their sum tells a
    label learned twice from another that was lost.
    """

    def __init__(self, deployment, examples, rate, seed=0, linger_ms=5):
        super().__init__(daemon=True)
        self.events = []
        self.broken_events = []
        self.broken_labels = []
        self.labels = {}
        """By id: the label and weight to be learned."""
        self._deployment = deployment
        self._examples = examples
        self._rate = rate
        self._random = random.Random(seed)
        self._ending = threading.Event()
        self._failures = []
        self._producer = Producer(
            {
                "bootstrap.servers": deployment.bootstrap,
                "enable.idempotence": True,
                "partitioner": "murmur2_random",
                "message.timeout.ms": 0,
                "linger.ms": linger_ms,
                "reconnect.backoff.max.ms": 500,
                "log_level": 0,
                "delivery.report.only.error": True,
                "on_delivery": lambda error, _: self._failures.append(error),
            }
        )

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, failure, *_):
        self._ending.set()
        self.join()
        if not failure:
            assert self._producer.flush(120) == 0 and not self._failures, self._failures[:1]

    def run(self):
        start_ms = now_ms()
        due = []
        order = itertools.count()
        for number, (indices, label) in enumerate(itertools.cycle(self._examples)):
            clock_ms = start_ms + number * 1000 // self._rate
            if self._ending.is_set():
                break
            for time_ms, topic, record in self._records(str(number), clock_ms + 100, indices, label):
                heapq.heappush(due, (time_ms, next(order), topic, record))
            self._send(due, clock_ms)
            if clock_ms > now_ms():
                self._producer.poll(0)
                time.sleep(0.02)
        self._send(due, float("inf"))

    def _send(self, due, until_ms):
        while due and due[0][0] <= until_ms:
            _, _, topic, record = heapq.heappop(due)
            self._producer.produce(topic, **record)

    def _records(self, name, time_ms, indices, value):
        topics = self._deployment.topics
        draw = self._random.random()
        event = messages.event(name, time_ms, indices=indices, values=[1.0] * len(indices))
        if draw < 0.005:
            self.broken_events.append(name)
            return [(time_ms, topics.features, truncated(event))]
        self.events.append(name)
        weight, label_ms = self._weight_and_time(time_ms)
        label = messages.label(name, label_ms, value, weight=weight)
        if draw < 0.01:
            self.broken_labels.append(name)
            return [(time_ms, topics.features, event), (label_ms, topics.labels, truncated(label))]
        self.labels[name] = value, weight
        labels = [(label_ms, topics.labels, label)]
        if draw < 0.02:
            labels.append((label_ms + 50, topics.labels, messages.label(name, label_ms + 50, 1 - value)))
        return [(time_ms, topics.features, event), *labels]

    def _weight_and_time(self, event_ms):
        # Multiples of 2^-20 add up exactly, in any order.
        return 1 + self._random.getrandbits(16) / 2**20, event_ms + self._random.randint(-100, 2000)

    def is_consumed(self):
        """Whether the workers have committed the end of every input partition."""
        deployment = self._deployment
        with Reader(deployment.bootstrap, group=f"{deployment.application}.inputs") as reader:
            partitions = reader.partitions(deployment.topics.features) + reader.partitions(
                deployment.topics.labels
            )
            try:
                return all(
                    each.offset >= reader.consumer.get_watermark_offsets(each, timeout=60)[1]
                    for each in reader.consumer.committed(partitions, timeout=60)
                )
            except KafkaException as error:
                if error.args[0].code() != KafkaError.NOT_LEADER_FOR_PARTITION:
                    raise
                return False  # A broker that was killed is taking its partitions back.

    def assert_answered_once(self):
        """Each event has one committed prediction or dead letter. Returns the predictions, by id."""
        deployment = self._deployment
        topics = self._deployment.topics
        predictions = deployment.predictions()
        assert_same("predictions", [each["event_id"] for each in predictions], self.events)
        found = read_topic(deployment.bootstrap, topics.dead_letters)
        letters = [messages.decode("dead_letter", message.value()) for message in found]
        for topic, broken in ((topics.features, self.broken_events), (topics.labels, self.broken_labels)):
            keys = [letter["key"].decode() for letter in letters if letter["topic"] == topic]
            assert_same(f"dead letters of {topic}", keys, broken)
        return {each["event_id"]: each for each in predictions}


def assert_same(what, found, expected):
    found = Counter(found)
    expected = Counter(expected)
    lost = list((expected - found).elements())
    extra = list((found - expected).elements())
    assert not lost and not extra, f"{what}: {len(lost)} lost {lost[:5]}, {len(extra)} too many {extra[:5]}"


def truncated(record):
    return record | {"value": record["value"][:-3]}
