"""Turns what operators ask for, by a warm start or by a command, into actions for a shard's steps."""

import functools
import logging

from occfm.storage.state import State
from occfm_worker.engine.monitors.names import without_names
from occfm_worker.engine.records import Events, StepInput
from occfm_worker.errors import UsageError
from occfm_worker.formats.command import Command
from occfm_worker.formats.errors import CorruptCheckpoint, StoreUnavailable
from occfm_worker.formats.journal import Action
from occfm_worker.formats.journaled_settings import JournaledSettings
from occfm_worker.kafka.reader import TopicReader
from occfm_worker.settings.engine import MODEL
from occfm_worker.shard.admin.warm_start import WarmStart, require_learner, warm_starts
from occfm_worker.shard.changes import changes, promoted_tables
from occfm_worker.shard.context import ShardContext
from occfm_worker.shard.state import ShardState
from occfm_worker.store.kept import KeptModels

_RETRY_S = 2.0
_COMMANDS_AT_ONCE = 100
_PROMOTION_ERROR_RATE = 0.01
"""The accepted chance of promoting, by itself, any challenger that is no better than the model."""


class OperatorRequests:
    """Follows the commands topic for one shard, applies warm starts, and asks for automatic promotions."""

    def __init__(self, context: ShardContext, state: ShardState, attachments: dict[str, State]) -> None:
        """Each model that an action refers to is put into `attachments`, under its name in the store."""
        self._context = context
        self._state = state
        self._attachments = attachments
        topic = context.names.commands
        oldest = context.starts(topic, [0])[0]
        end = context.ends(topic, [0])[0]
        self.offset = state.commands_offset if oldest <= state.commands_offset <= end else oldest
        """The offset of the first command that has not been turned into actions."""
        self.reader = TopicReader(context.reader(busy=False), topic, {0: self.offset})
        self._waiting: list[tuple[int, bytes | None]] = []
        """The offset and the value of each command that has been fetched and not yet followed."""
        self._retry_at_s = 0.0
        self._journaled = JournaledSettings.of(context.settings)
        self._unreported_starts: list[WarmStart] = []
        self._promotion_generation: int | None = None
        """The generation of the model in which a promotion was last asked for."""

    def first_actions(self) -> list[Action]:
        """Log how the settings have changed, and return the warm starts of the learners that are new."""
        context = self._context
        state = self._state
        self._log_changed_settings()
        actions = []
        for name in warm_starts(context.settings):
            is_new_challenger = name != MODEL and name not in state.settings.challengers
            if state.version == 0 or is_new_challenger:
                start = context.from_store(functools.partial(WarmStart, context.settings, name))
                attachment = context.from_store(functools.partial(self._attach, start.model))
                actions.append(Action("adopt", attachment, challenger="" if name == MODEL else name))
                self._unreported_starts.append(start)
        return actions

    def report_on_warm_starts(self, inputs: StepInput) -> None:
        """Log how well each warm start suits the events, once a step has any."""
        if not self._unreported_starts:
            return
        events = Events.concat([Events.empty(), *inputs.events.values()])
        if not len(events):
            return
        for start in self._unreported_starts:
            for is_warning, text in start.findings(events):
                self._context.log.log(logging.WARNING if is_warning else logging.INFO, text)
        self._unreported_starts.clear()

    def automatic_promotion(self) -> Command | None:
        """A command to promote a challenger that has `promote = "auto"` and is clearly better, or None.

        Shard 0 decides, and sends the command to all, so that they all go on with the same learner.
        """
        state = self._state
        engine = state.engine
        candidates = [name for name, each in engine.settings.challengers.items() if each.promote == "auto"]
        has_asked = self._promotion_generation == state.exchange.generation
        if not candidates or state.number != 0 or has_asked:
            return None
        if engine.frozen or engine.monitors.guard.tripped:
            return None
        standings = state.standings()
        certain_gains = {}
        for name in candidates:
            radius = standings[name].radius(_PROMOTION_ERROR_RATE / len(candidates))
            if radius is not None:
                certain_gains[name] = -standings[name].difference - radius
        if not certain_gains:
            return None
        best = max(certain_gains, key=certain_gains.__getitem__)
        if certain_gains[best] <= 0:
            return None
        self._promotion_generation = state.exchange.generation
        self._context.log.info("challenger %s is clearly better than the model, so it is promoted", best)
        return Command("promote", challenger=best, generation=state.exchange.generation)

    def actions(self) -> list[Action]:
        """The actions for the commands that have arrived, with which the caller must commit a step.

        While the store is down, a rollback and the commands behind it wait, and the shard goes on.
        """
        context = self._context
        fetched = self.reader.fetch(_COMMANDS_AT_ONCE)
        for offset, message in zip(fetched.offsets.tolist(), fetched.messages, strict=True):
            self._waiting.append((offset, message.value()))
        actions = []
        while self._waiting and context.clock.monotonic_s() >= self._retry_at_s:
            offset, data = self._waiting[0]
            try:
                action = self._action_for(data, offset)
            except StoreUnavailable as error:
                context.retrier.failed("store", error)
                self._retry_at_s = context.clock.monotonic_s() + _RETRY_S
                break
            self._waiting.pop(0)
            self.offset = offset + 1
            if action is not None:
                actions.append(action)
                if action.generation:  # It replaces the model, and the next command must see the new one.
                    break
                if action.keys:  # More of them might not fit in one journal entry.
                    break
        return actions

    def _log_changed_settings(self) -> None:
        log = self._context.log
        state = self._state
        if state.version:
            for change in changes(state, self._journaled):
                log.info("from version %d, %s", state.version + 1, change)
        if lines := promoted_tables(self._journaled, state.would_have(self._journaled)):
            log.warning("promotions have put other settings in force than the file has: %s", " ".join(lines))

    def _action_for(self, data: bytes | None, offset: int) -> Action | None:
        """The action for the command at an offset, or None if the command is to be ignored."""
        log = self._context.log
        try:
            command = Command.decode(data)
        except ValueError as error:
            log.error("ignoring offset %d of topic %s: %s", offset, self.reader.topic, error)
            return None
        action: Action | None
        if command.action == "promote":
            action = self._promotion(command, offset)
        elif command.action == "rollback":
            action = self._rollback(command, offset)
        else:
            action = Action(command.action, keys=command.keys, until_ms=command.until_ms)
        if action is not None:
            log.info("step %d applies the command %s", self._state.version + 1, command.action)
        return action

    def _promotion(self, command: Command, offset: int) -> Action | None:
        assert command.challenger is not None
        has_lapsed = command.generation not in (None, self._state.exchange.generation)
        if has_lapsed:
            return None
        if command.challenger not in self._context.settings.challengers:
            # The generation still begins, or this shard would no longer merge with those that have it.
            self._context.log.error("this worker has no challenger %r to promote", command.challenger)
        return Action("promote", generation=_generation_of(offset), challenger=command.challenger)

    def _rollback(self, command: Command, offset: int) -> Action | None:
        assert command.version is not None
        context = self._context
        settings = context.settings
        models = KeptModels(settings.checkpoint, settings.application, command.shard)
        try:
            model = models.rollback_model(command.version, f"{offset:012d}-{command.shard}-{command.version}")
            options = self._state.would_have(self._journaled).model.options(settings.task)
            require_learner(model.copy(), options, f"version {command.version}")
        except (CorruptCheckpoint, UsageError) as error:
            context.log.error("keeping the present model, since the rollback cannot be done: %s", error)
            return None
        attachment = self._attach(model)
        context.retrier.succeeded("store")
        return Action("adopt", attachment, generation=_generation_of(offset))

    def _attach(self, model: State) -> str:
        name = self._context.store.attach(self._state.version + 1, without_names(model))
        self._attachments[name] = model
        return name


def _generation_of(command_offset: int) -> int:
    """Every shard reads a command at the same offset, so all agree on this without asking each other."""
    return command_offset + 1
