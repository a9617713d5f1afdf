"""Nested Python records to columns, named as the Avro decoder names their features."""

import datetime
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from occfm.features.keys import INDEXED, MAX_INDEX
from occfm.features.rows import Rows, bounds_of
from occfm.kernels.arrays import Floats, Ints
from occfm_worker.datafiles.cells import cells_of
from occfm_worker.datafiles.chunks import Column, Features, Stored
from occfm_worker.datafiles.faults import BadDataError
from occfm_worker.datafiles.naming import names_id
from occfm_worker.datafiles.numbers import LARGEST

_PAIR_KEYS = ("name", "index", "key")
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_MOST_DEPTH = 64
_BAD_VECTOR = "a sparse vector needs an index from 0 to 2^62 - 1 and a finite value for each of its entries"


def child_name(parent: str, child: object) -> str:
    return f"{parent}.{child}" if parent else str(child)


def sparse_features(lengths: Ints, indices: Ints, values: Floats, lines: Ints) -> Features:
    bounds = bounds_of(lengths)
    if (wrong := (indices < 0) | (indices > MAX_INDEX) | ~(np.abs(values) <= LARGEST)).any():
        raise BadDataError(_BAD_VECTOR, lines[np.searchsorted(bounds, wrong.argmax(), "right") - 1])
    keys = indices.view(np.uint64) | np.uint64(INDEXED << 62)
    return Features(Rows(bounds, keys, values.astype(np.float32)))


@dataclass
class _Growing:
    stored: Stored
    rows: list[int] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)


class Flattener:
    """`typed` says that a schema chose the values' types, so that they tell what a column is for."""

    def __init__(self, lines: Ints, *, typed: bool) -> None:
        self._lines = lines
        self._typed = typed
        self._columns: dict[str, _Growing] = {}
        self._indexed: list[tuple[int, int, float]] = []

    def add_all(self, name: str, values: Sequence[Any]) -> "Flattener":
        """One value for each row."""
        for row, value in enumerate(values):
            self._add(row, name, value, 0)
        return self

    def columns(self) -> dict[str, Column]:
        return {name: self._column(name, growing) for name, growing in self._columns.items()}

    def features(self) -> tuple[Features, ...]:
        if not self._indexed:
            return ()
        rows, indices, values = zip(*self._indexed, strict=True)
        lengths = np.bincount(rows, minlength=len(self._lines))
        return (sparse_features(lengths, np.array(indices, np.int64), np.array(values, float), self._lines),)

    def _column(self, name: str, growing: _Growing) -> Column:
        rows, cells = np.array(growing.rows, np.int64), cells_of(growing.texts)
        return Column(name, lambda: cells, self._lines[rows], rows, growing.stored)

    def _add(self, row: int, name: str, value: Any, depth: int) -> None:
        if depth > _MOST_DEPTH:
            raise BadDataError(f"values are nested more than {_MOST_DEPTH} deep", self._lines[row])
        if isinstance(value, dict):
            self._add_record(row, name, value, depth + 1)
        elif isinstance(value, list):
            self._add_list(row, name, value, depth + 1)
        elif value is not None:
            text, stored = _spelt(value)
            if name not in self._columns:
                self._columns[name] = _Growing(stored if self._typed else "unknown")
            self._columns[name].rows.append(row)
            self._columns[name].texts.append(text)

    def _add_record(self, row: int, name: str, record: dict[str, Any], depth: int) -> None:
        if isinstance(values := record.get("values"), list) and "indices" in record:
            # Spark stores a dense vector with no indices, and its type and size beside it.
            indices = range(len(values)) if record["indices"] is None else record["indices"]
            if not isinstance(indices, list | range) or len(indices) != len(values):
                raise BadDataError(_BAD_VECTOR, self._lines[row])
            for index, value in zip(indices, values, strict=True):
                self._add_indexed(row, index, value)
            record = {key: value for key, value in record.items() if key not in vector_fields(name)}
        for key, value in record.items():
            self._add(row, child_name(name, key), value, depth)

    def _add_list(self, row: int, name: str, items: list[Any], depth: int) -> None:
        """Numbers are told apart by their position. Texts and ids are several values of one column."""
        for position, item in enumerate(items):
            if isinstance(item, tuple):  # An entry of an Arrow map.
                self._add(row, child_name(name, item[0]), item[1], depth)
            elif isinstance(item, dict) and "value" in item and (key := _pair_key(item)) is not None:
                if isinstance(key, str):
                    self._add(row, child_name(name, key), item["value"], depth)
                else:
                    self._add_indexed(row, key, item["value"])
            elif isinstance(item, float | list) or (type(item) is int and not names_id(name)):
                self._add(row, child_name(name, position), item, depth)
            else:
                self._add(row, name, item, depth)

    def _add_indexed(self, row: int, index: Any, value: Any) -> None:
        usable = type(value) in (int, float) and abs(value) <= LARGEST
        if type(index) is not int or not 0 <= index <= MAX_INDEX or not usable:
            raise BadDataError(_BAD_VECTOR, self._lines[row])
        self._indexed.append((row, index, value))


def vector_fields(name: str) -> tuple[str, ...]:
    """The fields that a sparse vector uses up, in the record of this name."""
    return ("indices", "values", "type", "size") if name else ("indices", "values")


def _pair_key(item: dict[str, Any]) -> Any:
    return next((item[key] for key in _PAIR_KEYS if key in item), None)


def _spelt(value: Any) -> tuple[str, Stored]:
    match value:
        case str():
            return value.strip(), "text"
        case bool():
            return ("true" if value else "false"), "text"
        case int():
            return str(value), "whole"
        case float():
            return repr(value), "fractional"
        case bytes():
            return value.hex(), "text"
        case datetime.datetime():
            moment = value.replace(tzinfo=value.tzinfo or datetime.UTC)
            return str((moment - _EPOCH) // datetime.timedelta(milliseconds=1)), "time"
        case datetime.date():
            return _spelt(datetime.datetime.combine(value, datetime.time()))
    return str(value), "unknown"
