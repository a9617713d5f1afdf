"""A topic's mapping, applied to a file, so that a model learned from the one fits the other."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from occfm.features.keys import INDEXED
from occfm.features.mapper import MappedRecords, RecordMapper
from occfm.features.mapping import MappedField, child_name, mapped_fields, position_name
from occfm.features.signature import Field, Kind
from occfm.features.tags import field_and_value
from occfm.features.timestamps import EARLIEST_MS, part_of
from occfm_worker.datafiles.batch import Vocabulary, vocabulary_of
from occfm_worker.datafiles.cells import cells_of
from occfm_worker.datafiles.faults import BadDataError, listed, quoted
from occfm_worker.datafiles.features import categorical, gathered
from occfm_worker.datafiles.fields import FileFields
from occfm_worker.datafiles.inference.labels import ANY_OF
from occfm_worker.datafiles.inference.times import TimeCoding, find_time_coding
from occfm_worker.datafiles.options import DataOptions
from occfm_worker.datafiles.row_groups import Column, Features, RowGroup, column_at
from occfm_worker.settings.input import KEY, TIMESTAMP, EventInput, InputSettings


def with_mapped_roles(
    options: DataOptions, given: InputSettings, columns: dict[str, Column]
) -> tuple[DataOptions, list[str]]:
    """The options, with the settings' paths where no flag is given, and warnings of those not found."""
    events = given.features
    labelled = events if events.label or not given.labels.label else given.labels
    paths = {
        "label": labelled.label,
        "time": events.time,
        "weight": events.weight,
        "incumbent": events.incumbent,
        "group": events.group,
        "propensity": events.propensity,
    }
    if not (events.fields or events.categorical):
        paths["position"] = events.position
    found: dict[str, str] = {}
    warnings = []
    for role, path in paths.items():
        if not path or path.startswith("@") or getattr(options, role) is not None:
            continue
        if column := column_at(columns, path):
            found[role] = column.name
        elif role != "label" or labelled is events:
            warnings.append(f"The file has no {path}, which input.features.{role} names.")
    if events.group == KEY and options.group is None:
        warnings.append(f"The file does not keep {KEY}, which input.features.group names. Give --group.")
    if "label" in found and options.positive is None and labelled.positive:
        options = replace(options, positive=ANY_OF.join(labelled.positive))
    has_unit = "time" in found and options.time_format is None and "time_unit" in events.model_fields_set
    # The unit is that of plain numbers. Text is ISO 8601 all the same.
    if has_unit and not np.isnan(columns[found["time"]].cells.numbers()).all():
        found["time_format"] = events.time_unit
    # One part of a longer id, such as the ad's, may well be a feature.
    ids = [path for path in events.id_paths if path in columns and len(events.id_paths) == 1]
    return replace(options, **found, ignore=(*options.ignore, *ids)), warnings  # type: ignore[arg-type]


def with_position(given: InputSettings, wanted: str, columns: dict[str, Column]) -> InputSettings:
    """The settings, with the column that `--position` gives by name or by number as their position."""
    numbered = {str(number): column for number, column in enumerate(columns.values(), 1)}
    column = column_at(columns, wanted) or numbered.get(wanted)
    if column is None:
        raise BadDataError(
            f"--position names {quoted(wanted)}, but the columns are {listed(list(columns), 40)}"
        )
    paths = {path.casefold(): path for path in _paths_of(_fields_of(given.features))}
    position = paths.get(column.name.casefold(), column.name)
    return given.model_copy(update={"features": given.features.model_copy(update={"position": position})})


def _fields_of(events: EventInput) -> tuple[MappedField, ...]:
    return mapped_fields(map(dict, events.fields), map(dict, events.categorical), events.position)


def _paths_of(fields: Iterable[MappedField]) -> list[str]:
    return list(dict.fromkeys(".".join(field.path) for field in fields))


class FileMapping:
    """Applies `fields` and `categorical` to flat columns as they are, and to all else by the mapper."""

    def __init__(self, given: InputSettings, options: DataOptions, fields: FileFields) -> None:
        self.settings = given
        self._all = _fields_of(given.features)
        self.position = position_name(self._all, given.features.position)
        """The name of the feature that is an item's position, if one is."""
        self._kinds = {self.position: Kind.CATEGORY} if self.position else {}
        self._fields = [field for field in self._all if not field.part]
        self._options = options
        self._file_fields = fields
        self._codings: dict[str, TimeCoding] = {}
        self._paths = {".".join(field.path): field for field in self._fields if not field.dot_with}
        self._folded = {path.casefold(): field for path, field in self._paths.items()}
        self._untyped: dict[str, bool] = {}
        self._met: set[MappedField] = set()

    def field_of(self, column: str) -> MappedField | None:
        """The field that a column lies in. Databases export names in capitals, so any case fits."""
        steps = column.split(".")
        prefixes = [".".join(steps[:count]) for count in range(1, len(steps) + 1)]
        found = [*map(self._paths.get, prefixes), *(self._folded.get(path.casefold()) for path in prefixes)]
        return next(filter(None, found), None)

    def feature_name(self, column: str) -> str:
        """The name of a mapped column's features."""
        field = self.field_of(column)
        assert field
        rest = ".".join(column.split(".")[len(field.path) :])
        return child_name(field.name, rest) if rest else field.name

    def declared_field(self, column: Column, flagged: Kind | None) -> MappedField:
        """The field that a column of features lies in, with the kind that the settings give the column.

        A flag may give a kind only where the file has no types, and the settings do not give another.
        """
        field = self.field_of(column.name)
        if field and not field.kind:
            field = field._replace(kind=self._kinds.get(self.feature_name(column.name)))
        if field is None or (flagged and (column.values or field.kind not in (None, flagged))):
            raise BadDataError(f"input.features decides what column {quoted(column.name)} is, so no flag can")
        return field

    def note_whole_numbers(self, column: Column, is_doubtful: bool) -> None:
        """Notes whether a table's column is read as amounts, though it may be text in the topic."""
        self._untyped[column.name] = is_doubtful

    def split(self, group: RowGroup, time: str | None) -> tuple[tuple[Features, ...], list[Column]]:
        """The features of timestamps and of fields that need whole records, and the other fields' columns.

        The column `time` stands in for Kafka's timestamp.
        """
        owners = {name: self.field_of(name) for name in group.columns}
        flat = {field for field in owners.values() if field and not field.keyed_by}
        flat -= {field for name, field in owners.items() if not group.columns[name].flat}
        flat -= set(map(self.field_of, group.collections))
        self._met |= flat
        ready = []
        nested = [field for field in self._fields if field not in flat]
        for field in (field for field in self._all if field.part):
            is_timestamp = field.path == (TIMESTAMP,)
            column = column_at(group.columns, (time or "") if is_timestamp else ".".join(field.path))
            if column and (column.flat or is_timestamp):
                ready.append(self._of_times(group, column, field, is_clock=column.name == time))
            else:
                nested.append(field)
        if nested and group.records:
            ready.append(self._of_records(group, nested))
        return tuple(ready), [group.columns[name] for name, field in owners.items() if field in flat]

    def check(self, first: RowGroup) -> None:
        """Refuse a file whose start has none of the mapped fields."""
        self.split(first, self._options.time)
        if not self._met:
            raise BadDataError(
                f"the file has none of the fields of input.features ({listed(_paths_of(self._all))}); "
                f"its columns are {listed(list(first.columns), 40)}"
            )

    def warnings(self) -> list[str]:
        """Of fields that the file lacks or may misread. The list is complete once it has been read."""
        warnings = []
        if missing := _paths_of(field for field in self._all if field not in self._met):
            warnings.append(f"The file has no value for {listed(missing)}, which input.features lists.")
        if untyped := [name for name, is_doubtful in self._untyped.items() if is_doubtful]:
            warnings.append(
                f"The file declares no types, and these were read as numbers: {listed(untyped)}. "
                "Name any that is text in the topic in --categorical."
            )
        return warnings

    def _of_times(self, group: RowGroup, column: Column, field: MappedField, is_clock: bool) -> Features:
        """A table spells times in more ways than a topic does, so they are read as its event times are."""
        assert field.part
        if column.name not in self._codings and column.cells.filled().any():
            form = self._options.time_format if is_clock or self._options.time is None else None
            self._codings[column.name] = find_time_coding(column, form, self._options.decimal)
        times = column.by_row(self._codings.get(column.name, TimeCoding("ms")).read(column), len(group.lines))
        has_time = np.isfinite(times) & (times != 0)
        group.refuse(has_time & (times < EARLIEST_MS), f"{column.name} is not a time after 1973")
        rows = np.flatnonzero(has_time)
        # No zone's offset has had seconds since then.
        minutes, places = np.unique(times[rows] // 60_000, return_inverse=True)
        parts = cells_of(str(part_of(60 * minute, field.part, field.zone)) for minute in minutes.tolist())
        if len(rows):
            self._met.add(field)
            self._file_fields.signature.add([Field(field.name, Kind.CATEGORY, group=field.name)])
        return gathered(len(group.lines), (), [categorical(field.name, rows, parts.take(places))])

    def _of_records(self, group: RowGroup, fields: list[MappedField]) -> Features:
        assert group.records
        records = group.records({path[0] for field in fields for path in field.paths})
        signature = self._file_fields.signature
        mapper = RecordMapper(fields, signature=signature, kinds=self._kinds, knows=self._file_fields.knows)
        mapped = mapper.map(records)
        signature.add(mapped.new_fields)
        if mapped.faults:
            _, row, error = mapped.faults[0]
            raise BadDataError(f"{error}; in a topic this would be a dead letter", group.lines[row or 0])
        for field in set(fields) - self._met:
            if len(RecordMapper([field]).map(records).events.own.keys):
                self._met.add(field)
        return Features(mapped.events.own, lambda: _vocabulary_of(mapped))


def _vocabulary_of(mapped: MappedRecords) -> Vocabulary:
    names = {key: name for event in mapped.named() for key, name, _ in event if key >> 62 != INDEXED}
    return vocabulary_of((key, *field_and_value(key, name)) for key, name in names.items())
