import pickle
import warnings

import numpy as np
import pandas as pd
import pytest

import occfm
from occfm.storage.model_file import read_state, write_state

NAMED = [{"user": str(n % 7), "ad": f"a{n % 5}", "price": 1.0 + n % 3} for n in range(200)]
LABELS = np.arange(200) % 7 < 3


@pytest.fixture
def saved(tmp_path):
    """As a worker saves it whose `user` is an integer that is listed under `categorical`."""
    occfm.OCCFMClassifier().fit(NAMED, LABELS).save(path := tmp_path / "model.safetensors")
    (state := read_state(path)).values["mapping"] = {"fields": ["ad", "price"], "categorical": ["user"]}
    write_state(state, path)
    return path


def warnings_of(work):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        work()
    return caught


def test_it_warns_once_of_features_that_it_does_not_know(saved):
    model = occfm.load(saved)
    [warning] = warnings_of(lambda: [model.predict_one({"User": "1", "Ad": "a1"}) for _ in range(9)])
    assert "knows only 0 of the 6 features" in str(warning.message) and warning.filename == __file__
    assert len(warnings_of(lambda: occfm.load(saved).predict(np.ones((4, 3))))) == 1


def test_it_reads_records_through_the_mapping_as_the_scorer_does(saved):
    model, raw = occfm.load(saved), [each | {"user": int(each["user"])} for each in NAMED]
    expected = model.predict_proba(NAMED)[:, 1]
    assert not warnings_of(lambda: model.predict_proba(raw))
    np.testing.assert_array_equal(model.predict_proba(raw)[:, 1], expected)
    np.testing.assert_allclose(occfm.Scorer.load(saved).score(raw), expected, atol=1e-5)


def test_it_is_silent_on_its_own_features_and_on_a_few_new_ones(saved):
    model = occfm.load(saved)
    assert not warnings_of(lambda: [model.predict_one({"user": "new", "ad": "new"}), model.predict(NAMED)])


def test_the_mapping_lasts_until_the_model_starts_afresh(saved):
    model = pickle.loads(pickle.dumps(occfm.load(saved))).partial_fit(NAMED, LABELS)
    model.save(saved)
    assert read_state(saved).values["mapping"]["categorical"] == ["user"]
    model.fit(NAMED, LABELS).save(saved)
    assert "mapping" not in read_state(saved).values


@pytest.mark.parametrize("dtype", ["float64", "Float64", "Int64"])
@pytest.mark.parametrize("columns", [["price"], ["price", "ad"]])
def test_a_missing_number_in_a_frame_is_an_absent_feature(dtype, columns):
    records = [{name: each[name] for name in columns[n % 4 == 0 :]} for n, each in enumerate(NAMED)]
    frame = pd.DataFrame(records).astype({"price": dtype})
    assert frame["price"].isna().sum() == 50
    from_frame, from_records = (occfm.OCCFMClassifier().partial_fit(X, LABELS) for X in (frame, records))
    assert np.array_equal(from_frame.predict_proba(frame), from_records.predict_proba(records))
    assert frame["price"].isna().sum() == 50


def test_a_frame_without_names_may_lack_numbers_too_but_infinity_is_refused():
    model = occfm.OCCFMRegressor().fit(pd.DataFrame([[1.0, np.nan], [2.0, 3.0]]), [1, 2])
    assert model.predict(pd.DataFrame([[1.0, np.nan]])) == model.predict([[1.0, 0.0]])
    with pytest.raises(ValueError, match="infinity"):
        model.predict(pd.DataFrame([[np.inf, np.nan]]))
