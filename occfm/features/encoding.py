"""Reads each value of a column as a number or a category, gives it its key, and lays out the rows."""

import math
import struct
from collections.abc import Iterable
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from occfm.features.conforming import Misfit, conformed
from occfm.features.flattening import Flattener, IndexColumn, ValueColumn
from occfm.features.keys import CATEGORY, INDEXED, NUMERIC, hash_bytes, tagged, zero_key
from occfm.features.rows import LARGEST, Rows
from occfm.features.signature import TIDIED, Kind, hash_of_name
from occfm.features.values import PLAIN_NUMBERS, as_float
from occfm.features.words import words_of
from occfm.kernels.arrays import Bytes, Floats32, Ints, Keys, unsigned
from occfm.kernels.jit import kernel


class Feature(NamedTuple):
    """One feature of one event, with the name that its key was hashed from."""

    key: int
    name: str
    """`price` for a number, `country=NZ` for a category, `17` for an index."""
    value: float


def names_by_key(features: Iterable[Feature]) -> dict[int, str]:
    """The names of an event's features, with those of the markers that its zeros may have become."""
    names = {}
    for key, name, value in features:
        names[key] = name
        if value == 0 and key >> 62 == NUMERIC:
            names[int(zero_key(np.uint64(key)))] = f"{name}=0"
    return names


class Encoder:
    """Collects the features of a batch, column by column. It reports bad values to the flattener."""

    def __init__(self, flattener: Flattener) -> None:
        self._flattener = flattener
        # A run is a stretch of features of one name. Each has three numbers here: see `_sort_into_rows`.
        self._runs: list[int] = []
        self._names: list[str] = []
        self._rows: list[Ints] = []
        self._categories: list[str | int] = []
        self._texts: list[str] = []
        """Each run's categories, with a zero after each."""
        self._numbers: list[float] = []
        self._indices: list[int] = []

    def add(self, column: ValueColumn | IndexColumn) -> None:
        """Add the features of one column."""
        if isinstance(column, IndexColumn):
            self._add_indexed(column)
            return
        kind, form = column.reading.kind, column.reading.form
        if column.types == {str} and (kind is Kind.ANY or (kind is Kind.CATEGORY and form not in TIDIED)):
            self._add_categories(column.name, column.rows, column.values)
        elif column.types == {int} and kind is Kind.CATEGORY:
            digits = "%d\0" * len(column.values) % tuple(column.values)
            self._add_categories(column.name, column.rows, column.values, digits)
        elif column.types <= PLAIN_NUMBERS and kind in (Kind.NUMBER, Kind.ANY) and _are_finite(column.values):
            self._add_numbers(column.name, column.rows, column.values)
        else:
            self._add_conformed(column)

    def rows(self, count: int) -> Rows:
        """The features of `count` records. Within a row they are in the order of their columns."""
        text, text_ends = self._encoded_text()
        numbers = np.frombuffer(struct.pack(f"{len(self._numbers)}f", *self._numbers), np.float32)
        values = _Values(text, text_ends, numbers, np.array(self._indices, np.uint64))
        owners = np.concatenate(self._rows) if self._rows else np.zeros(0, np.int64)
        rows = Rows.unfilled(np.zeros(count + 2, np.int64), len(owners))
        _sort_into_rows(np.array(self._runs, np.uint64).reshape(-1, 3), owners, values, rows)
        return rows.slice(0, count)

    def named(self, rows: Rows) -> list[list[Feature]]:
        """The features of `rows`, which this encoder has made, with their names. This is slow."""
        texts, numbers, indices = iter(self._categories), iter(self._numbers), iter(self._indices)
        keys, starts = rows.keys.tolist(), rows.bounds.tolist()
        named: list[list[Feature]] = [[] for _ in range(rows.size)]
        for kind, name, owners in zip(self._runs[::3], self._names, self._rows, strict=True):
            for row in owners.tolist():
                key = keys[starts[row] + len(named[row])]
                if kind == CATEGORY:
                    feature = Feature(key, f"{name}={next(texts)}", 1.0)
                elif kind == INDEXED:
                    feature = Feature(key, str(next(indices)), float(next(numbers)))
                else:
                    feature = Feature(key, name, float(next(numbers)))
                named[row].append(feature)
        return named

    def _encoded_text(self) -> tuple[Bytes, Ints]:
        """All the categories in UTF-8 with a zero byte after each, and the places of those bytes."""
        data = np.frombuffer(_utf8("".join(self._texts)), np.uint8)
        ends = (data == 0).nonzero()[0]
        if len(ends) > len(self._categories):  # Some have such a byte of their own.
            ends = np.cumsum([len(_utf8(str(each))) + 1 for each in self._categories]) - 1
        return data, ends

    def _add_conformed(self, column: ValueColumn) -> None:
        """The rule for any value. `add` has shorter ways to the same result for columns of one plain type."""
        numbers: dict[int, float] = {}
        categories: dict[int, str] = {}
        for place, value in enumerate(column.values):
            try:
                number, category = conformed(value, column.reading)
            except Misfit as misfit:
                self._flattener.refuse(
                    column.rows[place], f"feature {column.name} {misfit}", column.field, column.name
                )
                continue
            if number is not None:
                numbers[place] = number
            if category is not None:
                categories[place] = category
        if numbers:
            self._add_numbers(column.name, column.rows[list(numbers)], list(numbers.values()))
        if column.reading.kind is Kind.WORDS:
            self._add_words(column.name, column.rows[list(categories)], list(categories.values()))
        elif categories:
            self._add_categories(column.name, column.rows[list(categories)], list(categories.values()))

    def _add_words(self, name: str, rows: Ints, texts: list[str]) -> None:
        words = list(map(words_of, texts))
        if any(words):
            self._add_categories(name, rows.repeat(list(map(len, words))), list(chain.from_iterable(words)))

    def _add_indexed(self, column: IndexColumn) -> None:
        if not _are_finite(column.values):
            numbers = np.array(list(map(as_float, column.values)))
            for place in np.flatnonzero(abs(numbers) > LARGEST):
                problem = f"feature {column.indices[place]} is infinite, or beyond ±3.4e38"
                self._flattener.refuse(column.rows[place], problem, column.field)
            column = column.take(np.flatnonzero(abs(numbers) <= LARGEST))
        self._indices += column.indices
        self._numbers += column.values
        self._add_run(INDEXED, "", column.rows)

    def _add_categories(self, name: str, rows: Ints, categories: list[Any], text: str | None = None) -> None:
        self._categories += categories
        self._texts.append(text or "\0".join(categories) + "\0")
        self._add_run(CATEGORY, name, rows)

    def _add_numbers(self, name: str, rows: Ints, numbers: list[float]) -> None:
        self._numbers += numbers
        self._add_run(NUMERIC, name, rows)

    def _add_run(self, kind: int, name: str, rows: Ints) -> None:
        self._runs += kind, hash_of_name(name), len(rows)
        self._names.append(name)
        self._rows.append(rows)


def _are_finite(numbers: list[Any]) -> bool:
    """Whether a float32 surely holds each. Their norm bounds them all, and is NaN if any is."""
    try:
        return math.hypot(*numbers) <= LARGEST
    except OverflowError:
        return False


def _utf8(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


class _Values(NamedTuple):
    """What the runs hold, end to end. A run of indices takes from both `indices` and `numbers`."""

    text: Bytes
    text_ends: Ints
    numbers: Floats32
    indices: Keys


@kernel
def _sort_into_rows(runs: Keys, owners: Ints, values: _Values, rows: Rows) -> None:
    """Hash every feature, and put it in its row by a stable counting sort.

    runs: (runs, 3), with the kind, the hash of the name and the count of features.
    owners: (features,), the row of each.
    rows: has zeros as its bounds, one more than it needs.
    """
    for owner in owners:
        rows.bounds[owner + 2] += 1
    for row in range(2, len(rows.bounds)):
        rows.bounds[row] += rows.bounds[row - 1]
    feature = texts = text_start = numbers = indices = 0
    for run in range(len(runs)):
        kind, name_hash = np.int64(runs[run, 0]), runs[run, 1]
        for _ in range(runs[run, 2]):
            # Until its row is full, the bound after a row's start is its next free place.
            bound = unsigned(owners[feature] + 1)
            place = unsigned(rows.bounds[bound])
            rows.bounds[bound] += 1
            feature += 1
            rows.tags[place] = np.uint32(values.indices[indices] if kind == INDEXED else name_hash)
            if kind == CATEGORY:
                text_stop = values.text_ends[texts]
                rows.keys[place] = tagged(CATEGORY, hash_bytes(name_hash, values.text, text_start, text_stop))
                rows.values[place] = 1.0
                text_start = text_stop + 1
                texts += 1
                continue
            if kind == INDEXED:
                rows.keys[place] = tagged(INDEXED, values.indices[indices])
                indices += 1
            else:
                rows.keys[place] = tagged(NUMERIC, name_hash)
            rows.values[place] = values.numbers[numbers]
            numbers += 1
