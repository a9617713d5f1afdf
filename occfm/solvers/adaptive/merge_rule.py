"""How one parameter of a peer is merged, and the kernels that apply that to weights and cells.

For a parameter θ with gain P, let the sender have moved it by Δθ to θ′ on fresh curvature ΔH, and let the
receiver hold curvature R that the sender lacked. The receiver then moves it by

    (Δθ + κP · ΔH · (θ′ − θ)) / (1 + κP · (ΔH + R))

Where evidence is slight, the shards' steps add up. Where it is ample, each shard has made the same
correction, adding would diverge, and this is their average by evidence. κ = 1 would be exact for independent
parameters. It is the root mean square of ‖x‖, since the features of an example all correct the same error.

Each shard keeps a **base**: its parameters as its peers know them. Δθ and ΔH are measured from that.
"""

import math
from typing import NamedTuple

from occfm.features.table import UNSEEN, Index, insert
from occfm.kernels.arrays import Bools, Floats32, Ints, Keys, unsigned
from occfm.kernels.jit import kernel
from occfm.kernels.lanes import Lanes, accumulate, larger, load, store
from occfm.kernels.prefetch import prefetch
from occfm.solvers.adaptive.cells import count_cell, fetch_cell, give_cell
from occfm.solvers.adaptive.field_priors import OF_ATOMS, OF_WEIGHTS
from occfm.solvers.adaptive.members import gain, priors
from occfm.solvers.adaptive.model import ATOM_CURVATURE, ATOMS, WEIGHT, WEIGHT_CURVATURE, Model

_SCALED_GAIN, _FRESH_CURVATURE, _KNOWN_CURVATURE, STEPS = range(4)
"""The parts of a feature's weights, or of a cell, in a model delta: κP, ΔH, and the sender's other curvature.
From `STEPS` on come Δθ + κP · ΔH · θ′, for the weight or for each atom."""

COMMON, ADOPTED = range(2)
"""Masks of the atoms that both shards have, and of those that the receiver takes over from the sender."""

_FETCH_AHEAD = 2
_UNCOUNTED = 1e-4
"""A float32 sum stops growing at last, so ΔH is taken to be at least this fraction of it."""


class Parameters(NamedTuple):
    """The weights and cells of a base, or of a model delta."""

    weights: Floats32
    """(features, parts, lanes)."""
    cells: Floats32
    """(cells, parts, lanes)."""


@kernel
def pack_delta(
    model: Model, base: Parameters, rows: Ints, cells: Ints, kappa: float, delta: Parameters
) -> None:
    """Fill `delta` from these rows of the table and these cells, and bring their base up to date."""
    members = model.members
    floor = load(members.floor)
    weight_prior, atom_prior = priors(members)
    for at in range(len(rows)):
        row = unsigned(rows[at])
        own, old, packed = model.weights[row], base.weights[row], delta.weights[at]
        known = load(old, WEIGHT_CURVATURE)
        prior = weight_prior * _scale_of(model, row, OF_WEIGHTS)
        scaled_gain = kappa * gain(prior, known, load(members.weight_tempering), floor)
        pull = _pack_curvature(packed, scaled_gain, known, load(own, WEIGHT_CURVATURE))
        store(packed, STEPS, load(own, WEIGHT) - load(old, WEIGHT) + pull * load(own, WEIGHT))
        _copy_parts(own, old)
    for at in range(len(cells)):
        _fetch_ahead(model, base, cells, at)
        cell = unsigned(cells[at])
        own, old, packed = model.cells[cell], base.cells[cell], delta.cells[at]
        known = load(old, ATOM_CURVATURE)
        prior = atom_prior * _scale_of(model, model.owners[cell], OF_ATOMS)
        scaled_gain = kappa * gain(prior, known, load(members.atom_tempering), floor)
        pull = _pack_curvature(packed, scaled_gain, known, load(own, ATOM_CURVATURE))
        for atom in range(len(model.signs)):
            entry = load(own, ATOMS + atom)
            store(packed, STEPS + atom, entry - load(old, ATOMS + atom) + pull * entry)
        _copy_parts(own, old)


@kernel
def insert_features(model: Model, index: Index, keys: Keys, rows: Ints, has_cell: Bools, stamp: int) -> None:
    """Give rows to the keys whose `rows` are `UNSEEN`, and cells to those that have one on the sender.

    All count as used at the clock `stamp`. That keeps them from eviction, but is too early for them to go
    into this shard's next delta.
    """
    for at in range(len(rows)):
        if rows[at] == UNSEEN:
            rows[at] = insert(index, keys[at])
        row = unsigned(rows[at])
        index.used[row] = max(index.used[row], stamp)
        if has_cell[at] and model.cell_of[row] <= 0:
            give_cell(model, rows[at])


@kernel
def apply_delta(
    model: Model, base: Parameters, rows: Ints, cells: Ints, delta: Parameters, masks: Floats32, ratio: float
) -> None:
    """Merge `delta` into these rows of the table and these cells.

    `masks` has the shape (2, rank, lanes). `ratio` is the sender's unit over the receiver's.
    """
    for at in range(len(rows)):
        row = unsigned(rows[at])
        own, old, given = model.weights[row], base.weights[row], delta.weights[at]
        pull, damping = _merge_curvature(own, old, WEIGHT_CURVATURE, given)
        before = load(own, WEIGHT)
        _shift(own, old, WEIGHT, damping * (load(given, STEPS) * ratio - pull * before))
        after = load(own, WEIGHT)
        accumulate(model.members.weight_square, (after - before) * (after + before))
    atom_ratio = math.sqrt(ratio)
    for at in range(len(cells)):
        _fetch_ahead(model, base, cells, at)
        cell = unsigned(cells[at])
        own, old, given = model.cells[cell], base.cells[cell], delta.cells[at]
        count_cell(model, own, -1.0)
        pull, damping = _merge_curvature(own, old, ATOM_CURVATURE, given)
        adopted_damping = 1.0 / (1.0 + pull)  # The receiver has no curvature of its own on such an atom.
        for atom in range(model.members.rank):
            step = load(given, STEPS + atom) * atom_ratio - pull * load(own, ATOMS + atom)
            factor = damping * load(masks, COMMON, atom) + adopted_damping * load(masks, ADOPTED, atom)
            _shift(own, old, ATOMS + atom, step * factor)
        count_cell(model, own, 1.0)


@kernel(inline=True)
def _scale_of(model: Model, row: int, part: int) -> float:
    """The scale of a feature's field. One that only peers have learned from has none yet."""
    return float(model.learned_under[row, part]) or 1.0


@kernel(inline=True)
def _pack_curvature(packed: Floats32, scaled_gain: Lanes, known: Lanes, curvature: Lanes) -> Lanes:
    """Write the first three parts, and return κP · ΔH."""
    fresh = larger(curvature - known, 0.0)
    store(packed, _SCALED_GAIN, scaled_gain)
    store(packed, _FRESH_CURVATURE, fresh)
    store(packed, _KNOWN_CURVATURE, known)
    return scaled_gain * (fresh + known * _UNCOUNTED)


@kernel(inline=True)
def _merge_curvature(own: Floats32, old: Floats32, part: int, given: Floats32) -> tuple[Lanes, Lanes]:
    """Add the sender's fresh curvature. Returns κP · ΔH, and one over the rule's denominator."""
    scaled_gain = load(given, _SCALED_GAIN)
    fresh = load(given, _FRESH_CURVATURE)
    known = load(given, _KNOWN_CURVATURE)
    pull = scaled_gain * (fresh + known * _UNCOUNTED)
    unknown_to_sender = larger(load(own, part) - known, 0.0)
    damping = 1.0 / (1.0 + pull + scaled_gain * unknown_to_sender)
    _shift(own, old, part, fresh)
    return pull, damping


@kernel(inline=True)
def _shift(own: Floats32, old: Floats32, part: int, change: Lanes) -> None:
    """Move a parameter and its base together, so that this shard does not pass the change on as its own."""
    store(own, part, load(own, part) + change)
    store(old, part, load(old, part) + change)


@kernel(inline=True)
def _copy_parts(source: Floats32, target: Floats32) -> None:
    for part in range(len(source)):
        store(target, part, load(source, part))


@kernel(inline=True)
def _fetch_ahead(model: Model, base: Parameters, cells: Ints, at: int) -> None:
    cell = cells[min(at + _FETCH_AHEAD, len(cells) - 1)]
    fetch_cell(model, cell)
    for line in range((base.cells.shape[1] + 1) // 2):
        prefetch(base.cells, cell, line)
