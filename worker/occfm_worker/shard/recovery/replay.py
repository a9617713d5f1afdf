"""Repeats a shard's journaled steps, with their records read again from the input topics."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any, NamedTuple

from confluent_kafka import Message

from occfm.features.signature import Signature
from occfm.storage.model_file import CorruptFile
from occfm.storage.state import State
from occfm_worker.codecs.decoder import Reading, in_parts
from occfm_worker.engine.records import Records, StepInput, StepOutput
from occfm_worker.errors import UsageError
from occfm_worker.formats.errors import CorruptCheckpoint
from occfm_worker.formats.handover import checkpoint_in
from occfm_worker.formats.journal import Action, Entry, InputRole, LogIds, RecordId, Span
from occfm_worker.formats.journaled_settings import JournaledSettings
from occfm_worker.intake.input_topic import Decode
from occfm_worker.kafka.ranges import RangeReader
from occfm_worker.kafka.reader import TopicReader, record_id
from occfm_worker.settings.topic_list import TopicList
from occfm_worker.shard.admin.letters import letters_in, read_letters
from occfm_worker.shard.context import ShardContext
from occfm_worker.shard.recovery.history import History, describe_replacement
from occfm_worker.shard.state import ShardState, digest_of


class ReplayedStep(NamedTuple):
    """A journal entry, and what came of repeating its step."""

    entry: Entry
    output: StepOutput

    @property
    def matches(self) -> bool:
        """Whether the scores are those that the step gave live, bit for bit."""
        return digest_of(self.output) == self.entry.digest


class Replay:
    """Iterating over it repeats each step after `state`, which moves on to the journal's end.

    With no state it makes one, and begins at step 1. Nothing is written to Kafka. Whatever a step needs and
    cannot get is reported to `history` as a gap.
    """

    def __init__(
        self, context: ShardContext, state: ShardState | None = None, history: History | None = None
    ) -> None:
        self.state = state
        self.stop_at: tuple[int, bytes] | None = None
        """A step and an event's id, at which the engine is to raise `EventReached`."""
        self._context = context
        self._history = history or History(context)
        self._clients = ExitStack()
        self._readers: dict[InputRole, tuple[set[int], RangeReader]] = {}
        """For each role, the partitions that are being read, and their reader."""
        self._decoders: dict[tuple[InputRole, str], Decode] = {}
        self._by_type = Signature.by_type()
        self._reading = Reading(self._by_type, follows_schemas=False)

    def __iter__(self) -> Iterator[ReplayedStep]:
        with self._clients:
            for offset, entry in self._history.after(self.state):
                yield ReplayedStep(entry, self._repeat(offset, entry))

    def _repeat(self, offset: int, entry: Entry) -> StepOutput:
        settings = self._settings_of(entry)
        actions, attachments = self._load_attachments(entry)
        state = self.state = self._state_before(actions, attachments, settings)
        self._read_as_then(entry, state)
        inputs = self._dead_letter_input(entry, settings)
        if inputs is None:
            inputs = self._topic_input(entry, settings, entry.logs or state.logs)
        if self.stop_at:
            step, event_id = self.stop_at
            if step == entry.step:
                state.engine.stop_at = event_id
        output = state.apply(replace(entry, actions=actions), inputs, attachments.pop)
        state.journal_offset = offset
        return output

    def _read_as_then(self, entry: Entry, state: ShardState) -> None:
        """Bring the signature to the step. Decoders are dropped if it would make them read otherwise."""
        signature = self._by_type if entry.signature is None else state.engine.signature
        revisions = signature.revisions
        signature.apply(entry.signature or {})
        if signature is not self._reading.signature or signature.revisions != revisions:
            self._reading = Reading(signature, follows_schemas=False)
            self._decoders.clear()

    def _settings_of(self, entry: Entry) -> JournaledSettings:
        """The settings that a step was computed under. Decoders that were made under others are dropped."""
        if entry.settings is None:
            return self.state.settings if self.state else JournaledSettings.of(self._context.settings)
        self._decoders.clear()
        if entry.accepts_gap or entry.reshards:  # Offsets may go back.
            self._readers.clear()
        return JournaledSettings.stored(entry.settings, f"step {entry.step} of the journal")

    def _load_attachments(self, entry: Entry) -> tuple[list[Action], dict[str, State]]:
        """The entry's actions and their attachments. An action whose attachment is lost gets no name."""
        actions = []
        attachments = {}
        for action in entry.actions:
            try:
                if action.name:
                    attachments[action.name] = self._attachment(action.name)
                actions.append(action)
            except CorruptCheckpoint as error:
                self._history.gap(f"step {entry.step}: {error}")
                actions.append(action._replace(name=""))
        return actions, attachments

    def _attachment(self, name: str) -> State:
        return self._context.from_store(lambda: self._context.store.attachment(name))

    def _state_before(
        self, actions: list[Action], attachments: dict[str, State], settings: JournaledSettings
    ) -> ShardState:
        """The state to apply a step to. A step that reshards brings its own."""
        number = self._context.number
        chunks = self._context.store.chunks
        for action in actions:
            if action.do == "reshard" and action.name:
                return ShardState.restore(number, checkpoint_in(attachments.pop(action.name)), chunks)
        return self.state or ShardState(number, settings, chunks)

    def _dead_letter_input(self, entry: Entry, settings: JournaledSettings) -> StepInput | None:
        """The records of a step that replayed dead letters, from their attachment. None for other steps."""
        if entry.letters is None or not entry.letters.name:
            return None
        try:
            letters = letters_in(self._attachment(entry.letters.name))
            decoded = read_letters(letters, lambda role, topic: self._decoder(settings, role, topic))
        except (CorruptCheckpoint, CorruptFile, UsageError) as error:
            self._history.gap(f"step {entry.step} replayed dead letters: {error}")
            return None
        if faults := [fault for fault in decoded.faults if fault]:
            self._history.gap(f"a dead letter of step {entry.step} can no longer be decoded: {faults[0]}")
        return decoded.inputs._replace(watermarks=entry.watermarks)

    def _topic_input(self, entry: Entry, settings: JournaledSettings, logs: LogIds) -> StepInput:
        """The records that a step took from the input topics, whose ids were then `logs`."""
        records: dict[InputRole, dict[int, Any]] = {"features": {}, "labels": {}}
        for role, spans in entry.spans.items():
            topics = settings.inputs[role]
            for number, span in spans.items():
                if not span.accepted:
                    continue
                if logs.replaced(self._history.logs, topics.role_of(number)):
                    topic, _ = topics.locate(number)
                    self._history.gap(describe_replacement(topic))
                elif parts := self._read_span(entry, settings, role, number):
                    records[role][number] = parts[0].concat(parts)
        return StepInput(records["features"], records["labels"], entry.watermarks)

    def _read_span(
        self, entry: Entry, settings: JournaledSettings, role: InputRole, number: int
    ) -> list[Records]:
        """Read and decode what a step took from one partition, in as many parts as it was fetched in."""
        topics = settings.inputs[role]
        topic, _ = topics.locate(number)
        span = entry.spans[role][number]
        where = f"{topics.place(number)}, offsets {span.start} to {span.end - 1}"
        batches = self._reader(role, topics, entry.spans[role]).read(number, span.start, span.end)
        try:
            decode = self._decoder(settings, role, topic)
            parts = [
                decoded.records
                for messages in self._accepted(batches, span, where)
                if messages
                for _, decoded in in_parts(messages, decode)
            ]
        except UsageError as error:
            self._history.gap(f"the records of step {entry.step} can no longer be decoded: {error}")
            return []
        found = sum(map(len, parts))
        if found != span.accepted:
            self._history.gap(
                f"step {entry.step} took {span.accepted} records from {where}, and {found} are left"
            )
        return parts

    def _accepted(self, batches: Iterable[list[Message]], span: Span, where: str) -> Iterator[list[Message]]:
        """Drop the dead letters, and any records that have taken the offsets of truncated ones."""
        dead = set(span.dead)
        for messages in batches:
            last = record_id(messages[-1])
            if _shows_truncation(last, span.last):
                self._history.gap(
                    f"{where}: the log has been truncated, and other records have taken their place"
                )
                messages = [message for message in messages if record_id(message).epoch < last.epoch]
            if dead:
                messages = [message for message in messages if message.offset() not in dead]
            yield messages

    def _reader(self, role: InputRole, topics: TopicList, spans: dict[int, Span]) -> RangeReader:
        # An entry lists all of its shard's partitions, so only added ones call for a new reader.
        if role in self._readers:
            partitions, reader = self._readers[role]
            if partitions >= spans.keys():
                return reader
        context = self._context
        oldest = context.starts(topics, spans)
        ends = context.ends(topics, spans)
        starts = {number: max(span.start, oldest[number]) for number, span in spans.items()}
        consumer = self._clients.enter_context(closing(context.cluster.reader()))
        reader = RangeReader(TopicReader(consumer, topics, starts, ends), context.retrier)
        self._readers[role] = (set(spans), reader)
        return reader

    def _decoder(self, settings: JournaledSettings, role: InputRole, topic: str) -> Decode:
        if (role, topic) not in self._decoders:
            with settings.with_schemas_on_disk(self._context.settings.input) as readable:
                self._decoders[role, topic] = self._context.decoder(
                    readable, role, topic, self._reading, live=False
                )
        return self._decoders[role, topic]


def _shows_truncation(found: RecordId, last_taken: RecordId | None) -> bool:
    """Whether a record within a span cannot be from the same log as the last that the step took."""
    if last_taken is None or found == last_taken:
        return False
    return found.offset >= last_taken.offset or found.epoch > last_taken.epoch
