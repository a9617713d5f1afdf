"""Gives the records of an older schema the defaults of a newer one, as Avro's schema resolution says.

Defaults are kept as plain JSON values, so that the journal can hold them and a scorer can apply them.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from occfm.features.values import decimal_of
from occfm_worker.codecs.avro.writer_schema import Node, WriterSchema, logical_type, type_of
from occfm_worker.codecs.format import Defaults

_PYTHON_TYPES: dict[str, Any] = {
    "boolean": bool,
    **dict.fromkeys(("int", "long"), int),
    **dict.fromkeys(("float", "double"), int | float),
    **dict.fromkeys(("string", "enum", "bytes", "fixed"), str),
    **dict.fromkeys(("record", "map"), dict),
    "array": list,
}
_DEEPEST = 32


def defaults_of(schema: WriterSchema) -> Defaults:
    """The defaults that give some value. A field whose default is null or empty is as good as absent."""
    records: dict[str, list[Any]] = {}
    for record in schema.records():
        for field in record["fields"]:
            value = _default_of(schema, field, 0)
            if value is not None:
                records.setdefault(record["name"], []).append([field["name"], field["aliases"], value])
    paths = dict(_by_path(schema, schema.root, "", records, frozenset()))
    return {"records": records, "paths": paths} if records else {}


def apply_defaults(schema: WriterSchema, defaults: Defaults) -> None:
    """Gives each of the schema's records, as constants, the defaulted fields that it has under no name."""
    for record in schema.records():
        own_names = {field["name"] for field in record["fields"]}
        record["constants"] = {
            name: value
            for name, aliases, value in defaults.get("records", {}).get(record["name"], ())
            if own_names.isdisjoint([name, *aliases])
            and not any(name in field["aliases"] for field in record["fields"])
        }


def _by_path(
    schema: WriterSchema, node: Node, prefix: str, records: dict[str, list[Any]], outer: frozenset[str]
) -> Iterator[tuple[str, Any]]:
    """A path leads through arrays. It stops where a record's type cannot be told from the path alone."""
    branches = [branch for branch in schema.branches(node) if type_of(branch) in ("record", "array", "map")]
    if len(branches) != 1:
        return
    (branch,) = branches
    if type_of(branch) == "array":
        yield from _by_path(schema, branch["items"], prefix, records, outer)
    elif type_of(branch) == "record" and branch["name"] not in outer and len(outer) < _DEEPEST:
        for name, _, value in records.get(branch["name"], ()):
            yield prefix + name, value
        for field in branch["fields"]:
            inner = f"{prefix}{field['name']}."
            yield from _by_path(schema, field["type"], inner, records, outer | {branch["name"]})


def _default_of(schema: WriterSchema, field: Node, depth: int) -> Any:
    return _value_of(schema, field["type"], field.get("fallback"), depth)


def _value_of(schema: WriterSchema, node: Node, given: Any, depth: int) -> Any:
    """A default as the mapper would read it. None if it is null, empty, or not of the field's type."""
    fitting = (branch for branch in schema.branches(node) if _fits(given, type_of(branch)))
    branch = next(fitting, None)
    if branch is None or depth > _DEEPEST:
        return None
    match type_of(branch):
        case "array":
            items = [_value_of(schema, branch["items"], item, depth + 1) for item in given]
            return items or None
        case "map":
            return _given(
                (key, _value_of(schema, branch["values"], item, depth + 1)) for key, item in given.items()
            )
        case "record":
            filled = (
                {**field, "fallback": given.get(field["name"], field.get("fallback"))}
                for field in branch["fields"]
            )
            return _given((field["name"], _default_of(schema, field, depth + 1)) for field in filled)
        case "bytes" | "fixed":
            data = given.encode("latin-1", "replace")
            return (
                float(decimal_of(data, branch["scale"])) if logical_type(branch) == "decimal" else data.hex()
            )
        case "float" | "double":
            return float(given) if abs(given) < 1e308 else None
    return given


def _fits(given: Any, kind: str) -> bool:
    return isinstance(given, _PYTHON_TYPES.get(kind, ())) and isinstance(given, bool) == (kind == "boolean")


def _given(entries: Iterable[tuple[str, Any]]) -> dict[str, Any] | None:
    return {key: value for key, value in entries if value is not None} or None
