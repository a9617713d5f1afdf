"""Repeats journaled steps from the input topics. It publishes nothing."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any, NamedTuple

from occfm.storage.state import State
from occfm_worker.engine.records import FOREVER, StepInput, StepOutput
from occfm_worker.formats.errors import CorruptCheckpoint
from occfm_worker.formats.journal import Action, Entry, InputRole, Span
from occfm_worker.formats.journaled_settings import JournaledSettings
from occfm_worker.intake.input_topic import Decode
from occfm_worker.kafka.journal import read_journal
from occfm_worker.kafka.ranges import RangeReader
from occfm_worker.kafka.reader import Gap, TopicReader
from occfm_worker.shard.context import ShardContext
from occfm_worker.shard.state import ShardState, digest_of


class Repeated(NamedTuple):
    entry: Entry
    output: StepOutput

    @property
    def matches(self) -> bool:
        return digest_of(self.output) == self.entry.digest


class Replay:
    """Iterate to move `state` to the journal's end. With no state it starts from step 1, and makes one.

    What cannot be repeated raises `Gap`, or with `accept_gap` is listed in `gaps` and done without.
    """

    def __init__(
        self, context: ShardContext, state: ShardState | None = None, *, accept_gap: bool = False
    ) -> None:
        self.state = state
        self.gaps: list[str] = []
        self._context = context
        self._accept_gap = accept_gap
        self._clients = ExitStack()
        self._readers: dict[InputRole, tuple[set[int], RangeReader]] = {}
        self._decoders: dict[InputRole, Decode] = {}

    def __iter__(self) -> Iterator[Repeated]:
        with self._clients:
            for offset, entry in self._entries():
                self._context.retrier.pulse()
                state = self._state_before(entry)
                output = state.apply(self._repeatable(entry), self._input(state, entry), self._taken_in)
                state.journal_offset = offset
                yield Repeated(entry, output)

    def gap(self, what: str) -> None:
        if not self._accept_gap:
            raise Gap(what)
        self.gaps.append(what)

    def _entries(self) -> Iterator[tuple[int, Entry]]:
        context, shard, topic, resumed = (
            self._context,
            self._context.number,
            self._context.names.journal,
            self.state,
        )
        first, end = context.starts(topic, [shard])[shard], context.ends(topic, [shard])[shard]
        start = max(first, resumed.journal_offset if resumed else 0)
        consumer = self._clients.enter_context(closing(context.cluster.reader()))
        anchored = False
        for offset, entry in read_journal(consumer, topic, shard, start, end, context.retrier):
            version = self.state.version if self.state else 0
            is_anchor = resumed and (entry.step, entry.clock_ms) == (resumed.version, resumed.clock_ms)
            follows = entry.step == version + 1 or Action("accept_gap") in entry.actions
            if not is_anchor and not follows:
                self.gap(
                    f"in topic {topic}, partition {shard}, step {version} is followed by step {entry.step}"
                )
            anchored = True
            if entry.step > version:
                yield offset, entry
        if not anchored and (resumed or first > 0):
            version = resumed.version if resumed else 1
            self.gap(f"topic {topic}, partition {shard}, no longer has the steps from {version} on")

    def _state_before(self, entry: Entry) -> ShardState:
        if entry.settings is not None:
            self._decoders.clear()
        if self.state is None:
            self.state = ShardState(
                self._context.number, self._journaled_in(entry, JournaledSettings.of(self._context.settings))
            )
        return self.state

    @staticmethod
    def _journaled_in(entry: Entry, otherwise: JournaledSettings) -> JournaledSettings:
        return otherwise if entry.settings is None else JournaledSettings.model_validate(entry.settings)

    def _repeatable(self, entry: Entry) -> Entry:
        """The entry, less any model that it took in and that the store has lost."""
        self._models: dict[str, State] = {}
        actions = []
        for action in entry.actions:
            try:
                if name := action.name:
                    self._models[name] = self._context.from_store(lambda: self._context.store.taken_in(name))
                actions.append(action)
            except CorruptCheckpoint as error:
                self.gap(f"step {entry.step}: {error}")
                actions.append(action._replace(name=""))
        return replace(entry, actions=actions)

    def _taken_in(self, name: str) -> State:
        return self._models.pop(name)

    def _input(self, state: ShardState, entry: Entry) -> StepInput:
        journaled = self._journaled_in(entry, state.settings)
        records: dict[InputRole, dict[int, Any]] = {"features": {}, "labels": {}}
        for role, spans in entry.spans.items():
            topic = journaled.topics[role]
            for number, span in spans.items():
                if span.accepted:
                    dead = set(span.dead)
                    messages = self._reader(role, topic, spans).read(number, span.start, span.end)
                    if dead:
                        messages = [message for message in messages if message.offset() not in dead]
                    records[role][number] = found = self._decoder(journaled, role)(messages).records
                    if len(found) != span.accepted:
                        self.gap(
                            f"step {entry.step} took {span.accepted} records from topic {topic}, partition "
                            f"{number}, offsets {span.start} to {span.end - 1}, and {len(found)} are left"
                        )
        return StepInput(records["features"], records["labels"], entry.marks)

    def _reader(self, role: InputRole, topic: str, spans: dict[int, Span]) -> RangeReader:
        """An entry lists all of its shard's partitions, so only added ones call for a new reader."""
        if role not in self._readers or not self._readers[role][0] >= set(spans):
            context = self._context
            kept, ends = context.starts(topic, spans), context.ends(topic, spans)
            starts = {number: max(span.start, kept[number]) for number, span in spans.items()}
            consumer = self._clients.enter_context(closing(context.cluster.reader()))
            self._readers[role] = (
                set(spans),
                RangeReader(TopicReader(consumer, topic, starts, ends), context.retrier),
            )
        return self._readers[role][1]

    def _decoder(self, journaled: JournaledSettings, role: InputRole) -> Decode:
        if role not in self._decoders:
            # The journal says which records were too far in the future at the time.
            self._decoders[role] = self._context.decoder(journaled, role, lambda: FOREVER)
        return self._decoders[role]
