"""An ensemble from a stored state, with every index in it checked."""

import numpy as np

from occfm.kernels.lanes import LANES
from occfm.solvers.adaptive.bins import mark_slots
from occfm.solvers.adaptive.cells import find_owners
from occfm.solvers.adaptive.dense_covariance import check_slots
from occfm.solvers.adaptive.ensemble import BASE, RECORDS, Ensemble
from occfm.solvers.adaptive.field_priors import check_fields
from occfm.solvers.adaptive.history.entries import entries_in, fits
from occfm.solvers.adaptive.history.signals import check_history
from occfm.solvers.adaptive.hyperparameters import STORED_NAMES
from occfm.storage.checked import array_in, require_within
from occfm.storage.records import fill_record
from occfm.storage.state import State


def restore_ensemble(logistic: bool, max_features: int, state: State) -> Ensemble:
    """The inverse of `Ensemble.state`, for a state in today's format. Raises `CorruptFile` if it is unsound.

    Features past `max_features` are evicted.
    """
    rank = len(array_in(state, "atoms/signs", np.float32, (None, LANES)))
    ensemble = Ensemble(logistic, rank, max_features)
    _load_arrays(ensemble, state)

    model, table = ensemble.model, ensemble.table
    require_within("rank", model.members["rank"], 0, rank + 1)
    require_within("count", model.target["count"], 0, 2**62)
    require_within("seen", model.bins["seen"], 0, 2**62)
    check_fields(model.fields)
    check_history(model.history)
    check_slots(model, table.count)
    find_owners(model, table.count)
    table.column("bin_slots")[:] = 0
    mark_slots(model.bins, table)
    if table.count > max_features:
        ensemble.make_room(np.zeros(0, np.int64))
    while not fits(len(ensemble.model.entries), max_features):
        ensemble.resize_history(len(ensemble.model.entries) // 2)
    return ensemble


def _load_arrays(ensemble: Ensemble, state: State) -> None:
    model, table = ensemble.model, ensemble.table
    cells = array_in(state, "cells/own", np.float32, (None, *model.cells.shape[1:]))
    ensemble.model = model._replace(
        cells=cells, owners=np.zeros(len(cells), np.int32), entries=entries_in(state, "entries/words")
    )
    if f"table/columns/{BASE}" in state.arrays:
        table.add_column(BASE, model.weights)
        ensemble.base_cells = array_in(state, f"cells/{BASE}", np.float32, cells.shape)
    # These arrays have fixed shapes, and the new ensemble's state gives views of them.
    for name, array in ensemble.state().arrays.items():
        if name.startswith(("atoms/", "experts/")):
            array[:] = array_in(state, name, array.dtype, array.shape)
    for name in RECORDS:
        fill_record(getattr(model, name), state.part(name), STORED_NAMES)
    table.load_state(state.part("table"))
    ensemble.follow_table()
    ensemble.window.load_state(state.part("window"), table.count)
