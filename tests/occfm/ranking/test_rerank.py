import numpy as np
import pandas as pd
import pytest

import occfm
from tests.support.serving import save_with

ADS = [{"ad": f"a{n}"} for n in range(6)]
USER = {"user": "u1"}


def trained(model, count=1200):
    """The later an ad is in `ADS`, the more it is clicked."""
    random = np.random.default_rng(0)
    ads, slots = random.integers(6, size=count), random.integers(2, size=count)
    records = [ADS[ad] | {"user": f"u{n % 3}", "slot": slots[n]} for n, ad in enumerate(ads)]
    return model.partial_fit(records, random.random(count) < (ads + 0.5) / 6 / (1 + slots))


@pytest.mark.parametrize("kind", [occfm.OCCFMClassifier, occfm.OCCFMRegressor])
def test_before_any_learning_it_shuffles_and_stays_unfitted(kind):
    model = kind(position="slot")
    rankings = [model.rerank(ADS, USER, k=2, seed=seed) for seed in range(40)]
    assert {ranking.order[0] for ranking in rankings} == set(range(6))
    assert rankings[0].propensities == pytest.approx([1 / 6, 1 / 6])
    assert not model.__sklearn_is_fitted__()


@pytest.mark.parametrize("kind", [occfm.OCCFMClassifier, occfm.OCCFMRegressor])
@pytest.mark.parametrize("solver", ["adaptive", "linear"])
def test_an_estimator_and_its_scorer_rank_alike(kind, solver, tmp_path):
    model = trained(kind(solver=solver, position="slot"))
    model.save(tmp_path / "model")
    scorer = occfm.Scorer.load(tmp_path / "model")
    ads = [*ADS, {"ad": "new"}]
    expected = scorer.rerank(ads, USER, k=4, seed=7)
    assert expected.scores.tolist() == scorer.score(ads, USER).tolist()
    whole = pd.DataFrame([ad | USER for ad in ads])
    for ranking in (
        model.rerank(ads, USER, 4, seed=7),
        model.rerank(whole, k=4, seed=7),
        scorer.rerank(whole, k=4, seed=7),
    ):
        assert ranking.order.tolist() == expected.order.tolist()
        assert ranking.scores == pytest.approx(expected.scores, abs=1e-5)
        assert ranking.propensities == pytest.approx(expected.propensities, rel=0.05)


def test_without_exploring_the_best_score_comes_first():
    order, scores, propensities = trained(occfm.OCCFMClassifier(position="slot")).rerank(ADS, USER, 99, False)
    assert scores[order].tolist() == sorted(scores, reverse=True)
    assert order[0] > 3 and propensities.tolist() == [1] * 6


def test_requests_with_nothing_to_choose_and_bad_ones():
    model = trained(occfm.OCCFMClassifier(position="slot"), 50)
    assert [len(part) for part in model.rerank([], USER, k=3)] == [0, 0, 0]
    assert [len(part) for part in model.rerank(ADS, USER, k=0)] == [0, 6, 0]
    assert model.rerank(ADS[:1], USER).propensities.tolist() == [1]
    with pytest.raises(ValueError, match="record 1: it has none of the fields"):
        model.rerank([ADS[0], {"advert": "a1"}], USER)
    with pytest.raises(ValueError, match="record 0: it must be a dictionary"):
        model.rerank(["a1"], USER)


def test_a_loaded_estimator_ranks_the_items_of_an_exploded_list(tmp_path):
    shown = [{"ads.id": f"a{n % 3}", "user": "u1"} for n in range(90)]
    model = occfm.OCCFMClassifier().fit(shown, [n % 3 == 1 for n in range(90)])
    save_with(model._learner, tmp_path / "model", mapping={"fields": ["user", "ads.id"], "explode": "ads"})
    ads = [{"id": f"a{n}"} for n in range(3)]
    for ranker in (occfm.load(tmp_path / "model"), occfm.Scorer.load(tmp_path / "model")):
        assert ranker.rerank(ads, USER, k=1, explore=False).order.tolist() == [1]
        assert ranker.rerank([USER | {"ads": ads}], k=1, explore=False).order.tolist() == [1]


def test_exploring_fades_with_evidence_and_returns_for_a_new_item():
    def chance_of_the_best(model):
        rankings = [model.rerank(ADS, USER, k=1, seed=seed) for seed in range(60)]
        return np.mean([ranking.order[0] == ranking.scores.argmax() for ranking in rankings])

    young, old = (trained(occfm.OCCFMClassifier(position="slot"), count) for count in (12, 6000))
    assert chance_of_the_best(young) < 0.9 and chance_of_the_best(old) > 0.98
    ads = [ADS[2], {"ad": "new"}]
    assert np.ptp(old.rerank(ads, USER).scores) < 0.2
    assert np.mean([old.rerank(ads, USER, k=1, seed=seed).order[0] for seed in range(60)]) > 0.8
