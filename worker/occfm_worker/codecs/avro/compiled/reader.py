"""Avro's fast path: plans each schema, packs each batch for the machine, and words its faults."""

from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import Any

import numpy as np
from confluent_kafka import Message

from occfm.kernels.arrays import Ints
from occfm_worker.codecs.avro import wire
from occfm_worker.codecs.avro.compiled.machine import output, state
from occfm_worker.codecs.avro.compiled.machine.interpreter import run_batch
from occfm_worker.codecs.avro.compiled.machine.output import OutputBuffers
from occfm_worker.codecs.avro.compiled.machine.readings import readings_of
from occfm_worker.codecs.avro.compiled.machine.state import Limits, PackedBatch
from occfm_worker.codecs.avro.compiled.planner.passes import add_plan
from occfm_worker.codecs.avro.compiled.planner.program import Program
from occfm_worker.codecs.avro.compiled.planner.uses import queue_count
from occfm_worker.codecs.avro.format import AvroSchema
from occfm_worker.codecs.decoder import TooMuchOutput
from occfm_worker.codecs.format import BoundMapping, FastResult, Schema
from occfm_worker.codecs.key_ids import KeyIds
from occfm_worker.codecs.mapping import Mapping, is_in_key
from occfm_worker.codecs.record import (
    LARGEST_COPY,
    most_features_of_items,
    too_deep,
    too_many_features,
    too_many_in_all,
    too_many_items,
)
from occfm_worker.codecs.rejects import BadRecord, Reason
from occfm_worker.settings.input import TIMESTAMP
from occfm_worker.settings.messages import LimitSettings

_MOST_OUTPUT_BYTES = 32 << 20
"""For a batch of several messages, no buffer that has this size grows further."""
_NO_TIMESTAMPS = np.empty(0, np.int64)
_FAULTS_OF_BYTES = {
    wire.TRUNCATED: (Reason.TRUNCATED, "the bytes end in the middle of the record"),
    wire.BAD_NUMBER: (Reason.MALFORMED, "an integer has more than 64 bits"),
    wire.BAD_LENGTH: (Reason.MALFORMED, "a string or bytes has a negative length"),
    state.BAD_TEXT: (Reason.MALFORMED, "a string is not UTF-8"),
    state.BAD_BRANCH: (Reason.MALFORMED, "a union's branch is out of range"),
    state.BAD_SYMBOL: (Reason.MALFORMED, "an enum's symbol is out of range"),
    state.BAD_BOOLEAN: (Reason.MALFORMED, "a boolean is neither 0 nor 1"),
    state.BAD_COUNT: (Reason.MALFORMED, "an array or a map claims more items than the message could hold"),
    state.TRAILING_BYTES: (Reason.TRAILING_BYTES, "bytes are left over after the record"),
}


class CompiledReader:
    """The `FastPath` for the Avro messages of one topic. It is not for use by two threads at once.

    `mapping` tells the sizes of the workspace, so no schema's mapping may have more parts of the id, copies
    or queues. `key_ids` has one entry for each part of the id that may come from the key.
    """

    def __init__(self, mapping: Mapping, limits: LimitSettings, key_ids: Sequence[KeyIds] = ()) -> None:
        slots = len(mapping.id) + bool(mapping.group) + len(mapping.copy)
        self._with_propensity = mapping.propensity is not None
        self._settings = limits
        self._limits = Limits(
            message_bytes=limits.max_message_bytes,
            features=limits.max_features,
            id_bytes=limits.max_id_bytes,
            items=limits.max_items,
            features_of_items=most_features_of_items(limits),
            copied_bytes=LARGEST_COPY if mapping.copy else 0,
            group_bytes=limits.max_id_bytes if mapping.group else 0,
        )
        self._key_ids = key_ids
        self._needs_keys = False
        self._needs_timestamps = False
        self.program = Program(slots)
        self._executable = self.program.executable()
        self._signature = mapping.signature
        self._signature_edits = self._signature.edits
        self._workspace = state.new_workspace(
            limits.max_depth, limits.max_features, queue_count(mapping), slots, readings_of(self._signature)
        )
        self._out = OutputBuffers.small(self._limits)

    def add_schema(self, frame: bytes, schema: Schema, bound: BoundMapping) -> bool:
        """Plans for the messages with this frame, and returns True, if their schema is Avro's."""
        if not isinstance(schema, AvroSchema):
            return False
        add_plan(self.program, frame, schema.types, bound, self._settings.max_depth)
        self._executable = self.program.executable()
        mapping = bound.mapping
        if any(map(is_in_key, mapping.id)):
            self._needs_keys = True
        if not mapping.is_key and (mapping.time is None or (TIMESTAMP,) in mapping.paths):
            self._needs_timestamps = True
        return True

    def read(self, messages: Sequence[Message], payloads: list[bytes], latest_ms: int) -> FastResult:
        """Runs the machine over a batch. Keys and timestamps are fetched only if some plan needs them."""
        if self._signature_edits != self._signature.edits:
            self._signature_edits = self._signature.edits
            readings = readings_of(self._signature)
            self._workspace = self._workspace._replace(readings=readings, letters=state.letters_for(readings))
        keys: list[bytes] = []
        if self._needs_keys:
            for part in self._key_ids:
                keys += part.of_batch(messages)
        timestamps = _timestamps_of(messages) if self._needs_timestamps else _NO_TIMESTAMPS
        statuses = np.empty(len(messages), np.int64)
        row_counts = np.empty(len(messages), np.int64)

        # A batch is run once, unless it has fractions that are needed as text. See `state.Fractions`.
        fraction_texts: list[bytes] = []
        while True:
            pieces: list[bytes | bytearray] = [self.program.constants, *fraction_texts, *keys, *payloads]
            data = np.frombuffer(bytearray().join(pieces), np.uint8)
            ends = np.fromiter(map(len, pieces), np.int64, len(pieces)).cumsum()
            batch = PackedBatch(data, ends, len(messages), len(fraction_texts), timestamps, latest_ms)
            rows = self._run(batch, statuses, row_counts)
            if self._workspace.fractions.met[0] == len(fraction_texts):
                break
            fraction_texts = self._texts_of_fractions()

        events = self._out.events(rows, with_propensity=self._with_propensity)
        result = FastResult(events, row_counts, left=[], faults={})
        for index in statuses.nonzero()[0].tolist():
            if statuses[index] == state.LEFT_TO_PYTHON:
                result.left.append(index)
            else:
                result.faults[index] = self._fault(int(statuses[index]))
        return result

    def _run(self, batch: PackedBatch, statuses: Ints, row_counts: Ints) -> int:
        """Returns how many rows the batch gave. It starts again whenever the output had to grow."""
        while True:
            rows, shortage = run_batch(
                self._executable, batch, self._limits, self._workspace, self._out, statuses, row_counts
            )
            if shortage == output.ENOUGH_ROOM:
                return rows
            grown = self._out.grown(shortage)
            added_bytes = _bytes_in(grown) - _bytes_in(self._out)
            if added_bytes >= _MOST_OUTPUT_BYTES and len(statuses) > 1:
                raise TooMuchOutput
            self._out = grown

    def _texts_of_fractions(self) -> list[bytes]:
        """For those that the last run met. If it lacked the room to note them all, none, but more room."""
        fractions = self._workspace.fractions
        count = fractions.met[0]
        if count <= len(fractions.numbers):
            return [b"%r" % number for number in fractions.numbers[:count].tolist()]
        self._workspace = self._workspace._replace(fractions=fractions._replace(numbers=np.empty(2 * count)))
        return []

    def _fault(self, status: int) -> BadRecord:
        limits = self._settings
        match status:
            case state.TOO_MANY_FEATURES:
                return too_many_features(limits)
            case state.TOO_MANY_ITEMS:
                return too_many_items(limits)
            case state.TOO_MANY_FEATURES_IN_ALL:
                return too_many_in_all(limits)
            case state.TOO_DEEP:
                return too_deep(limits)
        return BadRecord(*_FAULTS_OF_BYTES[status])


def _timestamps_of(messages: Sequence[Message]) -> Ints:
    kinds_and_times = map(Message.timestamp, messages)
    return np.fromiter(map(itemgetter(1), kinds_and_times), np.int64, len(messages))


def _bytes_in(buffers: Iterable[Any]) -> int:
    return sum(buffer.nbytes for buffer in buffers)
