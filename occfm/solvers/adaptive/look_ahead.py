"""Prefetches the parts of the model that the next few operations will need."""

from occfm.features.rows import Rows
from occfm.features.table import Index
from occfm.kernels.arrays import unsigned
from occfm.kernels.jit import kernel
from occfm.kernels.prefetch import prefetch
from occfm.solvers.adaptive.cells import fetch_cell
from occfm.solvers.adaptive.model import Model, Scratch
from occfm.solvers.learner import Operations
from occfm.solvers.look_ahead import fetch_likely_row, fetch_slots

_ROWS_IN_CACHE = 256
"""The table's first rows are mostly frequent features, whose cells need no prefetching."""


@kernel(inline=True)
def look_ahead(
    model: Model,
    index: Index,
    rows: Rows,
    operations: Operations,
    operation: int,
    scratch: Scratch,
    upcoming: int,
) -> int:
    """Prefetch the cells of the next operation, the rows of the one after, and the hash slots of the third.

    Slots lead to rows, and rows to cells, so each is fetched one operation before it is followed. The rows
    are left in `scratch.upcoming_rows`. `upcoming` is their count on entry, and the result their new count.
    """
    upcoming_rows = scratch.upcoming_rows
    for at in range(upcoming):
        fetch_cell(model, model.cell_of[unsigned(upcoming_rows[at])] - 1)
    fetch_slots(index, rows, operations.row[operation + 3])
    example = operations.row[operation + 2]
    learns = operations.weight[operation + 2] > 0.0
    count = 0
    for at in range(unsigned(rows.bounds[example]), unsigned(rows.bounds[example + 1])):
        row = fetch_likely_row(index, rows.keys[at], learns)
        upcoming_rows[unsigned(count)] = row
        count += row >= _ROWS_IN_CACHE
        prefetch(model.cell_of, row, 0)
        prefetch(model.dense_slots, row, 0)
        prefetch(model.weights, row, 0)
        prefetch(model.learned_under, row, 0)
        prefetch(model.linear.weights, row, 0)
    return count
