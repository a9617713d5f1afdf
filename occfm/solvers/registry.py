"""Solvers by name. Each is imported only when asked for, so that nobody pays for one they do not use."""

import importlib
from typing import cast

from occfm.learner import Learner, Options
from occfm.state import State

SOLVERS = {
    "adaptive": "occfm.adaptive.solver:Adaptive",
    "ocg": "occfm.solvers.ocg:ConditionalGradient",
    "ogd": "occfm.solvers.projected:GradientDescent",
    "ftrl": "occfm.solvers.projected:RegularizedLeader",
    "fm": "occfm.solvers.fm:VanillaFM",
    "linear": "occfm.solvers.linear:Linear",
}


def new_learner(options: Options) -> Learner:
    return _solver(options.solver)(options)  # type: ignore[call-arg]


def restore_learner(options: Options, state: State) -> Learner:
    """Take up from a learner's `state()`."""
    return _solver(options.solver).restore(options, state)


def _solver(name: str) -> type[Learner]:
    if name not in SOLVERS:
        raise ValueError(f"unknown solver {name!r}: choose from {', '.join(SOLVERS)}")
    module, attribute = SOLVERS[name].split(":")
    return cast(type[Learner], getattr(importlib.import_module(module), attribute))
