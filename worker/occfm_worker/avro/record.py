"""One decoded record as an event or a label, and the rules that its values must keep."""

import itertools
import math
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

import numpy as np

from occfm.features.named import Feature, as_float, as_text, is_number, value_at
from occfm.features.rows import LARGEST, rows_of
from occfm_worker.avro.features import features_of
from occfm_worker.avro.mapping import Mapping
from occfm_worker.avro.rejects import BadRecord, Reason
from occfm_worker.engine.records import Events, Fields, blobs_of
from occfm_worker.engine.tags import tag_of_feature
from occfm_worker.settings.avro import LimitSettings

# A recent time in seconds falls below this range, and one in microseconds above it.
EARLIEST_MS = 10**11
LATEST_MS = 10**14
LARGEST_WEIGHT = 1e9
NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}

_EPOCH = datetime.fromtimestamp(0, UTC)


class Record(NamedTuple):
    id: str
    time_ms: int
    features: list[Feature]
    weight: float
    label: float
    incumbent: float


def record_of(
    decoded: Any, mapping: Mapping, limits: LimitSettings, key: str, timestamp_ms: int, latest_ms: int
) -> Record:
    """`key` and `timestamp_ms` are the message's own, for a mapping that takes them. Raises `BadRecord`."""
    event_id = _id(key if mapping.id is None else value_at(decoded, mapping.id), mapping, limits)
    if mapping.is_key:
        return Record(event_id, 0, [], 1.0, math.nan, math.nan)
    time_ms = _time(decoded, mapping, timestamp_ms, latest_ms)
    features = list(itertools.islice(features_of(decoded, mapping.sources), limits.max_features + 1))
    if len(features) > limits.max_features:
        raise too_many_features(limits)
    return Record(
        event_id,
        time_ms,
        features,
        _weight(decoded, mapping),
        _label(decoded, mapping),
        _incumbent(decoded, mapping),
    )


def events_of(records: Sequence[Record]) -> Events:
    rows = rows_of(((key, value) for key, _, value in record.features) for record in records)
    tags = [tag_of_feature(key, name) for record in records for key, name, _ in record.features]
    return Events(
        ids=blobs_of(record.id.encode() for record in records),
        time_ms=np.array([record.time_ms for record in records], np.int64),
        features=rows,
        weight=np.array([record.weight for record in records], np.float64),
        label=np.array([record.label for record in records], np.float64),
        incumbent=np.array([record.incumbent for record in records], np.float64),
        fields=Fields.of(rows.bounds, np.array(tags, np.uint32)),
    )


def too_many_features(limits: LimitSettings) -> BadRecord:
    return BadRecord(
        Reason.TOO_MANY_FEATURES, f"more than limits.max_features = {limits.max_features} features"
    )


def outcome_range(mapping: Mapping) -> tuple[float, float]:
    return (0.0, 1.0) if mapping.task == "classification" else (-LARGEST, LARGEST)


def _id(value: Any, mapping: Mapping, limits: LimitSettings) -> str:
    text = as_text(value)
    if not text:
        place = "the key" if mapping.id is None or mapping.is_key else ".".join(mapping.id)
        raise BadRecord(Reason.BAD_ID, f"the id ({place}) is empty or missing")
    if len(text.encode()) > limits.max_id_bytes:
        raise BadRecord(Reason.BAD_ID, f"the id is longer than limits.max_id_bytes = {limits.max_id_bytes}")
    return text


def _time(decoded: Any, mapping: Mapping, timestamp_ms: int, latest_ms: int) -> int:
    value = None if mapping.time is None else value_at(decoded, mapping.time)
    if value is None and timestamp_ms < 0:
        raise BadRecord(Reason.BAD_TIME, "the record has no time, and the message no timestamp")
    time_ms = timestamp_ms if value is None else _milliseconds(value, mapping)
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
        return (value.replace(tzinfo=value.tzinfo or UTC) - _EPOCH) // timedelta(milliseconds=1)
    if type(value) is int:
        return value * NANOSECONDS[mapping.time_unit] // NANOSECONDS["ms"]
    if not is_number(value) or not abs(as_float(value)) <= LARGEST:
        raise BadRecord(Reason.BAD_TIME, "the time is not a finite number")
    return math.floor(float(value) * (NANOSECONDS[mapping.time_unit] / NANOSECONDS["ms"]))


def _weight(decoded: Any, mapping: Mapping) -> float:
    value = None if mapping.weight is None else value_at(decoded, mapping.weight)
    return 1.0 if value is None else _bounded(value, (0.0, LARGEST_WEIGHT), Reason.BAD_WEIGHT, "the weight")


def _label(decoded: Any, mapping: Mapping) -> float:
    value = None if mapping.label is None else value_at(decoded, mapping.label)
    if value is None:
        if mapping.absent_label is None:
            raise BadRecord(Reason.BAD_LABEL, "the label is missing")
        return mapping.absent_label
    if mapping.positive and (text := as_text(value)) is not None:
        return float(text in mapping.positive)
    return _bounded(value, outcome_range(mapping), Reason.BAD_LABEL, "the label")


def _incumbent(decoded: Any, mapping: Mapping) -> float:
    value = None if mapping.incumbent is None else value_at(decoded, mapping.incumbent)
    if value is None or value != value:  # A model that had no answer often logs NaN.
        return math.nan
    return _bounded(value, outcome_range(mapping), Reason.BAD_INCUMBENT, "the incumbent's prediction")


def _bounded(value: Any, bounds: tuple[float, float], reason: Reason, what: str) -> float:
    if not (is_number(value) or isinstance(value, bool)):
        raise BadRecord(reason, f"{what} is not a number")
    number = as_float(value)
    if not bounds[0] <= number <= bounds[1]:
        raise BadRecord(reason, f"{what} is {number:g}, outside {bounds[0]:g} to {bounds[1]:g}")
    return number
