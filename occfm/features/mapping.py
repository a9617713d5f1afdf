"""A mapping says which fields of a record become features, and under what names."""

from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from occfm.features.signature import Kind
from occfm.features.timestamps import TimePart

FieldNames = tuple[str, ...]
"""A path, as the names of its steps."""
FieldEntry = str | Mapping[str, Any]
"""A path, or a table of `path` and its options, as in the settings."""

INDEX = "@index"
"""The path of an item's position in the array that is exploded."""
TIMESTAMP = "@timestamp"
"""The path of the time at which Kafka stamped a record."""
TYPE = "@type"
"""The path of a record's full name in its schema."""


class MappedField(NamedTuple):
    """A field that features are made of. The defaults stand for a whole record."""

    path: FieldNames = ()
    name: str = ""
    kind: Kind | None = None
    """What all the values within it are, if the mapping says. Otherwise the signature does."""
    pair_keys: tuple[str, ...] = ("name", "index", "key")
    """A record in an array is a pair if it has one of these fields, and `pair_value`."""
    pair_value: str = "value"
    keyed_by: FieldNames | None = None
    """A parallel array that holds the index or name of each value."""
    part: TimePart | None = None
    """The field is a timestamp, and the feature is this part of it."""
    zone: str = "UTC"
    dot_with: FieldNames | None = None
    """The field is a vector, and the feature is its dot product with the vector at this path."""

    @property
    def paths(self) -> list[FieldNames]:
        """All that it reads, with its own path first."""
        return [path for path in (self.path, self.keyed_by, self.dot_with) if path]

    @property
    def categorical(self) -> bool:
        """Whether its numbers are categories too."""
        return self.kind is Kind.CATEGORY


class Condition(NamedTuple):
    """One entry of `where`: the value at the path, read as text, must be one of these."""

    path: FieldNames
    values: tuple[str, ...]


_EVENT_SCHEMA_FIELDS: tuple[FieldEntry, ...] = (
    {"path": "values", "name": "", "keyed_by": "indices"},
    {"path": "numeric", "name": "", "kind": "number"},
    {"path": "categorical", "name": "", "kind": "category"},
    {"path": "tags", "name": "", "kind": "category"},
)


def mapped_fields(
    fields: Iterable[FieldEntry] = (), categorical: Iterable[FieldEntry] = (), position: str | None = None
) -> tuple[MappedField, ...]:
    """The fields of `[input.features]`. With both lists empty, those of schemas/event.avsc.

    The position is one more category, unless it lies in a field that is listed.
    """
    mapped = [field for entry in fields for field in _fields_of(entry, categorical=False)]
    mapped += [field for entry in categorical for field in _fields_of(entry, categorical=True)]
    mapped = mapped or list(mapped_fields(_EVENT_SCHEMA_FIELDS))
    if position and name_at(mapped, tuple(position.split("."))) is None:
        mapped += _fields_of(position, categorical=True)
    return tuple(mapped)


def name_at(fields: Iterable[MappedField], path: FieldNames) -> str | None:
    """The name that the value at a path has as a feature. None if no field holds it."""
    for field in fields:
        if not (field.part or field.keyed_by or field.dot_with) and path[: len(field.path)] == field.path:
            rest = path[len(field.path) :]
            return child_name(field.name, ".".join(rest)) if rest else field.name
    return None


def position_name(fields: Iterable[MappedField] | None, position: str | None) -> str | None:
    """The name of the feature that is an item's position: the one at `position`, or else `@index`."""
    if fields is None:
        return position
    return name_at(fields, tuple((position or INDEX).split(".")))


def is_of_item(path: FieldNames, explode: FieldNames) -> bool:
    """Whether each item of the exploded array has its own value at the path. With no array, none has."""
    return bool(explode) and (path[: len(explode)] == explode or path == (INDEX,))


def child_name(parent: str, child: object) -> str:
    """The name of a value that lies within another, such as `user.country`."""
    return f"{parent}.{child}" if parent else str(child)


def pair_key(names: Container[str], field: MappedField) -> str | None:
    """Which of a record's fields names it, if a record with these fields is a pair such as {name, value}."""
    if field.pair_value not in names:
        return None
    return next((key for key in field.pair_keys if key in names), None)


def _fields_of(entry: FieldEntry, categorical: bool) -> Iterator[MappedField]:
    """One field or, for a timestamp, one for each of its parts."""
    table = {"path": entry} if isinstance(entry, str) else entry
    options: dict[str, Any] = {key: value for key, value in table.items() if value is not None}
    if "dot" in options:
        first, second = options["dot"]
        name = options.get("name", f"dot({first},{second})")
        yield MappedField(tuple(first.split(".")), name, Kind.NUMBER, dot_with=tuple(second.split(".")))
        return
    kind = options.get("tokens") or ("category" if categorical else options.get("kind"))
    default = MappedField()
    field = MappedField(
        path=tuple(options["path"].split(".")),
        name=options.get("name", options["path"]),
        kind=Kind(kind) if kind else None,
        pair_keys=(options["key"],) if "key" in options else default.pair_keys,
        pair_value=options.get("value", default.pair_value),
        keyed_by=tuple(options["keyed_by"].split(".")) if "keyed_by" in options else None,
        zone=options.get("zone", default.zone),
    )
    if not options.get("parts"):
        yield field
    for part in options.get("parts", ()):
        yield field._replace(name=child_name(field.name, part), kind=Kind.CATEGORY, part=part)
