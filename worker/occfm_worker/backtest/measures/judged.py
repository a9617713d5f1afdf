"""Which predictions are judged: those that were made after the first label was learned."""

import numpy as np

from occfm.kernels.arrays import Bools, Floats, Ints
from occfm_worker.engine.join.plan import Plan
from occfm_worker.engine.monitors.segments import Segment
from occfm_worker.engine.records import Events
from occfm_worker.engine.statistics import Statistics


class JudgedEvents:
    """Follows a run's steps, to tell blind guesses from the rest. `before` is from before the first step."""

    def __init__(self, before: Statistics) -> None:
        self._has_learned = before.examples > 0
        self.first_judged = 0 if self._has_learned else before.events
        """The number of the first event that is judged. It grows until the engine has learned."""

    def step(self, before_learning: int, numbers: Ints, weights: Floats) -> Bools:
        """Whether each of the next step's examples is judged, given its event's number and its weight.

        `before_learning` counts the step's predictions before its first example was learned.
        """
        if not self._has_learned:
            self.first_judged += before_learning
            self._has_learned = bool(weights.any())
        return numbers >= self.first_judged


class JudgedSegment(Segment):
    """A segment's sums over the judged examples alone."""

    def __init__(self, feature: str, before: Statistics) -> None:
        super().__init__(feature)
        self._judged = JudgedEvents(before)

    def update(self, events: Events, plan: Plan, terms: Floats, most: int) -> None:
        is_judged = self._judged.step(
            plan.events_before_learning(), plan.outcomes.number, plan.outcomes.weight
        )
        super().update(events, plan, np.where(is_judged[:, None], terms, 0.0), most)
