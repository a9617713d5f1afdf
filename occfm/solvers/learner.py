"""What every solver offers."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, Self, get_args

import numpy as np

from occfm.features.rows import Rows
from occfm.kernels.arrays import Bools, Bytes, Floats, Ints, Keys
from occfm.storage.state import State

Task = Literal["regression", "classification"]


@dataclass(frozen=True)
class Options:
    """A solver's settings. None leaves the choice to the solver, which ignores what it has no use for."""

    task: Task
    solver: str = "adaptive"
    radius: float | Literal["auto"] = "auto"
    rank: int | None = None
    eta: float | None = None
    block: int | None = None
    max_features: int = 1_000_000
    max_pairs: int = 20_000_000

    def __post_init__(self) -> None:
        if self.task not in get_args(Task):
            raise ValueError(f"task must be 'regression' or 'classification', not {self.task!r}")
        _check_positive("radius", self.radius, unset="auto")
        _check_positive("eta", self.eta, unset=None)
        if self.rank is not None:
            _check_whole("rank", self.rank, least=0)
        if self.block is not None:
            _check_whole("block", self.block, least=1)
        _check_whole("max_features", self.max_features, least=1)
        _check_whole("max_pairs", self.max_pairs, least=1)


def _check_positive(name: str, value: object, unset: object) -> None:
    if value != unset and not (isinstance(value, int | float) and 0 < value < math.inf):
        raise ValueError(f"{name} must be a positive number or {unset!r}, not {value!r}")


def _check_whole(name: str, value: object, least: int) -> None:
    if not (isinstance(value, int) and value >= least):
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")


class Operations(NamedTuple):
    """Work for a learner, in order. Each array has an item for each operation.

    Operation t scores the row `row[t]`, and then learns from it if `weight[t] > 0`. One of weight zero
    ignores its label, and changes nothing unless it has a prediction snapshot: issuing one counts the event
    in the solver's history. Labels for classification lie in [0, 1].
    """

    row: Ints
    label: Floats
    weight: Floats
    capture: Bools
    """Whether to return the row's scaled features, in `Outcome.captured`."""
    unseen: Floats = np.zeros(0)
    """May be empty. Where an operation calls an open event negative, this is the fraction of positives whose
    labels come later than the event's age. The learner then discounts the weight by `label_confidence`."""


def in_order(labels: Floats, weights: Floats | None = None) -> Operations:
    """The operations that score each row and then learn from it, from the first row to the last."""
    size = len(labels)
    return Operations(
        np.arange(size), labels, np.ones(size) if weights is None else weights, np.zeros(size, bool)
    )


NO_SNAPSHOT = -1


class PredictionSnapshots(NamedTuple):
    """For labels that come late: what a learner said of each event, which the caller keeps meanwhile.

    The operation that scores an event issues its snapshot, and each one that learns from the event brings
    that back. The first to do so, even with a weight of zero, ends the event's time as an open one. A
    snapshot of zeros is void.
    """

    table: Bytes
    """(snapshots, `Learner.snapshot_bytes`)."""
    of_operation: Ints
    """Each operation's row of the table, or `NO_SNAPSHOT`."""
    issues: Bools
    """Whether the operation writes its snapshot. Otherwise it brings one back."""
    came_back: Bools = np.zeros(0, bool)
    """Empty, or for each row of the table, whether it has come back before. A caller that says so may keep
    snapshots as they were issued, and need not keep what a later operation writes to them."""


def no_snapshots(operations: Operations, snapshot_bytes: int) -> PredictionSnapshots:
    """For operations that neither issue a snapshot nor bring one back."""
    count = len(operations.row)
    return PredictionSnapshots(
        np.zeros((0, snapshot_bytes), np.uint8), np.full(count, NO_SNAPSHOT), np.zeros(count, bool)
    )


class Outcome(NamedTuple):
    """What a learner returns for a call of `run`."""

    scores: Floats
    """Each operation's score before it learned: the target's estimate, or the log-odds."""
    captured: Rows
    """For each operation with `capture`, in order: its features as the model saw them, after scaling."""
    linear: Floats | None = None
    """The scores of a solver's own linear expert."""


class Factors(NamedTuple):
    """A model's matrix, over scaled features: ŷ = w0 + wᵀx + ½ xᵀZx, Z = U diag(signs) Uᵀ + diag(diagonal).

    `keys`, `w` and `diagonal` have shape (d,), `u` has (d, rank) and `signs` has (rank,).
    """

    keys: Keys
    w0: float
    w: Floats
    u: Floats
    signs: Floats
    diagonal: Floats


class Summary(NamedTuple):
    """The size of a model."""

    examples: int
    features: int
    evictions: int
    rank: int
    """The factors in use, as `Options.rank` counts them: for an ensemble, the most that any member has."""
    nuclear_norm: float
    """An upper bound on ‖C‖_*."""
    radius: float


class Learner(Protocol):
    """An online model with its solver.

    Results depend on the sequence of operations alone, bit for bit, and never on how it is cut into calls.
    """

    options: Options
    snapshot_bytes: int
    """The size of a prediction snapshot. It is zero for a solver that treats late labels like any others."""

    def run(
        self, rows: Rows, operations: Operations, snapshots: PredictionSnapshots | None = None
    ) -> Outcome:
        """Score and learn. A call that is refused raises ValueError, and changes nothing."""

    def void_snapshots(self) -> None:
        """Note that none of the snapshots issued so far will come back."""

    def predict(self, rows: Rows, *, scaled: bool = False) -> Floats:
        """Score without changing anything. With `scaled`, the rows come from `scale` or a capture."""

    def scale(self, rows: Rows) -> Rows:
        """The features as the model would see them now."""

    def has_feature(self, key: int) -> bool:
        """Whether the model has learned the feature with this key, and has not evicted it since."""

    def forget(self, keys: Keys) -> None:
        """Erase all that the model holds about these features, which are then as if never seen."""

    def factors(self, among: Keys | None = None) -> Factors:
        """The whole model, or its rows for these keys, in their order."""

    def summary(self) -> Summary:
        """The model's size. It is cheap enough to ask after every batch."""

    def state(self) -> State:
        """All that the learner needs to go on. Its arrays may be views of live memory."""

    @classmethod
    def restore(cls, options: Options, state: State) -> Self:
        """A learner that goes on from a `state()`, of any released format. It takes over the arrays."""
