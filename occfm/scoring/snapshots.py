"""The default solver's model in the form that scoring needs: a snapshot, or a delta since the last one.

With r_i the row of feature i, s = Σ_i x_i r_i and q = Σ_i (x_i r_i)², entry by entry,

    score = bias + of_sums · s + ½ of_pairs · (s² − q) + Σ_i z_i x_i² + the history feature's part

With `has_floor`, a score below zero is raised to it.

A row holds the linear expert's weight, each member's weight, and then the members' atoms, place by place.
How much each member counts changes with every example, so that stays out of the rows.
Most features are too rare to have atoms, so a row is written in two parts, and often without the second.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from occfm.features.example import FIRST_CATEGORY
from occfm.features.keys import FIRST_GIVEN
from occfm.features.table import CLOCK, UNSEEN
from occfm.kernels.arrays import CACHE_LINE, Bools, Floats32, Ints, Keys
from occfm.kernels.jit import kernel
from occfm.kernels.lanes import LANES
from occfm.kernels.prefetch import prefetch
from occfm.scoring.packing import ALL_BITS, PackedAtoms, pack, packed_for, words_for
from occfm.scoring.published_history import history_changes
from occfm.solvers.adaptive.cells import FREE_CELLS
from occfm.solvers.adaptive.edits import Edits
from occfm.solvers.adaptive.ensemble import Ensemble
from occfm.solvers.adaptive.history.entries import ENTRY, Entries, new_entries, words_of
from occfm.solvers.adaptive.hyperparameters import LINEAR
from occfm.solvers.adaptive.model import ATOMS, WEIGHT
from occfm.solvers.adaptive.publishing import OF_LINEAR
from occfm.solvers.adaptive.solver import Adaptive
from occfm.solvers.adaptive.uncertainty import curvatures_of, field_variances
from occfm.solvers.baselines.linear import VALUE
from occfm.solvers.hedged import Hedged
from occfm.solvers.learner import Learner
from occfm.storage.state import State, nest

_WITH_ATOMS = np.arange(LANES) != LINEAR
FIRST_ATOM = 1 + LANES
_FETCH_AHEAD = 4
_FINEST_STEP = -20
"""As a power of two. On the public data sets, it moves no score by more than a fifth of the 10⁻⁵ allowed."""


def ensemble_of(learner: Learner) -> Ensemble | None:
    """The default solver's model within a learner. None if its scores have no compact form."""
    expert = learner.sole_expert() if isinstance(learner, Hedged) else learner
    return expert.ensemble if isinstance(expert, Adaptive) else None


def has_scale(keys: Keys) -> Bools:
    """Which keys are of numbers, which are scaled before they are scored."""
    return (keys >= FIRST_GIVEN) & (keys < FIRST_CATEGORY)


def model_snapshot(ensemble: Ensemble) -> State:
    """The whole model. Like a delta, it holds no view of live memory."""
    rows = np.arange(ensemble.table.count)
    return _packed(ensemble, rows, np.zeros(0, np.uint64), Edits(*ensemble.ones()), new_entries())


class DeltaTracker:
    """Notes which rows of one ensemble change, from now until `close`."""

    def __init__(self, ensemble: Ensemble) -> None:
        self.ensemble = ensemble
        self._start()

    def take(self) -> State | None:
        """What turns the model at the last call into the present one. None if they are the same."""
        table, edits = self.ensemble.table, self._edits
        has_learned = table.index.counters[CLOCK] != self._clock
        is_rescaled = (edits.weight_factors != 1).any() or (edits.cell_factors != 1).any()
        has_new_history = self.ensemble.model.history["clock"] != self._history_clock
        if not (has_learned or has_new_history or edits.keys or is_rescaled):
            return None
        is_changed = table.index.used[: table.count] > self._clock
        edited_keys = np.concatenate([self._dense_keys, *edits.keys])
        edited_rows = table.rows_of(edited_keys)
        is_changed[edited_rows[edited_rows != UNSEEN]] = True
        evicted = np.unique(edited_keys[edited_rows == UNSEEN])
        delta = _packed(self.ensemble, np.flatnonzero(is_changed), evicted, edits, self._entries)
        self._start()
        return delta

    def close(self) -> None:
        """Stop the ensemble from noting its changes."""
        self.ensemble.edits = None

    def _start(self) -> None:
        table, model = self.ensemble.table, self.ensemble.model
        self._edits = self.ensemble.edits = Edits(*self.ensemble.ones())
        self._clock = int(table.index.counters[CLOCK])
        self._history_clock = int(model.history["clock"])
        self._entries = words_of(model.entries).copy().view(ENTRY).reshape(model.entries.shape)
        # Every example moves the weights in the dense covariance.
        self._dense_keys = table.keys[model.dense["rows"][1 : model.dense["size"]]]


def _packed(ensemble: Ensemble, rows: Ints, evicted: Keys, edits: Edits, known_history: Entries) -> State:
    """A follower drops the `evicted`, multiplies its other rows by `factors`, and then takes these."""
    model, table = ensemble.model, ensemble.table
    dense, bins = model.dense, model.bins
    rank = int(model.members["rank"])
    form = model.forms["published"]

    def laid_out(linear: float, weights: NDArray[Any], atoms: NDArray[Any]) -> NDArray[Any]:
        return np.concatenate([[linear], weights, atoms[:rank, _WITH_ATOMS].reshape(-1)])

    parts = np.arange(edits.cell_factors.size, dtype=np.uint64).reshape(-1, LANES)
    sources = parts[ATOMS : ATOMS + rank, _WITH_ATOMS].reshape(-1)
    keys = table.keys[rows]
    cells = model.cell_of[rows]
    atoms = packed_for(_finest_steps(ensemble, rows[cells > 0]), len(sources))
    flat = model.cells.reshape(len(model.cells), parts.size)
    bits = _copy_atoms(flat, cells[cells > 0] - 1, sources, atoms)
    weights = np.empty((len(rows), FIRST_ATOM), np.float32)
    weights[:, 0] = model.linear.weights[rows, VALUE]
    weights[:, 1:] = model.weights[rows, WEIGHT]
    squared = np.flatnonzero(dense["is_square"])
    binned = bins["has_edges"] > 0
    variances = field_variances(model)
    history = nest(history=history_changes(model, known_history))
    arrays = {
        "keys": keys,
        "curvatures": curvatures_of(model)[rows],
        "field_ids": variances.ids,
        "field_priors": variances.priors,
        "weights": weights,
        "has_atoms": cells > 0,
        **atoms._replace(words=atoms.words[: words_for(bits)])._asdict(),
        "scales": table.index.scales[rows[has_scale(keys)]].view(np.float64),
        "evicted": evicted,
        "factors": laid_out(1.0, edits.weight_factors[WEIGHT], edits.cell_factors[ATOMS:]).astype(np.float32),
        "of_sums": laid_out(form[OF_LINEAR], form[:LANES], np.zeros(model.signs.shape)),
        "of_pairs": laid_out(0.0, np.zeros(LANES), model.signs * form[:LANES]),
        "squared": table.keys[dense["rows"][squared]],
        "squares": dense["squares"][squared] @ form[:LANES],
        "binned": bins["keys"][binned],
        "edges": bins["edges"][binned],
    }
    values = {
        "bias": ensemble.factors(slice(0)).w0,
        "has_floor": bool(model.forms["has_floor"]),
        "max_features": table.limit,
        "unit": variances.unit,
    }
    return State(values | history.values, arrays | history.arrays)


def _finest_steps(ensemble: Ensemble, rows: Ints) -> NDArray[np.int16]:
    """A small model keeps every bit, and so do bins and the commonest features, whose errors would add up."""
    model = ensemble.model
    if ensemble.cell_count <= FREE_CELLS:
        return np.full(len(rows), ALL_BITS, np.int16)
    # The sigmoid shrinks an error at least fourfold, and errors grow as the root of an example's width.
    finest = (
        _FINEST_STEP + 2 * model.target["logistic"] - round(math.log2(max(model.members["width"], 1)) / 2)
    )
    is_frequent = (model.dense_slots[rows] > 0) | (ensemble.table.keys[rows] < FIRST_GIVEN)
    return np.where(is_frequent, ALL_BITS, finest).astype(np.int16)


@kernel(allocates=True)
def _copy_atoms(cells: Floats32, places: NDArray[np.int32], sources: Keys, atoms: PackedAtoms) -> int:
    """Pack the `sources` columns of the chosen rows of `cells`, and return how many bits they took."""
    row = np.empty(len(sources), np.float32)
    bits = 0
    for at in range(len(places)):
        for line in range(cells.strides[0] // CACHE_LINE):
            prefetch(cells, places[min(at + _FETCH_AHEAD, len(places) - 1)], line)
        for column in range(len(sources)):
            row[column] = cells[places[at], sources[column]]
        bits = pack(row, atoms, at, bits)
    return bits
