"""Configurations for confluent-kafka's clients: our defaults, then the user's, then what must hold."""

import functools
import logging
from typing import Any

from confluent_kafka import KafkaException, Producer

from occfm_worker.errors import UsageError
from occfm_worker.settings.kafka import KafkaSettings

Config = dict[str, Any]

# librdkafka warns about every property that is meant for the other kind of client. These are prefixes.
_CONSUMER_ONLY = (
    "auto.commit.",
    "check.crcs",
    "coordinator.",
    "fetch.",
    "heartbeat.",
    "max.partition.fetch.",
    "max.poll.",
    "queued.",
    "session.",
)
_PRODUCER_ONLY = (
    "batch.",
    "compression.",
    "delivery.",
    "enable.gapless.",
    "linger.",
    "message.send.",
    "message.timeout.",
    "partitioner",
    "queue.buffering.",
    "request.timeout.",
    "retries",
    "sticky.",
    "transaction.",
)


def consumer_config(kafka: KafkaSettings, group_id: str) -> Config:
    defaults = {
        "session.timeout.ms": 6000,
        "heartbeat.interval.ms": 1000,
        "fetch.wait.max.ms": 10,
        # After a full prefetch queue, the default sleeps for a second, long after the queue has emptied.
        "fetch.queue.backoff.ms": 10,
        "queued.max.messages.kbytes": 16_384,
    }
    required = {
        "group.id": group_id,
        "group.protocol": "classic",
        "partition.assignment.strategy": "cooperative-sticky",
        "enable.auto.commit": False,
        "enable.auto.offset.store": False,
        "auto.offset.reset": "error",
        "isolation.level": "read_committed",
        "enable.partition.eof": True,
    }
    return defaults | _shared(kafka, without=_PRODUCER_ONLY) | required


def producer_config(kafka: KafkaSettings, transactional_id: str | None = None) -> Config:
    # murmur2 puts a key on the partition that Java's producer would choose.
    defaults: Config = {"partitioner": "murmur2_random"}
    required: Config = {"enable.idempotence": True}
    if transactional_id:
        # A commit sends everything at once, so waiting for fuller batches adds no latency.
        defaults["linger.ms"] = 100
        # A step that follows another closely is told to try again, and by default would wait 100 ms.
        defaults["retry.backoff.ms"] = 10
        required["transactional.id"] = transactional_id
    return defaults | _shared(kafka, without=_CONSUMER_ONLY) | required


def admin_config(kafka: KafkaSettings) -> Config:
    return _shared(kafka, without=_CONSUMER_ONLY + _PRODUCER_ONLY)


def _shared(kafka: KafkaSettings, without: tuple[str, ...]) -> Config:
    chosen = {name: value.reveal(f"kafka.client.{name}") for name, value in kafka.client.items()}
    if chosen:
        _validate(tuple(chosen.items()))
    return {
        "client.id": "occfm",
        "reconnect.backoff.max.ms": 2000,
        "socket.keepalive.enable": True,
        **{name: value for name, value in chosen.items() if not name.startswith(without)},
        "bootstrap.servers": kafka.bootstrap_servers,
        "allow.auto.create.topics": False,
        "logger": logging.getLogger("librdkafka"),
    }


@functools.cache
def _validate(properties: tuple[tuple[str, str], ...]) -> None:
    """Only librdkafka knows its properties, so ask a client that has no broker to connect to."""
    # Nobody polls this client, so its log stays in the queue.
    quiet: Config = {"logger": logging.getLogger("librdkafka"), "log_level": 0}
    try:
        Producer({**dict(properties), "enable.idempotence": True, **quiet})
    except KafkaException as error:
        raise UsageError(f"kafka.client: {error.args[0].str()}") from None
    except (TypeError, ValueError) as error:
        raise UsageError(f"kafka.client: {error}") from None
