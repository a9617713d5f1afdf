"""The one place where decoders are built, and so the one place that names the formats."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from occfm.features.signature import Signature
from occfm_worker.codecs.avro.compiled.reader import CompiledReader
from occfm_worker.codecs.avro.format import AvroSchema
from occfm_worker.codecs.avro.schemas import schema_path
from occfm_worker.codecs.batches import AnyFormatReader
from occfm_worker.codecs.catalog import Catalog, FileSchemas, Formats, RegistrySchemas, SchemaSource
from occfm_worker.codecs.decoder import Decoder, DecodingSettings, R, Reading
from occfm_worker.codecs.format import BadSchema, Defaults, FastPath, Required, Schema
from occfm_worker.codecs.json.format import JsonSchema
from occfm_worker.codecs.key_ids import DecodedKeys, IntegerKeys, KeyIds, TextKeys
from occfm_worker.codecs.lists import ListReader
from occfm_worker.codecs.mapping import (
    OWN_EVENT,
    OWN_LABEL,
    Mapping,
    event_mapping,
    header_conditions,
    key_mappings,
    label_mapping,
)
from occfm_worker.codecs.registry import Registry
from occfm_worker.codecs.rejects import BadRecord
from occfm_worker.codecs.topic_decoder import MessageFilter, TopicDecoder
from occfm_worker.engine.records import Events, Labels
from occfm_worker.errors import UsageError
from occfm_worker.settings.input import TopicInput
from occfm_worker.settings.kafka import InputRole
from occfm_worker.settings.messages import LimitSettings
from occfm_worker.settings.registry import RegistrySettings
from occfm_worker.settings.root import Settings

if TYPE_CHECKING:
    from occfm_worker.codecs.protobuf.format import ProtobufSchema


def new_decoder(
    settings: Settings,
    role: InputRole,
    topic: str,
    reading: Reading | None = None,
    *,
    journaled: DecodingSettings | None = None,
    with_copies: bool = False,
) -> Decoder[Any]:
    """A decoder that gives `Events` for the role `features`, and `Labels` for the role `labels`.

    `journaled` are the settings of an earlier step, if messages are to be read as they were then. With
    `with_copies`, events carry the fields of `output.copy`. With no `reading`, it is for a new model.

    Raises `UsageError` if a schema file is wrong, or if the mapping fits no version of the topic's schema,
    and `RegistryUnavailable`.
    """
    decoding = journaled or settings
    task, mode = decoding.task, decoding.labels.mode
    reading = reading or Reading(Signature())
    topic_input = getattr(decoding.input, role)
    builder = _Builder(role, topic, topic_input, settings.registry, decoding.limits, reading)
    if role == "labels":
        mapping_for = functools.partial(label_mapping, decoding.input.labels, task, mode)
        required = Required(label=mode == "explicit")
        return builder.decoder(mapping_for, required, schema_path("label"), _as_labels)
    copy = settings.output.copy if with_copies else ()

    def event_mapping_for(schema_name: str) -> Mapping:
        mapping = event_mapping(decoding.input.features, task, mode, schema_name, copy)
        return replace(mapping, signature=reading.signature, knows=reading.knows)

    required = Required(features=True, label=mode == "inline")
    lists = ListReader(decoding.input.features)
    return builder.decoder(event_mapping_for, required, schema_path("event"), _as_events, lists)


def _registry_formats(limits: LimitSettings) -> Formats:
    return {
        "AVRO": AvroSchema.from_registry,
        "JSON": lambda registered: JsonSchema.from_registry(registered, limits),
        "PROTOBUF": lambda registered: _protobuf().from_registry(registered, limits),
    }


def _protobuf() -> "type[ProtobufSchema]":
    """A missing extra stops the worker, or else every message would become a dead letter."""
    try:
        from occfm_worker.codecs.protobuf.format import ProtobufSchema
    except ImportError:
        raise UsageError("reading Protobuf needs the extra occfm[protobuf]") from None
    return ProtobufSchema


def _as_events(events: Events) -> Events:
    return events


def _as_labels(events: Events) -> Labels:
    return Labels(events.ids, events.time_ms, events.label, events.weight)


@dataclass(frozen=True)
class _Builder:
    """Builds the decoder of one topic's values, and those of its keys."""

    role: InputRole
    topic: str
    input: TopicInput
    registry: RegistrySettings
    limits: LimitSettings
    reading: Reading

    def decoder(
        self,
        mapping_for: Callable[[str], Mapping],
        required: Required,
        default_file: Path,
        shape: Callable[[Events], R],
        lists: ListReader | None = None,
    ) -> Decoder[R]:
        # Our own event schema has a default for every path, so no other schema's mapping is larger.
        fullest = mapping_for(OWN_EVENT)
        files = self.input.schema_file or [default_file]
        source = self._source("value", files, f"{fullest.section}.schema_file")
        key_ids = [self._key_ids(mapping) for mapping in key_mappings(fullest.section, self.input)]
        fast_path = AnyFormatReader(CompiledReader(fullest, self.limits, key_ids), self.limits, key_ids)
        defaults = functools.partial(self._defaults, source)
        catalog = self._catalog(source, mapping_for, required, fast_path, defaults)
        is_registered = isinstance(source, RegistrySchemas)
        if self.reading.follows_schemas and is_registered and source.defaults() is not None:
            defaults()
            if misfits := catalog.misfits_of_versions(source.versions()):
                raise UsageError(f"{misfits[0]} (in every version of the schema of topic {self.topic})")
        # A tombstone has no value at any path, so it cannot meet a condition on one.
        message_filter = MessageFilter(header_conditions(self.input), skips_tombstones=bool(fullest.where))
        return TopicDecoder(
            catalog,
            fullest,
            self.limits,
            shape,
            message_filter=message_filter,
            key_ids=key_ids,
            signature=self.reading.signature,
            turns=self.reading.turns,
            lists=lists,
        )

    def _defaults(self, source: SchemaSource) -> Defaults:
        """A new schema in the topic may be a new version, so the source is asked again for each."""
        signature = self.reading.signature
        key = f"{self.role} {self.topic}"
        newest = source.defaults() if self.reading.follows_schemas else None
        if newest is not None:
            if self.role == "labels":  # A scorer applies these paths to its records.
                newest.pop("paths", None)
            signature.set_defaults(key, newest)
        return dict(signature.defaults.get(key, {}))

    def _key_ids(self, mapping: Mapping) -> KeyIds:
        if self.input.key_format == "text":
            return TextKeys()
        if self.input.key_format == "integer":
            return IntegerKeys()
        source = self._source("key", self.input.key_schema_file, f"{mapping.section}.key_schema_file")
        catalog = self._catalog(source, lambda _: mapping, Required(), CompiledReader(mapping, self.limits))
        return DecodedKeys(TopicDecoder(catalog, mapping, self.limits, _as_events, of_keys=True))

    def _source(self, part: str, files: Sequence[Path], setting: str) -> FileSchemas | RegistrySchemas:
        """The schemas of the topic's "value" or "key". `setting` names the files, for error messages."""
        if self.input.framing == "confluent":
            return RegistrySchemas(
                Registry(self.registry), f"{self.topic}-{part}", _registry_formats(self.limits)
            )
        if self.input.framing == "json":
            return FileSchemas({b"": JsonSchema(self._name_of_json(), self.limits)}, setting)
        by_frame: dict[bytes, Schema] = {}
        for path in files:
            try:
                frame, schema = self._schema_in(path)
            except BadSchema as error:
                raise UsageError(f"{setting}: {path}: {error}") from None
            by_frame[frame] = schema
        return FileSchemas(by_frame, setting)

    def _schema_in(self, path: Path) -> tuple[bytes, Schema]:
        """A file's schema, after the frame of its messages."""
        if self.input.framing == "protobuf":
            return b"", _protobuf().from_file(path, self.input.message_type, self.limits)
        schema = AvroSchema.from_file(path)
        return b"" if self.input.framing == "raw" else schema.single_object_frame(), schema

    def _name_of_json(self) -> str:
        """With no path set, JSON is taken to have the fields of our own schema."""
        if self.input.model_dump(exclude_defaults=True).keys() - {"framing"}:
            return "the record"
        return OWN_LABEL if self.role == "labels" else OWN_EVENT

    def _catalog(
        self,
        source: FileSchemas | RegistrySchemas,
        mapping_for: Callable[[str], Mapping],
        required: Required,
        fast_path: FastPath,
        defaults: Callable[[], Defaults] = dict,
    ) -> Catalog:
        """Schemas from files are all known at the start, so a mapping that does not fit them stops it."""
        catalog = Catalog(self.input.framing, source, mapping_for, required, fast_path, defaults)
        if isinstance(source, FileSchemas):
            try:
                for frame in source.by_frame:
                    catalog.add(frame)
            except BadRecord as fault:
                raise UsageError(f"{fault.detail} (topic {self.topic})") from None
            if misfits := catalog.misfits():
                raise UsageError(f"{misfits[0]} (topic {self.topic})")
        return catalog
