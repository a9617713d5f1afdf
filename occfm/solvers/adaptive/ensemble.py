"""The members with their table, and the changes that reach every feature's cell."""

import math
from typing import Self

import numpy as np

from occfm.features.table import FeatureTable
from occfm.kernels.arrays import Bools, Floats32, Ints, aligned_zeros
from occfm.kernels.lanes import LANES
from occfm.solvers.adaptive.bins import BINS, mark_slots
from occfm.solvers.adaptive.blend import BLEND, start_blend
from occfm.solvers.adaptive.dense_covariance import DENSE, check_slots, release_evicted, start_dense
from occfm.solvers.adaptive.drift import DRIFT
from occfm.solvers.adaptive.edits import Edits
from occfm.solvers.adaptive.linear_step import Proposal, install
from occfm.solvers.adaptive.members import rescale_cells
from occfm.solvers.adaptive.mix import MIX, start_mix
from occfm.solvers.adaptive.model import (
    ATOM_CURVATURE,
    ATOMS,
    MEMBERS,
    WEIGHT,
    WEIGHT_CURVATURE,
    Model,
)
from occfm.solvers.adaptive.publishing import EXPERTS, FORMS, OF_LINEAR, OFFSET
from occfm.solvers.adaptive.recipes import LINEAR, RECIPES, Recipe
from occfm.solvers.adaptive.target import TARGET
from occfm.solvers.adaptive.window import new_window
from occfm.solvers.baselines.linear import CURVATURE, VALUE, LinearModel
from occfm.solvers.hedge import new_hedge
from occfm.solvers.learner import Factors
from occfm.solvers.targets import new_targets
from occfm.storage.checked import array_in, require_within
from occfm.storage.migrations import adaptive_from_format_1
from occfm.storage.records import fill_record, new_record, record_state
from occfm.storage.state import State, nest

BASE = "base"
"""The table's column for cells as other shards know them. Only a shard has it."""

_RECORDS = {
    "members": MEMBERS,
    "dense": DENSE,
    "mix": MIX,
    "target": TARGET,
    "drift": DRIFT,
    "bins": BINS,
    "blend": BLEND,
    "forms": FORMS,
}


class Ensemble:
    """Owns all that the solver keeps. `model` is the kernels' view of it, and changes with the table."""

    def __init__(self, logistic: bool, rank: int, max_features: int) -> None:
        self.table = FeatureTable(
            max_features,
            {
                "cells": (np.float32, (ATOMS + rank, LANES)),
                "dense_slots": (np.uint8, ()),
                "bin_slots": (np.uint8, ()),
                "linear": (np.float64, (2,)),
            },
        )
        self.window = new_window()
        columns = dict(self.table.columns)
        self.model = model = Model(
            **{name: new_record(dtype) for name, dtype in _RECORDS.items()},
            hedge=new_hedge(EXPERTS),
            linear=LinearModel(logistic, columns.pop("linear"), np.zeros(3), new_targets()),
            signs=aligned_zeros((rank, LANES), np.float32),
            **columns,
        )
        self.births = np.zeros((rank, LANES), np.int64)
        """When each atom was found, which tells it from an earlier one in its place. Zero for none, and
        negative for one that no other shard has."""
        self.edits: Edits | None = None
        """Kept only while the model is being published. No part of its state."""
        for name in Recipe._fields:
            model.members[name] = [getattr(recipe, name) for recipe in RECIPES]
        model.members["width"] = model.target["noise"] = model.forms["radius"] = 1.0
        model.target["logistic"] = model.target["unit"] = logistic
        start_dense(model.dense)
        start_mix(model.mix)
        start_blend(model.blend)

    @property
    def examples(self) -> int:
        return int(self.model.target["count"])

    def make_room(self, rows: Ints) -> None:
        moves = self.table.make_room(rows)
        self._follow_table()
        if moves is not None:
            self.window.follow_eviction(moves)
            release_evicted(self.model, moves)
            mark_slots(self.model.bins, self.table)
            rescale_cells(self.model, self.table.count, self._ones())

    def note_edited(self, rows: Ints) -> None:
        """These rows change, though no example may have them."""
        if self.edits is not None:
            self.edits.keys.append(self.table.keys[rows])

    def add_atoms(self, proposals: list[Proposal], private: Bools) -> None:
        places = np.any([proposal.signs for proposal in proposals], axis=0)
        self.drop_atoms(places)
        self.births[places] = self.examples
        self.births[places & private] = -self.examples
        for proposal in proposals:
            install(self.model, proposal)
            self.note_edited(proposal.rows)

    def drop_atoms(self, places: Bools) -> None:
        if self.model.signs[places].any():
            factors = self._ones()
            factors[ATOMS:][places] = self.model.signs[places] = self.births[places] = 0
            # A member that has lost every atom starts again with full gains.
            factors[ATOM_CURVATURE] = ~places.all(axis=0)
            self._rescale(factors)

    def reset_members(self, chosen: Bools) -> None:
        model, factors = self.model, self._ones()
        for array in (factors, model.signs, self.births, model.dense["squares"]):
            array[:, chosen] = 0
        model.members["bias"][chosen] = model.members["bias_curvature"][chosen] = 0
        self._rescale(factors)

    def renew_unit(self) -> None:
        """Move to the labels' present mean and spread, without changing any member's prediction."""
        model, target, factors = self.model, self.model.target, self._ones()
        unit = math.sqrt(target["variance"])
        ratio = target["unit"] / unit
        factors[WEIGHT], factors[ATOMS:] = ratio, math.sqrt(ratio)
        self._rescale(factors)
        model.dense["squares"] *= ratio
        model.members["bias"] = model.members["bias"] * ratio + (target["offset"] - target["mean"]) / unit
        target["unit"], target["offset"] = unit, target["mean"]

    def factors(self, rows: Ints | slice) -> Factors:
        """The published model, at these rows of the table."""
        model, dense, form = self.model, self.model.dense, self.model.forms["published"]
        cells, weights = model.cells[rows], form[:LANES]
        atoms, lanes = np.nonzero(model.signs * weights)
        u = cells[:, ATOMS + atoms, lanes] * np.sqrt(np.abs(weights[lanes]))
        signs = model.signs[atoms, lanes] * np.sign(weights[lanes])
        squares = (dense["squares"] @ weights)[dense["square_slot"]]
        diagonal = 2 * squares[model.dense_slots[rows]] - np.einsum("ij,ij,j->i", u, u, signs)
        w0 = form[OFFSET] + model.members["bias"] @ weights + form[OF_LINEAR] * model.linear.bias[VALUE]
        w = (
            np.einsum("ij,j->i", cells[:, WEIGHT], weights)
            + form[OF_LINEAR] * model.linear.weights[rows, VALUE]
        )
        return Factors(self.table.index.keys[rows].copy(), float(w0), w, u, signs, diagonal)

    def state(self) -> State:
        model = self.model
        return nest(
            table=self.table.state(),
            window=State({}, self.window.filled()),
            atoms=State({}, {"signs": model.signs, "births": self.births}),
            experts=State(
                {}, {"hedge": model.hedge, "bias": model.linear.bias, "targets": model.linear.targets}
            ),
            **{name: record_state(getattr(model, name)) for name in _RECORDS},
        )

    @classmethod
    def restore(cls, logistic: bool, max_features: int, state: State) -> Self:
        signs = array_in(state, "atoms/signs", np.float32, (None, LANES))
        ensemble = cls(logistic, len(signs), max_features)
        model, table = ensemble.model, ensemble.table
        if f"table/columns/{BASE}" in state.arrays:
            table.add_column(BASE, model.cells)
        if was_format_1 := state.version == 1:
            state = ensemble._completed(adaptive_from_format_1(state))
        for name, array in ensemble.state().arrays.items():
            if name.startswith(("atoms/", "experts/")):
                array[:] = array_in(state, name, array.dtype, array.shape)
        for name in _RECORDS:
            fill_record(getattr(model, name), state.part(name))
        table.take_up(state.part("table"))
        ensemble._follow_table()
        ensemble.window.take_up(state.part("window"), table.count)
        require_within("rank", model.members["rank"], 0, len(signs) + 1)
        require_within("count", model.target["count"], 0, 2**62)
        require_within("seen", model.bins["seen"], 0, 2**62)
        check_slots(ensemble.model, table.count)
        table.column("bin_slots")[:] = 0
        mark_slots(model.bins, table)
        if was_format_1:
            ensemble._seed_linear_expert()
        if table.count > max_features:
            ensemble.make_room(np.zeros(0, np.int64))
        return ensemble

    def _completed(self, older: State) -> State:
        """A state of format 1, with this fresh ensemble's values for the parts that it lacks."""
        count, fresh = len(array_in(older, "table/keys", np.uint64, (None,))), self.state().arrays
        parts = ("bins/", "blend/", "forms/", "experts/", "members/bin", "members/linear_square")
        added = {name: array for name, array in fresh.items() if name.startswith(parts)}
        for name in ("table/columns/bin_slots", "table/columns/linear"):
            added[name] = np.zeros((count, *fresh[name].shape[1:]), fresh[name].dtype)
        for name in ("bias_prior", "own_level"):
            added[f"members/{name}"] = np.full(LANES, Recipe._field_defaults[name], np.float32)
        added["forms/radius"] = array_in(older, "mix/radius", np.float64, (1,))
        return older._replace(arrays=older.arrays | added)

    def _seed_linear_expert(self) -> None:
        """From the linear member, so that the blend never leans on an expert that knows nothing."""
        model, cells, target = self.model, self.table.column("cells"), self.model.target
        weights, evidence = self.table.column("linear"), 1.0 if target["logistic"] else target["noise"]
        weights[:, VALUE] = target["unit"] * cells[:, WEIGHT, LINEAR]
        weights[:, CURVATURE] = evidence * cells[:, WEIGHT_CURVATURE, LINEAR]
        model.linear.bias[:] = (
            target["offset"] + target["unit"] * model.members["bias"][LINEAR],
            evidence * model.members["bias_curvature"][LINEAR],
            model.members["width"],
        )
        model.members["linear_square"] = np.square(weights[:, VALUE]).sum()
        if target["count"]:
            model.linear.targets[:] = new_targets(6 * target["unit"], target["mean"])

    def _follow_table(self) -> None:
        columns = self.table.columns
        self.model = self.model._replace(
            linear=self.model.linear._replace(weights=columns["linear"]),
            **{name: columns[name] for name in ("cells", "dense_slots", "bin_slots")},
        )

    def _ones(self) -> Floats32:
        return np.ones(self.model.cells.shape[1:], np.float32)

    def _rescale(self, factors: Floats32) -> None:
        rescale_cells(self.model, self.table.count, factors)
        if BASE in self.table.columns:
            self.table.column(BASE)[:] *= factors
        if self.edits is not None:
            self.edits.factors *= factors
