"""Which fields of a record become features, and under what names."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from occfm.features.timestamps import TimePart

FieldNames = tuple[str, ...]
FieldEntry = str | Mapping[str, Any]
"""A path, or a table of `path` and its options, as in the settings."""

INDEX = "@index"
"""The path of an item's position in the array that is exploded."""


class MappedField(NamedTuple):
    """A field that features are made of. The defaults stand for a whole record."""

    path: FieldNames = ()
    name: str = ""
    categorical: bool = False
    """Whether its numbers are categories too."""
    pair_keys: tuple[str, ...] = ("name", "index", "key")
    """A record in an array is a pair if it has one of these fields, and `pair_value`."""
    pair_value: str = "value"
    keyed_by: FieldNames | None = None
    """A parallel array that holds the index or name of each value."""
    part: TimePart | None = None
    """The field is a timestamp, and the feature is this part of it."""
    zone: str = "UTC"


_OWN_FIELDS: tuple[FieldEntry, ...] = (
    {"path": "values", "name": "", "keyed_by": "indices"},
    {"path": "numeric", "name": ""},
    {"path": "categorical", "name": ""},
    {"path": "tags", "name": ""},
)


def mapped_fields(
    fields: Iterable[FieldEntry] = (), categorical: Iterable[FieldEntry] = ()
) -> tuple[MappedField, ...]:
    """From the two lists of `[input.features]`, as plain data. With both empty, those of event.avsc."""
    listed = [*((entry, False) for entry in fields), *((entry, True) for entry in categorical)]
    listed = listed or [(entry, False) for entry in _OWN_FIELDS]
    return tuple(field for entry, is_categorical in listed for field in _mapped(entry, is_categorical))


def is_of_item(path: FieldNames, explode: FieldNames) -> bool:
    """Whether each item of the exploded array has its own value there. With no array, none has."""
    return bool(explode) and (path[: len(explode)] == explode or path == (INDEX,))


def child_name(parent: str, child: object) -> str:
    return f"{parent}.{child}" if parent else str(child)


def _mapped(entry: FieldEntry, categorical: bool) -> Iterator[MappedField]:
    table = {"path": entry} if isinstance(entry, str) else entry
    given: dict[str, Any] = {key: value for key, value in table.items() if value is not None}
    usual = MappedField()
    field = MappedField(
        path=tuple(given["path"].split(".")),
        name=given.get("name", given["path"]),
        categorical=categorical,
        pair_keys=(given["key"],) if "key" in given else usual.pair_keys,
        pair_value=given.get("value", usual.pair_value),
        keyed_by=tuple(given["keyed_by"].split(".")) if "keyed_by" in given else None,
        zone=given.get("zone", usual.zone),
    )
    if not given.get("parts"):
        yield field
    for part in given.get("parts", ()):
        yield field._replace(name=child_name(field.name, part), categorical=True, part=part)
