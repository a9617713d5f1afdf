import numpy as np
import pytest

from occfm.analysis.explain import explain, spectrum, strongest_features, strongest_pairs
from occfm.features.keys import index_key, numeric_key
from occfm.features.rows import rows_of
from occfm.solvers.factors import interactions
from occfm.solvers.learner import Factors, Options, in_order
from occfm.solvers.registry import new_learner
from tests.support.learners import dense_matrix

FIRST = index_key(0)


def random_factors(size):
    random = np.random.default_rng(0)
    keys = FIRST + 100 + random.permutation(size).astype(np.uint64)
    w, diagonal, u = random.normal(size=size), random.normal(size=size), random.normal(size=(size, 3))
    return Factors(keys, 0.7, w, u, np.array([1.0, -1.0, 1.0]), diagonal)


@pytest.mark.parametrize("size", [0, 20, 500])
def test_the_spectrum_is_that_of_the_dense_matrix(size):
    factors = random_factors(size)
    expected = sorted(np.linalg.eigvalsh(dense_matrix(factors)), key=abs, reverse=True)[:8]
    np.testing.assert_allclose(spectrum(factors, 8), expected, rtol=1e-5)


def test_an_untrained_model_has_nothing_to_show():
    factors = Factors(np.arange(500, dtype=np.uint64), 0.0, *map(np.zeros, (500, (500, 0), 0, 500)))
    assert len(spectrum(factors)) == 0
    assert strongest_pairs(factors, 5) == strongest_pairs(factors, 5, rows_of([])) == []


def test_the_strongest_features_count_their_diagonal():
    factors = random_factors(20)
    effects = dict(zip(factors.keys.tolist(), factors.w + np.diag(interactions(factors)) / 2, strict=True))
    expected = sorted(effects, key=lambda key: -abs(effects[key]))[:5]
    assert strongest_features(factors, 5) == [(key, pytest.approx(effects[key])) for key in expected]
    among = np.array([FIRST + 103, FIRST + 7], np.uint64)
    assert strongest_features(factors, 5, among) == [(FIRST + 103, pytest.approx(effects[FIRST + 103]))]


def test_the_strongest_pairs_can_be_limited_to_those_that_meet():
    factors = random_factors(20)
    z, place = interactions(factors), {key: at for at, key in enumerate(factors.keys.tolist())}
    pairs = strongest_pairs(factors, 4)
    np.testing.assert_allclose([abs(pair[2]) for pair in pairs], np.sort(np.abs(np.triu(z, 1)), None)[:-5:-1])
    assert all(entry == pytest.approx(z[place[first], place[second]]) for first, second, entry in pairs)
    rows = rows_of(
        [[(FIRST + 101, 1), (FIRST + 102, 1)], [(FIRST + 102, 1), (FIRST + 105, -1), (FIRST + 7, 1)]]
    )
    assert {pair[:2] for pair in strongest_pairs(factors, 9, rows)} == {
        (FIRST + 101, FIRST + 102),
        (FIRST + 102, FIRST + 105),
    }


def test_in_a_very_wide_row_only_the_longest_factors_are_paired(monkeypatch):
    factors = random_factors(20)
    rows = rows_of([[(key, 1) for key in factors.keys.tolist()]])
    monkeypatch.setattr("occfm.analysis.explain._MOST_CANDIDATES", 4)
    longest = factors.keys[np.argsort(-np.linalg.norm(factors.u, axis=1))[:4]]
    pairs = strongest_pairs(factors, 100, rows)
    assert len(pairs) == 6 and {key for pair in pairs for key in pair[:2]} == set(longest.tolist())


def test_a_numbers_bins_are_explained_under_its_own_name():
    """The label is a step, which neither a weight nor a square can follow."""
    key, prices = numeric_key("price"), np.random.default_rng(0).lognormal(0, 1, 4000)
    labels = ((prices > np.quantile(prices, 0.25)) & (prices < np.median(prices))) * 1.0
    learner = new_learner(Options("regression"))
    learner.run(rows_of([(key, price)] for price in prices), in_order(labels))
    for quantile, label in ((0.1, 0), (0.4, 1), (0.6, 0)):
        score, bias, features, pairs = explain(learner, rows_of([[(key, np.quantile(prices, quantile))]]))
        assert (features, pairs) == ([(key, pytest.approx(score - bias, abs=1e-5))], [])
        assert score == pytest.approx(label, abs=0.15)
    assert [key for key, _ in strongest_features(learner.factors(), 9)] == [key]
