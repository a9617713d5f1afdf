"""Rewrites the other ways to spell a record into its plain form.

Those are Avro's JSON unions such as `{"double": 1.5}`, TensorFlow Serving's `{"b64": ...}`, and dotted names
such as `user.age` in place of nested ones. This is slow, so the mapper does it only where it has met a sign.
"""

import base64
import binascii
import contextlib
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from occfm.features.mapping import FieldNames, MappedField, child_name
from occfm.features.signature import Signature, prefixes_of

_BRANCHES: dict[str, type | tuple[type, ...]] = {
    **dict.fromkeys(("int", "long"), int),
    **dict.fromkeys(("float", "double"), (int, float)),
    **dict.fromkeys(("string", "bytes"), str),
    "boolean": bool,
    "array": list,
    "map": dict,
}
_FULL_TYPE_NAME = re.compile(r"([a-z_]\w*\.)+[A-Z]\w*")
_DEEPEST = 130


def union_value(key: str, value: Any) -> Any:
    """The value, if `{key: value}` is plainly a union in Avro's JSON. Otherwise None."""
    if isinstance(value, dict | str) and _FULL_TYPE_NAME.fullmatch(key):
        return value
    if not isinstance(value, _BRANCHES.get(key, ())):
        return None
    if key == "bytes":  # Avro's JSON has one character for each byte.
        return str(value).encode("latin-1", "replace")
    return value


@functools.lru_cache(1 << 12)
def may_wrap(key: Any) -> bool:
    """Whether a dictionary with this one key may stand for the value within it."""
    return isinstance(key, str) and (key in _BRANCHES or key == "b64" or key.rpartition(".")[2][:1].isupper())


class Respeller:
    """Knows a model's paths, by which it tells `{"long": 1}` as a union from a map with the key `long`."""

    def __init__(
        self, fields: Sequence[MappedField] | None, explode: FieldNames, signature: Signature
    ) -> None:
        self._explode = ".".join(explode)
        mapped = [".".join(path) for field in fields or () for path in field.paths]
        self._steps = {*mapped, *(prefix for path in mapped for prefix in prefixes_of(path))}
        """The paths of the mapping, and all that lead to them."""
        names = [field.name for field in signature]
        self._leaves = set(names if fields is None else _paths_of(fields, signature))
        self._parents = {prefix for path in (*self._leaves, *mapped) for prefix in prefixes_of(path)}

    def plain(self, record: Mapping[Any, Any]) -> dict[Any, Any]:
        """A copy of the record in its plain form."""
        return self._record(record, "", 0)

    def _value(self, value: Any, path: str, depth: int) -> Any:
        if depth > _DEEPEST:
            raise RecursionError
        if isinstance(value, list | tuple):
            return [self._value(item, path, depth + 1) for item in value]
        if not isinstance(value, Mapping):
            return value
        inner = self._wrapped(value, path) if len(value) == 1 else None
        return self._record(value, path, depth) if inner is None else self._value(inner, path, depth + 1)

    def _record(self, record: Mapping[Any, Any], path: str, depth: int) -> dict[Any, Any]:
        entries = dict(record)
        # Deeper down, a key with a dot can be that of a topic's map, where it is one step.
        for key in record if path in ("", self._explode) else ():
            entries = self._with_entry_nested(entries, key, path)
        plain = {key: self._value(value, child_name(path, key), depth + 1) for key, value in entries.items()}
        for key in plain.keys() - record.keys():
            if child_name(path, key) == self._explode:  # A table's row holds one item of the array.
                plain[key] = [plain[key]]
        return plain

    def _with_entry_nested(self, entries: dict[Any, Any], key: Any, path: str) -> dict[Any, Any]:
        """Moves the entry with a dotted key, such as `user.age`, to where the mapping looks for it."""
        head, dot, rest = key.partition(".") if isinstance(key, str) else (key, "", "")
        within = entries.get(head)
        if dot and self._holds_fields(child_name(path, head)) and isinstance(within, Mapping | None):
            inner = {**(within or {}), rest: entries.pop(key)}
            entries[head] = self._with_entry_nested(inner, rest, child_name(path, head))
        return entries

    def _wrapped(self, record: Mapping[Any, Any], path: str) -> Any:
        """What a dictionary of one entry stands for, or None if it stands for itself."""
        ((key, value),) = record.items()
        child = child_name(path, key)
        if not may_wrap(key) or child in self._leaves or child in self._parents or child in self._steps:
            return None
        if isinstance(value, Mapping):
            has_known_fields = any(self._is_known(child_name(path, name)) for name in value)
            return value if has_known_fields else union_value(key, value)
        if path in self._parents and not isinstance(value, list):
            return None
        if key == "b64" and isinstance(value, str):
            with contextlib.suppress(binascii.Error, ValueError):
                return base64.b64decode(value, validate=True)
        is_symbol = isinstance(value, str) and key[:1].isupper() and path in self._leaves
        return value if is_symbol else union_value(key, value)

    def _holds_fields(self, path: str) -> bool:
        """A map's key may have a dot in it, and then leads into no field that is a single value."""
        return path in self._steps and (path in self._parents or path not in self._leaves)

    def _is_known(self, path: str) -> bool:
        return path in self._leaves or path in self._parents or path in self._steps


def _paths_of(fields: Sequence[MappedField], signature: Signature) -> list[str]:
    """Where the signature's fields lie in a record."""
    paths: dict[str, list[str]] = {}
    for field in fields:
        paths.setdefault(field.name, []).append(".".join(field.path))
    return [
        f"{path}.{rest}" if (rest := field.name.removeprefix(field.group).removeprefix(".")) else path
        for field in signature
        for path in paths.get(field.group, ())
    ]
