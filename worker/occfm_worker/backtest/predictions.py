"""A table with one row for each event: what every candidate predicted, and the label if it came."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute
import pyarrow.csv
import pyarrow.parquet

from occfm.kernels.arrays import Floats
from occfm.solvers.losses import probabilities
from occfm_worker.backtest.run import Run
from occfm_worker.engine.records import Blobs, Predictions, StepOutput
from occfm_worker.formats.copies import copies_in

_OUTCOME_COLUMNS = ("label", "weight", "incumbent")
_ROW_GROUP = 1 << 18


class PredictionTable:
    """Collects a run's outputs, and writes them as CSV or Parquet, by the suffix of `path`.

    Labels come later than their events, so both wait in temporary files until `write` joins them.
    """

    def __init__(self, path: Path, run: Run) -> None:
        self._path = path
        self._task = run.engine.settings.task
        self._first_number = run.engine.statistics().events
        self._events = 0
        self._has_incumbent = False
        self._has_times = run.info.real_times
        self._learners = run.names
        self._copies = list(dict.fromkeys(run.info.copies))
        times = [("time", pa.timestamp("ms", "UTC"))] if self._has_times else []
        usual = [("id", pa.string()), *times, *_doubles(run.names)]
        taken = {*(name for name, _ in usual), *_OUTCOME_COLUMNS}
        held = [f"{name}_held" for name in run.names]
        copies = _renamed([(path, pa.string()) for path in self._copies], taken)
        of_lists = _renamed([("group", pa.string()), *_doubles(["position", "propensity", *held])], taken)
        self._unfilled = {name for name, _ in of_lists}
        """The columns that are left out unless some event has a value for them."""
        self._predictions = _Spool(path.parent, [*usual, *of_lists, *copies])
        self._outcomes = _Spool(path.parent, [("row", pa.int64()), *_doubles(_OUTCOME_COLUMNS)])

    def add(self, output: StepOutput) -> None:
        """Takes the predictions and the examples of the next step."""
        predictions, examples = output.predictions, output.examples
        times = [predictions.time_ms] if self._has_times else []
        usual = [_texts(predictions.ids), *times, *self._predicted(output.scores).T]
        self._predictions.add([*usual, *self._list_columns(output, len(usual)), *self._copied(predictions)])
        rows = examples.number - self._first_number
        self._outcomes.add([rows, examples.label, examples.weight, examples.incumbent])
        self._events += len(predictions)
        self._has_incumbent |= not np.isnan(examples.incumbent).all()

    def write(self) -> None:
        """Writes the file, with the events in the order of their scoring."""
        outcome_names = _OUTCOME_COLUMNS if self._has_incumbent else _OUTCOME_COLUMNS[:-1]
        outcomes = self._outcomes_by_row(outcome_names)
        kept = [field for field in self._predictions.schema if field.name not in self._unfilled]
        schema = pa.schema([*kept, *_doubles(outcome_names)])
        as_csv = self._path.suffix.lower() == ".csv"
        if as_csv:
            headings = _without_formulas(pa.chunked_array([schema.names])).to_pylist()
            schema = pa.schema(zip(headings, schema.types, strict=True))
        writer_class = pyarrow.csv.CSVWriter if as_csv else pyarrow.parquet.ParquetWriter
        with writer_class(self._path, schema) as writer:
            start = 0
            for table in self._predictions.tables():
                stop = start + len(table)
                columns = [table[field.name] for field in kept]
                if as_csv:
                    columns = [
                        _without_formulas(each) if each.type == pa.string() else each for each in columns
                    ]
                known = [_numbers(column[start:stop]) for column in outcomes]
                writer.write_table(pa.table([*columns, *known], schema=schema))
                start = stop

    def _predicted(self, scores: Floats) -> Floats:
        return probabilities(scores) if self._task == "classification" else scores

    def _list_columns(self, output: StepOutput, first_column: int) -> list[pa.Array]:
        """The group, the position, the propensity, and each learner's score in the first place."""
        lists = output.lists
        columns: list[pa.Array | None] = [None] * (3 + len(self._learners))
        if lists is not None:
            columns[0] = pyarrow.compute.if_else(lists.keys != 0, _texts(lists.group), None)
            columns[2] = None if lists.propensity is None else _numbers(lists.propensity)
        if lists is not None and lists.position is not None:
            columns[1] = _numbers(np.where(np.isinf(lists.position), np.nan, lists.position))
            columns[3:] = map(pa.array, self._predicted(lists.scores).T)
        fields = list(self._predictions.schema)[first_column : first_column + len(columns)]
        pairs = list(zip(fields, columns, strict=True))
        self._unfilled -= {field.name for field, column in pairs if column is not None}
        count = len(output.predictions)
        return [pa.nulls(count, field.type) if column is None else column for field, column in pairs]

    def _copied(self, predictions: Predictions) -> list[pa.Array]:
        if not self._copies or predictions.copied is None:
            return [pa.nulls(len(predictions), pa.string()) for _ in self._copies]
        rows = list(map(copies_in, predictions.copied.tolist()))
        return [pa.array([row.get(path) for row in rows], pa.string()) for path in self._copies]

    def _outcomes_by_row(self, names: Sequence[str]) -> Floats:
        """These columns in the shape (names, events), with NaN for an event that got no outcome."""
        outcomes = np.full((len(names), self._events), np.nan)
        for table in self._outcomes.tables():
            rows = table["row"].to_numpy()
            # A run from a checkpoint also learns events that were scored before it began.
            is_of_this_run = rows >= 0
            for column, name in zip(outcomes, names, strict=True):
                column[rows[is_of_this_run]] = table[name].to_numpy()[is_of_this_run]
        return outcomes


class _Spool:
    """Columns in a temporary file, which are read back once, in tables of about a row group."""

    def __init__(self, folder: Path, fields: Sequence[tuple[str, pa.DataType]]) -> None:
        self.schema = pa.schema(fields)
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._writer = pa.ipc.new_stream(self._file, self.schema)

    def add(self, columns: Sequence[object]) -> None:
        self._writer.write_batch(pa.record_batch(list(columns), schema=self.schema))

    def tables(self) -> Iterator[pa.Table]:
        self._writer.close()
        with self._file as file:
            file.seek(0)
            batches = []
            rows = 0
            for batch in pa.ipc.open_stream(file):
                batches.append(batch)
                rows += len(batch)
                if rows >= _ROW_GROUP:
                    yield pa.Table.from_batches(batches)
                    batches = []
                    rows = 0
            if rows:
                yield pa.Table.from_batches(batches)


def _doubles(names: Sequence[str]) -> list[tuple[str, pa.DataType]]:
    return [(name, pa.float64()) for name in names]


def _renamed(fields: Sequence[tuple[str, pa.DataType]], taken: set[str]) -> list[tuple[str, pa.DataType]]:
    """The fields with an underscore after any name that is taken. Their own names are then taken too."""
    renamed = []
    for wanted, kind in fields:
        name = wanted
        while name in taken:
            name += "_"
        taken.add(name)
        renamed.append((name, kind))
    return renamed


def _texts(blobs: Blobs) -> pa.Array:
    texts = pa.LargeStringArray.from_buffers(len(blobs.bounds) - 1, *map(pa.py_buffer, blobs))
    return texts.cast(pa.string())


def _numbers(values: Floats) -> pa.Array:
    """`from_pandas` makes NaN a null."""
    return pa.array(values, from_pandas=True)


def _without_formulas(text: pa.ChunkedArray) -> pa.ChunkedArray:
    """Puts an apostrophe before any text that a spreadsheet would take for a formula, even inside quotes."""
    marked = pyarrow.compute.replace_substring_regex(text, r"^(\s*[=+\-@]|[\t\r])", r"'\1")
    is_negative_number = pyarrow.compute.match_substring_regex(text, r"^-\d+$")
    return pyarrow.compute.if_else(is_negative_number, text, marked)
