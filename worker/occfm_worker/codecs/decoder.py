"""What the rest of the worker knows of decoding, whatever the format. `factory.new_decoder` makes one."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from confluent_kafka import Message

from occfm.features.field_reader import Knows
from occfm.features.signature import Signature
from occfm.features.timestamps import LATEST_MS
from occfm.kernels.arrays import Ints
from occfm.solvers.learner import Task
from occfm_worker.codecs.record import Record
from occfm_worker.codecs.rejects import Reject
from occfm_worker.codecs.turns import Turns
from occfm_worker.engine.records import Events, Labels
from occfm_worker.errors import WorkerError
from occfm_worker.settings.engine import LabelSettings
from occfm_worker.settings.input import InputSettings
from occfm_worker.settings.messages import LimitSettings

R = TypeVar("R", Events, Labels)
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class DecodingSettings(Protocol):
    """The settings that decide what a message means. `Settings` and `JournaledSettings` both have them."""

    @property
    def task(self) -> Task: ...
    @property
    def input(self) -> InputSettings: ...
    @property
    def labels(self) -> LabelSettings: ...
    @property
    def limits(self) -> LimitSettings: ...


class Reading(NamedTuple):
    """What a decoder is told of the model that its features are for."""

    signature: Signature
    """Fields are read by it, and the decoder adds those that it meets."""
    knows: Knows | None = None
    """Helps to settle the kinds of new fields. See `FieldReader`."""
    follows_schemas: bool = True
    """Whether to check the mapping against all versions of the schema, and to put the newest one's defaults
    into the signature. Otherwise the registry is asked only about the messages."""
    turns: Turns | None = None
    """Given if messages may be decoded on another thread while a step is computed."""


@dataclass(frozen=True)
class Decoded(Generic[R]):
    """The result for a batch. Each message gave one or more records, or is a reject, or was skipped."""

    records: R
    accepted: Ints
    """For each record, its message's index in the batch. It never falls, and repeats under `explode`."""
    rejects: list[Reject]
    """In the batch's order. One bad item makes its whole message a reject."""
    skipped: Ints = field(default_factory=lambda: np.empty(0, np.int64))
    """The rising indices of the messages that `where` left out, or that had no item to explode."""

    @property
    def counts(self) -> Ints:
        """How many records each message of the batch gave."""
        last_rejected: list[int] = [reject.index for reject in self.rejects[-1:]]
        last_message = max([*self.accepted[-1:], *self.skipped[-1:], *last_rejected], default=-1)
        return np.bincount(self.accepted, minlength=last_message + 1)

    @staticmethod
    def concat(parts: Sequence["Decoded[R]"]) -> "Decoded[R]":
        """The result for a batch, from those of the one or more parts that it was cut into."""
        accepted = []
        rejects = []
        skipped = []
        first = 0
        for part in parts:
            accepted.append(part.accepted + first)
            rejects += [reject._replace(index=reject.index + first) for reject in part.rejects]
            skipped.append(part.skipped + first)
            first += len(part.counts)
        records = type(parts[0].records).concat([part.records for part in parts])
        return Decoded(records, np.concatenate(accepted), rejects, np.concatenate(skipped))


class Decoder(Protocol[R]):
    """Turns the messages of one input topic into columns of events, or of labels.

    What a message becomes depends on its bytes, the settings, `latest_ms` and the signature. Earlier messages
    matter only in that they may have settled the kinds of its fields.
    A method that raises `RegistryUnavailable` can be called again. Each thread needs its own decoder.
    """

    signature: Signature

    def decode(self, messages: Sequence[Message], latest_ms: int) -> Decoded[R]:
        """Decodes a batch from any of the topic's partitions. A time past `latest_ms` is a reject.

        Raises `TooMuchOutput` if the batch has to be decoded in parts.
        """

    def describe(self, message: Message, latest_ms: int = LATEST_MS, item: int = 0) -> Record:
        """One of a message's records, with its features named. Raises `BadRecord` where `decode` rejects."""

    def names(self, message: Message) -> dict[int, str]:
        """The names of the features in all of a message's records, by feature key."""

    def value(self, message: Message) -> Any:
        """The whole parsed value of a message that `decode` did not reject. None if it was skipped unread."""

    def misfits(self) -> list[str]:
        """An error message for each mapped path that is in none of the schemas met so far."""

    @property
    def slow_records(self) -> int:
        """How many sound records a fast path had to leave to plain Python."""


class TooMuchOutput(WorkerError):
    """A batch decodes to too much to hold at once. A single message never does, since `limits` bound it.

    Its bytes are no guide: each exploded item repeats the other features of its message.
    """

    def __init__(self) -> None:
        super().__init__("these messages hold too many features to decode at once")


def in_parts(
    items: Sequence[_Item], decode: Callable[[Sequence[_Item]], _Result]
) -> Iterator[tuple[Sequence[_Item], _Result]]:
    """Cut messages into parts that `decode` can take, and yield each with its result: at least one."""
    size = len(items)
    while True:
        part = items[:size]
        try:
            result = decode(part)
        except TooMuchOutput:
            size = max(1, len(part) // 4)
            continue
        yield part, result
        items = items[size:]
        if not items:
            return
