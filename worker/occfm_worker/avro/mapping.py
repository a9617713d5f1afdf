"""The settings of one topic, with their defaults worked out."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any, Literal

from occfm.features.mapping import FieldNames, MappedField, mapped_fields
from occfm.solvers.learner import Task
from occfm_worker.settings.avro import (
    KEY,
    TIMESTAMP,
    EventInput,
    InputSettings,
    TimeUnit,
    TopicInput,
)

LabelMode = Literal["explicit", "implicit", "inline"]

OWN_EVENT, OWN_LABEL = "occfm.Event", "occfm.Label"


@dataclass(frozen=True)
class Mapping:
    section: str
    """The table of the settings that it came from, for messages."""
    id: FieldNames | None
    """None stands for the message's key."""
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
    sources: tuple[MappedField, ...] = ()
    is_key: bool = False
    """An Avro key is read for its id alone."""


def event_mapping(settings: EventInput, task: Task, mode: LabelMode, schema_name: str) -> Mapping:
    # Another schema's `weight` may well be in kilograms, so only our own fields are taken unasked.
    own = schema_name == OWN_EVENT
    return Mapping(
        section="input.features",
        task=task,
        id=_id_path(settings, own),
        time=_path(settings.time, "event_time", own),
        time_unit=settings.time_unit,
        label=_path(settings.label, "label", own) if mode == "inline" else None,
        positive=settings.positive,
        weight=_path(settings.weight, "weight", own),
        incumbent=_path(settings.incumbent, "incumbent", own),
        sources=sources_of(settings) if own or settings.fields or settings.categorical else (),
    )


def label_mapping(settings: TopicInput, task: Task, mode: LabelMode, schema_name: str) -> Mapping:
    own = schema_name == OWN_LABEL
    label = _path(settings.label, "label", own)
    return Mapping(
        section="input.labels",
        task=task,
        id=_id_path(settings, own),
        time=_path(settings.time, "label_time", own),
        time_unit=settings.time_unit,
        label=label,
        positive=settings.positive,
        absent_label=1.0 if mode == "implicit" and label is None else None,
        weight=_path(settings.weight, "weight", own),
    )


def key_mapping(section: str, settings: TopicInput) -> Mapping:
    return Mapping(section, id=_split(next(iter(settings.id_paths), KEY))[1:], is_key=True)


def sources_of(settings: EventInput) -> tuple[MappedField, ...]:
    """With no field listed, those of our own schema."""
    return mapped_fields(map(dict, settings.fields), map(dict, settings.categorical))


def feature_mapping(settings: InputSettings) -> dict[str, Any]:
    """All that decides a record's features, as the JSON that the library's `RecordFeatures` takes."""
    wanted = {"fields", "categorical", "explode"}
    return settings.features.model_dump(mode="json", include=wanted, exclude_defaults=True)


def mapping_digest(settings: InputSettings) -> str:
    """Equal for mappings that give the same features, so that one model suits them all.

    Only names and kinds count. A field may move, or the framing change, under a model that goes on learning.
    """
    names = sorted({(source.name, source.categorical) for source in sources_of(settings.features)})
    return hashlib.sha256(json.dumps(names).encode()).hexdigest()[:16]


def _split(path: str) -> FieldNames:
    return tuple(path.split("."))


def _path(setting: str | None, own_field: str, own: bool) -> FieldNames | None:
    if setting is None:
        return (own_field,) if own else None
    return None if setting == TIMESTAMP and own_field.endswith("time") else _split(setting)


def _id_path(settings: TopicInput, own: bool) -> FieldNames | None:
    path = _path(next(iter(settings.id_paths), None), "event_id", own and settings.key_format == "text")
    return None if path is None or path[0] == KEY else path
