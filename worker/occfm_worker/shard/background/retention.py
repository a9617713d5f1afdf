"""Saves the model about once a minute for rollbacks, and pins the last good one when the guard trips."""

from occfm_worker.engine.monitors.jumps import Alarm
from occfm_worker.errors import UsageError
from occfm_worker.formats.checkpoint import Manifest
from occfm_worker.formats.errors import CorruptCheckpoint, NotRemoved, StoreUnavailable
from occfm_worker.shard.background.checkpointing import report_prune_failure
from occfm_worker.shard.context import ShardContext
from occfm_worker.shard.migrations import counts_of
from occfm_worker.shard.state import ShardState
from occfm_worker.store.kept import KeptModels
from occfm_worker.store.writer import BackgroundWriter

# The interval doubles from the first to the usual one, so that a young shard has something to go back to.
_FIRST_INTERVAL_S = 5.0
_USUAL_INTERVAL_S = 60.0
_MAX_BYTES_PER_SECOND = 2e6
"""A large model is saved less often, or an hour of them would fill the store."""
_RETRY_S = 5.0


class ModelRetention:
    """Writes a shard's `KeptModels`, and responds to the guard's alarms with a log line and a pin."""

    def __init__(self, context: ShardContext, state: ShardState) -> None:
        settings = context.settings
        self._context = context
        self._state = state
        self._store = KeptModels(
            settings.checkpoint, settings.application, context.number, context.store.claim
        )
        self._writer = BackgroundWriter(self._store)
        self._interval_s = _FIRST_INTERVAL_S
        self._saved_s = self._next_pin_attempt_s = context.clock.monotonic_s()
        self._learned_when_saved = state.engine.learned
        self._logged_alarms: set[Alarm] = set()
        self._has_pinned = False
        """Whether the alarms that are now raised have had their pin."""

    def poll(self) -> None:
        """Save the model if that is due. Call it only between steps, when the state is committed."""
        self._collect_write()
        now_s = self._context.clock.monotonic_s()
        self._respond_to_guard(now_s)
        learned = self._state.engine.learned
        is_enabled = bool(self._context.settings.checkpoint.keep_models)
        is_due = now_s >= self._saved_s + self._interval_s and learned != self._learned_when_saved
        if is_enabled and is_due and self._writer.ready(self._state.model_part):
            self._writer.submit(self._state.checkpoint(model_only=True))
            self._saved_s = now_s
            self._learned_when_saved = learned
            self._interval_s = min(2 * self._interval_s, _USUAL_INTERVAL_S)

    def close(self, *, wait: bool) -> None:
        """End the writer's thread, with `wait` only once its work is done."""
        self._writer.close(wait=wait)

    def _collect_write(self) -> None:
        result = self._writer.poll()
        if isinstance(result, Manifest):
            self._interval_s = max(self._interval_s, result.bytes / _MAX_BYTES_PER_SECOND)
            self._writer.prune(result)
        elif isinstance(result, NotRemoved):
            report_prune_failure(self._context, result)
        elif result is not None:
            self._context.warn("kept", f"the model could not be kept for a rollback: {result}")

    def _respond_to_guard(self, now_s: float) -> None:
        context = self._context
        engine = self._state.engine
        statistics = context.status.statistics
        alarms = engine.monitors.alarms(engine.signature) if statistics and statistics.guard_tripped else []
        for alarm in alarms:
            if alarm not in self._logged_alarms:
                learning = "The model is frozen" if engine.frozen else "The model goes on learning"
                context.log.error(
                    "the guard has tripped: %s. %s. Mend the cause, roll back if need be, "
                    "and run `occfm model resume`",
                    alarm.cause,
                    learning,
                )
        self._logged_alarms = set(alarms)
        if not alarms:
            self._has_pinned = False
        elif not self._has_pinned and now_s >= self._next_pin_attempt_s:
            try:
                self._pin_last_good(alarms)
                self._has_pinned = True
            except (StoreUnavailable, CorruptCheckpoint, UsageError) as error:
                context.warn("pin", f"the last good model could not be pinned yet: {error}")
                self._next_pin_attempt_s = now_s + _RETRY_S

    def _pin_last_good(self, alarms: list[Alarm]) -> None:
        """Pin the newest model from before the trouble behind any of the alarms began."""
        context = self._context
        for manifest in self._store.manifests():
            counts = counts_of(manifest)
            if all(counts[alarm.counted] <= alarm.good_until for alarm in alarms):
                self._store.pin(manifest.version, "guard")
                command = f"occfm model rollback {manifest.version}"
                if context.number:
                    command += f" --shard {context.number}"
                context.log.error(
                    "the guard has pinned version %d, the last from before it began: `%s`",
                    manifest.version,
                    command,
                )
                return
        context.log.error("the guard has no model to pin: the store has none from before it began")
