"""Makes up for what a model loses when features or atoms are taken from it, with no labels needed.

The model before is the teacher. On a sample of events, the bias and the linear weights are moved until the
scores are as near as they can be to what they were. So the mean effect of a lost feature goes to the bias,
and what went along with other features goes to them.
"""

from typing import Any, Protocol, runtime_checkable

import numpy as np

from occfm.features.rows import Rows
from occfm.kernels.arrays import Floats, Keys
from occfm.solvers.learner import Learner, Options, Task
from occfm.solvers.losses import gradients, losses, probabilities
from occfm.solvers.registry import restore_learner

_RIDGE = 20.0
"""In events: a feature that the sample has this often takes half of its share."""
_MOST_ITERATIONS = 60
_ROUNDING = 1e-4


@runtime_checkable
class Refittable(Protocol):
    """A learner whose score is a weighted sum of its experts', each with a bias and linear weights."""

    def expert_scores(self, rows: Rows) -> Floats:
        """Shape (rows, experts)."""

    def shift(self, biases: Floats, keys: Keys, weights: Floats) -> None:
        """Add to each expert's score. The keys are the model's own, and `weights` is (keys, experts)."""


def can_become(learner: Options, wanted: Options) -> bool:
    """Whether what was learned under the first options can go on under the second."""
    ranks_agree = learner.rank == wanted.rank or wanted.solver in ("adaptive", "hedged", "linear")
    return ranks_agree and all(
        getattr(learner, key) == getattr(wanted, key) for key in ("task", "solver", "block")
    )


def refitted(learner: Learner, options: Options, before: Rows, after: Rows) -> Learner:
    """The learner under other options, for events that were like `before` and are now like `after`."""
    loses_features = not np.array_equal(before.values, after.values)
    loses_atoms = options.rank != learner.options.rank
    is_needed = before.size and learner.summary().examples and (loses_features or loses_atoms)
    taught = learner.expert_scores(before) if is_needed and isinstance(learner, Refittable) else None
    if options != learner.options:
        learner = restore_learner(options, learner.state())
    if taught is not None and isinstance(learner, Refittable):
        scores = learner.expert_scores(after)
        if not np.allclose(scores, taught, rtol=0, atol=_ROUNDING * taught.std()):
            rows, known = learner.scale(after), known_keys(learner)
            learner.shift(*_corrections(options.task, rows, known, scores, taught))
    return learner


def known_keys(learner: Learner) -> Keys:
    """A view, so that no copy of the model is made."""
    return next(array for name, array in learner.state().arrays.items() if name.endswith("table/keys"))


def _corrections(
    task: Task, rows: Rows, known: Keys, scores: Floats, taught: Floats
) -> tuple[Floats, Keys, Floats]:
    from occfm.features.design import design_matrix

    keys, matrix = design_matrix(rows)
    columns = np.flatnonzero(np.isin(keys, known))
    experts = zip(scores.T, taught.T, strict=True)
    found = np.column_stack([_fit(task, matrix[:, columns], score, target) for score, target in experts])
    return found[0], keys[columns], found[1:]


def _fit(task: Task, matrix: Any, scores: Floats, taught: Floats) -> Floats:
    """The bias, then the weights, of a ridge regression under the task's own loss."""
    from scipy.optimize import minimize

    spread, labels, curvature = float(np.abs(taught - scores).max()) or 1.0, taught, 2.0
    if task == "classification":
        spread, labels = 1.0, probabilities(taught)
        curvature = max(float(np.mean(labels * (1 - labels))), 1e-9)
    else:
        scores, labels = (scores - taught) / spread, np.zeros(len(taught))
    # Every parameter gets about the same curvature, which makes the search quick.
    units = np.append(len(scores), matrix.power(2).sum(axis=0) + _RIDGE) ** -0.5

    def objective(point: Floats) -> tuple[float, Floats]:
        weights = point[1:] * units[1:]
        moved = scores + point[0] * units[0] + matrix @ weights
        slopes = gradients(task, moved, labels) / curvature
        loss = losses(task, moved, labels).sum() / curvature + _RIDGE * np.square(weights).sum() / 2
        return loss, np.append(slopes.sum(), matrix.T @ slopes + _RIDGE * weights) * units

    search = minimize(
        objective, 0 * units, jac=True, method="L-BFGS-B", options={"maxiter": _MOST_ITERATIONS}
    )
    found: Floats = search.x * units * spread
    return found
