"""Where the cluster is, how to sign in, and what the topics are called."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, field_validator

from occfm_worker.settings.secret import Secret
from occfm_worker.settings.section import Section
from occfm_worker.settings.topic_list import TopicList, base_role

_OFFSETS = "offsets are committed in the same transaction as the predictions"
_DURABLE = "a prediction must be stored once, by every replica in sync"
_GROUP = "shards move between workers by the classic protocol, with cooperative assignment"
_MOST_LISTED = 100
_REFUSED = {
    "bootstrap.servers": "use kafka.bootstrap_servers",
    "metadata.broker.list": "use kafka.bootstrap_servers",
    "group.id": "groups are named after `application`",
    "group.instance.id": "a static member would keep its shards while it is down",
    "group.protocol": _GROUP,
    "group.protocol.type": _GROUP,
    "group.remote.assignor": _GROUP,
    "partition.assignment.strategy": _GROUP,
    "transactional.id": "each shard's own id is what fences its predecessor",
    "enable.idempotence": _DURABLE,
    "acks": _DURABLE,
    "request.required.acks": _DURABLE,
    "enable.auto.commit": _OFFSETS,
    "auto.commit.enable": _OFFSETS,
    "enable.auto.offset.store": _OFFSETS,
    "auto.offset.reset": "a reset would silently skip or repeat events; `start` says where to begin",
    "isolation.level": "records of aborted transactions must not be learned",
    "enable.partition.eof": "the merge needs to know when a partition is caught up",
    "allow.auto.create.topics": "such topics would have the wrong retention; use kafka.create_topics",
    "test.mock.num.brokers": "the mock cluster has no transactions",
    "delivery.report.only.error": "a step needs the offset of its journal entry",
    "logger": "use the `log` settings",
}


class KafkaSettings(Section):
    bootstrap_servers: str = Field("localhost:9092", min_length=1)
    """Brokers to contact first, as `host:port`, separated by commas."""
    client: dict[str, Secret] = Field(default_factory=dict)
    """librdkafka properties for every client, such as `security.protocol`. Underscores may stand for dots.
    A value may be `{ env = "NAME" }` or `{ file = "PATH" }`. Those that break the guarantee are refused."""
    msk_iam_region: str | None = Field(None, pattern=r"^[a-z0-9-]+$")
    """The AWS region of an Amazon MSK cluster, to sign in to it by IAM. It needs the `msk` extra."""
    create_topics: bool = False
    """Create the worker's own topics if they are missing. Input topics that you name are never created."""
    replication_factor: int | None = Field(None, ge=1)
    """For the topics that are created. By default, the cluster's."""

    @field_validator("bootstrap_servers", mode="before")
    @classmethod
    def _join_servers(cls, servers: object) -> object:
        return ",".join(map(str, servers)) if isinstance(servers, list) else servers

    @field_validator("client", mode="before")
    @classmethod
    def _read_properties(cls, table: object) -> object:
        if not isinstance(table, dict):
            return table
        # librdkafka also accepts topic-level properties with the prefix "topic.".
        properties = {
            re.sub(r"^topic\.(?!metadata\.|blacklist)", "", name): value
            for name, value in _flatten(table).items()
        }
        for name in properties:
            if reason := _REFUSED.get(name):
                raise ValueError(f"{name} cannot be set: {reason}")
        return properties


def _flatten(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """TOML reads `sasl.username = ...` as nested tables, and a variable's name cannot hold a dot."""
    properties: dict[str, Any] = {}
    for key, value in table.items():
        name = prefix + (key if key == "log_level" else key.replace("_", "."))
        if isinstance(value, dict) and not value.keys() & {"env", "file"}:
            properties |= _flatten(value, f"{name}.")
        elif isinstance(value, bool):
            properties[name] = str(value).lower()
        else:
            properties[name] = str(value).removesuffix(".0") if isinstance(value, float) else value
    return properties


def _legal_topic(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9._-]{1,249}", name) or name in (".", ".."):
        raise ValueError("a topic's name has 1 to 249 letters, digits, dots, underscores and hyphens")
    return name


def _listed(names: object) -> object:
    return [name.strip() for name in names.split(",")] if isinstance(names, str) else names


def _each_once(names: tuple[str, ...]) -> tuple[str, ...]:
    if not 1 <= len(names) <= _MOST_LISTED:
        raise ValueError(f"a list has 1 to {_MOST_LISTED} topics")
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"{twice[0]} is listed twice")
    return names


Topic = Annotated[str, AfterValidator(_legal_topic)]
OneOrMoreTopics = Annotated[
    tuple[Topic, ...], BeforeValidator(_listed), AfterValidator(_each_once), PlainSerializer(", ".join, str)
]
InputRole = Literal["features", "labels"]


class TopicSettings(Section):
    features: OneOrMoreTopics | None = None
    """The events to score: one topic, or a list, to whose end more can be added later. Each topic is called
    `<application>.<key>` unless it is named here."""
    labels: OneOrMoreTopics | None = None
    """Their outcomes, likewise. A topic may hold both, if `where` tells them apart. Not read when
    `labels.mode` is `inline`."""
    predictions: Topic | None = None
    """One prediction for each event."""
    dead_letters: Topic | None = None
    """Records that could not be used, with their bytes and the reason."""
    journal: Topic | None = None
    """One record for each step, from which recovery repeats it. One partition for each shard."""
    models: Topic | None = None
    """Announcements of checkpoints."""
    commands: Topic | None = None
    """What `occfm model` tells the shards. One partition."""


@dataclass(frozen=True)
class TopicNames:
    features: str
    labels: str
    """With `features`: the first of its list, to which `occfm feed` writes."""
    predictions: str
    dead_letters: str
    journal: str
    models: str
    commands: str
    inputs: dict[InputRole, TopicList]
    by_role: dict[str, str]
    """Every topic, under the roles that `TopicList` gives."""
    foreign: frozenset[str]
    """The input topics that the settings name. They belong to whoever produces to them."""


def topic_names(topics: TopicSettings, application: str) -> TopicNames:
    """Raises ValueError if a topic that the worker writes has a second role."""
    inputs: dict[InputRole, TopicList] = {
        "features": TopicList(topics.features or (f"{application}.features",), "features"),
        "labels": TopicList(topics.labels or (f"{application}.labels",), "labels"),
    }
    own = {role: name or f"{application}.{role}" for role, name in topics if role not in inputs}
    read = inputs["features"].by_role | inputs["labels"].by_role
    roles = {name: base_role(role) for role, name in read.items()}
    for role, name in own.items():
        if roles.setdefault(name, role) != role:
            raise ValueError(f"topics.{roles[name]} and topics.{role} are both {name}; each needs its own")
    foreign = frozenset([*(topics.features or ()), *(topics.labels or ())])
    return TopicNames(
        read["features"], read["labels"], **own, inputs=inputs, by_role=read | own, foreign=foreign
    )
