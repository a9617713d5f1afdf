"""A model's signature as the JSON Schema of a request's records."""

from collections.abc import Iterator
from typing import Any

from occfm.features.mapper import RecordMapper
from occfm.features.mapping import INDEX, FieldNames
from occfm.features.signature import Field, Kind

Schema = dict[str, Any]

_TYPES = {
    Kind.NUMBER: ["number"],
    Kind.CATEGORY: ["string", "integer"],
    Kind.BOOLEAN: ["boolean"],
    Kind.TIME: ["number", "string"],
    Kind.WORDS: ["string"],
    Kind.BOTH: ["number"],
    Kind.ANY: ["number", "string", "boolean"],
}


def record_schema(mapper: RecordMapper) -> Schema:
    """Each field at its path, in its plain spelling. `x-signature` also has those that have no path."""
    record: Schema = {"type": "object"}
    for path, field in _fields_by_path(mapper):
        parent = record
        for depth, name in enumerate(path[:-1], start=1):
            properties = parent.setdefault("properties", {})
            if path[:depth] == mapper.explode:
                parent = properties.setdefault(name, {"type": "array", "items": {"type": "object"}})["items"]
            else:
                # No type is given, since a signature does not tell a record from a list of records.
                parent = properties.setdefault(name, {})
        parent.setdefault("properties", {})[path[-1]] = _value_schema(field)
    return record | {"x-signature": mapper.signature.described()}


def _fields_by_path(mapper: RecordMapper) -> Iterator[tuple[FieldNames, Field]]:
    """The named fields that a request gives as they are, and not through a part or a second array."""
    mapped = {each.name: each for each in mapper.fields or () if each.name}
    for field in mapper.signature.named():
        if field.is_wildcard or field.name == mapper.position:
            continue
        if mapper.fields is None:
            yield tuple(field.name.split(".")), field
            continue
        source = mapped.get(field.group)
        if (
            source is None
            or source.part
            or len(source.paths) > 1
            or source.path in ((INDEX,), mapper.explode)
        ):
            continue
        within = field.name.removeprefix(source.name).split(".")[1:]
        yield (*source.path, *within), field


def _value_schema(field: Field) -> Schema:
    value: Schema = {"type": [*_TYPES[field.kind], "null"]}
    if field.is_list:
        value = {"type": [*value["type"], "array"], "items": value}
    return value | {"description": field.describe()}
