"""The base of the convex solvers and the baselines: a feature table, and the loop that drives a kernel."""

from abc import ABC, abstractmethod
from typing import NamedTuple, Self

import numpy as np

from occfm.features.example import (
    Captured,
    Example,
    capture,
    captured_for,
    example_for,
    gather,
    has_room,
    scaled_rows,
)
from occfm.features.rows import Rows
from occfm.features.table import FeatureTable, Index, RowMoves
from occfm.kernels.arrays import Floats, Keys, unsigned
from occfm.kernels.jit import kernel
from occfm.solvers.checks import check_operations, check_rows
from occfm.solvers.factors import select
from occfm.solvers.learner import Factors, Operations, Options, Outcome, PredictionSnapshots, in_order
from occfm.storage.state import State, nest

NO_ROOM = -1
"""What `open_operation` returns if the table must grow before the operation can be run."""


class Workspace(NamedTuple):
    """The input, scratch space and output of one call to a solver."""

    rows: Rows
    operations: Operations
    prescaled: bool
    """Whether the rows are already scaled."""
    example: Example
    captured: Captured
    scores: Floats
    """(operations,)."""


class TableLearner(ABC):
    """A `Learner` whose kernel runs operations until they end, or until the table must grow."""

    snapshot_bytes = 0

    def __init__(self, options: Options, table: FeatureTable) -> None:
        self.options = options
        self._logistic = options.task == "classification"
        self._table = table

    def run(
        self,
        rows: Rows,
        operations: Operations,
        snapshots: PredictionSnapshots | None = None,
        *,
        scaled: bool = False,
    ) -> Outcome:
        check_operations(self.options.task, rows, operations)
        return self._run_to_the_end(rows, operations, scaled)

    def void_snapshots(self) -> None:  # noqa: B027
        """These solvers issue no snapshots."""

    def factors(self, among: Keys | None = None) -> Factors:
        return self._factors() if among is None else select(self._factors(), among)

    def predict(self, rows: Rows, *, scaled: bool = False) -> Floats:
        check_rows(rows)
        zeros = np.zeros(rows.size)
        return self._run_to_the_end(rows, in_order(zeros, zeros), scaled).scores

    def scale(self, rows: Rows) -> Rows:
        check_rows(rows)
        return scaled_rows(self._table.index, rows)

    def has_feature(self, key: int) -> bool:
        return self._table.has(key)

    def forget(self, keys: Keys) -> None:
        if moves := self._table.remove(keys):
            self._follow_eviction(moves)

    def state(self) -> State:
        return nest(table=self._table.state(), solver=self._own_state())

    @classmethod
    def restore(cls, options: Options, state: State) -> Self:
        learner = cls(options)  # type: ignore[call-arg]
        learner._table.load_state(state.part("table"))
        learner._load_own_state(state.part("solver"))
        return learner

    @property
    def _examples(self) -> int:
        return self._table.clock

    @abstractmethod
    def _run_operations(self, work: Workspace, start: int) -> int:
        """Run the operations from `start` on. Returns their count, or the first whose features do not fit."""

    @abstractmethod
    def _factors(self) -> Factors:
        """The whole model."""

    @abstractmethod
    def _own_state(self) -> State:
        """The part of the state that is not in the table."""

    @abstractmethod
    def _load_own_state(self, state: State) -> None:
        """Take over what `_own_state` gave, once the table is loaded."""

    def _follow_eviction(self, moves: RowMoves) -> None:  # noqa: B027
        """Renumber whatever the solver keeps by row outside the table."""

    def _run_to_the_end(self, rows: Rows, operations: Operations, prescaled: bool) -> Outcome:
        count = len(operations.row)
        captured = captured_for(rows, operations.row[operations.capture])
        work = Workspace(rows, operations, prescaled, example_for(rows), captured, np.empty(count))
        operation = self._run_operations(work, 0)
        while operation < count:
            if moves := self._table.make_room(work.example.rows_in_use()):
                self._follow_eviction(moves)
            operation = self._run_operations(work, operation)
        return Outcome(work.scores, captured.filled())


@kernel(inline=True)
def open_operation(index: Index, work: Workspace, operation: int) -> int:
    """Fill `work.example` with an operation's row, capture it if asked, and return its size.

    Returns `NO_ROOM`, and captures nothing, if the operation learns and its features do not fit.
    """
    operations = work.operations
    at = unsigned(operation)
    size = gather(index, work.rows, operations.row[at], work.example, work.prescaled)
    if operations.weight[at] > 0 and not has_room(index, work.example, size):
        return NO_ROOM
    if operations.capture[at]:
        capture(work.captured, work.example, size)
    return size
