"""Which features have cells. Most features are seen too seldom to learn an interaction, and get none."""

import numpy as np

from occfm.features.example import Example
from occfm.features.table import LIMIT, Index, Moves
from occfm.kernels.arrays import Floats32, Ints, capacity_for, enlarged
from occfm.kernels.jit import kernel
from occfm.kernels.lanes import LANES, accumulate, load, magnitude, splat, store
from occfm.kernels.prefetch import prefetch
from occfm.solvers.adaptive.model import ATOMS, SELF, Model
from occfm.storage.checked import require

FREE_CELLS = 8192
"""So many features get a cell at first sight, since a small model's memory is no concern."""
SIGHTINGS = 4
"""Any other gets one when it is learned from for this time."""


@kernel(inline=True)
def has_spare_cells(model: Model, index: Index, wanted: int) -> bool:
    return bool(min(model.members.cell_count + wanted, index.counters[LIMIT]) <= len(model.cells))


@kernel(inline=True)
def give_cell(model: Model, row: int) -> None:
    model.owners[model.members.cell_count] = row
    model.members.cell_count += 1
    model.cell_of[row] = model.members.cell_count


@kernel(inline=True)
def count_sightings(model: Model, example: Example, size: int) -> None:
    for at in range(size):
        row = np.uint64(example.rows[at])
        if model.cell_of[row] <= 0:
            model.cell_of[row] -= 1
            if model.cell_of[row] <= -SIGHTINGS or model.members.cell_count < FREE_CELLS:
                give_cell(model, example.rows[at])


@kernel(inline=True)
def fetch_cell(model: Model, place: int) -> None:
    """Start to bring a cell into the cache. Two parts fill a line."""
    for line in range((ATOMS + model.members.rank + 1) // 2 if place >= 0 else 0):
        prefetch(model.cells, place, line)


@kernel(inline=True)
def count_cell(model: Model, cell: Floats32, times: float) -> None:
    """Bring a cell's Σ_j s_j u_ij² up to date, and add its share to the norm's sum `times` times."""
    own = mass = splat(0.0)
    for atom in range(model.members.rank):
        square = load(cell, ATOMS + atom) * load(cell, ATOMS + atom)
        own += load(model.signs, atom) * square
        mass += square
    store(cell, SELF, own)
    accumulate(model.members.atom_mass, (mass + magnitude(own)) * times)


@kernel
def rescale_cells(model: Model, places: Ints, factors: Floats32) -> None:
    """Multiply these cells by `factors`. If they are all that there are, the norm is counted afresh."""
    are_all = len(places) == model.members.cell_count
    for lane in range(LANES if are_all else 0):
        model.members.atom_mass[lane] = 0.0
    for place in places:
        cell = model.cells[place]
        if not are_all:
            count_cell(model, cell, -1.0)
        for part in range(len(factors)):
            store(cell, part, load(cell, part) * load(factors, part))
        count_cell(model, cell, 1.0)


def cells_of(model: Model, rows: Ints) -> Ints:
    """Of those that have one."""
    places = model.cell_of[rows].astype(np.int64) - 1
    return places[places >= 0]


def with_spare_cells(model: Model, wanted: int, limit: int) -> Model:
    count = int(model.members["cell_count"])
    if min(count + wanted, limit) <= len(model.cells):
        return model
    capacity = capacity_for(count + wanted, model.cells.itemsize * LANES * model.cells.shape[1], limit)
    cells, owners = (enlarged(array, count, capacity) for array in (model.cells, model.owners))
    return model._replace(cells=cells, owners=owners)


def release_cells(model: Model, rows: Moves, base: Floats32 | None) -> None:
    """Before the table's rows move. The last cells fill the gaps, so none escapes a sweep."""
    members, gone = model.members, np.sort(cells_of(model, rows.gone))
    rescale_cells(model, gone, np.zeros(model.cells.shape[1:], np.float32))
    moves = Moves.without(gone, int(members["cell_count"]))
    for array in (model.cells, model.owners, *(() if base is None else (base,))):
        moves.apply(array)
    model.cell_of[model.owners[moves.gaps]] = moves.gaps + 1
    model.owners[cells_of(model, rows.movers)] = rows.gaps[model.cell_of[rows.movers] > 0]
    members["cell_count"] = moves.after
    members["cells_to_sweep"] = min(members["cells_to_sweep"], moves.after)


def find_owners(model: Model, features: int) -> None:
    """For a restored model: each cell must belong to exactly one feature."""
    rows = np.flatnonzero(model.cell_of[:features] > 0)
    places, count = cells_of(model, rows), model.members["cell_count"]
    require(
        0 <= model.members["cells_to_sweep"] <= count == len(model.cells)
        and np.array_equal(np.sort(places), np.arange(count)),
        "the cells do not match the features",
    )
    model.owners[places] = rows
