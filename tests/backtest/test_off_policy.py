"""Estimates of what another ranker would have earned."""

import numpy as np
import pandas as pd
import pytest

from occfm.ranking.policy import Policy
from occfm_worker.backtest.measures.list_log import LoggedLists
from occfm_worker.backtest.measures.off_policy import estimate_earnings
from tests.support.backtests import backtest
from tests.support.lists import ranked_log

CANDIDATES = 10
ATTENTION = np.array([1.0, 0.5])
COLUMNS = ("--group", "request", "--position", "place", "--propensity", "chance")


def simulated(seed, requests=400, strength=1.0):
    """A log by `rerank`'s policy, and what each ranker truly earns. The model's guesses are far off."""
    random = np.random.default_rng(seed)
    appeal = random.normal(-2, 1, (requests, CANDIDATES))
    chances = 1 / (1 + np.exp(-appeal))
    beliefs = appeal + random.normal(size=appeal.shape)
    position, propensity, label = np.full((3, requests, CANDIDATES), np.nan)
    for row in range(requests):
        policy = Policy.of(len(ATTENTION), strength, seed * requests + row)
        order, chance = policy.draw(beliefs[row], np.full(CANDIDATES, 1.875))
        position[row, order] = 1, 2
        propensity[row, order] = chance
        label[row, order] = random.random(2) < chances[row, order] * ATTENTION
    scores = {"model": 0.9 + beliefs / 100, "oracle": chances, "contrary": -beliefs}
    truths = {
        name: (np.take_along_axis(chances, np.argsort(-each)[:, :2], 1) @ ATTENTION).mean()
        for name, each in scores.items()
    }
    truths["random"] = chances.mean() * ATTENTION.sum()
    items = [each.ravel() for each in (position, propensity, label, 1.0 - np.isnan(label))]
    columns = np.column_stack([each.ravel() for each in scores.values()])
    return LoggedLists(list(scores), np.arange(requests + 1) * CANDIDATES, *items, columns), truths


def test_intervals_cover_the_truth_and_tell_a_good_ranker_from_a_random_one():
    covered, errors, apart = [], [], []
    for seed in range(30):
        log, truths = simulated(seed)
        found = estimate_earnings(log).earnings
        covered.append(
            [found[name].interval[0] <= truth <= found[name].interval[1] for name, truth in truths.items()]
        )
        errors.append([found[name].estimate / truths[name] - 1 for name in ("model", "oracle")])
        apart.append(found["model"].interval[0] > found["random"].estimate)
        assert found["contrary"].cannot_tell
    assert np.mean(covered, axis=0).min() >= 0.9
    assert np.abs(np.mean(errors, axis=0)).max() < 0.08
    assert np.mean(apart) >= 0.9


def test_a_log_without_exploration_can_judge_only_its_own_ranker():
    log, truths = simulated(0, strength=0)
    result = estimate_earnings(log)
    own = result.earnings["model"]
    assert own.estimate == pytest.approx(result.logged) and own.cannot_tell is None
    assert (own.effective_sample_size, own.support) == (800, 1)
    for name in ("oracle", "contrary", "random"):
        assert "almost never shown" in result.earnings[name].cannot_tell
        assert result.earnings[name].interval[0] <= truths[name] <= result.earnings[name].interval[1]


def test_equal_scores_are_a_random_order_whatever_the_order_of_the_rows():
    log, _ = simulated(1)
    scores = log.scores.copy()
    scores[:, 1] = 0.3
    scores[0, 2] = np.nan
    found = estimate_earnings(log._replace(scores=scores)).earnings
    assert found["oracle"] == found["random"] and "contrary" not in found


@pytest.mark.parametrize(
    ("column", "value", "reason"),
    [
        ("propensity", 0.0, "no propensity above zero"),
        ("label", np.nan, "outcome is not known"),
        ("position", np.inf, "no position"),
        ("position", 2, "two items in one position"),
    ],
)
def test_lists_that_lack_something_are_left_out_and_too_many_end_the_estimate(column, value, reason):
    log, _ = simulated(2, requests=50)

    def spoilt(lists):
        values = getattr(log, column).copy()
        values[np.flatnonzero(log.position == 1)[:lists]] = value
        return estimate_earnings(log._replace(**{column: values}))

    assert (spoilt(5).lists, spoilt(5).left_out) == (45, 5)
    assert reason in " ".join(spoilt(5).sentences())
    assert reason in spoilt(40).cannot_tell and not spoilt(40).earnings


def test_no_clicks_at_all_are_no_evidence():
    log, _ = simulated(3, strength=0)
    found = estimate_earnings(log._replace(label=log.label * 0)).earnings["model"]
    assert "rests on about 0 outcomes" in found.cannot_tell


@pytest.fixture(scope="module")
def log():
    return ranked_log(1500)


@pytest.mark.parametrize("negative_rate", [1, 0.5])
def test_a_backtest_finds_what_the_models_own_choices_would_have_earned(log, tmp_path, negative_rate):
    log.to_csv(tmp_path / "log.csv", index=False)
    flags = ("--set", f"labels.negative_rate={negative_rate}", "--predictions", tmp_path / "scores.csv")
    found = backtest(tmp_path / "log.csv", *COLUMNS, *flags, "--json").result["off_policy"]
    scores = pd.read_csv(tmp_path / "scores.csv").sort_values("id")["model_held"].to_numpy()
    place = log.assign(score=scores).groupby("request")["score"].rank("first", ascending=False)
    chances = (0.3 + 0.06 * log["item"].str[1:].astype(int)) / place**1.5
    low, high = found["candidates"]["model"]["interval"]
    assert found["candidates"]["random"]["interval"][1] < low < chances[place <= 4].sum() / 1500 < high
    assert found["logged"] == pytest.approx(log["label"].sum() / 1500, rel=0.01)


def test_the_terminal_has_the_estimates_or_says_why_not(log, tmp_path):
    log[:1800].to_csv(tmp_path / "log.csv", index=False)
    assert "earns a list" in backtest(tmp_path / "log.csv", *COLUMNS).out
    log[:1800].dropna().to_csv(tmp_path / "log.csv", index=False)
    printed = backtest(tmp_path / "log.csv", *COLUMNS).out
    assert "The logs cannot tell" in printed and "Log those that were not shown too" in printed
    assert "earns a list" not in printed
