"""Which features have a cell, the block of memory for a feature's entries in every member's atoms.

Most features are seen too seldom to learn an interaction, and get none.
"""

import numpy as np

from occfm.features.example import Example
from occfm.features.table import LIMIT, Index, RowMoves
from occfm.kernels.arrays import Floats32, Ints, capacity_for, enlarged, unsigned
from occfm.kernels.jit import kernel
from occfm.kernels.lanes import LANES, accumulate, load, magnitude, splat, store
from occfm.kernels.prefetch import prefetch
from occfm.solvers.adaptive.model import ATOMS, SELF, Model
from occfm.storage.checked import require

FREE_CELLS = 8192
"""This many features get a cell at first sight, since a small model's memory is no concern."""
SIGHTINGS = 4
"""Any other feature gets one once it has been learned from this many times."""


@kernel(inline=True)
def has_spare_cells(model: Model, index: Index, wanted: int) -> bool:
    """Whether `wanted` more features could each get a cell."""
    return bool(min(model.members.cell_count + wanted, index.counters[LIMIT]) <= len(model.cells))


@kernel(inline=True)
def give_cell(model: Model, row: int) -> None:
    """Give the next cell, which holds zeros, to the feature in this row of the table."""
    model.owners[model.members.cell_count] = row
    model.members.cell_count += 1
    model.cell_of[row] = model.members.cell_count


@kernel(inline=True)
def count_sightings(model: Model, example: Example, size: int) -> None:
    """Count this example for each of its features that has no cell, and give cells to those that are due."""
    for at in range(size):
        row = unsigned(example.rows[at])
        if model.cell_of[row] <= 0:
            model.cell_of[row] -= 1
            if model.cell_of[row] <= -SIGHTINGS or model.members.cell_count < FREE_CELLS:
                give_cell(model, example.rows[at])


@kernel(inline=True)
def fetch_cell(model: Model, cell: int) -> None:
    """Start to bring the cell with this index into the cache. A negative index is ignored."""
    if cell >= 0:
        parts = ATOMS + model.members.rank
        for line in range((parts + 1) // 2):  # Two parts fill a cache line.
            prefetch(model.cells, cell, line)


@kernel(inline=True)
def count_cell(model: Model, cell: Floats32, times: float) -> None:
    """Bring a cell's Σ_j s_j u_ij² up to date, and add `times` its part of the norm to `atom_mass`."""
    self_product = mass = splat(0.0)
    for atom in range(model.members.rank):
        square = load(cell, ATOMS + atom) * load(cell, ATOMS + atom)
        self_product += load(model.signs, atom) * square
        mass += square
    store(cell, SELF, self_product)
    accumulate(model.members.atom_mass, (mass + magnitude(self_product)) * times)


@kernel
def rescale_cells(model: Model, cells: Ints, factors: Floats32) -> None:
    """Multiply the cells with these indices by `factors`, which has the shape of one cell.

    If they are all the cells that there are, the norm is counted afresh.
    """
    are_all = len(cells) == model.members.cell_count
    if are_all:
        for lane in range(LANES):
            model.members.atom_mass[lane] = 0.0
    for at in range(len(cells)):
        cell = model.cells[cells[at]]
        if not are_all:
            count_cell(model, cell, -1.0)
        for part in range(len(factors)):
            store(cell, part, load(cell, part) * load(factors, part))
        count_cell(model, cell, 1.0)


def cells_of(model: Model, rows: Ints) -> Ints:
    """The indices of the cells of these rows of the table. A row without a cell is left out."""
    cells = model.cell_of[rows].astype(np.int64) - 1
    return cells[cells >= 0]


def with_spare_cells(model: Model, wanted: int, limit: int) -> Model:
    """The model, with its arrays enlarged if they lack room for `wanted` more cells, up to `limit` in all."""
    count = int(model.members["cell_count"])
    if min(count + wanted, limit) <= len(model.cells):
        return model
    cell_bytes = model.cells.itemsize * LANES * model.cells.shape[1]
    capacity = capacity_for(count + wanted, cell_bytes, limit)
    return model._replace(
        cells=enlarged(model.cells, count, capacity), owners=enlarged(model.owners, count, capacity)
    )


def release_cells(model: Model, row_moves: RowMoves, base_cells: Floats32 | None) -> None:
    """Free the cells of features that are being evicted. Call it before the table's rows move.

    The last cells fill the gaps. A sweep runs from the last cell to the first, so none escapes it.
    """
    members = model.members
    freed = np.sort(cells_of(model, row_moves.gone))
    rescale_cells(model, freed, np.zeros(model.cells.shape[1:], np.float32))
    cell_moves = RowMoves.without(freed, int(members["cell_count"]))
    cell_moves.apply(model.cells)
    cell_moves.apply(model.owners)
    if base_cells is not None:
        cell_moves.apply(base_cells)
    model.cell_of[model.owners[cell_moves.gaps]] = cell_moves.gaps + 1
    has_cell = model.cell_of[row_moves.movers] > 0
    model.owners[cells_of(model, row_moves.movers)] = row_moves.gaps[has_cell]
    members["cell_count"] = cell_moves.after
    members["cells_to_sweep"] = min(members["cells_to_sweep"], cell_moves.after)


def find_owners(model: Model, features: int) -> None:
    """Fill a restored model's `owners`. Raises `CorruptFile` unless each cell has exactly one feature."""
    rows = np.flatnonzero(model.cell_of[:features] > 0)
    cells = cells_of(model, rows)
    count = model.members["cell_count"]
    require(
        0 <= model.members["cells_to_sweep"] <= count == len(model.cells)
        and np.array_equal(np.sort(cells), np.arange(count)),
        "the cells do not match the features",
    )
    model.owners[cells] = rows
