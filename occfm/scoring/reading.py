"""Records to rows, by the mapping that a model was learned under."""

import functools
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from occfm.features.example import FIRST_CATEGORY
from occfm.features.keys import hash_text, numeric_key
from occfm.features.mapping import MappedField, is_of_item
from occfm.features.named import Feature, FeatureError, array_at, features_of, named_features, value_at
from occfm.features.records import RecordFeatures, items_of
from occfm.features.rows import Rows, concat_rows, rows_of
from occfm.kernels.arrays import Ints
from occfm.scoring.columns import Columns, has_regular_keys

Record = Mapping[Any, Any]

NO_CONTEXT = rows_of([[]])
_TIMESTAMP = "@timestamp"


class RecordError(ValueError):
    """A record cannot be scored. The message never gives a value."""

    def __init__(self, index: int | None, field: str | None, problem: str) -> None:
        super().__init__(index, field, problem)
        self.index = index
        """Its place among the records, or None for the context."""
        self.field = field

    def __str__(self) -> str:
        where = "the context" if self.index is None else f"record {self.index}"
        return f"{where}{f', field {self.field}' if self.field else ''}: {self.args[2]}"


class Events(NamedTuple):
    """What there is to score: each event has its own row, and one of `shared`."""

    own: Rows
    shared: Rows
    counts: Ints
    """How many events in a row each of `shared` has."""

    def widths(self) -> Ints:
        own, shared = self.own.bounds, self.shared.bounds
        widths: Ints = own[1:] - own[:-1] + (shared[1:] - shared[:-1]).repeat(self.counts)
        return widths

    def joined(self) -> Rows:
        size = self.own.size
        pairs = np.column_stack([np.arange(size), size + np.repeat(np.arange(len(self.counts)), self.counts)])
        bounds, keys, values = concat_rows([self.own, self.shared]).take(pairs.reshape(-1))
        return Rows(bounds[::2].copy(), keys, values)


class RecordReader:
    """With no mapping, every entry of a record is a feature, as it is for the estimators."""

    def __init__(self, mapping: Mapping[str, Any] | None, ignore: Iterable[str]) -> None:
        self._mapped = None if mapping is None else RecordFeatures(mapping)
        shared = self._mapped.shared if self._mapped else []
        self._reads_timestamp = any(field.path == (_TIMESTAMP,) for field in shared)
        self.reshapes = self._reads_timestamp or bool(self._mapped and self._mapped.explode)
        """Whether an event has more to it than the values of one record and of the context."""
        self._ignored = ignored = tuple(f"{entry}." for entry in ignore)
        self._keys_of = functools.lru_cache(1 << 12)(
            lambda name: None if f"{name}.".startswith(ignored) else (hash_text(name), numeric_key(name))
        )

    def stamped(self, records: list[Any], context: Any) -> tuple[list[Any], Any]:
        """Where the mapping reads Kafka's timestamp and a request gives none, the present stands in."""
        if not self._reads_timestamp or _has_timestamp(context) or not isinstance(context, Mapping | None):
            return records, context
        assert self._mapped is not None
        now = {_TIMESTAMP: int(1000 * time.time())}
        if context is not None if self._mapped.explode else not any(map(_has_timestamp, records)):
            return records, {**(context or {}), **now}
        lacking = [isinstance(each, Mapping) and not _has_timestamp(each) for each in records]
        return [
            {**each, **now} if lacks else each for each, lacks in zip(records, lacking, strict=True)
        ], context

    def events(self, records: Sequence[Record], context: Record | None) -> Events:
        """Raises `RecordError`."""
        if context is not None:
            _require_dictionary(context, None)
        if self._mapped is not None and self._mapped.explode:
            return self._exploded(self._mapped, records, context)
        fields, size = None if self._mapped is None else self._mapped.shared, len(records)
        columns, owners = Columns(self._keys_of), np.arange(size + 1)
        names = self._add(columns, records, owners[:size], fields, range(size))
        if context and (common := names & self._add(columns, [context], owners[size:], fields, [None])):
            _refuse_clashes(records, context, _fields_among(fields, common))
        rows = columns.rows(size + 1)
        if size and not len(rows.keys) and fields is not None:
            _refuse_another_shape(names.union(context or ()), fields)
        return Events(rows.slice(0, size), rows.slice(size, size + 1), np.array([size]))

    def count_events(self, records: Sequence[Record], context: Record | None) -> int:
        """Far quicker than reading them."""
        if self._mapped is None or not self._mapped.explode or context is not None:
            return len(records)
        arrays = (value_at(record, self._mapped.explode) for record in records)
        return sum(max(len(array), 1) if isinstance(array, list) else 1 for array in arrays)

    def names(self, records: Sequence[Record], context: Record | None) -> dict[int, str]:
        """Of the features of records that `events` has taken, by key."""
        if self._mapped is not None and self._mapped.explode and context is not None:
            records, context = [_with_items(context, self._mapped.explode, records)], None
        found: list[Feature] = []
        for record in [*records, context or {}]:
            for event in [named_features(record)] if self._mapped is None else self._mapped.of(record):
                found += event
        return {feature.key: feature.name for feature in found}

    def _exploded(self, mapped: RecordFeatures, records: Sequence[Record], context: Record | None) -> Events:
        """With a context, the records are its items."""
        wholes = records if context is None else [_with_items(context, mapped.explode, records)]
        places: Sequence[int | None] = range(len(records)) if context is None else [None]
        columns = Columns(self._keys_of)
        names = self._add(columns, wholes, np.arange(len(wholes)), mapped.shared, places)
        _refuse_another_shape(names, [*mapped.shared, MappedField(mapped.explode)])
        items, counts = [], []
        item_places: list[int | None] = []
        # Each item gets a copy of its record, so that is first cut down to the arrays that items need.
        arrays = [mapped.explode, *(field.keyed_by for field in mapped.of_item if field.keyed_by)]
        for place, record in zip(places, wholes, strict=True):
            bare: Record = {}
            for path in arrays:
                try:
                    if path == mapped.explode or not is_of_item(path, mapped.explode):
                        bare = _with_items(bare, path, array_at(record, path))
                except FeatureError as error:
                    raise RecordError(place, ".".join(path), str(error)) from None
            own = list(items_of(bare, mapped.explode))
            items += own
            item_places += range(len(own)) if place is None else [place] * len(own)
            counts.append(len(own))
        size = len(wholes) + len(items)
        self._add(columns, items, np.arange(len(wholes), size), mapped.of_item, item_places)
        rows = columns.rows(size)
        return Events(rows.slice(len(wholes), size), rows.slice(0, len(wholes)), np.array(counts, np.int64))

    def _add(
        self,
        columns: Columns,
        records: Sequence[Any],
        owners: Ints,
        fields: list[MappedField] | None,
        places: Sequence[int | None],
    ) -> set[Any]:
        """Returns the names at the top of the records. `places` has what to call each in an error."""
        if not (are_plain := set(map(type, records)) <= {dict}):
            for record, place in zip(records, places, strict=True):
                _require_dictionary(record, place)
        names: set[Any] = set().union(*records)
        left = None
        if fields is not None or has_regular_keys(records, names):
            among = _fields_among(fields, names)
            left = [field for field in among if not (are_plain and columns.add_field(records, owners, field))]
        if left != []:
            for record, owner, place in zip(records, owners, places, strict=True):
                columns.add_features(owner, self._features(record, left, place))
        return names

    def _features(self, record: Record, fields: list[MappedField] | None, place: int | None) -> list[Feature]:
        try:
            found = list(named_features(record) if fields is None else features_of(record, fields))
        except (FeatureError, RecursionError) as error:
            problem = str(error) if isinstance(error, FeatureError) else "it is nested too deeply"
            raise RecordError(place, _field_at_fault(record, fields), problem) from None
        return [each for each in found if self._keys_of(_name_of(each))] if self._ignored else found


def _has_timestamp(record: object) -> bool:
    return isinstance(record, Mapping) and record.get(_TIMESTAMP) is not None


def _name_of(feature: Feature) -> str:
    return feature.name.partition("=")[0] if feature.key >= FIRST_CATEGORY else feature.name


def _fields_among(fields: list[MappedField] | None, names: set[Any]) -> list[MappedField]:
    """Those that lie under these names of a record. With no mapping, each name is one."""
    if fields is None:
        return [MappedField((name,), name) for name in names if isinstance(name, str)]
    return [each for each in fields if each.path[0] in names or (each.keyed_by and each.keyed_by[0] in names)]


def _field_at_fault(record: Record, fields: list[MappedField] | None) -> str | None:
    for field in _fields_among(fields, set(record)):
        try:
            list(features_of(record, [field]))
        except (FeatureError, RecursionError):
            return ".".join(field.path)
    return None


def _require_dictionary(record: object, place: int | None) -> None:
    if not isinstance(record, Mapping):
        raise RecordError(place, None, f"it must be a dictionary of fields, not {type(record).__name__}")


def _with_items(record: Any, path: Sequence[str], items: Sequence[Any]) -> Any:
    if not path:
        return list(items)
    outer = record if isinstance(record, Mapping) else {}
    return {**outer, path[0]: _with_items(outer.get(path[0]), path[1:], items)}


def _refuse_another_shape(names: set[Any], fields: list[MappedField]) -> None:
    """Its records would all get the score of an empty one, and no metric would show it."""
    if names and not _fields_among(fields, names):
        wanted = ", ".join(list(dict.fromkeys(field.path[0] for field in fields))[:10])
        raise RecordError(0, None, f"no record has any of the fields that the model reads, such as {wanted}")


def _refuse_clashes(records: Sequence[Record], context: Record, fields: list[MappedField]) -> None:
    """Features add up, which nobody means who gives a single value twice."""
    for field in fields:
        if (shared := value_at(context, field.path)) is not None:
            for place, record in enumerate(records):
                if (path := _clash(shared, value_at(record, field.path))) is not None:
                    raise RecordError(place, ".".join([*field.path, *path]), "the context has it too")


def _clash(first: Any, second: Any) -> list[str] | None:
    """The path at which both have a single value."""
    if isinstance(first, dict) and isinstance(second, dict):
        for key in first.keys() & second.keys():
            if (path := _clash(first[key], second[key])) is not None:
                return [str(key), *path]
        return None
    return None if first is None or second is None or isinstance(first, list | tuple | np.ndarray) else []
