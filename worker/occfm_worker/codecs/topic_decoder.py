"""The `Decoder` for a topic in any format. The package's docstring lists the stages that it goes through."""

import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic

import numpy as np
from confluent_kafka import Message

from occfm.features.encoding import names_by_key
from occfm.features.signature import Signature
from occfm.features.timestamps import LATEST_MS
from occfm.kernels.arrays import Bools
from occfm_worker.codecs.catalog import Catalog, KnownSchema
from occfm_worker.codecs.decoder import Decoded, R, TooMuchOutput
from occfm_worker.codecs.format import FastResult
from occfm_worker.codecs.framing import frame_of, payloads_of, wrong_framing
from occfm_worker.codecs.headers import has_headers
from occfm_worker.codecs.key_ids import KeyIds
from occfm_worker.codecs.lists import ListReader
from occfm_worker.codecs.mapping import Mapping, is_in_key
from occfm_worker.codecs.record import ALL, Envelope, Record, events_of, is_kept, records_of
from occfm_worker.codecs.rejects import BadRecord, Reason
from occfm_worker.codecs.turns import Turns
from occfm_worker.engine.records import Events
from occfm_worker.settings.input import TYPE
from occfm_worker.settings.messages import UNFRAMED, LimitSettings

log = logging.getLogger(__name__)

_UNREADABLE = (Reason.TRUNCATED, Reason.TRAILING_BYTES, Reason.MALFORMED)
_MOST_SLOW_FEATURES = 2_000_000
"""In a batch of several messages, counting one more for each record."""


@dataclass(frozen=True)
class MessageFilter:
    """The part of `where` that needs no parsing. What it leaves out may be in any format."""

    headers: dict[str, set[bytes]] = field(default_factory=dict)
    """For each header's name, the values of which a message must have one."""
    skips_tombstones: bool = False

    @property
    def keeps_all(self) -> bool:
        return not (self.headers or self.skips_tombstones)

    def kept(self, messages: Sequence[Message]) -> Bools:
        """Whether each message is to be read."""
        is_wanted = has_headers(messages, self.headers)
        if self.skips_tombstones:
            is_wanted &= np.array([message.value() is not None for message in messages], bool)
        return is_wanted


class TopicDecoder(Generic[R]):
    """Decodes the values of a topic's messages or, with `of_keys`, their keys. See `Decoder` for its methods.

    Labels are decoded as events without features, so `shape` makes the result of those. `key_ids` has one
    entry for each part of the id that may come from the key. `mapping` tells which columns the events have.
    """

    def __init__(
        self,
        catalog: Catalog,
        mapping: Mapping,
        limits: LimitSettings,
        shape: Callable[[Events], R],
        *,
        message_filter: MessageFilter | None = None,
        key_ids: Sequence[KeyIds] = (),
        of_keys: bool = False,
        signature: Signature | None = None,
        turns: Turns | None = None,
        lists: ListReader | None = None,
    ) -> None:
        self.signature = Signature() if signature is None else signature
        self._turns = turns or Turns()
        self._catalog = catalog
        self._mapping = mapping
        self._lists = lists
        self._limits = limits
        self._shape: Callable[[Events], R] = shape
        self._filter = message_filter or MessageFilter()
        self._key_ids = key_ids
        self._of_keys = of_keys
        self.slow_records = 0

    def decode(self, messages: Sequence[Message], latest_ms: int) -> Decoded[R]:
        with self._turns.lock:
            decoded = self._filter_and_decode(messages, latest_ms)
            events, accepted = decoded.records, decoded.accepted
            if self._lists:
                lack = functools.partial(self._lack, messages)
                events = self._lists.completed(events, messages, accepted, lack)

        def names_in_row(row: int) -> dict[int, str]:
            first_row_of_message = int(accepted.searchsorted(accepted[row]))
            item = row - first_row_of_message
            with self._turns.lock:
                return _names(self._records_of_accepted(messages[accepted[row]], slice(item, item + 1)))

        return Decoded(self._shape(events.named_by(names_in_row)), accepted, decoded.rejects, decoded.skipped)

    def describe(self, message: Message, latest_ms: int = LATEST_MS, item: int = 0) -> Record:
        return self._checked_records(message, latest_ms, slice(item, item + 1))[0]

    def names(self, message: Message) -> dict[int, str]:
        return _names(self._checked_records(message, LATEST_MS, ALL))

    def value(self, message: Message) -> Any:
        if not self._filter.kept([message])[0]:
            return None
        known, body = self._schema_and_body(self._payload_of(message))
        return None if known.bound.excluded else known.schema.parse(body, typed=True)

    def misfits(self) -> list[str]:
        return self._catalog.misfits()

    def _lack(self, messages: Sequence[Message], path: str) -> Bools | bool:
        """Whether each message's schema has no field at this path."""
        frames = tuple(frame for frame, known in self._catalog.known.items() if path in known.bound.missing)
        if not frames:
            return False
        payloads, _ = payloads_of(messages, self._catalog.framing, self._of_keys)
        return np.array([payload.startswith(frames) for payload in payloads], bool)

    def _filter_and_decode(self, messages: Sequence[Message], latest_ms: int) -> Decoded[Events]:
        if self._filter.keeps_all:
            return self._decode(messages, latest_ms)
        is_wanted = self._filter.kept(messages)
        kept = np.flatnonzero(is_wanted)
        decoded = self._decode([messages[index] for index in kept.tolist()], latest_ms)
        # Back from indices among the kept messages to indices in the batch.
        is_skipped = ~is_wanted
        is_skipped[kept[decoded.skipped]] = True
        rejects = [reject._replace(index=int(kept[reject.index])) for reject in decoded.rejects]
        return Decoded(decoded.records, kept[decoded.accepted], rejects, np.flatnonzero(is_skipped))

    def _decode(self, messages: Sequence[Message], latest_ms: int) -> Decoded[Events]:
        catalog = self._catalog
        payloads, tombstones = payloads_of(messages, catalog.framing, self._of_keys)
        fast = catalog.fast_path.read(messages, payloads, latest_ms)
        if not (tombstones or fast.left or fast.faults):
            accepted = np.arange(len(messages)).repeat(fast.counts)
            return Decoded(fast.events, accepted, [], skipped=(fast.counts == 0).nonzero()[0])

        if fast.left:  # They may bring new schemas or fields.
            self._turns.await_step()
        faults = dict.fromkeys(tombstones, BadRecord(Reason.TOMBSTONE, "the message has no value"))
        schemas_before = len(catalog.known)
        faults |= self._find_schemas({index: payloads[index] for index in fast.left if index not in faults})
        if len(catalog.known) > schemas_before:
            fast = catalog.fast_path.read(messages, payloads, latest_ms)
        edits_before = self.signature.edits
        fast = self._meet_new_fields(messages, payloads, latest_ms, fast, faults)
        faults = fast.faults | faults

        slow: dict[int, list[Record]] = {}
        slow_features = 0
        for index in fast.left:
            if slow_features > _MOST_SLOW_FEATURES:
                raise TooMuchOutput
            if index not in faults:
                try:
                    slow[index] = self._parse_and_map(messages[index], payloads[index], latest_ms, ALL)
                    slow_features += sum(1 + len(record.features) for record in slow[index])
                except BadRecord as fault:
                    faults[index] = fault
        if self.signature.edits == edits_before:  # A new field is always met in Python, and only once.
            for index, records in slow.items():
                self._count_slow(messages[index], payloads[index], len(records))
        faults = {index: self._likeliest_fault(payloads[index], fault) for index, fault in faults.items()}
        return _in_batch_order(fast, slow, faults, self._mapping)

    def _meet_new_fields(
        self,
        messages: Sequence[Message],
        payloads: list[bytes],
        latest_ms: int,
        fast: FastResult,
        faults: dict[int, BadRecord],
    ) -> FastResult:
        """Gives the fast path another try for as long as the first messages that it left bring new fields."""
        count = 1
        while len(left := [index for index in fast.left if index not in faults]) > count:
            edits = self.signature.edits
            for index in left[:count]:
                try:
                    self._parse_and_map(messages[index], payloads[index], latest_ms, ALL)
                except BadRecord as fault:
                    faults[index] = fault
            if self.signature.edits == edits and not any(index in faults for index in left[:count]):
                break
            fast = self._catalog.fast_path.read(messages, payloads, latest_ms)
            count *= 4
        return fast

    def _find_schemas(self, payloads: dict[int, bytes]) -> dict[int, BadRecord]:
        """Adds the new frames to the catalog. Returns, by index, why some payloads cannot be parsed."""
        faults = {}
        # Remembered for this batch only, as the registry may yet be given the schema.
        refused_frames: dict[bytes, BadRecord] = {}
        most_bytes = self._limits.max_message_bytes
        for index, payload in payloads.items():
            if len(payload) > most_bytes:
                faults[index] = BadRecord(
                    Reason.TOO_LARGE, f"larger than limits.max_message_bytes = {most_bytes}"
                )
                continue
            try:
                frame = frame_of(payload, self._catalog.framing)
            except BadRecord as fault:
                faults[index] = fault
                continue
            if frame not in self._catalog.known and frame not in refused_frames:
                try:
                    self._catalog.add(frame)
                except BadRecord as fault:
                    refused_frames[frame] = fault
            if frame in refused_frames:
                faults[index] = refused_frames[frame]
        return faults

    def _likeliest_fault(self, payload: bytes, fault: BadRecord) -> BadRecord:
        """Raw bytes have no frame to check, so a wrong `framing` shows only as bytes that cannot be read."""
        if fault.reason in _UNREADABLE and self._catalog.framing in UNFRAMED:
            return wrong_framing(payload, self._catalog.framing, fault.detail) or fault
        return fault

    def _parse_and_map(self, message: Message, payload: bytes, latest_ms: int, items: slice) -> list[Record]:
        """The slow path. The fast path must have had its chance to reject the message first."""
        known, body = self._schema_and_body(payload)
        if known.bound.excluded:
            return []
        mapping = known.bound.mapping
        value = known.schema.parse(body, typed=any(TYPE in path for path in mapping.paths))
        if known.bound.fault and is_kept(value, mapping):
            raise BadRecord(Reason.MAPPING, known.bound.fault)

        @functools.cache
        def key_parts() -> list[str]:
            if not any(map(is_in_key, mapping.id)):
                return []
            return [part.of_message(message) for part in self._key_ids]

        _, timestamp_ms = message.timestamp()
        return records_of(value, mapping, self._limits, Envelope(key_parts, timestamp_ms, latest_ms), items)

    def _count_slow(self, message: Message, payload: bytes, records: int) -> None:
        known, _ = self._schema_and_body(payload)
        if not (records and known.has_fast_path):
            return
        if self.slow_records == 0:
            log.warning(
                "Some records of %s are read one by one, which is a hundred times slower.", message.topic()
            )
        self.slow_records += records

    def _checked_records(self, message: Message, latest_ms: int, items: slice) -> list[Record]:
        """Raises `BadRecord` where `decode` would reject."""
        decoded = self._filter_and_decode([message], latest_ms)
        if decoded.rejects:
            raise BadRecord(decoded.rejects[0].reason, decoded.rejects[0].detail)
        return self._records_of_accepted(message, items) if len(decoded.accepted) else []

    def _records_of_accepted(self, message: Message, items: slice) -> list[Record]:
        return self._parse_and_map(message, self._payload_of(message), LATEST_MS, items)

    def _payload_of(self, message: Message) -> bytes:
        payloads, _ = payloads_of([message], self._catalog.framing, self._of_keys)
        return payloads[0]

    def _schema_and_body(self, payload: bytes) -> tuple[KnownSchema, bytes]:
        frame = frame_of(payload, self._catalog.framing)
        return self._catalog.known[frame], payload[len(frame) :]


def _names(records: list[Record]) -> dict[int, str]:
    return names_by_key(feature for record in records for feature in record.features)


def _in_batch_order(
    fast: FastResult, slow: dict[int, list[Record]], faults: dict[int, BadRecord], mapping: Mapping
) -> Decoded[Events]:
    """Merges the records of the two paths. `slow` and `faults` go by the index of the message."""
    batch_size = len(fast.counts)
    events = fast.events
    message_of_row = np.arange(batch_size).repeat(fast.counts)
    slow_records = [record for records in slow.values() for record in records]
    if slow_records:
        events = Events.concat([events, events_of(slow_records, mapping)])
        slow_counts = [len(records) for records in slow.values()]
        message_of_row = np.concatenate([message_of_row, np.repeat(list(slow), slow_counts)])

    order = np.argsort(message_of_row, kind="stable")
    # The fast path takes a tombstone for no bytes, which a schema without fields accepts.
    order = order[~np.isin(message_of_row[order], list(faults))]
    if slow_records or len(order) < len(message_of_row):
        events = events.take(order)
        message_of_row = message_of_row[order]

    is_skipped = np.ones(batch_size, bool)
    is_skipped[message_of_row] = False
    is_skipped[list(faults)] = False
    rejects = [faults[index].at(index) for index in sorted(faults)]
    return Decoded(events, message_of_row, rejects, np.flatnonzero(is_skipped))
