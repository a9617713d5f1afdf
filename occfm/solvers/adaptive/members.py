"""Scoring an example with every member, and the second-order step that refines the example's features.

All members are computed at once, one in each lane. Atoms go a block at a time, and the last few singly.
"""

from typing import NamedTuple

import numpy as np

from occfm.features.example import Example
from occfm.features.keys import FIRST_GIVEN
from occfm.features.table import UNSEEN
from occfm.kernels.arrays import Floats, Floats32, Ints, Record, unsigned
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
    total,
    zero_block,
)
from occfm.solvers.adaptive.dense_covariance import find_direction, move_dense
from occfm.solvers.adaptive.field_priors import FADED, OF_ATOMS, OF_WEIGHTS, rescaling
from occfm.solvers.adaptive.model import (
    ATOM_CURVATURE,
    ATOMS,
    GAIN_PARTS,
    SELF,
    WEIGHT,
    WEIGHT_CURVATURE,
    Model,
    Scratch,
)

_WEIGHT_GAIN, _WEIGHT_KEPT, _ATOM_GAIN, _ATOM_KEPT, _ATOM_GRADIENT_SQUARE = range(GAIN_PARTS)
"""A feature's parts in `Scratch.gains`. What is kept is its `rescaling`. The last is ‖∂f/∂u_i‖² / x_i²."""

_WIDTH_MEMORY = 1024


class LossTerms(NamedTuple):
    """The derivatives of an example's loss in each member's score, times the example's weight."""

    gradient: Lanes
    curvature: Lanes
    """The curvature that damps this step."""
    evidence: Lanes
    """The curvature that is added to the parameters' sums, and so lowers their later gains."""
    mix_gradient: Lanes
    """The derivative of the mix's loss in each member's score."""


@kernel(inline=True)
def score_members(model: Model, scratch: Scratch, rows: Ints, values: Floats, size: int) -> None:
    """Set `scratch.scores` and `scratch.sums` for the example in the first `size` rows and values."""
    dense = model.dense
    scores = load(model.members.bias)
    cell_count = 0
    for at in range(size):
        if rows[at] == UNSEEN:
            continue
        row = unsigned(rows[at])
        x = np.float32(values[at])
        square_weight = splat(0.0)
        cell = model.cell_of[row] - 1
        if cell >= 0:
            scratch.cells[unsigned(cell_count)] = cell
            scratch.values[unsigned(cell_count)] = x
            cell_count += 1
            square_weight = load(model.cells, cell, SELF) * -0.5
        if dense.square_count:
            square_weight += load(dense.squares, dense.square_slot[model.dense_slots[row]])
        scores += x * (load(model.weights, row, WEIGHT) + x * square_weight)
    rank = model.members.rank
    for atom in range(0, _in_blocks(rank), BLOCK):
        scores += _score_atoms(model, scratch, cell_count, atom, zero_block())
    for atom in range(_in_blocks(rank), rank):
        scores += _score_atoms(model, scratch, cell_count, atom, splat(0.0))
    store(scratch.scores, scores)


@kernel(inline=True)
def _in_blocks(rank: int) -> int:
    """The count of atoms that fill whole blocks."""
    return rank & -BLOCK


@kernel(inline=True)
def _score_atoms(model: Model, scratch: Scratch, cell_count: int, atom: int, zeros: Lanes) -> Lanes:
    """Return ½ Σ_j s_j (u_jᵀx)² and store each u_jᵀx, for one atom or, if `zeros` is a block, for a block."""
    sums = zeros
    for at in range(cell_count):
        sums += scratch.values[at] * load_like(model.cells, scratch.cells[at], ATOMS + atom, sums)
    store(scratch.sums, atom, sums)
    return 0.5 * folded(load_like(model.signs, atom, sums) * sums * sums)


@kernel(inline=True)
def priors(members: Record) -> tuple[Lanes, Lanes]:
    """Each member's prior variance for a weight, and for an atom's entry."""
    width = members.width + members.bin_width * load(members.binned)
    atom_divisor = rough_power(width, load(members.atom_width_exponent)) * width
    return load(members.weight_prior) / width, load(members.atom_prior) / atom_divisor


@kernel(inline=True)
def gain(prior: Lanes, curvature: Lanes, tempering: Lanes, floor: Lanes) -> Lanes:
    """A parameter's learning rate. Without tempering and floor, it is the parameter's posterior variance."""
    precision = 1.0 + prior * curvature
    prior_share = 1.0 / precision  # Callers need this too, and the compiler then divides only once.
    return prior * (rough_power(precision, tempering) * prior_share + floor)


@kernel(inline=True)
def observe_width(model: Model, scratch: Scratch, example: Example, bins: int) -> None:
    """Update the running means of ‖x‖²: over the example's first `bins` features, and over the others.

    A field that has faded counts for less, so that it takes nothing from the priors of the others.
    """
    members, examples = model.members, model.target.count
    width = bin_width = 0.0
    for at in range(example.size[0]):
        scale = model.fields.scales[unsigned(scratch.fields[at]), OF_WEIGHTS]
        square = example.values[at] * example.values[at] * min(scale * (1.0 / FADED), 1.0)
        width += square * (at >= bins)
        bin_width += square * (at < bins)
    members.width += (max(width, 1.0) - members.width) / min(examples, _WIDTH_MEMORY)
    members.bin_width += (bin_width - members.bin_width) / min(examples, _WIDTH_MEMORY)


@kernel(inline=True)
def cancel_offset_change(members: Record, scores: Floats32, offset_change: float) -> None:
    """Lower the bias and the score of the members that ignore the offset by as much as that has risen."""
    change = load(members.ignores_offset) * offset_change
    store(members.bias, load(members.bias) - change)
    store(scores, load(scores) - change)


@kernel(inline=True)
def refine(model: Model, scratch: Scratch, example: Example, size: int, loss: LossTerms) -> float:
    """Take a damped Newton step on the example that was just scored. It cannot overshoot the label:

        θ −= gain · ∂f/∂θ · gradient / (1 + curvature · Σ gain · (∂f/∂θ)²)

    Returns xᵀΣx, the variance of the example's score under the dense covariance Σ.
    """
    members = model.members
    uses_covariance = load(members.uses_covariance)
    dense_variance = find_direction(model, example, size)
    bias_gain = (1.0 - uses_covariance) * gain(
        load(members.bias_prior),
        load(members.bias_curvature),
        load(members.weight_tempering),
        load(members.floor),
    )
    variance = uses_covariance * dense_variance + bias_gain
    variance += _find_gains(model, scratch, example, size, loss.mix_gradient)
    damping = 1.0 / (1.0 + loss.curvature * variance)
    step = (0.0 - loss.gradient) * damping
    evidence = loss.evidence * damping

    _move_features(model, scratch, example, size, step, evidence)
    store(members.bias, load(members.bias) + step * bias_gain)
    store(members.bias_curvature, load(members.bias_curvature) + evidence)
    move_dense(model, step * uses_covariance)
    return dense_variance


@kernel(inline=True)
def _value_to_learn(members: Record, example: Example, at: int) -> Lanes:
    """A feature's x. A bin is zero for the members that do without, so their weights for it stay zero."""
    is_bin = example.keys[at] < FIRST_GIVEN
    return (load(members.binned) if is_bin else splat(1.0)) * example.values[at]


@kernel(inline=True)
def _find_gains(model: Model, scratch: Scratch, example: Example, size: int, mix_gradient: Lanes) -> Lanes:
    """Fill `scratch.gains`, and return Σ gain · (∂f/∂θ)² over the example's weights and cells.

    On the way, add to the slopes of the fields' scales.
    """
    members, fields = model.members, model.fields
    floor = load(members.floor)
    weight_prior, atom_prior = priors(members)
    variance = splat(0.0)
    for at in range(size):
        row, field = unsigned(example.rows[at]), unsigned(scratch.fields[at])
        x = _value_to_learn(members, example, at)
        slope = mix_gradient * x

        curvature = load(model.weights, row, WEIGHT_CURVATURE)
        prior = weight_prior * fields.scales[field, OF_WEIGHTS]
        prior_share = 1.0 / (1.0 + prior * curvature)
        weight_gain = gain(prior, curvature, load(members.weight_tempering), floor)
        # A weight that the dense covariance steers takes no step of its own.
        weight_gain *= 1.0 - load(members.uses_covariance) * min(model.dense_slots[row], 1)
        store(scratch.gains, at, _WEIGHT_GAIN, weight_gain)
        store(scratch.gains, at, _WEIGHT_KEPT, _catch_up(model, row, field, OF_WEIGHTS, prior_share))
        fields.slopes[field, OF_WEIGHTS] += total(slope * load(model.weights, row, WEIGHT) * prior_share)
        variance += x * x * weight_gain
        if model.cell_of[row] <= 0:
            continue

        cell = model.cells[unsigned(model.cell_of[row] - 1)]
        curvature = load(cell, ATOM_CURVATURE)
        prior = atom_prior * fields.scales[field, OF_ATOMS]
        prior_share = 1.0 / (1.0 + prior * curvature)
        atom_gain = gain(prior, curvature, load(members.atom_tempering), floor)
        gradient_square, interaction = _atom_terms(model, scratch, cell, x)
        store(scratch.gains, at, _ATOM_GAIN, atom_gain)
        store(scratch.gains, at, _ATOM_KEPT, _catch_up(model, row, field, OF_ATOMS, prior_share))
        store(scratch.gains, at, _ATOM_GRADIENT_SQUARE, gradient_square)
        fields.slopes[field, OF_ATOMS] += total(slope * interaction * prior_share)
        variance += x * x * atom_gain * gradient_square
    return variance


@kernel(inline=True)
def _catch_up(model: Model, row: int, field: int, part: int, prior_share: Lanes) -> Lanes:
    """Note that a feature now learns under its field's present scale, and return its `rescaling`."""
    old_scale = model.learned_under[row, part]
    scale = model.learned_under[row, part] = model.fields.scales[field, part]
    return rescaling(old_scale, scale, prior_share)


@kernel(inline=True)
def _atom_terms(model: Model, scratch: Scratch, cell: Floats32, x: Lanes) -> tuple[Lanes, Lanes]:
    """With o_j = u_jᵀx − u_ij x_i, return Σ o_j² and Σ s_j u_ij o_j.

    The first is ‖∂f/∂u_i‖² / x_i², and the second is the feature's interactions with the others, over x_i.
    """
    rank = model.members.rank
    block_square = block_interaction = zero_block()
    for atom in range(0, _in_blocks(rank), BLOCK):
        block_square, block_interaction = _add_atom_terms(
            model, scratch, cell, x, atom, block_square, block_interaction
        )
    square, interaction = folded(block_square), folded(block_interaction)
    for atom in range(_in_blocks(rank), rank):
        square, interaction = _add_atom_terms(model, scratch, cell, x, atom, square, interaction)
    return square, interaction


@kernel(inline=True)
def _add_atom_terms(
    model: Model, scratch: Scratch, cell: Floats32, x: Lanes, atom: int, square: Lanes, interaction: Lanes
) -> tuple[Lanes, Lanes]:
    """Add the terms of one atom, or of a block as `square` is."""
    entry = load_like(cell, ATOMS + atom, square)
    others = load_like(scratch.sums, atom, square) - x * entry
    return square + others * others, interaction + load_like(model.signs, atom, square) * entry * others


@kernel(inline=True)
def _move_features(
    model: Model, scratch: Scratch, example: Example, size: int, step: Lanes, evidence: Lanes
) -> None:
    """Move the example's weights and cells by step · gain · ∂f/∂θ, and keep the norms' sums up to date."""
    rank = model.members.rank
    gains = scratch.gains
    atom_count = splat(0.0)
    for atom in range(rank):
        atom_count += magnitude(load(model.signs, atom))
    atom_evidence = evidence / larger(atom_count, 1.0)  # A feature's atoms have one curvature: their mean.
    weight_growth = mass_growth = splat(0.0)
    block_growth = zero_block()
    for at in range(size):
        row = unsigned(example.rows[at])
        x = _value_to_learn(model.members, example, at)
        weights = model.weights[row]
        store(weights, WEIGHT_CURVATURE, load(weights, WEIGHT_CURVATURE) + x * x * evidence)
        old = load(weights, WEIGHT)
        new = old * load(gains, at, _WEIGHT_KEPT) + step * x * load(gains, at, _WEIGHT_GAIN)
        store(weights, WEIGHT, new)
        weight_growth += (new - old) * (new + old)
        if model.cell_of[row] <= 0:
            continue

        cell = model.cells[unsigned(model.cell_of[row] - 1)]
        added_curvature = x * x * atom_evidence * load(gains, at, _ATOM_GRADIENT_SQUARE)
        store(cell, ATOM_CURVATURE, load(cell, ATOM_CURVATURE) + added_curvature)
        atom_step = step * x * load(gains, at, _ATOM_GAIN)
        kept = load(gains, at, _ATOM_KEPT)
        block_product = zero_block()
        for atom in range(0, _in_blocks(rank), BLOCK):
            block_product, block_growth = _move_atoms(
                model, scratch, cell, x, kept, atom_step, atom, block_product, block_growth
            )
        self_product = folded(block_product)
        for atom in range(_in_blocks(rank), rank):
            self_product, mass_growth = _move_atoms(
                model, scratch, cell, x, kept, atom_step, atom, self_product, mass_growth
            )
        mass_growth += magnitude(self_product) - magnitude(load(cell, SELF))
        store(cell, SELF, self_product)
    accumulate(model.members.weight_square, weight_growth)
    accumulate(model.members.atom_mass, mass_growth + folded(block_growth))


@kernel(inline=True)
def _move_atoms(
    model: Model,
    scratch: Scratch,
    cell: Floats32,
    x: Lanes,
    kept: Lanes,
    step: Lanes,
    atom: int,
    self_product: Lanes,
    growth: Lanes,
) -> tuple[Lanes, Lanes]:
    """Move a cell's entry in one atom, or in a block as `growth` is.

    Returns `self_product` plus the new s_j u_ij², and `growth` plus the change in u_ij².
    """
    old = load_like(cell, ATOMS + atom, growth)
    signed_step = step * load_like(model.live_signs, atom, growth)
    others = load_like(scratch.sums, atom, growth) - x * old
    new = old * kept + signed_step * others
    store(cell, ATOMS + atom, new)
    return self_product + load_like(model.signs, atom, growth) * new * new, growth + (new - old) * (new + old)
