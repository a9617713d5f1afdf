"""Follows the fields that were renamed between a topic's schemas, by their aliases."""

import functools
from collections.abc import Callable
from dataclasses import replace

from occfm.features.mapping import FieldNames
from occfm_worker.codecs.avro.writer_schema import Node, WriterSchema, fields_of, type_of
from occfm_worker.codecs.mapping import Mapping
from occfm_worker.settings.input import TYPE

Versions = Callable[[], list[WriterSchema]]
"""Gives every version of a topic's schema. It may ask the registry, so it is called only if needed."""


def follow_aliases(mapping: Mapping, schema: WriterSchema, versions: Versions) -> Mapping:
    """The mapping with its paths in this schema's own names for the fields. Features keep their names."""
    resolver = _PathResolver(schema, versions)
    all_paths = mapping.paths

    def renamed(path: FieldNames) -> FieldNames:
        resolved = resolver.resolve(path)
        if resolved == path:
            return path
        # Settings that list both names would count the field twice, or make a feature of the label.
        other_paths = (other for other in all_paths if not _overlap(path, other))
        is_mapped_already = any(_overlap(resolved, resolver.resolve(other)) for other in other_paths)
        return path if is_mapped_already else resolved

    def renamed_if_set(path: FieldNames | None) -> FieldNames | None:
        return renamed(path) if path else path

    return replace(
        mapping,
        id=tuple(map(renamed, mapping.id)),
        time=renamed_if_set(mapping.time),
        label=renamed_if_set(mapping.label),
        weight=renamed_if_set(mapping.weight),
        incumbent=renamed_if_set(mapping.incumbent),
        propensity=renamed_if_set(mapping.propensity),
        position=renamed_if_set(mapping.position),
        group=renamed_if_set(mapping.group),
        sources=tuple(
            source._replace(
                path=renamed(source.path),
                keyed_by=renamed_if_set(source.keyed_by),
                dot_with=renamed_if_set(source.dot_with),
            )
            for source in mapping.sources
        ),
        where=tuple(condition._replace(path=renamed(condition.path)) for condition in mapping.where),
        explode=renamed(mapping.explode),
        copy=tuple(copy._replace(path=renamed(copy.path)) for copy in mapping.copy),
    )


def _overlap(first: FieldNames, second: FieldNames) -> bool:
    """Whether one path is the other, or leads into it."""
    return first[: len(second)] == second[: len(first)]


class _PathResolver:
    """Translates a path, whose names may be those of any version, into the names of one schema."""

    def __init__(self, schema: WriterSchema, versions: Versions) -> None:
        self._schema = schema
        self._versions = functools.cache(versions)

    def resolve(self, path: FieldNames) -> FieldNames:
        """A path that leads nowhere under any name stays as it is."""
        if path[-1:] == (TYPE,):
            return (*self.resolve(path[:-1]), TYPE)
        # What starts with @ is no field, and looking for it would ask the registry for other versions.
        if path and path[0].startswith("@"):
            return path
        return self._within(self._schema.root, path) or path

    def _within(self, node: Node, path: FieldNames) -> FieldNames | None:
        if not path:
            return ()
        for branch in self._schema.branches(node):
            if type_of(branch) == "array" and (within_items := self._within(branch["items"], path)):
                return within_items
            for name, child in self._children(branch, path[0]):
                rest = self._within(child, path[1:])
                if rest is not None:
                    return (name, *rest)
        return None

    def _children(self, node: Node, name: str) -> list[tuple[str, Node]]:
        """What a name may stand for in a record or a map: the child's own name, and its type."""
        if type_of(node) == "map":
            return [(name, node["values"])]
        if type_of(node) != "record":
            return []
        fields = fields_of(node)
        matches = (
            [field for field in fields if field["name"] == name]
            or [field for field in fields if name in field["aliases"]]
            or [field for field in fields if self._are_synonyms(node["name"], name, field["name"])]
        )
        return [(field["name"], field["type"]) for field in matches]

    def _are_synonyms(self, record_name: str, first: str, second: str) -> bool:
        """Whether some version gives one field both names. Only a later version knows of a renaming."""
        for version in self._versions():
            record = version.resolve(record_name)
            fields = record["fields"] if type_of(record) == "record" else []
            if any({first, second} <= {field["name"], *field["aliases"]} for field in fields):
                return True
        return False
