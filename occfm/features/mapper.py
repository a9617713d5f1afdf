"""The one definition of what a record becomes: its events, and their features.

Topics, data files, `Scorer`, `occfm serve` and the estimators all use it. It has two fast paths, the compiled
Avro reader and the reading of flat tables by column, which tests/test_every_way_in.py holds to it.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple, Self

import numpy as np

from occfm.features.defaults import lacks, mapped_defaults, with_default
from occfm.features.encoding import Encoder, Feature
from occfm.features.field_reader import FieldReader, Knows
from occfm.features.flattening import UNMAPPED, Flattener, IndexColumn, ValueColumn
from occfm.features.keys import category_key
from occfm.features.mapping import (
    INDEX,
    TIMESTAMP,
    TYPE,
    Condition,
    FieldNames,
    MappedField,
    is_of_item,
    mapped_fields,
    position_name,
)
from occfm.features.products import add_products
from occfm.features.respelling import Respeller
from occfm.features.rows import Rows, concat_rows
from occfm.features.signature import Field, Kind, Signature
from occfm.features.values import FeatureError, array_at, as_text, value_at, with_value
from occfm.kernels.arrays import Ints

Record = Mapping[Any, Any]
"""Fields by name, whose values may be further records, maps, arrays or single values."""

_MOST_PLACES = 101


class EventRows(NamedTuple):
    """The features of events that come in groups, such as the items of one record, which share some."""

    own: Rows
    """A row for each event."""
    shared: Rows
    """A row for each group."""
    counts: Ints
    """(groups,): how many consecutive events each group has."""

    def groups(self) -> Ints:
        """The group of each event."""
        return np.arange(len(self.counts)).repeat(self.counts)

    def widths(self) -> Ints:
        """How many features each event has."""
        return np.diff(self.own.bounds) + np.diff(self.shared.bounds).repeat(self.counts)

    def joined(self) -> Rows:
        """A row for each event, with its own features and then those that it shares."""
        if self.shared.bounds[0] == self.shared.bounds[-1]:
            return self.own
        size = self.own.size
        pairs = np.column_stack([np.arange(size), size + self.groups()])
        halves = concat_rows([self.own, self.shared]).take(pairs.reshape(-1))
        return halves._replace(bounds=halves.bounds[::2].copy())


class Fault(NamedTuple):
    """Why an event, or a whole group of them, has no features."""

    group: int
    event: int | None
    """Its place among all the events, or None if the fault is in what the group shares."""
    error: FeatureError


class MappedRecords(NamedTuple):
    """What a mapper makes of a batch of records."""

    events: EventRows
    faults: list[Fault]
    """The earliest comes first. The rows that they concern are not to be used."""
    new_fields: list[Field]
    """Those that the signature lacks. Whoever goes on to learn the events adds them to it."""
    columns: list[ValueColumn | IndexColumn]
    """All the values that were found. Their rows are those of `events.own`, then those of `events.shared`."""
    top_names: set[Any]
    """The keys at the top of the events' own records."""
    named_rows: Callable[[], list[list[Feature]]]

    def checked(self) -> "MappedRecords":
        """These records, unless one has a fault. Raises `FeatureError`."""
        if self.faults:
            raise self.faults[0].error
        return self

    def named(self) -> list[list[Feature]]:
        """Each event's features, with their names. This is slow."""
        named = self.named_rows()
        own, shared = named[: self.events.own.size], named[self.events.own.size :]
        return [shared[group] + features for group, features in zip(self.events.groups(), own, strict=True)]


class RecordMapper:
    """Turns records into features, as a mapping and a signature say. It changes neither.

    fields: those that become features. With None, every entry of a record does.
    explode: the path of an array, each item of which is one event.
    where: the conditions that an event must meet.
    position: the path of the place in which an item was shown.
    ignore: the names of features to leave out, with all that lie within them.
    kinds, knows: help to settle the kinds of new fields. See `FieldReader`.

    >>> RecordMapper().map([{"user": {"country": "NZ"}, "price": 9.5}]).named()[0][0].name
    'user.country=NZ'
    """

    def __init__(
        self,
        fields: Sequence[MappedField] | None = None,
        explode: FieldNames = (),
        where: Sequence[Condition] = (),
        *,
        position: str | None = None,
        ignore: Iterable[str] = (),
        signature: Signature | None = None,
        kinds: Mapping[str, Kind] | None = None,
        knows: Knows | None = None,
    ) -> None:
        self.fields = fields
        self.explode = explode
        self.signature = Signature() if signature is None else signature
        self.position = position_name(fields, position)
        """The name of the feature that is an item's position, if one is."""
        self.reads_timestamp = any(field.path == (TIMESTAMP,) for field in fields or ())
        self._kinds = dict(kinds or {}) | (
            {self.position: Kind.CATEGORY} if position and self.position else {}
        )
        self._knows = knows
        self._heads = {path[0] for field in fields or () for path in field.paths}
        self._products = [field for field in fields or () if field.dot_with]
        others = [field for field in fields or () if not field.dot_with]
        self._of_item = [field for field in others if is_of_item(field.path, explode)]
        self._of_record = [field for field in others if field not in self._of_item]
        self._where_of_item = [each for each in where if is_of_item(each.path, explode)]
        self._where_of_record = [each for each in where if each not in self._where_of_item]
        self._ignored = tuple(f"{name}." for name in ignore)

    @classmethod
    def of_mapping(cls, mapping: Mapping[str, Any] | None, **options: Any) -> Self:
        """From the lists of fields, `explode` and `position` of `[input.features]`, as a model keeps them."""
        if mapping is None:
            return cls(**options)
        position = mapping.get("position")
        fields = mapped_fields(mapping.get("fields", ()), mapping.get("categorical", ()), position)
        explode = tuple(mapping["explode"].split(".")) if mapping.get("explode") else ()
        return cls(fields, explode, **{"position": position, **options})

    @cached_property
    def first_position(self) -> int:
        """The first place that the model has learned: usually 0 or 1."""
        if self.position is None or self._knows is None:
            return 0
        known = (
            place for place in range(_MOST_PLACES) if self._knows(category_key(self.position, str(place)))
        )
        return next(known, 0)

    def keeps(self, record: Any) -> bool:
        """Whether a record as a whole meets `where`. Each of its items may still fail to."""
        return _meets(record, self._where_of_record)

    def events_of(self, record: Any) -> Iterator[Any]:
        """The record once for each event that it gives, with the event's item in the array's place.

        Raises `FeatureError` if what is to be exploded is no array.
        """
        if self.keeps(record):
            events = self._exploded(record) if self.explode else [record]
            yield from (event for event in events if _meets(event, self._where_of_item))

    def map(
        self, records: Sequence[Record], context: Record | None = None, *, holds_position: bool = False
    ) -> MappedRecords:
        """The features of all the records' events, whether or not they meet `where`.

        With `explode`, each record is a group of events. Otherwise all are one group, which shares `context`.
        `holds_position` gives every event the first place, whatever its record says.
        """
        mapped, may_be_respelt = self._map(records, context or {}, holds_position)
        if may_be_respelt or mapped.faults:
            respeller = Respeller(self.fields, self.explode, self.signature)
            with contextlib.suppress(RecursionError):  # Then the fault is known already.
                plain = [respeller.plain(record) for record in records]
                mapped, _ = self._map(plain, respeller.plain(context or {}), holds_position)
        return mapped

    def with_defaults(
        self, records: Sequence[Record], context: Record | None = None
    ) -> tuple[list[Record], Record] | None:
        """The records and their context with the signature's defaults. None if they lack no such field."""
        shared = context or {}
        if not any(lacks(shared if path[0] in shared else list(records), path) for path in self._defaults):
            return None
        respeller = Respeller(self.fields, self.explode, self.signature)
        completed: list[Record] = [respeller.plain(record) for record in records]
        shared = respeller.plain(shared)
        for path, default in self._defaults.items():
            if path[0] in shared:
                shared = with_default(shared, path, default)
            else:
                completed = with_default(completed, path, default)
        return completed, shared

    @cached_property
    def _defaults(self) -> dict[FieldNames, Any]:
        return mapped_defaults(self.signature, self.fields or ())

    def map_groups(self, shared: Sequence[Record], groups: Sequence[Sequence[Record]]) -> MappedRecords:
        """The features of events that `events_of` has given, for records in their plain form.

        With `explode`, each group has some events of one record in `shared`. Otherwise those are empty.
        """
        mapped, _ = self._map_groups(shared, groups, holds_position=False)
        return mapped

    def map_columns(
        self, columns: Mapping[str, list[Any]], size: int, *, holds_position: bool
    ) -> MappedRecords:
        """The features of a table of `size` rows, each of whose columns is a field."""
        flattener = self._new_flattener()
        flattener.reader.is_table = True
        for name, values in columns.items():
            flattener.add_values(name, UNMAPPED, np.arange(size), values)
        return self._finished(flattener, np.array([size]), set(columns), holds_position)

    def fields_under(self, names: set[Any]) -> list[MappedField]:
        """The fields that lie under these top-level names of a record. With no mapping, each name is one."""
        if self.fields is None:
            return [MappedField((name,), name) for name in names if isinstance(name, str)]
        return _fields_under(self.fields, names)

    def _map(
        self, records: Sequence[Record], context: Record, holds_position: bool
    ) -> tuple[MappedRecords, bool]:
        if not self.explode:
            return self._map_groups([context], [records], holds_position)
        groups, faults = [], []
        for number, record in enumerate(records):
            try:
                groups.append(list(self._exploded(self._only_item_fields(record))))
            except FeatureError as error:
                groups.append([])
                faults.append(Fault(number, None, error))
        mapped, may_be_respelt = self._map_groups(records, groups, holds_position)
        # A record that seems to have no items may have them within a union.
        return mapped._replace(faults=_in_order([*mapped.faults, *faults])), may_be_respelt or not all(groups)

    def _map_groups(
        self, shared: Sequence[Record], groups: Sequence[Sequence[Record]], holds_position: bool
    ) -> tuple[MappedRecords, bool]:
        """The events of each group have one of `shared` in common. Also says if they may be respelt."""
        events = list(chain.from_iterable(groups))
        size = len(events)
        row_numbers = np.arange(size + len(shared))
        flattener = self._new_flattener()
        self._flatten(flattener, self._of_record, row_numbers[size:], shared)
        own_fields = self._of_item if self.explode else self._of_record
        top_names = self._flatten(flattener, own_fields, row_numbers[:size], events)
        for field in self._products:
            add_products(flattener, field, shared, groups)
        counts = np.array(list(map(len, groups)), np.int64)
        return self._finished(flattener, counts, top_names, holds_position), flattener.may_be_respelt

    def _new_flattener(self) -> Flattener:
        return Flattener(FieldReader(self.signature, self._kinds, self._knows))

    def _finished(
        self, flattener: Flattener, counts: Ints, top_names: set[Any], holds_position: bool
    ) -> MappedRecords:
        size = int(counts.sum())
        if holds_position and self.position is not None:
            self._hold_position(flattener, self.position, size + np.arange(len(counts)))
        encoder = self._encoded(flattener)
        rows = encoder.rows(size + len(counts))
        events = EventRows(rows.slice(0, size), rows.slice(size, rows.size), counts)
        faults = _located(flattener.faults, events)
        new_fields = list(flattener.reader.new.values())
        return MappedRecords(
            events, faults, new_fields, flattener.columns, top_names, lambda: encoder.named(rows)
        )

    def _hold_position(self, flattener: Flattener, name: str, group_rows: Ints) -> None:
        flattener.columns[:] = [
            column for column in flattener.columns if getattr(column, "name", None) != name
        ]
        field = next((field for field in self.fields or () if field.name == name), UNMAPPED)
        flattener.add_values(name, field, group_rows, [self.first_position] * len(group_rows))

    def _flatten(
        self, flattener: Flattener, fields: list[MappedField], rows: Ints, records: Sequence[Record]
    ) -> set[Any]:
        """Returns the keys at the top of the records."""
        names: set[Any] = set().union(*records)
        if self.fields is None:
            flattener.add_entries(rows, records, names)
        else:
            # A context and its candidates have few of the fields each, so most need no look.
            flattener.add_fields(_fields_under(fields, names | {TYPE}), rows, records)
            flattener.may_be_respelt |= any(
                str(name).partition(".")[0] in self._heads for name in names - self._heads
            )
        return names

    def _encoded(self, flattener: Flattener) -> Encoder:
        """An ignored value is checked all the same, as it is in a topic."""
        kept, ignored = Encoder(flattener), Encoder(flattener)
        for column in flattener.columns:
            if not self._ignored:
                kept.add(column)
            elif isinstance(column, ValueColumn):
                (ignored if self._ignores(column.name) else kept).add(column)
            else:
                is_ignored = np.array(list(map(self._ignores, column.indices)))
                ignored.add(column.take(np.flatnonzero(is_ignored)))
                kept.add(column.take(np.flatnonzero(~is_ignored)))
        return kept

    def _ignores(self, name: str | int) -> bool:
        return f"{name}.".startswith(self._ignored)

    def _exploded(self, record: Any) -> Iterator[Any]:
        for position, item in enumerate(array_at(record, self.explode)):
            event = with_value(record, self.explode, item)
            event[INDEX] = position
            yield event

    def _only_item_fields(self, record: Record) -> Record:
        """Each item gets a copy of its record, so that is first cut down to the arrays that items need."""
        shared_keys = [
            field.keyed_by
            for field in self._of_item
            if field.keyed_by and not is_of_item(field.keyed_by, self.explode)
        ]
        reduced: Record = {}
        for path in (self.explode, *shared_keys):
            reduced = with_value(reduced, path, array_at(record, path))
        return reduced


def _fields_under(fields: Iterable[MappedField], names: set[Any]) -> list[MappedField]:
    return [field for field in fields if field.path[0] in names or _other_head(field) in names]


def _other_head(field: MappedField) -> str:
    """The top-level name of a field's second array, or else of its own path."""
    return (field.keyed_by or field.dot_with or field.path)[0]


def _located(errors: dict[int, FeatureError], events: EventRows) -> list[Fault]:
    """From errors by row, where the rows of the events come before those of the groups."""
    if not errors:
        return []
    size, groups = events.own.size, events.groups().tolist()
    return _in_order(
        Fault(groups[row], row, error) if row < size else Fault(row - size, None, error)
        for row, error in errors.items()
    )


def _in_order(faults: Iterable[Fault]) -> list[Fault]:
    return sorted(faults, key=lambda fault: (fault.group, -1 if fault.event is None else fault.event))


def _meets(record: Any, conditions: Iterable[Condition]) -> bool:
    return all(as_text(value_at(record, path)) in values for path, values in conditions)
