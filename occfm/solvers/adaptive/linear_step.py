"""The linear step of conditional gradient, for all members at once: the atoms that the gradient asks for."""

from typing import NamedTuple

import numpy as np

from occfm.features.keys import FIRST_GIVEN
from occfm.kernels.arrays import Bools, Floats, Floats32, Ints, Keys
from occfm.kernels.jit import kernel
from occfm.kernels.lanes import LANES, accumulate, load, magnitude, splat, store
from occfm.solvers.adaptive.gradient import (
    CURVATURE,
    GRADIENT,
    GradientOperator,
    extreme_vectors,
    take_gradient,
)
from occfm.solvers.adaptive.model import ATOMS, SELF, Model
from occfm.solvers.adaptive.window import Window

_CANDIDATES = 6
_PRIOR_CURVATURE = 5.0
_ENTRIES_FOR_FREE_PLACES = 16384
"""These steps come thick and fast, and refinement makes up for a rough start."""
_HELD_OUT = 0.25
_CLEAR_GAIN = 10.0
"""In log-likelihood. An atom that refinement has shaped gives way only to one this much better."""


class Proposal(NamedTuple):
    """At most one new atom for each member."""

    cells: Ints
    entries: Floats32
    """(cells, lanes)."""
    signs: Floats32
    """(rank, lanes): the new atom's sign at its place, and zero elsewhere."""


def propose_atoms(model: Model, window: Window, keys: Keys, choosing: Bools) -> list[Proposal]:
    """New atoms for the members that are `choosing`: in free places while there are any, then as swaps.

    The gradient's own examples flatter any eigenvector, so swaps are judged on examples held out.
    """
    free = model.signs == 0
    swapping = not free[:, choosing].any()
    window = window if swapping else window.ending(_ENTRIES_FOR_FREE_PLACES)
    searched = window.size - int(swapping * _HELD_OUT * window.size)
    operator, costs = take_gradient(model, window, searched)
    keys = keys[model.owners[operator.places]]
    # Scaling by curvature keeps frequent features from taking every atom.
    scales = 1 / np.sqrt(operator.diagonals[:, CURVATURE] + np.float32(_PRIOR_CURVATURE))
    scales[keys < FIRST_GIVEN] *= model.members["binned"]
    salted = keys + np.uint64(model.target["count"])
    vectors = extreme_vectors(operator, scales, salted, _CANDIDATES)
    vectors *= scales
    costs = costs if swapping else np.where(free, 0.0, np.inf)
    lanes, proposals = np.arange(LANES), []
    for vector in vectors:
        steps, gains = _line_search(model, operator, searched if swapping else 0, vector)
        places = costs.argmin(axis=0)
        taken = choosing & (gains > np.maximum(costs[places, lanes], 0.0) + swapping * _CLEAR_GAIN)
        if taken.any():
            signs = np.zeros_like(model.signs)
            signs[places, lanes] = np.sign(steps) * taken
            costs[signs != 0] = np.inf
            vector *= np.sqrt(np.abs(steps)).astype(np.float32)
            proposals.append(Proposal(operator.places, vector, signs))
    return proposals


def _line_search(
    model: Model, operator: GradientOperator, first: int, vector: Floats32
) -> tuple[Floats, Floats]:
    """Each member's step along v vᵀ, and the fall in loss that a whole Newton step would bring.

    The step is shorter: a young atom is mostly noise, and refinement lengthens one that is not.
    """
    moments = np.zeros((3, LANES))
    _measure(operator, first, vector, moments)
    gradient, curvature, square = moments
    members = model.members
    width = members["width"] + members["bin_width"] * members["binned"].astype(np.float64)
    prior = members["atom_prior"] / width ** (1 + members["thinning"])
    largest_entry = np.minimum(np.minimum(0.1, 0.4 / np.sqrt(width)), 0.5 * np.sqrt(prior))
    limit = largest_entry**2 * len(vector) / np.maximum(square, 1e-30)
    steps = np.clip(-gradient / np.maximum(curvature, 1e-30), -limit, limit)
    return steps, 0.5 * gradient**2 / np.maximum(curvature, 1e-30) * (steps != 0)


@kernel
def _measure(operator: GradientOperator, first: int, vector: Floats32, moments: Floats) -> None:
    """Σ g z, Σ h z² and ‖vector‖², where z is the vector's term of an example's score as an atom."""
    for example in range(first, len(operator.derivatives)):
        total = squares = splat(0.0)
        for at in range(np.uint64(operator.bounds[example]), np.uint64(operator.bounds[example + 1])):
            part = load(vector, operator.columns[at]) * operator.values[at]
            total += part
            squares += part * part
        term = 0.5 * (total * total - squares)
        accumulate(moments, 0, load(operator.derivatives, example, GRADIENT) * term)
        accumulate(moments, 1, load(operator.derivatives, example, CURVATURE) * term * term)
    for column in range(len(vector)):
        accumulate(moments, 2, load(vector, column) * load(vector, column))


@kernel
def install(model: Model, proposal: Proposal) -> None:
    """Write the new atoms into their places, which must hold zeros."""
    members = model.members
    for atom in range(len(proposal.signs)):
        signs, wanted = load(proposal.signs, atom), False
        for lane in range(LANES):
            wanted |= proposal.signs[atom, lane] != 0.0
        if not wanted:
            continue
        members.rank = max(members.rank, atom + 1)
        store(model.signs, atom, load(model.signs, atom) + signs)
        for at in range(len(proposal.cells)):
            cell, entries = model.cells[proposal.cells[at]], load(proposal.entries, at) * magnitude(signs)
            old = load(cell, SELF)
            new = old + signs * entries * entries
            store(cell, ATOMS + atom, load(cell, ATOMS + atom) + entries)
            store(cell, SELF, new)
            accumulate(members.atom_mass, entries * entries + (magnitude(new) - magnitude(old)))
