"""The outside systems of one shard: Kafka, the store and the registry, each with its retries."""

import logging
import math
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from typing import Any, Self, TypeVar

from confluent_kafka import Consumer, Message, TopicPartition

from occfm_worker.codecs.decoder import Decoded, Reading
from occfm_worker.codecs.factory import new_decoder
from occfm_worker.codecs.registry import RegistryUnavailable
from occfm_worker.engine.records import FOREVER
from occfm_worker.errors import WorkerError
from occfm_worker.formats.errors import StoreUnavailable
from occfm_worker.formats.journal import InputRole, LogIds
from occfm_worker.formats.journaled_settings import JournaledSettings
from occfm_worker.formats.progress import Position
from occfm_worker.intake.input_topic import Decode
from occfm_worker.kafka.admin import BrokerUnavailable, TopicDescription
from occfm_worker.kafka.cluster import Cluster
from occfm_worker.kafka.continuity import truncations
from occfm_worker.kafka.offsets import Offsets
from occfm_worker.kafka.topics import describe_existing, input_roles
from occfm_worker.kafka.transactions import Transactions
from occfm_worker.monitoring.status import ShardStatus
from occfm_worker.retrier import Retrier
from occfm_worker.settings.root import Settings
from occfm_worker.settings.section import millis
from occfm_worker.settings.topic_list import Topics
from occfm_worker.store.store import CheckpointStore

T = TypeVar("T")

_WARNING_PAUSE_S = 60.0
_COMMAND_OUTAGE_LIMIT_S = 30.0


class ShardContext:
    """All that the parts of a shard need from outside: settings, clients, the clock, the status and the log.

    It is a context manager, and leaving it closes the clients. Its methods wait out outages unless they say
    otherwise.
    """

    def __init__(
        self,
        settings: Settings,
        number: int,
        *,
        cluster: Cluster | None = None,
        retrier: Retrier | None = None,
        status: ShardStatus | None = None,
    ) -> None:
        self.settings = settings
        self.number = number
        self.names = settings.topic_names
        self.cluster = cluster or Cluster(settings.kafka, settings.application)
        self.retrier = retrier or Retrier()
        self.clock = self.retrier.clock
        self.status = status or ShardStatus()
        self.store = CheckpointStore(settings.checkpoint, settings.application, number)
        self.log = logging.LoggerAdapter(logging.getLogger("occfm_worker.shard"), {"shard": number})
        self._warned_s: dict[str, float] = {}
        self._clients = ExitStack()
        self._clients.callback(self.store.chunks.close)
        self.store.chunks.with_retries = self._read_chunks
        self.offset_consumer = self._clients.enter_context(closing(self.cluster.offset_consumer()))
        self._admin = self.cluster.admin()
        self.offsets = Offsets(self.offset_consumer)
        # The retrier keeps its records directly in the status, where the metrics read them.
        self.retrier.outages = self.status.outages
        self.retrier.retries = self.status.retries
        self.retrier.log = self.log
        self.retrier.on_heartbeat = self._heartbeat

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._clients.close()

    def warn(self, subject: str, message: str) -> None:
        """Log a warning, but at most one a minute for each subject."""
        now_s = self.clock.monotonic_s()
        if now_s >= self._warned_s.get(subject, -math.inf) + _WARNING_PAUSE_S:
            self._warned_s[subject] = now_s
            self.log.warning(message)

    def fence(self, shard: int) -> Transactions:
        """Make the transactional producer of a shard, which fences any earlier one.

        It returns once the shard's last transaction is decided, and nobody else can commit another.
        """
        journal = TopicPartition(self.names.journal, shard)
        transactions = Transactions(
            self.cluster.producer(shard),
            self.offset_consumer.consumer_group_metadata(),
            journal,
            self.retrier,
        )
        transactions.diagnose_outage = self._require_outputs
        transactions.fence_predecessor()
        return transactions

    def give_up_in_outages(self) -> None:
        """Make a long outage raise `WorkerError`. A worker waits for ever, but a command must not."""
        healthy_at_s = self.clock.monotonic_s()

        def check_deadline() -> None:
            nonlocal healthy_at_s
            if not self.retrier.outages:
                healthy_at_s = self.clock.monotonic_s()
            elif self.clock.monotonic_s() > healthy_at_s + _COMMAND_OUTAGE_LIMIT_S:
                systems = " and the ".join(sorted(self.retrier.outages))
                raise WorkerError(f"the {systems} did not answer for {_COMMAND_OUTAGE_LIMIT_S:.0f} s")

        self.retrier.on_heartbeat = check_deadline

    def reader(self, *, busy: bool = True) -> Consumer:
        """A consumer for a `TopicReader`, which is closed with this context."""
        return self._clients.enter_context(closing(self.cluster.reader(busy=busy)))

    def from_broker(self, ask: Callable[[], T]) -> T:
        """Make a call to Kafka, and repeat it during an outage."""
        return self.retrier.retry("broker", BrokerUnavailable, ask)

    def from_store(self, ask: Callable[[], T]) -> T:
        """Make a call to the store, and repeat it during an outage."""
        return self.retrier.retry("store", StoreUnavailable, ask)

    def from_registry(self, ask: Callable[[], T]) -> T:
        """Make a call to Schema Registry, and repeat it during an outage."""
        return self.retrier.retry("registry", RegistryUnavailable, ask)

    def starts(self, topic: Topics, partitions: Iterable[int]) -> dict[int, int]:
        """The oldest offset that each partition still has."""
        return self.from_broker(lambda: self.offsets.starts(topic, partitions))

    def ends(self, topic: Topics, partitions: Iterable[int]) -> dict[int, int]:
        """The high watermark of each partition."""
        return self.from_broker(lambda: self.offsets.ends(topic, partitions))

    def describe(self, roles: Iterable[str]) -> dict[str, TopicDescription]:
        """Describe the topic of each role, with no retry. Raises `BrokerUnavailable` and `TopicDeleted`."""
        topics = {role: self.names.by_role[role] for role in roles}
        found = describe_existing(self._admin, topics.values(), self._sleep_through_stop)
        return {role: found[topic] for role, topic in topics.items()}

    def logs(self) -> LogIds:
        """The present ids of the cluster, and of the topics in which the shard keeps offsets."""
        roles = [*input_roles(self.names, labels="labels" in self.settings.inputs), "journal", "commands"]
        found = self.from_broker(lambda: self.describe(roles))
        cluster = self.from_broker(lambda: self._admin.cluster_id(self.names.journal))
        return LogIds(cluster, {role: topic.topic_id for role, topic in found.items()})

    def truncations(self, topic: Topics, positions: Mapping[int, Position]) -> dict[int, int]:
        """For each partition that has lost records that were read, the first offset known to be unread."""
        starts = self.starts(topic, positions)
        ends = self.ends(topic, positions)
        with closing(self.cluster.reader()) as consumer:
            return truncations(consumer, topic, positions, starts, ends, self.retrier)

    def decoder(
        self, journaled: JournaledSettings, role: InputRole, topic: str, reading: Reading, *, live: bool
    ) -> Decode:
        """A function that decodes a topic's messages under these settings, waiting out registry outages.

        Only a `live` one rejects times that are too far ahead. In a replay the journal says which were
        rejected.
        """
        decoder = self.from_registry(
            lambda: new_decoder(self.settings, role, topic, reading, journaled=journaled, with_copies=live)
        )

        def latest_time_ms() -> int:
            return self.clock.now_ms() + millis(self.settings.merge.max_future) if live else FOREVER

        def decode(messages: Sequence[Message]) -> Decoded[Any]:
            return self.from_registry(lambda: decoder.decode(messages, latest_time_ms()))

        return decode

    def _require_outputs(self) -> None:
        with suppress(BrokerUnavailable):
            self.describe(["predictions", "dead_letters", "journal", "models"])

    def _read_chunks(self, ask: Callable[[], T]) -> T:
        self.retrier.on_heartbeat()
        # The first attempt bypasses the retrier: it may need nothing from the store, and its success would
        # then be taken for the end of an outage.
        try:
            return ask()
        except StoreUnavailable:
            return self.from_store(ask)

    def _sleep_through_stop(self, seconds: float) -> None:
        """If a stop cut this short, a topic that a broker is slow to list would be reported deleted."""
        self.clock.sleep(seconds, threading.Event())

    def _heartbeat(self) -> None:
        self.status.heartbeat_s = self.clock.monotonic_s()
