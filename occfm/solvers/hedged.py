"""The `hedged` solver: the default one, hedged against a convex solver, whose regret bound it takes on."""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from occfm.features.keys import FIRST_GIVEN
from occfm.features.rows import Rows
from occfm.kernels.arrays import Bools, Floats, Ints, Keys
from occfm.kernels.jit import kernel
from occfm.solvers.adaptive.solver import Adaptive
from occfm.solvers.adaptive.target import FIRST_LABELS
from occfm.solvers.checks import check_operations, check_snapshots
from occfm.solvers.convex.blocks import undone_at_limit
from occfm.solvers.convex.pair_descent import PairDescent
from occfm.solvers.convex.projected import SparingDescent
from occfm.solvers.factors import radius_that_holds, weighted_mean
from occfm.solvers.hedge import FAVOURITE, SCORES, WEIGHTS, judge, new_hedge
from occfm.solvers.learner import (
    NO_SNAPSHOT,
    Factors,
    Operations,
    Options,
    Outcome,
    PredictionSnapshots,
    Summary,
    no_snapshots,
)
from occfm.solvers.losses import label_confidence
from occfm.solvers.targets import clipped_label, new_targets, warm_up
from occfm.storage.checked import array_in
from occfm.storage.state import State, nest

_CONVEX = FAVOURITE + 1
"""The hedge's column for the convex expert. The default solver is its favourite."""
_CLOCK, _LABELS = range(2)
"""The counts of snapshots issued, and of labels learned."""
_SNAPSHOT = np.dtype([("clock", "i8"), ("adaptive", "f8"), ("convex", "f8"), ("published", "f8")])
"""The part of a prediction snapshot that follows the default solver's. A clock of zero makes it void."""


class _HedgeModel(NamedTuple):
    logistic: bool
    hedge: Floats
    targets: Floats
    counts: Ints


class _OwnSnapshots(NamedTuple):
    """Like `PredictionSnapshots`, with a table of `_SNAPSHOT` records."""

    table: NDArray[Any]
    of_operation: Ints
    issues: Bools


class Hedged:
    """Publishes what `adaptive` does, unless the convex expert has clearly done better.

    That expert sees the features as `adaptive` scales them, less the bins, so the result is one CCFM. With
    an automatic radius it is `PairDescent`. That could leave a fixed ball, so there it is `ogd`.
    `Learner` and `Adaptive` describe most of the methods.
    """

    snapshot_bytes = Adaptive.snapshot_bytes + _SNAPSHOT.itemsize

    def __init__(self, options: Options) -> None:
        self.options = options
        self._adaptive = Adaptive(options)
        self._convex = PairDescent(options) if options.radius == "auto" else SparingDescent(options)
        self._hedge = new_hedge(2)
        self._targets = new_targets()
        self._counts = np.zeros(2, np.int64)

    def run(
        self, rows: Rows, operations: Operations, snapshots: PredictionSnapshots | None = None
    ) -> Outcome:
        check_operations(self.options.task, rows, operations)
        snapshots = snapshots or no_snapshots(operations, self.snapshot_bytes)
        check_snapshots(operations, snapshots, self.snapshot_bytes)
        # Each solver needs its part of the snapshots as a table of its own. Only the rows in use are copied.
        used, packed = _packed(snapshots)
        adaptive_table, own_table = (
            part.copy() for part in np.hsplit(packed.table, [Adaptive.snapshot_bytes])
        )

        scores, convex_scores, scaled = self._run_experts(
            rows, operations, packed._replace(table=adaptive_table)
        )
        model = _HedgeModel(self.options.task == "classification", self._hedge, self._targets, self._counts)
        own = _OwnSnapshots(own_table.reshape(-1).view(_SNAPSHOT), packed.of_operation, packed.issues)
        _hedge_operations(model, operations, own, scores, convex_scores)

        snapshots.table[used] = np.hstack([adaptive_table, own_table])
        return Outcome(scores, scaled.take(np.flatnonzero(operations.capture)))

    def void_snapshots(self) -> None:
        self._adaptive.void_snapshots()

    def predict(self, rows: Rows, *, scaled: bool = False) -> Floats:
        of_adaptive, of_convex = self._hedge[WEIGHTS]
        scores = self._adaptive.predict(rows, scaled=scaled)
        if of_convex > 0:
            convex = self._convex.predict(without_bins(rows if scaled else self.scale(rows)), scaled=True)
            scores = of_adaptive * scores + of_convex * convex
        return scores

    def sole_expert(self) -> Adaptive | None:
        """The default solver while the scores are its alone, and None while the convex expert has weight."""
        return None if self._hedge[WEIGHTS, _CONVEX] > 0 else self._adaptive

    def variances(self, rows: Rows) -> Floats:
        return self._adaptive.variances(rows)

    def scale(self, rows: Rows) -> Rows:
        return self._adaptive.scale(rows)

    def has_feature(self, key: int) -> bool:
        return self._adaptive.has_feature(key)

    def forget(self, keys: Keys) -> None:
        self._adaptive.forget(keys)
        self._convex.forget(keys)

    def factors(self, among: Keys | None = None) -> Factors:
        adaptive = self._adaptive.factors(among)
        of_convex = float(self._hedge[WEIGHTS, _CONVEX])
        if of_convex > 0:
            return weighted_mean(adaptive, self._convex.factors(adaptive.keys), of_convex)
        return adaptive

    def summary(self) -> Summary:
        adaptive, convex = self._adaptive.summary(), self._convex.summary()
        weights = self._hedge[WEIGHTS]
        norm = float(weights @ (adaptive.nuclear_norm, convex.nuclear_norm))
        radius = adaptive.radius
        if self.options.radius == "auto":
            radius = radius_that_holds(norm, radius)
        rank = int(np.array([adaptive.rank, convex.rank])[weights > 0].max())
        return adaptive._replace(rank=rank, nuclear_norm=min(norm, radius), radius=radius)

    def state(self) -> State:
        kind = {"in_a_ball": isinstance(self._convex, SparingDescent)}
        own = State(kind, {"hedge": self._hedge, "targets": self._targets, "counts": self._counts})
        return nest(adaptive=self._adaptive.state(), convex=self._convex.state(), hedge=own)

    @classmethod
    def restore(cls, options: Options, state: State) -> Self:
        """A change between an automatic and a fixed radius starts the convex expert and the hedge afresh."""
        learner = cls(options)
        learner._adaptive = Adaptive.restore(options, state.part("adaptive"))
        own = state.part("hedge")
        fresh = learner.state().part("hedge")
        if own.values == fresh.values:
            learner._convex = learner._convex.restore(options, state.part("convex"))
            for name, array in fresh.arrays.items():
                array[:] = array_in(own, name, array.dtype, array.shape)
        return learner

    def expert_scores(self, rows: Rows) -> Floats:
        """These are the default solver's experts. The convex expert is not refitted."""
        return self._adaptive.expert_scores(rows)

    def shift(self, biases: Floats, keys: Keys, weights: Floats) -> None:
        self._adaptive.shift(biases, keys, weights)

    def join_shards(self, shard: int, shards: int) -> None:
        """Only the default solver is merged, and not the convex expert."""
        self._adaptive.join_shards(shard, shards)

    def take_delta(self) -> State:
        return self._adaptive.take_delta()

    def merge(self, peer: int, delta: State) -> None:
        self._adaptive.merge(peer, delta)

    def _run_experts(
        self, rows: Rows, operations: Operations, snapshots: PredictionSnapshots
    ) -> tuple[Floats, Floats, Rows]:
        """The default solver's scores, the convex expert's, and each operation's scaled row."""
        count = len(operations.row)
        convex = self._convex
        is_near_limit = isinstance(convex, SparingDescent) and convex.may_reach_limit(rows, operations)
        with undone_at_limit(self, is_near_limit):
            capturing = operations._replace(capture=np.ones(count, bool))
            scores, scaled, _ = self._adaptive.run(rows, capturing, snapshots)
            on_scaled_rows = operations._replace(row=np.arange(count), capture=np.zeros(count, bool))
            convex_scores = convex.run(without_bins(scaled), on_scaled_rows, scaled=True).scores
        return scores, convex_scores, scaled


def without_bins(rows: Rows) -> Rows:
    """The rows with the values of their bins set to zero, which a solver takes for absent features."""
    return rows._replace(values=rows.values * (rows.keys >= FIRST_GIVEN))


def _packed(snapshots: PredictionSnapshots) -> tuple[Ints, PredictionSnapshots]:
    """The rows of the table that some operation names, and the snapshots with just those rows."""
    has_snapshot = snapshots.of_operation != NO_SNAPSHOT
    used, renumbered = np.unique(snapshots.of_operation[has_snapshot], return_inverse=True)
    of_operation = np.full(len(has_snapshot), NO_SNAPSHOT)
    of_operation[has_snapshot] = renumbered
    came_back = snapshots.came_back[used] if len(snapshots.came_back) else snapshots.came_back
    return used, PredictionSnapshots(snapshots.table[used], of_operation, snapshots.issues, came_back)


@kernel
def _hedge_operations(
    model: _HedgeModel,
    operations: Operations,
    snapshots: _OwnSnapshots,
    scores: Floats,
    convex_scores: Floats,
) -> None:
    """Replace the default solver's `scores` by the hedge's, and judge both experts at each label."""
    hedge, counts = model.hedge, model.counts
    for operation in range(len(scores)):
        adaptive, convex = scores[operation], convex_scores[operation]
        if hedge[WEIGHTS, _CONVEX] > 0.0:
            scores[operation] = hedge[WEIGHTS, FAVOURITE] * adaptive + hedge[WEIGHTS, _CONVEX] * convex
        published = scores[operation]
        lag = 0
        # As in the default solver, scores that rest on a few labels, any of them wild, are not judged.
        is_judged = model.logistic or counts[_LABELS] > FIRST_LABELS

        if snapshots.of_operation[operation] != NO_SNAPSHOT:
            snapshot = snapshots.table[snapshots.of_operation[operation]]
            if snapshots.issues[operation]:
                counts[_CLOCK] += 1
                snapshot.clock = counts[_CLOCK] if is_judged else 0
                snapshot.adaptive, snapshot.convex, snapshot.published = adaptive, convex, published
            else:
                is_judged = 0 < snapshot.clock <= counts[_CLOCK]
                lag = counts[_CLOCK] - snapshot.clock
                adaptive, convex, published = snapshot.adaptive, snapshot.convex, snapshot.published

        weight = operations.weight[operation] * label_confidence(operations, operation, scores[operation])
        if weight == 0.0:
            continue
        counts[_LABELS] += 1
        label = operations.label[operation]
        is_warming_up = not model.logistic and warm_up(model.targets, label)
        if is_judged and not is_warming_up:
            if not model.logistic:
                label = clipped_label(model.targets, label)
            hedge[SCORES, FAVOURITE], hedge[SCORES, _CONVEX] = adaptive, convex
            judge(hedge, model.logistic, published, label, weight, lag)
    # The hedge is stored whole, and its state must not depend on where a batch ended.
    hedge[SCORES, FAVOURITE] = hedge[SCORES, _CONVEX] = 0.0
