"""Turns what operators ask for, a warm start or a command, into journaled actions."""

from occfm.solvers.learner import Learner
from occfm.solvers.saving import learner_of
from occfm.storage.model_file import ModelFileError
from occfm.storage.state import State
from occfm_worker.errors import UsageError
from occfm_worker.formats.command import Command
from occfm_worker.formats.errors import CorruptCheckpoint, StoreUnavailable
from occfm_worker.formats.journal import Action
from occfm_worker.formats.journaled_settings import MODEL_SHAPE, first_change
from occfm_worker.kafka.reader import TopicReader
from occfm_worker.settings.root import Settings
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
        context = self._context
        if context.settings.model.warm_start is None or self._state.version > 0:
            return []
        model = context.from_store(lambda: warm_start_state(context.settings))
        return [Action("adopt", context.from_store(lambda: self._take_in(model)))]

    def actions(self) -> list[Action]:
        """For the commands that have arrived. A rollback waits for the store, but scoring does not."""
        context = self._context
        messages, _, offsets, _ = self._reader.fetch(100)
        self._waiting += zip(offsets.tolist(), (message.value() for message in messages), strict=True)
        actions = []
        while self._waiting and context.clock.monotonic_s() >= self._not_before_s:
            offset, data = self._waiting[0]
            try:
                actions += self._follow(data, offset)
            except StoreUnavailable as error:
                context.retrier.failed("store", error)
                self._not_before_s = context.clock.monotonic_s() + _RETRY_S
                break
            self._waiting.pop(0)
            self.offset = offset + 1
        return actions

    def _follow(self, data: bytes | None, offset: int) -> list[Action]:
        context, settings = self._context, self._context.settings
        try:
            command = Command.decode(data)
        except ValueError as error:
            context.log.error("ignoring offset %d of topic %s: %s", offset, self._reader.topic, error)
            return []
        action = Action("adopt" if command.action == "rollback" else command.action)
        if command.version is not None:
            store = CheckpointStore(settings.checkpoint, settings.application, command.shard)
            try:
                model = store.rollback_model(
                    command.version, f"{offset:012d}-{command.shard}-{command.version}"
                )
                fitting_learner(model.copy(), settings, f"version {command.version}")
            except (CorruptCheckpoint, UsageError) as error:
                context.log.error("keeping the present model, since the rollback cannot be done: %s", error)
                return []
            # Every shard reads the same offset, so all agree on the generation without asking each other.
            action = Action("adopt", self._take_in(model), generation=offset + 1)
            context.retrier.succeeded("store")
        context.log.info("step %d applies the command %s", self._state.version + 1, command.action)
        return [action]

    def _take_in(self, model: State) -> str:
        name = self._context.store.take_in(self._state.version + 1, model)
        self._models[name] = model
        return name


def warm_start_state(settings: Settings) -> State:
    model = read_model(settings.model.warm_start or "", settings.checkpoint)
    fitting_learner(model.copy(), settings, "model.warm_start")
    return model


def fitting_learner(state: State, settings: Settings, name: str) -> Learner:
    """The model in a state, if it has the shape that the settings ask for."""
    try:
        learner = learner_of(state)
    except ModelFileError as error:
        raise UsageError(f"cannot use {name}: {error}") from None
    if change := first_change(learner.options, settings.model.options(settings.task), MODEL_SHAPE):
        raise UsageError(f"{name} has {change[0]} = {change[1]}, but the settings say {change[2]}")
    return learner
