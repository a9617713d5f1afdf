"""The kernels against plain numpy."""

import numpy as np
import pytest

from occfm.features.keys import category_key
from occfm.features.rows import Rows
from occfm.kernels.lanes import LANES
from occfm.solvers.adaptive import gradient as gradients
from occfm.solvers.adaptive.gradient import CURVATURE, GRADIENT, extreme_vectors, take_gradient
from occfm.solvers.adaptive.model import ATOM_CURVATURE, ATOMS, WEIGHT, WEIGHT_CURVATURE
from occfm.solvers.adaptive.solver import Adaptive
from occfm.solvers.learner import Options, in_order
from occfm.solvers.losses import probabilities

FEATURES = 12
KEYS = np.array([category_key("field", str(value)) for value in range(FEATURES)], np.uint64)


def trained(count=300):
    """A model, with its examples as a dense matrix whose columns are the table's rows and the cells."""
    rng = np.random.default_rng(0)
    chosen = rng.integers(0, 4, (count, 3)) + np.array([0, 4, 8])
    labels = (rng.random(count) < np.where((chosen[:, 0] + chosen[:, 1]) % 2, 0.8, 0.3)).astype(float)
    rows = Rows.of_keys(np.arange(count + 1) * 3, KEYS[chosen].ravel(), np.ones(3 * count, np.float32))
    learner = Adaptive(Options("classification", rank=4))
    learner.run(rows, in_order(labels))
    x = np.zeros((count, FEATURES))
    np.put_along_axis(x, learner.ensemble.table.rows_of(KEYS)[chosen], 1.0, axis=1)
    return learner, rows, x, labels


def member_chances(model, x):
    u = model.cells[:FEATURES, ATOMS:].astype(float)
    pairs = np.einsum("ni,ijk->njk", x, u) ** 2 - np.einsum("ni,ijk->njk", x**2, u**2)
    scores = (
        model.members["bias"] + x @ model.weights[:FEATURES, WEIGHT] + 0.5 * (model.signs * pairs).sum(axis=1)
    )
    return probabilities(scores + model.target["offset"])


def test_one_step_is_a_damped_diagonal_newton_step():
    learner, rows, x, _ = trained()
    model, lane = learner.ensemble.model, 4
    members = model.members
    members["weight_tempering"] = members["atom_tempering"] = members["floor"] = members[
        "uses_covariance"
    ] = 0
    members["atom_width_exponent"] = 0
    members["width"] = 3
    model.fields["scales"] = model.learned_under[:] = 1
    used, before = np.flatnonzero(x[0]), model.cells[:FEATURES, :, lane].astype(float)
    weights = model.weights[used, :, lane].astype(float)
    chance = member_chances(model, x[:1])[0, lane]
    gradient, curvature, cells = chance - 1, chance * (1 - chance), before[used]
    jacobian = model.signs[:, lane] * (cells[:, ATOMS:].sum(axis=0) - cells[:, ATOMS:])
    weight_gains = 1 / (3 / members["weight_prior"][lane] + weights[:, WEIGHT_CURVATURE])
    atom_gains = 1 / (3 / members["atom_prior"][lane] + cells[:, ATOM_CURVATURE])
    bias_gain = 1 / (10 + members["bias_curvature"][lane])
    step = -gradient / (
        1 + curvature * (bias_gain + weight_gains.sum() + atom_gains @ (jacobian**2).sum(axis=1))
    )

    learner.run(rows.slice(0, 1), in_order(np.ones(1)))
    change = model.cells[:FEATURES, :, lane] - before
    np.testing.assert_allclose(
        model.weights[used, WEIGHT, lane] - weights[:, WEIGHT], step * weight_gains, rtol=2e-3
    )
    np.testing.assert_allclose(
        change[used, ATOMS:], step * atom_gains[:, None] * jacobian, rtol=2e-3, atol=1e-6
    )
    assert not np.delete(change[:, ATOMS:], used, axis=0).any()


def test_the_gradient_is_taken_at_todays_members():
    learner, _, x, labels = trained()
    model, window = learner.ensemble.model, learner.ensemble.window
    operator, _ = take_gradient(model, window, window.size)
    chances = member_chances(model, x)
    np.testing.assert_allclose(operator.derivatives[:, GRADIENT], chances - labels[:, None], atol=1e-4)
    expected = x[:, operator.cells].T @ (chances * (1 - chances))
    np.testing.assert_allclose(operator.diagonals[:, CURVATURE], expected, rtol=1e-3)


@pytest.mark.parametrize(("depth", "least"), [(gradients._KRYLOV_DEPTH, 0.6), (FEATURES - 1, 0.99)])
def test_lanczos_finds_the_eigenvalue_of_largest_size(monkeypatch, depth, least):
    monkeypatch.setattr(gradients, "_KRYLOV_DEPTH", depth)
    learner, _, x, _ = trained()
    operator, _ = take_gradient(learner.ensemble.model, learner.ensemble.window, len(x))
    scales = np.random.default_rng(1).uniform(0.5, 1, (FEATURES, LANES)).astype(np.float32)
    vectors = extreme_vectors(operator, scales, KEYS, 1)[0]
    for lane in range(LANES):
        scaled = x[:, operator.cells] * scales[:, lane]
        matrix = scaled.T @ (operator.derivatives[:, GRADIENT, lane, None] * scaled)
        np.fill_diagonal(matrix, 0)
        largest, vector = np.abs(np.linalg.eigvalsh(matrix)).max(), vectors[:, lane]
        assert least * largest < abs(vector @ matrix @ vector) < 1.01 * largest
