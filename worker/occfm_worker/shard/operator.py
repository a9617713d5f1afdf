"""Turns what operators ask for, a warm start or a command, into journaled actions."""

from occfm.solvers.saving import learner_of
from occfm.storage.state import State
from occfm_worker.errors import UsageError
from occfm_worker.formats.command import Command
from occfm_worker.formats.errors import CorruptCheckpoint, StoreUnavailable
from occfm_worker.formats.journal import Action
from occfm_worker.formats.journaled_settings import MODEL_SHAPE, first_change
from occfm_worker.kafka.reader import TopicReader
from occfm_worker.shard.context import ShardContext
from occfm_worker.shard.state import ShardState
from occfm_worker.store.store import CheckpointStore, read_model

_RETRY_S = 2.0


class Operator:
    def __init__(self, context: ShardContext, state: ShardState, models: dict[str, State]) -> None:
        """What a step is to take in goes into `models`, under its name in the store."""
        self._context = context
        self._state = state
        self._models = models
        topic = context.names.commands
        first, end = context.starts(topic, [0])[0], context.ends(topic, [0])[0]
        self.offset = state.commands_offset if first <= state.commands_offset <= end else first
        self._reader = TopicReader(context.reader(busy=False), topic, {0: self.offset})
        self._waiting: list[tuple[int, bytes | None]] = []
        self._not_before_s = 0.0

    def warm_start(self) -> list[Action]:
        context, source = self._context, self._context.settings.model.warm_start
        if source is None or self._state.version > 0:
            return []
        model = context.from_store(lambda: read_model(source, context.settings.checkpoint))
        options = self._state.engine.learner.options
        if change := first_change(learner_of(model.copy()).options, options, MODEL_SHAPE):
            raise UsageError(
                f"model.warm_start has {change[0]} = {change[1]}, but the settings say {change[2]}"
            )
        return [Action("adopt", context.from_store(lambda: self._take_in(model)))]

    def actions(self) -> list[Action]:
        """For the commands that have arrived. A rollback waits for the store, but scoring does not."""
        context = self._context
        messages, _, offsets = self._reader.fetch(100)
        self._waiting += zip(offsets.tolist(), (message.value() for message in messages), strict=True)
        actions = []
        while self._waiting and context.clock.monotonic_s() >= self._not_before_s:
            offset, data = self._waiting[0]
            try:
                command = Command.decode(data)
                actions.append(self._action(command, offset))
                context.log.info("step %d applies the command %s", self._state.version + 1, command.action)
            except ValueError as error:
                context.log.error("ignoring offset %d of topic %s: %s", offset, self._reader.topic, error)
            except StoreUnavailable as error:
                context.retrier.failed("store", error)
                self._not_before_s = context.clock.monotonic_s() + _RETRY_S
                break
            self._waiting.pop(0)
            self.offset = offset + 1
        return actions

    def _action(self, command: Command, offset: int) -> Action:
        if command.action != "rollback":
            return Action(command.action)
        settings, name = self._context.settings, ""
        try:
            _, model = CheckpointStore(settings.checkpoint, settings.application, command.shard).model_at(
                command.version
            )
            name = self._take_in(model)
        except (CorruptCheckpoint, UsageError) as error:
            self._context.log.error("keeping the present model, since the rollback cannot be done: %s", error)
        self._context.retrier.succeeded("store")
        # Every shard reads the same offset, so all agree on the generation without asking each other.
        return Action("adopt", name, generation=offset + 1)

    def _take_in(self, model: State) -> str:
        name = self._context.store.take_in(self._state.version + 1, model)
        self._models[name] = model
        return name
