"""Gives a record the defaults of the fields that it lacks, as a topic's decoder does for an older schema."""

from collections.abc import Iterable, Mapping
from typing import Any

from occfm.features.mapping import FieldNames, MappedField
from occfm.features.signature import Signature


def mapped_defaults(signature: Signature, fields: Iterable[MappedField]) -> dict[FieldNames, Any]:
    """The defaults that can reach these fields, by path. An outer one comes before those within it."""
    read = [path for field in fields for path in field.paths]
    defaults = {
        tuple(path.split(".")): value
        for of_input in signature.defaults.values()
        for path, value in of_input.get("paths", {}).items()
    }
    return {
        path: defaults[path]
        for path in sorted(defaults, key=len)
        if any(path[: len(each)] == each[: len(path)] for each in read)
    }


def lacks(value: Any, path: FieldNames) -> bool:
    """Whether a record that the path leads to has no entry for its last name. None is an entry."""
    if isinstance(value, list | tuple):
        return any(lacks(item, path) for item in value)
    if not isinstance(value, Mapping):
        return False
    return path[0] not in value if len(path) == 1 else lacks(value.get(path[0]), path[1:])


def with_default(value: Any, path: FieldNames, default: Any) -> Any:
    """A copy that has the default wherever it `lacks` the path."""
    if not lacks(value, path):
        return value
    if isinstance(value, list | tuple):
        return [with_default(item, path, default) for item in value]
    inner = default if len(path) == 1 else with_default(value[path[0]], path[1:], default)
    return {**value, path[0]: inner}
