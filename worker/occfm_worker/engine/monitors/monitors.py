"""Shows each step to the monitors that the settings ask for."""

from collections.abc import Mapping

import numpy as np

from occfm.features.rows import rows_in
from occfm.features.signature import Signature
from occfm.kernels.arrays import Floats, Keys
from occfm.solvers.losses import losses, probabilities
from occfm.storage.state import State, nest
from occfm_worker.engine.fields import FieldTree, MappingChange
from occfm_worker.engine.forgotten import without_keys
from occfm_worker.engine.join.plan import Plan
from occfm_worker.engine.monitors.comparison import Comparison
from occfm_worker.engine.monitors.field_names import field_names
from occfm_worker.engine.monitors.guard import Guard
from occfm_worker.engine.monitors.jumps import Alarm
from occfm_worker.engine.monitors.names import FeatureNames
from occfm_worker.engine.monitors.outcomes import Scored
from occfm_worker.engine.monitors.recent import RecentEvents
from occfm_worker.engine.monitors.segments import Segment
from occfm_worker.engine.records import FIRST_CANDIDATE, MODEL, Events, Examples
from occfm_worker.settings.engine import EngineSettings

_RECENT_EVENTS = 4096


class Monitors:
    """An engine's guard and segments, and what it remembers of the events: their fields, the names of
    frequent features, and the latest few."""

    def __init__(self, settings: EngineSettings) -> None:
        self.fields = FieldTree()
        self.recent = RecentEvents(_RECENT_EVENTS)
        """What a learner is refitted on when it loses features."""
        self.names = FeatureNames()
        self.guard = Guard(settings.task == "classification")
        self.segments: dict[str, Segment] = {}
        self.reconfigure(settings)

    def reconfigure(self, settings: EngineSettings) -> None:
        """Go on under other settings. A monitor that they switch off forgets what it knew."""
        self._settings = settings
        self._guard_is_on = settings.guard.action != "off"
        self.segments = {
            name: self.segments.get(name) or Segment(name) for name in sorted(settings.metrics.segments)
        }
        if not settings.explain.names:
            self.names.forget_values()
        if not self._guard_is_on:
            self.guard = Guard(settings.task == "classification")

    def remap(self, mapping: MappingChange) -> None:
        """Forget the features that a new mapping would not give."""
        for sample in (self.recent, self.names.sample):
            features = sample.rows()
            dropped = self.fields.dropped(mapping, features.keys, features.tags)
            sample.replace(features.without(dropped))
        self.guard.expect_other_fields()
        self.guard.expect_other_losses()

    def forget(self, keys: Keys) -> None:
        """Remove these features from the samples of events, and from the names."""
        for sample in (self.recent, self.names.sample):
            sample.replace(without_keys(sample.rows(), keys))
        self.names.forget(keys)

    def see_events(self, events: Events, first_number: int) -> None:
        """Take a step's events, the first of which has this number."""
        if not len(events):
            return
        features = events.features.trimmed()
        self.recent.add(features)
        self.names.note(events, first_number, self._settings.explain.names)
        if self._guard_is_on:
            self.guard.see_events(features, first_number)

    def see_examples(
        self,
        events: Events,
        plan: Plan,
        event_scores: Floats,
        examples: Examples,
        first_number: int,
        comparisons: Mapping[str, Comparison],
    ) -> None:
        """Take a step's examples, the first of which has this number, and update each challenger's
        comparison with them. `event_scores` are the model's, for the step's events."""
        if not (self._guard_is_on or comparisons or self.segments):
            return
        scores = examples.scores
        with np.errstate(all="ignore"):  # A challenger may diverge.
            loss = losses(self._settings.task, scores, examples.label[:, None])
        if self._guard_is_on:
            events_before = np.searchsorted(plan.event_operations, plan.example_operations, "right")
            scored = Scored(event_scores, events_before)
            self.guard.see_examples(scored, examples, loss[:, :FIRST_CANDIDATE], first_number)
        for column, comparison in enumerate(comparisons.values(), FIRST_CANDIDATE):
            # Before the first label neither knows anything, and those zeros would widen the interval.
            is_untrained = (scores[:, MODEL] == 0) & (scores[:, column] == 0)
            numbers = np.where(is_untrained, -1, examples.number)
            comparison.update(numbers, examples.weight, loss[:, MODEL], loss[:, column])
        if self.segments:
            terms = self._segment_terms(examples, loss[:, MODEL])
            for segment in self.segments.values():
                segment.update(events, plan, terms, self._settings.metrics.max_segment_values)

    def unknown_fields(self) -> list[str]:
        """A message for each field that the settings name, and that no event has had so far."""
        settings = self._settings
        named = {"metrics.segments": settings.metrics.segments, "model.ignore": settings.model.ignore}
        for name, challenger in settings.challengers.items():
            named[f"challengers.{name}.ignore"] = tuple(set(challenger.ignore) - set(settings.model.ignore))
        return [
            f"{setting} has {name!r}, but no event so far has a feature of that name"
            for setting, names in named.items()
            for name in sorted(names)
            if not self.fields.knows(name)
        ]

    def alarms(self, signature: Signature) -> list[Alarm]:
        """The guard's alarms, with fields called by their names where those are known."""
        return self.guard.alarms(field_names(signature))

    def state(self) -> State:
        """The saved form of all but the names, which go with the model."""
        # By number, since a feature's name may hold a `/`.
        segments = {str(number): each.state() for number, each in enumerate(self.segments.values())}
        return nest(
            fields=self.fields.state(),
            recent=self.recent.rows().state(),
            sample=self.names.sample.rows().state(),
            guard=self.guard.state(),
            segments=nest(**segments),
        )

    def restore(self, state: State, names: State) -> None:
        """Fill new monitors from saved ones. Format 1 had none, so after it they start empty."""
        if state.version == 1:
            return
        self.names = FeatureNames.restore(names)
        if state.version > 2:  # The model's copy may be shuffled.
            self.names.sample.replace(rows_in(state.part("sample")))
        self.fields.restore(state.part("fields"))
        self.recent.replace(rows_in(state.part("recent")))
        self.guard.restore(state.part("guard"))
        for number, segment in enumerate(self.segments.values()):
            segment.restore(state.part("segments").part(str(number)))

    def _segment_terms(self, examples: Examples, model_loss: Floats) -> Floats:
        """Shape (examples, 4), with the columns of `SEGMENT_SUMS`."""
        predicted = examples.scores[:, MODEL]
        if self._settings.task == "classification":
            predicted = probabilities(predicted)
        weights = examples.weight
        return np.column_stack([weights, weights * model_loss, weights * predicted, weights * examples.label])
