"""What an engine reports about itself. Counts run from the shard's first step and survive restarts."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from occfm.kernels.arrays import Floats, Ints
from occfm.solvers.learner import Summary

LABEL_DELAY_BOUNDS_S = (0.01, 0.1, 1.0, 5.0, 15.0, 60.0, 300.0, 900.0, 3600.0, 21_600.0, 86_400.0)
"""The upper bounds of the histogram of label delays."""

CALIBRATION_EDGES = (
    *(0.0001, 0.0002, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05),
    *(0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9),
    *(0.95, 0.98, 0.99, 0.995, 0.998, 0.999, 0.9995, 0.9998, 0.9999),
)
"""Where one range of probability ends and the next begins. These round numbers are 0.4 to 0.9 apart in
log-odds, so rare outcomes are resolved as finely as common ones. Checkpoints store sums by range."""


class JoinOutcome(IntEnum):
    """What happened to a record in the join. The names, in lower case, are values of a metric's label."""

    MATCHED = 0
    """An event and its label met, in either order, or the event carried its label."""
    NEGATIVE = 1
    """Implicit mode: a window closed with no label."""
    EXPIRED = 2
    """Explicit mode: a window closed with no label. Inline mode: the event had none."""
    EARLY_LABEL = 3
    """A label came before its event, and began to wait."""
    UNMATCHED_LABEL = 4
    """A waiting label's event never came, or had come more than a window before."""
    LATE_LABEL = 5
    """A label came after the window of an event that was still held."""
    DUPLICATE_LABEL = 6
    DUPLICATE_EVENT = 7
    LATE_EVENT = 8
    """Implicit mode: an event came after its own window had closed."""
    SILENCED = 9
    """A window in which a positive was awaited overlapped an outage of the labels."""
    SHED_EVENT = 10
    """Near `labels.max_pending`: scored, but not kept for its label."""
    SHED_LABEL = 11
    LOST = 12
    """The store lost an open event's features, and the operator accepted that."""
    NOT_SHOWN = 13
    """The event's position is null: it was a candidate only, so it is scored and has no outcome."""


SEGMENT_SUMS = ("weight", "loss", "predicted", "observed")
"""All but the first are weighted sums."""


class SegmentSums(NamedTuple):
    """Sums over the examples, for each value of one categorical feature."""

    values: tuple[str, ...]
    sums: Floats
    """Shape (values, 4), with the columns of `SEGMENT_SUMS`."""

    def since(self, earlier: "SegmentSums | None" = None) -> dict[str, Floats]:
        """The sums by value, less any earlier ones. Values that read the same, such as a real `other`, are
        added up."""
        sums = self.sums.copy()
        if earlier:
            sums[: len(earlier.sums)] -= earlier.sums
        by_value: dict[str, Floats] = {}
        for value, row in zip(self.values, sums, strict=True):
            by_value[value] = by_value.get(value, 0) + row
        return by_value


@dataclass(frozen=True)
class Statistics:
    """An engine's counts and sums at one moment, for metrics, logs and reports."""

    events: int
    labels: int
    examples: int
    """Events whose outcome is known. The loss is measured on all of them."""
    learned: int
    """The examples that the model learned from: not while frozen, nor negatives left out of the sample."""
    join: dict[str, int]
    """A count for each member of `JoinOutcome`, by its name in lower case."""
    pending: int
    """What counts toward `labels.max_pending`."""
    open_events: int
    """Events whose outcome is not known yet."""
    labels_silent: bool
    silence_limit_s: float
    """The gap between labels past which they count as silent."""
    pending_features: int
    """About how many features the open events have in all."""
    frozen: bool
    weight: float
    """The examples' total weight: the divisor of the weighted sums below."""
    loss: dict[str, float]
    """Sums of squared error or log loss, for `model` and `linear`."""
    constant_loss: float
    """The same sum for the best constant in hindsight."""
    label_sum: float
    prediction_sum: float
    """Of estimates or probabilities. Over `label_sum` it gives calibration."""
    recent_auc: float | None
    label_delay_counts: Ints
    """One count for each of `LABEL_DELAY_BOUNDS_S`, then one for longer delays. Not cumulative."""
    label_delay_sum_s: float
    recent_calibration: Floats | None
    """Shape (ranges, 3): weight, Σ probability and Σ label of recent examples. See `CALIBRATION_EDGES`."""
    model: Summary
    window_s: float = 0.0
    """How long an event waits for its label now."""
    silent_partitions: tuple[int, ...] = ()
    """The numbers of the label partitions that are silent by their own limits."""
    learns_corrections: bool = False
    learned_delay_s: dict[float, float] | None = None
    """With early learning: the age by which each fraction of a window's positives has come."""
    challenger_loss: dict[str, float] = field(default_factory=dict)
    """Sums like `loss`, since each challenger began."""
    segments: dict[str, SegmentSums] = field(default_factory=dict)
    guard_tripped: bool = False
    recent_group_auc: float | None = None
    """The mean AUC within the lists of recent examples, with position held fixed."""
