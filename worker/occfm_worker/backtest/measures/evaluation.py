"""Measures every candidate on the examples of a run, and compares each pair."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from occfm.kernels.arrays import Bools, Floats, Ints
from occfm.solvers.learner import Task
from occfm_worker.backtest.measures.auc import ExactAuc
from occfm_worker.backtest.measures.bootstrap import interval, resampled_means
from occfm_worker.backtest.measures.judged import JudgedEvents
from occfm_worker.backtest.measures.list_log import ListLog, LoggedLists
from occfm_worker.backtest.measures.sums import StreamSums
from occfm_worker.backtest.measures.within_lists import measure_lists
from occfm_worker.backtest.result import (
    CONSTANT,
    INCUMBENT,
    Difference,
    ListResult,
    Measures,
    loss_measures,
    ratio,
)
from occfm_worker.engine.records import Examples, StepOutput
from occfm_worker.engine.statistics import Statistics

_PROBABILITY_MARGIN = 1e-15
"""How near a logged probability may come to 0 or 1, where log loss is infinite."""
_TINY = np.finfo(float).tiny


class PairedComparison:
    """Candidates that scored the same examples, and after them the best constant for those examples."""

    def __init__(self, task: Task, names: Sequence[str]) -> None:
        self.task = task
        self.names = [*names, CONSTANT]
        self.sums = StreamSums(task, len(names))

    def losses(self) -> Floats:
        """Sums of weighted loss along the stream, in the shape (buckets, names)."""
        buckets = self.sums.buckets
        mean_label = buckets.label.sum() / max(buckets.weight.sum(), _TINY)
        constant = constant_loss(self.task, mean_label, buckets.weight, buckets.label, buckets.square)
        return np.column_stack([buckets.loss, constant])

    def measures(self, name: str, auc: float | None) -> Measures:
        """One candidate's measures. The AUC does not follow from sums, so it is passed in."""
        column = self.names.index(name)
        buckets = self.sums.buckets
        weight = float(buckets.weight.sum())
        losses = self.losses().sum(axis=0).tolist()
        measures = loss_measures(self.task, self.sums.examples, weight, losses[column], losses[-1])
        if name == CONSTANT:
            return measures
        if self.task == "regression":
            return measures._replace(mae=ratio(buckets.absolute_error[:, column].sum(), weight))
        _, predicted, observed = self.sums.histogram(column).sum(axis=0)
        return measures._replace(auc=auc, calibration=ratio(predicted, observed))

    def differences(self) -> list[Difference]:
        """The difference in loss for every pair of candidates, with its interval."""
        weights = self.sums.buckets.weight
        if weights.sum() <= 0:
            return []
        losses = self.losses()
        means = reported_loss(self.task, losses.sum(axis=0) / weights.sum())
        resampled = resampled_means(self.sums.examples, weights, losses)
        if resampled is not None:
            resampled = reported_loss(self.task, resampled)
        pairs = []
        for first, second in itertools.combinations(range(len(self.names)), 2):
            gap = float(means[first] - means[second])
            bounds = None if resampled is None else interval(resampled[:, first] - resampled[:, second])
            relative = ratio(gap, means[second])
            pairs.append(Difference(self.names[first], self.names[second], gap, bounds, relative))
        return pairs


class Evaluation:
    """The measures and differences of the learners in `names`, the incumbent and the best constant.

    The incumbent may have no score for some examples, so it meets the others in a comparison of its own.
    """

    def __init__(self, task: Task, names: Sequence[str]) -> None:
        self.task = task
        self.names = list(names)
        self.overall = PairedComparison(task, names)
        """On all examples. Their positions are their events' times."""
        self.with_incumbent = PairedComparison(task, [*names, INCUMBENT])
        """On those that the incumbent scored. Their positions are their places among all examples."""
        self._auc = ExactAuc()
        self._incumbent_auc = ExactAuc()

    @property
    def examples(self) -> int:
        """How many examples have been added."""
        return self.overall.sums.examples

    def add(self, examples: Examples, shared_with: "Evaluation | None" = None) -> None:
        """Adds examples. If `shared_with` has just been given the same ones, their scores are kept once."""
        labels, weights, scores = examples.label, examples.weight, examples.scores
        examples_before = self.examples
        self.overall.sums.add(labels, weights, scores, examples.time_ms)
        if self.task == "classification":
            self._auc.add(labels, weights, scores, shared_with._auc if shared_with else None)
        logged = np.flatnonzero(~np.isnan(examples.incumbent))
        if len(logged):
            self._add_incumbent(_take(examples, logged), examples_before + logged)

    def measures(self) -> dict[str, Measures]:
        """Each candidate's measures, by name: the learners, the incumbent if any, then the constant."""
        measures = {
            name: self.overall.measures(name, self._auc.of(column)) for column, name in enumerate(self.names)
        }
        if self.with_incumbent.sums.examples:
            measures[INCUMBENT] = self.with_incumbent.measures(INCUMBENT, self._incumbent_auc.of(0))
        measures[CONSTANT] = self.overall.measures(CONSTANT, None)
        return measures

    def differences(self) -> list[Difference]:
        """Every pair of candidates on the examples that both scored, with the model's pairs first."""
        pairs = self.overall.differences()
        pairs += [
            pair for pair in self.with_incumbent.differences() if INCUMBENT in (pair.first, pair.second)
        ]
        place_of = self.with_incumbent.names.index
        return sorted(pairs, key=lambda pair: (place_of(pair.first), place_of(pair.second)))

    def _add_incumbent(self, examples: Examples, positions: Ints) -> None:
        incumbent_scores = examples.incumbent
        if self.task == "classification":
            self._incumbent_auc.add(examples.label, examples.weight, examples.incumbent[:, None])
            probabilities = examples.incumbent.clip(_PROBABILITY_MARGIN, 1 - _PROBABILITY_MARGIN)
            incumbent_scores = np.log(probabilities) - np.log1p(-probabilities)
        scores = np.column_stack([examples.scores, incumbent_scores])
        self.with_incumbent.sums.add(examples.label, examples.weight, scores, positions)


class Evaluations:
    """A run's two evaluations. `before` are the engine's statistics from before the run's first step."""

    def __init__(self, task: Task, names: Sequence[str], before: Statistics) -> None:
        self.every = Evaluation(task, names)
        self.judged = Evaluation(task, names)
        """Only of the predictions that were made after the first label was learned."""
        self._judged_events = JudgedEvents(before)
        self._list_log = ListLog(task, names, before.events)

    @functools.cached_property
    def lists(self) -> LoggedLists | None:
        """After the last step: the lists that began after the first label was learned, if there are lists."""
        return self._list_log.lists(self._judged_events.first_judged)

    def within_lists(self, *, are_named: bool) -> tuple[ListResult | None, ListResult | None]:
        """After the last step: the measures over all lists, and over those that are judged."""
        every, judged = self._list_log.lists(0), self.lists
        if every is None or judged is None:
            return None, None
        return measure_lists(every, is_ranked=are_named), measure_lists(judged, is_ranked=are_named)

    def add(self, output: StepOutput) -> None:
        """Adds the examples of the next step."""
        examples = output.examples
        self.every.add(examples)
        self._list_log.add(output)
        is_judged = self._judged_events.step(output.before_learning, examples.number, examples.weight)
        if is_judged.all():
            self.judged.add(examples, shared_with=self.every)
        else:
            self.judged.add(_take(examples, is_judged))


def constant_loss(task: Task, mean: Floats | float, weight: Floats, label: Floats, square: Floats) -> Floats:
    """The loss of always predicting `mean`, from arrays of Σw, Σwy and Σwy² that have one shape."""
    if task == "regression":
        return np.maximum(square - 2 * mean * label + mean * mean * weight, 0.0)
    log_positive = np.log(np.maximum(mean, _TINY))
    log_negative = np.log(np.maximum(1 - mean, _TINY))
    return np.maximum(-label * log_positive - (weight - label) * log_negative, 0.0)


def reported_loss(task: Task, mean_loss: Floats) -> Floats:
    """Mean losses as they are shown: squared error as RMSE, and log loss as it is."""
    return np.sqrt(mean_loss) if task == "regression" else mean_loss


def _take(examples: Examples, chosen: Bools | Ints) -> Examples:
    """Drops the captured features, which no measure needs."""
    return Examples._make(column[chosen] if isinstance(column, np.ndarray) else None for column in examples)
