"""A request to score: records, and a context that they share. The mapper gives their features."""

import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from occfm.features.conforming import is_absent
from occfm.features.flattening import IndexColumn, ValueColumn
from occfm.features.mapper import MappedRecords, Record, RecordMapper
from occfm.features.mapping import TIMESTAMP, FieldNames, MappedField
from occfm.features.values import ARRAY_TYPES, value_at, with_value


class RecordError(ValueError):
    """A record cannot be scored. The message never gives a value."""

    def __init__(self, index: int | None, field: str | None, problem: str) -> None:
        super().__init__(index, field, problem)
        self.index = index
        """The record's place in the request, or None for the context."""
        self.field = field

    def __str__(self) -> str:
        where = "the context" if self.index is None else f"record {self.index}"
        if self.field:
            where += f", field {self.field}"
        return f"{where}: {self.args[2]}"


def listed(records: Iterable[Record]) -> list[Record]:
    """A caller's records, which may be the rows of a pandas frame, as a list."""
    if hasattr(records, "iloc") and hasattr(records, "columns"):
        records = records.to_dict("records")  # type: ignore[attr-defined]
    if isinstance(records, Mapping | str) or hasattr(records, "columns"):
        raise TypeError(f"records must be a list of dictionaries, not one {type(records).__name__}")
    return records if isinstance(records, list) else list(records)


def map_request(mapper: RecordMapper, records: Sequence[Record], context: Record | None) -> MappedRecords:
    """The features of each event of a request. Raises `RecordError`.

    With `explode`, each record gives an event for each of its items, unless there is a context: the records
    are then the context's items. Every event is given the first position.
    """
    require_dictionaries(records, context)
    has_context = bool(context)
    if mapper.reads_timestamp:
        records, context = _stamped(mapper, records, context)
    are_items = bool(mapper.explode) and context is not None
    whole = ([with_value(context, mapper.explode, list(records))], None) if are_items else (records, context)
    mapped = mapper.map(*whole, holds_position=True)
    are_groups = bool(mapper.explode) and not are_items
    if mapped.faults:
        fault = mapped.faults[0]
        raise RecordError(fault.group if are_groups else fault.event, fault.error.field, str(fault.error))
    _refuse_values_for_records(mapper, mapped, are_groups)
    if context and not mapper.explode and (in_both := mapped.top_names.intersection(context)):
        _refuse_clashes(records, context, mapper.fields_under(in_both))
    _refuse_unknown_records(mapper, mapped, records, has_context=has_context)
    # Defaults come last, or they would pass for fields that were given.
    completed = mapper.with_defaults(*whole)
    return mapper.map(*completed, holds_position=True).checked() if completed else mapped


def count_events(mapper: RecordMapper, records: Sequence[Record], context: Record | None) -> int:
    """How much work a request is, found far sooner than by mapping it. Each record counts at least once."""
    if not mapper.explode or context is not None:
        return len(records)
    arrays = (value_at(record, mapper.explode) for record in records)
    return sum(max(len(array), 1) if isinstance(array, list) else 1 for array in arrays)


def require_dictionaries(records: Sequence[object], context: object) -> None:
    """Raises `RecordError` for a record, or a context, that is no dictionary."""
    if context is not None:
        _require_dictionary(context, None)
    if not set(map(type, records)) <= {dict}:
        for index, record in enumerate(records):
            _require_dictionary(record, index)


def _require_dictionary(record: object, index: int | None) -> None:
    if not isinstance(record, Mapping):
        raise RecordError(index, None, f"it must be a dictionary of fields, not {type(record).__name__}")


def _stamped(
    mapper: RecordMapper, records: Sequence[Record], context: Record | None
) -> tuple[Sequence[Record], Record | None]:
    """The request with the present as its Kafka timestamp, wherever it gives none."""
    if context is not None and _has_timestamp(context):
        return records, context
    now = {TIMESTAMP: int(1000 * time.time())}
    is_shared = context is not None if mapper.explode else not any(map(_has_timestamp, records))
    if is_shared:
        return records, {**(context or {}), **now}
    return [record if _has_timestamp(record) else {**record, **now} for record in records], context


def _has_timestamp(record: Record) -> bool:
    return record.get(TIMESTAMP) is not None


def _refuse_values_for_records(mapper: RecordMapper, mapped: MappedRecords, are_groups: bool) -> None:
    """A single value where the model reads a record would add nothing to the score, with no sign of it."""
    names = {field.name for field in mapped.new_fields} & mapper.signature.parents
    for column in mapped.columns if names else ():
        if isinstance(column, ValueColumn) and column.name in names and column.field.kind is None:
            row, events = int(column.rows[0]), mapped.events
            index = row if row < events.own.size else None
            if are_groups:
                index = row - events.own.size if index is None else int(events.groups()[row])
            raise RecordError(
                index, column.name, f"{column.name} is a single value, and the model reads a record"
            )


def _refuse_unknown_records(
    mapper: RecordMapper, mapped: MappedRecords, records: Sequence[Record], *, has_context: bool
) -> None:
    """Such records would all get the score of an empty one, and no metric would show it.

    With a context each record must have a field that the model knows. Without, one in the request is enough.
    """
    # A model that has no signature yet knows no field by name.
    unknown = {field.name for field in mapped.new_fields} if len(mapper.signature) else set()
    known = [column for column in mapped.columns if _is_known(column, unknown, mapper)]
    # A topic's record may well lack every key that the model reads from one of its maps.
    has_empty_fields = mapper.fields is not None and not unknown and _has_mapped_names(records, mapper)
    if not has_context and (known or has_empty_fields):
        return
    has_known = np.zeros(mapped.events.own.size + mapped.events.shared.size, bool)
    for column in known:
        has_known[column.rows] = True
    lacking = np.flatnonzero(~has_known[: len(records)]).tolist() if has_context else range(len(records))
    for index in lacking:
        record = records[index]
        whole = with_value({}, mapper.explode, [record]) if mapper.explode and has_context else record
        if _has_a_value(record, mapper) and not _gives_a_field_as_absent(whole, mapper):
            whose = "it has none" if has_context else "no record has any"
            raise RecordError(
                index, None, f"{whose} of the fields that the model reads, such as {_examples(mapper)}"
            )


def _has_mapped_names(records: Sequence[Record], mapper: RecordMapper) -> bool:
    return any(mapper.fields_under(record.keys() - {TIMESTAMP}) for record in records)


def _is_known(column: ValueColumn | IndexColumn, unknown: set[str], mapper: RecordMapper) -> bool:
    if isinstance(column, IndexColumn):
        return True
    is_supplied = column.name == mapper.position or column.field.path == (TIMESTAMP,)
    return not is_supplied and column.reading.name not in unknown


def _has_a_value(value: Any, mapper: RecordMapper) -> bool:
    """Whether anything is given, other than the time and the position."""
    if isinstance(value, Mapping):
        unread = (TIMESTAMP, (mapper.position or TIMESTAMP).rpartition(".")[2])
        return any(_has_a_value(item, mapper) for key, item in value.items() if key not in unread)
    if isinstance(value, ARRAY_TYPES):
        return any(_has_a_value(item, mapper) for item in value)
    return value is not None and not is_absent(value)


def _gives_a_field_as_absent(record: Record, mapper: RecordMapper) -> bool:
    """Whether a field that the model reads is there, as null or NaN or with nothing in it."""
    if mapper.fields is None:
        known = mapper.signature.parents | {field.name for field in mapper.signature}
        paths: list[FieldNames] = [(name,) for name in record if name in known]
    else:
        paths = [field.path for field in mapper.fields if field.path != (TIMESTAMP,)]
    return any(_is_empty_at(record, path, mapper) for path in paths)


def _is_empty_at(value: Any, path: FieldNames, mapper: RecordMapper) -> bool:
    if not path or not _has_a_value(value, mapper):
        return not _has_a_value(value, mapper)
    if isinstance(value, ARRAY_TYPES):
        return any(_is_empty_at(item, path, mapper) for item in value)
    return isinstance(value, Mapping) and path[0] in value and _is_empty_at(value[path[0]], path[1:], mapper)


def _examples(mapper: RecordMapper) -> str:
    if mapper.fields is None:
        return ", ".join(field["name"] for field in mapper.signature.described()[:10])
    return ", ".join(list(dict.fromkeys(".".join(field.path) for field in mapper.fields))[:10])


def _refuse_clashes(records: Sequence[Record], context: Record, fields: list[MappedField]) -> None:
    """Features add up, which nobody means who gives a single value twice."""
    for field in fields:
        shared = value_at(context, field.path)
        if shared is None:
            continue
        for index, record in enumerate(records):
            path = _clash(shared, value_at(record, field.path))
            if path is not None:
                raise RecordError(index, ".".join([*field.path, *path]), "the context has it too")


def _clash(first: Any, second: Any) -> list[str] | None:
    """The path at which both have a single value, if there is one."""
    if isinstance(first, dict) and isinstance(second, dict):
        for key in first.keys() & second.keys():
            path = _clash(first[key], second[key])
            if path is not None:
                return [str(key), *path]
        return None
    if first is None or second is None or isinstance(first, ARRAY_TYPES):
        return None
    return []
