"""Lets a second process compile the kernels of maintenance while the first compiles the main loop."""

import numpy as np

from occfm.kernels.lanes import LANES
from occfm.solvers.adaptive.drift import has_drifted
from occfm.solvers.adaptive.linear_step import Proposal, install, propose_atoms
from occfm.solvers.adaptive.solver import Adaptive
from occfm.solvers.adaptive.target import unit_is_stale
from occfm.solvers.learner import Options


def compile_maintenance_kernels() -> None:
    """Call each of them on an empty model, which puts it in the cache."""
    learner = Adaptive(Options("classification"))
    ensemble = learner.ensemble
    model = ensemble.model
    learner.summary()
    unit_is_stale(model.target)
    has_drifted(model.drift)
    ensemble.recount_norms()
    ensemble.resize_history(len(model.entries))
    propose_atoms(model, ensemble.window, ensemble.table.keys, np.ones(LANES, bool))
    install(model, Proposal(np.empty(0, np.int64), np.empty((0, LANES), np.float32), model.signs.copy()))
