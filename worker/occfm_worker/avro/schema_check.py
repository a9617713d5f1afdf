"""Whether a mapping's paths lead to suitable fields of a writer's schema."""

from dataclasses import dataclass, replace

from occfm.features.mapping import FieldNames
from occfm_worker.avro.mapping import Mapping
from occfm_worker.avro.rejects import BadRecord, Reason
from occfm_worker.avro.writer_schema import Node, WriterSchema, kind_of, logical_type
from occfm_worker.settings.avro import TimeUnit

_NUMBERS = ("int", "long", "float", "double", "decimal")
_TEXTS = ("string", "enum", "int", "long", "bytes", "fixed")
_UNITS: dict[str, TimeUnit] = {"millis": "ms", "micros": "us", "nanos": "ns"}


@dataclass(frozen=True)
class Fit:
    schema: WriterSchema
    mapping: Mapping
    missing: dict[str, str]
    """A message for each path that this schema lacks but can do without, as an older version may."""


class _NoField(Exception):
    pass


def fit(
    schema: WriterSchema, mapping: Mapping, needs_features: bool = False, needs_label: bool = False
) -> Fit:
    """Raises `BadRecord` if no record of this schema could be used."""
    section = mapping.section
    if needs_features and not mapping.sources:
        raise _misfit(f"{section}.fields must list the features; {_offer(schema.name, _top(schema))}")
    if needs_label and mapping.label is None:
        raise _misfit(f"{section}.label must give the label's path; {_offer(schema.name, _top(schema))}")

    labels = (*_TEXTS, "boolean", "decimal") if mapping.positive else (*_NUMBERS, "boolean")
    try:
        _role(schema, mapping, "id", (*_TEXTS, "decimal"))
        _role(schema, mapping, "label", labels)
        for node in _role(schema, mapping, "time", (*_NUMBERS, "string")):
            if "timestamp-" in logical_type(node):
                unit = _UNITS.get(logical_type(node).rpartition("-")[2], mapping.time_unit)
                mapping = replace(mapping, time_unit=unit)
    except _NoField as error:
        raise _misfit(str(error)) from None

    missing = _missing_features(schema, mapping)
    if mapping.sources and all(".".join(source.path) in missing for source in mapping.sources):
        raise _misfit(next(iter(missing.values())))
    for role in ("weight", "incumbent"):
        try:
            _role(schema, mapping, role, _NUMBERS)
        except _NoField as error:
            missing[".".join(getattr(mapping, role))] = str(error)
    return Fit(schema, mapping, missing)


def _role(schema: WriterSchema, mapping: Mapping, role: str, kinds: tuple[str, ...]) -> list[Node]:
    path = getattr(mapping, role)
    return [] if path is None else _suitable(schema, f"{mapping.section}.{role}", path, kinds)


def _missing_features(schema: WriterSchema, mapping: Mapping) -> dict[str, str]:
    missing = {}
    for source in mapping.sources:
        setting = f"{mapping.section}.{'categorical' if source.categorical else 'fields'}"
        try:
            if source.keyed_by is None:
                _nodes_at(schema, setting, source.path, through_arrays=True)
            else:
                _suitable(schema, setting, source.path, ("array",))
                _suitable(schema, setting, source.keyed_by, ("array",))
        except _NoField as error:
            missing[".".join(source.path)] = str(error)
    return missing


def _suitable(schema: WriterSchema, setting: str, path: FieldNames, kinds: tuple[str, ...]) -> list[Node]:
    nodes = _nodes_at(schema, setting, path, through_arrays=False)
    found = [_type_name(node) for node in nodes]
    if not set(found) & set(kinds):
        message = f"{setting}: {'.'.join(path) or 'the key'} is of type {' or '.join(found)}"
        if setting.endswith(".label") and {"string", "enum"} & set(found):
            raise _misfit(
                f"{message}, so {setting.removesuffix('label')}positive must list the values that mean 1"
            )
        if "record" in found:
            raise _misfit(f"{message}; {_offer('it', nodes)}")
        raise _misfit(f"{message}, but must be {' or '.join(kinds)}")
    return nodes


def _nodes_at(schema: WriterSchema, setting: str, path: FieldNames, through_arrays: bool) -> list[Node]:
    nodes = _top(schema)
    for depth, name in enumerate(path):
        while through_arrays and "array" in map(kind_of, nodes):
            parts = (node["items"] if kind_of(node) == "array" else node for node in nodes)
            nodes = [branch for part in parts for branch in schema.branches(part)]
        children = [node["values"] for node in nodes if kind_of(node) == "map"]
        children += [field["type"] for field in _fields(nodes) if field["name"] == name]
        if not children:
            offer = _offer(".".join(path[:depth]) or schema.name, nodes)
            raise _NoField(f"{setting}: the schema has no field {'.'.join(path)}; {offer}")
        nodes = [branch for child in children for branch in schema.branches(child)]
    return nodes


def _top(schema: WriterSchema) -> list[Node]:
    return schema.branches(schema.root)


def _fields(nodes: list[Node]) -> list[Node]:
    return [field for node in nodes if kind_of(node) == "record" for field in node["fields"]]


def _type_name(node: Node) -> str:
    meaning = logical_type(node).removeprefix("big-")
    return meaning if meaning in ("decimal", "date", "time-millis", "time-micros") else kind_of(node)


def _offer(owner: str, nodes: list[Node]) -> str:
    if names := dict.fromkeys(field["name"] for field in _fields(nodes)):
        return f"{owner} has the fields {', '.join(names)}"
    return f"{owner} is of type {' or '.join(map(_type_name, nodes))}"


def _misfit(message: str) -> BadRecord:
    return BadRecord(Reason.MAPPING, message)
