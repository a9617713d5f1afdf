"""A data file of any format, as a stream of labelled events."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

import numpy as np

from occfm.kernels.arrays import Floats, Ints
from occfm.solvers.learner import Task
from occfm_worker.datafiles.batch import FileBatch, TimedEvents, numbered_ids
from occfm_worker.datafiles.chunks import Chunk, Column, Features
from occfm_worker.datafiles.delay import TimeSpan, are_sent
from occfm_worker.datafiles.faults import BadDataError, listed, quoted
from occfm_worker.datafiles.features import category_entries, gathered, numeric_entries, plain_ids
from occfm_worker.datafiles.formats import find_layout
from occfm_worker.datafiles.labels import find_coding
from occfm_worker.datafiles.numbers import read_numbers
from occfm_worker.datafiles.options import DataOptions
from occfm_worker.datafiles.ordering import in_time_order
from occfm_worker.datafiles.roles import ColumnRole, Roles
from occfm_worker.datafiles.source import FileBytes
from occfm_worker.datafiles.times import TimeCoding, find_label_time_coding, find_time_coding
from occfm_worker.engine.records import FOREVER, Events
from occfm_worker.errors import UsageError

_NOT_NUMERIC = "; mend it, or name the column in --categorical or --ignore"

_ONLY_POSITIVES = "; if only positives have one, use --set labels.mode=implicit"
_CENTURY_MS = 36_500 * 86_400_000


def open_data(path: Path | str, options: DataOptions | None = None) -> "DataFile":
    """Detects all that `options` leaves open. A fault, here or in a later batch, raises `UsageError`."""
    return DataFile(Path(path), options or DataOptions())


class DataFile:
    def __init__(self, path: Path, options: DataOptions) -> None:
        self.path = path
        self._options = options
        self._unit = "line"
        self.in_time_order = options.order == "time" or options.label_time is not None
        with self._faults_explained():
            self._source = FileBytes(path)
            self._layout = find_layout(self._source, options)
            self._unit = self._layout.unit
            chunks = self._layout.chunks()
            if (first := next(chunks, None)) is None:
                raise BadDataError("there are no rows of data")
            self._roles = roles = Roles(first, self._layout, options)
            if not (
                first.features or roles.fields(ColumnRole.NUMERIC) or roles.fields(ColumnRole.CATEGORICAL)
            ):
                raise BadDataError("no column is left to be a feature")
            self._time_codings: dict[ColumnRole, TimeCoding] = {}
            if (time := roles.column(ColumnRole.TIME)) is not None:
                coding = find_time_coding(first.columns[time], options.time_format, roles.decimal(time))
                self._time_codings[ColumnRole.TIME] = coding
                if (label_time := roles.column(ColumnRole.LABEL_TIME)) is not None:
                    self._time_codings[ColumnRole.LABEL_TIME] = find_label_time_coding(
                        first.columns.get(label_time), coding, options.time_format
                    )
            elif self.in_time_order:
                flag = "--order time" if options.label_time is None else "--label-time"
                raise BadDataError(f"{flag} needs a column of the events' times; name it with --time")
            label = roles.column(ColumnRole.LABEL) or ""
            read = [first]
            labels = (c.columns[label] for c in chain([first], _noted(chunks, read)) if label in c.columns)
            self._label_coding = find_coding(labels, options, roles.decimal(label))
            # Unless finding the labels took it further, the first pass goes on from here.
            self._first_pass = chain(read, chunks) if len(read) == 1 else None
        self.task: Task = self._label_coding.task
        self.has_times = bool(self._time_codings)

    def describe(self) -> list[str]:
        """The format, then a line for each role that some column has."""
        packing = f", in {self._source.compression}" if self._source.compression else ""
        details = {role: f" ({coding.describe()})" for role, coding in self._time_codings.items()}
        details[ColumnRole.LABEL] = f" ({self._label_coding.describe()})"
        return [f"{self.path.name}: {self._layout.description}{packing}"] + [
            f"  {'ignored' if role == ColumnRole.IGNORED else role}: "
            f"{listed(fields, 30)}{details.get(role, '')}"
            for role in ColumnRole
            if (fields := self._roles.fields(role))
        ]

    def batches(self) -> Iterator[FileBatch]:
        """All the rows, from the start, each time it is called. No batch is empty."""
        batches = self._in_file_order()
        return in_time_order(batches) if self.in_time_order else batches

    def time_span(self, mode: str) -> TimeSpan:
        """Reads the whole file, and refuses it if a label that `mode` sends does not say when."""
        events, first, last, longest, early = 0, FOREVER, 0, 0, 0
        with self._faults_explained():
            for chunk in self._layout.chunks():
                times, label_times = self._times(chunk, 0), self._single(chunk, ColumnRole.LABEL_TIME)
                sent = are_sent(self._single(chunk, ColumnRole.LABEL), mode)
                if (wrong := sent & np.isnan(label_times)).any():
                    advice = "" if mode == "implicit" else _ONLY_POSITIVES
                    raise BadDataError(
                        f"the row has a label, but no label time{advice}", chunk.lines[wrong.argmax()]
                    )
                if (wrong := times < 0).any():
                    raise BadDataError("--label-time needs times from 1970 on", chunk.lines[wrong.argmax()])
                delays = (label_times - times)[sent]
                if (wrong := np.abs(delays) > _CENTURY_MS).any():
                    raise BadDataError(
                        "the label's time is over a century from the event's; are they in one unit?",
                        chunk.lines[sent][wrong.argmax()],
                    )
                events, early = events + len(times), early + int(np.sum(delays < 0))
                first, last = min(first, times.min()), max(last, label_times[sent].max(initial=times.max()))
                longest = delays.max(initial=longest)
        return TimeSpan(*map(int, (events, first, last, longest, early)))

    @contextmanager
    def _faults_explained(self) -> Iterator[None]:
        try:
            yield
        except BadDataError as fault:
            where = "" if fault.line is None else f", {self._unit} {fault.line}"
            raise UsageError(f"{self.path}{where}: {fault}") from None

    def _in_file_order(self) -> Iterator[FileBatch]:
        chunks, self._first_pass = self._first_pass or self._layout.chunks(), None
        row, last_time = 1, 0
        with self._faults_explained():
            for chunk in chunks:
                size = len(chunk.lines)
                features = self._features(chunk)
                times = self._times(chunk, last_time)
                weights = np.nan_to_num(self._single(chunk, ColumnRole.WEIGHT), nan=1.0)
                labels, incumbent = (
                    self._single(chunk, ColumnRole.LABEL),
                    self._single(chunk, ColumnRole.INCUMBENT),
                )
                columns = (numbered_ids(row, size), times, features.rows, weights, labels, incumbent)
                events = Events(*columns)
                if ColumnRole.LABEL_TIME in self._time_codings:
                    events = TimedEvents(*columns, self._single(chunk, ColumnRole.LABEL_TIME))
                yield FileBatch(events, chunk.progress, features.spell)
                row, last_time = row + size, int(times[-1])

    def _features(self, chunk: Chunk) -> Features:
        roles, entries = self._roles, []
        for name, column in chunk.columns.items():
            role = roles.role(column)
            if role == ColumnRole.NUMERIC:
                numbers = read_numbers(column, roles.decimal(name), _NOT_NUMERIC)
                entries.append(numeric_entries(column, roles.field(name), numbers))
            elif role == ColumnRole.CATEGORICAL:
                cells = column.cells
                if name in roles.whole_ids:
                    cells = plain_ids(column, roles.whole_ids[name])
                elif name in roles.booleans:
                    cells = cells.rewritten(np.arange(cells.size), lambda text, _: text.lower())
                entries.append(category_entries(column, roles.field(name), cells))
        return gathered(len(chunk.lines), chunk.features, entries)

    def _single(self, chunk: Chunk, role: ColumnRole) -> Floats:
        """Each row's value in the one column of this role, or NaN."""
        column = chunk.columns.get(self._roles.column(role) or "")
        if column is None:
            return np.full(len(chunk.lines), np.nan)
        return column.by_row(self._values(column, role), len(chunk.lines))

    def _values(self, column: Column, role: ColumnRole) -> Floats:
        if role == ColumnRole.LABEL:
            return self._label_coding.read(column)
        if role in self._time_codings:
            return self._time_codings[role].read(column)
        values = read_numbers(column, self._roles.decimal(column.name))
        if role == ColumnRole.WEIGHT and (wrong := values < 0).any():
            raise column.fault(int(wrong.argmax()), "is negative, which a weight cannot be")
        if (
            role == ColumnRole.INCUMBENT
            and self.task == "classification"
            and (wrong := abs(values - 0.5) > 0.5).any()
        ):
            raise column.fault(int(wrong.argmax()), "is not a probability, which --incumbent must be")
        return values

    def _times(self, chunk: Chunk, last_time: int) -> Ints:
        """In file order, a row with no time takes that of the row before it."""
        if not self.has_times:
            return np.zeros(len(chunk.lines), np.int64)
        times = self._single(chunk, ColumnRole.TIME)
        if (absent := np.isnan(times)).any():
            if self.in_time_order:
                name = quoted(self._roles.field(self._roles.column(ColumnRole.TIME) or ""))
                raise BadDataError(f"column {name} has no time to sort by", chunk.lines[absent.argmax()])
            latest = np.maximum.accumulate(np.where(absent, -1, np.arange(len(times))))
            times = np.where(latest < 0, last_time, times[latest])
        return times.astype(np.int64)


def _noted(chunks: Iterator[Chunk], read: list[Chunk]) -> Iterator[Chunk]:
    for chunk in chunks:
        read[1:] = [chunk]
        yield chunk
