"""The fast path of the formats that a library parses: each message by itself, and then all by column.

Like the compiled Avro reader, it only ever says yes. A message that it doubts is left to `record.py`.
"""

from collections.abc import Sequence
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
from confluent_kafka import Message

from occfm.features.flattening import ValueColumn
from occfm.features.mapper import MappedRecords
from occfm.kernels.arrays import Bools, Ints
from occfm_worker.codecs import record
from occfm_worker.codecs.columns import Columns
from occfm_worker.codecs.decoder import TooMuchOutput
from occfm_worker.codecs.format import BoundMapping, FastPath, FastResult, Schema
from occfm_worker.codecs.key_ids import KeyIds
from occfm_worker.codecs.rejects import BadRecord
from occfm_worker.engine.records import Events
from occfm_worker.settings.input import TYPE
from occfm_worker.settings.messages import LimitSettings

_PART_BYTES = 250_000
"""Parsed messages take ten or twenty times their size, and a small part of them stays in the CPU's cache."""
_MOST_FEATURES = 4_000_000


class AnyFormatReader:
    """The `FastPath` of a topic. It gives each schema to `compiled` or else to a `BatchMapper`."""

    def __init__(self, compiled: FastPath, limits: LimitSettings, key_ids: Sequence[KeyIds] = ()) -> None:
        self._compiled = compiled
        self._is_compiled_in_use = False
        self._limits = limits
        self._key_ids = key_ids
        self._mappers: dict[bytes, BatchMapper] = {}

    def add_schema(self, frame: bytes, schema: Schema, bound: BoundMapping) -> bool:
        if self._compiled.add_schema(frame, schema, bound):
            self._is_compiled_in_use = True
        elif bound.excluded or bound.fault or bound.mapping.is_key:
            return False
        else:
            self._mappers[frame] = BatchMapper(schema, bound, self._limits, self._key_ids)
        return True

    def read(self, messages: Sequence[Message], payloads: list[bytes], latest_ms: int) -> FastResult:
        if not self._mappers:
            return self._compiled.read(messages, payloads, latest_ms)
        results = [self._compiled.read(messages, payloads, latest_ms)] if self._is_compiled_in_use else []
        results += [
            mapper.read(frame, messages, payloads, latest_ms) for frame, mapper in self._mappers.items()
        ]
        if len(results) == 1:
            return results[0]
        message_of_row = np.concatenate([np.arange(len(messages)).repeat(each.counts) for each in results])
        events = Events.concat([each.events for each in results]).take(
            np.argsort(message_of_row, kind="stable")
        )
        left = set(results[0].left).intersection(*(each.left for each in results))
        return FastResult(
            events, np.sum([each.counts for each in results], 0), sorted(left), results[0].faults
        )


class _Parsed(NamedTuple):
    """The messages of a batch that could be parsed."""

    indices: Ints
    """Shape (parsed,): their places in the batch."""
    values: list[Any]
    groups: list[list[Any]] | None
    """Each one's events. None if each is one event as it is."""


class BatchMapper:
    """Decodes the messages of one schema."""

    def __init__(
        self, schema: Schema, bound: BoundMapping, limits: LimitSettings, key_ids: Sequence[KeyIds]
    ) -> None:
        self._schema = schema
        self._mapping = bound.mapping
        self._limits = limits
        self._key_ids = key_ids
        self._is_typed = any(TYPE in path for path in bound.mapping.paths)

    def read(
        self, frame: bytes, messages: Sequence[Message], payloads: list[bytes], latest_ms: int
    ) -> FastResult:
        """As `FastPath.read`, for the payloads that begin with this frame."""
        part_numbers = np.fromiter(map(len, payloads), np.int64, len(payloads)).cumsum() // _PART_BYTES
        cuts = [0, *(1 + np.flatnonzero(np.diff(part_numbers))).tolist(), len(payloads)]
        parts = []
        left = []
        features = 0
        for start, stop in pairwise(cuts):
            if features > _MOST_FEATURES:
                raise TooMuchOutput
            part = self._read_part(frame, messages[start:stop], payloads[start:stop], latest_ms)
            parts.append(part)
            left += [start + index for index in part.left]
            features += len(part.events.features.keys)
        events = Events.concat([part.events for part in parts])
        return FastResult(events, np.concatenate([part.counts for part in parts]), left, {})

    def _read_part(
        self, frame: bytes, messages: Sequence[Message], payloads: list[bytes], latest_ms: int
    ) -> FastResult:
        mapping = self._mapping
        parsed = self._parse(frame, messages, payloads)
        counts = np.zeros(len(messages), np.int64)
        counts[parsed.indices] = 1 if parsed.groups is None else list(map(len, parsed.groups))
        message_of_row = np.arange(len(messages)).repeat(counts)
        rows = parsed.values if parsed.groups is None else list(chain.from_iterable(parsed.groups))
        if mapping.explode and parsed.groups is not None:
            mapped = mapping.mapper.map_groups(parsed.values, parsed.groups)
        else:
            mapped = mapping.mapper.map_groups([{}], [rows])

        is_doubted = self._doubted_features(mapped)
        widths = mapped.events.widths()
        totals = np.bincount(message_of_row, widths, len(messages))
        is_doubted |= totals[message_of_row] > record.most_features_of_items(self._limits)
        if widths.sum() > _MOST_FEATURES:
            if len(messages) > 1:
                raise TooMuchOutput
            return FastResult(record.events_of([], mapping), 0 * counts, [0], {})
        sources = [messages[index] for index in message_of_row.tolist()]
        columns = Columns(mapping, self._limits, self._key_ids, rows, sources)
        events = columns.events(mapped.events.joined(), latest_ms)
        is_doubted |= columns.is_doubted

        is_left = np.ones(len(messages), bool)
        is_left[parsed.indices] = False
        is_left[message_of_row[is_doubted]] = True
        if is_doubted.any():
            events = events.take(np.flatnonzero(~is_left[message_of_row]))
            counts[is_left] = 0
        return FastResult(events, counts, np.flatnonzero(is_left).tolist(), {})

    def _parse(self, frame: bytes, messages: Sequence[Message], payloads: list[bytes]) -> _Parsed:
        mapping, parse = self._mapping, self._schema.parse
        is_plain = not (mapping.where or mapping.explode or mapping.mapper.reads_timestamp)
        most_bytes = self._limits.max_message_bytes
        indices, values, groups = [], [], []
        for index, payload in enumerate(payloads):
            if len(payload) > most_bytes or not payload.startswith(frame):
                continue
            try:
                value = parse(payload[len(frame) :], self._is_typed)
                if not is_plain:
                    value = record.stamped(value, mapping, messages[index].timestamp()[1])
                    groups.append(record.events_in(value, mapping, self._limits))
            except BadRecord:
                continue
            indices.append(index)
            values.append(value)
        return _Parsed(np.array(indices, np.int64), values, None if is_plain else groups)

    def _doubted_features(self, mapped: MappedRecords) -> Bools:
        """The events that are faulty or too wide, or have a field whose kind they would settle."""
        events = mapped.events
        is_doubted = np.zeros(events.own.size + events.shared.size, bool)
        for fault in mapped.faults:
            is_doubted[events.own.size + fault.group if fault.event is None else fault.event] = True
        new_names = {field.name for field in mapped.new_fields}
        for column in mapped.columns if new_names else ():
            if isinstance(column, ValueColumn) and column.reading.name in new_names:
                is_doubted[column.rows] = True
        own, shared = np.split(is_doubted, [events.own.size])
        is_too_wide = events.widths() > self._limits.max_features
        return np.asarray(own | shared[events.groups()] | is_too_wide)
