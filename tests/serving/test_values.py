"""Ranking by a value that is made of several applications, in Python and over HTTP."""

import numpy as np
import pytest

from occfm import OCCFMClassifier, OCCFMRegressor, Scorer, ValueScorer
from occfm.ranking.formula import Formula
from occfm_worker.errors import UsageError
from occfm_worker.settings.root import Settings, load_settings
from tests.support.serving import serving

FORMULA = "0.5 * click + click * buy-now * amount"
ITEMS = [{"item": name} for name in ("bait", "gem", "dud")]
USER = {"user": "u1"}


@pytest.fixture(scope="module")
def scorers(tmp_path_factory):
    """The bait gets the most clicks, and the gem earns the most."""
    random = np.random.default_rng(0)
    chosen = random.integers(3, size=900)
    records = [USER | ITEMS[item] for item in chosen]
    labels = {
        "click": random.random(900) < np.array([0.8, 0.4, 0.1])[chosen],
        "buy-now": random.random(900) < np.array([0.05, 0.6, 0.3])[chosen],
        "amount": np.array([5.0, 40, 10])[chosen] + random.normal(size=900),
    }
    folder = tmp_path_factory.mktemp("models")
    for name, outcome in labels.items():
        estimator = OCCFMRegressor() if name == "amount" else OCCFMClassifier()
        estimator.fit(records, outcome).save(folder / f"{name}.safetensors")
    return {name: Scorer.load(folder / f"{name}.safetensors") for name in labels}


@pytest.fixture(scope="module")
def server(scorers):
    settings = Settings(serve={"values": {"revenue": FORMULA}})
    with serving(settings, **{name: scorer._source for name, scorer in scorers.items()}) as client:
        yield client


def test_the_value_is_the_formula_of_the_scores(scorers):
    click, buy, amount = (scorer.score(ITEMS, USER) for scorer in scorers.values())
    shop = ValueScorer(FORMULA, scorers)
    np.testing.assert_allclose(shop.score(iter(ITEMS), USER), 0.5 * click + click * buy * amount)
    order, values, propensities = shop.rerank(ITEMS, USER, k=2, explore=False)
    assert (click.argmax(), order.tolist(), propensities.tolist()) == (0, [1, 0], [1, 1])
    np.testing.assert_array_equal(values, shop.score(ITEMS, USER))
    assert len(shop.rerank([], USER).order) == 0


def test_exploring_gives_true_propensities_and_a_seed_repeats_it(scorers):
    shop = ValueScorer("click * amount - 20 * buy-now", scorers)
    draws = [shop.rerank(ITEMS, USER, k=1, explore=10, seed=seed) for seed in range(300)]
    firsts = np.array([draw.order[0] for draw in draws])
    chances = {draw.order[0]: draw.propensities[0] for draw in draws}
    assert len(chances) > 1
    for item, chance in chances.items():
        assert np.mean(firsts == item) == pytest.approx(chance, abs=0.09)
    assert shop.rerank(ITEMS, USER, k=1, explore=10, seed=7).order == firsts[7]


def test_the_server_ranks_by_value_and_serves_each_application(scorers, server):
    assert server.ask("/v1/models")[1] == {"models": ["click", "buy-now", "amount", "revenue"]}
    question = {"instances": ITEMS, "context": USER}
    status, answer = server.ask("/v1/models/revenue:rerank", question | {"k": 2, "seed": 3})
    expected = ValueScorer(FORMULA, scorers).rerank(ITEMS, USER, k=2, seed=3)
    assert (status, [answer[name] for name in expected._fields]) == (
        200,
        [each.tolist() for each in expected],
    )
    assert answer["model_versions"].keys() == scorers.keys()
    assert server.ask("/v1/models/revenue:predict", question)[1]["predictions"] == answer["scores"]
    amounts = server.ask("/v1/models/amount:predict", question)[1]["predictions"]
    assert amounts == scorers["amount"].score(ITEMS, USER).tolist()

    metrics = server.ask("/metrics")[1]
    for name, count in {"click": 2, "amount": 3}.items():
        assert f'occfm_serve_requests_total{{application="{name}",code="200"}} {count}.0' in metrics
    assert server.ask("/v1/models/revenue")[1]["formula"] == FORMULA
    paths = server.ask("/openapi.json")[1]["paths"]
    names = [operation["operationId"] for route in paths.values() for operation in route.values()]
    assert "/v1/models/revenue:rerank" in paths and len(set(names)) == len(names)


def test_refusals_name_the_application(scorers, server):
    status, answer = server.ask("/v1/models/revenue:rerank", {"instances": [{"item": "gem"}, 7]})
    assert (status, answer["index"]) == (400, 1) and "for click" in answer["error"]
    assert server.ask("/v1/models/revenue:explain", {"instances": ITEMS})[0] == 400
    assert "click, buy-now, amount, revenue" in server.ask("/v1/models/other")[1]["error"]

    waiting = type("Waiting", (), {"current": None, "head": None, "failures": 0})
    settings = Settings(serve={"values": {"revenue": "click * amount"}})
    with serving(settings, click=scorers["click"]._source, amount=waiting) as half:
        status, answer = half.ask("/v1/models/revenue:rerank", {"instances": ITEMS})
        assert (status, half.ask("/readyz")[0]) == (503, 503) and "no model of amount" in answer["error"]
        assert half.ask("/v1/models/click:rerank", {"instances": ITEMS})[0] == 200


def test_formulas_that_are_read():
    formula = Formula.parse("-2e-1*a.b+3 * x-y * x-y * 2 - z")
    assert formula.terms == ((-0.2, ("a.b",)), (6, ("x-y", "x-y")), (-1, ("z",)))


@pytest.mark.parametrize(
    "text", ["", "a +", "a * (b + c)", "a / b", "a + 1", "2 a", "a ** 2", "1e999 * a", "../a"]
)
def test_a_formula_that_is_no_sum_of_products_is_refused(text):
    with pytest.raises(
        UsageError, match=r"setting serve\.values: .*(sum of products|no application|too large)"
    ):
        load_settings(None, [f"serve.values.revenue={text}"])


def test_mistakes_in_names(scorers, tmp_path):
    with pytest.raises(UsageError, match="has the name of an application"):
        load_settings(None, ["serve.values.click=2 * click"])
    with pytest.raises(ValueError, match="names purchase, but the scorers are click"):
        ValueScorer("click * purchase", scorers)
    with pytest.raises(TimeoutError, match="click has no model to follow"):
        ValueScorer.follow(tmp_path, "click * purchase", timeout=0)
    assert load_settings(None, ["application=own", 'serve.applications=["a", "b"]']).served_applications == (
        "own",
        "a",
        "b",
    )
