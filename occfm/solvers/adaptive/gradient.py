"""The gradient of the window's loss at today's members, as an operator, and its extreme eigenvectors.

The gradient in Z is Xᵀ diag(g) X less its diagonal. It is never formed.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from occfm.features.table import UNSEEN
from occfm.kernels.arrays import Floats, Floats32, Ints, Keys
from occfm.kernels.jit import kernel
from occfm.kernels.lanes import LANES, accumulate, larger, load, root, splat, store
from occfm.solvers.adaptive.cells import fetch_cell
from occfm.solvers.adaptive.members import score_members
from occfm.solvers.adaptive.model import ATOMS, Model, Scratch, scratch_for
from occfm.solvers.adaptive.target import derivatives, precision, standard_label
from occfm.solvers.adaptive.window import ENTRIES, EXAMPLES, OLDEST, Window, span_of

GRADIENT, CURVATURE = range(2)

_FETCH_AHEAD = 6
_KRYLOV_DEPTH = 6
"""Refinement finishes what these few products start, and more of them measured no better."""


class GradientOperator(NamedTuple):
    """The window as a sparse matrix over its features' cells, with the loss's derivatives g and h."""

    bounds: Ints
    columns: NDArray[np.uint32]
    values: Floats32
    derivatives: Floats32
    """(examples, 2, lanes)."""
    places: Ints
    """Each column's cell."""
    diagonals: Floats32
    """(columns, 2, lanes): Σ g x² and Σ h x²."""
    searched: int
    """The operator covers this many examples. Any others are held out."""


def take_gradient(model: Model, window: Window, searched: int) -> tuple[GradientOperator, Floats]:
    """Also returns, if examples are held out, how much their loss would rise without each present atom."""
    entries, cells = window.entries, int(model.members["cell_count"])
    operator = GradientOperator(
        np.zeros(window.size + 1, np.int64),
        np.empty(entries, np.uint32),
        np.empty(entries, np.float32),
        np.empty((window.size, 2, LANES), np.float32),
        np.empty(min(entries, cells), np.int64),
        np.zeros((min(entries, cells), 2, LANES), np.float32),
        searched,
    )
    costs, scratch = np.zeros(model.signs.shape), scratch_for(model, entries, learns=False)
    unwound = np.empty(entries, np.int64), np.empty(entries)
    columns = _fill(model, window, operator, np.zeros(cells, np.uint32), scratch, unwound, costs)
    return operator._replace(places=operator.places[:columns], diagonals=operator.diagonals[:columns]), costs


def extreme_vectors(operator: GradientOperator, scales: Floats32, keys: Keys, count: int) -> Floats32:
    """Unit vectors, (count, columns, lanes), near the eigenvectors of largest |λ| of diag(s) G diag(s).

    Lanczos starts from a hash of the columns' keys, with one byte for each member.
    """
    bits = keys * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(32))) * np.uint64(0xBF58476D1CE4E5B9)
    bits ^= bits >> np.uint64(32)
    basis = np.empty((_KRYLOV_DEPTH + 1, len(keys), LANES), np.float32)
    np.add(bits.view(np.int8).reshape(-1, LANES), np.float32(0.5), out=basis[0])
    projected = np.zeros((_KRYLOV_DEPTH + 1, _KRYLOV_DEPTH, LANES), np.float32)
    _lanczos(operator, scales, basis, projected, np.empty((len(keys), 2, LANES), np.float32))
    values, vectors = np.linalg.eigh(projected[:-1].transpose(2, 0, 1).astype(np.float64))
    chosen = np.argsort(-np.abs(values), axis=1, kind="stable")[:, None, :count]
    weights = np.take_along_axis(vectors, chosen, axis=2).transpose(2, 1, 0)
    result = np.empty((count, len(keys), LANES), np.float32)
    _combine(basis, np.ascontiguousarray(weights, np.float32), result)
    return result


@kernel
def _fill(
    model: Model,
    window: Window,
    operator: GradientOperator,
    column_of: NDArray[np.uint32],
    scratch: Scratch,
    unwound: tuple[Ints, Floats],
    costs: Floats,
) -> int:
    """`unwound` has room for an example's rows and values, which may wrap around in the window."""
    columns = filled = 0
    rows, values = unwound
    for example in range(len(operator.derivatives)):
        position = window.positions[OLDEST] + example
        start, stop = span_of(window, position)
        for at in range(start, stop):
            row, value = window.rows[at & (ENTRIES - 1)], window.values[at & (ENTRIES - 1)]
            ahead = max(window.rows[(at + _FETCH_AHEAD) & (ENTRIES - 1)], 0)
            fetch_cell(model, model.cell_of[ahead] - 1)
            rows[at - start], values[at - start] = row, value
            place = -1 if row == UNSEEN else model.cell_of[row] - 1
            if place >= 0:
                if column_of[place] == 0:
                    operator.places[columns] = place
                    columns += 1
                    column_of[place] = columns
                operator.columns[filled], operator.values[filled] = column_of[place] - 1, value
                filled += 1
        operator.bounds[example + 1] = filled
        label = standard_label(model.target, window.labels[position & (EXAMPLES - 1)])
        score_members(model, scratch, rows, values, stop - start)
        gradient, curvature = derivatives(model.target, load(scratch.scores), label)
        weight = precision(model.target) * window.weights[position & (EXAMPLES - 1)]
        store(operator.derivatives, example, GRADIENT, gradient * weight)
        store(operator.derivatives, example, CURVATURE, curvature * weight)
        if example < operator.searched:
            _add_diagonals(operator, example)
        else:
            _add_costs(model, operator, example, scratch.sums, costs)
    return columns


@kernel(inline=True)
def _add_diagonals(operator: GradientOperator, example: int) -> None:
    for at in range(operator.bounds[example], operator.bounds[example + 1]):
        column, square = operator.columns[at], operator.values[at] * operator.values[at]
        for order in range(2):
            term = load(operator.derivatives, example, order) * square
            store(operator.diagonals, column, order, load(operator.diagonals, column, order) + term)


@kernel(inline=True)
def _add_costs(model: Model, operator: GradientOperator, example: int, sums: Floats32, costs: Floats) -> None:
    gradient, curvature = (
        load(operator.derivatives, example, GRADIENT),
        load(operator.derivatives, example, CURVATURE),
    )
    for atom in range(model.members.rank):
        term = load(sums, atom) * load(sums, atom)
        for at in range(operator.bounds[example], operator.bounds[example + 1]):
            part = (
                load(model.cells, operator.places[operator.columns[at]], ATOMS + atom) * operator.values[at]
            )
            term -= part * part
        term *= 0.5 * load(model.signs, atom)
        accumulate(costs, atom, term * (0.5 * curvature * term - gradient))


@kernel(inline=True)
def _apply(operator: GradientOperator, work: Floats32) -> None:
    """Add Xᵀ diag(g) X times `work[:, 0]` to `work[:, 1]`."""
    columns, values = operator.columns, operator.values
    for example in range(operator.searched):
        start, stop = np.uint64(operator.bounds[example]), np.uint64(operator.bounds[example + 1])
        total = splat(0.0)
        for at in range(start, stop):
            total += load(work, columns[at], 0) * values[at]
        total *= load(operator.derivatives, example, GRADIENT)
        for at in range(start, stop):
            store(work, columns[at], 1, load(work, columns[at], 1) + total * values[at])


@kernel
def _lanczos(
    operator: GradientOperator, scales: Floats32, basis: Floats32, projected: Floats32, work: Floats32
) -> None:
    """Build a Krylov basis from `basis[0]`, and the lower triangle of the operator in that basis."""
    below = square = splat(0.0)
    for column in range(len(scales)):
        square += load(basis, 0, column) * load(basis, 0, column)
    for depth in range(len(basis) - 1):
        shrink = 1.0 / larger(root(square), 1e-10)
        for column in range(len(scales)):
            unit = load(basis, depth, column) * shrink
            store(basis, depth, column, unit)
            scaled = unit * load(scales, column)
            store(work, column, 0, scaled)
            store(work, column, 1, (0.0 - scaled) * load(operator.diagonals, column, GRADIENT))
        _apply(operator, work)
        along = square = splat(0.0)
        for column in range(len(scales)):
            along += load(work, column, 0) * load(work, column, 1)
        for column in range(len(scales)):
            rest = load(work, column, 1) * load(scales, column) - along * load(basis, depth, column)
            rest -= below * load(basis, max(depth - 1, 0), column)
            store(basis, depth + 1, column, rest)
            square += rest * rest
        below = root(square)
        store(projected, depth, depth, along)
        store(projected, depth + 1, depth, below)


@kernel
def _combine(basis: Floats32, weights: Floats32, result: Floats32) -> None:
    for vector in range(len(result)):
        for column in range(result.shape[1]):
            total = splat(0.0)
            for depth in range(weights.shape[1]):
                total += load(weights, vector, depth) * load(basis, depth, column)
            store(result, vector, column, total)
