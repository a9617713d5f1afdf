"""Says so whenever events or labels go unlearned in bulk. The log and the alert share this one judgement."""

from occfm_worker.engine.statistics import Statistics
from occfm_worker.monitoring.status import Cause
from occfm_worker.shard.context import ShardContext

_FEWEST, _LEAST_FRACTION = 100, 0.05
_PERIOD_S, _PERIOD_RECORDS = 60.0, 2000
"""Counting starts afresh after both, so that a burst shows on a busy stream, and a trickle on a slow one."""

_SAME_ID = "Check that the `id` of `input` is unique to each event, and that the producer is idempotent"
_NO_ROOM = "Raise labels.max_pending, the memory and the disk, shorten labels.window, or add shards"
_MISSED = "Check labels.window against the labels' delay, and the ids and clocks of both topics"

_ADVICE: dict[Cause, tuple[str, str]] = {
    "expired": ("events got no label within their window", f"Check the producer of labels. {_MISSED}"),
    "unmatched_label": ("labels found no event", _MISSED),
    "late_label": ("labels came after their event's window", _MISSED),
    "late_event": ("events came after their own window had closed", "Check their producer's clock and delay"),
    "silenced": ("events had a window that overlapped a silence of the labels", "Check their producer"),
    "duplicate_event": ("events repeated an id", _SAME_ID),
    "duplicate_label": ("labels repeated an id", _SAME_ID),
    "shed_event": ("events found no room in the join", _NO_ROOM),
    "shed_label": ("labels found no room in the join", _NO_ROOM),
    "dead_letter": ("records became dead letters", "Each one gives its reason"),
}
_KEYS = (
    ". If the topics are partitioned or keyed differently, produce both with the same partition count, key "
    "and partitioner, or set shards = 1"
)


class UnlearnedWatch:
    def __init__(self, context: ShardContext, statistics: Statistics) -> None:
        self._context = context
        self._begin(statistics)

    def judge(self, statistics: Statistics) -> None:
        """Call after each step."""
        context = self._context
        counts = {name: count - self._before[name] for name, count in self._counts(statistics).items()}
        for cause, (what, advice) in _ADVICE.items():
            seen = counts["labels" if cause.endswith("label") else "events"]
            if counts[cause] > self._reported.get(cause, 0) and counts[cause] >= max(
                _FEWEST, _LEAST_FRACTION * seen
            ):
                self._reported[cause] = counts[cause]
                context.status.unlearned_s[cause] = context.clock.now_ms() / 1000
                keys = (
                    _KEYS if cause in ("expired", "unmatched_label") and context.settings.shards > 1 else ""
                )
                context.warn(cause, f"{counts[cause]:,} recent {what}, and were not learned. {advice}{keys}")
        self._judge_keys(counts)
        is_over = context.clock.monotonic_s() >= self._began_s + _PERIOD_S
        if is_over and counts["events"] + counts["labels"] >= _PERIOD_RECORDS:
            self._begin(statistics)

    def _judge_keys(self, counts: dict[str, int]) -> None:
        """With n shards and unrelated keys, one label in n finds its event, which shows at once."""
        context, shards = self._context, self._context.settings.shards
        if shards > 1 and counts["labels"] >= _PERIOD_RECORDS // 2:
            strays = counts["early_label"] / counts["labels"]
            if strays > 0.8 * (1 - 1 / shards):
                context.warn("keys", f"{strays:.0%} of recent labels found no event in this shard{_KEYS}")

    def _begin(self, statistics: Statistics) -> None:
        self._before, self._began_s = self._counts(statistics), self._context.clock.monotonic_s()
        self._reported: dict[Cause, int] = {}

    def _counts(self, statistics: Statistics) -> dict[str, int]:
        dead = self._context.status.dead_letters.total()
        return statistics.join | {
            "events": statistics.events,
            "labels": statistics.labels,
            "dead_letter": dead,
        }
