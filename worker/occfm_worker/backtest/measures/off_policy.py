"""What each candidate would have earned for a request, had it done the ranking: a doubly robust estimate.

A candidate puts its best score in the first place that the log filled, its next best in the second, and so
on. It breaks ties at random. Its earnings in one place are estimated as

    guess for the item that it chooses  +  weight · (outcome − guess for the item that was shown)

The weight is the candidate's chance of choosing the item that was shown, over the logged propensity. So
the logs correct the guesses wherever the two agree, and the estimate is unbiased however poor the guesses
are, as long as every choice had a chance. Where choices had next to none, the interval is widened.

This assumes that an item's outcome depends on the item and its place, and not on its neighbours.
"""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from occfm.features.rows import bounds_of
from occfm.kernels.arrays import Bools, Floats, Ints
from occfm_worker.backtest.earnings import RANDOM, Earnings, OffPolicyResult
from occfm_worker.backtest.measures.bootstrap import CONFIDENCE
from occfm_worker.backtest.measures.list_log import LoggedLists

FEWEST_EFFECTIVE = 100
FEWEST_REWARDS = 10
LEAST_SUPPORT = 0.5
"""Below any of these three, the logs cannot tell."""

_Z = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)
_MOST_LEFT_OUT = 0.5


class _Places(NamedTuple):
    """The places that the log filled, list by list, and from each list's first place on."""

    of_list: Ints
    rank: Ints
    """0 for a list's first place."""
    item: Ints
    """The item that was shown."""
    propensity: Floats
    reward: Floats
    worth: Floats
    """Turns an item's score, which is for the first place, into a guess of its reward here."""


class _Choices(NamedTuple):
    """What a ranker would have done in each place."""

    chance: Floats
    """Its chance of choosing the item that was shown."""
    guess: Floats
    """The guessed reward of its own choice."""


def estimate_earnings(lists: LoggedLists) -> OffPolicyResult | None:
    """The earnings of each candidate, and of a random order. None if the lists have no propensities."""
    if not lists.has_propensity:
        return None
    usable, lack = _usable_lists(lists)
    count, left_out = int(usable.sum()), int((~usable).sum())
    if count < 2 or left_out > _MOST_LEFT_OUT * len(usable):
        reason = f"{left_out:,} of {len(usable):,} lists {lack}" if left_out else "there is only one list"
        return OffPolicyResult(count, left_out, lack, cannot_tell=reason)
    lists = _only(lists, usable)
    # The model's scores are the guesses for every candidate. Each was made before its label was known.
    guesses = np.nan_to_num(lists.scores[:, 0], posinf=0.0, neginf=0.0)
    places = _places_of(lists, guesses)
    logged = float(places.reward.sum() / count)

    at_random = _choices_of(np.zeros(len(guesses)), lists, places, guesses)
    if problem := _misfit(at_random, places):
        return OffPolicyResult(count, left_out, lack, logged, cannot_tell=problem)
    earnings = {
        name: _earnings(_choices_of(scores, lists, places, guesses), places, guesses)
        for name, scores in zip(lists.names, lists.scores.T, strict=True)
        if not np.isnan(scores).any()  # An incumbent may have scored only what it showed.
    }
    earnings.setdefault(RANDOM, _earnings(at_random, places, guesses))
    return OffPolicyResult(count, left_out, lack, logged, earnings)


def _usable_lists(lists: LoggedLists) -> tuple[Bools, str]:
    """Which lists say all that is needed of each place, and what the others lack most often."""
    of_item = lists.list_of_items()

    def has_any(items: Bools) -> Bools:
        return np.bincount(of_item[items & lists.shown], minlength=len(lists.bounds) - 1) > 0

    shown = _shown_in_order(lists)
    is_second = np.zeros(len(of_item), bool)
    positions = lists.position[shown]
    is_second[shown[1:]] = (np.diff(of_item[shown]) == 0) & (positions[1:] == positions[:-1])
    lacks = {
        "show an item with no position": has_any(np.isinf(lists.position)),
        "show two items in one position": has_any(is_second),
        "show an item with no propensity above zero": has_any(~(lists.propensity > 0)),
        "show an item whose outcome is not known": has_any(np.isnan(lists.label)),
        "show no item": ~has_any(lists.shown),
    }
    commonest = max(lacks, key=lambda lack: int(lacks[lack].sum()))
    return ~np.logical_or.reduce(list(lacks.values())), commonest


def _only(lists: LoggedLists, kept: Bools) -> LoggedLists:
    if kept.all():
        return lists
    items = kept[lists.list_of_items()]
    columns = {
        name: getattr(lists, name)[items] for name in ("position", "propensity", "label", "weight", "scores")
    }
    return lists._replace(bounds=bounds_of(np.diff(lists.bounds)[kept]), **columns)


def _shown_in_order(lists: LoggedLists) -> Ints:
    shown = np.flatnonzero(lists.shown)
    return shown[np.lexsort((lists.position[shown], lists.list_of_items()[shown]))]


def _places_of(lists: LoggedLists, guesses: Floats) -> _Places:
    item = _shown_in_order(lists)
    of_list = lists.list_of_items()[item]
    rank = np.arange(len(item)) - np.searchsorted(of_list, of_list)
    # A negative that `labels.negative_rate` dropped has the weight 0, and earned nothing either way.
    reward = lists.label[item] * lists.weight[item]
    earned = np.bincount(rank, reward)
    guessed = np.bincount(rank, guesses[item])
    worth = np.ones(len(earned))
    if reward.min() >= 0:  # With rewards of both signs, the sums may cancel, and their ratio means nothing.
        np.divide(earned, guessed, out=worth, where=guessed > 0)
    return _Places(of_list, rank, item, lists.propensity[item], reward, worth[rank])


def _choices_of(scores: Floats, lists: LoggedLists, places: _Places, guesses: Floats) -> _Choices:
    """Items with equal scores form a tie, and each of them is as likely to get each of the tie's places."""
    order = np.lexsort((-scores, lists.list_of_items()))
    ordered = scores[order]
    begins_tie = np.append(True, ordered[1:] != ordered[:-1])
    begins_tie[lists.bounds[:-1]] = True
    tie_at = np.cumsum(begins_tie) - 1
    tie_of_item = np.empty_like(tie_at)
    tie_of_item[order] = tie_at

    chosen_tie = tie_at[lists.bounds[places.of_list] + places.rank]
    sizes = np.bincount(tie_at)[chosen_tie]
    chance = (tie_of_item[places.item] == chosen_tie) / sizes
    mean_guess = np.bincount(tie_of_item, guesses)[chosen_tie] / sizes
    return _Choices(chance, places.worth * mean_guess)


def _weights(choices: _Choices, places: _Places) -> Floats:
    """Capped at the root of their count, so that one lucky place cannot decide (Ionides, 2008)."""
    weights: Floats = np.minimum(choices.chance / places.propensity, math.sqrt(len(places.item)))
    return weights


def _misfit(at_random: _Choices, places: _Places) -> str | None:
    """True propensities give weights whose mean is at most 1."""
    weights = _weights(at_random, places)
    excess = np.bincount(places.of_list, weights - 1)
    if excess.mean() <= 0.05 + 5 * excess.std() / math.sqrt(len(excess)):
        return None
    return (
        f"the propensities are {weights.mean():.2g} times too small for the candidates that were logged. "
        "Log those that were not shown too, with a null position"
    )


def _earnings(choices: _Choices, places: _Places, guesses: Floats) -> Earnings:
    weights = _weights(choices, places)
    guess_of_shown = places.worth * guesses[places.item]
    by_list = np.bincount(places.of_list, choices.guess + weights * (places.reward - guess_of_shown))
    lists = len(by_list)
    estimate = float(by_list.mean())

    # If the few places with large weights happened to earn nothing, the observed spread is far too small.
    variance = max(by_list.var(ddof=1), _expected_variance(weights, guess_of_shown, places.reward) / lists)
    margin = _Z * math.sqrt(variance / lists)

    # Some choices were almost never logged, so that part of the estimate is a guess that nothing corrects.
    # They may have earned nothing, or twice the guess, or the guess plus the estimate's own average.
    support = min(float(weights.mean()), 1.0)
    unchecked = abs(float(choices.guess.sum() - weights @ guess_of_shown)) / lists
    low = estimate - margin - unchecked
    high = estimate + margin + max(unchecked, (1 - support) * abs(estimate))
    if places.reward.min() >= 0:
        estimate, low, high = max(estimate, 0.0), max(low, 0.0), max(high, 0.0)

    effective = _effective_count(weights)
    problem = _problem(support, effective, _effective_count(weights * np.abs(places.reward)))
    return Earnings(estimate, (low, high), effective, support, problem)


def _expected_variance(weights: Floats, guesses: Floats, rewards: Floats) -> float:
    """Of the corrections' sum, if a reward's variance grows with its guess, as a rare click's does."""
    sizes = np.abs(guesses)
    if not sizes.any():
        return 0.0
    variances = sizes * ((rewards - guesses) ** 2).sum() / sizes.sum()
    return float(weights**2 @ variances)


def _effective_count(weights: Floats) -> float:
    """How many equal weights would give as precise a mean (Kish's effective sample size)."""
    return float(weights.sum() ** 2 / (weights @ weights)) if weights.any() else 0.0


def _problem(support: float, effective: float, effective_rewards: float) -> str | None:
    if support < LEAST_SUPPORT:
        return f"about {1 - support:.0%} of its choices were almost never shown in those places"
    if effective < FEWEST_EFFECTIVE:
        return f"its effective sample size is {effective:.0f}, and {FEWEST_EFFECTIVE} is the least"
    if effective_rewards < FEWEST_REWARDS:
        return f"its estimate rests on about {effective_rewards:.0f} outcomes that are not zero"
    return None
