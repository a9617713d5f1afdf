"""What the solvers in this package share: the feature table, and the loop that drives their kernels."""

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
from occfm.features.table import CLOCK, FeatureTable, Index
from occfm.kernels.arrays import Floats, Ints, Keys
from occfm.kernels.jit import kernel
from occfm.solvers.checks import check_rows, check_turns
from occfm.solvers.factors import select
from occfm.solvers.learner import Factors, Options, Outcome, Receipts, Turns, in_order
from occfm.storage.state import State, nest

NO_ROOM = -1


class Job(NamedTuple):
    """One call's input and output."""

    rows: Rows
    turns: Turns
    prescaled: bool
    example: Example
    captured: Captured
    scores: Floats


class TableLearner(ABC):
    """A solver whose kernel takes turns until they end or it needs something that only Python does."""

    receipt_bytes = 0

    def __init__(self, options: Options, table: FeatureTable) -> None:
        self.options = options
        self._logistic = options.task == "classification"
        self._table = table

    def run(
        self, rows: Rows, turns: Turns, receipts: Receipts | None = None, *, scaled: bool = False
    ) -> Outcome:
        check_turns(self.options.task, rows, turns)
        return self._finish(rows, turns, scaled)

    def void_receipts(self) -> None:  # noqa: B027
        """These solvers give none."""

    def factors(self, among: Keys | None = None) -> Factors:
        return self._factors() if among is None else select(self._factors(), among)

    def predict(self, rows: Rows, *, scaled: bool = False) -> Floats:
        check_rows(rows)
        zeros = np.zeros(rows.size)
        return self._finish(rows, in_order(zeros, zeros), scaled).scores

    def scale(self, rows: Rows) -> Rows:
        check_rows(rows)
        return scaled_rows(self._table.index, rows)

    def state(self) -> State:
        return nest(table=self._table.state(), solver=self._own_state())

    @classmethod
    def restore(cls, options: Options, state: State) -> Self:
        learner = cls(options)  # type: ignore[call-arg]
        learner._table.take_up(state.part("table"))
        learner._take_up(state.part("solver"))
        return learner

    @property
    def _examples(self) -> int:
        return int(self._table.index.counters[CLOCK])

    @abstractmethod
    def _take_turns(self, job: Job, start: int) -> int:
        """Take turns from `start` on. Stop early only at one whose features do not fit, and return it."""

    @abstractmethod
    def _factors(self) -> Factors: ...

    @abstractmethod
    def _own_state(self) -> State:
        """Whatever is not in the table."""

    @abstractmethod
    def _take_up(self, state: State) -> None: ...

    def _make_room(self, rows: Ints) -> None:
        self._table.make_room(rows)

    def _finish(self, rows: Rows, turns: Turns, prescaled: bool) -> Outcome:
        count = len(turns.row)
        captured = captured_for(rows, turns.row[turns.capture])
        job = Job(rows, turns, prescaled, example_for(rows), captured, np.empty(count))
        turn = 0
        while (turn := self._take_turns(job, turn)) < count:
            self._make_room(job.example.seen())
        return Outcome(job.scores, captured.filled())


@kernel(inline=True)
def open_turn(index: Index, job: Job, turn: int) -> int:
    """Fill `job.example`, capture it if asked, and return its size. Or `NO_ROOM`, having changed nothing."""
    size = gather(index, job.rows, job.turns.row[turn], job.example, job.prescaled)
    if job.turns.weight[turn] > 0 and not has_room(index, job.example, size):
        return NO_ROOM
    if job.turns.capture[turn]:
        capture(job.captured, job.example, size)
    return size
