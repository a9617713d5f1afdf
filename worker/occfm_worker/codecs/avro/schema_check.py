"""Checks that a mapping's paths lead to suitable fields of a writer's schema, or says what is there."""

from collections.abc import Container, Iterator
from dataclasses import dataclass, replace

from occfm.features.id_names import names_id
from occfm.features.mapping import INDEX, Condition, FieldNames, MappedField, child_name
from occfm.features.signature import Kind
from occfm_worker.codecs.avro.writer_schema import (
    Node,
    WriterSchema,
    fields_of,
    full_name,
    logical_type,
    type_of,
)
from occfm_worker.codecs.format import BoundMapping, Required
from occfm_worker.codecs.mapping import Mapping, is_in_key
from occfm_worker.codecs.rejects import BadRecord, Reason
from occfm_worker.settings.input import TIMESTAMP, TYPE, TimeUnit

_NUMBERS = ("int", "long", "float", "double", "decimal")
_TEXTS = ("string", "enum", "int", "long", "bytes", "fixed")
_SINGLE_VALUES = (*_TEXTS, "boolean", "float", "double", "decimal", "date", "time-millis", "time-micros")
_TIMES = (*_NUMBERS, "string")
_OPTIONAL_COLUMNS = {
    "weight": _NUMBERS,
    "incumbent": _NUMBERS,
    "propensity": _NUMBERS,
    "position": _SINGLE_VALUES,
    "group": (*_TEXTS, "decimal"),
}
_SORTS = {
    **dict.fromkeys(_NUMBERS, "number"),
    **dict.fromkeys(("string", "enum"), "text"),
    **dict.fromkeys(("bytes", "fixed"), "bytes"),
    "boolean": "boolean",
    "array": "array",
}
_DEEPEST_MIXED = 6
"""Named types can repeat within each other, so the names in a schema may grow exponentially with depth."""
_UNITS: dict[str, TimeUnit] = {"millis": "ms", "micros": "us", "nanos": "ns"}


class _Misfit(Exception):
    """A path does not lead to a field of a suitable type."""


class _NoField(_Misfit):
    """A path leads to no field at all."""


def check_mapping(schema: WriterSchema, mapping: Mapping, required: Required) -> BoundMapping:
    """Binds a mapping to a schema. Raises `BadRecord` if all of its records would be dead letters."""
    checker = _Checker(schema, mapping)
    try:
        for condition in mapping.where:
            checker.require_possible(condition)
    except _Misfit as error:
        return BoundMapping(mapping, excluded=str(error))
    try:
        return checker.bind(required)
    except _Misfit as error:
        if mapping.is_filtered:  # The schema may be that of another event type, which `where` leaves out.
            return BoundMapping(mapping, fault=str(error))
        raise BadRecord(Reason.MAPPING, str(error)) from None


@dataclass(frozen=True)
class _Checker:
    """Follows a mapping's paths through a schema. Its methods raise `_Misfit`."""

    schema: WriterSchema
    mapping: Mapping

    def require_possible(self, condition: Condition) -> None:
        """Requires that some record of the schema could meet a condition of `where`."""
        setting = self._setting("where")
        nodes = self._require(setting, condition.path, _SINGLE_VALUES)
        nodes = [node for node in nodes if type_of(node) != "null"]
        if all(type_of(node) == "enum" for node in nodes):
            symbols = [symbol for node in nodes for symbol in node["symbols"]]
            if not set(symbols) & set(condition.values):
                raise _Misfit(
                    f"{setting}: {'.'.join(condition.path)} is never {' or '.join(condition.values)}; "
                    f"it can be {', '.join(symbols)}"
                )

    def bind(self, required: Required) -> BoundMapping:
        """A record needs its id, label and time, and some feature. It can do without the other fields."""
        mapping = self.mapping
        self._require_settings(required)
        if mapping.explode:
            unexploded = _Checker(self.schema, replace(mapping, explode=()))
            unexploded._require(self._setting("explode"), mapping.explode, ("array",))
        for path in mapping.id:
            if not is_in_key(path):
                self._require(self._setting("id"), path, (*_TEXTS, "decimal"))
        label_types = (*_TEXTS, "boolean", "decimal") if mapping.positive else (*_NUMBERS, "boolean")
        self._require_column("label", label_types)
        time_unit = self._time_unit()

        missing = self._missing_features()
        if mapping.sources and all(".".join(source.path) in missing for source in mapping.sources):
            raise _Misfit(next(iter(missing.values())))
        for column, types in _OPTIONAL_COLUMNS.items():
            try:
                self._require_column(column, types)
            except _NoField as error:
                missing[".".join(getattr(mapping, column))] = str(error)
        copies = []
        for copy in mapping.copy:
            try:
                self._require("output.copy", copy.path, _SINGLE_VALUES)
                copies.append(copy)
            except _Misfit as error:
                missing.setdefault(copy.name, str(error))
        kinds = dict.fromkeys(self._mixed_names(missing), Kind.ANY) | dict(mapping.kinds)
        return BoundMapping(replace(mapping, time_unit=time_unit, copy=tuple(copies), kinds=kinds), missing)

    def _mixed_names(self, missing: Container[str]) -> Iterator[str]:
        """The features whose schema allows values of several kinds, such as a union of a number and text."""
        for source in self.mapping.sources:
            if not (source.kind or source.keyed_by or ".".join(source.path) in missing):
                nodes = self._nodes_at("", source.path, is_feature=True)
                yield from self._mixed_within(source.name, nodes, frozenset())

    def _mixed_within(self, name: str, nodes: list[Node], outer: frozenset[str]) -> Iterator[str]:
        sorts = {_SORTS.get(_type_name(node), "other") for node in nodes if type_of(node) != "null"}
        if len(sorts) > 1 and not (sorts == {"number", "text"} and names_id(name)):
            yield name
        items = [node["items"] for node in nodes if type_of(node) == "array"]
        if items:
            yield from self._mixed_within(name, self._branches(items), outer)
        for record in nodes:
            if type_of(record) == "record" and record["name"] not in outer and len(outer) < _DEEPEST_MIXED:
                for field in record["fields"]:
                    inner = self.schema.branches(field["type"])
                    yield from self._mixed_within(
                        child_name(name, field["name"]), inner, outer | {record["name"]}
                    )

    def _setting(self, key: str) -> str:
        return f"{self.mapping.section}.{key}"

    def _require_settings(self, required: Required) -> None:
        contents = _describe(self.schema.name, self.schema.branches(self.schema.root))
        if required.features and not self.mapping.sources:
            raise _Misfit(f"{self._setting('fields')} must list the features; {contents}")
        if required.label and self.mapping.label is None:
            raise _Misfit(f"{self._setting('label')} must give the label's path; {contents}")

    def _time_unit(self) -> TimeUnit:
        """A logical type, such as timestamp-micros, overrides the setting."""
        unit = self.mapping.time_unit
        for node in self._require_column("time", _TIMES):
            if "timestamp-" in logical_type(node):
                suffix = logical_type(node).rpartition("-")[2]
                unit = _UNITS.get(suffix, unit)
        return unit

    def _missing_features(self) -> dict[str, str]:
        missing = {}
        for source in self.mapping.sources:
            try:
                self._require_feature(source)
            except _NoField as error:
                missing[".".join(source.path)] = str(error)
        return missing

    def _require_feature(self, source: MappedField) -> None:
        setting = self._setting("categorical" if source.categorical and not source.part else "fields")
        if source.part:
            self._require(setting, source.path, _TIMES, is_feature=True)
        elif source.keyed_by or source.dot_with:
            for path in source.paths:
                self._require(setting, path, ("array",))
        else:
            self._nodes_at(setting, source.path, is_feature=True)

    def _require_column(self, column: str, types: tuple[str, ...]) -> list[Node]:
        path = getattr(self.mapping, column)
        return [] if path is None else self._require(self._setting(column), path, types)

    def _require(
        self, setting: str, path: FieldNames, types: tuple[str, ...], is_feature: bool = False
    ) -> list[Node]:
        """The types that the value at a path may have, of which at least one must be among `types`."""
        nodes = self._nodes_at(setting, path, is_feature)
        found = [_type_name(node) for node in nodes]
        if set(found) & set(types):
            return nodes
        problem = f"{setting}: {'.'.join(path) or 'the key'} is of type {' or '.join(found)}"
        if setting == self._setting("label") and {"string", "enum"} & set(found):
            raise _Misfit(f"{problem}, so {self._setting('positive')} must list the values that mean 1")
        if "record" in found:
            raise _Misfit(f"{problem}; {_describe('it', nodes)}")
        wanted = "a single value" if types is _SINGLE_VALUES else " or ".join(types)
        raise _Misfit(f"{problem}, but must be {wanted}")

    def _nodes_at(self, setting: str, path: FieldNames, is_feature: bool) -> list[Node]:
        """The types that the value at a path may have. Only a feature's path may lead through arrays."""
        schema, explode = self.schema, self.mapping.explode
        if (path == (INDEX,) and explode) or (path == (TIMESTAMP,) and is_feature):
            return ["long"]
        nodes = schema.branches(schema.root)
        for depth, name in enumerate(path):
            while is_feature and _has_array(nodes):
                nodes = self._branches(
                    [node["items"] if type_of(node) == "array" else node for node in nodes]
                )
            children = _children(nodes, name)
            if not children:
                contents = _describe(".".join(path[:depth]) or schema.name, nodes)
                advice = "; to make a record of each item, set explode" if _has_array(nodes) else ""
                raise _NoField(f"{setting}: the schema has no field {'.'.join(path)}; {contents}{advice}")
            nodes = self._branches(children)
            if path[: depth + 1] == explode:
                nodes = self._branches([node["items"] for node in nodes if type_of(node) == "array"])
        return nodes

    def _branches(self, nodes: list[Node]) -> list[Node]:
        return [branch for node in nodes for branch in self.schema.branches(node)]


def _children(nodes: list[Node], name: str) -> list[Node]:
    """The type of what a name stands for in each map or record. `@type` is an enum of the records' names."""
    children = [node["values"] for node in nodes if type_of(node) == "map"]
    children += [field["type"] for field in _fields(nodes) if field["name"] == name]
    record_names = [full_name(node) for node in nodes if type_of(node) == "record"]
    if name == TYPE and record_names:
        children.append({"type": "enum", "symbols": record_names})
    return children


def _has_array(nodes: list[Node]) -> bool:
    return any(type_of(node) == "array" for node in nodes)


def _fields(nodes: list[Node]) -> list[Node]:
    return [field for node in nodes if type_of(node) == "record" for field in fields_of(node)]


def _type_name(node: Node) -> str:
    """The type as messages name it: the logical type, where that changes what the value can be used for."""
    if {field["name"] for field in _fields([node])} == {"scale", "value"}:  # Debezium's variable scale.
        return "decimal"
    meaning = logical_type(node).removeprefix("big-")
    return meaning if meaning in ("decimal", "date", "time-millis", "time-micros") else type_of(node)


def _describe(owner: str, nodes: list[Node]) -> str:
    """A clause that tells the user what there is to choose from."""
    field_names = dict.fromkeys(field["name"] for field in _fields(nodes))
    if field_names:
        return f"{owner} has the fields {', '.join(field_names)}"
    return f"{owner} is of type {' or '.join(map(_type_name, nodes))}"
