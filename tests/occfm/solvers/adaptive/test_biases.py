"""Streams that could bias the default solver: uneven weights, long tails, amounts, and a change of unit."""

import numpy as np
import pytest
from scipy.special import expit, logit

from benchmarks.late_labels import late_by, late_scores
from occfm.scoring.compact import CompactModel
from occfm.scoring.snapshots import model_snapshot
from occfm.solvers.adaptive.solver import Adaptive
from occfm.solvers.learner import Options, in_order
from occfm.solvers.losses import losses
from tests.support.learners import column_rows, mixed_stream, online_losses


def rare_clicks(seed, count=300_000):
    """The rows, each one's true chance, and the labels."""
    random = np.random.default_rng(seed)
    user, item, x = random.integers(0, 50, count), random.integers(0, 30, count), random.normal(size=count)
    chances = expit(-6.5 + 0.8 * random.normal(size=50)[user] + 0.8 * random.normal(size=30)[item] + 0.6 * x)
    return column_rows(user=user, item=item, x=x), chances, (random.random(count) < chances) * 1.0


@pytest.mark.parametrize("of_positives", [1.0, 0.01])
def test_one_negative_in_a_hundred_gives_calibrated_chances(of_positives):
    ratios = []
    for seed in range(3):
        rows, chances, labels = rare_clicks(seed)
        kept = np.flatnonzero((labels == 1) | (np.arange(rows.size) % 100 == 0))
        learner = Adaptive(Options("classification"))
        weights = np.where(labels[kept], 1.0, 100.0) * of_positives
        learner.run(rows.take(kept), in_order(labels[kept], weights))
        ratios.append(expit(learner.predict(rows.slice(0, 20_000))).mean() / chances[:20_000].mean())
    assert np.mean(ratios) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("task", ["classification", "regression"])
@pytest.mark.parametrize("weight", [1e-4, 1e4])
def test_a_weight_that_all_examples_share_does_not_matter(task, weight):
    rows, labels = mixed_stream(task, 2000)
    scores = Adaptive(Options(task)).run(rows, in_order(labels, np.full(2000, weight))).scores
    plain = online_losses(Adaptive(Options(task)), rows, labels)
    assert losses(task, scores, labels).mean() == pytest.approx(plain.mean(), rel=0.02)


def test_a_model_of_format_2_that_had_heavy_weights_goes_on_learning():
    rows, labels = mixed_stream("classification", 3000)
    heavy = np.full(3000, 1000.0)
    old = Adaptive(Options("classification"))
    old.ensemble.model.weighting["level"] = np.log(1000)  # Format 2 took weights as they were.
    old.run(rows, in_order(labels, heavy))
    upgraded = Adaptive.restore(old.options, old.state().copy()._replace(version=2))
    assert upgraded.ensemble.model.weighting["level"] == pytest.approx(np.log(1000))


def rare_revenue(seed, count):
    random = np.random.default_rng(seed)
    user = random.integers(0, 20, count)
    buys = random.random(count) < 0.02 * (0.5 + user / 19)
    return column_rows(user=user), buys * random.lognormal(3.5, 1.5, count)


def test_rare_revenue_with_a_long_tail_is_estimated_in_full():
    ratios = []
    for seed in range(4):
        rows, revenue = rare_revenue(seed, 100_000)
        scores = Adaptive(Options("regression")).run(rows, in_order(revenue)).scores
        ratios.append(scores.mean() / revenue.mean())
    assert np.mean(ratios) == pytest.approx(1, abs=0.1)


def test_no_estimate_is_negative_until_a_label_is():
    rows, labels = mixed_stream("regression", 2000)
    amounts = np.maximum(labels - 2, 0)
    learner = Adaptive(Options("regression"))
    assert learner.run(rows, in_order(amounts)).scores.min() == 0
    published = CompactModel.of(model_snapshot(learner.ensemble))
    np.testing.assert_allclose(published.predict(rows), learner.predict(rows), atol=1e-5)
    assert published.predict(rows).min() == 0

    learner.run(rows.slice(0, 1), in_order(np.array([-0.1])))
    assert learner.predict(rows).min() < 0
    assert CompactModel.of(model_snapshot(learner.ensemble)).predict(rows).min() < 0


def excess_loss_after(change, delay=0):
    """The loss over the best possible, from 1,500 events after `change` is made to a stream's prices."""
    random = np.random.default_rng(0)
    prices = random.lognormal(3, 0.6, 25_000)
    prices[20_000:], given = change(prices[20_000:], random)
    chances = expit(-1 - 2 * (np.log(prices) - 3))
    labels = (random.random(25_000) < chances) * 1.0
    rows = column_rows(price=np.append(prices[:20_000], given))
    scores = late_scores(Adaptive(Options("classification")), rows, labels, late_by(delay, rows.size))
    ours, best = (
        losses("classification", each, chances)[21_500:].mean() for each in (scores, logit(chances))
    )
    return ours / best - 1


@pytest.mark.parametrize(("factor", "delay"), [(0.01, 0), (1000, 0), (2.2, 0), (0.01, 500)])
def test_a_change_of_unit_is_followed(factor, delay):
    assert excess_loss_after(lambda prices, _: (prices, factor * prices), delay) < 0.02


def test_producers_may_change_their_unit_one_by_one():
    def in_turn(prices, random):
        has_changed = random.random(len(prices)) < np.linspace(0.5, 4, len(prices))
        return prices, np.where(has_changed, prices / 100, prices)

    assert excess_loss_after(in_turn) < 0.03


def test_a_real_change_in_a_number_is_not_taken_for_a_new_unit():
    def only_dear_ones(prices, random):
        dear = random.lognormal(4, 0.2, len(prices))
        return dear, dear

    assert excess_loss_after(only_dear_ones) < 0.01
