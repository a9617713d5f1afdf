"""The records of JSON Lines, Avro and nested Parquet as columns, which get roles as a table's do."""

import datetime
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np

from occfm.features.encoding import Encoder
from occfm.features.field_reader import FieldReader
from occfm.features.flattening import UNMAPPED, Flattener, IndexColumn, ValueColumn
from occfm.features.mapping import MappedField
from occfm.features.signature import Kind, Signature
from occfm.features.timestamps import Moment, in_unit, milliseconds_of
from occfm.features.values import as_text
from occfm.kernels.arrays import Ints
from occfm_worker.datafiles.cells import cells_of
from occfm_worker.datafiles.faults import BadDataError
from occfm_worker.datafiles.inference.naming import names_id
from occfm_worker.datafiles.row_groups import Column, Features, RowGroup, Stored

_AMOUNTS, _IDS = MappedField(kind=Kind.ANY), MappedField(kind=Kind.CATEGORY)


_STORED: dict[type, Stored] = {
    int: "whole",
    float: "fractional",
    **dict.fromkeys((str, bool, bytes), "text"),
    **dict.fromkeys((Moment, datetime.datetime, datetime.date), "time"),
}


def row_group_of(records: list[dict[str, Any]], lines: Ints, progress: float, *, typed: bool) -> RowGroup:
    """A row for each record. `typed` says that a schema chose the values' types."""
    nested = NestedColumns(lines, typed=typed)
    nested.add("", records)
    return RowGroup(lines, nested.columns(), progress, nested.features(), lambda _: records)


def vector_fields(name: str) -> tuple[str, ...]:
    """The fields that a sparse vector uses up, in the record of this name. Spark adds its type and size."""
    return ("indices", "values", "type", "size") if name else ("indices", "values")


class NestedColumns:
    """Collects nested values under the names that the mapper gives them."""

    def __init__(self, lines: Ints, *, typed: bool) -> None:
        self._lines = lines
        self._typed = typed
        self._flattener = _GuessingFlattener(FieldReader(Signature.by_type()))

    def add(self, name: str, values: Sequence[Any]) -> None:
        """Add a field that has one value, of any shape, in each row."""
        self._flattener.add_values(name, UNMAPPED, np.arange(len(values)), list(values))
        self._raise_first_fault()

    def columns(self) -> dict[str, Column]:
        """The named values."""
        parts: dict[str, list[ValueColumn]] = defaultdict(list)
        for column in self._flattener.columns:
            if isinstance(column, ValueColumn):
                parts[column.name].append(column)
        return {name: self._column(name, each) for name, each in parts.items()}

    def features(self) -> tuple[Features, ...]:
        """The values that have indices. They are features already, and need no role."""
        indexed = [column for column in self._flattener.columns if isinstance(column, IndexColumn)]
        if not indexed:
            return ()
        encoder = Encoder(self._flattener)
        for column in indexed:
            encoder.add(column)
        self._raise_first_fault()
        return (Features(encoder.rows(len(self._lines))),)

    def _raise_first_fault(self) -> None:
        if faults := self._flattener.faults:
            row = min(faults)
            raise BadDataError(
                f"{faults[row]}, so this is no sound record or sparse vector", self._lines[row]
            )

    def _column(self, name: str, parts: list[ValueColumn]) -> Column:
        rows = np.concatenate([part.rows for part in parts])
        values = list(chain.from_iterable(part.values for part in parts))
        types = set().union(*(part.types for part in parts))
        order = np.argsort(rows, kind="stable")
        stored: Stored = "quoted" if types == {str} else "unknown"
        if self._typed:
            stored = _STORED.get(type(values[order[0]]), "unknown")
        return Column(
            name,
            lambda: cells_of(_texts_of(values, types)).take(order),
            self._lines[rows[order]],
            rows[order],
            stored,
            np.array(values)[order] if types == {float} else None,
            flat=False,
        )


class _GuessingFlattener(Flattener):
    """Makes two guesses, outside arrays, at what a mapping would say.

    `indices` beside `values` are a sparse vector, and whole numbers in a list are ids if its name says so.
    """

    def add_records(self, name: str, field: MappedField, rows: Ints, records: list[Any]) -> None:
        if field.kind is None and any("indices" in record for record in records):
            records = [self._without_vector(name, *each) for each in zip(rows.tolist(), records, strict=True)]
        super().add_records(name, field, rows, records)

    def add_arrays(self, name: str, field: MappedField, rows: Ints, arrays: list[Any]) -> None:
        if field.kind is not None:
            super().add_arrays(name, field, rows, arrays)
        elif not names_id(name):
            super().add_arrays(name, _AMOUNTS, rows, arrays)
        else:
            has_ids = np.array([{float, list, dict}.isdisjoint(map(type, array)) for array in arrays])
            for options, chosen in ((_IDS, np.flatnonzero(has_ids)), (_AMOUNTS, np.flatnonzero(~has_ids))):
                super().add_arrays(name, options, rows[chosen], [arrays[place] for place in chosen])

    def _without_vector(self, name: str, row: int, record: dict[str, Any]) -> dict[str, Any]:
        """Add the record's sparse vector, if it has one, and return its other fields."""
        values = record.get("values")
        if "indices" not in record or not isinstance(values, list):
            return record
        # Spark stores a dense vector with no indices.
        indices = range(len(values)) if record["indices"] is None else record["indices"]
        if isinstance(indices, list | range) and len(indices) == len(values):
            self.add_pairs(name, _AMOUNTS, ((row, *entry) for entry in zip(indices, values, strict=True)))
        else:
            self.refuse(row, "indices and values are not lists of one length")
        return {key: value for key, value in record.items() if key not in vector_fields(name)}


def _texts_of(values: list[Any], types: set[type]) -> Iterator[str]:
    if types == {int}:
        return map(str, values)
    return map(str.strip if types == {str} else _text_of, values)


def _text_of(value: Any) -> str:
    """The value as a table's cell would hold it. A time is in milliseconds."""
    match value:
        case Moment():
            return str(in_unit(value, "ms"))
        case datetime.datetime():
            return str(milliseconds_of(value))
        case datetime.date():
            return _text_of(datetime.datetime.combine(value, datetime.time()))
        case bool() | bytes():
            return as_text(value) or ""
    return str(value).strip()
