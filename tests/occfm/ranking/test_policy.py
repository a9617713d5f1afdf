import itertools
from collections import defaultdict

import numpy as np
import pytest

from occfm.features.rows import rows_of
from occfm.ranking.policy import Policy
from occfm.ranking.uncertainty import deviations_of

SCORES = np.array([0.0, 0.1, -0.2, 0.25])
DEVIATIONS = np.array([0.9, 0.8, 1.0, 0.7])


def chance_of(order, weights):
    drawn = weights[list(order)]
    return np.prod(drawn / np.cumsum(drawn[::-1])[::-1])


def test_a_propensity_is_the_chance_of_the_place_given_the_order_of_the_others():
    weights = np.exp(Policy.of().logits(SCORES, DEVIATIONS))
    for seed in range(30):
        order, propensities = Policy.of(seed=seed).draw(SCORES, DEVIATIONS)
        for place, item in enumerate(order):
            others = np.delete(order, place)
            chances = [chance_of(np.insert(others, at, item), weights) for at in range(len(order))]
            assert propensities[place] == pytest.approx(chances[place] / sum(chances))


def test_inverse_propensities_count_each_item_once_at_each_place():
    draws = 5000
    counted = defaultdict(float)
    for seed in range(draws):
        for place, (item, propensity) in enumerate(
            zip(*Policy.of(3, seed=seed).draw(SCORES, DEVIATIONS), strict=True)
        ):
            counted[item, place] += 1 / propensity / draws
    assert counted == pytest.approx(dict.fromkeys(itertools.product(range(4), range(3)), 1), abs=0.15)


@pytest.mark.parametrize("deviation", [0.0, 0.3])
def test_equal_candidates_are_shuffled(deviation):
    draws = [Policy.of(seed=seed).draw(np.ones(7), np.full(7, deviation)) for seed in range(100)]
    assert {order[0] for order, _ in draws} == set(range(7))
    assert np.array([propensities for _, propensities in draws]) == pytest.approx(1 / 7)


def test_the_unit_of_the_scores_does_not_matter():
    order, propensities = Policy.of(seed=1).draw(SCORES, DEVIATIONS)
    for unit in (1e-12, 1e12):
        scaled = Policy.of(seed=1).draw(unit * (SCORES + 5), unit * DEVIATIONS)
        assert scaled[0].tolist() == order.tolist() and scaled[1] == pytest.approx(propensities)


def test_certain_scores_are_sorted_and_only_their_ties_are_drawn():
    scores = np.array([-1e30, 5.0e29, 3e30, 3e30, 0.0])
    order, propensities = Policy.of(seed=0).draw(scores, np.zeros(5))
    assert scores[order].tolist() == sorted(scores, reverse=True)
    assert propensities == pytest.approx([0.5, 0.5, 1, 1, 1])


@pytest.mark.parametrize(
    "wrong",
    [{"k": -1}, {"k": 1.5}, {"k": True}, {"seed": -1}, {"seed": "a"}]
    + [{"explore": value} for value in (-1, np.nan, np.inf, "yes", None)],
)
def test_a_bad_argument_is_named(wrong):
    with pytest.raises(ValueError, match=f"^{next(iter(wrong))} must be"):
        Policy.of(**wrong)


def test_features_that_all_candidates_share_add_no_uncertainty():
    class Model:
        def variances(self, rows):
            return np.add.reduceat(rows.values**2, rows.bounds[:-1])

    rows = rows_of([[(9, 1)], [(1, 7), (2, 3), (3, 4)], [(2, 4), (1, 7)], [(3, 4), (2, 3), (1, 7)]])
    assert deviations_of(Model(), rows.slice(1, 4), np.zeros(3)).tolist() == [5, 4, 5]
