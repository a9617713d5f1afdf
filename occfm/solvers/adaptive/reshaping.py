"""Changes to a model that come from its settings, and not from examples: another rank, and refitting."""

import numpy as np

from occfm.features.keys import FIRST_GIVEN
from occfm.kernels.arrays import Floats, Keys
from occfm.kernels.lanes import LANES
from occfm.solvers.adaptive.cells import cells_of
from occfm.solvers.adaptive.ensemble import BASE, Ensemble
from occfm.solvers.adaptive.model import ATOMS, WEIGHT
from occfm.solvers.adaptive.publishing import OF_LINEAR, OFFSET
from occfm.solvers.adaptive.restoring import restore_ensemble
from occfm.solvers.baselines.linear import VALUE


def with_rank(ensemble: Ensemble, rank: int) -> Ensemble:
    """More places leave every score as it is. With fewer, each member keeps its atoms that matter most."""
    model, places = ensemble.model, len(ensemble.model.signs)
    if rank == places:
        return ensemble
    kept = np.broadcast_to(np.arange(places)[:, None], (places, LANES))
    if rank < places:
        rows, counts = ensemble.window.distinct_rows()
        squares = np.square(model.cells[cells_of(model, rows), ATOMS:])
        mass = np.einsum("i,ijk->jk", counts[model.cell_of[rows] > 0], squares) * (model.live_signs != 0)
        kept = np.sort(np.argsort(-mass, axis=0, kind="stable")[:rank], axis=0)
    model.members["rank"] = min(model.members["rank"], rank)
    state = ensemble.state()
    for name, first in (
        *((f"atoms/{part}", 0) for part in ("signs", "live_signs", "births")),
        *((f"cells/{part}", ATOMS) for part in ("own", BASE)),
    ):
        if (old := state.arrays.get(name)) is not None:
            new = state.arrays[name] = np.zeros((*old.shape[:-2], first + rank, LANES), old.dtype)
            new[..., :first, :] = old[..., :first, :]
            for (place, lane), source in np.ndenumerate(kept):
                new[..., first + place, lane] = old[..., first + source, lane]
    resized = restore_ensemble(bool(model.target["logistic"]), ensemble.table.limit, state)
    resized.rescale(*resized.ones())
    return resized


def expert_forms(ensemble: Ensemble) -> Floats:
    """The forms that give each member's own score, then the linear expert's."""
    forms, target = np.eye(OF_LINEAR + 1, OFFSET + 1), ensemble.model.target
    forms[:LANES] *= target["unit"]
    forms[:LANES, OFFSET] = target["offset"]
    return forms


def shift_experts(ensemble: Ensemble, biases: Floats, keys: Keys, weights: Floats) -> None:
    model, table = ensemble.model, ensemble.table
    rows, unit = table.rows_of(keys), float(model.target["unit"]) or 1.0
    model.members["bias"] += biases[:LANES] / unit
    model.linear.bias[VALUE] += biases[OF_LINEAR]
    # Every shard makes this change for itself, so it must not be shared.
    for name in {"weights", BASE} & table.columns.keys():
        table.columns[name][rows, WEIGHT] += weights[:, :LANES] / unit
    model.linear.weights[rows, VALUE] += weights[:, OF_LINEAR] * (keys >= FIRST_GIVEN)
    # The window's examples have the features that are gone.
    ensemble.window.keep_latest(1)
    ensemble.rescale(*ensemble.ones())
