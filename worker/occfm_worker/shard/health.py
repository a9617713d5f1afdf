"""Works out a shard's health for each journal entry, and logs it once a minute."""

from collections import deque
from typing import NamedTuple

from occfm_worker.engine.statistics import Statistics
from occfm_worker.formats.health import Counts, Health, OutcomeSums
from occfm_worker.monitoring.figures import status_line
from occfm_worker.shard.context import ShardContext
from occfm_worker.shard.state import ShardState

PERIOD_S = 300.0
"""What counts as recent."""
_SAMPLE_INTERVAL_S = 5.0
_LOG_INTERVAL_S = 60.0


class _Sample(NamedTuple):
    time_s: float
    counts: Counts
    outcomes: OutcomeSums


class HealthWatch:
    """Keeps samples of a shard's totals since its recovery, to tell how much they have grown lately."""

    def __init__(self, context: ShardContext, state: ShardState) -> None:
        self._context = context
        self._state = state
        self._samples = deque([self._sample(state.engine.statistics(), 0)])
        self._alarms: list[str] = []
        self._was_paused = False
        self._logged_s = context.clock.monotonic_s()

    @property
    def has_news(self) -> bool:
        """Whether the shard has paused or gone on since its last step, which only another step can tell."""
        return self._is_paused != self._was_paused

    def after_step(self, statistics: Statistics, new_dead_letters: int) -> Health:
        """The health for the entry of a step that has been computed, and not yet committed."""
        if not statistics.guard_tripped:
            self._alarms = []
        elif not self._alarms:
            engine = self._state.engine
            self._alarms = [alarm.cause for alarm in engine.monitors.alarms(engine.signature)]
        self._was_paused = self._is_paused
        return self._health(statistics, new_dead_letters)

    def poll(self) -> None:
        """Between steps: take a sample and write the log's line, if they are due."""
        context = self._context
        status = context.status
        if status.statistics is None:
            return
        now_s = context.clock.monotonic_s()
        if now_s >= self._samples[-1].time_s + _SAMPLE_INTERVAL_S:
            self._samples.append(self._sample(status.statistics, 0))
            while self._samples[1].time_s <= now_s - PERIOD_S:
                self._samples.popleft()
        if now_s >= self._logged_s + _LOG_INTERVAL_S:
            self._logged_s = now_s
            health = self._health(status.statistics, 0)
            lag_records = sum(status.lag_records.values())
            context.log.info(status_line(health, context.settings.task, lag_records, context.clock.now_ms()))

    @property
    def _is_paused(self) -> bool:
        return self._context.status.phase == "paused"

    def _health(self, statistics: Statistics, new_dead_letters: int) -> Health:
        status = self._context.status
        first = self._samples[0]
        last = self._sample(statistics, new_dead_letters)
        period_s = last.time_s - first.time_s
        began_s = self._context.clock.now_ms() / 1000 - PERIOD_S
        checkpoint_s = status.checkpoint_time_s
        return Health(
            period_s=round(period_s, 3),
            counts=Counts._make(_growth(first.counts, last.counts)),
            recent=OutcomeSums._make(map(_shortened, _growth(first.outcomes, last.outcomes))),
            lifetime=OutcomeSums._make(map(_shortened, last.outcomes)),
            open_events=statistics.open_events,
            checkpoint_ms=None if checkpoint_s is None else round(1000 * checkpoint_s),
            paused=self._is_paused,
            frozen=statistics.frozen,
            labels_silent=statistics.labels_silent,
            alarms=self._alarms,
            unlearned=[cause for cause, time_s in status.unlearned_s.items() if time_s >= began_s],
        )

    def _sample(self, statistics: Statistics, new_dead_letters: int) -> _Sample:
        status = self._context.status
        counts = Counts(
            events=statistics.events,
            labels=statistics.labels,
            matched=statistics.join["matched"],
            dead_letters=status.dead_letters.total() + new_dead_letters,
            checkpoint_failures=status.checkpoint_failures,
        )
        outcomes = OutcomeSums(
            examples=statistics.examples,
            weight=statistics.weight,
            model_loss=statistics.loss["model"],
            linear_loss=statistics.loss["linear"],
            constant_loss=statistics.constant_loss,
            predicted=statistics.prediction_sum,
            observed=statistics.label_sum,
        )
        return _Sample(self._context.clock.monotonic_s(), counts, outcomes)


def _growth(earlier: tuple[float, ...], later: tuple[float, ...]) -> list[float]:
    return [after - before for before, after in zip(earlier, later, strict=True)]


def _shortened(number: float) -> float:
    """Every journal entry holds these numbers, and six digits are all that anyone reads."""
    return float(f"{number:.6g}") if isinstance(number, float) else number
