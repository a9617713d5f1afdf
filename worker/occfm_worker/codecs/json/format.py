"""JSON as an implementation of `codecs.format.Schema`."""

import codecs
from collections.abc import Callable, Iterable
from typing import Any

from pydantic_core import from_json

from occfm.features.mapping import FieldNames
from occfm.features.values import with_value
from occfm_worker.codecs.format import BadSchema, BoundMapping, Defaults, Required, Schema, TypedRecord
from occfm_worker.codecs.json.depth import depth_of
from occfm_worker.codecs.mapping import Mapping
from occfm_worker.codecs.path_check import check_paths
from occfm_worker.codecs.record import too_deep
from occfm_worker.codecs.registry import RegisteredSchema
from occfm_worker.codecs.rejects import BadRecord, Reason
from occfm_worker.settings.messages import LimitSettings

_MAY_ADD_PROPERTIES = ("additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref")


class JsonSchema:
    """Messages that are each a JSON object. A JSON Schema only tells which paths there are."""

    def __init__(self, name: str, limits: LimitSettings, definition: Any = None) -> None:
        self.name = name
        self._limits = limits
        self._definition = definition
        self._is_key = False
        self._dotted: dict[str, FieldNames] = {}
        """The mapped paths that a flat record would spell as one key, such as `user.age`."""
        depth_of(b"")  # The kernel must not be compiled in the middle of a step.

    @classmethod
    def from_registry(cls, registered: RegisteredSchema, limits: LimitSettings) -> "JsonSchema":
        """From a JSON Schema, whose title is its name. Raises `BadSchema`."""
        try:
            definition = from_json(registered.text)
        except ValueError:
            raise BadSchema("it is not JSON") from None
        title = definition.get("title") if isinstance(definition, dict) else None
        return cls(title if isinstance(title, str) else "the record", limits, definition)

    def defaults(self) -> Defaults:
        return {}

    def bind(
        self,
        mapping: Mapping,
        required: Required,
        versions: Callable[[], Iterable[Schema]],
        defaults: Defaults,
    ) -> BoundMapping:
        self._is_key = mapping.is_key
        leading_parts = {path[:steps] for path in mapping.paths for steps in range(2, len(path) + 1)}
        self._dotted = {".".join(part): part for part in sorted(leading_parts)}
        return check_paths(mapping, required, self._absence)

    def parse(self, body: bytes, typed: bool) -> Any:
        most_depth = self._limits.max_depth
        if body.count(b"{") + body.count(b"[") > most_depth and depth_of(body) > most_depth:
            raise too_deep(self._limits)
        try:
            value = from_json(body.removeprefix(codecs.BOM_UTF8), cache_strings="keys")
        except ValueError as error:
            raise BadRecord(Reason.MALFORMED, f"the message is not JSON: {error}") from None
        if type(value) is not dict:
            if self._is_key:
                return value
            raise BadRecord(Reason.MALFORMED, "the message is JSON, but not an object")
        if self._dotted and not value.keys().isdisjoint(self._dotted):
            value = self._nested(value)
        return TypedRecord(self.name, value) if typed else value

    def _nested(self, record: dict[str, Any]) -> dict[str, Any]:
        for key, path in self._dotted.items():
            if key in record:
                record = with_value(record, path, record.pop(key))
        return record

    def _absence(self, path: FieldNames) -> str | None:
        node = self._definition
        for depth, name in enumerate(path):
            while isinstance(node, dict) and "items" in node:
                node = node["items"]
            properties = node.get("properties") if isinstance(node, dict) else None
            if not isinstance(properties, dict) or ".".join(path[depth : depth + 2]) in properties.keys() - {
                name
            }:
                return None
            if name not in properties:
                is_open = any(node.get(keyword) for keyword in _MAY_ADD_PROPERTIES)
                owner = ".".join(path[:depth]) or self.name
                return None if is_open else f"{owner} has the fields {', '.join(properties)}"
            node = properties[name]
        return None
