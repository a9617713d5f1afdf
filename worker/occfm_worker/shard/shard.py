"""The live loop of one shard. `_step` holds the commit order, which docs/design/exactly-once.md explains."""

from collections.abc import Mapping
from dataclasses import replace

from occfm.storage.state import State
from occfm_worker.codecs.encoders import Encoders
from occfm_worker.engine.records import Predictions, StepOutput
from occfm_worker.engine.statistics import Statistics
from occfm_worker.formats.health import Health
from occfm_worker.formats.journal import Action, Entry
from occfm_worker.formats.journaled_settings import JournaledSettings
from occfm_worker.formats.letters import LetterStep, letter_headers
from occfm_worker.intake.intake import Batch
from occfm_worker.kafka.doorbell import Doorbell
from occfm_worker.kafka.reader import Gap
from occfm_worker.kafka.topics import TopicDeleted
from occfm_worker.kafka.transactions import Outgoing
from occfm_worker.shard.admin.letter_replay import LetterReplay, with_outcomes
from occfm_worker.shard.admin.operator import OperatorRequests
from occfm_worker.shard.background.checkpointing import Checkpointer
from occfm_worker.shard.background.merging import DeltaMerger
from occfm_worker.shard.background.publishing import ModelPublisher
from occfm_worker.shard.background.retention import ModelRetention
from occfm_worker.shard.build import build_name
from occfm_worker.shard.context import ShardContext
from occfm_worker.shard.disk import DiskWatch
from occfm_worker.shard.health import HealthWatch
from occfm_worker.shard.inputs import LiveInputs
from occfm_worker.shard.reading import LiveReading
from occfm_worker.shard.recovery.restore import recover
from occfm_worker.shard.recovery.resumption import offsets_to_commit
from occfm_worker.shard.reporting import StatusReporter
from occfm_worker.shard.state import digest_of

_IDLE_COMMIT_S = 60.0
"""An idle shard commits this often, to keep the group's offsets and the transactional id from expiring."""
_CLOSING_STEP_S = 1.0
"""The least time between steps that do nothing but close windows."""
_BACKLOG_FULLNESS = 0.25
"""A batch that fills more of a step than this is followed by the next without a pause, and that is read
while this one is computed."""
_QUIET_AFTER_S = 2.0
"""After this long without a record or an action, a shard stops polling and waits for the doorbell."""
_QUIET_POLL_S = 0.5
"""How often a quiet shard still tends its background work."""
_WAKING_S = 0.015
"""About how long the readers need for their first fetch after the doorbell has rung."""


class Shard:
    """Runs one shard: takes batches of records, and commits each one's results as a step.

    Constructing it fences the shard's previous owner and recovers its state. Then call `run`, `finish` if the
    shard is to be handed over, and `close` in any case.
    """

    def __init__(
        self, context: ShardContext, partition_counts: Mapping[str, int], *, accept_gap: bool = False
    ) -> None:
        self._context = context
        settings = context.settings
        self._journaled = JournaledSettings.of(settings)
        self._encoders = Encoders(
            settings.output, settings.registry, settings.limits, context.names, context.number
        )
        context.from_registry(self._encoders.frames)

        self._transactions = context.fence(context.number)
        context.store.chunks.go_live()
        recovered = recover(context, partition_counts, accept_gap=accept_gap)
        self.state = state = recovered.state
        self._logs = recovered.logs
        self._recovered_version = state.version
        self._is_committed = True
        """Whether the state in memory is that of the last committed step."""
        self._last_step_s = -_IDLE_COMMIT_S
        self._last_news_s = context.clock.monotonic_s()
        """When a step last had records or actions."""
        self._attachments: dict[str, State] = {}
        """What the actions of the next step refer to, by name. Each is in the store too."""

        self._reading = LiveReading(context, state, self._journaled)
        self._inputs = LiveInputs(
            context, state, self._journaled, self._reading, recovered.logs, partition_counts
        )
        self._operator = OperatorRequests(context, state, self._attachments)
        self._doorbell = Doorbell(context.reader(busy=False))
        self._first_actions = self._operator.first_actions()
        if recovered.gap_accepted:
            self._first_actions.append(Action("accept_gap"))
        self._merger = DeltaMerger(context, state, self._attachments)
        self._publisher = ModelPublisher(context, state)
        self._retention = ModelRetention(context, state)
        self._letters = LetterReplay(context, state, self._reading.letter_decoder)
        self._disk = DiskWatch(context)
        self._checkpointer = Checkpointer(context, state)
        # After a clean stop there is one step to repeat: the one that announced the last checkpoint.
        if recovered.replayed_steps > 1 or not recovered.exact:
            self._checkpointer.note_work(recovered.replay_s)
        self._checkpointer.urgent = not recovered.exact
        self._reporter = StatusReporter(context, state)
        self._reporter.recovered(gap_accepted=recovered.gap_accepted)
        self._health = HealthWatch(context, state)
        context.log.info(
            "running from version %d, after repeating %d steps", state.version, recovered.replayed_steps
        )

    def run(self) -> None:
        """Make steps until a stop is requested. The state is then a committed one."""
        retrier = self._context.retrier
        interval_s = max(self._context.settings.step.interval.total_seconds(), 0.001)
        while not retrier.stop.is_set():
            began_s = retrier.clock.monotonic_s()
            try:
                has_backlog = self.poll()
            except (Gap, TopicDeleted):
                # The steps since the last checkpoint may be beyond repeating now, so save the state.
                if self._is_committed:
                    self._write_last_checkpoint()
                raise
            if not has_backlog:
                elapsed_s = retrier.clock.monotonic_s() - began_s
                self._pause(interval_s - elapsed_s)

    def poll(self) -> bool:
        """Commit a step if one is due, and tend the background work. Returns whether more records wait."""
        context = self._context
        context.retrier.on_heartbeat()
        began_s = context.clock.monotonic_s()
        self._checkpointer.poll()
        actions = self._next_actions()
        if actions:  # They may replace the readers.
            self._doorbell.stop_watching()
        self._reading.take_in(actions, self._attachments)
        # A warm start is in place before any record is decoded, since it may settle the kinds of fields.
        starts_warm = self.state.version == 0 and any(action.do == "adopt" for action in actions)
        batch = self._inputs.intake.empty_batch() if starts_warm else self._next_batch()
        if batch.size or actions:
            self._last_news_s = began_s
        if batch.size or actions or self._is_empty_step_due(batch):
            self._step_and_read_ahead(batch, actions, began_s)
        else:
            self._reporter.refresh_summaries()
        self._replay_dead_letters()
        self._tend_background_work()
        if batch.size or (self._inputs.intake.is_drained() and "broker" not in context.retrier.outages):
            context.status.progress_s = context.clock.monotonic_s()
        return batch.fullness > _BACKLOG_FULLNESS or self._letters.has_more

    def finish(self) -> str | None:
        """Write and announce a last checkpoint, so that a successor has nothing to repeat.

        Returns None, or else why the checkpoint could not be written.
        """
        self._write_last_checkpoint()
        failure = None
        if self._checkpointer.has_unsaved_work:
            failure = self._checkpointer.failure if self._merger.is_settled else self._merger.failure
        self._reporter.refresh_regret(now=True)
        if self._checkpointer.unannounced:
            self._step(self._inputs.intake.empty_batch(), [], self._context.clock.monotonic_s())
        self._reporter.refresh_summaries()
        self._retention.close(wait=True)
        self._checkpointer.close(wait=True)
        return failure

    def close(self) -> None:
        """End the background threads, without waiting for their work."""
        self._inputs.close()
        self._letters.close()
        self._merger.close()
        self._publisher.close()
        self._retention.close(wait=False)
        self._checkpointer.close(wait=False)

    def _pause(self, seconds: float) -> None:
        """Wait until the next poll is due: for this long, or in a quiet shard until a record comes."""
        context = self._context
        doorbell = self._doorbell
        intake = self._inputs.intake
        quiet_s = context.clock.monotonic_s() - self._last_news_s
        if quiet_s < _QUIET_AFTER_S or not intake.is_drained():
            doorbell.stop_watching()
        elif not doorbell.is_watching:
            doorbell.watch([self._operator.reader, *(topic.reader for topic in intake.topics.values())])
        if not doorbell.is_watching:
            context.retrier.sleep(seconds)
            return
        doorbell.wait(_QUIET_POLL_S)
        if not doorbell.is_watching:
            self._last_news_s = context.clock.monotonic_s()
            context.retrier.sleep(_WAKING_S)

    def _step_and_read_ahead(self, batch: Batch, actions: list[Action], began_s: float) -> None:
        try:
            self._step(batch, actions, began_s)
        finally:
            self._inputs.await_reading()
        # A replay does not read ahead, and takes that much longer.
        if reading_s := self._inputs.collect_reading():
            self._checkpointer.note_work(reading_s)

    def _step(
        self, batch: Batch, actions: list[Action], began_s: float, letters: LetterStep | None = None
    ) -> None:
        context = self._context
        state = self.state
        # 1. The step's attachments are already in the store. Describe the step.
        entry = self._new_entry(batch, actions, letters)
        statistics_before = state.engine.statistics() if letters else None
        self._operator.report_on_warm_starts(batch.inputs)

        # 2. Compute it. From here until the commit, the state in memory is ahead of Kafka.
        self._is_committed = False
        with self._reading.turns.step():
            on_planned = self._inputs.read_ahead if batch.fullness > _BACKLOG_FULLNESS else lambda: None
            output = state.apply(entry, batch.inputs, self._attachments.pop, on_planned)
        statistics = self._reporter.statistics_after(entry)
        health = self._health.after_step(statistics, len(batch.rejected))
        entry = self._with_results(entry, output, health, statistics_before)
        work_s = context.clock.monotonic_s() - began_s

        # 3. Commit its outputs, its input offsets and its entry in one transaction.
        outgoing = self._outgoing(entry.step, batch, output.predictions)
        previous_offset = state.journal_offset
        state.journal_offset = self._transactions.commit(outgoing, offsets_to_commit(state), entry.encode())

        # 4. Only now may anything else depend on it: pruning, metrics, model deltas and the next checkpoint.
        self._is_committed = True
        self._checkpointer.announced()
        is_journal_truncated = state.journal_offset <= previous_offset and not entry.accepts_gap
        if is_journal_truncated:
            context.log.warning(
                "topic %s has been truncated, so a checkpoint follows at once", context.names.journal
            )
        if is_journal_truncated or any(action.do == "checkpoint" for action in actions):
            self._checkpointer.urgent = True
        changed_state = batch.size or actions or letters or entry.settings or len(output.examples.label)
        if changed_state or is_journal_truncated:
            self._checkpointer.note_work(work_s)
        self._last_step_s = context.clock.monotonic_s()
        self._reporter.committed(entry, batch, output.predictions, statistics)

    def _new_entry(self, batch: Batch, actions: list[Action], letters: LetterStep | None) -> Entry:
        """The journal entry of the next step, with all that is known before it is computed."""
        state = self.state
        # The settings and the logs are fixed while a shard runs, so only its first step can bring others.
        is_first_step = state.version == self._recovered_version
        is_setup_new = is_first_step and (state.settings != self._journaled or state.logs != self._logs)
        records_setup = is_setup_new or Action("accept_gap") in actions
        return Entry(
            step=state.version + 1,
            build=build_name(),
            clock_ms=self._context.clock.now_ms(),
            spans=batch.spans,
            watermarks=batch.inputs.watermarks,
            commands_offset=self._operator.offset,
            settings=self._journaled.model_dump(mode="json") if records_setup else None,
            logs=self._logs if records_setup else None,
            actions=actions,
            letters=letters,
            signature=self._reading.changes(),
        )

    def _with_results(
        self, entry: Entry, output: StepOutput, health: Health, statistics_before: Statistics | None
    ) -> Entry:
        """Add what came of a step to its entry: a digest to check replays by, and answers for commands."""
        state = self.state
        state.window_ms = state.engine.window_ms()
        entry = replace(
            entry,
            digest=digest_of(output),
            standings=state.standings(),
            window_ms=state.window_ms,
            health=health,
        )
        if any(action.do == "promote" for action in entry.actions):
            entry = replace(entry, promoted=state.in_force.learners())
        if entry.letters and statistics_before:
            letters = with_outcomes(entry.letters, statistics_before, state.engine.statistics())
            entry = replace(entry, letters=letters)
        return entry

    def _outgoing(self, version: int, batch: Batch, predictions: Predictions) -> list[Outgoing]:
        """All the records that a step writes, other than its journal entry."""
        encoders = self._encoders
        names = self._context.names
        application = self._context.settings.application
        keys, values = encoders.predictions(predictions, self._journaled.task, version)
        outgoing = [Outgoing(names.predictions, keys, values)]
        for roles, rejected in batch.letters.items():
            letters = [encoders.dead_letter(bad.message, bad.reject, version) for bad in rejected]
            no_keys = [None] * len(letters)  # The original key is in the letter, and may be large.
            headers = letter_headers(application, roles)
            outgoing.append(Outgoing(names.dead_letters, no_keys, letters, {"headers": headers}))
        if command := self._operator.automatic_promotion():
            outgoing.append(Outgoing(names.commands, [None], [command.encode()], {"partition": 0}))
        manifest = self._checkpointer.unannounced
        if manifest and manifest.is_whole:  # An increment has no model file for others to read.
            key = f"{application}-{self._context.number}".encode()
            announcement = encoders.announcement(self._checkpointer.announcement(manifest))
            outgoing.append(Outgoing(names.models, [key], [announcement]))
        return outgoing

    def _next_actions(self) -> list[Action]:
        actions = self._first_actions + self._operator.actions()
        self._first_actions = []
        if actions:  # They may begin a new generation, which must not merge the deltas of the old one.
            return actions
        return self._merger.actions(may_make_delta=not self._checkpointer.is_due())

    def _next_batch(self) -> Batch:
        """The records for the next step: none while the disk is full, or after the breaker has tripped."""
        intake = self._inputs.intake
        status = self._context.status
        if self._disk.is_full():
            return intake.empty_batch()
        first_bad = intake.tripped()
        if first_bad is None:
            return self._inputs.batch()
        if status.phase != "paused":
            status.phase = "paused"
            self._context.log.error(
                "paused: most recent records of topic %s, partition %s, are bad, from offset %d on (%s). "
                "Mend the input settings, or set breaker.enabled = false to make them dead letters",
                first_bad.message.topic(),
                first_bad.message.partition(),
                first_bad.offset,
                first_bad.reject.reason.value,
            )
        return intake.empty_batch()

    def _is_empty_step_due(self, batch: Batch) -> bool:
        """Whether there is a reason to commit a step that has no records and no actions."""
        idle_s = self._context.clock.monotonic_s() - self._last_step_s
        watermarks = batch.inputs.watermarks
        close_ms = self.state.engine.next_close_ms()
        may_close_until_ms = min(watermarks.labels_until_ms, watermarks.quiet_until_ms)
        closes_a_window = close_ms is not None and close_ms <= may_close_until_ms
        return (
            idle_s >= _IDLE_COMMIT_S
            or self._checkpointer.unannounced is not None
            or self._health.has_news
            or self._operator.offset != self.state.commands_offset
            or (closes_a_window and idle_s >= _CLOSING_STEP_S)
        )

    def _replay_dead_letters(self) -> None:
        began_s = self._context.clock.monotonic_s()
        if self._disk.is_full():
            return
        if letters := self._letters.next():
            self._step(self._inputs.batch_of(letters.inputs), [], began_s, letters.step)

    def _tend_background_work(self) -> None:
        """Start and collect the work that needs a committed state, and so happens between steps."""
        is_checkpoint_due = self._checkpointer.is_due()
        if is_checkpoint_due and self._checkpointer.is_ready() and self._merger.is_settled:
            self._checkpointer.begin()
        self._merger.start_round(only_to_send=is_checkpoint_due)
        self._publisher.poll()
        self._retention.poll()
        self._reporter.refresh_regret()
        if ends := self._inputs.poll_end_offsets():
            self._reporter.refresh_lag(self._inputs.intake, ends)
        self._health.poll()

    def _write_last_checkpoint(self) -> None:
        self._merger.flush()
        self._checkpointer.poll(wait=True)
        if self._checkpointer.has_unsaved_work and self._merger.is_settled:
            self._checkpointer.begin()
            self._checkpointer.poll(wait=True)
