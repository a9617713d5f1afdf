"""Reads the values of a topic's messages, or their Avro keys: by plan where it can, and else by fastavro."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Generic, Protocol, TypeVar

import numpy as np
from confluent_kafka import Message

from occfm.kernels.arrays import Ints
from occfm_worker.avro import machine
from occfm_worker.avro.framing import Catalog, frame_of, wrong_framing
from occfm_worker.avro.plan import add_plan
from occfm_worker.avro.record import Record, events_of, record_of
from occfm_worker.avro.registry import schema_id
from occfm_worker.avro.rejects import BadRecord, Reason, Reject
from occfm_worker.avro.scanner import Scan, Scanner
from occfm_worker.avro.schema_check import Fit
from occfm_worker.avro.writer_schema import WriterSchema
from occfm_worker.engine.records import Events, Labels
from occfm_worker.settings.avro import LimitSettings

R = TypeVar("R", Events, Labels)

log = logging.getLogger(__name__)

_NO_TIMESTAMPS = np.empty(0, np.int64)
_UNREADABLE = (Reason.TRUNCATED, Reason.TRAILING_BYTES, Reason.MALFORMED)


@dataclass(frozen=True)
class Decoded(Generic[R]):
    """Each message of a batch gave one or more records, or is a reject, or was skipped."""

    records: R
    accepted: Ints
    """The place in the batch of each record's message. It never falls, and repeats for a message's items."""
    rejects: list[Reject]
    """By rising place. One bad item makes its whole message a reject."""
    skipped: Ints = field(default_factory=lambda: np.empty(0, np.int64))
    """The rising places of the messages that `where` left out, or that had no item to explode."""

    @property
    def counts(self) -> Ints:
        """How many records each message gave."""
        last = [*self.accepted[-1:], *self.skipped[-1:], *(reject.index for reject in self.rejects[-1:])]
        return np.bincount(self.accepted, minlength=max(last, default=-1) + 1)


class KeyIds(Protocol):
    """The ids in messages' keys."""

    def of_batch(self, messages: Sequence[Message]) -> list[bytes]:
        """Empty, or not UTF-8, where `of_message` would raise."""

    def of_message(self, message: Message) -> str: ...


class Reader:
    def __init__(
        self,
        catalog: Catalog,
        fitted: Callable[[WriterSchema], Fit],
        limits: LimitSettings,
        key_ids: KeyIds,
        parallel_arrays: int = 0,
    ) -> None:
        self._catalog = catalog
        self._fitted = fitted
        self._limits = limits
        self._key_ids = key_ids
        self._scanner = Scanner(limits, parallel_arrays)
        self._fits: dict[bytes, Fit] = {}
        self._needs_keys = self._needs_timestamps = False
        self.by_fastavro = 0
        """How many records were sound but beyond their plan."""

    def decode(self, messages: Sequence[Message], latest_ms: int) -> Decoded[Events]:
        payloads, tombstones = self._catalog.payloads(messages)
        scan = self._scan(messages, payloads, latest_ms)
        if len(scan.events) == len(messages) and not tombstones:
            return Decoded(scan.events, np.arange(len(messages)), [])

        faults = dict.fromkeys(tombstones, BadRecord(Reason.TOMBSTONE, "the message has no value"))
        known = len(self._fits)
        self._learn_frames(payloads, np.flatnonzero(scan.status == machine.UNKNOWN_FRAME).tolist(), faults)
        if len(self._fits) > known:
            scan = self._scan(messages, payloads, latest_ms)
        return self._finish(messages, payloads, scan, faults, latest_ms)

    def describe(self, message: Message, latest_ms: int) -> Record:
        """Raises `BadRecord` where `decode` would reject."""
        for reject in self.decode([message], latest_ms).rejects:
            raise BadRecord(reject.reason, reject.detail)
        return self._record(message, self._catalog.payloads([message])[0][0], latest_ms)

    def learn(self, frame: bytes) -> None:
        """Plan for the schema that a frame names. Raises `BadRecord` if there is none, or it does not fit."""
        fit = self._fitted(self._catalog.schema(frame))
        add_plan(self._scanner.program, frame, fit, self._limits.max_depth)
        self._fits[frame] = fit
        self._needs_keys |= fit.mapping.id is None
        self._needs_timestamps |= fit.mapping.time is None and not fit.mapping.is_key
        for text in fit.missing.values() if self._catalog.framing == "confluent" else ():
            log.warning("%s. Records of schema %s go without it.", text, schema_id(frame))

    def misfits(self) -> list[str]:
        """A message for each mapped path that is in none of the schemas met so far."""
        missing = [fit.missing for fit in self._fits.values()] or [{}]
        return [text for path, text in missing[-1].items() if all(path in other for other in missing)]

    def _scan(self, messages: Sequence[Message], payloads: list[bytes], latest_ms: int) -> Scan:
        keys = self._key_ids.of_batch(messages) if self._needs_keys else []
        timestamps = _NO_TIMESTAMPS
        if self._needs_timestamps:
            timestamps = np.fromiter(
                map(itemgetter(1), map(Message.timestamp, messages)), np.int64, len(messages)
            )
        return self._scanner.scan(payloads, keys, timestamps, latest_ms)

    def _learn_frames(self, payloads: list[bytes], unknown: list[int], faults: dict[int, BadRecord]) -> None:
        # Remembered for this batch only, as the registry may yet be given the schema.
        refused: dict[bytes, BadRecord] = {}
        for index in unknown:
            if index in faults:
                continue
            try:
                frame = frame_of(payloads[index], self._catalog.framing)
            except BadRecord as fault:
                faults[index] = fault
                continue
            if frame not in self._fits and frame not in refused:
                try:
                    self.learn(frame)
                except BadRecord as fault:
                    refused[frame] = fault
            if frame in refused:
                faults[index] = refused[frame]

    def _finish(
        self,
        messages: Sequence[Message],
        payloads: list[bytes],
        scan: Scan,
        faults: dict[int, BadRecord],
        latest_ms: int,
    ) -> Decoded[Events]:
        """Settle what the kernel did not accept, and put any records that Python does in their places."""
        records: dict[int, Record] = {}
        for index in np.flatnonzero(scan.status).tolist():
            if index in faults:
                continue
            if scan.status[index] != machine.DEFERRED:
                fault = self._scanner.fault(int(scan.status[index]))
                if fault.reason in _UNREADABLE and self._catalog.framing == "raw":
                    fault = wrong_framing(payloads[index], "raw", fault.detail) or fault
                faults[index] = fault
                continue
            try:
                records[index] = self._record(messages[index], payloads[index], latest_ms)
            except BadRecord as error:
                faults[index] = error
        if records and not self.by_fastavro:
            log.warning(
                "Some records of %s need fastavro, which is a hundred times slower.", messages[0].topic()
            )
        self.by_fastavro += len(records)

        events, places = scan.events, np.flatnonzero(scan.status == machine.ACCEPTED)
        if records:
            events = Events.concat([events, events_of(list(records.values()))])
            places = np.concatenate([places, np.fromiter(records, np.int64)])
        order = np.argsort(places)
        # A tombstone is scanned as no bytes, which a schema without fields accepts.
        order = order[~np.isin(places[order], list(faults))]
        if records or len(order) < len(places):
            events, places = events.take(order), places[order]
        return Decoded(events, places, [faults[index].at(index) for index in sorted(faults)])

    def _record(self, message: Message, payload: bytes, latest_ms: int) -> Record:
        frame = frame_of(payload, self._catalog.framing)
        fit = self._fits[frame]
        key = self._key_ids.of_message(message) if fit.mapping.id is None else ""
        decoded = fit.schema.read(payload[len(frame) :])
        return record_of(decoded, fit.mapping, self._limits, key, message.timestamp()[1], latest_ms)
