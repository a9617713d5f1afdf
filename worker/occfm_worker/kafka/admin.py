"""Asks the cluster about topics, groups and configuration, and tells an outage from a refusal."""

import time
from collections import deque
from collections.abc import Callable, Collection
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from confluent_kafka import KafkaError, KafkaException, TopicCollection
from confluent_kafka.admin import AdminClient, ClusterMetadata, ConfigResource  # type: ignore[attr-defined]

from occfm_worker.errors import WorkerError
from occfm_worker.kafka.clients import Config, admin_config
from occfm_worker.settings.kafka import KafkaSettings

T = TypeVar("T")

NOT_ALLOWED = (
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
    KafkaError.GROUP_AUTHORIZATION_FAILED,
    KafkaError.CLUSTER_AUTHORIZATION_FAILED,
    KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED,
)
_OUTAGES = (
    KafkaError._TRANSPORT,
    KafkaError._TIMED_OUT,
    KafkaError._TIMED_OUT_QUEUE,
    KafkaError._ALL_BROKERS_DOWN,
    KafkaError._DESTROY_BROKER,
    KafkaError.BROKER_NOT_AVAILABLE,
    KafkaError.COORDINATOR_LOAD_IN_PROGRESS,
    KafkaError.COORDINATOR_NOT_AVAILABLE,
    KafkaError.LEADER_NOT_AVAILABLE,
    KafkaError.NOT_COORDINATOR,
    KafkaError.REQUEST_TIMED_OUT,
)


class BrokerUnavailable(WorkerError):
    """No broker answered. Trying again may help."""


class SignInFailed(WorkerError):
    """A broker answered, but TLS or SASL failed."""


class NotAllowed(WorkerError):
    """An ACL is missing."""


class TopicDescription(NamedTuple):
    """The identity and size of a topic."""

    topic_id: str
    """It changes when the topic is deleted and created again. Empty if the broker has no ids."""
    partitions: int


class Member(NamedTuple):
    """A member of a consumer group."""

    host: str
    partitions: list[int]
    """Those that are assigned to it."""


class Admin:
    """Kafka's admin client, with calls that block and that raise the worker's errors.

    Any method may raise `BrokerUnavailable`, `SignInFailed` or `NotAllowed`.
    """

    def __init__(self, kafka: KafkaSettings, timeout_s: float = 15.0) -> None:
        self.timeout_s = timeout_s
        self._has_controller = False
        self._servers = kafka.bootstrap_servers
        self._errors: deque[KafkaError] = deque(maxlen=100)
        # The errors are raised from here, so the client's own log would only repeat them.
        quiet: Config = {"log_level": 0, "error_cb": self._errors.append}
        self.client = AdminClient(quiet | admin_config(kafka))

    def metadata(self, topic: str | None = None) -> ClusterMetadata:
        """The brokers, and one topic or all of them."""
        # The attempts are short, because only the error callback tells a wrong password from an outage.
        deadline = time.monotonic() + self.timeout_s
        attempt_s = 0.5
        while True:
            try:
                self.client.poll(0)  # Serves the client's log.
                return self.client.list_topics(topic, timeout=attempt_s)
            except KafkaException as error:
                cause = self._connection_failure() or error.args[0]
            # With TLS 1.3, a refused client certificate is reported as a transport error after the handshake.
            if cause.code() in (KafkaError._AUTHENTICATION, KafkaError._SSL) or "SSL alert" in cause.str():
                raise SignInFailed(f"could not sign in to Kafka: {cause.str()}")
            left_s = deadline - time.monotonic()
            if left_s <= 0:
                raise BrokerUnavailable(f"no broker answered at {self._servers}: {cause.str()}")
            attempt_s = min(2 * attempt_s, left_s)

    def partitions(self, topic: str) -> int:
        """The number of partitions of a topic, or 0 if there is no such topic."""
        found = self.metadata(topic).topics[topic]
        if found.error and found.error.code() in NOT_ALLOWED:
            raise NotAllowed(
                f"not allowed to describe topic {topic}: grant the ACL, or mend the topic's name"
            )
        return len(found.partitions)

    def cluster_id(self, topic: str) -> str:
        """The cluster's id, or an empty string if it has none.

        `topic` may be any name. Asking about one topic spares a large cluster from listing them all.
        """
        return self.metadata(topic).cluster_id or ""

    def describe(self, topics: Collection[str]) -> dict[str, TopicDescription]:
        """Ask a broker about these topics, bypassing any cache. Those that do not exist are left out."""
        if not self._has_controller:
            cluster = self.metadata(next(iter(topics)))
            self._has_controller = cluster.controller_id in cluster.brokers
        if not self._has_controller:
            # The client asks only a controller for topic ids, and the demo's mock cluster has none.
            counts = {topic: self.partitions(topic) for topic in topics}
            return {topic: TopicDescription("", count) for topic, count in counts.items() if count}
        self.client.poll(0)
        answers = self.client.describe_topics(
            TopicCollection(list(set(topics))), request_timeout=self.timeout_s
        )
        found = {}
        for topic, answer in answers.items():
            try:
                found[topic] = self._await_description(topic, answer)
            except WorkerError as error:
                if code_of(error) != KafkaError.UNKNOWN_TOPIC_OR_PART:
                    raise
        return found

    def members(self, group: str) -> list[Member]:
        """The members of a consumer group."""
        described = self.ask(
            f"describe group {group}",
            lambda: self.client.describe_consumer_groups([group], request_timeout=self.timeout_s)[group],
        )
        members = []
        for member in described.members:
            partitions = [each.partition for each in member.assignment.topic_partitions]
            members.append(Member(member.host.removeprefix("/"), partitions))
        return members

    def topic_config(self, topic: str) -> dict[str, str]:
        """A topic's configuration, such as `retention.ms`."""
        return self._config(ConfigResource(ConfigResource.Type.TOPIC, topic), f"topic {topic}")

    def broker_config(self, broker: int) -> dict[str, str]:
        """The configuration of the broker with this id."""
        return self._config(ConfigResource(ConfigResource.Type.BROKER, str(broker)), f"broker {broker}")

    def _config(self, resource: ConfigResource, name: str) -> dict[str, str]:
        entries = self.ask(
            f"describe the configuration of {name}",
            lambda: self.client.describe_configs([resource], request_timeout=self.timeout_s)[resource],
        )
        return {name: entry.value for name, entry in entries.items()}

    def ask(self, action: str, request: Callable[[], Future[T]]) -> T:
        """Wait for a request made with `client`. `action` completes "could not ..." in errors."""
        try:
            return request().result()
        except KafkaException as error:
            cause = error.args[0]
            if cause.code() in NOT_ALLOWED:
                raise NotAllowed(f"not allowed to {action}") from error
            kind = BrokerUnavailable if cause.code() in _OUTAGES else WorkerError
            raise kind(f"could not {action}: {cause.str()}") from error

    def _await_description(self, topic: str, answer: Future[Any]) -> TopicDescription:
        described = self.ask(f"describe topic {topic}", lambda: answer)
        topic_id = described.topic_id
        has_id = topic_id.get_most_significant_bits() or topic_id.get_least_significant_bits()
        return TopicDescription(str(topic_id) if has_id else "", len(described.partitions))

    def _connection_failure(self) -> KafkaError | None:
        self.client.poll(0)
        causes = [error for error in self._errors if error.code() != KafkaError._ALL_BROKERS_DOWN]
        return causes[-1] if causes else None


def code_of(error: WorkerError) -> int | None:
    """Kafka's error code behind an error that `Admin.ask` raised, or None."""
    return error.__cause__.args[0].code() if isinstance(error.__cause__, KafkaException) else None
