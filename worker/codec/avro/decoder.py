"""A batch of messages from one topic, as columns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
from confluent_kafka import Message

from occfm.arrays import Ints
from occfm.learner import Task
from worker.codec.avro.fit import Fit, fit
from worker.codec.avro.framing import VALUE_HEADER, Catalog, frame_of, with_header_frames
from worker.codec.avro.mapping import LabelMode, event_mapping, label_mapping
from worker.codec.avro.record import LATEST_MS, Record, events_of, record_of
from worker.codec.avro.rejects import BadRecord, Reason, Reject
from worker.codec.avro.writer_schema import WriterSchema
from worker.codec.schemas import schema_path
from worker.codec.settings import InputSettings, LimitSettings, RegistrySettings
from worker.engine.records import Events, Labels

R = TypeVar("R", Events, Labels)


@dataclass(frozen=True)
class Decoded(Generic[R]):
    records: R
    accepted: Ints
    """Each record's place in the batch, rising."""
    rejects: list[Reject]


class Decoder(Generic[R]):
    def __init__(
        self,
        catalog: Catalog,
        fitted: Callable[[WriterSchema], Fit],
        limits: LimitSettings,
        shape: Callable[[Events], R],
    ) -> None:
        self._catalog, self._fitted, self._limits = catalog, fitted, limits
        self._shape: Callable[[Events], R] = shape
        self._fits: dict[bytes, Fit] = {}

    def decode(self, messages: Sequence[Message], latest_ms: int) -> Decoded[R]:
        records, accepted, rejects = [], [], []
        for index, message in enumerate(messages):
            try:
                records.append(self.describe(message, latest_ms))
                accepted.append(index)
            except BadRecord as fault:
                rejects.append(fault.at(index))
        return Decoded(self._shape(events_of(records)), np.array(accepted, np.int64), rejects)

    def describe(self, message: Message, latest_ms: int = LATEST_MS) -> Record:
        payloads = [message.value()]
        if self._catalog.framing == "confluent":
            with_header_frames(payloads, [message], VALUE_HEADER)
        if (payload := payloads[0]) is None:
            raise BadRecord(Reason.TOMBSTONE, "the message has no value")
        frame = frame_of(payload, self._catalog.framing)
        if frame not in self._fits:
            self._fits[frame] = self._fitted(self._catalog.schema(frame))
        found = self._fits[frame]
        key = (message.key() or b"").decode(errors="replace")
        decoded = found.schema.read(payload[len(frame) :])
        return record_of(decoded, found.mapping, self._limits, key, message.timestamp()[1], latest_ms)

    def misfits(self) -> list[str]:
        """A message for each mapped path that is in none of the schemas met so far."""
        missing = [found.missing for found in self._fits.values()]
        return (
            [text for path, text in missing[0].items() if all(path in other for other in missing)]
            if missing
            else []
        )


def event_decoder(
    topic: str,
    settings: InputSettings,
    registry: RegistrySettings,
    limits: LimitSettings,
    task: Task,
    mode: LabelMode,
) -> Decoder[Events]:
    own = settings.features
    catalog = Catalog(
        own.framing, own.schema_file or [schema_path("event")], registry, "input.features.schema_file"
    )
    return Decoder(
        catalog,
        lambda schema: fit(schema, event_mapping(own, task, mode, schema.name), True, mode == "inline"),
        limits,
        lambda events: events,
    )


def label_decoder(
    topic: str,
    settings: InputSettings,
    registry: RegistrySettings,
    limits: LimitSettings,
    task: Task,
    mode: LabelMode,
) -> Decoder[Labels]:
    own = settings.labels
    catalog = Catalog(
        own.framing, own.schema_file or [schema_path("label")], registry, "input.labels.schema_file"
    )
    return Decoder(
        catalog,
        lambda schema: fit(schema, label_mapping(own, task, mode, schema.name), False, mode == "explicit"),
        limits,
        lambda e: Labels(e.ids, e.time_ms, e.label, e.weight),
    )
