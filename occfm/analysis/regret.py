"""Regret: the loss of the published scores, less a comparator's loss on the same examples."""

import math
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

_WEIGHT, _MODEL_LOSS, _LINEAR_LOSS, _LABEL_MEAN, _LABEL_SPREAD = range(5)


class RegretReport(NamedTuple):
    sums: dict[str, float]
    """By comparator: `constant` (the best one in hindsight), `linear` (an online linear model) and
    `hindsight` (today's model, applied to all the past)."""
    hindsight_error: float
    """The standard error of `hindsight`. Zero while the reservoir holds every example."""


class Regret:
    """Running sums, and a sample of the past. Neither depends on how the stream is cut into batches."""

    def __init__(self, task: Task, capacity: int = RESERVOIR_SIZE) -> None:
        self.task = task
        self._sums = np.zeros(5)
        self._reservoir = Reservoir(capacity, columns=3)

    @property
    def weight(self) -> float:
        return float(self._sums[_WEIGHT])

    @property
    def loss(self) -> dict[str, float]:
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
        if (chances := _chances(captured)).min(initial=1.0) < 1:
            # Multiples of the golden ratio are evenly spread, and depend on the position alone.
            kept = (self._reservoir.seen + chosen) * 0.6180339887498949 % 1 < chances
            numbers[:, 1] *= kept / chances
            rows = captured.take(np.flatnonzero(kept))
            captured = rows._replace(bounds=bounds_of(np.diff(captured.bounds) * kept))
        self._reservoir.add(slots, captured, numbers)

    def report(self, learner: Learner) -> RegretReport:
        review = self.review()
        review.score(learner, review.left)
        return review.report()

    def review(self) -> "Review":
        online = self.loss["model"]
        sums = {"constant": online - self._constant_loss(), "linear": online - self.loss["linear"]}
        return Review(self.task, sums, self._reservoir)

    def state(self) -> State:
        return nest(sums=State({}, {"values": self._sums}), reservoir=self._reservoir.state())

    @classmethod
    def restore(cls, task: Task, state: State) -> Self:
        regret = cls(task)
        regret._sums = array_in(state, "sums/values", np.float64, regret._sums.shape)
        regret._reservoir = Reservoir.restore(state.part("reservoir"))
        return regret

    def _constant_loss(self) -> float:
        if self.task == "regression":
            return float(self._sums[_LABEL_SPREAD])
        rate = float(self._sums[_LABEL_MEAN])
        return -self.weight * sum(p * math.log(p) for p in (rate, 1.0 - rate) if p > 0)


class Review:
    """A report as of one moment, whose sample is scored a part at a time while the stream goes on."""

    def __init__(self, task: Task, sums: dict[str, float], reservoir: Reservoir) -> None:
        self._task, self._sums, self._seen = task, sums, reservoir.seen
        self._rows, numbers = reservoir.sample()
        self._numbers, self._today = numbers.copy(), np.empty(len(numbers))
        self.left = len(numbers)
        """How many rows have no score yet."""

    def score(self, learner: Learner, most: int) -> None:
        start, self.left = len(self._today) - self.left, max(self.left - most, 0)
        if (stop := len(self._today) - self.left) > start:
            self._today[start:stop] = learner.predict(self._rows.slice(start, stop), scaled=True)

    def report(self) -> RegretReport:
        """Once nothing is left."""
        hindsight, error = self._against_hindsight() if len(self._today) else (0.0, 0.0)
        return RegretReport(self._sums | {"hindsight": hindsight}, error)

    def _against_hindsight(self) -> tuple[float, float]:
        held, seen = len(self._today), self._seen
        labels, weights, published = self._numbers.T
        excess = weights * (losses(self._task, published, labels) - losses(self._task, self._today, labels))
        variance = seen / held * float(excess**2 @ (1.0 - _chances(self._rows)))
        if held == seen:
            return float(excess.sum()), math.sqrt(variance)
        variance += seen**2 * excess.var(ddof=1) / held * (1.0 - held / seen)
        return seen * float(excess.mean()), math.sqrt(variance)


def _chances(rows: Rows) -> Floats:
    """That each row is kept."""
    widths = np.maximum(np.diff(rows.bounds), _WIDEST_ROW)
    chances: Floats = _WIDEST_ROW / widths * np.clip(_VERY_WIDE_ROW / widths, 1 / 4, 1)
    return chances


@kernel
def _accumulate(
    sums: Floats, logistic: bool, labels: Floats, weights: Floats, published: Floats, linear: Floats
) -> None:
    """One example at a time, since numpy's pairwise sums would round differently for different batches."""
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
