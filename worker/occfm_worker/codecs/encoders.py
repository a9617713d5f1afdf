"""Encodes what the worker writes, in its own schemas: predictions, dead letters and announcements."""

import functools
import hashlib
import io
from typing import Any

import fastavro
from confluent_kafka import Message

from occfm.solvers.learner import Task
from occfm_worker.codecs.avro.predictions import encode_predictions
from occfm_worker.codecs.avro.schemas import SchemaName, parsed_schema
from occfm_worker.codecs.avro.writer_schema import single_object_frame
from occfm_worker.codecs.framing import frame_of
from occfm_worker.codecs.headers import headers_of
from occfm_worker.codecs.json.own import json_of_avro, json_predictions, record_of_json
from occfm_worker.codecs.registry import Registry
from occfm_worker.codecs.rejects import Reject
from occfm_worker.engine.records import Predictions
from occfm_worker.settings.kafka import TopicNames
from occfm_worker.settings.messages import UNFRAMED, Framing, LimitSettings, OutputSettings
from occfm_worker.settings.registry import RegistrySettings

_HEADER_OVERHEAD = 11
"""The most bytes that Avro adds to a header's name and value: two lengths, and a union's branch."""


def prediction_schema(output: OutputSettings) -> SchemaName:
    """The name of the schema that predictions are written in."""
    return "prediction_with_copies" if output.copy else "prediction"


def own_frame(name: SchemaName, framing: Framing, topic: str, registry: RegistrySettings) -> bytes:
    """The bytes that go before each record of one of our schemas in this topic."""
    if framing == "confluent":
        return Registry(registry).own_frame(name, topic)
    return b"" if framing in UNFRAMED else single_object_frame(parsed_schema(name))


class Writer:
    """Encodes and decodes single records in one of our own schemas, framed for one topic."""

    def __init__(self, name: SchemaName, framing: Framing, topic: str, registry: RegistrySettings) -> None:
        self._name: SchemaName = name
        self._framing: Framing = framing
        self._topic = topic
        self._registry = registry

    @functools.cached_property
    def frame(self) -> bytes:
        """The bytes before each record. At first this may ask the registry, which can be unavailable."""
        return own_frame(self._name, self._framing, self._topic, self._registry)

    def encode(self, record: dict[str, Any]) -> bytes:
        """The value of a message with this record. Fields that have a default may be left out."""
        out = io.BytesIO()
        out.write(self.frame)
        fastavro.schemaless_writer(out, parsed_schema(self._name), record, strict_allow_default=True)
        return json_of_avro(self._name, out.getvalue()) if self._framing == "json" else out.getvalue()

    def decode(self, payload: bytes) -> dict[str, Any]:
        """The record in what `encode` wrote. Times come back as datetimes."""
        if self._framing == "json":
            return record_of_json(self._name, payload)
        frame = frame_of(payload, self._framing)
        body = io.BytesIO(payload[len(frame) :])
        return fastavro.schemaless_reader(body, parsed_schema(self._name), None)  # type: ignore[return-value]


class Encoders:
    """Encodes the three outputs of one shard. A `version` is that of the shard's model."""

    def __init__(
        self,
        output: OutputSettings,
        registry: RegistrySettings,
        limits: LimitSettings,
        topics: TopicNames,
        shard: int = 0,
    ) -> None:
        self._predictions = Writer(prediction_schema(output), output.framing, topics.predictions, registry)
        self._dead_letters = Writer("dead_letter", output.framing, topics.dead_letters, registry)
        self._announcements = Writer("announcement", output.framing, topics.models, registry)
        self._largest_dead_letter = limits.max_dead_letter_bytes
        self._is_json = output.framing == "json"
        self._shard = shard

    def frames(self) -> list[bytes]:
        """Gets the three frames now, so that no other method needs the registry."""
        return [writer.frame for writer in (self._predictions, self._dead_letters, self._announcements)]

    def predictions(
        self, predictions: Predictions, task: Task, version: int
    ) -> tuple[list[bytes], list[bytes]]:
        """The keys and the values of the messages for a batch of predictions."""
        if self._is_json:
            return predictions.ids.tolist(), json_predictions(predictions, task, version, self._shard)
        values = encode_predictions(predictions, task, self._predictions.frame, version, self._shard)
        return predictions.ids.tolist(), values.tolist()

    def dead_letter(self, message: Message, reject: Reject, version: int) -> bytes:
        """The dead letter for a rejected message, truncated to `limits.max_dead_letter_bytes`."""
        key, value = message.key(), message.value()
        _, timestamp = message.timestamp()
        letter: dict[str, Any] = {
            "topic": message.topic(),
            "partition": message.partition(),
            "offset": message.offset(),
            "timestamp": timestamp if timestamp >= 0 else None,
            "reason": reject.reason.value,
            "detail": reject.detail,
            "key": key,
            "value": value,
            "headers": [{"name": name, "value": data} for name, data in headers_of([message])[0] or []],
            "key_length": len(key or b""),
            "value_length": len(value or b""),
            "value_sha256": hashlib.sha256(value or b"").hexdigest(),
            "model_version": version,
            "shard": self._shard,
        }
        whole = self._dead_letters.encode(letter)
        return whole if len(whole) <= self._largest_dead_letter else self._truncated(letter)

    def announcement(self, fields: dict[str, Any]) -> bytes:
        """The announcement of a checkpoint, from the fields of schemas/announcement.avsc but `shard`."""
        return self._announcements.encode({"shard": self._shard, **fields})

    def decode_prediction(self, payload: bytes) -> dict[str, Any]:
        """The fields of a value that `predictions` gave."""
        return self._predictions.decode(payload)

    def _truncated(self, letter: dict[str, Any]) -> bytes:
        """The key and the headers may each take an eighth of the room, and the value has the rest."""
        # JSON has bytes in base64, and may take six bytes for one of a header's name.
        eighth = self._largest_dead_letter // (48 if self._is_json else 8)
        headers = []
        room = eighth
        for header in letter["headers"]:
            size = len(header["name"].encode()) + len(header["value"] or b"") + _HEADER_OVERHEAD
            if size <= room:
                headers.append(header)
                room -= size
        key, value = letter["key"], letter["value"]
        letter = letter | {"truncated": True, "headers": headers, "key": key and key[:eighth], "value": b""}
        # The value's length takes up to four more bytes than an empty one's.
        room = self._largest_dead_letter - len(self._dead_letters.encode(letter)) - 4
        if self._is_json:
            room = max(room, 0) // 4 * 3
        return self._dead_letters.encode(letter | {"value": value and value[:room]})
