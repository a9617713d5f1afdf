"""The settings of one topic, with their defaults worked out."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from occfm.features.field_reader import Knows
from occfm.features.mapper import RecordMapper
from occfm.features.mapping import Condition, FieldNames, MappedField, mapped_fields, position_name
from occfm.features.signature import EVERY_OTHER, Field, Kind, Signature
from occfm.solvers.learner import Task
from occfm_worker.engine.fields import Declared, FieldTree, MappingChange
from occfm_worker.settings.input import (
    HEADER,
    KEY,
    TIMESTAMP,
    TYPE,
    EventInput,
    InputSettings,
    TimeUnit,
    TopicInput,
)

LabelMode = Literal["explicit", "implicit", "inline"]

OWN_EVENT, OWN_LABEL = "occfm.Event", "occfm.Label"


class Copy(NamedTuple):
    """One entry of `output.copy`."""

    name: str
    path: FieldNames


@dataclass(frozen=True)
class Mapping:
    """Where the records of one schema have their id, time, label and features."""

    section: str
    """The table of the settings that it came from, for messages."""
    id: tuple[FieldNames, ...]
    """The path of each part, which may lie in the message's key."""
    task: Task = "regression"
    time: FieldNames | None = None
    """None stands for the message's timestamp."""
    time_unit: TimeUnit = "ms"
    label: FieldNames | None = None
    positive: tuple[str, ...] = ()
    absent_label: float | None = float("nan")
    """The label of a record that has none. None if it must have one."""
    weight: FieldNames | None = None
    incumbent: FieldNames | None = None
    propensity: FieldNames | None = None
    position: FieldNames | None = None
    """It is read as a feature. The path is here so that a schema which lacks it can be told."""
    group: FieldNames | None = None
    """Only if a field names the list. `lists.py` sees to the other ways."""
    sources: tuple[MappedField, ...] = ()
    where: tuple[Condition, ...] = ()
    """Those on the record. The reader itself sees to those on headers."""
    is_filtered: bool = False
    """Whether there is a condition of either kind, so that the topic may hold records of other types."""
    explode: FieldNames = ()
    copy: tuple[Copy, ...] = ()
    is_key: bool = False
    """An Avro key is read for its id alone."""
    signature: Signature = field(default_factory=Signature)
    """How the fields are read. The decoder adds those that it meets."""
    kinds: dict[str, Kind] = field(default_factory=dict)
    knows: Knows | None = None
    """These two help to settle the kinds of new fields. See `FieldReader`."""

    @cached_property
    def mapper(self) -> RecordMapper:
        """What turns a record of this topic into events and their features."""
        return RecordMapper(
            self.sources,
            self.explode,
            self.where,
            signature=self.signature,
            kinds=self.kinds,
            knows=self.knows,
        )

    @property
    def paths(self) -> list[FieldNames]:
        """Every path that is read."""
        single = (
            self.time,
            self.label,
            self.weight,
            self.incumbent,
            self.propensity,
            self.group,
            self.explode,
        )
        listed = [path for source in self.sources for path in source.paths]
        others = [each.path for each in self.where] + [each.path for each in self.copy]
        return [path for path in (*self.id, *single, *listed, *others) if path]


def event_mapping(
    settings: EventInput, task: Task, mode: LabelMode, schema_name: str, copy: Sequence[str] = ()
) -> Mapping:
    """For records of the features topic whose schema has this full name."""
    # Another schema's `weight` may well be in kilograms, so only our own fields are taken unasked.
    own = _is_only(OWN_EVENT, settings, schema_name)
    return replace(
        _topic_mapping("input.features", settings, task, own),
        time=_path(settings.time, "event_time", own),
        label=_path(settings.label, "label", own) if mode == "inline" else None,
        incumbent=_path(settings.incumbent, "incumbent", own),
        propensity=_split(settings.propensity) if settings.propensity else None,
        position=_split(settings.position) if settings.position else None,
        group=_split(settings.group) if settings.group and settings.group != KEY else None,
        sources=sources_of(settings) if own or settings.fields or settings.categorical else (),
        kinds=position_kind(settings),
        copy=tuple(Copy(path, _split(path)) for path in dict.fromkeys(copy)),
    )


def label_mapping(settings: TopicInput, task: Task, mode: LabelMode, schema_name: str) -> Mapping:
    """For records of the labels topic whose schema has this full name."""
    own = _is_only(OWN_LABEL, settings, schema_name)
    label = _path(settings.label, "label", own)
    return replace(
        _topic_mapping("input.labels", settings, task, own),
        time=_path(settings.time, "label_time", own),
        label=label,
        absent_label=1.0 if mode == "implicit" and label is None else None,
    )


def key_mappings(section: str, settings: TopicInput) -> list[Mapping]:
    """One for each part of the id that comes from the key."""
    paths = filter(is_in_key, map(_split, settings.id_paths or [KEY]))
    return [Mapping(section, id=(path[1:],), is_key=True) for path in paths]


def is_in_key(path: FieldNames) -> bool:
    """Whether a path leads into the message's key."""
    return path[:1] == (KEY,)


def header_conditions(settings: TopicInput) -> dict[str, set[bytes]]:
    """The values that `where` allows for each Kafka header that it names."""
    return {
        path.removeprefix(f"{HEADER}."): {value.encode() for value in values}
        for path, values in settings.where.items()
        if _split(path)[0] == HEADER
    }


def sources_of(settings: EventInput) -> tuple[MappedField, ...]:
    """With no field listed, those of our own schema."""
    return mapped_fields(map(dict, settings.fields), map(dict, settings.categorical), settings.position)


def paths_never_met(settings: EventInput, met: FieldTree) -> list[str]:
    """Plain JSON has no schema, so a misspelt path shows only in that no event has had a value there."""
    sources = sources_of(settings) if settings.framing == "json" else ()
    return [".".join(each.path) for each in sources if each.name and not met.knows(each.name)]


def position_kind(settings: EventInput) -> dict[str, Kind]:
    """A position is a category, also where it lies in a record that is listed whole."""
    name = position_name(sources_of(settings), settings.position) if settings.position else None
    return {} if name is None else {name: Kind.CATEGORY}


def fitted_to_mapping(field: Field, settings: EventInput) -> Field | None:
    """The field in the group that the mapping gives it. None if it gives no such field of that kind."""
    if field.name == EVERY_OTHER:
        return field
    name = field.name or field.group
    if position_kind(settings).get(name, field.kind) is not field.kind:
        return None
    for holder in sorted(sources_of(settings), key=lambda each: -len(each.name)):
        holds = not holder.name or f"{name}.".startswith(f"{holder.name}.")
        if holds and (field.is_wildcard or holder.kind in (None, field.kind)):
            return field if field.is_wildcard else field._replace(group=holder.name)
    return None


def feature_mapping(settings: InputSettings) -> dict[str, Any]:
    """All that decides a record's features, as the JSON that `RecordMapper.of_mapping` takes."""
    wanted = {"fields", "categorical", "explode", "position"}
    return settings.features.model_dump(mode="json", include=wanted, exclude_defaults=True)


def mapping_digest(settings: InputSettings) -> str:
    """Equal for mappings that give the same features, so that one model suits them all.

    Only names and kinds count. A field may move, or the framing change, under a model that goes on learning.
    """
    names = sorted(_names(settings), key=lambda each: (each[0], str(each[1])))
    return hashlib.sha256(json.dumps(names).encode()).hexdigest()[:16]


def mapping_change(before: InputSettings, now: InputSettings) -> MappingChange:
    """Which fields a change of the settings adds and drops."""
    return MappingChange(_names(before), _names(now))


def _names(settings: InputSettings) -> frozenset[tuple[str, Declared]]:
    events = settings.features
    if not (events.fields or events.categorical):
        # The kinds of the default schema's maps have never been a part of the digest.
        own = len(mapped_fields())
        return frozenset({("", False), *((each.name, True) for each in sources_of(events)[own:])})
    return frozenset(
        (each.name, each.categorical or str(each.kind or "") or False) for each in sources_of(events)
    )


def _split(path: str) -> FieldNames:
    return tuple(path.split("."))


def _path(setting: str | None, own_field: str, own: bool) -> FieldNames | None:
    if setting is None:
        return (own_field,) if own else None
    return None if setting == TIMESTAMP and own_field.endswith("time") else _split(setting)


def _is_only(name: str, settings: TopicInput, schema_name: str) -> bool:
    return schema_name == name or settings.where.get(TYPE) == (name,)


def _topic_mapping(section: str, settings: TopicInput, task: Task, own: bool) -> Mapping:
    usual_id = "event_id" if own and settings.key_format == "text" else KEY
    conditions = (Condition(_split(path), values) for path, values in settings.where.items())
    return Mapping(
        section=section,
        task=task,
        id=tuple(map(_split, settings.id_paths or [usual_id])),
        time_unit=settings.time_unit,
        positive=settings.positive,
        weight=_path(settings.weight, "weight", own),
        where=tuple(condition for condition in conditions if condition.path[0] != HEADER),
        is_filtered=bool(settings.where),
        explode=_split(settings.explode) if settings.explode else (),
    )
