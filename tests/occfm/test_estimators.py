import doctest
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, check_estimator

import occfm
from occfm import OCCFMClassifier, OCCFMRegressor
from occfm.features.keys import index_key
from occfm.features.mapper import RecordMapper
from occfm.features.rows import rows_of
from occfm.solvers.learner import Options, in_order
from occfm.solvers.losses import probabilities
from occfm.solvers.registry import new_learner
from occfm.solvers.saving import save_model
from tests.support.plain_features import mapped_features

CHECKOUT = Path(occfm.__file__).parent.parent
BOTH = pytest.mark.parametrize("kind", [OCCFMRegressor, OCCFMClassifier])


def numbers(count=400):
    x = np.random.default_rng(0).normal(size=(count, 4))
    x[np.abs(x) < 0.3] = 0
    return x, (x[:, 0] * x[:, 1] + x[:, 2] > 0).astype(int)


def records(count=400):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "user": random.choice(["ann", "bob", "Zoë"], count),
            "member": random.random(count) < 0.5,
            "price": random.uniform(1, 9, count),
        }
    )
    return frame, ((frame.user == "ann") ^ frame.member).to_numpy(int)


def scores(model, x):
    return getattr(model, "decision_function", model.predict)(x)


@BOTH
def test_scikit_learn_accepts_it(kind):
    results = check_estimator(kind(), on_skip=None, on_fail=None)
    assert [(each["check_name"], each["exception"]) for each in results if each["status"] == "failed"] == []
    assert sum(each["status"] == "passed" for each in results) > 50
    check_dataframe_column_names_consistency(kind.__name__, kind())


@BOTH
def test_the_examples_in_its_docstring_run(kind):
    failed, tried = doctest.testmod(sys.modules[kind.__module__])
    assert (failed, tried > 0) == (0, True)


def test_the_worker_never_imports_scikit_learn():
    modules = "occfm.solvers.saving, occfm.analysis.explain, occfm.analysis.optimal"
    script = f"import sys, {modules}; sys.exit('sklearn' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], cwd=CHECKOUT).returncode == 0


@BOTH
def test_dense_sparse_and_indexed_dictionaries_are_one_input(kind):
    x, y = numbers()
    forms = [x, sparse.csc_matrix(x), sparse.coo_array(x), x.tolist(), [dict(enumerate(row)) for row in x]]
    expected = scores(kind().fit(x, y), x)
    for form in forms:
        np.testing.assert_array_equal(scores(kind().fit(form, y), form), expected)


@BOTH
def test_learn_one_equals_partial_fit_on_a_frame(kind):
    frame, y = records()
    frame.loc[::7, "user"] = None
    dictionaries = frame.astype(object).where(frame.notna(), None).to_dict("records")
    batched, single = kind().partial_fit(frame[:100], y[:100]).partial_fit(frame[100:], y[100:]), kind()
    for features, label in zip(dictionaries, y, strict=True):
        single.predict_one(features)
        single.learn_one(features, label)
    np.testing.assert_array_equal(scores(single, frame), scores(batched, dictionaries))
    assert single.predict_one(dictionaries[1]) == batched.predict(frame)[1]


def test_fit_learns_interactions_from_a_file_sorted_by_label():
    frame, y = records(3000)
    order = np.argsort(y)
    model = OCCFMClassifier().fit(frame.iloc[order], y[order])
    assert model.score(frame, y) == 1
    np.testing.assert_array_equal(model.predict_proba(frame), clone(model).fit(frame, y).predict_proba(frame))


def test_a_grid_search_works_and_its_best_model_can_be_saved(tmp_path):
    search = GridSearchCV(OCCFMRegressor(solver="fm"), {"rank": np.array([0, 4]), "epochs": [3]}, cv=2)
    search.fit(*records()).best_estimator_.save(tmp_path / "model")
    assert occfm.load(tmp_path / "model").rank == 4


@BOTH
def test_a_saved_or_pickled_model_goes_on_as_the_original_does(kind, tmp_path):
    frame, y = records()
    y = y if kind is OCCFMRegressor else np.array(["no", "yes"])[y]
    model = kind(rank=4, epochs=2).fit(frame[:200], y[:200])
    model.save(tmp_path / "model")
    copies = [occfm.load(str(tmp_path / "model")), pickle.loads(pickle.dumps(model))]
    model.partial_fit(frame[200:], y[200:])
    for copy in copies:
        copy.partial_fit(frame[200:], y[200:])
        assert (type(copy), copy.get_params()) == (kind, model.get_params())
        assert list(copy.feature_names_in_) == list(frame.columns)
        np.testing.assert_array_equal(scores(copy, frame), scores(model, frame))
        np.testing.assert_array_equal(copy.predict(frame), model.predict(frame))


def test_a_workers_model_scores_the_same_features_by_name(tmp_path):
    frame, y = records()
    events = [
        {"indices": [7], "values": [price], "numeric": {"price": price}, "categorical": {"user": user}}
        for user, price in zip(frame.user, frame.price, strict=True)
    ]
    decoded = [mapped_features(event) for event in events]
    rows = rows_of([(feature.key, feature.value) for feature in features] for features in decoded)
    learner = new_learner(Options("classification"))
    learner.run(rows, in_order(y.astype(float)))
    save_model(learner, tmp_path / "model")
    named = {"user": frame.user[0], "price": frame.price[0], 7: frame.price[0]}
    chance = probabilities(learner.predict(rows))[0]
    assert occfm.load(tmp_path / "model").predict_proba_one(named) == {
        0: pytest.approx(1 - chance),
        1: chance,
    }


def test_nested_features_get_the_workers_keys():
    record = {"a": {"b": 2, "c": {"d": "x"}}, "tags": ["p", "q"], "vector": [0.5, 3], "on": True, "gap": None}
    expected = mapped_features(record, fields=list(record))
    assert RecordMapper().map([record]).named() == [expected]


def test_an_explanation_names_the_pair_that_matters():
    model = OCCFMRegressor().fit(*records(3000))
    features = {"user": "ann", "member": True, "price": 5.0, "new": "x"}
    score, bias, singles, pairs = model.explain_one(features)
    assert score == model.predict_one(features)
    assert bias + sum(part[-1] for part in singles + pairs) == pytest.approx(score, abs=1e-5)
    assert set(pairs[0][:2]) == {"user=ann", "member=true"}
    assert singles[-1] == ("new=x", 0)


def test_factors_follow_the_columns_or_the_features_asked_for():
    x, y = numbers(3000)
    model = OCCFMRegressor().fit(x, x[:, 0] * x[:, 3] - 2 * x[:, 1] + y / 100)
    factors = model.factors()
    z = (factors.u * factors.signs) @ factors.u.T
    assert factors.keys.tolist() == [index_key(column) for column in range(4)]
    assert factors.w.argmin() == 1
    assert np.unravel_index(np.abs(np.triu(z, 1)).argmax(), z.shape) == (0, 3)
    assert model.factors({1: 1, "unseen": "x"}).w.tolist() == [factors.w[1], 0]


def test_predicting_one_needs_no_fit_and_makes_no_state():
    model = OCCFMClassifier()
    assert model.predict_proba_one({"a": 1}) == {False: 0.5, True: 0.5}
    with pytest.raises(NotFittedError):
        model.predict([{"a": 1}])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.learn_one({"price": np.inf}, 1), "price is infinite"),
        (lambda model: model.learn_one({"price": 10**400}, 1), "beyond"),
        (lambda model: model.learn_one({"when": object()}, 1), "when is a object"),
        (lambda model: model.learn_one({-1: 1.0}, 1), "is outside 0 to"),
        (lambda model: model.learn_one({"a": 1}, 2), "label 2 is not one of the classes"),
        (lambda model: model.learn_one({"a": 1}, 1, w=-1), "weight"),
        (lambda model: model.partial_fit(np.full((1, 4), 1e300), [1]), "too large"),
        (lambda model: model.partial_fit(np.ones((1, 3)), [1]), "3 features"),
        (lambda model: model.partial_fit(np.ones((1, 4)), [1], classes=[1, 2]), "not the same"),
        (lambda model: model.fit(np.ones((3, 2)), [0, 1, 2]), "Only binary"),
        (lambda model: model.fit(np.ones((2, 2)), [3, 4], sample_weight=[1, np.nan]), "weight"),
        (
            lambda model: model.fit(pd.DataFrame({"at": pd.to_timedelta([0, 1])}), [0, 1]),
            "at is a Timedelta",
        ),
    ],
)
def test_bad_input_is_named_and_leaves_the_model_as_it_was(call, message):
    model = OCCFMClassifier().fit(*numbers())
    before = pickle.dumps(model)
    with pytest.raises(ValueError, match=message):
        call(model)
    assert pickle.dumps(model) == before
