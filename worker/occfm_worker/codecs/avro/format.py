"""Avro as an implementation of `codecs.format.Schema`."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from occfm_worker.codecs.avro.aliases import follow_aliases
from occfm_worker.codecs.avro.defaults import apply_defaults, defaults_of
from occfm_worker.codecs.avro.schema_check import check_mapping
from occfm_worker.codecs.avro.writer_schema import WriterSchema, single_object_frame
from occfm_worker.codecs.format import BadSchema, BoundMapping, Defaults, Required, Schema
from occfm_worker.codecs.mapping import Mapping
from occfm_worker.codecs.registry import RegisteredSchema


class AvroSchema:
    """A writer's Avro schema. Its `parse` trusts the bytes, so the compiled reader must check them first."""

    def __init__(self, types: WriterSchema) -> None:
        self.types = types
        self.name = types.name

    @classmethod
    def from_file(cls, path: Path) -> "AvroSchema":
        """From an `.avsc` file, which may use the types of the files beside it. Raises `BadSchema`."""
        return cls(WriterSchema.from_file(path))

    @classmethod
    def from_registry(cls, registered: RegisteredSchema) -> "AvroSchema":
        """From the registry's text and those that it refers to. Raises `BadSchema`."""
        references = [_definition(reference) for reference in registered.references.values()]
        return cls(WriterSchema(_definition(registered), references, from_registry=True))

    def single_object_frame(self) -> bytes:
        """The frame of this schema's messages under `single-object` framing."""
        return single_object_frame(self.types.root)

    def defaults(self) -> Defaults:
        return defaults_of(self.types)

    def bind(
        self,
        mapping: Mapping,
        required: Required,
        versions: Callable[[], Iterable[Schema]],
        defaults: Defaults,
    ) -> BoundMapping:
        apply_defaults(self.types, defaults)

        def avro_versions() -> list[WriterSchema]:
            return [version.types for version in versions() if isinstance(version, AvroSchema)]

        return check_mapping(self.types, follow_aliases(mapping, self.types, avro_versions), required)

    def parse(self, body: bytes, typed: bool) -> Any:
        return self.types.read(body, typed)


def _definition(registered: RegisteredSchema) -> Any:
    if registered.type != "AVRO":
        raise BadSchema(f"it is {registered.type}, not Avro")
    try:
        return json.loads(registered.text)
    except (ValueError, RecursionError):
        raise BadSchema("it is not JSON") from None
