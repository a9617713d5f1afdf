import numpy as np
import pytest

from occfm.features.keys import category_key
from occfm.features.rows import rows_of
from occfm.solvers.factors import interactions, select
from occfm.solvers.learner import Options, in_order
from occfm.solvers.registry import new_learner
from tests.support.learners import dense_rows, mixed_stream, online_losses


def test_the_linear_model_nears_least_squares():
    rows, labels = mixed_stream("regression", 8000)
    learner = new_learner(Options("regression", "linear"))
    online_losses(learner, rows, labels)
    x = dense_rows(learner.scale(rows), learner.factors().keys)
    least = np.mean((x @ np.linalg.lstsq(x, labels)[0] - labels) ** 2)
    assert np.mean((learner.predict(rows) - labels) ** 2) < 1.02 * least


def test_the_vanilla_fm_learns_what_no_linear_model_can():
    sides = np.random.default_rng(0).integers(2, size=(5000, 2))
    rows = rows_of([(category_key("a", str(a)), 1.0), (category_key("b", str(b)), 1.0)] for a, b in sides)
    labels = (sides[:, 0] ^ sides[:, 1]).astype(float)
    late = {
        solver: online_losses(new_learner(Options("classification", solver)), rows, labels)[4000:].mean()
        for solver in ("fm", "linear")
    }
    assert late["fm"] < 0.1
    assert late["linear"] == pytest.approx(np.log(2), abs=0.01)


def test_a_step_of_the_vanilla_fm_follows_the_gradient():
    """With a small rate, the guard against overshooting does nothing, and the step is plain SGD."""
    eta, keys = 1e-7, np.array([category_key("f", str(at)) for at in range(3)], np.uint64)
    x = np.array([1.0, 2.0, -3.0])
    row, learner = rows_of([zip(keys, x, strict=True)]), new_learner(Options("classification", "fm", eta=eta))
    learner.run(row, in_order(np.ones(1)))
    before = select(learner.factors(), keys)
    gradient = 1 / (1 + np.exp(-learner.run(row, in_order(np.zeros(1))).scores[0]))
    after = select(learner.factors(), keys)
    np.testing.assert_allclose(np.diag(interactions(before)), 0, atol=1e-15)
    rate = eta / np.sqrt(1 + 1 / 20)
    pairs = np.outer(x, x) - np.diag(x * x)
    np.testing.assert_allclose((before.w - after.w) / rate, gradient * x, rtol=1e-4)
    np.testing.assert_allclose(
        (before.u - after.u) / rate, gradient * pairs @ before.u + 0.003 * before.u, rtol=1e-3
    )


@pytest.mark.parametrize(
    "wrong",
    [{"solver": "sgd"}, {"radius": 0}, {"radius": "big"}, {"eta": np.nan}, {"rank": -1}, {"block": 1.5}],
    ids=str,
)
def test_a_wrong_option_is_named(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        new_learner(Options("regression", **wrong))
