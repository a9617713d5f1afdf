"""Repeats a live shard's steps with the code that recovery uses, and checks what it published."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from confluent_kafka import Message

from occfm.analysis.regret import RegretReport
from occfm_worker.backtest.checkpoints import find_checkpoint
from occfm_worker.backtest.measures.evaluation import Evaluation
from occfm_worker.backtest.result import CONSTANT
from occfm_worker.backtest.samples import LatestEvents
from occfm_worker.backtest.source import SourceInfo, SourceStep
from occfm_worker.backtest.sources.published import PublishedPredictions
from occfm_worker.backtest.sources.ranges import partitions_of
from occfm_worker.backtest.sources.stall import StallTimeout
from occfm_worker.codecs.decoder import Decoded, Reading
from occfm_worker.codecs.encoders import Writer
from occfm_worker.codecs.factory import new_decoder
from occfm_worker.codecs.mapping import feature_mapping
from occfm_worker.codecs.topic_profile import TopicProfile
from occfm_worker.engine.engine import Engine
from occfm_worker.engine.records import FIRST_CANDIDATE, FOREVER, StepInput, StepOutput
from occfm_worker.engine.statistics import Statistics
from occfm_worker.errors import UsageError, WorkerError
from occfm_worker.formats.journal import Entry, InputRole
from occfm_worker.formats.journaled_settings import JournaledSettings
from occfm_worker.intake.input_topic import Decode
from occfm_worker.kafka.admin import Admin
from occfm_worker.kafka.reader import Gap, TopicReader
from occfm_worker.settings.engine import LINEAR, MODEL
from occfm_worker.settings.root import Settings
from occfm_worker.shard.build import build_name
from occfm_worker.shard.context import ShardContext
from occfm_worker.shard.recovery.replay import Replay
from occfm_worker.shard.state import ShardState
from occfm_worker.store.store import CheckpointStore

_TOTALS = ("events", "labels", "examples", "learned", "weight", "label_delay_counts")
"""The fields of `Statistics` that a result shows, and that add up over steps."""


class JournalRun:
    """A `Run` through one shard's journal, from its start or from the checkpoint that `checkpoint` names."""

    def __init__(self, settings: Settings, shard: int, checkpoint: str | None) -> None:
        admin = Admin(settings.kafka)
        topics = settings.topic_names
        partitions_of(admin, topics.journal)  # Refuses a missing topic.
        self._prediction_partitions = range(partitions_of(admin, topics.predictions))
        self._settings = settings
        self._shard = shard
        self.names = [MODEL, LINEAR]
        self.info = SourceInfo(
            f"{topics.journal}, shard {shard}",
            real_times=True,
            topics=settings.inputs["features"].names,
            mapping=feature_mapping(settings.input),
            names_lists=settings.input.features.group is not None,
            copies=settings.output.copy,
        )
        if settings.shards > 1:
            self.info.warnings.append(f"This is one shard of {settings.shards}; --shard chooses another.")
        self._is_resumed = checkpoint is not None
        if checkpoint is None:
            self._state = ShardState(shard, JournaledSettings.of(settings))
        else:
            store = CheckpointStore(settings.checkpoint, settings.application, shard)
            self._state = ShardState.restore(
                shard, store.load(find_checkpoint(store, checkpoint)), store.chunks
            )
        self._inherited = self.engine.statistics()
        """The part of the engine's totals that came with a checkpoint or a resharding, and not by a step."""
        self._first_number = self._inherited.events
        """The number that this run's outputs give its first event."""
        self._resharded_at = 0
        """The engine's number for the first event since the last resharding, if there was one."""
        self._dead_letters: set[tuple[tuple[str, int], int]] = set()
        """By topic, partition and offset, since a topic with both roles lists a bad message twice."""
        self._builds: set[str] = set()
        self._mismatched_steps = 0

    @property
    def engine(self) -> Engine:
        return self._state.engine

    def outputs(self, latest: LatestEvents | None) -> Iterator[StepOutput]:
        with _ObservingContext(self._settings, self._shard, latest) as context:
            try:
                yield from self._repeat(context)
            except Gap as gap:
                advice = "a later --checkpoint" if self._is_resumed else "--checkpoint oldest"
                raise WorkerError(f"cannot repeat the run: {gap}. Try {advice}") from None
            self.info.add_profiles(context.profiles)
        if not self._settings.explain.names:  # The journal's own settings may have kept them.
            self.engine.monitors.names.forget_values()

    def statistics(self) -> Statistics:
        statistics = _subtract(self.engine.statistics(), self._inherited)
        return replace(statistics, segments={}) if self._has_inherited else statistics

    def regret(self, evaluation: Evaluation) -> RegretReport:
        if not self._has_inherited:
            return self.engine.regret()
        # The engine's own sums, and its sample for `hindsight`, reach back before the checkpoint, or are
        # another shard's.
        model, linear, constant = evaluation.overall.losses().sum(axis=0).tolist()
        return RegretReport({CONSTANT: model - constant, LINEAR: model - linear}, 0.0)

    @property
    def _has_inherited(self) -> bool:
        return self._is_resumed or self._resharded_at > 0

    def _repeat(self, context: ShardContext) -> Iterator[StepOutput]:
        initial = self._state
        # The replay goes on to change `initial`.
        step_before = initial.version
        first_offset = initial.journal_offset
        task = initial.settings.task
        timeout = StallTimeout()
        context.retrier.on_heartbeat = lambda: timeout.check(self._state.version, self.info.title)
        end_offset = context.ends(context.names.journal, [self._shard])[self._shard]

        replay = Replay(context, initial if self._is_resumed else None)
        published = None
        for repeated in replay:
            state = replay.state or initial
            if repeated.entry.reshards:
                self._note_resharding(state)
            self._state = state
            state.engine.ranks_unshown = True
            if state.settings.task != task:
                raise UsageError(
                    f"the journal is for task = {state.settings.task}, but the settings say {task}"
                )
            # Only now is the journal's end fixed, so that the predictions' end lies no earlier.
            published = published or self._open_predictions(context, step_before)
            published.check(repeated.entry.step, repeated.output.predictions, task)
            self._builds.add(repeated.entry.build)
            self._mismatched_steps += not repeated.matches
            self._note_dead_letters(repeated.entry)
            self.info.progress = (state.journal_offset - first_offset) / (end_offset - first_offset)
            yield self._as_of_this_run(repeated.output)
        if published is None:
            raise WorkerError(f"topic {context.names.journal} has no step after step {step_before} to repeat")
        self._note_facts(published, step_before + 1)
        self._note_failures(published)

    def _as_of_this_run(self, output: StepOutput) -> StepOutput:
        """Numbers the events as if no resharding had come between, and drops the challengers' scores.

        Events that a resharding brought have no place among this run's, and get the number -1. Challengers
        come and go, so they have no column.
        """
        examples = output.examples
        shift = self._inherited.events - self._first_number
        numbers = np.where(examples.number < self._resharded_at, -1, examples.number - shift)
        examples = examples._replace(number=numbers, scores=examples.scores[:, :FIRST_CANDIDATE])
        lists = output.lists and output.lists._replace(scores=output.lists.scores[:, :FIRST_CANDIDATE])
        return output._replace(scores=output.scores[:, :FIRST_CANDIDATE], examples=examples, lists=lists)

    def _note_resharding(self, new_state: ShardState) -> None:
        totals = new_state.engine.statistics()
        self._inherited = _subtract(totals, self.statistics())
        self._resharded_at = totals.events
        self.info.warnings.append(
            f"Step {new_state.version:,} changed the count of shards to {new_state.settings.shards}. Open "
            "events count in the shard that learned them."
        )

    def _note_dead_letters(self, entry: Entry) -> None:
        for role, spans in entry.spans.items():
            topics = self._state.settings.inputs[role]
            for number, span in spans.items():
                self._dead_letters.update((topics.locate(number), offset) for offset in span.dead)
        self.info.dead_letters = len(self._dead_letters)

    def _open_predictions(self, context: ShardContext, after_step: int) -> PublishedPredictions:
        topic = context.names.predictions
        starts = context.starts(topic, self._prediction_partitions)
        ends = context.ends(topic, self._prediction_partitions)
        reader = TopicReader(context.reader(), topic, starts, ends)
        codec = Writer("prediction", self._settings.output.framing, topic, self._settings.registry)
        return PublishedPredictions(reader, codec, self._shard, after_step)

    def _note_facts(self, published: PublishedPredictions, first_step: int) -> None:
        counts = published.counts
        last_step = self._state.version
        facts = self.info.facts
        facts["steps"] = f"{first_step:,} to {last_step:,}"
        summary = ", ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
        facts["published predictions"] = summary or "none"
        for name, standing in self._state.standings().items():
            facts[f"challenger {name}"] = f"loss {standing.difference:+.4g} on {standing.examples:,} examples"
        self.info.extras["journal"] = {"first_step": first_step, "last_step": last_step, **counts}
        if counts["expired"]:
            self.info.warnings.append(
                f"Retention has removed {counts['expired']:,} predictions. Their scores were checked only "
                "against the journal's digests."
            )

    def _note_failures(self, published: PublishedPredictions) -> None:
        failures = self.info.failures
        if published.first_fault:
            failures.append(f"The published predictions are not the repeated ones: {published.first_fault}.")
        if self._mismatched_steps:
            failures.append(
                f"The scores of {self._mismatched_steps:,} steps differ from the journal's digests."
            )
            if self._builds != {build_name()}:
                builds = ", ".join(sorted(self._builds))
                failures.append(f"The run was on build {builds}, and this is {build_name()}.")


def _subtract(totals: Statistics, part: Statistics) -> Statistics:
    differences = {name: getattr(totals, name) - getattr(part, name) for name in _TOTALS}
    join = {name: count - part.join[name] for name, count in totals.join.items()}
    return replace(totals, **differences, join=join)


class _ObservingContext(ShardContext):
    """Shows the replayed records to a topic profile, and adds the events to `latest`, as they are decoded.

    A replay decodes one partition of one step at a time.
    """

    def __init__(self, settings: Settings, shard: int, latest: LatestEvents | None) -> None:
        super().__init__(settings, shard)
        self.profiles: list[TopicProfile] = []
        self._latest = latest

    def decoder(
        self, journaled: JournaledSettings, role: InputRole, topic: str, reading: Reading, *, live: bool
    ) -> Decode:
        if live:
            return super().decoder(journaled, role, topic, reading, live=live)
        decoder = new_decoder(self.settings, role, topic, reading, journaled=journaled, with_copies=True)
        profile = TopicProfile(decoder, role, journaled)
        self.profiles.append(profile)

        def decode_and_observe(messages: Sequence[Message]) -> Decoded[Any]:
            decoded = self.from_registry(lambda: profile.decode(messages, FOREVER))

            def names(_: int, row: int) -> dict[int, str]:
                return decoder.names(messages[decoded.accepted[row]])

            if messages and self._latest and role == "features":
                partition = messages[0].partition() or 0
                self._latest.add(SourceStep(StepInput({partition: decoded.records}, {}), names))
            return decoded

        return decode_and_observe
