"""Scoring an example with every member, and the second-order step that refines the cells that it touches."""

from typing import NamedTuple

from occfm.features.example import Example
from occfm.features.keys import FIRST_GIVEN
from occfm.features.table import UNSEEN
from occfm.kernels.arrays import Floats32, Record
from occfm.kernels.jit import kernel
from occfm.kernels.lanes import (
    LANES,
    Lanes,
    accumulate,
    larger,
    load,
    magnitude,
    rough_power,
    splat,
    store,
)
from occfm.kernels.prefetch import prefetch
from occfm.solvers.adaptive.dense_covariance import find_direction, move_dense
from occfm.solvers.adaptive.model import ATOM_CURVATURE, ATOMS, SELF, WEIGHT, WEIGHT_CURVATURE, Model, Scratch
from occfm.solvers.baselines.linear import VALUE

_WEIGHT_GAIN, _ATOM_GAIN, _ATOM_GRADIENT = range(3)
_WIDTH_MEMORY, _BIN_WIDTH_MEMORY = 65536, 1024


class LossTerms(NamedTuple):
    """What an example's loss says to each member, times the example's weight."""

    gradient: Lanes
    curvature: Lanes
    """The curvature that damps this step."""
    evidence: Lanes
    """The curvature that lowers later gains."""


@kernel(inline=True)
def clear(sums: Floats32, rank: int) -> None:
    for atom in range(rank):
        store(sums, atom, 0.0)


@kernel(inline=True)
def fetch_cell(model: Model, row: int) -> None:
    """Start to bring a cell into the cache. Two parts fill a line."""
    for line in range((ATOMS + model.members.rank + 1) // 2):
        prefetch(model.cells, row, line)


@kernel(inline=True)
def add_feature(model: Model, sums: Floats32, row: int, value: float) -> Lanes:
    """Add a feature's part to each u_jᵀx in `sums`, and return the terms of f that involve it alone."""
    dense, cell, x = model.dense, model.cells[row], splat(value)
    for atom in range(model.members.rank):
        store(sums, atom, load(sums, atom) + x * load(cell, ATOMS + atom))
    square = load(cell, SELF) * -0.5
    if dense.square_count:
        square += load(dense.squares, dense.square_slot[model.dense_slots[row]])
    return x * (load(cell, WEIGHT) + x * square)


@kernel(inline=True)
def pair_terms(model: Model, sums: Floats32) -> Lanes:
    total = splat(0.0)
    for atom in range(model.members.rank):
        total += load(model.signs, atom) * load(sums, atom) * load(sums, atom)
    return 0.5 * total


@kernel(inline=True)
def score_members(model: Model, scratch: Scratch, example: Example, size: int) -> None:
    clear(scratch.sums, model.members.rank)
    total = load(model.members.bias)
    for at in range(size):
        if example.rows[at] != UNSEEN:
            total += add_feature(model, scratch.sums, example.rows[at], example.values[at])
    store(scratch.scores, total + pair_terms(model, scratch.sums))


@kernel(inline=True)
def gain(prior: Lanes, curvature: Lanes, boldness: Lanes, floor: Lanes) -> Lanes:
    """Without boldness and floor, this is the posterior variance."""
    precision = 1.0 + prior * curvature
    return prior * (rough_power(precision, boldness) / precision + floor)


@kernel(inline=True)
def priors(members: Record) -> tuple[Lanes, Lanes]:
    """The prior variances of a weight and of an atom's entry."""
    width = members.width + members.bin_width * load(members.binned)
    thinning = rough_power(width, load(members.thinning))
    return load(members.weight_prior) / width, load(members.atom_prior) / (thinning * width)


@kernel(inline=True)
def observe_width(model: Model, example: Example, bins: int) -> None:
    members, width, bin_width = model.members, 0.0, 0.0
    for at in range(bins):
        bin_width += example.values[at] * example.values[at]
    for at in range(bins, example.size[0]):
        width += example.values[at] * example.values[at]
    memory = min(model.target.count, _WIDTH_MEMORY)
    members.width += (max(width, 1.0) - members.width) / memory
    # Bins begin late and all at once, so their mean must catch up.
    members.bin_width += (bin_width - members.bin_width) / min(memory, _BIN_WIDTH_MEMORY)


@kernel(inline=True)
def keep_own_levels(model: Model, scratch: Scratch, offset_change: float) -> None:
    change = load(model.members.own_level) * offset_change
    store(model.members.bias, load(model.members.bias) - change)
    store(scratch.scores, load(scratch.scores) - change)


@kernel(inline=True)
def _value_to_learn(members: Record, example: Example, at: int) -> Lanes:
    """A bin is zero for the members that do without, so their weights for it stay zero."""
    return (load(members.binned) if example.keys[at] < FIRST_GIVEN else splat(1.0)) * example.values[at]


@kernel(inline=True)
def refine(model: Model, scratch: Scratch, example: Example, size: int, loss: LossTerms) -> float:
    """Move each parameter by −gain · ∂f · gradient / (1 + curvature · Σ gain · ∂f²): it cannot overshoot.

    Returns the example's xᵀΣx in the dense covariance.
    """
    members, joint = model.members, load(model.members.joint)
    spread = find_direction(model, example, size)
    bias_gain = (1.0 - joint) * gain(
        load(members.bias_prior),
        load(members.bias_curvature),
        load(members.weight_boldness),
        load(members.floor),
    )
    damping = 1.0 / (
        1.0 + loss.curvature * (joint * spread + bias_gain + _find_gains(model, scratch, example, size))
    )
    step, evidence = (0.0 - loss.gradient) * damping, loss.evidence * damping
    _move_cells(model, scratch, example, size, step, evidence)
    store(members.bias, load(members.bias) + step * bias_gain)
    store(members.bias_curvature, load(members.bias_curvature) + evidence)
    move_dense(model, step * joint)
    return spread


@kernel(inline=True)
def _find_gains(model: Model, scratch: Scratch, example: Example, size: int) -> Lanes:
    """Note each feature's gains in `scratch.steps`, and return Σ gain · ∂f²."""
    members, floor = model.members, load(model.members.floor)
    weight_prior, atom_prior = priors(members)
    reach = splat(0.0)
    for at in range(size):
        cell, x = model.cells[example.rows[at]], _value_to_learn(model.members, example, at)
        weight_gain = gain(weight_prior, load(cell, WEIGHT_CURVATURE), load(members.weight_boldness), floor)
        weight_gain *= 1.0 - load(members.joint) * min(model.dense_slots[example.rows[at]], 1)
        atom_gain = gain(atom_prior, load(cell, ATOM_CURVATURE), load(members.atom_boldness), floor)
        atom_gradient = splat(0.0)
        for atom in range(members.rank):
            others = load(scratch.sums, atom) - x * load(cell, ATOMS + atom)
            atom_gradient += others * others
        reach += x * x * (weight_gain + atom_gain * atom_gradient)
        store(scratch.steps, at, _WEIGHT_GAIN, weight_gain)
        store(scratch.steps, at, _ATOM_GAIN, atom_gain)
        store(scratch.steps, at, _ATOM_GRADIENT, atom_gradient)
    return reach


@kernel(inline=True)
def _move_cells(
    model: Model, scratch: Scratch, example: Example, size: int, step: Lanes, evidence: Lanes
) -> None:
    rank, signs, steps = model.members.rank, model.signs, scratch.steps
    atoms = weight_growth = mass_growth = splat(0.0)
    for atom in range(rank):
        atoms += magnitude(load(signs, atom))
    atom_evidence = evidence / larger(atoms, 1.0)  # A feature's atoms share one sum: their mean.
    for at in range(size):
        cell, x = model.cells[example.rows[at]], _value_to_learn(model.members, example, at)
        store(cell, WEIGHT_CURVATURE, load(cell, WEIGHT_CURVATURE) + x * x * evidence)
        fresh = x * x * atom_evidence * load(steps, at, _ATOM_GRADIENT)
        store(cell, ATOM_CURVATURE, load(cell, ATOM_CURVATURE) + fresh)
        old = load(cell, WEIGHT)
        new = old + step * x * load(steps, at, _WEIGHT_GAIN)
        store(cell, WEIGHT, new)
        weight_growth += (new - old) * (new + old)
        atom_step = step * x * load(steps, at, _ATOM_GAIN)
        own = growth = splat(0.0)
        for atom in range(rank):
            old, sign = load(cell, ATOMS + atom), load(signs, atom)
            new = old + atom_step * sign * (load(scratch.sums, atom) - x * old)
            store(cell, ATOMS + atom, new)
            own += sign * new * new
            growth += (new - old) * (new + old)
        mass_growth += growth + (magnitude(own) - magnitude(load(cell, SELF)))
        store(cell, SELF, own)
    accumulate(model.members.weight_square, weight_growth)
    accumulate(model.members.atom_mass, mass_growth)


@kernel(inline=True)
def count_cell(model: Model, cell: Floats32, times: float) -> None:
    """Bring a cell's Σ_j s_j u_ij² up to date, and add its share to the norms' sums `times` times."""
    own = mass = splat(0.0)
    for atom in range(model.members.rank):
        square = load(cell, ATOMS + atom) * load(cell, ATOMS + atom)
        own += load(model.signs, atom) * square
        mass += square
    store(cell, SELF, own)
    accumulate(model.members.atom_mass, (mass + magnitude(own)) * times)
    accumulate(model.members.weight_square, load(cell, WEIGHT) * load(cell, WEIGHT) * times)


@kernel
def rescale_cells(model: Model, count: int, factors: Floats32) -> None:
    """Multiply every cell by `factors`, and count the norms afresh."""
    for lane in range(LANES):
        model.members.weight_square[lane] = model.members.atom_mass[lane] = 0.0
    model.members.linear_square = 0.0
    for row in range(count):
        model.members.linear_square += model.linear.weights[row, VALUE] ** 2
        cell = model.cells[row]
        for part in range(len(factors)):
            store(cell, part, load(cell, part) * load(factors, part))
        count_cell(model, cell, 1.0)
