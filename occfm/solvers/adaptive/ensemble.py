"""The members with their table, and the changes that reach every feature's cell."""

import math
from typing import Self

import numpy as np

from occfm.features.table import FeatureTable, aligned_zeros
from occfm.kernels.arrays import Bools, Floats32, Ints
from occfm.kernels.lanes import LANES
from occfm.solvers.adaptive.dense_covariance import DENSE, release_evicted, start_dense
from occfm.solvers.adaptive.drift import DRIFT
from occfm.solvers.adaptive.linear_step import Proposal, install
from occfm.solvers.adaptive.members import rescale_cells
from occfm.solvers.adaptive.mix import MIX, start_mix
from occfm.solvers.adaptive.model import (
    ATOM_CURVATURE,
    ATOMS,
    MEMBERS,
    WEIGHT,
    Model,
    fields_of,
    fill_record,
    new_record,
)
from occfm.solvers.adaptive.recipes import RECIPES, Recipe
from occfm.solvers.adaptive.target import TARGET
from occfm.solvers.adaptive.window import new_window
from occfm.solvers.learner import Factors
from occfm.storage.state import State, nest

BASE = "base"
"""The table's column for cells as other shards know them. Only a shard has it."""

_RECORDS = {"members": MEMBERS, "dense": DENSE, "mix": MIX, "target": TARGET, "drift": DRIFT}


class Ensemble:
    def __init__(self, logistic: bool, rank: int, max_features: int) -> None:
        columns = {"cells": (np.float32, (ATOMS + rank, LANES)), "dense_slots": (np.uint8, ())}
        self.table = FeatureTable(max_features, columns)
        self.window = new_window()
        records = {name: new_record(dtype) for name, dtype in _RECORDS.items()}
        self.model = model = Model(
            **records, **self.table.columns, signs=aligned_zeros((rank, LANES), np.float32)
        )
        self.births = np.zeros((rank, LANES), np.int64)
        """When each atom was found, which tells it from an earlier one in its place. Zero for none, and
        negative for one that no other shard has."""
        for name in Recipe._fields:
            model.members[name] = [getattr(recipe, name) for recipe in RECIPES]
        model.members["width"] = model.target["noise"] = model.mix["radius"] = 1.0
        model.target["logistic"] = model.target["unit"] = logistic
        start_dense(model.dense)
        start_mix(model.mix)

    @property
    def examples(self) -> int:
        return int(self.model.target["count"])

    def make_room(self, rows: Ints) -> None:
        moves = self.table.make_room(rows)
        self._follow_table()
        if moves is not None:
            self.window.follow_eviction(moves)
            release_evicted(self.model, moves)
            rescale_cells(self.model, self.table.count, self._ones())

    def add_atoms(self, proposals: list[Proposal], private: Bools) -> None:
        places = np.any([proposal.signs for proposal in proposals], axis=0)
        self.drop_atoms(places)
        self.births[places] = self.examples
        self.births[places & private] = -self.examples
        for proposal in proposals:
            install(self.model, proposal)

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

    def factors(self) -> Factors:
        model, cells = self.model, self.table.column("cells")
        weights, dense = model.mix["published"], model.dense
        atoms, lanes = np.nonzero(model.signs * weights)
        u = cells[:, ATOMS + atoms, lanes] * np.sqrt(np.abs(weights[lanes]))
        signs = model.signs[atoms, lanes] * np.sign(weights[lanes])
        diagonal = -np.einsum("ij,ij,j->i", u, u, signs)
        squares = np.flatnonzero(dense["is_square"])
        diagonal[dense["rows"][squares]] += 2 * dense["squares"][squares] @ weights
        w0 = float(model.mix["offset"] + model.members["bias"] @ weights)
        w = np.einsum("ij,j->i", cells[:, WEIGHT], weights)
        return Factors(self.table.keys.copy(), w0, w, u, signs, diagonal)

    def state(self) -> State:
        return nest(
            table=self.table.state(),
            window=State({}, self.window.filled()),
            atoms=State({}, {"signs": self.model.signs, "births": self.births}),
            **{name: State({}, fields_of(getattr(self.model, name))) for name in _RECORDS},
        )

    @classmethod
    def restore(cls, max_features: int, state: State) -> Self:
        atoms = state.part("atoms").arrays
        ensemble = cls(False, len(atoms["signs"]), max_features)
        ensemble.model.signs[:], ensemble.births[:] = atoms["signs"], atoms["births"]
        for name in _RECORDS:
            fill_record(getattr(ensemble.model, name), state.part(name).arrays)
        for name, array in state.part("window").arrays.items():
            getattr(ensemble.window, name)[: len(array)] = array
        ensemble.table = FeatureTable.restore(max_features, state.part("table"))
        ensemble._follow_table()
        if ensemble.table.count > max_features:
            ensemble.make_room(np.zeros(0, np.int64))
        return ensemble

    def _follow_table(self) -> None:
        self.model = self.model._replace(
            cells=self.table.columns["cells"], dense_slots=self.table.columns["dense_slots"]
        )

    def _ones(self) -> Floats32:
        return np.ones(self.model.cells.shape[1:], np.float32)

    def _rescale(self, factors: Floats32) -> None:
        rescale_cells(self.model, self.table.count, factors)
        if BASE in self.table.columns:
            self.table.column(BASE)[:] *= factors
