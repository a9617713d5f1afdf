"""Which fields of a record become features, and under what names."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

FieldNames = tuple[str, ...]
FieldEntry = str | Mapping[str, Any]
"""A path, or a table of `path` and any of `name`, `key`, `value` and `keyed_by`, as in the settings."""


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
    listed = [*(_mapped(entry, False) for entry in fields), *(_mapped(entry, True) for entry in categorical)]
    return tuple(listed or (_mapped(entry, False) for entry in _OWN_FIELDS))


def _mapped(entry: FieldEntry, categorical: bool) -> MappedField:
    given = {"path": entry} if isinstance(entry, str) else {k: v for k, v in entry.items() if v is not None}
    usual = MappedField()
    return MappedField(
        path=tuple(given["path"].split(".")),
        name=given.get("name", given["path"]),
        categorical=categorical,
        pair_keys=(given["key"],) if "key" in given else usual.pair_keys,
        pair_value=given.get("value", usual.pair_value),
        keyed_by=tuple(given["keyed_by"].split(".")) if "keyed_by" in given else None,
    )
