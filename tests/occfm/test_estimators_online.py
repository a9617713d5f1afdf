"""Estimators among threads, and with labels that come later."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from benchmarks.late_labels import late_by, late_scores
from occfm import OCCFMClassifier, OCCFMRegressor
from occfm.solvers.learner import Options
from occfm.solvers.losses import probabilities
from occfm.solvers.registry import new_learner
from tests.support.plain_features import unmapped_rows


@pytest.mark.parametrize("solver", ["adaptive", "ocg"])
def test_threads_can_learn_predict_and_save_on_one_estimator(solver, tmp_path):
    """New features keep the table growing and evicting, which replaces the arrays that kernels work on."""
    model = OCCFMRegressor(solver=solver, max_features=3000)

    def work(thread):
        for call in range(10):
            rows = [{"id": f"{thread}-{call}-{row}", "size": row} for row in range(200)]
            assert np.isfinite(model.partial_fit(rows, np.arange(200) % 3).predict(rows)).all()
        model.save(tmp_path / str(thread))
        return pickle.loads(pickle.dumps(model)).explain_one(rows[0]).score

    with ThreadPoolExecutor(4) as threads:
        assert np.isfinite(list(threads.map(work, range(4)))).all()
    assert model._learner.summary().examples == 8000


@pytest.mark.parametrize(
    ("kind", "task"), [(OCCFMClassifier, "classification"), (OCCFMRegressor, "regression")]
)
def test_learning_from_earlier_forecasts_is_what_the_worker_does(kind, task):
    random = np.random.default_rng(0)
    events = [{"shop": str(random.integers(4)), "price": random.random()} for _ in range(400)]
    labels, model, forecasts = np.repeat(random.integers(2, size=10), 40), kind(), []
    for number, event in enumerate(events):
        forecasts.append(pickle.loads(pickle.dumps(model.forecast_one(event))))
        if number >= 30:
            model.learn_from(forecasts[number - 30], labels[number - 30])
    expected = late_scores(new_learner(Options(task)), unmapped_rows(events), labels * 1.0, late_by(30, 400))
    expected = probabilities(expected) if task == "classification" else expected
    np.testing.assert_array_equal([forecast.prediction for forecast in forecasts], expected)
    with pytest.raises(ValueError, match="another solver"):
        kind(solver="hedged").learn_from(forecasts[-1], 1)
