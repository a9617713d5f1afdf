"""Makes the clients that read and write records. The simulation puts a fake in its place."""

from confluent_kafka import Consumer, KafkaError, Producer

from occfm_worker.kafka.admin import NOT_ALLOWED, NotAllowed
from occfm_worker.kafka.clients import consumer_config, producer_config
from occfm_worker.settings.kafka import KafkaSettings


class Cluster:
    def __init__(self, kafka: KafkaSettings, application: str) -> None:
        self._kafka = kafka
        self._application = application
        self._inputs_group = f"{application}.inputs"

    def reader(self, *, busy: bool = True) -> Consumer:
        """For partitions assigned by hand. Unless `busy`, its fetches wait longer, which saves CPU."""
        patient = {} if busy else {"fetch.wait.max.ms": 500}
        return Consumer(consumer_config(self._kafka, self._inputs_group) | patient)

    def surveyor(self) -> Consumer:
        """For asking about offsets. It must see past open transactions, and it never reads a record."""
        return Consumer(
            consumer_config(self._kafka, self._inputs_group) | {"isolation.level": "read_uncommitted"}
        )

    def member(self) -> Consumer:
        return Consumer(consumer_config(self._kafka, self._application))

    def producer(self, shard: int) -> Producer:
        return Producer(producer_config(self._kafka, f"{self._application}-{shard}"))


def raise_if_forbidden(error: KafkaError, action: str) -> None:
    if error.code() in NOT_ALLOWED:
        raise NotAllowed(f"not allowed to {action} ({error.name()}); `occfm check` names the missing ACL")
