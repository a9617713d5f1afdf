"""Reads dead letters, and decodes the messages in them again under the present settings."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
from confluent_kafka import TIMESTAMP_CREATE_TIME, TIMESTAMP_NOT_AVAILABLE, Consumer, Message

from occfm.kernels.arrays import Ints
from occfm.storage.checked import array_in, value_in
from occfm.storage.state import State
from occfm_worker.codecs.encoders import Writer
from occfm_worker.codecs.headers import headers_of
from occfm_worker.engine.records import Blobs, Events, Labels, StepInput, Watermarks, blobs_of
from occfm_worker.formats.journal import InputRole
from occfm_worker.formats.letters import APPLICATION_HEADER, LETTERS_PARTITION, ROLES_HEADER, Roles
from occfm_worker.intake.input_topic import Decode
from occfm_worker.kafka.continuity import first_messages
from occfm_worker.kafka.reader import Fetched, Gap, TopicReader
from occfm_worker.settings.registry import RegistrySettings
from occfm_worker.shard.context import ShardContext
from occfm_worker.shard.migrations import with_letter_headers

DecoderOf = Callable[[InputRole, str], Decode]
"""Gives the decoder for a role and a topic."""

_ATTACHMENT_CODEC = Writer("dead_letter", "raw", "", RegistrySettings())
_TRUNCATED = "it was truncated to fit limits.max_dead_letter_bytes, and its topic no longer has the whole"


class Letter(NamedTuple):
    """A dead letter. `partition` and `offset` are its own, and those of its message are in `fields`."""

    fields: dict[str, Any]
    """The fields of `schemas/dead_letter.avsc`."""
    roles: Roles
    """What its message could not be decoded as."""
    partition: int = 0
    offset: int = 0

    def message(self) -> Message:
        """The message that was rejected, as it came from its topic."""
        fields = self.fields
        time_ms = fields["timestamp"]
        return Message(
            **{name: fields[name] for name in ("topic", "partition", "offset", "key", "value")},
            headers=[(header["name"], header["value"]) for header in fields["headers"]] or None,
            timestamp=(TIMESTAMP_NOT_AVAILABLE, -1) if time_ms is None else (TIMESTAMP_CREATE_TIME, time_ms),
        )


class DecodedLetters(NamedTuple):
    """The outcome of decoding dead letters. A letter gives all its records, in all its roles, or none."""

    inputs: StepInput
    """The records of the readable letters, with watermarks that close no window."""
    faults: list[str | None]
    """For each letter, why it gives no record, or None."""
    newest_ms: Ints
    """Shape (letters,): for a readable letter, the time of its newest record."""

    @property
    def readable(self) -> list[bool]:
        """For each letter, whether its records are in `inputs`."""
        return [fault is None for fault in self.faults]


def read_letters(letters: Sequence[Letter], decoder_of: DecoderOf) -> DecodedLetters:
    """Decode the messages in dead letters, each in the roles that it failed in."""
    faults: list[str | None] = [None] * len(letters)
    indices_by_decoder: dict[tuple[InputRole, str], list[int]] = {}
    for index, letter in enumerate(letters):
        if letter.fields["truncated"]:
            faults[index] = _TRUNCATED
            continue
        for role in letter.roles:
            indices_by_decoder.setdefault((role, letter.fields["topic"]), []).append(index)

    decoded_parts = []
    newest_ms = np.full(len(letters), -1)
    for (role, topic), indices in sorted(indices_by_decoder.items()):
        decoded = decoder_of(role, topic)([letters[index].message() for index in indices])
        for reject in decoded.rejects:
            faults[indices[reject.index]] = f"{reject.reason.value}: {reject.detail}"
        letter_of_record = np.array(indices)[decoded.accepted]
        np.maximum.at(newest_ms, letter_of_record, decoded.records.time_ms)
        decoded_parts.append((role, decoded.records, letter_of_record))
    for index in np.flatnonzero(newest_ms < 0).tolist():
        faults[index] = faults[index] or "the settings skip it"

    is_readable = np.array([fault is None for fault in faults], bool)
    parts: dict[InputRole, list[Any]] = {"features": [Events.empty()], "labels": [Labels.empty()]}
    for role, records, letter_of_record in decoded_parts:
        parts[role].append(records.take(np.flatnonzero(is_readable[letter_of_record])))
    events = Events.concat(parts["features"])
    labels = Labels.concat(parts["labels"])
    inputs = StepInput({LETTERS_PARTITION: events}, {LETTERS_PARTITION: labels}, Watermarks(0, 0))
    return DecodedLetters(inputs, faults, newest_ms)


def letters_state(letters: Sequence[Letter]) -> State:
    """Pack letters as a step's attachment, so that it can be repeated after retention has removed them."""
    blobs = blobs_of(_ATTACHMENT_CODEC.encode(letter.fields) for letter in letters)
    roles = [list(letter.roles) for letter in letters]
    return State({"roles": roles}, {"bounds": blobs.bounds, "data": blobs.data})


def letters_in(state: State) -> list[Letter]:
    """Unpack what `letters_state` has packed."""
    roles = value_in(state, "roles", list)
    bounds = array_in(state, "bounds", np.int64, (len(roles) + 1,))
    data = array_in(state, "data", np.uint8, (None,))
    return [
        Letter(_ATTACHMENT_CODEC.decode(encoded), tuple(own_roles))
        for encoded, own_roles in zip(Blobs(bounds, data).tolist(), roles, strict=True)
    ]


def offsets_of(letters: Sequence[Letter]) -> list[tuple[int, list[int]]]:
    """Each partition of the dead-letter topic that these letters are in, with their offsets, all in order."""
    offsets: dict[int, list[int]] = {}
    for partition, offset in sorted((letter.partition, letter.offset) for letter in letters):
        offsets.setdefault(partition, []).append(offset)
    return list(offsets.items())


class LetterReader:
    """Reads the dead-letter topic up to where it ends now. Every method may raise `NotAllowed`."""

    def __init__(self, context: ShardContext, consumer: Consumer) -> None:
        settings = context.settings
        topic = context.names.dead_letters
        described = context.from_broker(lambda: context.describe(["dead_letters"]))["dead_letters"]
        self.log = described.topic_id or topic
        """Identifies the log that the letters' offsets refer to."""
        self.oldest_offsets = context.starts(topic, range(described.partitions))
        self._ends = context.ends(topic, self.oldest_offsets)
        self._context = context
        self._consumer = consumer
        self._inputs = settings.inputs
        self._reader = TopicReader(consumer, topic, self.oldest_offsets, self._ends)
        self._codec = Writer("dead_letter", settings.output.framing, topic, settings.registry)

    @property
    def has_ended(self) -> bool:
        """Whether every partition has been read to its end."""
        return all(map(self._reader.caught_up, self.oldest_offsets))

    def fetch(self, most: int) -> Fetched:
        """Return up to `most` of the messages that have arrived, without waiting."""
        reader = self._reader
        try:
            reader.throttle(dict.fromkeys(self.oldest_offsets, 0))
            return reader.fetch(most)
        except Gap:  # Retention has overtaken the reader, so go on with the oldest letters that are left.
            self.oldest_offsets = self._context.starts(reader.topic, self.oldest_offsets)
            starts = {
                number: max(oldest, reader.positions[number])
                for number, oldest in self.oldest_offsets.items()
            }
            self._reader = TopicReader(self._consumer, reader.topic, starts, self._ends)
            return Fetched([], *np.empty((3, 0), np.int64))

    def letters(self, fetched: Fetched) -> Iterator[Letter]:
        """Yield this application's letters among the messages. Others may write to the same topic."""
        application = self._context.settings.application
        for message, header_list, partition, offset in zip(
            fetched.messages,
            headers_of(fetched.messages),
            fetched.partitions.tolist(),
            fetched.offsets.tolist(),
            strict=True,
        ):
            headers = with_letter_headers(dict(header_list or ()), application)
            if headers[APPLICATION_HEADER] != application.encode():
                continue
            try:
                fields = self._codec.decode(message.value() or b"")
                failed_roles = (headers[ROLES_HEADER] or b"").decode().split(",")
            except (ValueError, EOFError, IndexError, OverflowError):  # It is no dead letter.
                continue
            roles = tuple(
                role
                for role, topics in self._inputs.items()
                if role in failed_roles and fields["topic"] in topics.names
            )
            if roles:
                yield Letter(fields, roles, partition, offset)

    def untruncated(self, letters: Sequence[Letter]) -> list[Letter]:
        """The same letters, with each truncated message read again from its topic if it is still there."""
        if not any(letter.fields["truncated"] for letter in letters):
            return list(letters)
        with closing(self._context.cluster.reader()) as consumer:
            return [
                self._with_original(letter, consumer) if letter.fields["truncated"] else letter
                for letter in letters
            ]

    def _with_original(self, letter: Letter, consumer: Consumer) -> Letter:
        fields = letter.fields
        message = self._read_message(consumer, fields["topic"], fields["partition"], fields["offset"])
        if message is None or hashlib.sha256(message.value() or b"").hexdigest() != fields["value_sha256"]:
            return letter
        [header_list] = headers_of([message])
        original = {
            "key": message.key(),
            "value": message.value(),
            "headers": [{"name": name, "value": data} for name, data in header_list or []],
            "truncated": False,
        }
        return letter._replace(fields=fields | original)

    def _read_message(self, consumer: Consumer, topic: str, partition: int, offset: int) -> Message | None:
        context = self._context
        role = next(role for role, name in context.names.by_role.items() if name == topic)
        described = context.from_broker(lambda: context.describe([role]))[role]
        if partition >= described.partitions:
            return None
        oldest = context.starts(topic, [partition])[partition]
        end = context.ends(topic, [partition])[partition]
        if not oldest <= offset < end:
            return None
        found = first_messages(consumer, topic, {partition: offset}, {partition: offset + 1}, context.retrier)
        return found.get(partition)
