"""Scoring an example with every member, and the second-order step that refines the rows that it touches."""

from occfm.adaptive.head import Seats, find_direction, move_head, narrow
from occfm.adaptive.lanes import Lanes, accumulate, larger, load, magnitude, rough_power, splat, store
from occfm.adaptive.model import (
    ATOM_CURVATURE,
    ATOMS,
    SELF,
    WEIGHT,
    WEIGHT_CURVATURE,
    Record,
    Scratch,
    entry,
    inner,
)
from occfm.arrays import Floats32
from occfm.example import Example

_WEIGHT_GAIN, _ATOM_GAIN, _ATOM_SLOPE = range(3)


@inner
def add_feature(
    members: Record, head: Record, cells: Floats32, seats: Seats, sums: Floats32, row: int, value: float
) -> Lanes:
    """Add a feature's part to each u_jᵀx in `sums`, and return the terms of f that involve it alone."""
    x = splat(value)
    for atom in range(members.rank):
        store(sums, atom, load(sums, atom) + x * load(cells, row, ATOMS + atom))
    square = load(cells, row, SELF) * -0.5
    if head.square_count and seats[row] > 0:
        square += load(head.squares, head.square_seat[seats[row]])
    return x * (load(cells, row, WEIGHT) + x * square)


@inner
def clear_sums(members: Record, sums: Floats32) -> None:
    for atom in range(members.rank):
        store(sums, atom, 0.0)


@inner
def pair_terms(members: Record, signs: Floats32, sums: Floats32) -> Lanes:
    total = splat(0.0)
    for atom in range(members.rank):
        total += load(signs, atom) * load(sums, atom) * load(sums, atom)
    return 0.5 * total


@inner
def gain(prior: Lanes, curvature: Lanes, boldness: Lanes) -> Lanes:
    """p / (1 + pH)^(1 − boldness): the posterior variance, or with boldness a step that falls more slowly."""
    precision = 1.0 + prior * curvature
    return prior / precision * rough_power(precision, boldness)


@inner
def priors(members: Record) -> tuple[Lanes, Lanes]:
    """The prior variances of a weight and of an atom's entry. Wide examples share them out."""
    width = max(members.width, 1.0)
    thinning = rough_power(splat(width), load(members.atom_thinning))
    return load(members.weight_prior) / width, load(members.atom_prior) / (thinning * width)


@inner
def refine(
    members: Record,
    head: Record,
    cells: Floats32,
    seats: Seats,
    signs: Floats32,
    scratch: Scratch,
    example: Example,
    size: int,
    slope: Lanes,
    bend: Lanes,
    evidence: Lanes,
    joint_evidence: float,
) -> None:
    """Move each parameter by −gain · ∂f · slope / (1 + bend · Σ gain · ∂f²), which cannot overshoot."""
    sums, _, steps = scratch
    weight_prior, atom_prior = priors(members)
    spread = find_direction(head, seats, example, size)
    bias_gain = gain(load(members.bias_prior), load(members.bias_curvature), load(members.weight_boldness))
    reach = bias_gain + load(members.joint) * spread
    for at in range(size):
        row, x = example.rows[at], splat(example.values[at])
        weight_gain = gain(weight_prior, load(cells, row, WEIGHT_CURVATURE), load(members.weight_boldness))
        if seats[row] > 0:
            weight_gain *= load(members.apart)
        atom_gain = gain(atom_prior, load(cells, row, ATOM_CURVATURE), load(members.atom_boldness))
        atom_slope = splat(0.0)
        for atom in range(members.rank):
            others = load(sums, atom) - x * load(cells, row, ATOMS + atom)
            atom_slope += others * others
        reach += x * x * (weight_gain + atom_gain * atom_slope)
        store(steps, at, _WEIGHT_GAIN, weight_gain)
        store(steps, at, _ATOM_GAIN, atom_gain)
        store(steps, at, _ATOM_SLOPE, atom_slope)
    damping = 1.0 / (1.0 + bend * reach)
    step, evidence = (0.0 - slope) * damping, evidence * damping
    atoms = splat(0.0)
    for atom in range(members.rank):
        atoms += magnitude(load(signs, atom))
    atom_evidence, memory = evidence / larger(atoms, 1.0), load(members.memory)
    weight_growth = mass_growth = splat(0.0)
    for at in range(size):
        row, x = example.rows[at], splat(example.values[at])
        old = load(cells, row, WEIGHT)
        new = old + step * x * load(steps, at, _WEIGHT_GAIN)
        store(cells, row, WEIGHT, new)
        weight_growth += (new - old) * (new + old)
        store(cells, row, WEIGHT_CURVATURE, memory * load(cells, row, WEIGHT_CURVATURE) + evidence * x * x)
        fresh = atom_evidence * x * x * load(steps, at, _ATOM_SLOPE)
        store(cells, row, ATOM_CURVATURE, memory * load(cells, row, ATOM_CURVATURE) + fresh)
        mass_growth += _move_atoms(members, cells, signs, sums, row, x, step * x * load(steps, at, _ATOM_GAIN))
    accumulate(members.weight_square, weight_growth)
    accumulate(members.atom_mass, mass_growth)
    store(members.bias, load(members.bias) + step * bias_gain)
    store(members.bias_curvature, memory * load(members.bias_curvature) + evidence)
    move_head(head, members, cells, step * load(members.joint))
    narrow(head, members, spread, joint_evidence)


@inner
def _move_atoms(
    members: Record, cells: Floats32, signs: Floats32, sums: Floats32, row: int, x: Lanes, step: Lanes
) -> Lanes:
    """Move one feature's entry in every atom, and return the growth of `atom_mass`."""
    own = growth = splat(0.0)
    for atom in range(members.rank):
        old, sign = load(cells, row, ATOMS + atom), load(signs, atom)
        new = old + step * sign * (load(sums, atom) - x * old)
        store(cells, row, ATOMS + atom, new)
        own += sign * new * new
        growth += (new - old) * (new + old)
    growth += magnitude(own) - magnitude(load(cells, row, SELF))
    store(cells, row, SELF, own)
    return growth


@entry
def rescale_rows(members: Record, cells: Floats32, signs: Floats32, factors: Floats32) -> None:
    """Multiply every cell by `factors`, and count afresh all that follows from the cells."""
    for lane in range(len(members.bias)):
        members.weight_square[lane] = members.atom_mass[lane] = 0.0
    for row in range(len(cells)):
        for part in range(ATOMS + members.rank):
            store(cells, row, part, load(cells, row, part) * load(factors, part))
        own = mass = splat(0.0)
        for atom in range(members.rank):
            square = load(cells, row, ATOMS + atom) * load(cells, row, ATOMS + atom)
            own += load(signs, atom) * square
            mass += square
        store(cells, row, SELF, own)
        accumulate(members.atom_mass, mass + magnitude(own))
        accumulate(members.weight_square, load(cells, row, WEIGHT) * load(cells, row, WEIGHT))
