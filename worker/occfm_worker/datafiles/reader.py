"""Data files of any format, as a stream of labelled events."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from occfm.features.field_reader import Knows
from occfm.features.mapping import INDEX, MappedField
from occfm.features.signature import Field, Signature
from occfm.kernels.arrays import Floats, Ints
from occfm.solvers.learner import Task
from occfm_worker.datafiles.batch import FileBatch, TimedEvents, numbered_ids
from occfm_worker.datafiles.faults import BadDataError, listed, quoted
from occfm_worker.datafiles.features import ColumnFeatures, column_features, gathered
from occfm_worker.datafiles.fields import FileFields, mapping_of_columns
from occfm_worker.datafiles.inference.labels import find_coding
from occfm_worker.datafiles.inference.numbers import read_numbers
from occfm_worker.datafiles.inference.order import LabelRuns
from occfm_worker.datafiles.inference.roles import ColumnRole, Roles
from occfm_worker.datafiles.lists import in_whole_lists, list_names, texts_by_row
from occfm_worker.datafiles.mapped import FileMapping, with_mapped_roles, with_position
from occfm_worker.datafiles.options import DataOptions
from occfm_worker.datafiles.ordering import in_order
from occfm_worker.datafiles.parts import Parts
from occfm_worker.datafiles.row_groups import Column, Features, RowGroup, column_at
from occfm_worker.datafiles.shaping import Shaper
from occfm_worker.datafiles.timeline import Timeline
from occfm_worker.engine.positions import with_positions, without_field
from occfm_worker.engine.records import Blobs, Events, blobs_of
from occfm_worker.formats.copies import copies_as_bytes
from occfm_worker.settings.engine import LabelSettings
from occfm_worker.settings.input import InputSettings

_GROUPED = (
    "The rows are grouped by their label in the order in which they are taken. Any model that follows the "
    "latest labels looks good on them."
)


def open_data(
    sources: Path | str | Sequence[Path | str],
    options: DataOptions | None = None,
    mapping: InputSettings | None = None,
) -> "DataFile":
    """Open files, and detect all that `options` and `mapping` leave open. Any fault raises `UsageError`."""
    named = [str(sources)] if isinstance(sources, Path | str) else list(map(str, sources))
    return DataFile(named, options or DataOptions(), mapping)


class DataFile:
    """One or more files, read as one.

    Opening it reads their start, and decides each column's role. Unless the flags leave nothing to decide, it
    then reads the times and labels of all the rows, for the `timeline`.
    """

    def __init__(self, sources: list[str], options: DataOptions, mapping: InputSettings | None) -> None:
        self._shaper = Shaper(mapping.features) if mapping else None
        self._parts = Parts(sources, options, self._shaper)
        self.path = Path(sources[0])
        self.title = self._parts.title
        self._taken_labels = LabelRuns()
        self._warnings: list[str] = []
        self._mapping: FileMapping | None = None
        self._fields = FileFields()
        self.signature = self._fields.signature
        """The fields of the rows that have been read, and of any model that the file continues."""
        self.copy: Sequence[str] = ()
        """The paths of `output.copy`, if the events are to carry those."""
        self.inherited_position: str | None = None
        """The name of the position in a model that the file continues."""
        self._indexed_fields: dict[MappedField, None] = {}
        with self._parts.faults_explained():
            groups = self._parts.row_groups()
            first = next(groups, None)
            if first is None or self._parts.first is None:
                raise self._no_rows(mapping)
            self._reader = self._parts.first
            if mapping:
                options = self._follow_mapping(mapping, options, first)
            self._roles = Roles(first, self._reader, options, self._mapping, self._fields)
            if not (first.features or self._roles.readings or self._mapping):
                raise BadDataError("no column is left to be a feature")
            self.timeline = Timeline(first, self._parts, self._roles, options)
            self._first_pass: Iterator[RowGroup] | None = chain([first], groups)
            """What opening has left unread, which spares the first pass a fresh start."""
            label = self._roles.column(ColumnRole.LABEL) or ""
            label_columns = self._label_columns(label, first, groups)
            self._label_coding = find_coding(label_columns, options, self._roles.decimal(label))
            self.task: Task = self._label_coding.task
            if self.timeline.needs_survey:
                self.timeline.survey(self._row_groups(), lambda group: self._single(group, ColumnRole.LABEL))

    def describe(self) -> list[str]:
        """The format, then a line for each role that some column has."""
        packing = f", in {self._reader.compression}" if self._reader.compression else ""
        lines = [f"{self.title.rstrip('/').rpartition('/')[2]}: {self._reader.description}{packing}"]
        parts = self._parts.parts
        if len(parts) > 1:
            lines.append(f"  files: {len(parts):,}, from {parts[0].name} to {parts[-1].name}")
        if self._mapping:
            lines.append("  features: as input.features maps them")
        details = {role: f" ({coding.describe()})" for role, coding in self.timeline.codings.items()}
        details[ColumnRole.LABEL] = f" ({self._label_coding.describe()})"
        for role in ColumnRole:
            if fields := self._roles.fields(role):
                title = "ignored" if role == ColumnRole.IGNORED else role
                lines.append(f"  {title}: {listed(fields, 30)}{details.get(role, '')}")
        return lines

    def skipped(self) -> str:
        """How many lines the latest pass has left out, and why."""
        counts = {reason: count for reason, count in self._parts.skipped.items() if count}
        total = sum(counts.values())
        lines = "1 line" if total == 1 else f"{total:,} lines"
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in counts.items())
        return f"{lines} ({reasons})" if total else lines

    def warnings(self) -> list[str]:
        """What may be wrong with the way the file is read. The list is complete once it has been read."""
        warnings = list(self._warnings)
        if self._taken_labels.are_grouped:
            warnings.append(_GROUPED)
        if self._shaper:
            warnings += self._shaper.warnings()
        if self._mapping:
            warnings += self._mapping.warnings()
        return warnings

    def has_several_types(self) -> bool:
        """Whether one of the warnings is that the rows seem to be of several event types."""
        return bool(self._shaper and any(self._shaper.types.warnings()))

    @property
    def followed_mapping(self) -> InputSettings | None:
        """The settings that list the features, with `--position` in them. None if the columns are those."""
        return self._mapping.settings if self._mapping else None

    def read_as(self, signature: Signature, knows: Knows, fit: Callable[[Field], Field | None]) -> None:
        """Before the first batch: read the columns as a saved model does. See `FileFields.inherit`."""
        self._fields.inherit(signature, knows, fit)
        with self._parts.faults_explained():
            self._roles.settle_features()

    def own_mapping(self) -> dict[str, Any] | None:
        """Once a file that follows no mapping is read: one that gives a row, as a dictionary, its features.

        None stands for every entry under its own name.
        """
        if not (self._reader.named and self._reader.tabular):
            return None
        return mapping_of_columns(self._roles.readings, self._indexed_fields, self.signature)

    @property
    def position(self) -> str | None:
        """The column of the places in which items were shown, unless a mapping has it."""
        return None if self._mapping else self._roles.column(ColumnRole.POSITION)

    @property
    def names_lists(self) -> bool:
        """Whether a column names each row's list."""
        return self._roles.column(ColumnRole.GROUP) is not None

    @property
    def position_name(self) -> str | None:
        """The name of the feature that is an item's position, if one is."""
        if self._mapping:
            return self._mapping.position
        if self.position is not None:
            return self._roles.readings[self.position].name
        names = {reading.name for reading in self._roles.readings.values()}
        return self.inherited_position if self.inherited_position in names else None

    def batches(self) -> Iterator[FileBatch]:
        """All the rows in the timeline's order, from the start, each time it is called. No batch is empty."""
        self._taken_labels = LabelRuns()
        for batch in in_whole_lists(
            in_order(self._in_file_order(), self.timeline.order, self.timeline.lists)
        ):
            events = self._with_positions(batch.events)
            self._taken_labels.add(events.label)
            yield replace(batch, events=events)

    def decisions(self, label_delay: int | None, labels: LabelSettings) -> dict[str, object]:
        """For `--json`: how the file is replayed with this delay and these settings. The keys are public."""
        is_timed = label_delay is None
        order = self.timeline.order
        return {
            "format": self._reader.format,
            "label": self._roles.column(ColumnRole.LABEL),
            "time": self._roles.column(ColumnRole.TIME),
            "group": self._roles.column(ColumnRole.GROUP),
            "order": order.name,
            "ties": order.ties if order.by_time else None,
            "label_time": self._roles.column(ColumnRole.LABEL_TIME) if is_timed else None,
            "label_delay": label_delay,
            "label_mode": labels.mode,
            "label_window_seconds": labels.least_window.total_seconds() if is_timed else None,
        }

    @property
    def label_mode(self) -> str:
        """The `labels.mode` in which the file's labels were sent: implicit if only positives have times."""
        is_implicit = self.task == "classification" and self.timeline.negatives_lack_times
        return "implicit" if is_implicit else "explicit"

    def _no_rows(self, mapping: InputSettings | None) -> BadDataError:
        if mapping and (mapping.features.where or mapping.features.explode):
            return BadDataError(
                f"there are no rows of data that input.features keeps; it skipped {self.skipped()}"
            )
        return BadDataError("there are no rows of data")

    def _label_columns(self, label: str, first: RowGroup, rest: Iterator[RowGroup]) -> Iterator[Column]:
        """The label's column in each group. Reading past the first makes the first pass start afresh."""
        for group in chain([first], rest):
            if group is not first:
                self._first_pass = None
            if label in group.columns:
                yield group.columns[label]

    def _follow_mapping(self, mapping: InputSettings, options: DataOptions, first: RowGroup) -> DataOptions:
        lists_features = mapping.features.fields or mapping.features.categorical
        if not (self._reader.tabular and self._reader.named):
            if lists_features:
                self._warnings.append("The file has no named fields, so input.features does not apply to it.")
            return options
        options, self._warnings = with_mapped_roles(options, mapping, first.columns)
        if lists_features:
            if options.position is not None:
                mapping = with_position(mapping, options.position, first.columns)
                options = replace(options, position=None)
            self._mapping = FileMapping(mapping, options, self._fields)
            self._mapping.check(first)
        return options

    def _row_groups(self) -> Iterator[RowGroup]:
        groups = self._first_pass or self._parts.row_groups()
        self._first_pass = None
        return groups

    def _in_file_order(self) -> Iterator[FileBatch]:
        next_row = 1
        with self._parts.faults_explained():
            for group, times, _ in self.timeline.timed(self._row_groups()):
                features = self._features(group)
                events = self._events(group, times, features, next_row)
                events = self._with_optional_columns(events, group, next_row)
                yield FileBatch(events, group.progress, features.spell)
                next_row += len(times)

    def _events(self, group: RowGroup, times: Ints, features: Features, first_row: int) -> Events:
        ids = numbered_ids(first_row, len(times))
        weights = np.nan_to_num(self._single(group, ColumnRole.WEIGHT), nan=1.0)
        labels = self._single(group, ColumnRole.LABEL)
        incumbent = self._single(group, ColumnRole.INCUMBENT)
        if not self.timeline.has_label_times:
            return Events(ids, times, features.rows, weights, labels, incumbent)
        if self.label_mode == "implicit":
            # The file marks its negatives, so a row without a label must not be learned as one.
            weights[np.isnan(labels)] = 0
        label_times = self.timeline.label_times(group, times)
        labels = np.where(np.isinf(label_times), np.nan, labels)
        return TimedEvents(ids, times, features.rows, weights, labels, incumbent, label_times)

    def _with_optional_columns(self, events: Events, group: RowGroup, first_row: int) -> Events:
        events = replace(events, group=list_names(group, self._roles.column(ColumnRole.GROUP), first_row))
        if column := self._roles.column(ColumnRole.PROPENSITY):
            events = replace(events, propensity=self._single(group, ColumnRole.PROPENSITY))
            if self._mapping and self._mapping.field_of(column):  # It lies in a record that is listed whole.
                events = without_field(events, self._mapping.feature_name(column))
        return replace(events, copied=self._copies(group)) if self.copy else events

    def _copies(self, group: RowGroup) -> Blobs:
        rows: list[dict[str, str]] = [{} for _ in group.lines]
        for path in self.copy:
            if column := column_at(group.columns, path):
                for row, text in zip(rows, texts_by_row(column, len(rows)).tolist(), strict=True):
                    if text:
                        row[path] = text.decode(errors="replace")
        return blobs_of(map(copies_as_bytes, rows))

    def _with_positions(self, events: Events) -> Events:
        """A row that was not shown has no outcome, whatever its label says."""
        if self.position_name is None:
            return events
        events = with_positions(events, self.position_name, may_be_null=self.position_name != INDEX)
        is_shown = events.is_shown
        return replace(
            events, label=np.where(is_shown, events.label, np.nan), weight=events.weight * is_shown
        )

    def _features(self, group: RowGroup) -> Features:
        if self._mapping:
            ready, columns = self._mapping.split(group, self._roles.column(ColumnRole.TIME))
        else:
            ready, columns = group.features, list(group.columns.values())
            self._indexed_fields |= dict.fromkeys(group.indexed_fields)
        by_column: list[ColumnFeatures] = []
        for column in columns:
            if reading := self._roles.reading(column):
                by_column += column_features(column, reading, self._roles.decimal(column.name))
        return gathered(len(group.lines), ready, by_column)

    def _single(self, group: RowGroup, role: ColumnRole) -> Floats:
        """Each row's value in the one column of this role, or NaN."""
        name = self._roles.column(role) or ""
        if name in group.columns:
            return group.columns[name].by_row(self._values(group.columns[name], role), len(group.lines))
        if role == ColumnRole.LABEL and not self._reader.nested and "." not in name:
            raise BadDataError(f"there is no column {quoted(name)}, which has the labels of the first file")
        return np.full(len(group.lines), np.nan)

    def _values(self, column: Column, role: ColumnRole) -> Floats:
        if role == ColumnRole.LABEL:
            return self._label_coding.read(column)
        values = read_numbers(column, self._roles.decimal(column.name))
        if role == ColumnRole.WEIGHT:
            column.refuse(values < 0, "is negative, which a weight cannot be")
        if role == ColumnRole.INCUMBENT and self.task == "classification":
            column.refuse(abs(values - 0.5) > 0.5, "is not a probability, which --incumbent must be")
        if role == ColumnRole.PROPENSITY:
            column.refuse(abs(values - 0.5) > 0.5, "is not between 0 and 1, which a propensity must be")
        return values
