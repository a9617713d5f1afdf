"""Scores the items of a list as a request would: all at one moment, and each as if it came first.

An item's own prediction uses the position that it was shown in. Ranked by those, a list would come out in the
order in which it was shown, and that order predicts clicks whatever the items are.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from occfm.features.rows import Rows, concat_rows
from occfm.kernels.arrays import Ints
from occfm.solvers.learner import NO_SNAPSHOT, Operations, Outcome
from occfm_worker.engine.join.arrivals import hashes_of
from occfm_worker.engine.join.plan import Plan
from occfm_worker.engine.positions import placed
from occfm_worker.engine.records import Blobs, Events, ListedEvents


class ListPlan(NamedTuple):
    """A plan that also scores the items of lists in the first place."""

    plan: Plan
    keys: Ints
    """Shape (events,), as in `ListedEvents`."""
    held_operations: Ints
    """Shape (events,): the operation that gives each event's score within its list."""

    def scored(self, events: Events, results: Sequence[Outcome]) -> ListedEvents:
        """The events as items of lists, from each learner's outcome of the plan."""
        assert events.group is not None
        scores = np.column_stack([result.scores[self.held_operations] for result in results])
        return ListedEvents(
            events.group, self.keys, events.position, events.propensity, scores, events.incumbent
        )


def without_lists(events: Events) -> Events:
    """The events as the releases before format 3 saw them, whose steps must be repeated alike."""
    return replace(events, group=None, rest_of_list=None, position=None, position_tag=None)


def with_unshown_first(events: Events, first_place: Rows) -> Events:
    """Gives the first place to the items that have none. The model never learns an item without one."""
    assert events.position_tag is not None
    unshown = np.flatnonzero(~events.is_shown)
    if not len(unshown):
        return events
    filled = placed(events.features.take(unshown), events.position_tag[0], first_place.take(unshown))
    order = np.arange(len(events))
    order[unshown] = len(events) + np.arange(len(unshown))
    return replace(events, features=concat_rows([events.features, filled]).take(order))


def list_keys(group: Blobs) -> Ints:
    """A hash of each name, which is zero only if the name is empty."""
    return np.where(np.diff(group.bounds) > 0, hashes_of(group) | 1, 0)


def plan_lists(plan: Plan, events: Events, first_place: Rows | None, *, with_unshown: bool) -> ListPlan:
    """Adds an operation for each item, before the first event of its list. They change no learner.

    Without positions there is nothing to hold fixed, and an item's own score serves. So it does for an item
    that was not shown, unless `with_unshown`.
    """
    assert events.group is not None
    keys = list_keys(events.group)
    if first_place is None or events.position_tag is None:
        return ListPlan(plan, keys, plan.event_operations)

    _, first_events, list_of_event = np.unique(keys, return_index=True, return_inverse=True)
    first_of_list = first_events[list_of_event]
    items = np.flatnonzero((keys != 0) & (with_unshown | events.is_shown))
    items = items[np.argsort(first_of_list[items], kind="stable")]
    rows = placed(events.features.take(items), events.position_tag[0], first_place.take(first_of_list[items]))

    before = plan.event_operations[first_of_list[items]]
    plan, added = _with_scoring(plan, rows, plan.time_ms[items], before)
    held_operations = plan.event_operations.copy()
    held_operations[items] = added
    return ListPlan(plan, keys, held_operations)


def _with_scoring(plan: Plan, rows: Rows, time_ms: Ints, before: Ints) -> tuple[Plan, Ints]:
    """The plan with these rows scored before these rising operations, and the new operations' numbers."""
    former = np.arange(len(plan.operations.row))
    # Each new operation begins as a copy of the one that it goes before, which scores an event.
    sources = np.insert(former, before, before)
    added = before + np.arange(len(before))
    moved = former + np.searchsorted(before, former, "right")

    operations = Operations._make(column[sources] if len(column) else column for column in plan.operations)
    operations.row[added] = plan.features.size + np.arange(rows.size)
    assert plan.snapshots is not None
    of_operation = plan.snapshots[0].of_operation[sources]
    of_operation[added] = NO_SNAPSHOT
    issues = plan.snapshots[0].issues[sources]
    issues[added] = False
    longer = plan._replace(
        features=concat_rows([plan.features, rows]),
        time_ms=np.append(plan.time_ms, time_ms),
        operations=operations,
        event_operations=moved[plan.event_operations],
        example_operations=moved[plan.example_operations],
        snapshots=[each._replace(of_operation=of_operation, issues=issues) for each in plan.snapshots],
    )
    return longer, added
