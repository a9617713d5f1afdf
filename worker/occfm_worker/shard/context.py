"""The outside systems of one shard, each behind the retries that it needs."""

import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from typing import Any, Self, TypeVar

from confluent_kafka import Consumer, Message

from occfm_worker.avro.decoder import Decoded, event_decoder, label_decoder
from occfm_worker.avro.registry import RegistryUnavailable
from occfm_worker.formats.errors import StoreUnavailable
from occfm_worker.formats.journal import InputRole
from occfm_worker.formats.journaled_settings import JournaledSettings
from occfm_worker.intake.input_topic import Decode
from occfm_worker.kafka.admin import BrokerUnavailable
from occfm_worker.kafka.cluster import Cluster
from occfm_worker.kafka.offsets import Offsets
from occfm_worker.monitoring.status import ShardStatus
from occfm_worker.retrier import Retrier
from occfm_worker.settings.root import Settings
from occfm_worker.store.store import CheckpointStore

T = TypeVar("T")


class ShardContext:
    """A context manager: leaving it closes every client that it made."""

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
        self._clients = ExitStack()
        self.surveyor = self._clients.enter_context(closing(self.cluster.surveyor()))
        self.offsets = Offsets(self.surveyor)
        self.retrier.outages, self.retrier.retries = self.status.outages, self.status.retries
        self.retrier.log, self.retrier.on_beat = self.log, self._beat

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._clients.close()

    def reader(self, *, busy: bool = True) -> Consumer:
        return self._clients.enter_context(closing(self.cluster.reader(busy=busy)))

    def from_broker(self, ask: Callable[[], T]) -> T:
        return self.retrier.retry("broker", BrokerUnavailable, ask)

    def from_store(self, ask: Callable[[], T]) -> T:
        return self.retrier.retry("store", StoreUnavailable, ask)

    def from_registry(self, ask: Callable[[], T]) -> T:
        return self.retrier.retry("registry", RegistryUnavailable, ask)

    def starts(self, topic: str, partitions: Iterable[int]) -> dict[int, int]:
        return self.from_broker(lambda: self.offsets.starts(topic, partitions))

    def ends(self, topic: str, partitions: Iterable[int]) -> dict[int, int]:
        return self.from_broker(lambda: self.offsets.ends(topic, partitions))

    def decoder(self, journaled: JournaledSettings, role: InputRole, latest_ms: Callable[[], int]) -> Decode:
        make = event_decoder if role == "features" else label_decoder
        decoder = make(
            journaled.topics[role],
            journaled.input,
            self.settings.registry,
            journaled.limits,
            journaled.task,
            journaled.labels.mode,
        )

        def decode(messages: Sequence[Message]) -> Decoded[Any]:
            return self.from_registry(lambda: decoder.decode(messages, latest_ms()))

        return decode

    def _beat(self) -> None:
        self.status.beat_s = self.clock.monotonic_s()
