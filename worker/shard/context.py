"""The outside systems of one shard, each behind the retries that it needs."""

import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from typing import Any, Self, TypeVar

from confluent_kafka import Consumer, Message

from worker.checkpoints.errors import StoreUnavailable
from worker.checkpoints.store import CheckpointStore
from worker.codec.avro.decoder import Decoded, event_decoder, label_decoder
from worker.codec.avro.registry import RegistryUnavailable
from worker.kafka.admin import BrokerUnavailable
from worker.kafka.cluster import Cluster
from worker.kafka.intake import Role
from worker.kafka.offsets import Offsets
from worker.kafka.source import Decode
from worker.monitoring.status import ShardStatus
from worker.patience import Patience
from worker.settings import Settings
from worker.shard.rules import Rules

T = TypeVar("T")


class ShardContext:
    """A context manager: leaving it closes every client that it made."""

    def __init__(
        self,
        settings: Settings,
        number: int,
        *,
        cluster: Cluster | None = None,
        patience: Patience | None = None,
        status: ShardStatus | None = None,
    ) -> None:
        self.settings = settings
        self.number = number
        self.names = settings.topic_names
        self.cluster = cluster or Cluster(settings.kafka, settings.application)
        self.patience = patience or Patience()
        self.clock = self.patience.clock
        self.status = status or ShardStatus()
        self.store = CheckpointStore(settings.checkpoint, settings.application, number)
        self.log = logging.LoggerAdapter(logging.getLogger("worker.shard"), {"shard": number})
        self._clients = ExitStack()
        self.surveyor = self._clients.enter_context(closing(self.cluster.surveyor()))
        self.offsets = Offsets(self.surveyor)
        self.patience.outages, self.patience.retries = self.status.outages, self.status.retries
        self.patience.log, self.patience.on_beat = self.log, self._beat

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._clients.close()

    def reader(self, *, busy: bool = True) -> Consumer:
        return self._clients.enter_context(closing(self.cluster.reader(busy=busy)))

    def from_broker(self, ask: Callable[[], T]) -> T:
        return self.patience.retry("broker", BrokerUnavailable, ask)

    def from_store(self, ask: Callable[[], T]) -> T:
        return self.patience.retry("store", StoreUnavailable, ask)

    def from_registry(self, ask: Callable[[], T]) -> T:
        return self.patience.retry("registry", RegistryUnavailable, ask)

    def starts(self, topic: str, partitions: Iterable[int]) -> dict[int, int]:
        return self.from_broker(lambda: self.offsets.starts(topic, partitions))

    def ends(self, topic: str, partitions: Iterable[int]) -> dict[int, int]:
        return self.from_broker(lambda: self.offsets.ends(topic, partitions))

    def decoder(self, rules: Rules, role: Role, latest_ms: Callable[[], int]) -> Decode:
        make = event_decoder if role == "features" else label_decoder
        decoder = make(
            rules.topics[role],
            rules.input,
            self.settings.registry,
            rules.limits,
            rules.task,
            rules.labels.mode,
        )

        def decode(messages: Sequence[Message]) -> Decoded[Any]:
            return self.from_registry(lambda: decoder.decode(messages, latest_ms()))

        return decode

    def _beat(self) -> None:
        self.status.beat_s = self.clock.monotonic_s()
