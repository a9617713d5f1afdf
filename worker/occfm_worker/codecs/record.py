"""One decoded message as events or labels, and the rules that their values must keep."""

import math
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np

from occfm.features.encoding import Feature
from occfm.features.mapper import MappedRecords
from occfm.features.rows import LARGEST, rows_of_named
from occfm.features.timestamps import EARLIEST_MS, LATEST_MS, milliseconds_of
from occfm.features.values import FeatureError, array_at, as_float, as_text, is_number, value_at, with_value
from occfm_worker.codecs.ids import ID_ESCAPE, ID_SEPARATOR
from occfm_worker.codecs.mapping import Mapping, is_in_key
from occfm_worker.codecs.rejects import BadRecord, Reason
from occfm_worker.engine.records import Events, blobs_of
from occfm_worker.formats.copies import copies_as_bytes
from occfm_worker.settings.input import TIMESTAMP
from occfm_worker.settings.messages import LimitSettings

LARGEST_WEIGHT = 1e9
LARGEST_COPY = 1 << 16
"""In bytes, for all that one prediction carries. It keeps a prediction far below any broker's limit."""
NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
ALL = slice(None)

_ESCAPED = {byte: bytes([ID_ESCAPE, byte]).decode() for byte in (ID_ESCAPE, ID_SEPARATOR)}


class Record(NamedTuple):
    """One event or label, with its features named. A label or incumbent that is absent is NaN."""

    id: str
    time_ms: int
    features: list[Feature]
    weight: float
    label: float
    incumbent: float
    copied: dict[str, str]
    propensity: float = math.nan
    group: str = ""


class Envelope(NamedTuple):
    """What a message has beside its value."""

    key_parts: Callable[[], Iterable[str]]
    """The id's parts that come from the key. It may raise `BadRecord`, so it is called only when needed."""
    timestamp_ms: int
    latest_ms: int


def is_kept(decoded: Any, mapping: Mapping) -> bool:
    """Whether the message as a whole meets `where`. Each of its items may still fail to."""
    return mapping.mapper.keeps(decoded)


def records_of(
    decoded: Any, mapping: Mapping, limits: LimitSettings, envelope: Envelope, chosen: slice = ALL
) -> list[Record]:
    """A record for each event that a message gives, or for the `chosen` of those. Raises `BadRecord`."""
    if mapping.is_key:
        return [
            Record(id_of(decoded, mapping, limits, envelope.key_parts()), 0, [], 1.0, math.nan, math.nan, {})
        ]
    # A union's null branch is a record with no fields.
    decoded = stamped({} if decoded is None else decoded, mapping, envelope.timestamp_ms)
    events = events_in(decoded, mapping, limits)[chosen]
    if not events:
        return []
    mapped = mapping.mapper.map_groups([decoded if mapping.explode else {}], [events])
    widths = mapped.events.widths()
    totals = widths.cumsum()
    records = []
    for number, event in enumerate(events):
        event_id = id_of(event, mapping, limits, envelope.key_parts())
        time_ms = time_of(event, mapping, envelope.timestamp_ms, envelope.latest_ms)
        _require_features(mapped, number)
        if widths[number] > limits.max_features:
            raise too_many_features(limits)
        weight = weight_of(event, mapping)
        label = label_of(event, mapping)
        incumbent = incumbent_of(event, mapping)
        copied = copies_of(event, mapping)
        in_list = propensity_of(event, mapping), group_of(event, mapping, limits)
        records.append(Record(event_id, time_ms, [], weight, label, incumbent, copied, *in_list))
        if totals[number] > most_features_of_items(limits):
            raise too_many_in_all(limits)
    mapping.signature.add(mapped.new_fields)
    # Names come last, since only the limits bound the work of making them.
    return [record._replace(features=named) for record, named in zip(records, mapped.named(), strict=True)]


def events_of(records: Sequence[Record], mapping: Mapping) -> Events:
    """The records as columns, with the optional ones that the mapping asks for."""
    propensities = [record.propensity for record in records]
    return Events(
        ids=blobs_of(record.id.encode() for record in records),
        time_ms=np.array([record.time_ms for record in records], np.int64),
        features=rows_of_named([record.features for record in records]),
        weight=np.array([record.weight for record in records], np.float64),
        label=np.array([record.label for record in records], np.float64),
        incumbent=np.array([record.incumbent for record in records], np.float64),
        copied=blobs_of(copies_as_bytes(record.copied) for record in records) if mapping.copy else None,
        propensity=np.array(propensities, np.float64) if mapping.propensity else None,
        group=blobs_of(record.group.encode() for record in records) if mapping.group else None,
    )


def most_features_of_items(limits: LimitSettings) -> int:
    """Each item repeats the shared features, so a small message could otherwise fill the memory."""
    return 100 * limits.max_features


def too_many_features(limits: LimitSettings) -> BadRecord:
    """The fault of an event that is too wide."""
    return BadRecord(
        Reason.TOO_MANY_FEATURES, f"more than limits.max_features = {limits.max_features} features"
    )


def too_many_in_all(limits: LimitSettings) -> BadRecord:
    """The fault of a message whose items are too wide together."""
    return BadRecord(
        Reason.TOO_MANY_FEATURES,
        f"the items have over {most_features_of_items(limits)} features, 100 times limits.max_features",
    )


def too_many_items(limits: LimitSettings) -> BadRecord:
    """The fault of a message with too long an array to explode."""
    return BadRecord(Reason.TOO_LARGE, f"more than limits.max_items = {limits.max_items} items to explode")


def too_deep(limits: LimitSettings) -> BadRecord:
    """The fault of a message that is nested too deeply."""
    return BadRecord(Reason.TOO_DEEP, f"nested deeper than limits.max_depth = {limits.max_depth}")


def stamped(decoded: Any, mapping: Mapping, timestamp_ms: int) -> Any:
    """The record with its message's timestamp in it, if that is a feature."""
    if not mapping.mapper.reads_timestamp:
        return decoded
    return with_value(decoded, (TIMESTAMP,), max(timestamp_ms, 0))


def outcome_range(mapping: Mapping) -> tuple[float, float]:
    """The least and the greatest label."""
    return (0.0, 1.0) if mapping.task == "classification" else (-LARGEST, LARGEST)


def events_in(decoded: Any, mapping: Mapping, limits: LimitSettings) -> list[Any]:
    """The events of a message that meet `where`. Raises `BadRecord`, as do the functions below."""
    try:
        is_exploded = mapping.explode and is_kept(decoded, mapping)
        if is_exploded and len(array_at(decoded, mapping.explode)) > limits.max_items:
            raise too_many_items(limits)
        return list(mapping.mapper.events_of(decoded))
    except FeatureError as error:
        raise BadRecord(Reason.BAD_FEATURE, str(error)) from None


def _require_features(mapped: MappedRecords, event: int) -> None:
    """Events are taken in order, so only the earliest fault can be met."""
    if mapped.faults and mapped.faults[0].event in (None, event):
        raise BadRecord(Reason.BAD_FEATURE, str(mapped.faults[0].error))


def id_of(decoded: Any, mapping: Mapping, limits: LimitSettings, key_parts: Iterable[str]) -> str:
    """An event's id, with its parts joined."""
    from_key = iter(key_parts)
    parts = []
    for path in mapping.id:
        text = next(from_key) if is_in_key(path) else as_text(value_at(decoded, path))
        if not text:
            place = "the key" if is_in_key(path) or mapping.is_key else ".".join(path)
            raise BadRecord(Reason.BAD_ID, f"the id ({place}) is empty or missing")
        parts.append(text)
    if len(parts) > 1:
        parts = [part.translate(_ESCAPED) for part in parts]
    whole = chr(ID_SEPARATOR).join(parts)
    if len(whole.encode()) > limits.max_id_bytes:
        raise BadRecord(Reason.BAD_ID, f"the id is longer than limits.max_id_bytes = {limits.max_id_bytes}")
    return whole


def copies_of(decoded: Any, mapping: Mapping) -> dict[str, str]:
    """The fields of `output.copy` that an event has, as text."""
    texts = {name: as_text(value_at(decoded, path)) for name, path in mapping.copy}
    copied = {name: text for name, text in texts.items() if text is not None}
    if copied and len(copies_as_bytes(copied)) > LARGEST_COPY:
        raise BadRecord(Reason.TOO_LARGE, f"the fields of output.copy take more than {LARGEST_COPY} bytes")
    return copied


def time_of(decoded: Any, mapping: Mapping, timestamp_ms: int, latest_ms: int) -> int:
    """An event's time in milliseconds, or else that of its message."""
    value = None if mapping.time is None else value_at(decoded, mapping.time)
    if value is None and timestamp_ms < 0:
        raise BadRecord(Reason.BAD_TIME, "the record has no time, and the message no timestamp")
    time_ms = timestamp_ms if value is None else _milliseconds(value, mapping)
    # A recent time in seconds falls below this range, and one in microseconds above it.
    if not EARLIEST_MS <= time_ms <= LATEST_MS:
        era = "before 1973" if time_ms < EARLIEST_MS else "thousands of years ahead"
        what = f"Kafka timestamp {timestamp_ms}, read as ms"
        if value is not None:
            what = f"time {value}, read as {mapping.time_unit}" if is_number(value) else f"time {value}"
        raise BadRecord(Reason.BAD_TIME, f"the {what}, is {era}: is it in another unit?")
    if time_ms > latest_ms:
        raise BadRecord(
            Reason.BAD_TIME, f"the time is {(time_ms - latest_ms) / 1000:.3f} s too far in the future"
        )
    return time_ms


def _milliseconds(value: Any, mapping: Mapping) -> int:
    if isinstance(value, str):
        try:
            value = datetime.fromisoformat(value)
        except ValueError:
            raise BadRecord(Reason.BAD_TIME, "the time is text that is not ISO 8601") from None
    if isinstance(value, datetime):
        return milliseconds_of(value)
    if isinstance(value, int) and not isinstance(value, bool):
        return value * NANOSECONDS[mapping.time_unit] // NANOSECONDS["ms"]
    if not is_number(value) or not abs(as_float(value)) <= LARGEST:
        raise BadRecord(Reason.BAD_TIME, "the time is not a finite number")
    return math.floor(float(value) * (NANOSECONDS[mapping.time_unit] / NANOSECONDS["ms"]))


def weight_of(decoded: Any, mapping: Mapping) -> float:
    """An event's sample weight, which is 1 if it has none."""
    value = None if mapping.weight is None else value_at(decoded, mapping.weight)
    return 1.0 if value is None else _bounded(value, (0.0, LARGEST_WEIGHT), Reason.BAD_WEIGHT, "the weight")


def label_of(decoded: Any, mapping: Mapping) -> float:
    """An event's label, or else the mapping's `absent_label`."""
    value = None if mapping.label is None else value_at(decoded, mapping.label)
    if value is None:
        if mapping.absent_label is None:
            raise BadRecord(Reason.BAD_LABEL, "the label is missing")
        return mapping.absent_label
    if mapping.positive and (text := as_text(value)) is not None:
        return float(text in mapping.positive)
    return _bounded(value, outcome_range(mapping), Reason.BAD_LABEL, "the label")


def incumbent_of(decoded: Any, mapping: Mapping) -> float:
    """Another model's prediction for an event, or NaN."""
    value = None if mapping.incumbent is None else value_at(decoded, mapping.incumbent)
    if value is None or value != value:  # A model that had no answer often logs NaN.
        return math.nan
    return _bounded(value, outcome_range(mapping), Reason.BAD_INCUMBENT, "the incumbent's prediction")


def propensity_of(decoded: Any, mapping: Mapping) -> float:
    """The logged chance that an event's item would be shown, or NaN."""
    value = None if mapping.propensity is None else value_at(decoded, mapping.propensity)
    if value is None or value != value:
        return math.nan
    return _bounded(value, (0.0, 1.0), Reason.BAD_PROPENSITY, "the propensity")


def group_of(decoded: Any, mapping: Mapping, limits: LimitSettings) -> str:
    """The name of an event's list, which is empty if it has none."""
    name = "" if mapping.group is None else as_text(value_at(decoded, mapping.group)) or ""
    if len(name.encode()) > limits.max_id_bytes:
        raise BadRecord(
            Reason.BAD_ID, f"the group is longer than limits.max_id_bytes = {limits.max_id_bytes}"
        )
    return name


def _bounded(value: Any, bounds: tuple[float, float], reason: Reason, what: str) -> float:
    if not (is_number(value) or isinstance(value, bool)):
        raise BadRecord(reason, f"{what} is not a number")
    number = as_float(value)
    if not bounds[0] <= number <= bounds[1]:
        raise BadRecord(reason, f"{what} is {number:g}, outside {bounds[0]:g} to {bounds[1]:g}")
    return number
