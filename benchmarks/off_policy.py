"""How often a backtest's interval for a ranker's clicks covers the truth, in a generated market.

    python -m benchmarks.off_policy [--runs N] [--rounds N]

Each run is another market. One policy writes the log, and three rankers are judged by it.
"""

import argparse
from collections import defaultdict
from collections.abc import Callable

import numpy as np

import occfm
from benchmarks.measure import print_table
from occfm.kernels.arrays import Floats, Ints
from occfm.ranking.policy import Ranking
from occfm_worker.backtest.earnings import RANDOM, Earnings
from occfm_worker.backtest.measures.list_log import LoggedLists
from occfm_worker.backtest.measures.off_policy import estimate_earnings
from occfm_worker.demo.market import Market

Logger = Callable[[Ranking, np.random.Generator], tuple[Ints, Floats]]
"""Given what `rerank` chose, returns what is shown and its propensities."""


def sometimes_shuffled(share: float) -> Logger:
    """Best score first, but a share of the requests get a random order."""

    def logger(ranking: Ranking, random: np.random.Generator) -> tuple[Ints, Floats]:
        candidates, places = len(ranking.scores), len(ranking.order)
        best = np.argsort(-ranking.scores)[:places]
        order = random.permutation(candidates)[:places] if random.random() < share else best
        return order, share / candidates + (1 - share) * (order == best)

    return logger


LOGGERS: dict[str, Logger] = {
    "rerank": lambda ranking, _: (ranking.order, ranking.propensities),
    "5% shuffled": sometimes_shuffled(0.05),
    "all shuffled": sometimes_shuffled(1.0),
}


def logged(market: Market, logger: Logger) -> tuple[LoggedLists, Floats]:
    """The log as a backtest sees it, and the true chances of a click, of shape (requests, candidates)."""
    random = np.random.default_rng(market.seed)
    model = occfm.OCCFMClassifier(position="place")
    linear = occfm.OCCFMClassifier(position="place", solver="linear")
    lists, chances, linear_scores = [], [], []
    for number in range(market.rounds):
        offered, shown, clicks = [], [], []
        for request in market.requests(number):
            ranking = model.rerank(
                request.candidates, request.context, market.places, seed=random.integers(2**62)
            )
            order, propensities = logger(ranking, random)
            shown += [{**request.context, **request.candidates[i], "place": at} for at, i in enumerate(order)]
            clicks += request.clicks(order).tolist()
            if number:  # A backtest judges nothing before the first label.
                outcomes = np.full((market.candidates, 3), np.nan)
                outcomes[order] = np.column_stack([range(market.places), propensities, request.clicks(order)])
                lists.append(np.column_stack([outcomes, ranking.scores]))
                offered += [{**request.context, **candidate} for candidate in request.candidates]
                chances.append(request.chances)
        if offered:
            linear_scores.append(linear.predict_proba(offered)[:, 1])
        model.partial_fit(shown, clicks)
        linear.partial_fit(shown, clicks)
    items = np.column_stack([np.concatenate(lists), np.concatenate(linear_scores)])
    position, propensity, label = items[:, :3].T
    bounds = np.arange(len(lists) + 1) * market.candidates
    weight = 1.0 - np.isnan(label)
    log = LoggedLists(["model", "linear"], bounds, position, propensity, label, weight, items[:, 3:])
    return log, np.array(chances)


def true_clicks(market: Market, chances: Floats, scores: Floats) -> float:
    """For a request, of a ranker with these scores. Candidates come shuffled, which breaks ties at random."""
    order = np.argsort(-scores.reshape(chances.shape), axis=1, kind="stable")[:, : market.places]
    return float((np.take_along_axis(chances, order, axis=1) @ market.attention).mean())


def judged(market: Market, logger: Logger) -> dict[str, tuple[Earnings, float]]:
    """Each ranker's estimate, with the truth."""
    log, chances = logged(market, logger)
    result = estimate_earnings(log)
    assert result is not None and result.cannot_tell is None
    scores = dict(zip(log.names, log.scores.T, strict=True)) | {RANDOM: np.zeros(chances.size)}
    return {
        name: (found, true_clicks(market, chances, scores[name])) for name, found in result.earnings.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=50, help="of 100 requests each")
    arguments = parser.parse_args()
    table = []
    for policy, logger in LOGGERS.items():
        figures = defaultdict(list)
        for seed in range(arguments.runs):
            rankers = judged(Market(arguments.rounds, seed), logger)
            _, highest_at_random = rankers[RANDOM][0].interval
            for name, (found, truth) in rankers.items():
                low, high = found.interval
                verdicts = [low <= truth <= high, low > highest_at_random, found.cannot_tell is not None]
                figures[name].append(
                    [truth, found.estimate, high - low, found.effective_sample_size, *verdicts]
                )
        for name, rows in figures.items():
            *clicks, effective, covered, apart, cannot_tell = np.mean(rows, axis=0)
            shares = [f"{covered:.0%}", "" if name == RANDOM else f"{apart:.0%}", f"{cannot_tell:.0%}"]
            table.append([policy, name, *(f"{value:.3f}" for value in clicks), f"{effective:,.0f}", *shares])
    means = ("Truth", "Estimate", "Interval's width", "Effective sample")
    print_table(("Log", "Ranker", *means, "Covered", "Clear of random", "Cannot tell"), table)


if __name__ == "__main__":
    main()
