"""A live shard's view of its input topics."""

from typing import Any

from occfm_worker.engine.records import Events, Labels
from occfm_worker.formats.journal import InputRole
from occfm_worker.formats.journaled_settings import JournaledSettings
from occfm_worker.intake.input_topic import InputTopic
from occfm_worker.intake.intake import Cut, Intake
from occfm_worker.intake.partition_buffer import Breaker
from occfm_worker.kafka.admin import BrokerUnavailable
from occfm_worker.kafka.reader import TopicReader
from occfm_worker.settings.section import millis
from occfm_worker.shard.context import ShardContext
from occfm_worker.shard.state import ShardState

_SURVEY_S = 1.0


class LiveInputs:
    def __init__(self, context: ShardContext, state: ShardState, journaled: JournaledSettings) -> None:
        self._context = context
        self._state = state
        self._journaled = journaled
        settings, merger = context.settings, state.engine.merger
        self.intake = Intake(
            self._input_topic("features", Events, merger.event_reached_ms),
            self._input_topic("labels", Labels, merger.label_reached_ms)
            if "labels" in journaled.topics
            else None,
            settings.step.max_records,
            settings.merge.max_wait.total_seconds(),
        )
        self._survey_s = -_SURVEY_S
        self._last_record_s = context.clock.monotonic_s()

    def cut(self) -> Cut:
        clock = self._context.clock
        cut = self.intake.cut(clock.monotonic_s())
        if cut.size:
            self._last_record_s = clock.monotonic_s()
        elif self.intake.is_drained() and "broker" not in self._context.retrier.outages:
            # Event time may lie far behind the wall clock, so it moves on only by the time that has passed.
            reached_ms = max(buffer.reached_ms for _, _, buffer in self.intake.buffers())
            quiet_ms = int(1000 * (clock.monotonic_s() - self._last_record_s))
            marks = cut.given.marks._replace(quiet_until_ms=min(clock.now_ms(), reached_ms + quiet_ms))
            cut = cut._replace(given=cut.given._replace(marks=marks))
        return cut

    def survey(self) -> dict[InputRole, dict[int, int]] | None:
        """About once a second, ask for the partitions' ends, which also shows an idle shard an outage."""
        context, now_s = self._context, self._context.clock.monotonic_s()
        if now_s < self._survey_s + _SURVEY_S:
            return None
        try:
            ends = {
                role: context.offsets.ends(topic.reader.topic, topic.buffers)
                for role, topic in self.intake.topics.items()
            }
            context.retrier.succeeded("broker")
        except BrokerUnavailable as error:
            context.retrier.failed("broker", error)
            ends = {}
        self._survey_s = context.clock.monotonic_s()
        self.intake.excuse_idle_labels(
            ends.get("labels", {}), now_s, self._journaled.labels.idle.total_seconds()
        )
        return ends or None

    def _input_topic(self, role: InputRole, kind: type[Any], reached_ms: dict[int, int]) -> InputTopic[Any]:
        context, breaker = self._context, self._context.settings.breaker
        max_future_ms = millis(context.settings.merge.max_future)
        return InputTopic(
            kind,
            TopicReader(context.reader(), self._journaled.topics[role], self._state.positions[role]),
            context.decoder(self._journaled, role, lambda: context.clock.now_ms() + max_future_ms),
            reached_ms,
            lambda: Breaker(breaker.window, breaker.max_share) if breaker.enabled else None,
        )
