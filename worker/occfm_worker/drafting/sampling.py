"""Reads a stretch of each topic, finds its format, and parses its messages with no mapping."""

import contextlib
from collections import Counter
from datetime import UTC, datetime
from typing import Any, NamedTuple

from confluent_kafka import Message

from occfm.features.timestamps import LATEST_MS
from occfm_worker.codecs.avro.schemas import schema_path
from occfm_worker.codecs.decoder import in_parts
from occfm_worker.codecs.factory import new_decoder
from occfm_worker.codecs.framing import SINGLE_OBJECT_MARKER, payloads_of
from occfm_worker.codecs.rejects import BadRecord, Reason
from occfm_worker.drafting.draft import Draft, OpenChoice
from occfm_worker.errors import UsageError
from occfm_worker.kafka.admin import Admin
from occfm_worker.kafka.cluster import Cluster
from occfm_worker.kafka.sampler import TopicSampler
from occfm_worker.settings.input import KEY
from occfm_worker.settings.kafka import InputRole
from occfm_worker.settings.root import Settings

_EVENTS, _LABELS = 5000, 20_000
_LABELS_NEED_MS = 600_000
"""On a busy topic the newest events have no labels yet, so the sample begins this much earlier."""
_SOUND_BYTES = (Reason.BAD_ID, Reason.BAD_TIME, Reason.BAD_LABEL, Reason.BAD_WEIGHT)
"""These faults are those of the stand-in mapping, and not of the message."""
_FORMAT_SETTINGS = ("framing", "schema_file", "message_type")


class Sampled(NamedTuple):
    """A message, and its whole value."""

    message: Message
    record: dict[str, Any]


def sample_events(settings: Settings, topic: str) -> list[Message]:
    """Recent messages of the features topic."""
    sampler = _sampler(settings, topic)
    messages = _required(sampler.newest(_EVENTS), topic)
    times = [message.timestamp()[1] for message in messages]
    if sampler.cut_short and max(times) - min(times) < _LABELS_NEED_MS:
        return sampler.first(_moment(max(times) - _LABELS_NEED_MS), _EVENTS)
    return messages


def sample_labels(settings: Settings, topic: str, events: list[Message]) -> list[Message]:
    """The messages of the labels topic from the first of these events on."""
    sampler = _sampler(settings, topic)
    first_ms = min(message.timestamp()[1] for message in events)
    return _required(sampler.first(_moment(first_ms), _LABELS) or sampler.newest(_LABELS), topic)


def parsed(draft: Draft, role: InputRole, topic: str, messages: list[Message]) -> list[Sampled]:
    """Decides the role's framing, and returns the messages that can be read."""
    section = f"input.{role}"
    framing = draft.get(f"{section}.framing") or _framing_of(messages)
    if framing == "confluent" and not draft.get("registry.url"):
        raise OpenChoice(
            f"The messages of {topic} name their schemas in a registry.", ("registry.url", "URL")
        )
    if framing != "raw":
        draft.decide(f"{section}.framing", framing)
    reading = {key: value for key in _FORMAT_SETTINGS if (value := draft.get(f"{section}.{key}"))}
    if role == "features" and framing in ("raw", "single-object"):
        reading.setdefault("schema_file", schema_path("event"))

    # Labels in implicit mode need no field at all, so this mapping fits any schema.
    settings = draft.settings(
        "registry", "limits", input={"labels": reading | {"id": KEY}}, labels={"mode": "implicit"}
    )
    decoder = new_decoder(settings, "labels", topic)
    faults: Counter[str] = Counter()
    sample = []
    for part, decoded in in_parts(messages, lambda part: decoder.decode(part, LATEST_MS)):
        unsound = {reject.index: reject for reject in decoded.rejects if reject.reason not in _SOUND_BYTES}
        faults.update(reject.detail for reject in unsound.values() if reject.reason != Reason.TOMBSTONE)
        for index, message in enumerate(part):
            with contextlib.suppress(BadRecord):
                if index not in unsound and isinstance(record := decoder.value(message), dict):
                    sample.append(Sampled(message, record))
    if len(sample) > faults.total():
        return sample
    cause = faults.most_common(1)[0][0] if faults else "they hold no records"
    if framing in ("confluent", "json") or draft.get(f"{section}.schema_file"):
        raise UsageError(f"most messages of {topic} cannot be read: {cause}")
    raise OpenChoice(
        f"The messages of {topic} are not JSON, and do not say which schema they have. "
        f"For Protobuf, also set {section}.framing=protobuf, and give a descriptor set as the file.",
        (f"{section}.schema_file", "FILE.avsc"),
    )


def _framing_of(messages: list[Message]) -> str:
    payloads, _ = payloads_of(messages, "confluent", of_keys=False)
    votes = Counter(_likeness(payload) for payload in payloads if payload)
    return votes.most_common(1)[0][0] if votes else "raw"


def _likeness(payload: bytes) -> str:
    if payload.startswith((b"\0\0", b"\1")):
        return "confluent"
    if payload.startswith(SINGLE_OBJECT_MARKER):
        return "single-object"
    is_json = payload.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{") and payload.rstrip().endswith(b"}")
    return "json" if is_json else "raw"


def _sampler(settings: Settings, topic: str) -> TopicSampler:
    partitions = Admin(settings.kafka).partitions(topic)
    if not partitions:
        raise UsageError(f"there is no topic {topic} at {settings.kafka.bootstrap_servers}")
    return TopicSampler(Cluster(settings.kafka, settings.application), topic, range(partitions))


def _required(messages: list[Message], topic: str) -> list[Message]:
    if not messages:
        raise UsageError(f"the topic {topic} is empty, so there is nothing to draft settings from")
    return messages


def _moment(time_ms: int) -> datetime:
    return datetime.fromtimestamp(max(time_ms, 0) / 1000, UTC)
