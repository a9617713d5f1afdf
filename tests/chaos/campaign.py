"""Streams real data through a seeded sequence of faults, on a cluster of its own."""

import functools
import math
import random
import time
from collections import Counter
from contextlib import ExitStack

from confluent_kafka.admin import NewTopic

from tests.chaos.audit import published
from tests.chaos.brokers import SHORT_SESSIONS, Brokers
from tests.chaos.damage import Damage
from tests.chaos.fleet import Fleet
from tests.chaos.forked import start_warming
from tests.chaos.stalls import Stalls
from tests.chaos.steering import FIELDS, RIVAL
from tests.chaos.traffic import Traffic
from tests.chaos.volume import Volume
from tests.support.broker import Broker
from tests.support.deployment import Deployment, now_ms
from tests.support.registry import Gateway
from tests.support.stream import assert_same
from tests.support.topics import produce, read_topic

EVENTS_PER_SECOND = 100
PARTITIONS = 4
WINDOW_S = 30
STEP_MS = 300

# A short session, and frequent checkpoints and model deltas, fit more faults into a minute.
SETTINGS = {
    "shards": 2,
    "kafka.client": {"session.timeout.ms": 2000, "heartbeat.interval.ms": 300, "fetch.wait.max.ms": 300},
    "input.features.framing": "confluent",
    "input.features.fields": FIELDS,
    "input.labels.framing": "confluent",
    "output.framing": "confluent",
    "labels.mode": "implicit",
    "labels.window": f"{WINDOW_S}s",
    "labels.idle": "20s",
    "model.max_features": 2000,
    f"challengers.{RIVAL}": {"rank": 2, "ignore": ["numeric"]},
    "metrics.segments": ["categorical.group"],
    "checkpoint.interval": "2s",
    "checkpoint.keep": 3,
    "publish.interval": "2s",
    "sharing.interval": "2s",
    "sharing.examples": 20,
}


class _AllFaults(Stalls, Damage):
    pass


class Campaign(ExitStack):
    """A context manager, within which the brokers and the store last for the audit."""

    def __init__(self, folder, registry, examples, seed, step_ms=STEP_MS):
        super().__init__()
        self.folder = folder
        self.seed = seed
        self._registry = registry
        self._examples = examples
        self._step_ms = step_ms

    def run(self, kinds, report=print, limit_s=math.inf):
        """Inflicts each of `kinds` in turn. Then the stream ends, and the workers finish it and stop.

        No fault begins after `limit_s`. Returns those that struck.
        """
        began_s = time.monotonic()
        struck = []
        self._set_up()
        with self.traffic:
            with _AllFaults(self, WINDOW_S, random.Random(self.seed)) as faults:
                self.fleet.settle()
                for number, kind in enumerate(kinds, 1):
                    if time.monotonic() - began_s > limit_s:
                        break
                    report(f"{time.monotonic() - began_s:6.0f} s  fault {number} of {len(kinds)}: {kind}")
                    faults.strike(kind)
                    struck.append(kind)
            # On a fast machine, the faults may be over before the first window has closed.
            self.fleet.await_merges()
            report(f"{time.monotonic() - began_s:6.0f} s  every shard is merging")
        self.brokers.await_health()
        self.fleet.settle(predicting=False)
        self.fleet.wait_for(self.traffic.is_consumed, "the end of the stream", every=0.5)
        self.fleet.stop()
        return struck

    def replace_features_topic(self):
        """For after the audit. It is deleted under the workers, and filled past their offsets again."""
        deployment = self.deployment
        fleet = self.fleet
        traffic = self.traffic
        admin = self.brokers.admin
        topic = deployment.topics.features
        sizes = Counter(message.partition() for message in read_topic(deployment.bootstrap, topic))
        fleet.replenish()
        for shard in fleet.shards:
            fleet.wait_for(lambda shard=shard: fleet.holder(shard, "running"), "the shards to run")
        for worker in fleet.workers:  # Else they would stop as soon as the topic is gone.
            fleet.freeze(worker)
        self.brokers.persist(lambda: admin.delete_topics([topic]))
        self.brokers.persist(lambda: admin.create_topics([NewTopic(topic, traffic.partitions)]))
        self.brokers.await_health()
        places = [(traffic.new_id(), n) for n in range(traffic.partitions) for _ in range(sizes[n] + 100)]
        produce(deployment.bootstrap, topic, (traffic.event(name, now_ms(), n) for name, n in places))
        for worker in fleet.workers:
            fleet.thaw(worker)
        while fleet.workers:
            worker = fleet.workers.pop()
            assert worker.process.wait(240) == 1 and "was deleted and created again" in worker.log.read_text()

        fleet.replenish("--accept-gap")
        expected = traffic.events + [name for name, _ in places]
        read_topic(deployment.bootstrap, deployment.topics.predictions, at_least=len(expected))
        fleet.stop()
        found = published(deployment, "prediction", deployment.topics.predictions)
        assert_same("predictions", [each["event_id"] for each in found], expected)

    @functools.cached_property
    def other_broker(self):
        return self.enter_context(Broker(self.folder / "other-cluster", properties=SHORT_SESSIONS))

    def _set_up(self):
        start_warming()
        self.brokers = self.enter_context(Brokers(self.folder))
        self.brokers.launch()
        self.volume = self.enter_context(Volume(self.folder / "store"))
        self.gateway = self.enter_context(Gateway(self._registry))
        places = {
            "checkpoint.store": str(self.volume.path),
            "checkpoint.cache": str(self.folder / "cache"),
            "step.interval": f"{self._step_ms}ms",
            "registry": {"url": self.gateway.url, "auto_register": True},
        }
        self.brokers.await_health()
        self.deployment = self.enter_context(
            Deployment(self.brokers.bootstrap, self.folder, SETTINGS | places)
        )
        self.fleet = Fleet(self.deployment.create_topics(input_partitions=PARTITIONS))
        self.fleet.replenish()
        self.traffic = Traffic(
            self.deployment,
            self._registry,
            self._examples,
            EVENTS_PER_SECOND,
            self.seed,
            PARTITIONS,
            self._step_ms,
        )
