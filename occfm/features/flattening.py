"""Takes nested records apart into columns of single values, each under the name of its features.

The rules are those of docs/reference/features.md. They are applied to one field of a whole batch at a time,
so that for values of one type Python's loop over the records runs in C.
"""

import functools
import numbers
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from enum import Enum, auto
from itertools import chain, repeat
from types import NoneType
from typing import Any, NamedTuple

import numpy as np

from occfm.features.conforming import is_absent, number_in
from occfm.features.field_reader import FieldReader
from occfm.features.keys import MAX_INDEX
from occfm.features.mapping import FieldNames, MappedField, child_name, pair_key
from occfm.features.respelling import may_wrap
from occfm.features.signature import Field, Kind
from occfm.features.timestamps import in_unit, part_of, unit_of
from occfm.features.values import ARRAY_TYPES, FeatureError, array_at, as_float, is_number, unwrapped
from occfm.kernels.arrays import Ints

UNMAPPED = MappedField()
"""The options of a field that no mapping describes."""

_USUAL_SINGLE_TYPES = {str, int, float, bool}
_AMOUNTS = (Kind.NUMBER, Kind.TIME, Kind.BOTH)
_ABSENT_TYPES = ("NoneType", "NAType", "NaTType")
"""The last two are those of pandas."""
_DEEPEST = 130
"""Just above the most that `limits.max_depth` allows, and within what Python's stack holds."""
_DEEPEST_IN_BULK = 6
"""Deeper values are followed one at a time, since a record that holds itself would multiply at each level."""
_SPARSEST = 8
"""Looking each key up in every record pays unless fewer than one in this many lookups find a value."""


class ValueColumn(NamedTuple):
    """Single values of one name, none of them None. A row may have any number of them."""

    name: str
    rows: Ints
    """(values,): the record that each value came from."""
    values: list[Any]
    types: set[type]
    field: MappedField
    reading: Field
    """The entry of the signature by which the values are read."""


class IndexColumn(NamedTuple):
    """Numbers that have indices in place of names, as the entries of a sparse vector do."""

    rows: Ints
    indices: list[int]
    values: list[Any]
    field: MappedField

    def take(self, places: Ints) -> "IndexColumn":
        """The entries at these places."""
        chosen = places.tolist()
        return IndexColumn(
            self.rows[places], _taken(self.indices, chosen), _taken(self.values, chosen), self.field
        )


_Adder = Callable[[str, MappedField, Ints, list[Any]], None]


class _Shape(Enum):
    SINGLE = auto()
    RECORD = auto()
    ARRAY = auto()


class Flattener:
    """Collects the columns of a batch. In every method, `rows` has the record of each value."""

    def __init__(self, reader: FieldReader) -> None:
        self.reader = reader
        self.columns: list[ValueColumn | IndexColumn] = []
        self.faults: dict[int, FeatureError] = {}
        """The first fault of each record that has one. The columns may hold a part of such a record."""
        self.may_be_respelt = False
        """Whether it has met a sign of the spellings that `Respeller` rewrites."""
        self._depth = 0
        self._single_field: Field | None = None
        """The field of single values, if any, in whose place the records at hand stand."""

    def add_fields(self, fields: Iterable[MappedField], rows: Ints, records: Sequence[Any]) -> None:
        """Add these fields of each record."""
        entries_of = _entry_getter(records)
        for field in fields:
            if field.keyed_by is None:
                self._follow(field, field.path[1:], rows, entries_of(field.path[0]))
            else:
                self._add_parallel_arrays(field, field.keyed_by, rows, records)

    def add_entries(self, rows: Ints, records: Sequence[Mapping[Any, Any]], keys: set[Any]) -> None:
        """Add every entry of each record, as if a mapping listed it. An integer among `keys` is an index."""
        if set(map(type, keys)) <= {str}:
            self.add_records("", UNMAPPED, rows, list(records))
            return
        pairs: list[tuple[int, str | int, Any]] = []
        for row, record in zip(rows.tolist(), records, strict=True):
            for key, value in record.items():
                if isinstance(key, str):
                    pairs.append((row, key, value))
                elif isinstance(key, numbers.Integral):
                    pairs.append((row, int(key), value))
                else:
                    self.refuse(row, f"a feature's name must be text or an integer index, not {key!r}")
        self.add_pairs("", UNMAPPED, pairs)

    def add_values(self, name: str, field: MappedField, rows: Ints, values: list[Any]) -> None:
        """Add the single values within `values`, which are called `name` and lie in `field`."""
        types = set(map(type, values))
        if types and types <= _USUAL_SINGLE_TYPES:
            self.add_singles(name, field, rows, values, types)
            return
        for shape, its_rows, its_values, its_types in _by_shape(rows, values, types):
            if shape is _Shape.SINGLE:
                self.add_singles(name, field, its_rows, its_values, its_types)
                continue
            # With no mapping, each entry that holds others is a group of the signature.
            holder = MappedField((name,), name) if field is UNMAPPED and name else field
            add = self.add_records if shape is _Shape.RECORD else self.add_arrays
            self._descend(add, name, holder, its_rows, its_values)

    def add_singles(
        self, name: str, field: MappedField, rows: Ints, values: list[Any], types: set[type]
    ) -> None:
        """Add values that hold no others."""
        if self._single_field and self.reader.is_new(name, field):
            given = np.array([not is_absent(value) for value in values])
            self._refuse_shape(rows[given], self._single_field, "a record", field)
            return
        reading = self.reader.field_of(name, field, values)
        if reading.is_list and reading.kind in _AMOUNTS:
            given = np.array([not is_absent(value) for value in values])
            self._refuse_shape(rows[given], reading, "a single value", field)
        else:
            self.columns.append(ValueColumn(name, rows, values, types, field, reading))

    def add_records(self, name: str, field: MappedField, rows: Ints, records: list[Any]) -> None:
        """Add records or maps, each of whose entries gets its key as a further part of the name."""
        keys: dict[Any, Any] = functools.reduce(operator.ior, records, {})  # Unlike a set, it keeps order.
        if self._depth > 0 and "scale" in keys:  # A whole record is never a decimal.
            rows, records = self._without_decimals(name, field, rows, records)
        if self._depth > 0 and 1 in map(len, records):
            self.may_be_respelt |= any(map(may_wrap, keys))
        outer = self._single_field
        self._single_field = outer or self._single_field_at(name, field)
        self._add_entries(name, field, rows, records, keys)
        self._single_field = outer

    def _add_entries(
        self, name: str, field: MappedField, rows: Ints, records: list[Any], keys: Collection[Any]
    ) -> None:
        if len(keys) * len(records) <= _SPARSEST * sum(map(len, records)):
            entries_of = _entry_getter(records)
            for key in keys:
                self.add_values(child_name(name, key), field, rows, entries_of(key))
            return
        entries = (
            (row, child_name(name, key), value)
            for row, record in zip(rows.tolist(), records, strict=True)
            for key, value in record.items()
        )
        self._add_named(field, entries)

    def add_arrays(self, name: str, field: MappedField, rows: Ints, arrays: list[Any]) -> None:
        """Add arrays. A number is named by its position, a pair by its key, and all else by the array."""
        items = list(chain.from_iterable(arrays))
        item_rows = rows.repeat(list(map(len, arrays)))
        positions = [position for array in arrays for position in range(len(array))]
        types = set(map(type, items))
        if _Shape.RECORD in map(_shape_of, types):
            items = list(map(unwrapped, items))
            types = set(map(type, items))
        # The places of the items stand in for their rows, so that each shape keeps its positions too.
        for shape, places, its_items, its_types in _by_shape(np.arange(len(items)), items, types):
            its_rows, its_positions = item_rows[places], _taken(positions, places.tolist())
            if shape is _Shape.SINGLE:
                reading = self.reader.field_of(name, field, its_items, is_list=True)
                column = ValueColumn(name, its_rows, its_items, its_types, field, reading)
                self._add_single_items(column, its_positions)
            elif shape is _Shape.RECORD:
                self._add_record_items(name, field, its_rows, its_items)
            elif field.categorical:
                self.add_values(name, field, its_rows, its_items)
            else:
                names = [child_name(name, position) for position in its_positions]
                self._add_named(field, zip(its_rows.tolist(), names, its_items, strict=True))

    def add_pairs(self, name: str, field: MappedField, pairs: Iterable[tuple[int, Any, Any]]) -> None:
        """Add values that come with a name or an index, as (row, key, value)."""
        place = ".".join(field.path) or name or "the features"
        named, indexed = [], []
        for row, key, value in pairs:
            if isinstance(key, str):
                named.append((row, child_name(name, key), value))
            elif not isinstance(key, int | np.integer) or isinstance(key, bool):
                self.refuse(row, f"an item of {place} has neither a name nor an index", field, name)
            elif not 0 <= key <= MAX_INDEX:
                self.refuse(row, f"an index for {place} is outside 0 to 2^62 - 1", field, name)
            elif is_number(number := unwrapped(value)) or (
                isinstance(value, str) and (number := number_in(value)) is not None
            ):
                indexed.append((row, int(key), number))
            elif not _is_null(value):
                self.refuse(row, f"the value of feature {key} in {place} is not a number", field, name)
        self._add_named(field, named)
        if indexed:
            rows, indices, values = map(list, zip(*indexed, strict=True))
            self.columns.append(IndexColumn(np.array(rows), indices, values, field))

    def refuse(self, row: int, problem: str, field: MappedField = UNMAPPED, name: str = "") -> None:
        """Note a fault of one record. It is laid to the mapped field, or with no mapping to the name."""
        path = ".".join(field.path) or name.partition(".")[0]
        self.faults.setdefault(int(row), FeatureError(problem, path or None))

    def _add_single_items(self, column: ValueColumn, positions: list[int]) -> None:
        reading = column.reading
        if reading.kind in _AMOUNTS and not reading.is_list:
            # A list of one value is that value, as TensorFlow's clients send it.
            self._refuse_shape(column.rows[np.flatnonzero(positions)], reading, "a list", column.field)
        if reading.kind is not Kind.ANY and not (reading.kind in _AMOUNTS and reading.is_list):
            self.columns.append(column)
            return
        places_by_name = defaultdict(list)
        for place, (position, value) in enumerate(zip(positions, column.values, strict=True)):
            is_amount = reading.kind is not Kind.ANY or is_number(value)
            places_by_name[child_name(column.name, position) if is_amount else column.name].append(place)
        for name, places in places_by_name.items():
            values = _taken(column.values, places)
            part = column._replace(name=name, rows=column.rows[places], values=values)
            self.columns.append(part._replace(types=set(map(type, values))))

    def _add_record_items(self, name: str, field: MappedField, rows: Ints, records: list[Any]) -> None:
        keys = [pair_key(record, field) for record in records]
        others = [place for place, key in enumerate(keys) if key is None]
        self.add_values(name, field, rows[others], _taken(records, others))
        pairs = zip(rows.tolist(), keys, records, strict=True)
        self.add_pairs(
            name, field, [(row, pair[key], pair[field.pair_value]) for row, key, pair in pairs if key]
        )

    def _single_field_at(self, name: str, field: MappedField) -> Field | None:
        known = self.reader.known(name) if name and field.kind is None else None
        return known if known and known.kind is not Kind.ANY and not known.is_list else None

    def _refuse_shape(self, rows: Ints, reading: Field, shape: str, field: MappedField) -> None:
        problem = f"feature {reading.name} is {shape}, and its kind is {reading.describe()}"
        for row in rows.tolist():
            self.refuse(row, problem, field, reading.name)

    def _follow(self, field: MappedField, path: FieldNames, rows: Ints, values: list[Any]) -> None:
        """Go down the rest of a field's path. Where it passes through an array, it leads into each item."""
        if not path and field.part:
            self._add_time_parts(field, rows, values)
        elif not path:
            self.add_values(field.name, field, rows, values)
        else:
            for shape, its_rows, its_values, _ in _by_shape(rows, values, set(map(type, values))):
                if shape is _Shape.RECORD:
                    entries = _entry_getter(its_values)(path[0])
                    if NoneType in map(type, entries):
                        keys = set().union(*its_values) - {path[0]}
                        self.may_be_respelt |= any(may_wrap(key) or "." in str(key) for key in keys)
                    self._follow(field, path[1:], its_rows, entries)
                elif shape is _Shape.ARRAY:
                    self._descend(
                        functools.partial(self._follow_items, path), "", field, its_rows, its_values
                    )

    def _follow_items(
        self, path: FieldNames, _: str, field: MappedField, rows: Ints, arrays: list[Any]
    ) -> None:
        self._follow(field, path, rows.repeat(list(map(len, arrays))), list(chain.from_iterable(arrays)))

    def _descend(self, add: _Adder, name: str, field: MappedField, rows: Ints, values: list[Any]) -> None:
        """Call `add` on records or arrays, one level further down."""
        self._depth += 1
        if self._depth <= _DEEPEST_IN_BULK:
            add(name, field, rows, values)
        else:
            for at, row in enumerate(rows.tolist()):
                if self._depth > _DEEPEST:
                    self.refuse(row, "values are nested too deeply", field, name)
                elif row not in self.faults:
                    add(name, field, rows[at : at + 1], values[at : at + 1])
        self._depth -= 1

    def _add_named(self, field: MappedField, entries: Iterable[tuple[int, str, Any]]) -> None:
        """Add values that each have their own name, as (row, name, value)."""
        by_name: dict[str, tuple[list[int], list[Any]]] = defaultdict(lambda: ([], []))
        for row, name, value in entries:
            rows, values = by_name[name]
            rows.append(row)
            values.append(value)
        for name, (rows, values) in by_name.items():
            self.add_values(name, field, np.array(rows), values)

    def _without_decimals(
        self, name: str, field: MappedField, rows: Ints, records: list[Any]
    ) -> tuple[Ints, list[Any]]:
        """Add the records that are really decimals, and return the others."""
        values = list(map(unwrapped, records))
        is_decimal = np.array([value is not record for value, record in zip(values, records, strict=True)])
        self.add_values(name, field, rows[is_decimal], _taken(values, np.flatnonzero(is_decimal).tolist()))
        return rows[~is_decimal], _taken(values, np.flatnonzero(~is_decimal).tolist())

    def _add_parallel_arrays(
        self, field: MappedField, keyed_by: FieldNames, rows: Ints, records: Sequence[Any]
    ) -> None:
        pairs: list[tuple[int, Any, Any]] = []
        for row, record in zip(rows.tolist(), records, strict=True):
            try:
                keys, values = array_at(record, keyed_by), array_at(record, field.path)
            except FeatureError as error:
                self.refuse(row, str(error), field)
                continue
            if len(keys) == len(values):
                pairs += ((row, key, value) for key, value in zip(keys, values, strict=True))
            else:
                first, second = ".".join(keyed_by), ".".join(field.path)
                self.refuse(row, f"{first} has {len(keys)} items but {second} has {len(values)}", field)
        self.add_pairs(field.name, field, pairs)

    def _add_time_parts(self, field: MappedField, rows: Ints, times: list[Any]) -> None:
        parts = []
        for row, time in zip(rows.tolist(), times, strict=True):
            try:
                parts.append(_time_part(unwrapped(time), field))
            except (ValueError, OverflowError):
                problem = "is not a time after 1973, as a timestamp, a number or ISO 8601 text"
                self.refuse(row, f"{'.'.join(field.path)} {problem}", field)
                parts.append(None)
        self.add_values(field.name, field, rows, parts)


def _time_part(time: Any, field: MappedField) -> int | None:
    if field.part is None or _is_null(time) or is_absent(time):
        return None
    if isinstance(time, str) and (number := number_in(time)) is not None and len(time) > len("YYYYMMDD"):
        time = number
    if unit_of(time) and not isinstance(time, datetime):
        time = in_unit(time, "s")
    if is_number(time):
        time = time if isinstance(time, numbers.Integral) else as_float(time)
    elif not isinstance(time, str | datetime):
        raise ValueError("it is no time")
    return part_of(time, field.part, field.zone)


def _entry_getter(records: Sequence[Any]) -> Callable[[Any], list[Any]]:
    """A function from a key to each record's value there, or None."""
    if set(map(type, records)) == {dict}:
        return lambda key: list(map(dict.get, records, repeat(key)))
    return lambda key: [record.get(key) for record in records]


def _by_shape(
    rows: Ints, values: list[Any], types: set[type]
) -> Iterator[tuple[_Shape, Ints, list[Any], set[type]]]:
    """The values of each shape, with their rows and their types. None is left out."""
    if len(types) == 1 and (shape := _shape_of(*types)):
        yield shape, rows, values, types
        return
    for shape in _Shape:
        if its_types := {each for each in types if _shape_of(each) is shape}:
            places = [place for place, value in enumerate(values) if type(value) in its_types]
            yield shape, rows[places], _taken(values, places), its_types


def _is_null(value: object) -> bool:
    return type(value).__name__ in _ABSENT_TYPES


@functools.cache
def _shape_of(kind: type) -> _Shape | None:
    if kind.__name__ in _ABSENT_TYPES:
        return None
    if issubclass(kind, Mapping):
        return _Shape.RECORD
    return _Shape.ARRAY if issubclass(kind, ARRAY_TYPES) else _Shape.SINGLE


def _taken(values: list[Any], places: list[int]) -> list[Any]:
    return [values[place] for place in places]
