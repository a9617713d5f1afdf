"""Scoring an example with every member, and the second-order step that refines the features that it has."""

from typing import NamedTuple

import numpy as np

from occfm.features.example import Example
from occfm.features.keys import FIRST_GIVEN
from occfm.features.table import UNSEEN
from occfm.kernels.arrays import Floats, Floats32, Ints, Record
from occfm.kernels.jit import kernel
from occfm.kernels.lanes import (
    BLOCK,
    Lanes,
    accumulate,
    folded,
    larger,
    load,
    load_like,
    magnitude,
    rough_power,
    splat,
    store,
    zero_block,
)
from occfm.solvers.adaptive.dense_covariance import find_direction, move_dense
from occfm.solvers.adaptive.model import ATOM_CURVATURE, ATOMS, SELF, WEIGHT, WEIGHT_CURVATURE, Model, Scratch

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
def score_members(model: Model, scratch: Scratch, rows: Ints, values: Floats, size: int) -> None:
    """Set `scores` and `sums`."""
    dense, rank, count = model.dense, model.members.rank, 0
    total = load(model.members.bias)
    for at in range(size):
        row, x, square = rows[at], np.float32(values[at]), splat(0.0)
        if row == UNSEEN:
            continue
        place = model.cell_of[row] - 1
        if place >= 0:
            scratch.places[count], scratch.values[count] = place, x
            count += 1
            square = load(model.cells, place, SELF) * -0.5
        if dense.square_count:
            square += load(dense.squares, dense.square_slot[model.dense_slots[row]])
        total += x * (load(model.weights, row, WEIGHT) + x * square)
    for atom in range(0, _in_blocks(rank), BLOCK):
        total += _sum_atoms(model, scratch, count, atom, zero_block())
    for atom in range(_in_blocks(rank), rank):
        total += _sum_atoms(model, scratch, count, atom, splat(0.0))
    store(scratch.scores, total)


@kernel(inline=True)
def _in_blocks(rank: int) -> int:
    return rank & -BLOCK


@kernel(inline=True)
def _sum_atoms(model: Model, scratch: Scratch, count: int, atom: int, sums: Lanes) -> Lanes:
    """Of a block of atoms or of one, as `sums` is. Returns ½ Σ_j s_j (u_jᵀx)²."""
    for at in range(count):
        sums += scratch.values[at] * load_like(model.cells, scratch.places[at], ATOMS + atom, sums)
    store(scratch.sums, atom, sums)
    return 0.5 * folded(load_like(model.signs, atom, sums) * sums * sums)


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
    _move_features(model, scratch, example, size, step, evidence)
    store(members.bias, load(members.bias) + step * bias_gain)
    store(members.bias_curvature, load(members.bias_curvature) + evidence)
    move_dense(model, step * joint)
    return spread


@kernel(inline=True)
def _find_gains(model: Model, scratch: Scratch, example: Example, size: int) -> Lanes:
    """Note each feature's gains in `scratch.steps`, and return Σ gain · ∂f²."""
    members, rank, floor = model.members, model.members.rank, load(model.members.floor)
    weight_prior, atom_prior = priors(members)
    reach = splat(0.0)
    for at in range(size):
        row, x = np.uint64(example.rows[at]), _value_to_learn(members, example, at)
        curvature = load(model.weights, row, WEIGHT_CURVATURE)
        weight_gain = gain(weight_prior, curvature, load(members.weight_boldness), floor)
        weight_gain *= 1.0 - load(members.joint) * min(model.dense_slots[row], 1)
        store(scratch.steps, at, _WEIGHT_GAIN, weight_gain)
        place, atom_gain, atom_gradient = model.cell_of[row] - 1, splat(0.0), splat(0.0)
        if place >= 0:
            cell = model.cells[place]
            atom_gain = gain(atom_prior, load(cell, ATOM_CURVATURE), load(members.atom_boldness), floor)
            squares = zero_block()
            for atom in range(0, _in_blocks(rank), BLOCK):
                squares = _add_square(scratch, cell, x, atom, squares)
            atom_gradient = folded(squares)
            for atom in range(_in_blocks(rank), rank):
                atom_gradient = _add_square(scratch, cell, x, atom, atom_gradient)
            store(scratch.steps, at, _ATOM_GAIN, atom_gain)
            store(scratch.steps, at, _ATOM_GRADIENT, atom_gradient)
        reach += x * x * (weight_gain + atom_gain * atom_gradient)
    return reach


@kernel(inline=True)
def _add_square(scratch: Scratch, cell: Floats32, x: Lanes, atom: int, squares: Lanes) -> Lanes:
    """That of ∂f/∂u_ij over x_i."""
    others = load_like(scratch.sums, atom, squares) - x * load_like(cell, ATOMS + atom, squares)
    return squares + others * others


@kernel(inline=True)
def _move_features(
    model: Model, scratch: Scratch, example: Example, size: int, step: Lanes, evidence: Lanes
) -> None:
    rank, signs, steps = model.members.rank, model.signs, scratch.steps
    atoms = weight_growth = mass_growth = splat(0.0)
    block_growth = zero_block()
    for atom in range(rank):
        atoms += magnitude(load(signs, atom))
    atom_evidence = evidence / larger(atoms, 1.0)  # A feature's atoms share one sum: their mean.
    for at in range(size):
        row, x = np.uint64(example.rows[at]), _value_to_learn(model.members, example, at)
        weights, place = model.weights[row], model.cell_of[row] - 1
        store(weights, WEIGHT_CURVATURE, load(weights, WEIGHT_CURVATURE) + x * x * evidence)
        old = load(weights, WEIGHT)
        new = old + step * x * load(steps, at, _WEIGHT_GAIN)
        store(weights, WEIGHT, new)
        weight_growth += (new - old) * (new + old)
        if place < 0:
            continue
        cell, fresh = model.cells[place], x * x * atom_evidence * load(steps, at, _ATOM_GRADIENT)
        store(cell, ATOM_CURVATURE, load(cell, ATOM_CURVATURE) + fresh)
        atom_step = step * x * load(steps, at, _ATOM_GAIN)
        block_own = zero_block()
        for atom in range(0, _in_blocks(rank), BLOCK):
            block_own, block_growth = _move_atoms(
                model, scratch, cell, x, atom_step, atom, block_own, block_growth
            )
        own = folded(block_own)
        for atom in range(_in_blocks(rank), rank):
            own, mass_growth = _move_atoms(model, scratch, cell, x, atom_step, atom, own, mass_growth)
        mass_growth += magnitude(own) - magnitude(load(cell, SELF))
        store(cell, SELF, own)
    accumulate(model.members.weight_square, weight_growth)
    accumulate(model.members.atom_mass, mass_growth + folded(block_growth))


@kernel(inline=True)
def _move_atoms(
    model: Model,
    scratch: Scratch,
    cell: Floats32,
    x: Lanes,
    step: Lanes,
    atom: int,
    own: Lanes,
    growth: Lanes,
) -> tuple[Lanes, Lanes]:
    """Adds s_j u_ij² to `own`, and the change in u_ij² to `growth`."""
    old = load_like(cell, ATOMS + atom, own)
    new = old + step * load_like(model.live_signs, atom, own) * (load_like(scratch.sums, atom, own) - x * old)
    store(cell, ATOMS + atom, new)
    return own + load_like(model.signs, atom, own) * new * new, growth + (new - old) * (new + old)
