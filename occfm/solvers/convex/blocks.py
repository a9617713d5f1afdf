"""The base of `ocg`, `ogd` and `ftrl`. They score with the matrix C, sum gradients, and move C once a block.

With a number for `radius`, C starts at zero and sees the labels as they are: the textbook setting. With
`auto`, C models the departure from the best constant so far, in standard deviations of the target, inside a
ball that the solver chooses. The whole is still one CCFM matrix, and the labels' units do not matter.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from occfm.features.example import Example, admit
from occfm.features.rows import Rows
from occfm.features.table import FeatureTable, Index, RowMoves
from occfm.kernels.arrays import Floats, unsigned
from occfm.kernels.blas import one_thread
from occfm.kernels.jit import kernel
from occfm.solvers.base import NO_ROOM, TableLearner, Workspace, open_operation
from occfm.solvers.convex.pairs import (
    PairEntries,
    PairSums,
    TooManyPairs,
    add_outer,
    moved_indices,
    pairs_among,
)
from occfm.solvers.convex.spectral import Spectral, moved, zero_matrix
from occfm.solvers.learner import Factors, Learner, Operations, Options, Outcome, PredictionSnapshots, Summary
from occfm.solvers.losses import gradient_of, label_confidence
from occfm.solvers.targets import (
    clipped_label,
    in_units,
    new_targets,
    observe_target,
    standard_frame,
    warm_up,
)
from occfm.storage.checked import array_in, require
from occfm.storage.state import State, nest

BLOCKS, GRADIENTS, GRADIENT_SQUARES, USUAL_SQUARE, _RADIUS, _LEFT_IN_BLOCK, _LATEST_FACTOR = range(7)
"""The parts of `progress`: the count of blocks ended, the count t of gradients, the means of ‖∇f‖² and ‖x̂‖²,
the radius δ, the examples left in this block, and ½ℓ′ of the latest example."""

_LEAST_REACH = 10.0
_LONG_EXAMPLE = 3.0
"""A gradient grows as ‖x̂‖⁴. With `auto`, an example loses weight past this multiple of the mean ‖x̂‖²."""


class _ConvexModel(NamedTuple):
    logistic: bool
    standardized: bool
    matrix: Spectral
    gradients: PairEntries
    targets: Floats
    progress: Floats


@contextmanager
def undone_at_limit(learner: Learner, is_near: bool) -> Iterator[None]:
    """Put the learner back as it was if it runs out of pairs. That takes a copy, so only near the limit."""
    before = learner.state().copy() if is_near else None
    try:
        yield
    except TooManyPairs:
        if before is not None:
            vars(learner).update(vars(learner.restore(learner.options, before)))
        raise


class ConvexLearner(TableLearner):
    """A solver that keeps C as its eigenpairs, and the sum of its gradients as a sparse matrix.

    A subclass says how long a block is, and how C moves at its end.
    """

    def __init__(self, options: Options) -> None:
        super().__init__(options, FeatureTable(options.max_features, {}))
        self._standardized = options.radius == "auto"
        self._matrix = zero_matrix()
        self._gradients = PairSums(options.max_pairs)
        self._progress = np.zeros(7)
        self._targets = new_targets(None if self._standardized else max(self._radius, _LEAST_REACH))
        self._progress[_LEFT_IN_BLOCK] = self._block

    def run(
        self,
        rows: Rows,
        operations: Operations,
        snapshots: PredictionSnapshots | None = None,
        *,
        scaled: bool = False,
    ) -> Outcome:
        with one_thread(), undone_at_limit(self, self.may_reach_limit(rows, operations)):
            return super().run(rows, operations, scaled=scaled)

    def may_reach_limit(self, rows: Rows, operations: Operations) -> bool:
        """Whether these operations would need more than `max_pairs`, if all their pairs were new."""
        widest = int(np.diff(rows.bounds).max(initial=0))
        return self._gradients.count + len(operations.row) * pairs_among(widest) > self.options.max_pairs

    def _factors(self) -> Factors:
        centre, unit = self._frame()
        values = unit * self._matrix.values
        vectors = np.pad(self._matrix.vectors, ((0, 0), (0, self._size - self._matrix.vectors.shape[1])))
        first_row = (values * vectors[:, 0]) @ vectors
        u = vectors[:, 1:].T * np.sqrt(np.abs(values))
        signs = np.copysign(1.0, values)
        w0 = centre + float(first_row[0]) / 2
        return Factors(self._table.keys.copy(), w0, first_row[1:], u, signs, np.zeros(len(u)))

    def summary(self) -> Summary:
        centre, unit = self._frame()
        norm = min(float(np.abs(self._matrix.values).sum()), self._radius)
        return Summary(
            examples=self._examples,
            features=self._table.count,
            evictions=self._table.evictions,
            rank=len(self._matrix.values),
            nuclear_norm=2 * abs(centre) + unit * norm,
            radius=2 * abs(centre) + unit * self._radius,
        )

    @property
    def _size(self) -> int:
        """The side of C."""
        return self._table.count + 1

    @property
    def _radius(self) -> float:
        """δ, for C itself."""
        return float(self._progress[_RADIUS] if self.options.radius == "auto" else self.options.radius)

    @property
    def _block(self) -> int:
        return self.options.block or self._affordable_block()

    @abstractmethod
    def _affordable_block(self) -> int:
        """A block over which a step's cost, at the model's present size, comes to little for each example."""

    @abstractmethod
    def _auto_radius(self) -> float:
        """The δ that suits the stream so far. The ball grows to it, and never shrinks."""

    @abstractmethod
    def _end_block(self, last: Example) -> None:
        """Move C, and call `_add_gradient(last)` before or after, as the algorithm says."""

    def _add_gradient(self, example: Example) -> None:
        """Add the gradient of the latest example, which the kernel has left out."""
        add_outer(self._gradients.entries, example, self._progress[_LATEST_FACTOR])

    def _frame(self) -> tuple[float, float]:
        """The centre and the unit: a score is centre + unit · ½ x̂ᵀCx̂."""
        return standard_frame(self._targets, self._logistic) if self._standardized else (0.0, 1.0)

    def _run_operations(self, work: Workspace, start: int) -> int:
        while True:
            model = _ConvexModel(
                self._logistic,
                self._standardized,
                self._matrix,
                self._gradients.entries,
                self._targets,
                self._progress,
            )
            start, owes_gradient = _run_operations(model, self._table.index, work, start)
            if not owes_gradient:
                return start
            if not self._gradients.reserve(work.example.size[0]):
                raise TooManyPairs(self.options.solver, self.options.max_pairs)
            if self._progress[_LEFT_IN_BLOCK] > 0:
                self._add_gradient(work.example)
            else:
                self._progress[BLOCKS] += 1
                self._progress[_RADIUS] = max(self._progress[_RADIUS], self._auto_radius())
                self._end_block(work.example)
                self._progress[_LEFT_IN_BLOCK] = self._block

    def _follow_eviction(self, moves: RowMoves) -> None:
        new_indices = moved_indices(moves)
        self._gradients.move(new_indices)
        self._matrix = moved(self._matrix, new_indices)

    def _own_state(self) -> State:
        return nest(
            matrix=State({}, self._matrix._asdict()),
            gradients=self._gradients.state(),
            sums=State({}, {"targets": self._targets, "progress": self._progress}),
        )

    def _load_own_state(self, state: State) -> None:
        values = array_in(state, "matrix/values", np.float64, (None,))
        self._matrix = Spectral(values, array_in(state, "matrix/vectors", np.float64, (len(values), None)))
        require(1 <= self._matrix.vectors.shape[1] <= self._size, "the matrix does not fit the features")
        self._gradients.load_state(state.part("gradients"), self._size)
        self._targets = array_in(state, "sums/targets", np.float64, self._targets.shape)
        self._progress = array_in(state, "sums/progress", np.float64, self._progress.shape)
        # The state may come from a model with a larger ball, which a convex combination would never leave.
        norm = math.fsum(np.abs(self._matrix.values))
        if norm > self._radius * (1 + 1e-9):
            self._matrix = self._matrix._replace(values=self._matrix.values * (self._radius / norm))


@kernel
def _run_operations(model: _ConvexModel, index: Index, work: Workspace, start: int) -> tuple[int, bool]:
    """Returns the next operation to run, and whether the caller must add the gradient of the one before it.

    That is left to the caller at the end of a block, and when the sum of gradients needs more room.
    """
    operations, example, progress = work.operations, work.example, model.progress
    for operation in range(start, len(work.scores)):
        size = open_operation(index, work, operation)
        if size == NO_ROOM:
            return operation, False
        output = _half_quadratic_form(model.matrix, example)
        centre, unit = standard_frame(model.targets, model.logistic) if model.standardized else (0.0, 1.0)
        score = centre + unit * output
        work.scores[operation] = score
        weight = operations.weight[operation] * label_confidence(operations, operation, score)
        if weight == 0:
            continue

        admit(index, example, size)
        label = operations.label[operation]
        if not model.logistic:
            if warm_up(model.targets, label):
                continue
            label = clipped_label(model.targets, label)
        observe_target(model.targets, label, weight)
        if model.standardized and not model.logistic:
            centre, unit = standard_frame(model.targets, model.logistic)
            slope = gradient_of(model.logistic, output, in_units(label, centre, unit))
        else:
            slope = gradient_of(model.logistic, score, label)

        # The gradient in C is factor · x̂x̂ᵀ.
        squared_length = squared_norm(example)
        ordinary_fraction = _observe_length(progress, squared_length)
        if model.standardized:
            weight *= ordinary_fraction * ordinary_fraction
        factor = 0.5 * weight * slope
        _update_mean(progress, GRADIENT_SQUARES, (factor * squared_length) ** 2)
        progress[_LEFT_IN_BLOCK] -= 1
        progress[_LATEST_FACTOR] = factor
        room = len(model.gradients.keys) - model.gradients.filled[0]
        if progress[_LEFT_IN_BLOCK] <= 0 or pairs_among(size) > room:
            return operation + 1, True
        add_outer(model.gradients, example, factor)
    return len(work.scores), False


@kernel
def _half_quadratic_form(matrix: Spectral, example: Example) -> float:
    """½ x̂ᵀCx̂."""
    total = 0.0
    for term in range(len(matrix.values)):
        projection = matrix.vectors[term, 0]
        for at in range(example.size[0]):
            index = example.rows[at] + 1
            if 0 < index < matrix.vectors.shape[1]:
                projection += matrix.vectors[term, unsigned(index)] * example.values[at]
        total += matrix.values[term] * projection * projection
    return 0.5 * total


@kernel
def _observe_length(progress: Floats, squared_length: float) -> float:
    """Count an example, update the mean of ‖x̂‖², and return the fraction of its own that is ordinary."""
    usual = progress[USUAL_SQUARE]
    ordinary: float = min(squared_length, _LONG_EXAMPLE * usual) if usual else squared_length
    progress[GRADIENTS] += 1
    _update_mean(progress, USUAL_SQUARE, ordinary)
    return ordinary / squared_length


@kernel(inline=True)
def _update_mean(progress: Floats, part: int, value: float) -> None:
    """Later examples count for more, or a few wild ones at the start would last for ever."""
    progress[part] += 2.0 * (value - progress[part]) / (progress[GRADIENTS] + 1.0)


@kernel
def squared_norm(example: Example) -> float:
    """‖x̂‖², where x̂ is the example with a constant 1 added."""
    total = 1.0
    for at in range(example.size[0]):
        total += example.values[at] * example.values[at]
    return total
