"""The records of JSON Lines, Avro and nested Parquet as columns, which get roles as a table's do."""

import datetime
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np

from occfm.features.conforming import PADDING, is_absent
from occfm.features.encoding import Encoder
from occfm.features.field_reader import FieldReader
from occfm.features.flattening import UNMAPPED, Flattener, IndexColumn, ValueColumn
from occfm.features.id_names import names_id
from occfm.features.mapping import MappedField, child_name
from occfm.features.signature import Field, Kind, Signature
from occfm.features.timestamps import Moment, in_unit, milliseconds_of
from occfm.features.values import as_text
from occfm.kernels.arrays import Ints
from occfm_worker.datafiles.cells import cells_of
from occfm_worker.datafiles.faults import BadDataError
from occfm_worker.datafiles.row_groups import Column, Features, RowGroup, Stored

_AMOUNTS, _IDS = MappedField(kind=Kind.ANY), MappedField(kind=Kind.CATEGORY)


_STORED: dict[type, Stored] = {
    int: "whole",
    float: "fractional",
    str: "text",
    bool: "boolean",
    bytes: "bytes",
    **dict.fromkeys((Moment, datetime.datetime, datetime.date), "time"),
}


def row_group_of(records: list[dict[str, Any]], lines: Ints, progress: float, *, typed: bool) -> RowGroup:
    """A row for each record. `typed` says that a schema chose the values' types."""
    nested = NestedColumns(lines, typed=typed)
    nested.add("", records)
    return nested.row_group(progress)._replace(records=lambda _: records)


def vector_fields(name: str) -> tuple[str, ...]:
    """The fields that a sparse vector uses up, in the record of this name. Spark adds its type and size."""
    return ("indices", "values", "type", "size") if name else ("indices", "values")


class NestedColumns:
    """Collects nested values under the names that the mapper gives them."""

    def __init__(self, lines: Ints, *, typed: bool) -> None:
        self._lines = lines
        self._typed = typed
        self._flattener = _GuessingFlattener()

    def add(self, name: str, values: Sequence[Any]) -> None:
        """Add a field that has one value, of any shape, in each row."""
        self._flattener.add_values(name, UNMAPPED, np.arange(len(values)), list(values))
        self._raise_first_fault()

    def row_group(self, progress: float) -> RowGroup:
        """All that has been added."""
        indexed_fields = list(self._flattener.indexed_fields)
        return RowGroup(
            self._lines, self._columns(), progress, self._features(), indexed_fields=indexed_fields
        )

    def _columns(self) -> dict[str, Column]:
        parts: dict[str, list[ValueColumn]] = defaultdict(list)
        for column in self._flattener.columns:
            if isinstance(column, ValueColumn):
                parts[column.name].append(column)
        lists = self._lists_of(parts.keys())
        return {name: self._column(name, each, lists.get(name)) for name, each in parts.items()}

    def _lists_of(self, names: Collection[str]) -> dict[str, Field]:
        """The list that each of these columns is a part of, if any."""
        arrays = self._flattener.arrays
        items = {name: name for name in names if name in arrays}
        steps = {name: name.rpartition(".") for name in names if name not in arrays}
        positions = {
            name: array for name, (array, _, last) in steps.items() if array in arrays and last.isdecimal()
        }
        kinds = dict.fromkeys(items, Kind.CATEGORY)
        kinds |= {array: Kind.ANY if array in items else Kind.NUMBER for array in positions.values()}
        return {name: Field(array, kinds[array], is_list=True) for name, array in (items | positions).items()}

    def _features(self) -> tuple[Features, ...]:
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

    def _column(self, name: str, parts: list[ValueColumn], of_list: Field | None) -> Column:
        rows = np.concatenate([part.rows for part in parts])
        values = list(chain.from_iterable(part.values for part in parts))
        types = set().union(*(part.types for part in parts))
        order = np.argsort(rows, kind="stable")
        stored: Stored = "quoted" if types == {str} else "unknown"
        if self._typed or types in ({bool}, {bytes}):
            stored = _STORED.get(type(values[order[0]]), "unknown")
        return Column(
            name,
            lambda: cells_of(_texts_of(values, types)).take(order),
            self._lines[rows[order]],
            rows[order],
            stored,
            np.array(values)[order] if types == {float} else None,
            flat=False,
            values=lambda: (values, order),
            of_list=of_list,
        )


class _GuessingFlattener(Flattener):
    """Makes two guesses, outside arrays, at what a mapping would say.

    `indices` beside `values` are a sparse vector, and whole numbers in a list are ids if its name says so.
    """

    def __init__(self) -> None:
        super().__init__(FieldReader(Signature.by_type()))
        self.arrays: set[str] = set()
        """The names of the arrays that have had single values as items."""
        self.indexed_fields: dict[MappedField, None] = {}
        """Those that a mapping would list for the indexed values."""

    def add_pairs(self, name: str, field: MappedField, pairs: Iterable[tuple[int, Any, Any]]) -> None:
        top_name = name.partition(".")[0]
        listed = list(pairs)
        if not all(isinstance(key, str) for _, key, _ in listed):
            self.indexed_fields[MappedField((top_name,), top_name)] = None
        super().add_pairs(name, field, listed)

    def add_records(self, name: str, field: MappedField, rows: Ints, records: list[Any]) -> None:
        if field.kind is None and any("indices" in record for record in records):
            records = [self._without_vector(name, *each) for each in zip(rows.tolist(), records, strict=True)]
        super().add_records(name, field, rows, records)

    def add_arrays(self, name: str, field: MappedField, rows: Ints, arrays: list[Any]) -> None:
        if any(not isinstance(item, dict | list) for array in arrays for item in array):
            self.arrays.add(name)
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
            path, keyed_by = (tuple(child_name(name, part).split(".")) for part in ("values", "indices"))
            self.indexed_fields[MappedField(path, name, keyed_by=keyed_by)] = None
            super().add_pairs(name, _AMOUNTS, ((row, *entry) for entry in zip(indices, values, strict=True)))
        else:
            self.refuse(row, "indices and values are not lists of one length")
        return {key: value for key, value in record.items() if key not in vector_fields(name)}


def _texts_of(values: list[Any], types: set[type]) -> Iterator[str]:
    if types == {int}:
        return map(str, values)
    if types == {str}:
        return (text.strip(PADDING) for text in values)
    return map(_text_of, values)


def _text_of(value: Any) -> str:
    """The value as a table's cell would hold it. A time is in milliseconds."""
    match value:
        case Moment():
            return str(in_unit(value, "ms"))
        case datetime.datetime():
            return str(milliseconds_of(value))
        case datetime.date():
            return _text_of(datetime.datetime.combine(value, datetime.time()))
        case bool() | bytes() | float():
            return "" if is_absent(value) else as_text(value) or str(value)
    return str(value).strip(PADDING)
