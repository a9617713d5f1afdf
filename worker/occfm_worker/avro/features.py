"""What features a decoded record has. This is the definition, which the compiled plans follow."""

from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Any, NamedTuple
from uuid import UUID

import numpy as np

from occfm.features.keys import MAX_INDEX, category_key, index_key, numeric_key
from occfm_worker.avro.mapping import FieldNames, MappedField, sources_of
from occfm_worker.avro.rejects import BadRecord, Reason
from occfm_worker.settings.avro import EventInput

LARGEST_VALUE = float(np.finfo(np.float32).max)


class Feature(NamedTuple):
    key: int
    name: str
    """`price` for a number, `country=NZ` for a category, `17` for an index."""
    value: float


def named_features(record: Any, settings: EventInput) -> list[Feature]:
    """The features of a record from fastavro or from JSON. Raises `BadRecord`, which is a ValueError."""
    return list(features_of(record, sources_of(settings)))


def features_of(record: Any, sources: Iterable[MappedField]) -> Iterator[Feature]:
    for source in sources:
        if source.keyed_by is None:
            for value in _values_at(record, source.path):
                yield from _flattened(source.name, value, source)
            continue
        keys, values = _array_at(record, source.keyed_by), _array_at(record, source.path)
        if len(keys) != len(values):
            first, second = ".".join(source.keyed_by), ".".join(source.path)
            raise BadRecord(
                Reason.BAD_FEATURE, f"{first} has {len(keys)} items but {second} has {len(values)}"
            )
        for key, value in zip(keys, values, strict=True):
            yield from _paired(source.name, key, value, source)


def value_at(record: Any, path: FieldNames) -> Any:
    for field in path:
        record = record.get(field) if isinstance(record, dict) else None
    return record


def child_name(parent: str, child: str) -> str:
    return f"{parent}.{child}" if parent else child


def pair_key(fields: Iterable[str], source: MappedField) -> str | None:
    """The field that names a pair, if a record with these fields is one."""
    if source.pair_value not in fields:
        return None
    return next((key for key in source.pair_keys if key in fields), None)


def is_number(value: Any) -> bool:
    return isinstance(value, int | float | Decimal) and not isinstance(value, bool)


def as_float(number: Any) -> float:
    try:
        return float(number)
    except OverflowError:  # JSON's integers have no bound.
        return float("inf")


def as_text(value: Any) -> str | None:
    """How a single value reads as an id or a category. None for anything else."""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, str | int | UUID):
        return str(value)
    if isinstance(value, bytes):
        return value.hex()
    if is_number(value) and abs(as_float(value)) <= LARGEST_VALUE:
        return str(int(value)) if value == int(value) else repr(float(value))
    return None


def _values_at(record: Any, path: FieldNames) -> Iterator[Any]:
    """A path that passes through an array leads into each of its items."""
    if not path:
        yield record
    elif isinstance(record, dict):
        yield from _values_at(record.get(path[0]), path[1:])
    elif isinstance(record, list):
        for item in record:
            yield from _values_at(item, path)


def _array_at(record: Any, path: FieldNames) -> list[Any]:
    array = value_at(record, path)
    if not isinstance(array, list | None):
        raise BadRecord(Reason.BAD_FEATURE, f"{'.'.join(path)} is not an array")
    return array or []


def _flattened(name: str, value: Any, source: MappedField) -> Iterator[Feature]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flattened(child_name(name, key), item, source)
    elif isinstance(value, list):
        for position, item in enumerate(value):
            if isinstance(item, dict) and (key := pair_key(item, source)):
                yield from _paired(name, item[key], item[source.pair_value], source)
            elif not source.categorical and (is_number(item) or isinstance(item, list)):
                yield from _flattened(child_name(name, str(position)), item, source)
            else:
                yield from _flattened(name, item, source)
    elif is_number(value) and not source.categorical:
        yield Feature(numeric_key(name), name, _finite(name, value))
    elif (text := as_text(value)) is not None:
        yield Feature(category_key(name, text), f"{name}={text}", 1.0)
    elif is_number(value):
        _finite(name, value)
    elif value is not None:
        raise BadRecord(
            Reason.BAD_FEATURE, f"feature {name} is a {type(value).__name__}, which cannot be used"
        )


def _paired(name: str, key: Any, value: Any, source: MappedField) -> Iterator[Feature]:
    if isinstance(key, str):
        yield from _flattened(child_name(name, key), value, source)
        return
    path = ".".join(source.path)
    if type(key) is not int:
        raise BadRecord(Reason.BAD_FEATURE, f"an item of {path} has neither a name nor an index")
    if not 0 <= key <= MAX_INDEX:
        raise BadRecord(Reason.BAD_FEATURE, f"an index for {path} is outside 0 to 2^62 - 1")
    if is_number(value):
        yield Feature(index_key(key), str(key), _finite(str(key), value))
    elif value is not None:
        raise BadRecord(Reason.BAD_FEATURE, f"the value of feature {key} in {path} is not a number")


def _finite(name: str, number: Any) -> float:
    value = as_float(number)
    if not abs(value) <= LARGEST_VALUE:
        raise BadRecord(Reason.BAD_FEATURE, f"feature {name} is NaN, infinite, or beyond ±3.4e38")
    return value
