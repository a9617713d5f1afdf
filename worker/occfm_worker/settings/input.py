"""The settings of the two inputs: how their messages are framed, and which fields mean what."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal, Self
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import BeforeValidator, Field, model_validator

from occfm.features.mapping import INDEX
from occfm.features.timestamps import TimePart
from occfm_worker.settings.messages import UNFRAMED, FieldPath, Framing, as_list
from occfm_worker.settings.section import Section

TimeUnit = Literal["s", "ms", "us", "ns"]

KEY = "@key"
TIMESTAMP = "@timestamp"
TYPE = "@type"
HEADER = "@header"


def _as_text(raw: object) -> object:
    return str(raw).lower() if isinstance(raw, int) else raw


def _is_within(inner: str, outer: str) -> bool:
    """Whether the path `inner` is `outer`, or leads into it."""
    return f"{inner}.".startswith(f"{outer}.")


def _flatten(raw: object, prefix: str = "") -> Iterator[tuple[str, object]]:
    if isinstance(raw, dict) and raw:
        for name, inner in raw.items():
            yield from _flatten(inner, f"{prefix}.{name}" if prefix else name)
    else:
        yield prefix, raw


def _flattened(raw: object) -> object:
    """TOML makes nested tables of `after.status = "paid"`, unless the path is in quotes."""
    return dict(_flatten(raw)) if isinstance(raw, dict) and raw else raw


MatchValues = Annotated[tuple[Annotated[str, BeforeValidator(_as_text)], ...], BeforeValidator(as_list)]
"""Values to compare a field with, as text. Numbers and booleans may be written without quotes."""
Files = Annotated[tuple[Path, ...], BeforeValidator(as_list)]


class FeatureField(Section):
    """A field to make features of. A bare path stands for `{ path = ... }`."""

    path: FieldPath
    """The path of the field, as in `user.country`."""
    name: str | None = None
    """What its features are called, if not by the path. With `""`, a map's keys are the whole names."""
    kind: Literal["number", "category", "boolean", "time", "any"] | None = None
    """What all its values are read as, if that is not to be settled by its name and its first values. With
    `any`, each is read by its own type."""
    key: str | None = None
    """For an array of pairs: the field that has each name or index, if not `name`, `index` or `key`."""
    value: str = "value"
    """For an array of pairs: the field that has each value."""
    keyed_by: FieldPath | None = None
    """For an array of values: the path of a parallel array of their indices or names."""
    parts: Annotated[tuple[TimePart, ...], BeforeValidator(as_list)] = ()
    """For a timestamp: which of `hour`, `weekday`, `day` and `month` become categories."""
    zone: str = "UTC"
    """The time zone of those parts, as in `Europe/Oslo`."""
    tokens: Literal["words"] | None = None
    """For free text: `words` makes each word a category."""
    dot: tuple[FieldPath, FieldPath] | None = None
    """In the place of `path`: the paths of two vectors, whose dot product is the feature."""

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, raw: object) -> object:
        if isinstance(raw, dict) and "path" not in raw and raw.get("dot"):
            if not (isinstance(raw["dot"], list | tuple) and len(raw["dot"]) == 2):
                raise ValueError('dot takes two paths, as in ["user.vec", "item.vec"]')
            return {"path": raw["dot"][0], **raw}
        return {"path": raw} if isinstance(raw, str) else raw

    @model_validator(mode="after")
    def _is_read_in_one_way(self) -> Self:
        others = self.kind or self.parts or self.keyed_by
        if self.tokens and (others or self.dot):
            raise ValueError(f"{self.path} is split into words, so it takes no kind, parts, keyed_by or dot")
        if self.dot and (others or self.path != self.dot[0] or self.name == ""):
            raise ValueError(f"the dot product of {' and '.join(self.dot)} takes nothing else but a name")
        return self

    @model_validator(mode="after")
    def _fits_a_timestamp(self) -> Self:
        if not self.parts and (self.zone != "UTC" or self.path == TIMESTAMP):
            raise ValueError(f'{self.path} needs parts, such as ["hour", "weekday"]')
        if self.parts and self.kind:
            raise ValueError(f"the parts of {self.path} are categories, so it takes no kind")
        if self.parts and (self.keyed_by or len(set(self.parts)) < len(self.parts)):
            raise ValueError(f"{self.path} can have each of its parts once, and no keyed_by beside them")
        if self.parts:
            try:
                ZoneInfo(self.zone)
            except (ZoneInfoNotFoundError, ValueError, OSError):
                raise ValueError(f"{self.zone} is no time zone; give a name such as Europe/Oslo") from None
        return self


FeatureFields = Annotated[tuple[FeatureField, ...], BeforeValidator(as_list)]


class TopicInput(Section):
    """How to read an input's records: `[input.labels]`, and the base of `[input.features]`.

    With the default schemas of `schemas/`, a path that is not set means the field made for that purpose.
    """

    framing: Framing = "raw"
    """How a message is written: `raw` (plain Avro), `confluent` (Avro, JSON or Protobuf with a Schema
    Registry id, in a prefix or a header), `single-object` (Avro with its fingerprint), `json` or `protobuf`.
    """
    schema_file: Files = ()
    """The `.avsc` file that the messages were written with, if it is not the default schema. For
    `single-object`, a list of every version in the topic. For `protobuf`, a descriptor set."""
    message_type: str | None = None
    """For `protobuf`: the messages' type, such as `shop.View`, if the descriptor set has several."""
    where: Annotated[dict[FieldPath, MatchValues], BeforeValidator(_flattened)] = Field(default_factory=dict)
    """Keeps only the records that have one of the listed values at each path, as in `{ kind = ["buy"] }`.
    `@type` is the record's full name, and `@header.NAME` a Kafka header."""
    explode: FieldPath | None = None
    """The path of an array whose items are each to become one event or label. The path `@index` is then an
    item's position."""
    id: FieldPath | Annotated[tuple[FieldPath, ...], Field(min_length=1)] | None = None
    """Where the event's id is: a field's path, `@key` for the message key (the default), or `@key.PATH`
    within a key that is a record. A list of these is joined into one id."""
    key_format: Literal["text", "integer", "avro", "json"] = "text"
    """How a message key that holds the id is written: `text` (UTF-8), `integer` (big-endian), or
    `avro` or `json` (framed like the value)."""
    key_schema_file: Files = ()
    """The schema of an Avro key, unless the registry has it."""
    time: FieldPath | None = None
    """The path of the record's time, or `@timestamp` (the default) for the message's Kafka timestamp."""
    time_unit: TimeUnit = "ms"
    """The unit of a time that is a plain number: `s`, `ms`, `us` or `ns`. An Avro timestamp has its own unit.
    """
    label: FieldPath | None = None
    """The path of the outcome. Events need it in `inline` mode, and labels in `explicit` mode."""
    positive: MatchValues = ()
    """The strings, symbols or integers that make the label 1. Any other value then makes it 0."""
    weight: FieldPath | None = None
    """The path of the sample weight."""

    @property
    def id_paths(self) -> tuple[str, ...]:
        """The setting `id` as a tuple, which is empty if it is not set."""
        if isinstance(self.id, str):
            return (self.id,)
        return self.id or ()

    def is_of_item(self, path: str) -> bool:
        """Whether a path refers to something within each item of the exploded array."""
        return self.explode is not None and (path == INDEX or _is_within(path, self.explode))

    def _paths(self) -> list[str | None]:
        return [*self.where, *self.id_paths, self.time, self.label, self.weight]

    @model_validator(mode="after")
    def _has_one_source_of_schemas(self) -> Self:
        if self.framing == "confluent" and (self.schema_file or self.key_schema_file):
            raise ValueError('with framing = "confluent" schemas come from the registry, not from files')
        if self.framing == "json" and (self.schema_file or self.key_schema_file):
            raise ValueError('framing = "json" needs no schema file')
        if self.framing == "protobuf" and not self.schema_file:
            raise ValueError('framing = "protobuf" needs a descriptor set as its schema_file')
        if self.message_type and self.framing != "protobuf":
            raise ValueError('message_type has no use unless framing = "protobuf"')
        key_formats = {"json": ["json"], "protobuf": [], "confluent": ["avro", "json"]}.get(
            self.framing, ["avro"]
        )
        if self.key_format not in ("text", "integer", *key_formats):
            raise ValueError(f'key_format = "{self.key_format}" does not go with framing = "{self.framing}"')
        if self.framing in UNFRAMED and max(len(self.schema_file), len(self.key_schema_file)) > 1:
            raise ValueError("raw bytes do not say which schema wrote them, so there can be only one file")
        if self.key_format == "avro" and self.framing != "confluent" and not self.key_schema_file:
            raise ValueError('key_format = "avro" needs key_schema_file')
        for path in self.id_paths:
            if self.key_format in ("text", "integer") and path.startswith(f"{KEY}."):
                raise ValueError(f'id = "{path}" needs key_format = "avro" or "json"')
        if self.key_format != "text" and not any(_is_within(path, KEY) for path in self.id_paths or [KEY]):
            raise ValueError(f'key_format has no use unless id is "{KEY}" or a path within it')
        return self

    @model_validator(mode="after")
    def _tells_records_apart(self) -> Self:
        for path, values in self.where.items():
            if not values:
                raise ValueError(f"where lists no value for {path}, so it would keep nothing")
            if path in (HEADER, TIMESTAMP) or _is_within(path, KEY):
                raise ValueError(f"where takes a field's path, {TYPE} or {HEADER}.NAME, and not {path}")
        if self.explode is None and INDEX in self._paths():
            raise ValueError(f"{INDEX} is an item's position, so it needs explode")
        if self.explode and not any(map(self.is_of_item, self.id_paths)):
            raise ValueError(
                f"the items of {self.explode} would all have one id: add a part that tells them apart, as in "
                f'id = ["{next(iter(self.id_paths), KEY)}", "{INDEX}"] or a path within {self.explode}'
            )
        return self


class EventInput(TopicInput):
    """`[input.features]`: how to read events, and which of their fields are features."""

    fields: FeatureFields = ()
    """The fields to use as features. Numbers are amounts, unless they are whole and named like ids. Strings,
    enums, booleans and bytes are categories."""
    categorical: FeatureFields = ()
    """More fields to use as features, whose numbers are categories too, such as ids and postcodes."""
    position: FieldPath | None = None
    """The path of the place in which an item was shown, or `@index`. It is learned as a category, and scoring
    at request time holds it at the first place. An item whose position is null was not shown: it is scored,
    and never learned."""
    group: FieldPath | None = None
    """The path of what names the [list](lists.md) that an event belongs to, such as a request's id, or
    `@key`. With `explode`, each message is a list unless this is set."""
    propensity: FieldPath | None = None
    """The path of the logged chance that the item would be shown, from which backtests estimate what another
    ranker would have earned. It is never a feature."""
    incumbent: FieldPath | None = None
    """The path of another model's logged prediction, which backtests compare with."""

    def _paths(self) -> list[str | None]:
        features = [field.path for field in self.fields + self.categorical]
        return [*super()._paths(), self.incumbent, self.position, self.group, self.propensity, *features]

    @model_validator(mode="after")
    def _gives_each_field_one_kind(self) -> Self:
        for field in self.categorical:
            if field.dot:
                raise ValueError(
                    f"the dot product of {' and '.join(field.dot)} is a number, so list it in fields"
                )
            if field.kind not in (None, "category"):
                raise ValueError(f"{field.path} has the kind {field.kind}, so list it in fields")
        for field in self.fields:
            if (
                self.position
                and _is_within(self.position, field.path)
                and field.kind not in (None, "category")
            ):
                raise ValueError(f"the position {self.position} is a category, and cannot be a {field.kind}")
        if self.position and not (self.fields or self.categorical) and _is_within(self.position, "numeric"):
            raise ValueError("a position is a category, so put it in the event's `categorical` map")
        if self.position is not None and self.position == self.label:
            raise ValueError(f"{self.position} cannot be both the position and the label")
        return self

    @model_validator(mode="after")
    def _describes_lists_soundly(self) -> Self:
        if self.group and self.group.startswith("@") and self.group != KEY:
            raise ValueError(f"group takes a field's path or {KEY}, and not {self.group}")
        if self.group and self.id_paths == (self.group,):
            raise ValueError(f"{self.group} is the whole id, so as the group it would give lists of one item")
        if self.propensity is None:
            return self
        if self.propensity.startswith("@"):
            raise ValueError(f"propensity takes a field's path, and not {self.propensity}")
        if self.propensity in [field.path for field in self.fields + self.categorical]:
            raise ValueError(f"{self.propensity} is the propensity, which no request has: it is no feature")
        for role in ("label", "position", "group"):
            if self.propensity == getattr(self, role):
                raise ValueError(f"{self.propensity} cannot be both the propensity and the {role}")
        return self

    @model_validator(mode="after")
    def _keeps_items_apart(self) -> Self:
        if self.explode is None:
            return self
        for field in self.fields + self.categorical:
            if field.path != self.explode and _is_within(self.explode, field.path):
                raise ValueError(f"{field.path} contains {self.explode}, which is exploded: list its fields")
            if field.dot and any(_is_within(self.explode, path) for path in field.dot):
                raise ValueError(
                    f"{self.explode} is exploded, so a dot product takes a vector within its items"
                )
            if field.keyed_by and self.is_of_item(field.keyed_by) and not self.is_of_item(field.path):
                raise ValueError(f"{field.path} is shared, so it cannot be keyed by an item's field")
        return self

    @model_validator(mode="after")
    def _lists_each_feature_once(self) -> Self:
        features = self.fields + self.categorical
        timestamps = [(field.name, field.path) for field in features if field.parts]
        if len(set(timestamps)) < len(timestamps):
            raise ValueError("a timestamp is listed twice with parts: give one of them a name")
        products = [field.name or field.dot for field in features if field.dot]
        if len(set(products)) < len(products):
            raise ValueError("a dot product is listed twice, or two have one name")
        paths = [field.path for field in features if not (field.parts or field.dot)]
        paths += [field.keyed_by for field in features if field.keyed_by]
        for inner, outer in itertools.permutations(paths, 2):
            if inner == outer:
                raise ValueError(f"{inner} is listed twice among fields and categorical")
            if _is_within(inner, outer):
                raise ValueError(f"{inner} is listed, and so is {outer}, which contains it")
        # One of several parts of an id, such as the ad's, is a fine feature.
        sole_id = self.id_paths[0] if len(self.id_paths) == 1 else ""
        forbidden = {"id": sole_id, "label": self.label or ""}
        for role, path in itertools.product(forbidden, paths):
            if _is_within(forbidden[role], path):
                raise ValueError(f"the feature {path} would give the {role} away to the model")
        return self


class InputSettings(Section):
    """`[input]`: how to read each of the two inputs."""

    features: EventInput = EventInput()
    labels: TopicInput = TopicInput()
