"""The linear step of conditional gradient, for all members at once: find the atoms that the gradient asks for.

The gradient over the window is the operator Xᵀ diag(g) X less its diagonal. It is scaled on both sides by
curvature, so that frequent features do not take every atom, and Lanczos finds its extreme eigenvectors.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from occfm.adaptive.head import Seats
from occfm.adaptive.lanes import LANES, accumulate, larger, load, root, splat, store
from occfm.adaptive.members import add_feature, clear_sums, pair_terms
from occfm.adaptive.model import ATOMS, SELF, Record, entry, inner
from occfm.adaptive.target import derivatives, standard_label
from occfm.adaptive.window import ENTRIES, EXAMPLES, NEXT_ENTRY, OLDEST, Window
from occfm.arrays import Floats, Floats32, Ints, Keys
from occfm.table import UNSEEN

CANDIDATES = 2

_SLOPE, _BEND = range(2)


class Gradient(NamedTuple):
    """The window as a sparse matrix over its own features, with the loss's derivatives at today's members."""

    bounds: Ints
    columns: NDArray[np.uint32]
    values: Floats32
    derivatives: Floats32
    """(examples, 2, lanes)."""
    rows: Ints
    """Each column's row in the table."""
    diagonals: Floats32
    """(columns, 2, lanes): Σ g x² and Σ h x²."""
    searched: int
    """Atoms are sought on this many examples. Any others are held out, to judge them."""


class Candidates(NamedTuple):
    rows: Ints
    atoms: Floats32
    """(candidates, rows, lanes)."""
    signs: Floats
    gains: Floats
    """(candidates, lanes): the fall in the window's loss, to second order."""
    costs: Floats
    """(rank, lanes): its rise if a present atom were removed."""


def find_candidates(model, window: Window, keys: Keys, largest_rms: Floats, precision: float) -> Candidates:
    members, head, target, cells, seats, signs = model
    K = members["knobs"]
    global CANDIDATES
    CANDIDATES = int(K[32])
    entries = int(window.positions[NEXT_ENTRY] - window.starts[window.positions[OLDEST] % EXAMPLES])
    most = min(entries, len(keys))
    full = bool(signs[:, 1:].all())
    searched = window.size * 3 // 4 if full else window.size
    gradient = Gradient(
        np.zeros(window.size + 1, np.int64),
        np.empty(entries, np.uint32),
        np.empty(entries, np.float32),
        np.empty((window.size, 2, LANES), np.float32),
        np.empty(most, np.int64),
        np.zeros((most, 2, LANES), np.float32),
        searched,
    )
    costs = np.zeros(signs.shape) + (0 if full else np.inf)
    columns = np.zeros(len(keys), np.uint32)
    sums = np.zeros_like(signs)
    count = _take_gradient(
        members, head, target, cells, seats, signs, window, precision, gradient, columns, sums, np.zeros_like(signs), costs[: members["rank"] * full]
    )
    rows = gradient.rows[:count]
    scales = 1 / np.sqrt(gradient.diagonals[:count, _BEND] + np.float32(K[9]))
    vectors = _extreme_vectors(gradient, scales, _start(keys[rows], int(members["examples"])), int(K[10])) * scales
    moments = np.zeros((CANDIDATES, 3, LANES))
    for candidate in range(CANDIDATES):
        _measure(gradient, searched * full, vectors[candidate], moments[candidate])
    slope, bend, square = moments.transpose(1, 0, 2)
    limit = largest_rms**2 * count / np.maximum(square, 1e-30)
    steps = np.clip(-slope / np.maximum(bend, 1e-30) * K[11], -limit, limit)
    atoms = vectors * np.sqrt(np.abs(steps)).astype(np.float32)[:, None]
    return Candidates(rows, atoms, np.sign(steps), -steps * slope - 0.5 * steps**2 * bend, costs / 4)


def _start(keys: Keys, examples: int) -> Floats32:
    """Lanczos starts from a hash of the keys, which differs by member and by step."""
    bits = (keys + np.uint64(examples)) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(32))) * np.uint64(0xBF58476D1CE4E5B9)
    bits ^= bits >> np.uint64(32)
    return bits.view(np.int8).reshape(-1, LANES).astype(np.float32) + np.float32(0.5)


def _extreme_vectors(gradient: Gradient, scales: Floats32, start: Floats32, depth: int) -> Floats32:
    basis = np.empty((depth + 1, *start.shape), np.float32)
    basis[0] = start
    tridiagonal = np.zeros((depth + 1, depth + 1, LANES), np.float32)
    _lanczos(gradient, scales, basis, tridiagonal, np.empty((len(start), 2, LANES), np.float32))
    values, vectors = np.linalg.eigh(tridiagonal[:depth, :depth].transpose(2, 0, 1).astype(np.float64))
    chosen = np.argsort(-np.abs(values), axis=1, kind="stable")[:, None, :CANDIDATES]
    weights = np.ascontiguousarray(np.take_along_axis(vectors, chosen, axis=2).transpose(2, 1, 0), np.float32)
    result = np.zeros((CANDIDATES, *start.shape), np.float32)
    _combine(basis, weights, result)
    return result


@entry
def _take_gradient(
    members: Record,
    head: Record,
    target: Record,
    cells: Floats32,
    seats: Seats,
    signs: Floats32,
    window: Window,
    precision: float,
    gradient: Gradient,
    column_of: NDArray[np.uint32],
    sums: Floats32,
    squares: Floats32,
    costs: Floats,
) -> int:
    count = filled = 0
    size = len(gradient.derivatives)
    for example in range(size):
        place = (window.positions[OLDEST] + example) & (EXAMPLES - 1)
        stop = window.starts[(place + 1) & (EXAMPLES - 1)] if example + 1 < size else window.positions[NEXT_ENTRY]
        clear_sums(members, sums)
        for atom in range(len(costs)):
            store(squares, atom, 0.0)
        scores = load(members.bias)
        for position in range(window.starts[place], stop):
            row, value = window.rows[position & (ENTRIES - 1)], window.values[position & (ENTRIES - 1)]
            if row == UNSEEN:
                continue
            if column_of[row] == 0:
                gradient.rows[count] = row
                count += 1
                column_of[row] = count
            gradient.columns[filled], gradient.values[filled] = column_of[row] - 1, value
            filled += 1
            scores += add_feature(members, head, cells, seats, sums, row, value)
            for atom in range(len(costs)):
                part = load(cells, row, ATOMS + atom) * value
                store(squares, atom, load(squares, atom) + part * part)
        gradient.bounds[example + 1] = filled
        scores += pair_terms(members, signs, sums)
        slope, bend = derivatives(target, scores, standard_label(target, window.labels[place]))
        slope, bend = slope * (precision * window.weights[place]), bend * (precision * window.weights[place])
        store(gradient.derivatives, example, _SLOPE, slope)
        store(gradient.derivatives, example, _BEND, bend)
        for at in range(gradient.bounds[example], filled if example < gradient.searched else 0):
            column, square = gradient.columns[at], gradient.values[at] * gradient.values[at]
            store(gradient.diagonals, column, _SLOPE, load(gradient.diagonals, column, _SLOPE) + slope * square)
            store(gradient.diagonals, column, _BEND, load(gradient.diagonals, column, _BEND) + bend * square)
        for atom in range(len(costs)):
            share = 0.5 * load(signs, atom) * (load(sums, atom) * load(sums, atom) - load(squares, atom))
            accumulate(costs, atom, share * (0.5 * bend * share - slope))
    return count


@inner
def _apply(gradient: Gradient, work: Floats32) -> None:
    """Add Xᵀ diag(g) X times `work[:, 0]` to `work[:, 1]`."""
    for example in range(gradient.searched):
        start, stop = np.uint64(gradient.bounds[example]), np.uint64(gradient.bounds[example + 1])
        total = splat(0.0)
        for at in range(start, stop):
            total += load(work, gradient.columns[at], 0) * gradient.values[at]
        total *= load(gradient.derivatives, example, _SLOPE)
        for at in range(start, stop):
            store(work, gradient.columns[at], 1, load(work, gradient.columns[at], 1) + total * gradient.values[at])


@entry
def _lanczos(gradient: Gradient, scales: Floats32, basis: Floats32, tridiagonal: Floats32, work: Floats32) -> None:
    """Build a Krylov basis from `basis[0]`, and the lower triangle of the operator in that basis."""
    columns = len(scales)
    square = splat(0.0)
    for column in range(columns):
        square += load(basis, 0, column) * load(basis, 0, column)
    below = splat(0.0)
    for depth in range(len(basis) - 1):
        shrink = 1.0 / larger(root(square), 1e-10)
        for column in range(columns):
            unit = load(basis, depth, column) * shrink
            store(basis, depth, column, unit)
            scaled = unit * load(scales, column)
            store(work, column, 0, scaled)
            store(work, column, 1, (0.0 - scaled) * load(gradient.diagonals, column, _SLOPE))
        _apply(gradient, work)
        along = square = splat(0.0)
        for column in range(columns):
            along += load(work, column, 0) * load(work, column, 1)
        for column in range(columns):
            rest = load(work, column, 1) * load(scales, column) - along * load(basis, depth, column)
            rest -= below * load(basis, max(depth - 1, 0), column)
            store(basis, depth + 1, column, rest)
            square += rest * rest
        below = root(square)
        store(tridiagonal, depth, depth, along)
        store(tridiagonal, depth + 1, depth, below)


@entry
def _combine(basis: Floats32, weights: Floats32, result: Floats32) -> None:
    for candidate in range(len(result)):
        for depth in range(weights.shape[1]):
            for column in range(result.shape[1]):
                part = load(weights, candidate, depth) * load(basis, depth, column)
                store(result, candidate, column, load(result, candidate, column) + part)


@entry
def _measure(gradient: Gradient, first: int, vector: Floats32, moments: Floats) -> None:
    """Σ g z, Σ h z² and ‖vector‖², where z is the vector's share of an example's score as an atom."""
    for example in range(first, len(gradient.derivatives)):
        total = squares = splat(0.0)
        for at in range(gradient.bounds[example], gradient.bounds[example + 1]):
            part = load(vector, gradient.columns[at]) * gradient.values[at]
            total += part
            squares += part * part
        share = 0.5 * (total * total - squares)
        accumulate(moments, 0, load(gradient.derivatives, example, _SLOPE) * share)
        accumulate(moments, 1, load(gradient.derivatives, example, _BEND) * share * share)
    for column in range(len(vector)):
        accumulate(moments, 2, load(vector, column) * load(vector, column))


@entry
def set_atoms(
    members: Record, cells: Floats32, signs: Floats32, rows: Ints, atoms: Floats32, places: Ints
) -> None:
    """Write each member's atom at its place, which must be empty. A negative place skips the member."""
    for at in range(len(rows)):
        cell = cells[rows[at]]
        for lane in range(LANES):
            if places[lane] >= 0:
                entry, before = atoms[at, lane], abs(cell[SELF, lane])
                cell[ATOMS + places[lane], lane] = entry
                cell[SELF, lane] += signs[places[lane], lane] * entry * entry
                members.atom_mass[lane] += entry * entry + abs(cell[SELF, lane]) - before
