"""AdaGrad by dual averaging (Duchi, Hazan and Singer, 2011), with one weight for each pair that has met.

The weight of x̂_i x̂_j is −η G / √(1 + S), where G sums its gradients and S their squares. That is a full
matrix with no constraint, so regret is O(√T) against every matrix, whatever its rank or norm.
"""

import math
from typing import NamedTuple

import numpy as np

from occfm.features.example import Example, admit
from occfm.features.slots import home_slot, likely_place, place_in, slot_of
from occfm.features.table import CLOCK, UNSEEN, FeatureTable, Index, RowMoves
from occfm.kernels.arrays import Floats, Ints, Keys, unsigned
from occfm.kernels.jit import kernel
from occfm.kernels.prefetch import prefetch
from occfm.solvers.base import NO_ROOM, TableLearner, Workspace, open_operation
from occfm.solvers.convex.blocks import squared_norm
from occfm.solvers.convex.pairs import (
    PairEntries,
    PairSums,
    append_entry,
    moved_indices,
    pair_key,
    pairs_among,
    term_of,
)
from occfm.solvers.learner import Factors, Options, Summary
from occfm.solvers.losses import gradient_of, label_confidence
from occfm.solvers.targets import (
    WEIGHT,
    clipped_label,
    in_units,
    new_targets,
    observe_target,
    standard_frame,
    warm_up,
)
from occfm.storage.checked import array_in
from occfm.storage.state import State, nest

_ETA = 2.0
"""η is this over the mean ‖x̂‖², since all of an example's pairs correct the same error."""
_FRAME_WEIGHT = 100.0
"""The offset, the unit and η stop moving after this many labels, since the bound is for a fixed problem."""
_LARGEST_GRADIENT = 1e6
_LARGEST_EXACT = 1500
_MOST_FACTORS = 64

_WEIGHT, _GRADIENTS, _SQUARES = range(3)
"""The parts of a pair's value: its weight, G and S."""
_MASS, _WIDTH = range(2)
"""The parts of `sums`: Σ |weight|, and the mean of ‖x̂‖²."""


class _PairModel(NamedTuple):
    logistic: bool
    pairs: PairEntries
    is_full: bool
    targets: Floats
    sums: Floats


class _ExamplePairs(NamedTuple):
    """Scratch space, with an item for each pair of one example."""

    keys: Keys
    products: Floats
    """x̂_i x̂_j."""
    entries: Ints
    """The pair's entry in the model, or -1."""


class PairDescent(TableLearner):
    """The convex expert of `hedged` under an automatic radius. It adds no pairs past `max_pairs`."""

    def __init__(self, options: Options) -> None:
        super().__init__(options, FeatureTable(options.max_features, {}))
        self._pairs = PairSums(options.max_pairs, (3,))
        self._targets = new_targets()
        self._sums = np.array([0.0, 1.0])

    def factors(self, among: Keys | None = None) -> Factors:
        """Exact up to 1,500 features. Past that, the interactions are cut to their 64 strongest factors."""
        from scipy.sparse import coo_array
        from scipy.sparse.linalg import eigsh

        keys = self._table.keys.copy() if among is None else among
        centre, unit = standard_frame(self._targets, self._logistic)
        # Unknown keys get a last index, whose row and column are empty.
        empty = self._table.count + 1
        weights = unit * self._pairs.values[:, _WEIGHT]
        triangle = coo_array((weights, self._pairs.coordinates()), shape=(empty + 1, empty + 1)).tocsr()
        rows = self._table.rows_of(keys)
        chosen = np.append(0, np.where(rows == UNSEEN, empty, rows + 1))
        matrix = (triangle + triangle.T)[chosen][:, chosen]

        first_row = matrix[[0]].toarray()[0]
        z = matrix[1:, 1:]
        if len(keys) <= _LARGEST_EXACT:
            values, vectors = np.linalg.eigh(z.toarray())
        elif z.count_nonzero():
            values, vectors = eigsh(z, _MOST_FACTORS, v0=np.ones(len(keys)), tol=1e-4)
        else:
            values, vectors = np.zeros(0), np.zeros((len(keys), 0))
        w0 = centre + float(first_row[0]) / 2
        u = vectors * np.sqrt(np.abs(values))
        return Factors(keys, w0, first_row[1:], u, np.copysign(1.0, values), np.zeros(len(keys)))

    def _factors(self) -> Factors:
        return self.factors()

    def summary(self) -> Summary:
        centre, unit = standard_frame(self._targets, self._logistic)
        norm = 2.0 * (abs(centre) + unit * abs(float(self._sums[_MASS]))) * (1 + 1e-9)
        table = self._table
        return Summary(self._examples, table.count, table.evictions, table.count, norm, norm)

    def _run_operations(self, work: Workspace, start: int) -> int:
        most = pairs_among(len(work.example.keys))
        scratch = _ExamplePairs(np.empty(most, np.uint64), np.empty(most), np.empty(most, np.int64))
        is_full = False
        while True:
            model = _PairModel(self._logistic, self._pairs.entries, is_full, self._targets, self._sums)
            start, needs_pairs = _run_operations(model, self._table.index, work, scratch, start)
            if not needs_pairs:
                return start
            is_full = not self._pairs.reserve(work.example.size[0])
            if is_full:
                self._pairs.grow_to_limit()

    def _follow_eviction(self, moves: RowMoves) -> None:
        self._pairs.move(moved_indices(moves))
        self._sums[_MASS] = math.fsum(np.abs(self._pairs.values[:, _WEIGHT]))

    def _own_state(self) -> State:
        return nest(pairs=self._pairs.state(), sums=State({}, {"targets": self._targets, "own": self._sums}))

    def _load_own_state(self, state: State) -> None:
        self._pairs.load_state(state.part("pairs"), self._table.count + 1)
        self._targets = array_in(state, "sums/targets", np.float64, self._targets.shape)
        self._sums = array_in(state, "sums/own", np.float64, (2,))


@kernel
def _run_operations(
    model: _PairModel, index: Index, work: Workspace, scratch: _ExamplePairs, start: int
) -> tuple[int, bool]:
    """Returns the next operation to run, and whether it stopped there for more room for pairs."""
    operations, example, pairs = work.operations, work.example, model.pairs
    for operation in range(start, len(work.scores)):
        size = open_operation(index, work, operation)
        if size == NO_ROOM:
            return operation, False
        learns = operations.weight[operation] > 0
        if learns:
            if not model.is_full and pairs.filled[0] + pairs_among(size) > len(pairs.keys):
                return operation, True
            admit(index, example, size)
        count = _list_pairs(pairs, example, scratch)
        output = _find_pairs(pairs, scratch, count, learns)
        centre, unit = standard_frame(model.targets, model.logistic)
        score = centre + unit * output
        work.scores[operation] = score

        label = operations.label[operation]
        if not learns or (not model.logistic and warm_up(model.targets, label)):
            continue
        weight = operations.weight[operation] * label_confidence(operations, operation, score)
        if model.logistic:
            gradient = weight * gradient_of(model.logistic, score, label)
        else:
            label = clipped_label(model.targets, label)
            gradient = weight * gradient_of(model.logistic, output, in_units(label, centre, unit))
        if model.targets[WEIGHT] < _FRAME_WEIGHT or unit == 0:
            observe_target(model.targets, label, weight)
            model.sums[_WIDTH] += (squared_norm(example) - model.sums[_WIDTH]) / index.counters[CLOCK]
        _descend(model, scratch, count, max(-_LARGEST_GRADIENT, min(gradient, _LARGEST_GRADIENT)))
    return len(work.scores), False


@kernel(inline=True)
def _list_pairs(pairs: PairEntries, example: Example, scratch: _ExamplePairs) -> int:
    """Fill `scratch.keys` and `scratch.products` with the pairs of known features, and return their count."""
    count = 0
    for first in range(example.size[0] + 1):
        row, x = term_of(example, first)
        if first > 0 and row == 0:  # The feature is unknown.
            continue
        for second in range(first + 1):
            column, y = term_of(example, second)
            key = pair_key(row, column)
            scratch.keys[unsigned(count)] = key
            scratch.products[unsigned(count)] = x * y
            prefetch(pairs.slots, home_slot(pairs.slots, key), 0)
            count += column > 0 or second == 0  # Otherwise the next pair overwrites this one.
    return count


@kernel(inline=True)
def _find_pairs(pairs: PairEntries, scratch: _ExamplePairs, count: int, adding: bool) -> float:
    """Fill `scratch.entries`, with new ones if `adding` and there is room. Returns Σ weight · x̂_i x̂_j."""
    for at in range(count):  # Each lookup misses the cache, so let them all miss at once.
        likely = likely_place(pairs.slots, scratch.keys[at])
        prefetch(pairs.keys, likely, 0)
        prefetch(pairs.values, likely, 0)
    total = 0.0
    for at in range(count):
        slot = slot_of(pairs.slots, pairs.keys, scratch.keys[at])
        entry = place_in(pairs.slots, slot)
        if entry < 0 and adding and pairs.filled[0] < len(pairs.keys):
            entry = append_entry(pairs, slot, scratch.keys[at])
        scratch.entries[at] = entry
        if entry >= 0:
            total += pairs.values[unsigned(entry), _WEIGHT] * scratch.products[at]
    return total


@kernel(inline=True)
def _descend(model: _PairModel, scratch: _ExamplePairs, count: int, gradient: float) -> None:
    """Add the example's gradient to each pair's G and S, and set the pair's weight from those."""
    values = model.pairs.values
    eta = _ETA / model.sums[_WIDTH]
    growth = 0.0
    for at in range(count):
        if scratch.entries[at] < 0:
            continue
        entry = unsigned(scratch.entries[at])
        pair_gradient = gradient * scratch.products[at]
        values[entry, _GRADIENTS] += pair_gradient
        values[entry, _SQUARES] += pair_gradient * pair_gradient
        weight = -eta * values[entry, _GRADIENTS] / math.sqrt(1.0 + abs(values[entry, _SQUARES]))
        growth += abs(weight) - abs(values[entry, _WEIGHT])
        values[entry, _WEIGHT] = weight
    model.sums[_MASS] += growth
