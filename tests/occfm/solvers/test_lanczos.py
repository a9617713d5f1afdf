import numpy as np
import pytest

from occfm.solvers.convex.lanczos import extreme_eigenpair


@pytest.mark.parametrize("lean", [1e-6, -1e-6])
def test_it_picks_the_larger_end_when_the_two_nearly_tie(lean):
    ratings = np.random.default_rng(0).normal(size=(40, 60))
    matrix = np.block([[np.zeros((40, 40)), ratings], [ratings.T, np.zeros((60, 60))]]) + lean * np.eye(100)
    value, vector = extreme_eigenpair(matrix.__matmul__, 100, 100, seed=1)
    assert value == pytest.approx(np.sign(lean) * np.linalg.norm(ratings, 2) + lean, abs=1e-10)
    np.testing.assert_allclose(matrix @ vector, value * vector, atol=1e-9)
    assert np.linalg.norm(vector) == pytest.approx(1)


def test_the_zero_operator_has_the_eigenvalue_zero():
    assert extreme_eigenpair(np.zeros_like, 10, 10, seed=1)[0] == 0
