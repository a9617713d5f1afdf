"""Merging shards by feature key, with no shard waiting for another. `merge_rule.py` has the formula.

A **model delta** holds only what its sender learned from its own examples since its last one, so evidence
never comes back to the shard that gathered it.

Atoms can be merged only if they mean the same everywhere, so each member's are chosen by one shard. Until
that shard's first delta arrives, the others choose stand-ins, which are never merged.
"""

import math
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from occfm.features.scaling import SCALE, SCALE_FIELDS
from occfm.features.table import FeatureTable
from occfm.kernels.arrays import Bools, Ints, enlarged
from occfm.kernels.lanes import LANES
from occfm.solvers.adaptive.bins import SIXTEENTHS, adopt_edges
from occfm.solvers.adaptive.cells import cells_of
from occfm.solvers.adaptive.ensemble import BASE, Ensemble
from occfm.solvers.adaptive.history.entries import WORDS
from occfm.solvers.adaptive.history.sharing import entries_since, merge_entries
from occfm.solvers.adaptive.merge_rule import STEPS, Parameters, apply_delta, insert_features, pack_delta
from occfm.solvers.adaptive.migrations import upgraded_delta
from occfm.storage.checked import array_in, count_in, require, value_in
from occfm.storage.state import State


@dataclass
class ShardRole:
    """Which of the merging models this one is, and what it has sent. The fields' names are stored keys."""

    shard: int = 0
    shards: int = 1
    shared_at: int = 0
    """The table's clock at the last delta. Rows used since then have changed."""
    shared_weight: float = 0.0
    """The total weight of the labels at the last delta."""
    heard: list[int] = field(default_factory=list)
    """The peers whose deltas have begun to arrive."""
    history_shared_at: int = 0
    """The history's clock at the last delta."""

    @classmethod
    def restore(cls, state: State) -> Self:
        """Raises `CorruptFile` if the state is unsound."""
        shard = count_in(state, "shard")
        shards = count_in(state, "shards")
        heard = value_in(state, "heard", list)
        require(shard < shards and all(type(peer) is int for peer in heard), "its shards do not add up")
        shared_at = value_in(state, "shared_at", int)
        shared_weight = value_in(state, "shared_weight", float)
        return cls(shard, shards, shared_at, shared_weight, heard, count_in(state, "history_shared_at"))

    def chosen_by(self, shard: int) -> Bools:
        """A mask of the members whose atoms a shard chooses."""
        chosen: Bools = (np.arange(LANES) - 1) % self.shards == shard
        return chosen

    def stood_in_for(self) -> Bools:
        """A mask of the members of peers not yet heard from. This shard chooses their atoms meanwhile."""
        standing_in: Bools = ~np.any([self.chosen_by(shard) for shard in (self.shard, *self.heard)], axis=0)
        return standing_in

    def mark_changed(self, table: FeatureTable, examples: int) -> None:
        """Make sure that the features of the last `examples` examples go into the next delta."""
        self.shared_at = min(self.shared_at, table.clock - examples)


def join(ensemble: Ensemble, shard: int, shards: int) -> ShardRole:
    """Make the model one of `shards` that merge, with all that it knows now as its base."""
    if not 0 <= shard < shards:
        raise ValueError(f"there is no shard {shard} among {shards}")
    model, table = ensemble.model, ensemble.table
    np.abs(ensemble.births, out=ensemble.births)
    if shards == 1:
        table.columns.pop(BASE, None)
        ensemble.base_cells = None
        return ShardRole()
    table.add_column(BASE, table.columns["weights"])
    ensemble.base_cells = enlarged(model.cells, ensemble.cell_count, len(model.cells))
    return ShardRole(
        shard, shards, table.clock, float(model.target["weight"]), [], int(model.history["clock"])
    )


def make_delta(ensemble: Ensemble, role: ShardRole) -> State:
    """The model delta since the last call. It holds no view of live memory."""
    model, table = ensemble.model, ensemble.table
    rows = np.flatnonzero(table.index.used[: table.count] > role.shared_at)
    cells = cells_of(model, rows)
    packed = Parameters(
        weights=np.empty((len(rows), STEPS + 1, LANES), np.float32),
        cells=np.empty((len(cells), STEPS + len(model.signs), LANES), np.float32),
    )
    pack_delta(model, _base(ensemble), rows, cells, math.sqrt(model.members["width"]), packed)

    total_weight = float(model.target["weight"])
    values = {
        "offset": float(model.target["offset"]),
        "unit": float(model.target["unit"]),
        "weight": total_weight - role.shared_weight,
    }
    history = entries_since(ensemble, role.history_shared_at)
    role.history_shared_at = int(model.history["clock"])
    role.shared_at = table.clock
    role.shared_weight = total_weight
    has_edges = model.bins["has_edges"] > 0
    arrays = {
        "keys": table.keys[rows],
        "scales": table.index.scales[rows].view(np.float64),
        "has_cell": (model.cell_of[rows] > 0).view(np.uint8),
        "weights": packed.weights,
        "cells": packed.cells,
        "signs": model.live_signs.copy(),
        "births": ensemble.births.copy(),
        "bias": model.members["bias"].copy(),
        "mix": model.mix["weights"].copy(),
        "binned": model.bins["keys"][has_edges],
        "edges": model.bins["edges"][has_edges],
        "history": history,
    }
    return State(values, arrays)


def merge_delta(ensemble: Ensemble, role: ShardRole, peer: int, delta: State) -> None:
    """Merge a peer's model delta. One that is unsound or of another rank raises before anything changes."""
    delta = _checked(upgraded_delta(delta))
    _base(ensemble)
    our_rank, their_rank = len(ensemble.model.signs), len(delta.arrays["signs"])
    if their_rank != our_rank:
        raise ValueError(
            f"shard {peer} has rank {their_rank} and this one has {our_rank}, so they cannot merge"
        )
    role.heard = sorted({*role.heard, peer})
    adopted = _adopt_atoms(ensemble, role.chosen_by(peer), delta)
    merge_entries(ensemble, delta.arrays["history"], role.history_shared_at)

    target = ensemble.model.target
    if target["unit"] == 0.0:  # This shard has yet to see two labels that differ.
        target["offset"] = delta.values["offset"]
        target["unit"] = delta.values["unit"]
    if delta.values["unit"] == 0.0 or delta.values["weight"] == 0.0:
        return
    ratio = delta.values["unit"] / target["unit"]
    _merge_features(ensemble, role, delta, adopted, ratio)
    _merge_bias_and_mix(ensemble, delta, ratio)


def _checked(delta: State) -> State:
    value_in(delta, "offset", float)
    for name in ("unit", "weight"):
        require(value_in(delta, name, float) >= 0, f"the model delta's {name} is negative")
    count = len(array_in(delta, "keys", np.uint64, (None,)))
    binned = len(array_in(delta, "binned", np.uint64, (None,)))
    rank = len(array_in(delta, "signs", np.float32, (None, LANES)))
    cells = int(np.count_nonzero(array_in(delta, "has_cell", np.uint8, (count,))))
    layouts: dict[str, tuple[type, tuple[int, ...]]] = {
        "keys": (np.uint64, (count,)),
        "scales": (np.float64, (count * SCALE_FIELDS,)),
        "has_cell": (np.uint8, (count,)),
        "weights": (np.float32, (count, STEPS + 1, LANES)),
        "cells": (np.float32, (cells, STEPS + rank, LANES)),
        "signs": (np.float32, (rank, LANES)),
        "births": (np.int64, (rank, LANES)),
        "bias": (np.float32, (LANES,)),
        "mix": (np.float64, (LANES,)),
        "binned": (np.uint64, (binned,)),
        "edges": (np.float32, (binned, SIXTEENTHS - 1)),
        "history": (np.uint64, (len(array_in(delta, "history", np.uint64, (None, WORDS))), WORDS)),
    }
    return State(delta.values, {name: array_in(delta, name, *layout) for name, layout in layouts.items()})


def _base(ensemble: Ensemble) -> Parameters:
    if ensemble.base_cells is None:
        raise ValueError("a model must join its shards before it can merge with them")
    return Parameters(ensemble.table.columns[BASE], ensemble.base_cells)


def _adopt_atoms(ensemble: Ensemble, senders_members: Bools, delta: State) -> Bools:
    """Make way for the atoms that the sender has chosen since its last delta, and return a mask of them."""
    atoms: Bools = senders_members & (delta.arrays["births"] != ensemble.births)
    ensemble.drop_atoms(atoms)
    atoms &= ~ensemble.retiring  # A later delta fills those.
    model = ensemble.model
    model.signs[atoms] = model.live_signs[atoms] = delta.arrays["signs"][atoms]
    ensemble.births[atoms] = delta.arrays["births"][atoms]
    in_use = np.flatnonzero(model.signs.any(axis=1))
    model.members["rank"] = np.max(in_use + 1, initial=model.members["rank"])
    atoms &= model.signs != 0
    return atoms


def _merge_features(ensemble: Ensemble, role: ShardRole, delta: State, adopted: Bools, ratio: float) -> None:
    """Merge all that has a row for each feature: weights, cells, scales, and the edges of bins."""
    table, given = ensemble.table, delta.arrays
    keys = given["keys"][: table.limit]
    has_cell = given["has_cell"][: len(keys)] != 0
    rows = table.rows_of(keys)
    evictions = table.evictions
    ensemble.make_room(rows)
    if table.evictions != evictions:
        rows = table.rows_of(keys)
    model = ensemble.model
    insert_features(model, table.index, keys, rows, has_cell, role.shared_at)
    ensemble.note_edited(rows)

    common = (given["births"] == ensemble.births) & (ensemble.births > 0) & ~adopted
    masks = np.array([common, adopted], np.float32)
    packed = Parameters(given["weights"], given["cells"])
    apply_delta(model, _base(ensemble), rows, cells_of(model, rows[has_cell]), packed, masks, ratio)
    _merge_scales(table, rows, given["scales"].view(SCALE)[: len(keys)])
    adopt_edges(model.bins, table, given["binned"], given["edges"])


def _merge_scales(table: FeatureTable, rows: Ints, given: NDArray[Any]) -> None:
    """Shards see the same spread of values, but must agree on which features are centred."""
    is_number = given["count"] != 0
    rows, given = rows[is_number], given[is_number]
    scales = table.index.scales
    is_new = scales["count"][rows] == 0
    scales[rows[is_new]] = given[is_new]
    scales["absences"][rows] = np.maximum(scales["absences"][rows], given["absences"])


def _merge_bias_and_mix(ensemble: Ensemble, delta: State, ratio: float) -> None:
    """Every example bears on these, so only a shard with few examples of its own needs much of a peer's."""
    members, mix, target = ensemble.model.members, ensemble.model.mix, ensemble.model.target
    fraction = delta.values["weight"] / (delta.values["weight"] + target["weight"])
    bias = delta.arrays["bias"] * ratio + (delta.values["offset"] - target["offset"]) / target["unit"]
    members["bias"] += fraction * (bias - members["bias"])
    mix["weights"] += fraction * (delta.arrays["mix"] - mix["weights"])
