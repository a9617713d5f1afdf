"""Keeps a shard's status up to date, for the metrics and the logs."""

from collections.abc import Mapping

import numpy as np

from occfm_worker.engine.records import Predictions
from occfm_worker.engine.statistics import Statistics
from occfm_worker.formats.journal import Entry, InputRole
from occfm_worker.intake.intake import Cut, Intake
from occfm_worker.monitoring.status import LATENCY_BOUNDS_S
from occfm_worker.shard.context import ShardContext
from occfm_worker.shard.state import ShardState

_WARNING_PAUSE_S = 60.0
_LABELS_TO_JUDGE = 1000


class Reporting:
    def __init__(self, context: ShardContext, state: ShardState) -> None:
        self._context = context
        self._state = state
        self._status = context.status
        self._regret_after_s = 0.0
        self._regret_stale = True
        self._warned_s: dict[str, float] = {}
        self._waiting_since_ms: dict[tuple[InputRole, int, int], int] = {}
        self._judged = state.engine.statistics()

    def recovered(self) -> None:
        self._status.version = self._state.version
        self.refresh_regret(now=True)
        self._status.recovered(self._judged)

    def committed(self, entry: Entry, cut: Cut, predictions: Predictions) -> None:
        status, statistics = self._status, self._state.engine.statistics()
        latencies_s = np.maximum(self._context.clock.now_ms() - predictions.time_ms, 0) / 1000
        buckets = np.searchsorted(LATENCY_BOUNDS_S, latencies_s)
        status.latency_counts = status.latency_counts + np.bincount(
            buckets, minlength=len(status.latency_counts)
        )
        status.latency_sum_s += float(latencies_s.sum())
        status.dead_letters.update(bad.reject.reason.value for bad in cut.rejected)
        status.merges += sum(action.do == "absorb" for action in entry.actions)
        status.predictions += len(predictions)
        status.version, status.statistics = entry.step, statistics
        self._regret_stale = True
        if cut.rejected:
            first = cut.rejected[0]
            where = (
                f"topic {first.message.topic()}, partition {first.message.partition()}, offset {first.offset}"
            )
            self._warn(
                "dead",
                f"{len(cut.rejected)} dead letter(s); the first is {first.reject.reason.value}, at {where}",
            )
        if statistics.labels_silent:
            self._warn(
                "silent", f"events are flowing, but topic {self._context.names.labels} has no new labels"
            )
        self._judge_keys(statistics)

    def refresh_regret(self, *, now: bool = False) -> None:
        """The estimate scores the whole reservoir, so it gets about 1% of the time."""
        clock = self._context.clock
        began_s = clock.monotonic_s()
        if self._regret_stale and (now or began_s >= self._regret_after_s):
            self._status.regret, self._status.hindsight_error = self._state.engine.regret()
            self._regret_stale = False
            self._regret_after_s = began_s + min(max(1.0, 100 * (clock.monotonic_s() - began_s)), 10.0)

    def lag(self, intake: Intake, ends: Mapping[InputRole, Mapping[int, int]]) -> None:
        now_ms = self._context.clock.now_ms()
        records: dict[str, int] = {"features": 0, "labels": 0}
        ages_s: dict[str, float] = {"features": 0.0, "labels": 0.0}
        waiting, self._waiting_since_ms = self._waiting_since_ms, {}
        for role, number, buffer in intake.buffers():
            if (behind := ends[role][number] - buffer.start) <= 0:
                continue
            # A record that is not fetched has no known time, but it is at least as old as our wait for it.
            place = role, number, buffer.start
            oldest_ms = self._waiting_since_ms[place] = waiting.get(place, now_ms)
            if len(buffer.merge_ms):
                oldest_ms = int(buffer.merge_ms[0])
            elif buffer.reached_ms and not intake.topics[role].reader.drained:
                oldest_ms = buffer.reached_ms
            records[role] += behind
            ages_s[role] = max(ages_s[role], (now_ms - oldest_ms) / 1000)
        self._status.lag_records, self._status.lag_s = records, ages_s

    def _judge_keys(self, statistics: Statistics) -> None:
        """With n shards and unrelated keys, only one label in n reaches the shard that saw its event."""
        labels = statistics.labels - self._judged.labels
        if self._state.settings.shards == 1 or labels < _LABELS_TO_JUDGE:
            return
        strays = (statistics.join["early_label"] - self._judged.join["early_label"]) / labels
        self._judged, names = statistics, self._context.names
        if strays > 0.8 * (1 - 1 / self._state.settings.shards):
            self._warn(
                "keys",
                f"{strays:.0%} of recent labels found no event in this shard. Topics {names.features} and "
                f"{names.labels} are probably keyed differently: produce both with the event's id as "
                "the key and the same partitioner, or set shards = 1",
            )

    def _warn(self, subject: str, message: str) -> None:
        now_s = self._context.clock.monotonic_s()
        if now_s >= self._warned_s.get(subject, -np.inf) + _WARNING_PAUSE_S:
            self._warned_s[subject] = now_s
            self._context.log.warning(message)
