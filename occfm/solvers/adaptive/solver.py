"""The `adaptive` solver as a `Learner`. It drives the compiled loop, and runs maintenance when due."""

from dataclasses import asdict
from typing import Self

import numpy as np

from occfm.features.example import captured_for, example_for
from occfm.features.keys import FIRST_GIVEN, HISTORY_KEY
from occfm.features.rows import Rows
from occfm.features.table import UNSEEN
from occfm.kernels.arrays import Floats, Keys
from occfm.kernels.lanes import LANES
from occfm.solvers.adaptive.bins import BINS_OF_A_NUMBER, MOST_BINNED
from occfm.solvers.adaptive.blend import forget_open_events
from occfm.solvers.adaptive.ensemble import Ensemble
from occfm.solvers.adaptive.loop import (
    FINISHED,
    NEEDS_ROOM,
    NEEDS_ROOM_FOR_HISTORY,
    Workspace,
    run_operations,
)
from occfm.solvers.adaptive.maintenance import Schedule, maintain
from occfm.solvers.adaptive.merging import ShardRole, join, make_delta, merge_delta
from occfm.solvers.adaptive.migrations import upgraded_model
from occfm.solvers.adaptive.model import scratch_for
from occfm.solvers.adaptive.publishing import norm_bound, publish
from occfm.solvers.adaptive.reshaping import expert_forms, shift_experts, with_rank
from occfm.solvers.adaptive.restoring import restore_ensemble
from occfm.solvers.adaptive.snapshot import CLOSED, SNAPSHOT
from occfm.solvers.adaptive.uncertainty import curvatures_of, field_variances, score_variances
from occfm.solvers.baselines.linear import Linear
from occfm.solvers.checks import check_operations, check_rows, check_snapshots
from occfm.solvers.factors import radius_that_holds, select, with_linear_feature
from occfm.solvers.learner import (
    Factors,
    Operations,
    Options,
    Outcome,
    PredictionSnapshots,
    Summary,
    no_snapshots,
)
from occfm.storage.state import State, nest

DEFAULT_RANK = 16

_MOST_BINS = BINS_OF_A_NUMBER * MOST_BINNED


def _rank_of(options: Options) -> int:
    return DEFAULT_RANK if options.rank is None else options.rank


class Adaptive:
    """Conditional gradient with local refinement, for eight members whose weighted sum is one CCFM.

    Linear steps add rank-one atoms, and each example refines the entries that it touches. That refinement is
    not convex, so the only bound is the hedge's: against the linear model and the running constant.
    `Learner` and `Refittable` describe most of the methods.
    """

    snapshot_bytes = SNAPSHOT.itemsize

    def __init__(self, options: Options, ensemble: Ensemble | None = None) -> None:
        self.options = options
        logistic = options.task == "classification"
        self.ensemble = ensemble or Ensemble(logistic, _rank_of(options), options.max_features)
        self.schedule = Schedule()
        self._role = ShardRole()
        forms = self.ensemble.model.forms
        forms["radius_is_fixed"] = options.radius != "auto"
        if options.radius != "auto":
            forms["radius"] = options.radius
        self._publish()

    def run(
        self, rows: Rows, operations: Operations, snapshots: PredictionSnapshots | None = None
    ) -> Outcome:
        check_operations(self.options.task, rows, operations)
        if snapshots is not None:
            check_snapshots(operations, snapshots, self.snapshot_bytes)
        return self._run(rows, operations, snapshots, prescaled=False)

    def void_snapshots(self) -> None:
        forget_open_events(self.ensemble.model.blend)

    def predict(self, rows: Rows, *, scaled: bool = False) -> Floats:
        return self._score(rows, prescaled=scaled, capture=False).scores

    def scale(self, rows: Rows) -> Rows:
        return self._score(rows, prescaled=False, capture=True).captured

    def has_feature(self, key: int) -> bool:
        return self.ensemble.table.has(key)

    def forget(self, keys: Keys) -> None:
        self.ensemble.forget(keys)
        self._publish()

    def factors(self, among: Keys | None = None) -> Factors:
        table = self.ensemble.table
        if among is None:
            return self._with_history(self.ensemble.factors(slice(table.count)))
        rows = table.rows_of(np.unique(among))
        return select(self._with_history(self.ensemble.factors(rows[rows != UNSEEN])), among)

    def variances(self, rows: Rows) -> Floats:
        """The variance of each row's score, from the weights of its own features."""
        check_rows(rows)
        model = self.ensemble.model
        return score_variances(field_variances(model), self.ensemble.table.index, curvatures_of(model), rows)

    def summary(self) -> Summary:
        table, model = self.ensemble.table, self.ensemble.model
        rank = int(np.count_nonzero(model.signs * model.forms["published"][:LANES], axis=0).max())
        norm, radius = self._norm_and_radius()
        return Summary(self.ensemble.examples, table.count, table.evictions, rank, norm, radius)

    def state(self) -> State:
        values, arrays, _ = self.ensemble.state()
        return State(values | {"schedule": asdict(self.schedule), "shard": asdict(self._role)}, arrays)

    @classmethod
    def restore(cls, options: Options, state: State) -> Self:
        """A changed `radius`, `rank` or `max_features` takes effect at once."""
        logistic = options.task == "classification"
        state = upgraded_model(state, logistic)
        ensemble = restore_ensemble(logistic, options.max_features, state)
        learner = cls(options, with_rank(ensemble, _rank_of(options)))
        learner.schedule = Schedule.restore(state.part("schedule"))
        learner._role = ShardRole.restore(state.part("shard"))
        return learner

    def linear_expert(self) -> Linear:
        """A copy of the linear expert, as a learner that goes on alone."""
        table = self.ensemble.table.state()
        is_not_bin = table.arrays["keys"] >= FIRST_GIVEN
        arrays = {name: table.arrays[name][is_not_bin] for name in ("keys", "used", "scales")}
        arrays["columns/weights"] = table.arrays["columns/linear"][is_not_bin]
        linear = self.ensemble.model.linear
        own = State({}, {"bias": linear.bias, "targets": linear.targets}).copy()
        options = Options(self.options.task, "linear", max_features=self.options.max_features)
        return Linear.restore(options, nest(table=State(table.values, arrays), solver=own))

    def expert_scores(self, rows: Rows) -> Floats:
        """The experts are the members, and then the linear expert."""
        scaled = self.scale(rows)
        columns = []
        self.ensemble.model.forms["has_floor"] = False
        self.ensemble.model.forms["of_history"] = 0.0
        for form in expert_forms(self.ensemble):
            self.ensemble.model.forms["published"] = form
            columns.append(self.predict(scaled, scaled=True))
        self._publish()
        return np.column_stack(columns)

    def shift(self, biases: Floats, keys: Keys, weights: Floats) -> None:
        shift_experts(self.ensemble, biases, keys, weights)
        self._publish()

    def join_shards(self, shard: int, shards: int) -> None:
        """Become one of several models that merge. What this one has learned so far counts as common."""
        self._role = join(self.ensemble, shard, shards)

    def take_delta(self) -> State:
        """A model delta: what this shard has learned from its own examples since its last one."""
        return make_delta(self.ensemble, self._role)

    def merge(self, peer: int, delta: State) -> None:
        """Merge a peer's model delta. Each peer's must come in order and at most once, but may come late."""
        merge_delta(self.ensemble, self._role, peer, delta)
        self._publish()

    def _with_history(self, factors: Factors) -> Factors:
        weight = float(self.ensemble.model.forms["of_history"])
        return with_linear_feature(factors, HISTORY_KEY, weight) if weight else factors

    def _norm_and_radius(self) -> tuple[float, float]:
        """An automatic radius holds the model now, and has held it after every maintenance."""
        model = self.ensemble.model
        norm = norm_bound(model, np.empty(LANES, np.float32))
        radius = float(model.forms["radius"])
        if self.options.radius == "auto":
            radius = radius_that_holds(norm, radius)
        return min(norm, radius), radius

    def _publish(self) -> None:
        publish(self.ensemble.model, np.empty(LANES, np.float32))

    def _score(self, rows: Rows, prescaled: bool, capture: bool) -> Outcome:
        check_rows(rows)
        zeros = np.zeros(rows.size)
        operations = Operations(np.arange(rows.size), zeros, zeros, np.full(rows.size, capture))
        return self._run(rows, operations, None, prescaled)

    def _run(
        self, rows: Rows, operations: Operations, snapshots: PredictionSnapshots | None, prescaled: bool
    ) -> Outcome:
        ensemble = self.ensemble
        snapshots = snapshots or no_snapshots(operations, self.snapshot_bytes)
        work = self._workspace(rows, operations, snapshots, prescaled)
        position = 0
        while True:
            position, reason = run_operations(
                ensemble.model, ensemble.table.index, ensemble.window, work, position
            )
            if reason == FINISHED:
                return Outcome(work.scores, work.captured.filled(), work.linear_scores)
            if reason == NEEDS_ROOM:
                ensemble.make_room(work.example.rows_in_use())
            elif reason == NEEDS_ROOM_FOR_HISTORY:
                ensemble.resize_history(2 * len(ensemble.model.entries))
            else:
                maintain(ensemble, self.schedule, self._role)
                self._publish()
                _, ensemble.model.forms["radius"] = self._norm_and_radius()

    def _workspace(
        self, rows: Rows, operations: Operations, snapshots: PredictionSnapshots, prescaled: bool
    ) -> Workspace:
        records = snapshots.table.reshape(-1).view(SNAPSHOT)
        if snapshots.came_back.any():
            # The caller has these as they were issued, without the mark that their first return left.
            records["fade"][snapshots.came_back & (records["fade"] >= 0)] = CLOSED
        example = example_for(rows, _MOST_BINS)
        return Workspace(
            rows=rows,
            operations=operations,
            snapshots=records,
            snapshot_of=snapshots.of_operation,
            issues=snapshots.issues,
            prescaled=prescaled,
            example=example,
            scratch=scratch_for(self.ensemble.model, len(example.keys)),
            captured=captured_for(rows, operations.row[operations.capture], _MOST_BINS + 1),
            scores=np.empty(len(operations.row)),
            linear_scores=np.empty(len(operations.row)),
        )
