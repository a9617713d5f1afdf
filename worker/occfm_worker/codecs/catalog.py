"""Finds the schema that a frame names, binds the mapping to it, and remembers both."""

import contextlib
import logging
from collections.abc import Callable
from typing import NamedTuple, Protocol

from occfm_worker.codecs.format import BadSchema, BoundMapping, Defaults, FastPath, Required, Schema
from occfm_worker.codecs.framing import SINGLE_OBJECT_MARKER, schema_id
from occfm_worker.codecs.mapping import Mapping
from occfm_worker.codecs.registry import RegisteredSchema, Registry
from occfm_worker.codecs.rejects import BadRecord, Reason
from occfm_worker.settings.messages import Framing

log = logging.getLogger(__name__)

Formats = dict[str, Callable[[RegisteredSchema], Schema]]
"""For each schema type of the registry, such as `AVRO`, what makes a `Schema` or raises `BadSchema`."""


class SchemaSource(Protocol):
    """Where the schemas of one topic's values, or of its keys, come from."""

    def schema(self, frame: bytes) -> Schema:
        """The schema that a frame names. Raises `BadRecord` if there is none that can be used."""

    def versions(self) -> list[Schema]:
        """All the schemas that can be used, oldest first, whether or not a message has named them."""

    def defaults(self) -> Defaults | None:
        """What the newest schema gives to the fields that older ones lack. None if that is not known."""


class FileSchemas:
    """The schemas in the files of a setting, by the frame of each."""

    def __init__(self, by_frame: dict[bytes, Schema], setting: str) -> None:
        self.by_frame = by_frame
        self._setting = setting

    def schema(self, frame: bytes) -> Schema:
        if frame not in self.by_frame:
            fingerprint = frame.removeprefix(SINGLE_OBJECT_MARKER).hex()
            raise BadRecord(Reason.UNKNOWN_SCHEMA, f"no {self._setting} has the fingerprint {fingerprint}")
        return self.by_frame[frame]

    def versions(self) -> list[Schema]:
        return list(self.by_frame.values())

    def defaults(self) -> Defaults | None:
        """The last file counts as the newest."""
        return self.versions()[-1].defaults() if len(self.by_frame) > 1 else {}


class RegistrySchemas:
    """The schemas in Schema Registry. Each one's type chooses its format, so one topic may mix formats."""

    def __init__(self, registry: Registry, subject: str, formats: Formats) -> None:
        self._registry = registry
        self._subject = subject
        self._formats = formats

    def schema(self, frame: bytes) -> Schema:
        wanted = schema_id(frame)
        try:
            return self._in_its_format(self._registry.schema(wanted, self._subject))
        except BadSchema as error:
            raise BadRecord(Reason.UNKNOWN_SCHEMA, f"schema {wanted} cannot be used: {error}") from None

    def versions(self) -> list[Schema]:
        schemas = []
        for registered in self._registry.versions(self._subject):
            with contextlib.suppress(BadSchema):
                schemas.append(self._in_its_format(registered))
        return schemas

    def defaults(self) -> Defaults | None:
        newest = self._registry.newest(self._subject)
        with contextlib.suppress(BadSchema):
            return None if newest is None else self._in_its_format(newest).defaults()
        return None

    def _in_its_format(self, registered: RegisteredSchema) -> Schema:
        if registered.type not in self._formats:
            known = " or ".join(self._formats)
            raise BadSchema(f"it is {registered.type}, not {known}")
        return self._formats[registered.type](registered)


class KnownSchema(NamedTuple):
    """A schema that has been met, with all that is needed to read its messages."""

    schema: Schema
    bound: BoundMapping
    has_fast_path: bool


class Catalog:
    """The schemas met so far in one topic's values or keys, each of which `fast_path` has been offered.

    `mapping_for` gives the mapping for a schema's name, since our own schemas have default paths. `defaults`
    gives those to apply to a schema that is met now.
    """

    def __init__(
        self,
        framing: Framing,
        source: SchemaSource,
        mapping_for: Callable[[str], Mapping],
        required: Required,
        fast_path: FastPath,
        defaults: Callable[[], Defaults] = dict,
    ) -> None:
        self._defaults = defaults
        self.framing: Framing = framing
        self.fast_path = fast_path
        self.known: dict[bytes, KnownSchema] = {}
        """By frame."""
        self._source = source
        self._mapping_for = mapping_for
        self._required = required

    def add(self, frame: bytes) -> None:
        """Makes a frame known. Raises `BadRecord` if it names no schema, or one that the mapping misfits."""
        schema = self._source.schema(frame)
        bound = self._bind(schema, self._defaults())
        has_fast_path = self.fast_path.add_schema(frame, schema, bound)
        self.known[frame] = KnownSchema(schema, bound, has_fast_path)
        if self.framing == "confluent":
            for text in bound.missing.values():
                log.warning("%s. Records of schema %s go without it.", text, schema_id(frame))
            if bound.excluded:
                log.info("%s. Records of schema %s are skipped.", bound.excluded, schema_id(frame))

    def misfits(self) -> list[str]:
        """An error message for each mapped path that no usable schema has. With none usable, the reasons."""
        bindings = [known.bound for known in self.known.values()]
        if not any(map(_is_usable, bindings)):
            faults = [bound.fault for bound in bindings if bound.fault]
            exclusions = [bound.excluded for bound in bindings if bound.excluded]
            return list(dict.fromkeys(faults or exclusions))
        return _missing_from_all(bindings)

    def misfits_of_versions(self, versions: list[Schema]) -> list[str]:
        """The same for schemas that no message need have named. Others may still serve what `where` keeps."""
        bindings, faults = [], []
        for schema in versions:
            try:
                bindings.append(self._bind(schema, {}))
            except BadRecord as fault:
                faults.append(fault.detail)
        return _missing_from_all(bindings) if bindings else faults[-1:]

    def _bind(self, schema: Schema, defaults: Defaults) -> BoundMapping:
        return schema.bind(self._mapping_for(schema.name), self._required, self._source.versions, defaults)


def _is_usable(bound: BoundMapping) -> bool:
    return not (bound.excluded or bound.fault)


def _missing_from_all(bindings: list[BoundMapping]) -> list[str]:
    usable = list(filter(_is_usable, bindings))
    missing = usable[-1].missing if usable else {}
    return [text for path, text in missing.items() if all(path in each.missing for each in usable)]
