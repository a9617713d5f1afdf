"""The batch solver against cvxpy, which sees each problem as a semidefinite programme."""

import cvxpy
import numpy as np
import pytest

from occfm.analysis.best_fixed.problem import Formulation
from occfm.analysis.best_fixed.solver import solve
from occfm.analysis.optimal import optimal_regret
from occfm.analysis.synthetic import ClickStream
from occfm.features.rows import rows_of
from occfm.solvers.factors import interactions
from occfm.solvers.learner import Options
from occfm.solvers.losses import losses
from occfm.solvers.registry import SOLVERS, new_learner
from tests.support.learners import (
    capturing,
    dense_matrix,
    dense_rows,
    dense_scores,
    mixed_examples,
    mixed_stream,
    nuclear_norm,
)


def small_problem(task):
    rows, labels = mixed_stream(task, 150, levels=2)
    scaled = new_learner(Options(task, "linear")).run(rows, capturing(labels)).captured
    return scaled, labels, np.random.default_rng(1).uniform(0, 2, len(labels))


def least_loss(task, rows, labels, weights, radius, model=Formulation.COMPACT):
    x = dense_rows(rows, np.unique(rows.keys))
    bounded = x if model is Formulation.COMPACT else x[:, :-1]
    side = bounded.shape[1]
    products = np.einsum("ni,nj->nij", bounded, bounded)
    if model is Formulation.FREE_LINEAR_NO_DIAGONAL:
        products *= 1 - np.eye(side)
    plus, minus = cvxpy.Variable((side, side), PSD=True), cvxpy.Variable((side, side), PSD=True)
    scores = products.reshape(len(x), -1) @ cvxpy.vec(plus - minus, order="C") / 2
    if model is not Formulation.COMPACT:
        scores += x @ cvxpy.Variable(x.shape[1])
    if task == "regression":
        each = cvxpy.square(scores - labels)
    else:
        each = cvxpy.logistic(scores) - cvxpy.multiply(labels, scores)
    problem = cvxpy.Problem(cvxpy.Minimize(weights @ each), [cvxpy.trace(plus + minus) <= radius])
    return problem.solve(solver="CLARABEL")


@pytest.mark.parametrize("radius", [0.5, 5.0, 40.0])
@pytest.mark.parametrize("model", Formulation)
@pytest.mark.parametrize("task", ["regression", "classification"])
def test_it_finds_the_optimum_and_brackets_it(task, model, radius):
    rows, labels, weights = small_problem(task)
    factors, loss, bound = solve(task, rows, labels, radius, weights=weights, model=model)
    least = least_loss(task, rows, labels, weights, radius, model)
    assert least * (1 - 1e-3) <= bound <= least * (1 + 1e-6)
    assert least * (1 - 1e-6) <= loss <= least * (1 + 1e-4)
    assert weights @ losses(task, dense_scores(factors, rows), labels) == pytest.approx(loss)
    low_rank = factors._replace(diagonal=np.zeros(len(factors.w)))
    bounded = dense_matrix(factors) if model is Formulation.COMPACT else interactions(low_rank)
    assert nuclear_norm(bounded) <= radius * (1 + 1e-9)


@pytest.mark.parametrize("iterations", [0, 50])
@pytest.mark.parametrize("task", ["regression", "classification"])
def test_the_bounds_hold_when_it_stops_early(task, iterations):
    rows, labels, weights = small_problem(task)
    _, loss, bound = solve(task, rows, labels, 20.0, weights=weights, iterations=iterations)
    assert 0 <= bound <= least_loss(task, rows, labels, weights, 20.0) * (1 + 1e-6) <= loss * (1 + 2e-6)


def test_the_gap_closes_when_the_eigenvalues_come_from_an_iteration():
    clicks = ClickStream(users=350, items=150).take(4000)
    rows = (
        new_learner(Options("classification", "linear")).run(clicks.rows, capturing(clicks.labels)).captured
    )
    factors, loss, bound = solve("classification", rows, clicks.labels, 10.0, iterations=200)
    assert len(factors.keys) > 400
    assert 0 < loss - bound < 2e-3 * loss


@pytest.mark.parametrize("solver", SOLVERS)
def test_optimal_regret_is_bracketed_and_no_less_than_hindsight(solver):
    examples, labels = mixed_examples("regression", 200, levels=2)
    rows = rows_of(examples)
    # A table too small for bins, which would cost cvxpy minutes.
    learner, ones = new_learner(Options("regression", solver, block=8, max_features=100)), np.ones(200)
    scores, scaled, _ = learner.run(rows, capturing(labels))
    online, radius = losses("regression", scores, labels).sum(), learner.summary().radius
    lower, upper = optimal_regret("regression", scaled, labels, ones, online, radius, learner.factors())
    exact = online - least_loss("regression", scaled, labels, ones, radius)
    today = losses("regression", learner.predict(scaled, scaled=True), labels).sum()
    assert online - today <= lower <= exact + 1e-4
    assert exact - 1e-4 <= upper <= lower + 0.02 * exact
    unmoved = solve("regression", scaled, labels, radius, start=learner.factors(), iterations=0)
    assert unmoved.loss <= today * (1 + 1e-5)


def test_nothing_to_fit_costs_nothing():
    assert solve("regression", rows_of([]), np.zeros(0), 1.0)[1:] == (0, 0)
    assert solve("regression", rows_of([[], []]), np.array([1.0, 3.0]), 0.0)[1:] == (10, 10)
