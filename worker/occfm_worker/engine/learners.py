"""The learners that take the same operations: the model, the linear baseline and the challengers."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Protocol, runtime_checkable

import numpy as np

from occfm.features.rows import Rows
from occfm.kernels.arrays import Keys
from occfm.solvers.adaptive.solver import Adaptive
from occfm.solvers.learner import Learner, Operations, Options, Outcome, PredictionSnapshots
from occfm.solvers.refit import can_become, refitted
from occfm.solvers.registry import new_learner
from occfm.solvers.saving import learner_of, model_state
from occfm.storage.state import State, nest
from occfm_worker.engine.monitors.comparison import Comparison
from occfm_worker.settings.engine import LINEAR, MODEL, EngineSettings

log = logging.getLogger(__name__)

SampleRows = Callable[[Iterable[str]], Rows]
"""Gives recent events as a learner sees them, from the names of the fields that it ignores."""

SnapshotSources = dict[str, str | None]
"""For each learner after a change, in order: the learner whose prediction snapshots it inherits, if any."""


@runtime_checkable
class Mergeable(Protocol):
    """A learner that can merge with those of other shards."""

    def join_shards(self, shard: int, shards: int) -> None:
        """Tell the learner which of how many shards it runs in."""

    def take_delta(self) -> State:
        """What has been learned since the last call. It holds no view of live memory."""

    def merge(self, peer: int, delta: State, /) -> None:
        """Take in another shard's model delta. Raises ValueError, and changes nothing, if it does not fit."""


class Learners(Mapping[str, Learner]):
    """The learners by name, in the order of their columns of scores, and how each challenger compares.

    The methods that change the learners take `next_event`, the number of the first event after the change.
    """

    def __init__(self, settings: EngineSettings, shard: int, shards: int) -> None:
        self.settings = settings
        self._shard = shard
        self._shards = shards
        self._by_name = {name: self._new(name) for name in (MODEL, LINEAR, *settings.challengers)}
        self.comparisons = {name: Comparison(0) for name in settings.challengers}
        self._baseline_is_in_model = isinstance(self._by_name[MODEL], Adaptive)
        """The default solver has a linear expert that equals the baseline. That gives the baseline's scores,
        until a freeze or a change of the model makes the two differ."""

    def __getitem__(self, name: str) -> Learner:
        return self._by_name[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def __len__(self) -> int:
        return len(self._by_name)

    @property
    def snapshot_bytes(self) -> list[int]:
        """The size of each learner's prediction snapshot."""
        return [learner.snapshot_bytes for learner in self._by_name.values()]

    def run(
        self,
        views: Sequence[Rows],
        operations: Operations,
        snapshots: Sequence[PredictionSnapshots] | None,
        *,
        frozen: bool,
    ) -> list[Outcome]:
        """Let each learner take the operations on its own view of the rows.

        Only the model captures features. While `frozen`, only the baseline learns.
        """
        count = len(operations.row)
        if frozen:
            self._separate_baseline()
            snapshots = None
        outcomes: list[Outcome] = []
        for column, (name, learner) in enumerate(self._by_name.items()):
            if name == LINEAR and self._baseline_is_in_model and outcomes[0].linear is not None:
                outcomes.append(outcomes[0]._replace(scores=outcomes[0].linear))
                continue
            own = operations
            if name != MODEL:
                own = own._replace(capture=np.zeros(count, bool))
            if frozen and name != LINEAR:
                own = own._replace(weight=np.zeros(count))
            outcomes.append(learner.run(views[column], own, snapshots[column] if snapshots else None))
        return outcomes

    def run_model_until(
        self, stop: int, rows: Rows, operations: Operations, snapshots: Sequence[PredictionSnapshots] | None
    ) -> None:
        """Let the model alone take the operations before number `stop`."""
        earlier = Operations._make(column[:stop] for column in operations)
        own = snapshots[0] if snapshots else None
        if own is not None:
            own = own._replace(of_operation=own.of_operation[:stop], issues=own.issues[:stop])
        self._by_name[MODEL].run(rows, earlier, own)

    def ignored_by(self, name: str) -> tuple[str, ...]:
        """The fields that a learner does not see. The baseline sees what the model does, so that the two
        differ by the interactions alone."""
        return self.settings.challengers.get(name, self.settings.model).ignore

    def reconfigure(
        self, settings: EngineSettings, former_sample: SampleRows, sample: SampleRows, next_event: int
    ) -> SnapshotSources:
        """Refit the learners that can go on under new settings, and start the others anew.

        The samples are the same events under the former mapping and under the new one.
        """
        former_settings = self.settings
        former_learners = self._by_name
        formerly_ignored = {name: self.ignored_by(name) for name in former_learners}
        self.settings = settings
        self._by_name = {}
        sources: SnapshotSources = {}
        for name in (MODEL, LINEAR, *settings.challengers):
            options = self._options(name)
            if name in former_learners and can_become(former_learners[name].options, options):
                before = former_sample(formerly_ignored[name])
                after = sample(self.ignored_by(name))
                self._by_name[name] = refitted(former_learners[name], options, before, after)
                sources[name] = name
            else:
                sources[name] = self._start_challenger(name, sample)
        self._renew_comparisons(former_settings, next_event)
        return sources

    def adopt(self, name: str, learner: Learner, sample: SampleRows, next_event: int) -> SnapshotSources:
        """Replace a learner. What its predecessor said of the open events is no evidence about it."""
        if name == MODEL:
            self._separate_baseline()
        rows = sample(self.ignored_by(name))
        self._by_name[name] = self._in_this_shard(refitted(learner, self._options(name), rows, rows))
        self._by_name[name].void_snapshots()
        sources: SnapshotSources = {other: other for other in self._by_name}
        sources[name] = None

        is_warm_start = name == MODEL and next_event == 0
        for challenger, comparison in self.comparisons.items():
            if name in (MODEL, challenger):
                comparison.restart(next_event)
            # Challengers that begin as copies of the model get its warm start too.
            if is_warm_start and self._start_challenger(challenger, sample) == MODEL:
                sources[challenger] = None
        return sources

    def promote(self, name: str, sample: SampleRows, next_event: int) -> SnapshotSources:
        """Swap a challenger with the model, and refit the baseline to the features of the new model."""
        learners = self._by_name
        if not isinstance(learners[name], Adaptive):
            self._separate_baseline()
        before = sample(self.ignored_by(LINEAR))
        self.settings = self.settings.promoted(name)
        after = sample(self.ignored_by(LINEAR))
        learners[MODEL], learners[name] = learners[name], learners[MODEL]
        learners[LINEAR] = refitted(learners[LINEAR], self._options(LINEAR), before, after)
        for comparison in self.comparisons.values():
            comparison.restart(next_event)
        swapped = {MODEL: name, name: MODEL}
        return {other: swapped.get(other, other) for other in learners}

    def forget(self, keys: Keys) -> None:
        """Erase these features from every learner."""
        for learner in self._by_name.values():
            learner.forget(keys)

    def join_shards(self, shard: int, shards: int) -> None:
        """Tell the learners which of how many shards they now run in."""
        self._shard = shard
        self._shards = shards
        for learner in self._by_name.values():
            self._in_this_shard(learner)

    def take_delta(self) -> State:
        """The model's delta, with the challengers' within. They merge too, or the model would always lead."""
        deltas = {name: learner.take_delta() for name, learner in self._mergeable().items()}
        of_model = deltas.pop(MODEL)
        return with_parts(of_model, challengers=nest(**deltas)) if deltas else of_model

    def merge(self, peer: int, delta: State) -> None:
        """Take in what a peer's `take_delta` gave, as far as it fits.

        While workers are restarted one by one, a peer may have other challengers or another rank.
        """
        for name, learner in self._mergeable().items():
            part = delta if name == MODEL else delta.part("challengers").part(name)
            if not part.arrays:
                continue
            try:
                learner.merge(peer, part)
            except ValueError as error:  # It is checked before it is used, so a replay refuses it alike.
                log.error("doing without a model delta of shard %d, for %s: %s", peer, name, error)

    def state(self) -> dict[str, State]:
        """The saved form of all but the model, which a checkpoint keeps in a part of its own."""
        parts = {}
        if not self._baseline_is_in_model:
            parts["baseline"] = model_state(self._by_name[LINEAR])
        challengers = {
            name: nest(model=model_state(self._by_name[name]), comparison=comparison.state())
            for name, comparison in self.comparisons.items()
        }
        parts["challengers"] = nest(**challengers)
        return parts

    def restore(self, model: State, rest: State) -> None:
        """Replace new learners by saved ones. `rest` holds the parts that `state` gave."""
        self._by_name[MODEL] = learner_of(model)
        if "baseline" in rest.values:
            self._baseline_is_in_model = False
        if not self._baseline_is_in_model:
            self._by_name[LINEAR] = learner_of(rest.part("baseline"))
        for name, comparison in self.comparisons.items():
            challenger = rest.part("challengers").part(name)
            self._by_name[name] = learner_of(challenger.part("model"))
            comparison.restore(challenger.part("comparison"))

    def _renew_comparisons(self, former: EngineSettings, next_event: int) -> None:
        """A comparison starts again when either of its two learners has changed."""
        challengers = self.settings.challengers
        self.comparisons = {
            name: self.comparisons.get(name) or Comparison(next_event) for name in challengers
        }
        model_changed = former.model.learning() != self.settings.model.learning()
        for name, challenger in challengers.items():
            was = former.challengers.get(name)
            if model_changed or was is None or was.learning() != challenger.learning():
                self.comparisons[name].restart(next_event)

    def _separate_baseline(self) -> None:
        model = self._by_name[MODEL]
        if self._baseline_is_in_model and isinstance(model, Adaptive):
            self._by_name[LINEAR] = model.linear_expert()
            self._baseline_is_in_model = False

    def _start_challenger(self, name: str, sample: SampleRows) -> str | None:
        """Start it as a copy of the model where that can be. Returns whose snapshots it inherits."""
        model = self._by_name[MODEL]
        options = self._options(name)
        if self.settings.challengers[name].start_from == "scratch" or not can_become(model.options, options):
            self._by_name[name] = self._new(name)
            return None
        before = sample(self.ignored_by(MODEL))
        after = sample(self.ignored_by(name))
        copy = learner_of(model_state(model).copy())
        self._by_name[name] = refitted(copy, options, before, after)
        return MODEL

    def _new(self, name: str) -> Learner:
        return self._in_this_shard(new_learner(self._options(name)))

    def _in_this_shard(self, learner: Learner) -> Learner:
        if isinstance(learner, Mergeable):
            learner.join_shards(self._shard, self._shards)
        return learner

    def _mergeable(self) -> dict[str, Mergeable]:
        return {name: learner for name, learner in self._by_name.items() if isinstance(learner, Mergeable)}

    def _options(self, name: str) -> Options:
        settings = self.settings
        if name == LINEAR:
            return Options(settings.task, solver="linear", max_features=settings.model.max_features)
        return settings.challengers.get(name, settings.model).options(settings.task)


def with_parts(state: State, **parts: State) -> State:
    """A state with others nested in it, beside its own values and arrays."""
    added = nest(**parts)
    return state._replace(values=state.values | added.values, arrays=state.arrays | added.arrays)
