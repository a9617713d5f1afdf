"""Values are converted to their field's kind or refused, and a signature stays small and travels."""

import datetime
import math
import pickle

import numpy as np
import pandas as pd
import pytest

import occfm
from occfm.features.mapper import RecordMapper
from occfm.features.signature import MOST_IN_A_GROUP, Signature
from occfm.features.values import FeatureError

JOINED = datetime.datetime(2024, 1, 31, 8, tzinfo=datetime.UTC)
FIRST = {"price": 1.5, "member": True, "zone": "13", "user_id": 7, "joined": JOINED, "user": {"age": 25.0}}


def features_after(first, record):
    mapper = RecordMapper()
    mapper.signature.add(mapper.map([first]).new_fields)
    return sorted(mapper.map([record]).checked().named()[0])


@pytest.mark.parametrize(
    "change",
    [
        {"price": "1.5"},
        {"price": np.float32(1.5)},
        {"price": {"double": 1.5}},
        {"price": [1.5]},
        {"member": 1},
        {"member": "True"},
        {"member": "1.0"},
        {"member": np.True_},
        {"zone": 13},
        {"zone": 13.0},
        {"zone": {"b64": "MTM="}},
        {"user_id": "7"},
        {"user_id": 7.0},
        {"user_id": "7.000e+00"},
        {"joined": "2024-01-31T09:00:00+01:00"},
        {"joined": int(JOINED.timestamp())},
        {"joined": int(JOINED.timestamp()) * 10**9},
        {"joined": pd.Timestamp(JOINED)},
        {"joined": np.datetime64("2024-01-31T08:00")},
    ],
    ids=str,
)
def test_a_value_with_one_sensible_reading_is_converted(change):
    assert features_after(FIRST, FIRST | change) == features_after(FIRST, FIRST)


@pytest.mark.parametrize(
    "change",
    [{"price": "cheap"}, {"member": 2}, {"user_id": 7.5}, {"joined": "soon"}, {"price": JOINED}],
    ids=str,
)
def test_any_other_is_refused_with_its_field(change):
    with pytest.raises(FeatureError) as raised:
        features_after(FIRST, FIRST | change)
    assert [raised.value.field] == list(change)


@pytest.mark.parametrize("nothing", [None, math.nan, np.nan, pd.NA, pd.NaT])
def test_every_kind_of_nothing_is_absent(nothing):
    assert features_after(FIRST, dict.fromkeys(FIRST, nothing)) == []


def test_whole_numbers_named_like_ids_are_categories_unless_the_user_says_otherwise():
    records = [{"user_id": n % 3, "itemId": n % 4, "age": 20 + n} for n in range(10)]

    def kinds(**options):
        model = occfm.OCCFMClassifier(**options).fit(records, [n % 2 for n in range(10)])
        return {field["name"]: field["kind"] for field in model.signature_}

    assert kinds() == {"user_id": "category", "itemId": "category", "age": "number"}
    assert kinds(kinds={"user_id": "number", "age": "category"}) == {
        "user_id": "number",
        "itemId": "category",
        "age": "category",
    }


def test_a_map_keyed_by_ids_leaves_a_bounded_signature_that_stores_none_of_them():
    mapper = RecordMapper()
    for first in range(0, 5000, 500):
        mapped = mapper.map([{"paid": {f"user{n}": 2.5, "total": 1.5}} for n in range(first, first + 500)])
        mapper.signature.add(mapped.new_fields)
        assert len(mapper.signature.observe(mapped.events.joined()).trimmed().keys) == 1000
    assert len(mapper.signature) == MOST_IN_A_GROUP + 1
    assert "user" not in repr(mapper.signature.stored())
    restored = Signature.restore(mapper.signature.stored())
    assert [field.name for field in restored.named()] == ["paid.*", "paid.total"]


def test_an_estimator_reads_a_column_as_it_was_fitted_after_saving_too(tmp_path):
    rng = np.random.default_rng(0)
    shops = rng.integers(1, 20, 1000)
    fitted = pd.DataFrame({"f": pd.Categorical(shops)})
    model = occfm.OCCFMClassifier().fit(fitted, shops % 2)
    expected = model.predict_proba(fitted)[:, 1]
    assert expected.std() > 0.2
    model.save(tmp_path / "model")
    for twin in (model, occfm.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        for column in (shops, shops.astype(float), shops.astype(str)):
            np.testing.assert_allclose(
                twin.predict_proba(pd.DataFrame({"f": column}))[:, 1], expected, atol=1e-5
            )


def test_zero_and_absent_are_learned_apart(tmp_path):
    rng = np.random.default_rng(0)
    balances = rng.choice([np.nan, 0.0, 0.5, 1.5], 4000)
    rates = np.select([np.isnan(balances), balances == 0], [0.8, 0.1], 0.3)
    model = occfm.OCCFMClassifier().fit(pd.DataFrame({"balance": balances}), rng.random(4000) < rates)
    model.save(tmp_path / "model")
    scores = occfm.Scorer.load(tmp_path / "model").score([{}, {"balance": math.nan}, {"balance": 0}])
    assert occfm.Scorer.load(tmp_path / "model").score([{"balance": None, "note": "x"}]) == scores[0]
    np.testing.assert_allclose(scores, [0.8, 0.8, 0.1], atol=0.06)


def test_position_is_learned_and_then_held_at_the_first_place(tmp_path):
    rng = np.random.default_rng(0)
    places = rng.integers(1, 6, 4000)
    records = [{"ad": f"a{n % 3}", "slot": place} for n, place in enumerate(places)]
    model = occfm.OCCFMClassifier(position="slot").fit(records, rng.random(4000) < 0.6 / places**2)
    model.save(tmp_path / "model")
    asked = [{"ad": "a1"}, {"ad": "a1", "slot": 1}, {"ad": "a1", "slot": 5}]
    for scores in (model.predict_proba(asked)[:, 1], occfm.Scorer.load(tmp_path / "model").score(asked)):
        assert np.ptp(scores) < 1e-6 and scores[0] == pytest.approx(0.6, abs=0.1)


def test_an_estimator_does_not_learn_a_row_whose_position_is_null():
    records = [{"ad": "shown", "slot": 0}, {"ad": "candidate", "slot": None}] * 20
    for model in (occfm.OCCFMClassifier(position="slot"), occfm.OCCFMRegressor(position="slot")):
        labels = [1, 0, 0, 0] * 10
        model.fit(records, labels).partial_fit(records, labels)
        model.learn_one(records[1], 0)
        assert model._learner.summary().examples == 40
    with pytest.raises(ValueError, match="no row has a position in 'slot'"):
        model.fit(records[1::2], labels[:20])
