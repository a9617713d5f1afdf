"""Protobuf as an implementation of `codecs.format.Schema`."""

import io
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import fastavro
from google.protobuf.descriptor import Descriptor, FileDescriptor
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from occfm.features.mapping import FieldNames
from occfm_worker.codecs.format import BadSchema, BoundMapping, Defaults, Required, Schema
from occfm_worker.codecs.mapping import Mapping
from occfm_worker.codecs.path_check import check_paths
from occfm_worker.codecs.protobuf.descriptors import messages_in, messages_in_set, registered_file
from occfm_worker.codecs.protobuf.values import ValueReader, absence
from occfm_worker.codecs.registry import RegisteredSchema
from occfm_worker.codecs.rejects import BadRecord, Reason
from occfm_worker.settings.messages import LimitSettings

_DEEPEST_TYPE = 100


class ProtobufSchema:
    """The message types that a topic's bodies may have. With a `file`, each body begins by naming one."""

    def __init__(
        self, types: Sequence[Descriptor], limits: LimitSettings, file: FileDescriptor | None
    ) -> None:
        if not types:
            raise BadSchema("it defines no message")
        self.name = types[0].full_name
        self._types = types
        self._limits = limits
        self._first_class: type[Message] = GetMessageClass(types[0])
        self._top_level: list[Descriptor] | None = None
        if file:
            in_order = FileDescriptorProto.FromString(file.serialized_pb).message_type
            self._top_level = [file.message_types_by_name[message.name] for message in in_order]
        self._typed_reader = ValueReader(limits, None, typed=True)
        self._reader = ValueReader(limits, None, typed=False)

    @classmethod
    def from_registry(cls, registered: RegisteredSchema, limits: LimitSettings) -> "ProtobufSchema":
        """From a registry's `.proto` file and those that it refers to. Raises `BadSchema`."""
        file = registered_file(registered)
        return cls(list(messages_in(file)), limits, file)

    @classmethod
    def from_file(cls, path: Path, name: str | None, limits: LimitSettings) -> "ProtobufSchema":
        """From a descriptor set. `name` may be left out if it has one type that no other holds."""
        types = messages_in_set(path)
        held = {field.message_type.full_name for each in types for field in each.fields if field.message_type}
        if name:
            chosen = [each for each in types if name in (each.full_name, each.name)]
        else:
            chosen = [each for each in types if each.full_name not in held]
        if len(chosen) != 1:
            raise BadSchema(f"set message_type to one of {', '.join(each.full_name for each in types)}")
        return cls(chosen, limits, None)

    def defaults(self) -> Defaults:
        return {}

    def bind(
        self,
        mapping: Mapping,
        required: Required,
        versions: Callable[[], Iterable[Schema]],
        defaults: Defaults,
    ) -> BoundMapping:
        self._reader = ValueReader(self._limits, {path[0] for path in mapping.paths}, typed=False)
        return check_paths(mapping, required, self._absence)

    def parse(self, body: bytes, typed: bool) -> Any:
        message_class, start = self._class_of(body)
        try:
            message = message_class.FromString(body[start:])
        except DecodeError:
            raise BadRecord(
                Reason.MALFORMED, f"the bytes are no {message_class.DESCRIPTOR.full_name}"
            ) from None
        try:
            return (self._typed_reader if typed else self._reader).record(message)
        except BadRecord:
            raise
        except (ValueError, OverflowError):
            raise BadRecord(
                Reason.BAD_FEATURE, "a date, a time or a Struct's number is out of range"
            ) from None

    def _class_of(self, body: bytes) -> tuple[type[Message], int]:
        """Reads the message indexes: their count, and the type's place at each level of the file."""
        if self._top_level is None:
            return self._first_class, 0
        if body.startswith(b"\0"):
            return self._first_class, 1
        source = io.BytesIO(body)
        choices: Sequence[Descriptor] = self._top_level
        try:
            count = _zigzag(source)
            if not 0 < count < _DEEPEST_TYPE:
                raise IndexError
            for _ in range(count):
                chosen = choices[_zigzag(source)]
                choices = chosen.nested_types
        except (EOFError, IndexError, OverflowError):
            raise BadRecord(Reason.FRAMING, "the message indexes name no type of the schema") from None
        return GetMessageClass(chosen), source.tell()

    def _absence(self, path: FieldNames) -> str | None:
        clauses = [absence(each, path) for each in self._types]
        return clauses[0] if all(clauses) else None


def _zigzag(source: io.BytesIO) -> int:
    """Confluent writes these integers as Avro does."""
    number: Any = fastavro.schemaless_reader(source, "long", None)
    if number < 0:
        raise IndexError
    return int(number)
