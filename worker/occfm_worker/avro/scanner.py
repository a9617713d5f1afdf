"""Hands batches of payloads to the kernel, and turns what it finds into columns and faults."""

from typing import NamedTuple

import numpy as np

from occfm.features.rows import Rows
from occfm.kernels.arrays import Ints
from occfm_worker.avro import machine, wire
from occfm_worker.avro.machine import Batch, Columns, Limits
from occfm_worker.avro.program import INCUMBENT, LABEL, WEIGHT, Program
from occfm_worker.avro.record import too_many_features
from occfm_worker.avro.rejects import BadRecord, Reason
from occfm_worker.engine.records import Blobs, Events, Fields
from occfm_worker.settings.avro import LimitSettings

_FAULTS = {
    wire.TRUNCATED: (Reason.TRUNCATED, "the bytes end in the middle of the record"),
    wire.BAD_NUMBER: (Reason.MALFORMED, "an integer has more than 64 bits"),
    wire.BAD_LENGTH: (Reason.MALFORMED, "a string or bytes has a negative length"),
    wire.BAD_TEXT: (Reason.MALFORMED, "a string is not UTF-8"),
    machine.BAD_BRANCH: (Reason.MALFORMED, "a union's branch is out of range"),
    machine.BAD_SYMBOL: (Reason.MALFORMED, "an enum's symbol is out of range"),
    machine.BAD_BOOLEAN: (Reason.MALFORMED, "a boolean is neither 0 nor 1"),
    machine.BAD_COUNT: (Reason.MALFORMED, "an array or a map claims more items than the message could hold"),
    machine.TRAILING: (Reason.TRAILING_BYTES, "bytes are left over after the record"),
    machine.TOO_DEEP: (Reason.TOO_DEEP, "nested deeper than limits.max_depth = {limits.max_depth}"),
    machine.TOO_LARGE: (
        Reason.TOO_LARGE,
        "larger than limits.max_message_bytes = {limits.max_message_bytes}",
    ),
}


class Scan(NamedTuple):
    events: Events
    status: Ints


class Scanner:
    """Not for use by two threads at once."""

    def __init__(self, limits: LimitSettings, parallel_arrays: int) -> None:
        self.program = Program()
        self._settings = limits
        self._limits = Limits(limits.max_message_bytes, limits.max_features, limits.max_id_bytes)
        self._scratch = machine.new_scratch(limits.max_depth, limits.max_features, parallel_arrays)
        # How much of these a batch fills is known only afterwards, so they are kept and copied from.
        self._ids = np.empty(2 * limits.max_id_bytes, np.uint8)
        self._keys = np.empty(2 * limits.max_features, np.uint64)
        self._values = np.empty(len(self._keys), np.float32)
        self._tags = np.empty(len(self._keys), np.uint32)

    def scan(self, payloads: list[bytes], keys: list[bytes], timestamps: Ints, latest_ms: int) -> Scan:
        """`keys` and `timestamps` may be empty if no plan uses them."""
        count = len(payloads)
        parts: list[bytes | bytearray] = [self.program.constants, *keys, *payloads]
        data = np.frombuffer(bytearray().join(parts), np.uint8)
        batch = Batch(data, np.fromiter(map(len, parts), np.int64, len(parts)), timestamps, latest_ms)
        status, time_ms = np.empty(count, np.int64), np.empty(count, np.int64)
        id_bounds, bounds = np.empty(count + 1, np.int64), np.empty(count + 1, np.int64)
        numbers = np.empty((3, count))
        while True:
            out = Columns(
                status, id_bounds, self._ids, time_ms, bounds, self._keys, self._values, self._tags, numbers
            )
            size = machine.run_batch(self.program.tables, batch, self._limits, self._scratch, out)
            if size >= 0:
                break
            if size == machine.NO_ROOM_FOR_IDS:
                self._ids = np.empty(2 * len(self._ids), np.uint8)
            else:
                self._keys = np.empty(2 * len(self._keys), np.uint64)
                self._values = np.empty(len(self._keys), np.float32)
                self._tags = np.empty(len(self._keys), np.uint32)
        features = bounds[size]
        events = Events(
            ids=Blobs(id_bounds[: size + 1], self._ids[: id_bounds[size]].copy()),
            time_ms=time_ms[:size],
            features=Rows(bounds[: size + 1], self._keys[:features].copy(), self._values[:features].copy()),
            weight=numbers[WEIGHT, :size],
            label=numbers[LABEL, :size],
            incumbent=numbers[INCUMBENT, :size],
            fields=Fields.of(bounds[: size + 1], self._tags[:features].copy()),
        )
        return Scan(events, status)

    def fault(self, status: int) -> BadRecord:
        if status == machine.TOO_MANY:
            return too_many_features(self._settings)
        reason, detail = _FAULTS[status]
        return BadRecord(reason, detail.format(limits=self._settings))
