"""The ids, times, labels and other columns of a batch of parsed events.

A column whose values are all plain is read at once. Any other is read value by value, by `record.py`.
"""

import math
from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any, TypeVar

import numpy as np
from confluent_kafka import Message

from occfm.features.mapping import FieldNames
from occfm.features.rows import Rows
from occfm.features.timestamps import EARLIEST_MS, LATEST_MS
from occfm.features.values import value_at
from occfm.kernels.arrays import Floats, Ints
from occfm_worker.codecs import record
from occfm_worker.codecs.key_ids import KeyIds
from occfm_worker.codecs.mapping import Mapping, is_in_key
from occfm_worker.codecs.rejects import BadRecord
from occfm_worker.engine.records import Blobs, Events, blobs_of
from occfm_worker.formats.copies import copies_as_bytes
from occfm_worker.settings.messages import LimitSettings

T = TypeVar("T")


class Columns:
    """`messages` has the message of each event. `is_doubted` marks the events that have a fault."""

    def __init__(
        self,
        mapping: Mapping,
        limits: LimitSettings,
        key_ids: Sequence[KeyIds],
        events: list[Any],
        messages: list[Message],
    ) -> None:
        self._mapping = mapping
        self._limits = limits
        self._key_ids = key_ids if any(map(is_in_key, mapping.id)) else ()
        self._events = events
        self._messages = messages
        self.is_doubted = np.zeros(len(events), bool)

    def events(self, features: Rows, latest_ms: int) -> Events:
        """All the columns. The rows that are doubted are not to be used."""
        mapping = self._mapping
        size = len(self._events)
        return Events(
            ids=self._ids(),
            time_ms=self._times(latest_ms),
            features=features,
            weight=self._numbers(record.weight_of) if mapping.weight else np.ones(size),
            label=self._labels(),
            incumbent=self._numbers(record.incumbent_of) if mapping.incumbent else np.full(size, math.nan),
            copied=self._copies() if mapping.copy else None,
            propensity=self._numbers(record.propensity_of) if mapping.propensity else None,
            group=self._groups() if mapping.group else None,
        )

    def _ids(self) -> Blobs:
        ids = self._plain_ids()
        if (
            ids is not None
            and min(map(len, ids), default=1) > 0
            and max(map(len, ids), default=0) <= self._limits.max_id_bytes
        ):
            return blobs_of(ids)

        def id_of(event: Any, message: Message) -> bytes:
            key_parts = [part.of_message(message) for part in self._key_ids]
            return record.id_of(event, self._mapping, self._limits, key_parts).encode()

        return blobs_of(self._one_by_one(id_of, b""))

    def _plain_ids(self) -> list[bytes] | None:
        if len(self._mapping.id) > 1:
            return None
        if self._key_ids:
            keys = self._key_ids[0].of_batch(self._messages)
            joined = b"".join(keys)
            return keys if joined.isascii() and b"\0" not in joined else None
        values = self._values_at(self._mapping.id[0])
        return list(map(str.encode, map(str, values))) if set(map(type, values)) <= {str, int} else None

    def _times(self, latest_ms: int) -> Ints:
        mapping = self._mapping
        if mapping.time is None:
            values = [time_ms for _, time_ms in map(Message.timestamp, self._messages)]
        else:
            values = self._values_at(mapping.time)
        is_in_ms = mapping.time is None or mapping.time_unit == "ms"
        if not (is_in_ms and _are_within(values, {int}, EARLIEST_MS, min(latest_ms, LATEST_MS))):
            values = self._one_by_one(
                lambda event, message: record.time_of(event, mapping, message.timestamp()[1], latest_ms), 0
            )
        return np.array(values, np.int64)

    def _labels(self) -> Floats:
        mapping = self._mapping
        if mapping.label is None and mapping.absent_label is not None:
            return np.full(len(self._events), mapping.absent_label)
        if mapping.label and not mapping.positive:
            values = self._values_at(mapping.label)
            if _are_within(values, {int, float, bool}, *record.outcome_range(mapping)):
                labels = np.array(values, np.float64)
                self.is_doubted |= np.isnan(labels)
                return labels
        return self._numbers(record.label_of)

    def _copies(self) -> Blobs:
        return blobs_of(
            self._one_by_one(lambda event, _: copies_as_bytes(record.copies_of(event, self._mapping)), b"")
        )

    def _groups(self) -> Blobs:
        names = self._one_by_one(lambda event, _: record.group_of(event, self._mapping, self._limits), "")
        return blobs_of(map(str.encode, names))

    def _numbers(self, read: Callable[[Any, Mapping], float]) -> Floats:
        return np.array(self._one_by_one(lambda event, _: read(event, self._mapping), math.nan), np.float64)

    def _one_by_one(self, read: Callable[[Any, Message], T], stand_in: T) -> list[T]:
        values = []
        for row, (event, message) in enumerate(zip(self._events, self._messages, strict=True)):
            try:
                values.append(read(event, message))
            except BadRecord:
                self.is_doubted[row] = True
                values.append(stand_in)
        return values

    def _values_at(self, path: FieldNames) -> list[Any]:
        if len(path) == 1 and set(map(type, self._events)) <= {dict}:
            return list(map(dict.get, self._events, repeat(path[0])))
        return [value_at(event, path) for event in self._events]


def _are_within(values: list[Any], types: set[type], least: float, most: float) -> bool:
    """Whether all are numbers of these types within the bounds. A NaN after the first value passes."""
    if not set(map(type, values)) <= types:
        return False
    return not values or least <= min(values) <= max(values) <= most
