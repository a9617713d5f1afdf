"""Has the learners carry out a step's plan, and sorts out what they return."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from occfm.features.example import key_order
from occfm.features.rows import Rows
from occfm.kernels.arrays import Bools, Floats, Ints
from occfm_worker.engine.fields import FieldTree
from occfm_worker.engine.join.plan import Plan
from occfm_worker.engine.learners import Learners
from occfm_worker.engine.lists import ListPlan
from occfm_worker.engine.records import MODEL, Events, ListedEvents

INCUMBENT = -1
"""The join keeps the incumbent's score in a column after those of the learners."""


class EventReached(Exception):
    """Raised by the step that meets the event `Engine.stop_at`, with that event's features and their names.

    The model is then as it was when it scored the event. The rest of the engine is unusable.
    """

    def __init__(self, row: Rows, names: dict[int, str]) -> None:
        self.row = row
        self.names = names


class Scored(NamedTuple):
    """What the learners made of a plan."""

    scores: Floats
    """Shape (events, learners + 1), with the incumbent's last."""
    warming_up: Bools
    """Shape (events,): whether the model had learned from fewer than `model.min_labels` examples."""
    example_rows: Rows | None
    """Every example's features as the model scaled them, if the engine captures those."""
    regret_rows: Rows
    """The same, for the examples that the estimate of regret samples."""
    lists: ListedEvents | None


class Execution:
    """Runs plans, given their `rows` less what is forgotten. With `capture`, it keeps every example's."""

    def __init__(self, learners: Learners, fields: FieldTree, *, capture: bool) -> None:
        self._learners = learners
        self._fields = fields
        self._capture = capture
        self._least_examples = 0
        """The model has learned from at least this many, so once they are enough it is not asked again."""

    def note_other_learners(self) -> None:
        """Call whenever the model may have been replaced."""
        self._least_examples = 0

    def run(
        self,
        events: Events,
        plan: Plan,
        rows: Rows,
        listed: ListPlan | None,
        is_for_regret: Bools,
        *,
        frozen: bool,
    ) -> Scored:
        """Score and learn. `is_for_regret` says which of the plan's examples the regret samples."""
        plan.operations.capture[plan.example_operations] = is_for_regret | self._capture
        warming_up = self._warming_up(plan, frozen=frozen)
        results = self._learners.run(self._views(rows), plan.operations, plan.snapshots, frozen=frozen)

        scores = np.empty((len(events), len(results) + 1))
        for column, result in enumerate(results):
            scores[:, column] = result.scores[plan.event_operations]
        scores[:, INCUMBENT] = events.incumbent
        lists = listed.scored(events, results) if listed else None
        captured = results[MODEL].captured
        if self._capture:
            return Scored(scores, warming_up, captured, captured.take(np.flatnonzero(is_for_regret)), lists)
        return Scored(scores, warming_up, None, captured, lists)

    def stop_if_reached(
        self, event_id: bytes, events: Events, plan: Plan, rows: Rows, *, frozen: bool
    ) -> None:
        """If one of the events has this id, run the model up to it, and raise `EventReached`."""
        ids = events.ids.tolist()
        if event_id not in ids:
            return
        row = ids.index(event_id)
        seen = self._views(rows)[MODEL]
        if not frozen:
            self._learners.run_model_until(plan.event_operations[row], seen, plan.operations, plan.snapshots)
        raise EventReached(seen.slice(row, row + 1), events.feature_names(row))

    def _views(self, features: Rows) -> list[Rows]:
        """The rows as each learner sees them. Learners that ignore the same fields share one copy."""
        ignored = [self._learners.ignored_by(name) for name in self._learners]
        views = {fields: self._fields.hide(fields, features) for fields in set(ignored)}
        return [views[fields] for fields in ignored]

    def _warming_up(self, plan: Plan, *, frozen: bool) -> Bools:
        """It must be asked before the model carries out the plan."""
        needed = self._learners.settings.model.min_labels
        if self._least_examples < needed:
            self._least_examples = self._learners["model"].summary().examples
        missing = needed - self._least_examples
        if missing <= 0 or frozen:
            return np.full(len(plan.event_operations), missing > 0)
        learns = plan.operations.weight > 0
        learned_before: Ints = np.cumsum(learns) - learns
        return learned_before[plan.event_operations] < missing


def in_key_order(events: Events) -> Events:
    """The events with each one's features sorted by key.

    That spares every learner from sorting them, and keeps the state the same whichever path has decoded them.
    """
    order = key_order(events.features)
    if order is None:
        return events
    bounds, keys, values, tags = events.features
    rows = Rows(bounds - bounds[0], keys.take(order), values.take(order), tags.take(order))
    return replace(events, features=rows)
