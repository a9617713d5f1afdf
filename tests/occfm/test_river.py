import subprocess
import sys

import numpy as np
import pytest
from river import checks, compose, datasets, evaluate, linear_model, metrics, multiclass, preprocessing

from occfm import OCCFMClassifier, OCCFMRegressor


@pytest.mark.parametrize("kind", [OCCFMClassifier, OCCFMRegressor])
def test_rivers_own_checks(kind):
    checks.check_estimator(kind())


@pytest.mark.parametrize("metric", [metrics.Accuracy, metrics.ROCAUC, metrics.F1])
def test_progressive_validation_alone_and_in_a_pipeline(metric):
    for model in (OCCFMClassifier(), preprocessing.StandardScaler() | OCCFMClassifier()):
        assert evaluate.progressive_val_score(datasets.Phishing().take(300), model, metric()).get() > 0.75


def test_a_regression_pipeline_does_as_well_as_rivers_linear_model():
    ours, theirs = (
        evaluate.progressive_val_score(
            datasets.TrumpApproval().take(300),
            compose.Discard("ordinal_date") | preprocessing.StandardScaler() | model,
            metrics.MAE(),
        ).get()
        for model in (OCCFMRegressor(), linear_model.LinearRegression(intercept_lr=0.1))
    )
    assert ours < theirs


def test_a_metric_of_the_other_task_is_still_refused():
    with pytest.raises(ValueError, match="not compatible"):
        evaluate.progressive_val_score(datasets.Phishing(), OCCFMClassifier(), metrics.MAE())


def test_wrappers_and_clones_with_what_was_learned():
    model = multiclass.OneVsRestClassifier(OCCFMClassifier())
    for n in range(90):
        model.learn_one({"kind": str(n % 3)}, "abc"[n % 3])
    assert [model.predict_one({"kind": str(n)}) for n in range(3)] == list("abc")
    first = model.classifiers["a"]
    second = first.clone(include_attributes=True)
    for each in (first, second):
        each.partial_fit([{"kind": str(n % 4), "size": n} for n in range(200)], np.arange(200) % 2 == 0)
    assert first.predict_proba_one({"kind": "3"}) == second.predict_proba_one({"kind": "3"})


def test_the_estimators_need_no_river():
    script = "import sys; sys.modules['river'] = None; import occfm; occfm.OCCFMClassifier()"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)
