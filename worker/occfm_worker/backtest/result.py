"""What a run found, and its JSON form. The demo builds one from an engine's statistics alone."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from occfm.solvers.learner import Task
from occfm_worker.backtest.earnings import OffPolicyResult
from occfm_worker.engine.statistics import SegmentSums, Statistics
from occfm_worker.settings.engine import LINEAR, MODEL

CONSTANT = "constant"
INCUMBENT = "incumbent"
"""These two are the candidates that are no learners."""

Conclusion = Literal["better", "worse", "undecided"]


class Measures(NamedTuple):
    """One candidate's figures. Those that the task or the source does not give are None."""

    examples: int
    rmse: float | None = None
    mae: float | None = None
    log_loss: float | None = None
    normalised_entropy: float | None = None
    """Log loss over that of the best constant."""
    auc: float | None = None
    calibration: float | None = None
    """The mean probability over the mean label."""

    @property
    def loss(self) -> float | None:
        """The RMSE or the log loss, whichever the task has."""
        return self.log_loss if self.rmse is None else self.rmse


MEASURES: dict[Task, dict[str, str]] = {
    "regression": {"rmse": "RMSE", "mae": "MAE"},
    "classification": {
        "log_loss": "log loss",
        "normalised_entropy": "norm. entropy",
        "auc": "AUC",
        "calibration": "calibration",
    },
}
"""Each task's measures with their headings. The first is the loss."""


class Difference(NamedTuple):
    """The loss (RMSE or log loss) of `first` less that of `second`, on the examples that both scored."""

    first: str
    second: str
    difference: float
    interval: tuple[float, float] | None
    relative: float | None
    """The difference as a fraction of the loss of `second`."""

    @property
    def finding(self) -> Conclusion:
        """Whether `first` is better or worse. It is undecided unless the interval excludes zero."""
        if self.interval is None:
            return "undecided"
        low, high = self.interval
        if low <= 0 <= high:
            return "undecided"
        return "better" if high < 0 else "worse"


class Gain(Difference):
    """A difference in a measure of which more is better."""

    @property
    def finding(self) -> Conclusion:
        opposite: dict[Conclusion, Conclusion] = {"better": "worse", "worse": "better"}
        return opposite.get(super().finding, "undecided")


LIST_MEASURES = {"group_auc": "AUC within lists", "ndcg": "NDCG", "mrr": "MRR"}
"""The measures within lists, with their headings."""


class Estimate(NamedTuple):
    """A mean over lists. It has no interval if they are too few."""

    mean: float
    interval: tuple[float, float] | None


class ListResult(NamedTuple):
    """How well each candidate orders the items within lists."""

    lists: int
    measured: dict[str, int]
    """By candidate: how many lists had different labels, and its score for each of those."""
    estimates: dict[str, dict[str, Estimate]]
    """By candidate, then by measure. A measure that cannot be taken is left out."""
    gains: dict[str, list[Gain]]
    """By measure: every pair of candidates, with the model's pairs first."""
    holds_position: bool
    is_ranked: bool
    """Whether the lists are named or have positions. An exploded message may be any array."""

    @property
    def rivals(self) -> list[Gain]:
        """The model against each other candidate, in AUC."""
        return [gain for gain in self.gains["group_auc"] if gain.first == MODEL]

    @property
    def decides(self) -> bool:
        """Whether the verdict rests on these measures, and not on the loss."""
        return self.is_ranked and bool(self.rivals)

    def figures_of(self, name: str) -> dict[str, Any]:
        """One candidate's keys in the JSON."""
        figures: dict[str, Any] = {}
        for measure in LIST_MEASURES:
            estimate = self.estimates.get(name, {}).get(measure)
            figures[measure], figures[f"{measure}_interval"] = estimate or (None, None)
        return figures

    def to_json(self) -> dict[str, Any]:
        """The value of the key `lists`."""
        return {
            "count": self.lists,
            "measured": self.measured[MODEL],
            "holds_position": self.holds_position,
            "differences": [
                {"measure": measure, **gain._asdict(), "finding": gain.finding}
                for measure, gains in self.gains.items()
                for gain in gains
            ],
        }


class SegmentRow(NamedTuple):
    """The model's figures for one value of a feature that `--by` names."""

    value: str
    weight: float
    loss: float
    """Log loss or RMSE."""
    predicted: float
    """The mean prediction."""
    observed: float
    """The mean label."""
    calibration: float | None
    """The ratio of those two, for classification."""
    bias: float
    """Their difference in standard errors, so that a few examples cannot make a value look worst."""


@dataclass(frozen=True)
class BacktestResult:
    """Everything that a run measured."""

    task: Task
    statistics: Statistics
    measures: dict[str, Measures]
    """By candidate, the model first."""
    regret: dict[str, float]
    """By comparator, as sums."""
    seconds: float
    dead_letters: int = 0
    hindsight_error: float = 0.0
    """How uncertain the regret against `hindsight` is, since it is estimated from a sample."""
    differences: list[Difference] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """Sentences on how the records were replayed."""
    compile_seconds: float | None = None
    """Spent on compiling kernels or loading them from the cache, and left out of `seconds`."""
    auc_is_recent: bool = False
    """A live engine keeps too little for the AUC of the whole stream, and gives that of recent examples."""
    judged: "BacktestResult | None" = None
    """The same, with measures and differences of the predictions made after the first label was learned.
    Until then no candidate knows even the labels' scale, and a few such guesses would swamp the rest."""
    left_out: int | None = None
    """In a judged result, how many examples were scored too early."""
    one_class: bool = False
    """Whether every example was positive, or none. A constant is then perfect, so nothing is judged."""
    several_types: bool = False
    """Whether the records seem to be of several event types, which puts the verdict in doubt."""
    lists: ListResult | None = None
    off_policy: OffPolicyResult | None = None
    """From the judged lists, if they have propensities."""
    helped_by_position: tuple[str, ...] = ()
    """The challengers that see the position, if the model does not. That alone lowers their loss."""

    @property
    def loss_name(self) -> str:
        """The heading of the task's loss: RMSE or log loss."""
        return next(iter(MEASURES[self.task].values()))

    @property
    def events_per_second(self) -> float:
        """The run's rate, without the time spent on kernels."""
        return self.statistics.events / self.seconds if self.seconds > 0 else 0.0

    @property
    def rivals(self) -> list[Difference]:
        """The model against each other candidate."""
        return [difference for difference in self.differences if difference.first == MODEL]

    @property
    def segments(self) -> dict[str, list[SegmentRow]]:
        """For each feature that `--by` names, the rows of its values, worst first."""
        return {name: _segment_rows(self.task, sums) for name, sums in self.statistics.segments.items()}

    def to_json(self) -> dict[str, Any]:
        """The object that `--json` prints. Its keys are public."""
        statistics = self.statistics
        document = {
            "task": self.task,
            "events": statistics.events,
            "predictions": statistics.events,
            "labels": statistics.labels,
            "examples": statistics.learned,
            "open_events": statistics.open_events,
            "dead_letters": self.dead_letters,
            "seconds": self.seconds,
            "compile_seconds": self.compile_seconds,
            "events_per_second": self.events_per_second,
            **self._comparison(),
            "regret": self.regret,
            "hindsight_error": self.hindsight_error,
            "join": statistics.join,
            "model": statistics.model._asdict(),
            "warnings": self.warnings,
        }
        document["label_window_seconds"] = statistics.window_s
        if delays := statistics.learned_delay_s:
            document["learned_delay_seconds"] = {
                f"{quantile:g}": delay_s for quantile, delay_s in delays.items()
            }
        if segments := self.segments:
            document["segments"] = {name: [row._asdict() for row in rows] for name, rows in segments.items()}
        if self.off_policy:
            document["off_policy"] = self.off_policy.to_json()
        if judged := self.judged:
            counts = {"examples": judged.measures[MODEL].examples, "left_out": judged.left_out}
            document["judged"] = counts | judged._comparison()
        return {key: _finite(value) for key, value in document.items()}

    def _comparison(self) -> dict[str, Any]:
        """The model's measures, then every candidate's, then the differences."""
        keys = MEASURES[self.task]
        candidates = {
            name: {key: getattr(measures, key) for key in ("examples", *keys)}
            for name, measures in self.measures.items()
        }
        for name, figures in candidates.items():
            figures.update(self.lists.figures_of(name) if self.lists else {})
        return {
            **{key: value for key, value in candidates[MODEL].items() if key != "examples"},
            "candidates": candidates,
            "differences": [pair._asdict() | {"finding": pair.finding} for pair in self.differences],
            **({"lists": self.lists.to_json()} if self.lists else {}),
        }


def result_of_statistics(
    task: Task,
    statistics: Statistics,
    regret: dict[str, float],
    *,
    seconds: float,
    dead_letters: int = 0,
    hindsight_error: float = 0.0,
) -> BacktestResult:
    """A result without what needs every example: MAE, the exact AUC and the intervals."""
    sums = {MODEL: statistics.loss[MODEL], LINEAR: statistics.loss[LINEAR]}
    sums[CONSTANT] = max(0.0, sums[MODEL] - regret.get(CONSTANT, 0.0))
    measures = {
        name: loss_measures(task, statistics.examples, statistics.weight, total, sums[CONSTANT])
        for name, total in sums.items()
    }
    if task == "classification":
        calibration = ratio(statistics.prediction_sum, statistics.label_sum)
        measures[MODEL] = measures[MODEL]._replace(auc=statistics.recent_auc, calibration=calibration)
    return BacktestResult(
        task, statistics, measures, regret, seconds, dead_letters, hindsight_error, auc_is_recent=True
    )


def loss_measures(task: Task, examples: int, weight: float, loss: float, constant_loss: float) -> Measures:
    """The measures that follow from sums of squared error or log loss."""
    if weight <= 0:
        return Measures(examples)
    if task == "regression":
        return Measures(examples, rmse=math.sqrt(loss / weight))
    return Measures(examples, log_loss=loss / weight, normalised_entropy=ratio(loss, constant_loss))


def ratio(numerator: float, denominator: float) -> float | None:
    """The quotient, or None unless the denominator is positive."""
    return float(numerator / denominator) if denominator > 0 else None


def _segment_rows(task: Task, sums: SegmentSums) -> list[SegmentRow]:
    """Worst first: by how clearly the predictions are too high or too low."""
    rows = []
    for value, totals in sums.since().items():
        weight, loss_sum, prediction_sum, label_sum = totals.tolist()
        if weight <= 0:
            continue
        mean_loss = loss_sum / weight
        predicted = prediction_sum / weight
        observed = label_sum / weight
        if task == "regression":
            loss = math.sqrt(mean_loss)
            variance = mean_loss
            calibration = None
        else:
            loss = mean_loss
            variance = predicted * (1 - predicted)
            calibration = ratio(predicted, observed)
        bias = (predicted - observed) * math.sqrt(weight / variance) if variance > 0 else 0.0
        rows.append(SegmentRow(value, weight, loss, predicted, observed, calibration, bias))
    return sorted(rows, key=lambda row: -abs(row.bias))


def _finite(value: Any) -> Any:
    """Replaces infinity and NaN, which a diverged candidate can give and JSON lacks, by None."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
