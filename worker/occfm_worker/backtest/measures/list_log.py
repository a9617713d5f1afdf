"""Collects the items of a run's lists, and the outcomes that come for them later."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from occfm.kernels.arrays import Bools, Floats, Ints
from occfm.solvers.learner import Task
from occfm.solvers.losses import probabilities
from occfm_worker.backtest.result import INCUMBENT
from occfm_worker.engine.positions import UNNUMBERED
from occfm_worker.engine.records import StepOutput


class LoggedLists(NamedTuple):
    """Whole lists with all their candidates, in the order in which they began.

    List i has the items `bounds[i]` to `bounds[i + 1] - 1`. The other arrays have a row for each item.
    """

    names: list[str]
    """The columns of `scores`: the learners, and then the incumbent if it has scored any item."""
    bounds: Ints
    position: Floats
    """As in `Events`: NaN if the item was not shown, and infinite if its place has no number."""
    propensity: Floats
    label: Floats
    """NaN if the item was not shown, or its outcome never became known."""
    weight: Floats
    """Zero where there is no label."""
    scores: Floats
    """Shape (items, names): probabilities or estimates, each with the item in the first place."""

    @property
    def shown(self) -> Bools:
        """Whether each item was shown."""
        return ~np.isnan(self.position)

    @property
    def has_position(self) -> bool:
        """Whether any item is known to have had a numbered place."""
        return bool(np.isfinite(self.position).any())

    @property
    def has_propensity(self) -> bool:
        """Whether any item has a propensity."""
        return not np.isnan(self.propensity).all()

    def list_of_items(self) -> Ints:
        """The number of each item's list."""
        return np.arange(len(self.bounds) - 1).repeat(np.diff(self.bounds))


class _Items(NamedTuple):
    number: Ints
    key: Ints
    position: Floats
    propensity: Floats
    scores: Floats


class ListLog:
    """Keeps about 60 bytes an item, and 8 more for each learner. `first_number` is the first event's."""

    def __init__(self, task: Task, names: Sequence[str], first_number: int) -> None:
        self._task = task
        self._names = list(names)
        self._next_number = first_number
        self._items: list[_Items] = []
        self._outcomes: list[tuple[Ints, Floats, Floats]] = []

    def add(self, output: StepOutput) -> None:
        """Takes the events and the examples of the next step."""
        events, examples = output.lists, output.examples
        count = len(output.predictions)
        if events is not None:
            scores = probabilities(events.scores) if self._task == "classification" else events.scores
            items = _Items(
                number=self._next_number + np.arange(count),
                key=events.keys,
                position=np.full(count, UNNUMBERED) if events.position is None else events.position,
                propensity=np.full(count, np.nan) if events.propensity is None else events.propensity,
                scores=np.column_stack([scores, events.incumbent]),
            )
            self._items.append(_Items._make(column[events.keys != 0] for column in items))
        if self._items:
            self._outcomes.append((examples.number, examples.label, examples.weight))
        self._next_number += count

    def lists(self, first_judged: int) -> LoggedLists | None:
        """The lists that began with the event of this number or later. None if the events had no lists."""
        if not self._items:
            return None
        items = _Items._make(map(np.concatenate, zip(*self._items, strict=True)))
        self._items = [items]
        label, weight = self._outcomes_of(items.number)

        _, first_items, list_of_item = np.unique(items.key, return_index=True, return_inverse=True)
        began_with = items.number[first_items][list_of_item]
        judged = np.flatnonzero(began_with >= first_judged)
        order = judged[np.argsort(began_with[judged], kind="stable")]
        bounds = np.append(np.flatnonzero(np.diff(began_with[order], prepend=-1)), len(order))

        has_incumbent = not np.isnan(items.scores[:, -1]).all()
        names = [*self._names, INCUMBENT] if has_incumbent else self._names
        columns = (items.position, items.propensity, label, weight, items.scores[:, : len(names)])
        return LoggedLists(names, bounds, *(column[order] for column in columns))

    def _outcomes_of(self, numbers: Ints) -> tuple[Floats, Floats]:
        """The label and the weight of each of these rising numbers of events."""
        labels = np.full(len(numbers), np.nan)
        weights = np.zeros(len(numbers))
        for known, label, weight in self._outcomes if len(numbers) else ():
            rows = np.minimum(np.searchsorted(numbers, known), len(numbers) - 1)
            is_listed = numbers[rows] == known
            labels[rows[is_listed]] = label[is_listed]
            weights[rows[is_listed]] = weight[is_listed]
        return labels, weights
