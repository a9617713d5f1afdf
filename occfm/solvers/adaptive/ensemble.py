"""The members with their feature table, and the changes that reach every feature."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from occfm.features.table import ColumnLayouts, FeatureTable, RowMoves
from occfm.kernels.arrays import Bools, Floats, Floats32, Ints, Keys, aligned_zeros, enlarged
from occfm.kernels.lanes import LANES
from occfm.solvers.adaptive.bins import BINS, mark_slots
from occfm.solvers.adaptive.blend import BLEND, start_blend
from occfm.solvers.adaptive.cells import cells_of, release_cells, rescale_cells, with_spare_cells
from occfm.solvers.adaptive.dense_covariance import DENSE, release_evicted, start_dense
from occfm.solvers.adaptive.drift import DRIFT
from occfm.solvers.adaptive.edits import Edits
from occfm.solvers.adaptive.field_priors import FIELDS, start_fields
from occfm.solvers.adaptive.history.entries import involving, new_entries, resized, words_of
from occfm.solvers.adaptive.history.fit import HISTORY_FIT
from occfm.solvers.adaptive.history.signals import HISTORY, start_history
from occfm.solvers.adaptive.hyperparameters import MEMBER_HYPERPARAMETERS, STORED_NAMES, Hyperparameters
from occfm.solvers.adaptive.linear_step import Proposal, install
from occfm.solvers.adaptive.mix import MIX, start_mix
from occfm.solvers.adaptive.model import ATOM_CURVATURE, ATOMS, MEMBERS, WEIGHT, Model
from occfm.solvers.adaptive.publishing import EXPERTS, FORMS, OF_LINEAR, OFFSET
from occfm.solvers.adaptive.target import TARGET
from occfm.solvers.adaptive.units import UNITS
from occfm.solvers.adaptive.weighting import WEIGHTING
from occfm.solvers.adaptive.window import new_window
from occfm.solvers.baselines.linear import VALUE, LinearModel
from occfm.solvers.hedge import new_hedge
from occfm.solvers.learner import Factors
from occfm.solvers.targets import new_targets
from occfm.storage.records import new_record, record_state
from occfm.storage.state import State, nest

RECORDS = {
    "members": MEMBERS,
    "dense": DENSE,
    "mix": MIX,
    "target": TARGET,
    "weighting": WEIGHTING,
    "drift": DRIFT,
    "bins": BINS,
    "units": UNITS,
    "blend": BLEND,
    "forms": FORMS,
    "fields": FIELDS,
    "history": HISTORY,
    "history_fit": HISTORY_FIT,
}
"""The records of `Model`. Each is created, stored and restored under its name here."""

_FEATURE_COLUMNS: ColumnLayouts = {
    "weights": (np.float32, (2, LANES)),
    "learned_under": (np.float32, (2,)),
    "cell_of": (np.int32, ()),
    "dense_slots": (np.uint8, ()),
    "bin_slots": (np.uint8, ()),
}
"""The arrays of `Model` that have a row for each feature. The table grows, evicts and stores them."""

_LINEAR_COLUMN = "linear"
"""The table's column for the linear expert's weights."""

BASE = "base"
"""The table's column for the weights as other shards know them. Only a model that merges has it."""

SWEPT_AT_ONCE = 1 << 15
"""In cells. A model with more drops an atom over several calls of `Ensemble.sweep`."""


class Ensemble:
    """Owns all that the solver keeps. `model` is the kernels' view of it, and is replaced as the table grows.

    A mask of atoms has the shape (rank, lanes), and a mask of members (lanes,).
    """

    def __init__(self, logistic: bool, rank: int, max_features: int) -> None:
        self.table = FeatureTable(max_features, {**_FEATURE_COLUMNS, _LINEAR_COLUMN: (np.float64, (2,))})
        self.model = _new_model(logistic, rank, self.table)
        self.window = new_window()
        self.births = np.zeros((rank, LANES), np.int64)
        """The count of examples when each atom was found, which tells it from an earlier one at its index.
        It is zero where there is no atom, and negative for one that no other shard has."""
        self.base_cells: Floats32 | None = None
        """The cells as other shards know them."""
        self.edits: Edits | None = None
        """Kept only while the model is being published, and never stored."""
        self.is_shuffled = False
        """While examples come in no order of time, and perhaps more than once, no history is begun."""

    @property
    def examples(self) -> int:
        """The count of examples learned."""
        return int(self.model.target["count"])

    @property
    def cell_count(self) -> int:
        """The count of features that have a cell."""
        return int(self.model.members["cell_count"])

    @property
    def retiring(self) -> Bools:
        """A mask of the atoms that have been dropped, and that some cells still hold."""
        retiring: Bools = self.model.signs != self.model.live_signs
        return retiring

    def make_room(self, rows: Ints) -> None:
        """Make room for the `UNSEEN` among these rows, and for a cell for each. That may evict features."""
        moves = self.table.make_room(rows, self._release)
        self.model = with_spare_cells(self.model, len(rows), self.table.limit)
        self.follow_table()
        if self.base_cells is not None and len(self.base_cells) < len(self.model.cells):
            self.base_cells = enlarged(self.base_cells, self.cell_count, len(self.model.cells))
        if moves is not None:
            self._follow_eviction(moves)

    def resize_history(self, buckets: int) -> None:
        """Move the history into a table with this many buckets."""
        history = self.model.history
        entries = resized(self.model.entries, buckets, int(history["clock"]))
        history["filled"] = np.count_nonzero(entries["key"])
        self.model = self.model._replace(entries=entries)

    def forget(self, keys: Keys) -> None:
        """Erase these features, and their history."""
        if len(keys):
            words, latest = words_of(self.model.entries), self.model.history["latest_keys"]
            words[involving(words[:, 0], keys)] = 0
            latest[involving(latest, keys)] = 0
            if self.edits is not None:
                self.edits.keys.append(keys)
        moves = self.table.remove(keys, self._release)
        if moves is not None:
            self._follow_eviction(moves)

    def _follow_eviction(self, moves: RowMoves) -> None:
        self.window.follow_eviction(moves)
        release_evicted(self.model, moves)
        mark_slots(self.model.bins, self.table)

    def follow_table(self) -> None:
        """Point `model` at the table's arrays, after those have been replaced."""
        columns = self.table.columns
        linear = self.model.linear._replace(weights=columns[_LINEAR_COLUMN])
        self.model = self.model._replace(linear=linear, **{name: columns[name] for name in _FEATURE_COLUMNS})

    def weight_columns(self) -> list[Floats32]:
        """Views of the members' weights, and of their base if the model merges."""
        return [self.table.column(name) for name in ("weights", BASE) if name in self.table.columns]

    def note_edited(self, rows: Ints | NDArray[np.int32]) -> None:
        """Log that these rows of the table change, although no example may have them."""
        if self.edits is not None:
            self.edits.keys.append(self.table.keys[rows])

    def add_atoms(self, proposals: list[Proposal], unmerged_members: Bools) -> None:
        """Install new atoms in place of any at their indices. Those of `unmerged_members` stay on this shard.

        If the old atoms take time to go, nothing is installed, and a later linear step fills their room.
        """
        atoms = np.any([proposal.signs for proposal in proposals], axis=0)
        self.drop_atoms(atoms)
        if self.retiring.any():
            return
        self.births[atoms] = self.examples
        self.births[atoms & unmerged_members] = -self.examples
        for proposal in proposals:
            install(self.model, proposal)
            self.note_edited(self.model.owners[proposal.cells])
        self.model.live_signs[:] = self.model.signs

    def drop_atoms(self, atoms: Bools) -> None:
        """Retire atoms. In a large model they leave the window's features now, and the others in `sweep`."""
        model = self.model
        if not model.live_signs[atoms].any():
            return
        model.live_signs[atoms] = 0
        self.births[atoms] = 0
        model.members["cells_to_sweep"] = self.cell_count
        if self.cell_count > SWEPT_AT_ONCE:
            recent_rows, _ = self.window.distinct_rows()
            self._clear_retiring(cells_of(model, recent_rows))
        self.sweep()

    def sweep(self) -> None:
        """Take the retiring atoms out of the next stretch of cells. After the last, their room is free."""
        members = self.model.members
        stop = int(members["cells_to_sweep"])
        start = max(stop - SWEPT_AT_ONCE, 0)
        members["cells_to_sweep"] = start
        self._clear_retiring(np.arange(start, stop))
        if start == 0:
            self.model.signs[:] = self.model.live_signs

    def reset_members(self, members: Bools) -> None:
        """Make these members forget all that they have learned."""
        model = self.model
        for array in (model.signs, model.live_signs, self.births, model.dense["squares"]):
            array[:, members] = 0
        model.members["bias"][members] = 0
        model.members["bias_curvature"][members] = 0
        weight_factors, cell_factors = self.ones()
        weight_factors[:, members] = 0
        cell_factors[:, members] = 0
        self._rescale(weight_factors, cell_factors)

    def renew_unit(self) -> None:
        """Move to the labels' present mean and spread, without changing any member's prediction."""
        model, target = self.model, self.model.target
        unit = math.sqrt(target["variance"])
        ratio = target["unit"] / unit
        weight_factors, cell_factors = self.ones()
        weight_factors[WEIGHT] = ratio
        cell_factors[ATOMS:] = math.sqrt(ratio)
        self._rescale(weight_factors, cell_factors)
        model.dense["squares"] *= ratio
        model.members["bias"] = model.members["bias"] * ratio + (target["offset"] - target["mean"]) / unit
        target["unit"] = unit
        target["offset"] = target["mean"]

    def recount_norms(self) -> None:
        """Work out the norms' running sums afresh, after weights or cells have been changed directly."""
        self._rescale(*self.ones())

    def ones(self) -> tuple[Floats32, Floats32]:
        """Factors that change nothing, in the shapes of one feature's weights and of one cell."""
        return np.ones((2, LANES), np.float32), np.ones(self.model.cells.shape[1:], np.float32)

    def factors(self, rows: Ints | slice) -> Factors:
        """The published model, at these rows of the table."""
        model, dense = self.model, self.model.dense
        form = model.forms["published"]
        of_members = form[:LANES]

        w0 = form[OFFSET] + model.members["bias"] @ of_members + form[OF_LINEAR] * model.linear.bias[VALUE]
        w = np.einsum("ij,j->i", model.weights[rows, WEIGHT], of_members)
        w += form[OF_LINEAR] * model.linear.weights[rows, VALUE]

        # Each atom of each member that counts becomes a column of U.
        atoms, lanes = np.nonzero(model.signs * of_members)
        cells = model.cell_of[rows] - 1
        has_cell = cells >= 0
        u = np.zeros((len(cells), len(atoms)))
        u[has_cell] = model.cells[cells[has_cell, None], ATOMS + atoms, lanes]
        u *= np.sqrt(np.abs(of_members[lanes]))
        signs = model.signs[atoms, lanes] * np.sign(of_members[lanes])

        square_weights = (dense["squares"] @ of_members)[dense["square_slot"]]
        diagonal = 2 * square_weights[model.dense_slots[rows]] - np.einsum("ij,ij,j->i", u, u, signs)
        return Factors(self.table.index.keys[rows].copy(), float(w0), w, u, signs, diagonal)

    def state(self) -> State:
        """What `restore_ensemble` takes. Most of its arrays are views of live memory."""
        model = self.model
        cells = {"own": model.cells[: self.cell_count]}
        if self.base_cells is not None:
            cells[BASE] = self.base_cells[: self.cell_count]
        atoms: dict[str, NDArray[Any]] = {
            "signs": model.signs,
            "live_signs": model.live_signs,
            "births": self.births,
        }
        experts = {"hedge": model.hedge, "bias": model.linear.bias, "targets": model.linear.targets}
        return nest(
            table=self.table.state(),
            cells=State({}, cells),
            entries=State({}, {"words": words_of(model.entries)}),
            window=State({}, self.window.filled()),
            atoms=State({}, atoms),
            experts=State({}, experts),
            **{name: record_state(getattr(model, name), STORED_NAMES) for name in RECORDS},
        )

    def _release(self, moves: RowMoves) -> None:
        """Take the features that are about to be evicted out of the norms, and free their cells."""
        of_members, of_linear = self._squared_weights(moves.gone)
        self.model.members["weight_square"] -= of_members
        self.model.members["linear_square"] -= of_linear
        self.note_edited(moves.gone)
        release_cells(self.model, moves, self.base_cells)

    def _squared_weights(self, rows: Ints | slice) -> tuple[Floats, float]:
        """These rows' part of ‖w‖², for each member and for the linear expert."""
        weights = self.model.weights[rows, WEIGHT]
        linear = self.model.linear.weights[rows, VALUE]
        of_members = np.einsum("ij,ij->j", weights, weights, dtype=np.float64)
        return of_members, float(np.einsum("i,i", linear, linear))

    def _clear_retiring(self, cells: Ints) -> None:
        _, factors = self.ones()
        factors[ATOMS:] = ~self.retiring
        # A member that has lost every atom starts again with full gains.
        loses_all = self.retiring.any(axis=0) & ~self.model.live_signs.any(axis=0)
        factors[ATOM_CURVATURE] = ~loses_all
        self._rescale_cells(cells, factors)

    def _rescale(self, weight_factors: Floats32, cell_factors: Floats32) -> None:
        """Multiply every feature's weights and every cell, and count the norms afresh."""
        for column in self.weight_columns():
            column *= weight_factors
        members = self.model.members
        members["weight_square"], members["linear_square"] = self._squared_weights(slice(self.table.count))
        self._rescale_cells(np.arange(self.cell_count), cell_factors)
        if self.edits is not None:
            self.edits.weight_factors *= weight_factors

    def _rescale_cells(self, cells: Ints, factors: Floats32) -> None:
        rescale_cells(self.model, cells, factors)
        if self.base_cells is not None:
            self.base_cells[cells] *= factors
        if self.edits is not None and len(cells) == self.cell_count:
            self.edits.cell_factors *= factors
        else:
            self.note_edited(self.model.owners[cells])


def _new_model(logistic: bool, rank: int, table: FeatureTable) -> Model:
    model = Model(
        **{name: new_record(dtype) for name, dtype in RECORDS.items()},
        **{name: table.columns[name] for name in _FEATURE_COLUMNS},
        entries=new_entries(),
        hedge=new_hedge(EXPERTS),
        linear=LinearModel(logistic, table.columns[_LINEAR_COLUMN], np.zeros(3), new_targets()),
        cells=np.zeros((0, ATOMS + rank, LANES), np.float32),
        owners=np.zeros(0, np.int32),
        signs=aligned_zeros((rank, LANES), np.float32),
        live_signs=aligned_zeros((rank, LANES), np.float32),
    )
    for name in Hyperparameters._fields:
        model.members[name] = [getattr(member, name) for member in MEMBER_HYPERPARAMETERS]
    model.members["width"] = 1.0
    model.target["logistic"] = logistic
    model.target["unit"] = 1.0 if logistic else 0.0  # A regression's is unknown until two labels differ.
    model.target["noise"] = 1.0
    model.forms["radius"] = 1.0
    start_dense(model.dense)
    start_mix(model.mix)
    start_fields(model.fields)
    start_history(model.history)
    start_blend(model.blend)
    return model
