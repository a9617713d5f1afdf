"""Regret: the loss of the published scores, less a comparator's loss on the same examples."""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from occfm.analysis.reservoir import Reservoir
from occfm.features.rows import Rows, bounds_of
from occfm.kernels.arrays import Bools, Floats
from occfm.kernels.jit import kernel
from occfm.solvers.learner import Learner, Task
from occfm.solvers.losses import loss_of, losses
from occfm.storage.checked import array_in
from occfm.storage.state import State, nest

RESERVOIR_SIZE = 16_384
_WIDEST_ROW = 256
"""Wider rows are kept only by chance and weighted up, so that the sample's memory does not grow with them."""
_VERY_WIDE_ROW = 1024
"""Beyond this their chance falls by up to four times more. Packing the sample takes thrice its memory."""
_GOLDEN_RATIO = 0.6180339887498949
"""The fractional parts of its multiples are evenly spread, and stand in for random draws."""

_WEIGHT, _MODEL_LOSS, _LINEAR_LOSS, _LABEL_MEAN, _LABEL_SPREAD = range(5)
"""The running sums. The last is of the labels' weighted squared deviations from their mean."""


class RegretReport(NamedTuple):
    """The total regret against each comparator."""

    sums: dict[str, float]
    """By comparator: `constant` (the best one in hindsight), `linear` (an online linear model) and
    `hindsight` (today's model, applied to all the past)."""
    hindsight_error: float
    """The standard error of `hindsight`. Zero while the reservoir holds every example."""


class Regret:
    """Tracks regret with running sums and a sample of the past.

    Neither depends on how the stream is cut into batches.
    """

    def __init__(self, task: Task, capacity: int = RESERVOIR_SIZE) -> None:
        self.task = task
        self._sums = np.zeros(5)
        self._reservoir = Reservoir(capacity, columns=3)  # The label, the weight and the published score.

    @property
    def weight(self) -> float:
        """The total weight of the examples so far."""
        return float(self._sums[_WEIGHT])

    @property
    def loss(self) -> dict[str, float]:
        """The total loss of the model and of the linear baseline."""
        return {"model": float(self._sums[_MODEL_LOSS]), "linear": float(self._sums[_LINEAR_LOSS])}

    def wanted(self, count: int) -> Bools:
        """Which of the next `count` examples `update` will need the features of."""
        return self._reservoir.slots(count) >= 0

    def update(
        self, labels: Floats, weights: Floats, published: Floats, linear: Floats, captured: Rows
    ) -> None:
        """Count examples, given both models' published scores and the scaled rows of the `wanted` ones."""
        if not len(labels) == len(weights) == len(published) == len(linear):
            raise ValueError("each example needs a label, a weight and two scores")
        slots = self._reservoir.slots(len(labels))
        chosen = np.flatnonzero(slots >= 0)
        if len(chosen) != captured.size:
            raise ValueError(f"{len(chosen)} rows were wanted, but {captured.size} were captured")
        _accumulate(self._sums, self.task == "classification", labels, weights, published, linear)
        numbers = np.column_stack([labels[chosen], weights[chosen], published[chosen]])
        chances = _chances(captured)
        if chances.min(initial=1.0) < 1:
            # A wide row that is not kept stays in the sample, with no features and no weight.
            kept = (self._reservoir.seen + chosen) * _GOLDEN_RATIO % 1 < chances
            numbers[:, 1] *= np.where(kept, 1 / chances, 0.0)
            widths = np.where(kept, np.diff(captured.bounds), 0)
            captured = captured.take(np.flatnonzero(kept))._replace(bounds=bounds_of(widths))
        self._reservoir.add(slots, captured, numbers)

    def edit_sample(self, edited: Callable[[Rows], Rows]) -> None:
        """Change the features of the sampled examples, as forgetting some does."""
        self._reservoir.edit(edited)

    def report(self, learner: Learner) -> RegretReport:
        """The regret so far. It scores the whole sample with the learner, in one go."""
        review = self.review()
        review.score(learner, review.left)
        return review.report()

    def review(self) -> "Review":
        """Begin a report on the regret so far, which can be worked out a part at a time."""
        online = self.loss["model"]
        sums = {"constant": online - self.constant_loss, "linear": online - self.loss["linear"]}
        return Review(self.task, sums, self._reservoir)

    def state(self) -> State:
        """What `restore` takes."""
        return nest(sums=State({}, {"values": self._sums}), reservoir=self._reservoir.state())

    @classmethod
    def restore(cls, task: Task, state: State) -> Self:
        """Go on from a `state()`. Raises `CorruptFile` if it is unsound."""
        regret = cls(task)
        regret._sums = array_in(state, "sums/values", np.float64, regret._sums.shape)
        regret._reservoir = Reservoir.restore(state.part("reservoir"))
        return regret

    @property
    def constant_loss(self) -> float:
        """The total loss of the best constant in hindsight."""
        if self.task == "regression":
            return float(self._sums[_LABEL_SPREAD])
        rate = float(self._sums[_LABEL_MEAN])
        return -self.weight * sum(p * math.log(p) for p in (rate, 1.0 - rate) if p > 0)


class Review:
    """A report as of one moment, whose sample is scored a part at a time while the stream goes on."""

    def __init__(self, task: Task, sums: dict[str, float], reservoir: Reservoir) -> None:
        self._task = task
        self._sums = sums
        self._seen = reservoir.seen
        self._rows, numbers = reservoir.sample()
        self._numbers = numbers.copy()
        self._todays_scores = np.empty(len(numbers))
        self.left = len(numbers)
        """How many rows have no score yet."""

    def score(self, learner: Learner, most: int) -> None:
        """Score up to `most` more rows of the sample with today's model."""
        count = min(most, self.left)
        start = len(self._todays_scores) - self.left
        stop = start + count
        self.left -= count
        if count > 0:
            self._todays_scores[start:stop] = learner.predict(self._rows.slice(start, stop), scaled=True)

    def report(self) -> RegretReport:
        """The finished report. Call it once `left` is zero."""
        hindsight, error = self._against_hindsight() if len(self._todays_scores) else (0.0, 0.0)
        return RegretReport(self._sums | {"hindsight": hindsight}, error)

    def _against_hindsight(self) -> tuple[float, float]:
        """The estimate of the regret against today's model, and its standard error."""
        held, seen = len(self._todays_scores), self._seen
        labels, weights, published = self._numbers.T
        online = losses(self._task, published, labels)
        excess = weights * (online - losses(self._task, self._todays_scores, labels))
        # The variance has a part from dropping wide rows, and a part from sampling the stream.
        variance = seen / held * float(excess**2 @ (1.0 - _chances(self._rows)))
        if held == seen:
            return float(excess.sum()), math.sqrt(variance)
        variance += seen**2 * excess.var(ddof=1) / held * (1.0 - held / seen)
        return seen * float(excess.mean()), math.sqrt(variance)


def _chances(rows: Rows) -> Floats:
    """The probability that each row is kept, which is 1 unless it is wide."""
    widths = np.maximum(np.diff(rows.bounds), _WIDEST_ROW)
    chances: Floats = _WIDEST_ROW / widths * np.clip(_VERY_WIDE_ROW / widths, 1 / 4, 1)
    return chances


@kernel
def _accumulate(
    sums: Floats, logistic: bool, labels: Floats, weights: Floats, published: Floats, linear: Floats
) -> None:
    """Add to the sums one example at a time. numpy's pairwise sums would depend on the batches."""
    for example in range(len(labels)):
        label, weight = labels[example], weights[example]
        if weight == 0:
            continue
        before = sums[_WEIGHT]
        sums[_WEIGHT] += weight
        sums[_MODEL_LOSS] += weight * loss_of(logistic, published[example], label)
        sums[_LINEAR_LOSS] += weight * loss_of(logistic, linear[example], label)
        # West's recurrence: Σy² − (Σy)²/n would cancel when labels lie far from zero.
        deviation = label - sums[_LABEL_MEAN]
        step = deviation * (weight / sums[_WEIGHT])
        sums[_LABEL_MEAN] += step
        sums[_LABEL_SPREAD] += before * deviation * step
