"""How well each candidate orders the items of a list: AUC, NDCG and reciprocal rank.

Only the items that have an outcome count, and only the lists in which those differ, since any order of the
others is as good as the next. Every list counts alike. Tied items are taken in all their orders.
"""

import itertools
from typing import NamedTuple

import numpy as np

from occfm.kernels.arrays import Floats, Ints
from occfm_worker.backtest.measures.bootstrap import interval, resampled_list_means
from occfm_worker.backtest.measures.list_log import LoggedLists
from occfm_worker.backtest.result import CONSTANT, INCUMBENT, LIST_MEASURES, Estimate, Gain, ListResult, ratio
from occfm_worker.engine.monitors.group_auc import auc_of_lists, run_edges, starts_run


class _Items(NamedTuple):
    """The items that count. Those of one list are together."""

    lists: Ints
    """Rising from zero, with no number left out."""
    labels: Floats
    weights: Floats

    @property
    def list_count(self) -> int:
        """How many lists there are."""
        return int(self.lists.max(initial=-1)) + 1


def measure_lists(logged: LoggedLists, *, is_ranked: bool) -> ListResult:
    """Each candidate's measures, and each pair's differences. `is_ranked` is as in `ListResult`."""
    rows = _telling_rows(logged)
    lists = np.cumsum(starts_run(logged.list_of_items()[rows])) - 1
    items = _Items(lists, logged.label[rows], logged.weight[rows])
    scores = dict(zip(logged.names, logged.scores[rows].T, strict=True)) | {CONSTANT: np.zeros(len(rows))}
    by_list = {name: _measures_by_list(items, column) for name, column in scores.items()}

    learners = {name: values for name, values in by_list.items() if name != INCUMBENT}
    estimates, gains = _compared(learners)
    counts = dict.fromkeys(by_list, items.list_count)
    if INCUMBENT in by_list:
        # It meets the others on the lists of which it has scored every item.
        is_scored = np.bincount(lists, np.isnan(scores[INCUMBENT]), items.list_count) == 0
        its_estimates, its_gains = _compared({name: values[is_scored] for name, values in by_list.items()})
        counts[INCUMBENT] = int(is_scored.sum())
        estimates[INCUMBENT] = its_estimates[INCUMBENT]
        for measure, pairs in gains.items():
            pairs += [pair for pair in its_gains[measure] if INCUMBENT in (pair.first, pair.second)]
    place_of = list(by_list).index
    for pairs in gains.values():
        pairs.sort(key=lambda pair: (place_of(pair.first), place_of(pair.second)))
    return ListResult(
        lists=len(logged.bounds) - 1,
        measured=counts,
        estimates={name: estimates[name] for name in by_list},
        gains=gains,
        holds_position=logged.has_position,
        is_ranked=is_ranked or logged.has_position,
    )


def _telling_rows(logged: LoggedLists) -> Ints:
    """The items with an outcome, in the lists where those differ."""
    rows = np.flatnonzero(logged.weight > 0)
    lists, labels = logged.list_of_items()[rows], logged.label[rows]
    differs = ~starts_run(lists) & starts_run(labels)
    return rows[np.isin(lists, lists[differs])]


def _measures_by_list(items: _Items, scores: Floats) -> Floats:
    """Shape (lists, measures), in the order of `LIST_MEASURES`."""
    scores = np.nan_to_num(scores, nan=-np.inf)  # A candidate may diverge.
    auc = auc_of_lists(items.lists, items.list_count, scores, items.labels, items.weights)
    ndcg = np.full(items.list_count, np.nan)
    if (items.labels >= 0).all():
        ndcg = _discounted_gain(items, scores) / _discounted_gain(items, items.labels)
    return np.column_stack([auc, ndcg, _reciprocal_rank(items, scores)])


class _Ranked(NamedTuple):
    """Items in the order of their lists, and within each by falling score."""

    labels: Floats
    ranks: Ints
    """From 1 in each list."""
    tie_start: Ints
    tie_stop: Ints

    @classmethod
    def by(cls, scores: Floats, items: _Items) -> "_Ranked":
        order = np.lexsort((-scores, items.lists))
        starts_list = starts_run(items.lists)
        list_start, _ = run_edges(starts_list)
        ranks = 1 + np.arange(len(order)) - list_start
        return cls(items.labels[order], ranks, *run_edges(starts_list | starts_run(scores[order])))

    def sum_over_tie(self, values: Floats) -> Floats:
        """For each item, the sum of the values of those that have its score."""
        return np.bincount(self.tie_start, values, len(values)).astype(float)[self.tie_start]


def _discounted_gain(items: _Items, scores: Floats) -> Floats:
    """Each list's sum of label / log2(1 + rank)."""
    ranked = _Ranked.by(scores, items)
    expected_labels = ranked.sum_over_tie(ranked.labels) / (ranked.tie_stop - ranked.tie_start)
    return np.bincount(items.lists, expected_labels / np.log2(1 + ranked.ranks), items.list_count).astype(
        float
    )


def _reciprocal_rank(items: _Items, scores: Floats) -> Floats:
    """Each list's 1 / the rank of the first item that has its best label."""
    ranked = _Ranked.by(scores, items)
    best_labels = np.full(items.list_count, -np.inf)
    np.maximum.at(best_labels, items.lists, ranked.labels)
    is_best = ranked.labels == best_labels[items.lists]

    # The chance that a place has a best item, given that no earlier place of its tie has.
    places = np.arange(len(is_best))
    chance = np.minimum(ranked.sum_over_tie(is_best.astype(float)) / (ranked.tie_stop - places), 1.0)
    list_start = places - ranked.ranks + 1
    certain_before = np.append(0, np.cumsum(chance == 1))
    log_missed_before = np.append(0.0, np.cumsum(np.log1p(-np.where(chance == 1, 0.0, chance))))
    is_reached = certain_before[places] == certain_before[list_start]
    reach = is_reached * np.exp(log_missed_before[places] - log_missed_before[list_start])
    return np.bincount(items.lists, reach * chance / ranked.ranks, items.list_count).astype(float)


def _compared(by_list: dict[str, Floats]) -> tuple[dict[str, dict[str, Estimate]], dict[str, list[Gain]]]:
    """Of candidates on the same lists: each one's estimates by measure, and each measure's differences."""
    names = list(by_list)
    estimates: dict[str, dict[str, Estimate]] = {name: {} for name in names}
    gains: dict[str, list[Gain]] = {measure: [] for measure in LIST_MEASURES}
    for column, measure in enumerate(LIST_MEASURES):
        values = np.column_stack([by_list[name][:, column] for name in names])
        if not len(values) or np.isnan(values).any():
            continue
        means = values.mean(axis=0).tolist()
        resampled = resampled_list_means(values)
        for place, name in enumerate(names):
            bounds = None if resampled is None else interval(resampled[:, place])
            estimates[name][measure] = Estimate(means[place], bounds)
        for first, second in itertools.combinations(range(len(names)), 2):
            gap = means[first] - means[second]
            bounds = None if resampled is None else interval(resampled[:, first] - resampled[:, second])
            gains[measure].append(Gain(names[first], names[second], gap, bounds, ratio(gap, means[second])))
    return estimates, gains
