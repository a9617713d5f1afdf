"""Batches of messages from the features topic or the labels topic, as columns."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Generic

from confluent_kafka import Message

from occfm.solvers.learner import Task
from occfm_worker.avro.aliases import respelt
from occfm_worker.avro.framing import Catalog
from occfm_worker.avro.key_ids import AvroKeys, IntegerKeys, TextKeys
from occfm_worker.avro.mapping import LabelMode, event_mapping, key_mapping, label_mapping, sources_of
from occfm_worker.avro.reader import Decoded, KeyIds, R, Reader
from occfm_worker.avro.record import LATEST_MS, Record
from occfm_worker.avro.rejects import BadRecord
from occfm_worker.avro.schema_check import Fit, fit
from occfm_worker.avro.schemas import schema_path
from occfm_worker.avro.writer_schema import WriterSchema
from occfm_worker.engine.records import Events, Fields, Labels
from occfm_worker.errors import UsageError
from occfm_worker.settings.avro import InputSettings, LimitSettings, RegistrySettings, TopicInput

__all__ = ["Decoded", "Decoder", "event_decoder", "label_decoder"]


class Decoder(Generic[R]):
    """What a message becomes depends on its bytes, the settings and `latest_ms`, never on other messages.

    Both `decode` and `describe` may raise `RegistryUnavailable`, and can then be called again.
    Each thread needs its own decoder.
    """

    def __init__(self, reader: Reader, shaped: Callable[[Events], R]) -> None:
        self._reader = reader
        self._shaped: Callable[[Events], R] = shaped

    def decode(self, messages: Sequence[Message], latest_ms: int) -> Decoded[R]:
        """Messages of one topic, from any partitions. A time past `latest_ms` is a reject."""
        decoded = self._reader.decode(messages, latest_ms)
        events = decoded.records

        def names(row: int) -> dict[int, str]:
            return self.names(messages[decoded.accepted[row]])

        if events.fields:
            events = replace(events, fields=Fields.of(events.fields.bounds, events.fields.tags, names))
        return Decoded(self._shaped(events), decoded.accepted, decoded.rejects, decoded.skipped)

    def describe(self, message: Message, latest_ms: int = LATEST_MS) -> Record:
        """One record with its features named. Raises `BadRecord` where `decode` would reject."""
        return self._reader.describe(message, latest_ms)

    def names(self, message: Message) -> dict[int, str]:
        """By key, the names of the features in all of a message's records."""
        return {key: name for key, name, _ in self.describe(message).features}

    def misfits(self) -> list[str]:
        """A message for each mapped path that is in none of the schemas met so far."""
        return self._reader.misfits()

    @property
    def by_fastavro(self) -> int:
        """How many sound records took the slow path."""
        return self._reader.by_fastavro


def event_decoder(
    topic: str,
    settings: InputSettings,
    registry: RegistrySettings,
    limits: LimitSettings,
    task: Task,
    mode: LabelMode,
    copy: Sequence[str] = (),
) -> Decoder[Events]:
    own, section = settings.features, "input.features"

    def fitted(schema: WriterSchema) -> Fit:
        mapping = respelt(event_mapping(own, task, mode, schema.name), schema, catalog.versions)
        return fit(schema, mapping, needs_features=True, needs_label=mode == "inline")

    catalog = Catalog(
        topic, own.framing, own.schema_file or [schema_path("event")], registry, f"{section}.schema_file"
    )
    parallel_arrays = sum(source.keyed_by is not None for source in sources_of(own))
    reader = Reader(catalog, fitted, limits, _key_ids(topic, section, own, registry, limits), parallel_arrays)
    return Decoder(_with_files_planned(reader, catalog, topic), lambda events: events)


def label_decoder(
    topic: str,
    settings: InputSettings,
    registry: RegistrySettings,
    limits: LimitSettings,
    task: Task,
    mode: LabelMode,
) -> Decoder[Labels]:
    own, section = settings.labels, "input.labels"

    def fitted(schema: WriterSchema) -> Fit:
        mapping = respelt(label_mapping(own, task, mode, schema.name), schema, catalog.versions)
        return fit(schema, mapping, needs_label=mode == "explicit")

    catalog = Catalog(
        topic, own.framing, own.schema_file or [schema_path("label")], registry, f"{section}.schema_file"
    )
    reader = Reader(catalog, fitted, limits, _key_ids(topic, section, own, registry, limits))
    return Decoder(_with_files_planned(reader, catalog, topic), _as_labels)


def _as_labels(records: Events) -> Labels:
    return Labels(records.ids, records.time_ms, records.label, records.weight)


def _key_ids(
    topic: str, section: str, own: TopicInput, registry: RegistrySettings, limits: LimitSettings
) -> KeyIds:
    if own.key_format != "avro":
        return TextKeys() if own.key_format == "text" else IntegerKeys()
    catalog = Catalog(
        topic, own.framing, own.key_schema_file, registry, f"{section}.key_schema_file", of_keys=True
    )

    def fitted(schema: WriterSchema) -> Fit:
        return fit(schema, respelt(key_mapping(section, own), schema, catalog.versions))

    reader = Reader(catalog, fitted, limits, TextKeys())
    return AvroKeys(_with_files_planned(reader, catalog, topic))


def _with_files_planned(reader: Reader, catalog: Catalog, topic: str) -> Reader:
    """Schemas from files are all known at the start, so a mapping that does not fit them stops it."""
    try:
        for frame in catalog.local:
            reader.learn(frame)
    except BadRecord as fault:
        raise UsageError(f"{fault.detail} (topic {topic})") from None
    if misfits := reader.misfits():
        raise UsageError(f"{misfits[0]} (topic {topic})")
    return reader
