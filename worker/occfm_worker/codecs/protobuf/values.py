"""Turns a parsed Protobuf message into dictionaries, lists and single values.

The library's own `MessageToDict` is many times slower, and writes 64-bit integers as text.
"""

import datetime
import functools
import operator
from collections.abc import Callable, Container
from typing import Any

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message

from occfm.features.values import as_text, decimal_of
from occfm_worker.codecs.format import TypedRecord
from occfm_worker.codecs.record import too_deep
from occfm_worker.settings.messages import LimitSettings

_Convert = Callable[[Any, int], Any]
"""From a value and its depth."""

_WRAPPED = ("Double", "Float", "Int64", "UInt64", "Int32", "UInt32", "Bool", "String", "Bytes")
_WELL_KNOWN: dict[str, Callable[[Any], Any]] = {
    **{f"google.protobuf.{name}Value": operator.attrgetter("value") for name in _WRAPPED},
    **{f"google.protobuf.{name}": MessageToDict for name in ("Struct", "Value", "ListValue")},
    "google.protobuf.Timestamp": lambda time: time.ToDatetime(datetime.UTC),
    "google.protobuf.Duration": lambda span: span.seconds + span.nanos / 1e9,
    "google.type.Date": lambda day: (
        datetime.date(day.year, day.month, day.day) if day.day and day.year else None
    ),
    "confluent.type.Decimal": lambda number: decimal_of(number.value, number.scale),
}


class ValueReader:
    """Converts the messages of one schema. Of the top-level fields it takes only the `wanted`, if given.

    A field that cannot tell "not set" from its zero gives the zero. Any other that is not set gives None.
    """

    def __init__(self, limits: LimitSettings, wanted: Container[str] | None, *, typed: bool) -> None:
        self._limits = limits
        self._wanted = wanted
        self._typed = typed
        self._fields_of = functools.cache(self._fields)

    def record(self, message: Message, depth: int = 1) -> dict[str, Any]:
        """Raises `BadRecord` if it is nested too deeply, and ValueError for a time that cannot be."""
        if depth > self._limits.max_depth:
            raise too_deep(self._limits)
        record: dict[str, Any] = {}
        for name, has_presence, convert in self._fields_of(message.DESCRIPTOR, depth == 1):
            if has_presence and not message.HasField(name):
                record[name] = None
            elif convert is None:
                record[name] = getattr(message, name)
            else:
                record[name] = convert(getattr(message, name), depth + 1)
        return TypedRecord(message.DESCRIPTOR.full_name, record) if self._typed else record

    def _fields(self, message_type: Descriptor, is_top: bool) -> list[tuple[str, bool, _Convert | None]]:
        return [
            (field.name, field.has_presence, self._converter(field))
            for field in message_type.fields
            if not is_top or self._wanted is None or field.name in self._wanted
        ]

    def _converter(self, field: FieldDescriptor) -> _Convert | None:
        """None for a value that is plain already."""
        if is_map(field):
            of_value = self._of_single(field.message_type.fields_by_name["value"]) or (lambda value, _: value)
            # A map's order is not the same from one process to the next.
            return lambda entries, depth: {
                as_text(key): of_value(entries[key], depth + 1) for key in sorted(entries)
            }
        of_item = self._of_single(field)
        if not field.is_repeated:
            return of_item
        if of_item is None:
            return lambda items, _: list(items)
        return lambda items, depth: [of_item(item, depth + 1) for item in items]

    def _of_single(self, field: FieldDescriptor) -> _Convert | None:
        if field.enum_type:
            symbols = {value.number: value.name for value in reversed(field.enum_type.values)}
            return lambda number, _: symbols.get(number) or str(number)
        if not field.message_type:
            return None
        if well_known := _WELL_KNOWN.get(field.message_type.full_name):
            return lambda message, _: well_known(message)
        return self.record


def is_map(field: FieldDescriptor) -> bool:
    """Whether a field is a map, which Protobuf describes as a list of entries."""
    return bool(field.message_type and field.message_type.GetOptions().map_entry)


def absence(message_type: Descriptor, path: tuple[str, ...]) -> str | None:
    """None if a message of this type may have a value at the path. Otherwise what it has instead."""
    name, *rest = path
    field = message_type.fields_by_name.get(name)
    if field is None:
        return (
            f"{message_type.full_name} has the fields {', '.join(each.name for each in message_type.fields)}"
        )
    if is_map(field):
        field, rest = field.message_type.fields_by_name["value"], rest[1:]
    if not rest or (field.message_type and field.message_type.full_name in _WELL_KNOWN):
        return None
    return absence(field.message_type, tuple(rest)) if field.message_type else f"{name} is a single value"
