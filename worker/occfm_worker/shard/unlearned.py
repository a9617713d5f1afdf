"""Reports when many events or labels go unlearned. The log and the alert both rely on this."""

from occfm_worker.engine.statistics import Statistics
from occfm_worker.monitoring.status import Cause
from occfm_worker.shard.context import ShardContext

# A cause is reported once it has affected this many records of a period, and this fraction of them.
_MIN_RECORDS = 100
_MIN_FRACTION = 0.05
# A period lasts until it is this long and has had this many records, so that a burst shows on a busy stream,
# and a trickle on a slow one.
_PERIOD_S = 60.0
_PERIOD_RECORDS = 2000

_SAME_ID = "Check that the `id` of `input` is unique to each event, and that the producer is idempotent"
_NO_ROOM = "Raise labels.max_pending, the memory and the disk, shorten labels.window, or add shards"
_MISSED = "Check labels.window against the labels' delay, and the ids and clocks of both topics"

ADVICE: dict[Cause, tuple[str, str]] = {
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
_PARTITIONING = (
    ". If the topics are partitioned or keyed differently, produce both with the same partition count, key "
    "and partitioner, or set shards = 1"
)


class UnlearnedWatch:
    """Counts unlearned records by cause, period by period, and logs each cause that affects many."""

    def __init__(self, context: ShardContext, statistics: Statistics) -> None:
        self._context = context
        self._begin_period(statistics)

    def check(self, statistics: Statistics) -> None:
        """Look at the statistics after a step, and report what has got worse."""
        totals = self._totals(statistics)
        counts = {name: total - self._totals_before[name] for name, total in totals.items()}
        for cause in ADVICE:
            records = counts["labels" if cause.endswith("label") else "events"]
            is_many = counts[cause] >= max(_MIN_RECORDS, _MIN_FRACTION * records)
            if is_many and counts[cause] > self._reported.get(cause, 0):
                self._report(cause, counts[cause])
        self._check_partitioning(counts)
        is_long = self._context.clock.monotonic_s() >= self._began_s + _PERIOD_S
        if is_long and counts["events"] + counts["labels"] >= _PERIOD_RECORDS:
            self._begin_period(statistics)

    def _report(self, cause: Cause, count: int) -> None:
        context = self._context
        self._reported[cause] = count
        context.status.unlearned_s[cause] = context.clock.now_ms() / 1000
        what, advice = ADVICE[cause]
        if cause in ("expired", "unmatched_label") and context.settings.shards > 1:
            advice += _PARTITIONING
        context.warn(cause, f"{count:,} recent {what}, and were not learned. {advice}")

    def _check_partitioning(self, counts: dict[str, int]) -> None:
        """With n shards and unrelated keys, one label in n finds its event. That shows before any expire."""
        shards = self._context.settings.shards
        if shards > 1 and counts["labels"] >= _PERIOD_RECORDS // 2:
            without_event = counts["early_label"] / counts["labels"]
            if_unrelated = 1 - 1 / shards
            if without_event > 0.8 * if_unrelated:
                self._context.warn(
                    "keys",
                    f"{without_event:.0%} of recent labels found no event in this shard{_PARTITIONING}",
                )

    def _begin_period(self, statistics: Statistics) -> None:
        self._totals_before = self._totals(statistics)
        self._began_s = self._context.clock.monotonic_s()
        self._reported: dict[Cause, int] = {}

    def _totals(self, statistics: Statistics) -> dict[str, int]:
        return statistics.join | {
            "events": statistics.events,
            "labels": statistics.labels,
            "dead_letter": self._context.status.dead_letters.total(),
        }
