"""Clicks of rankers that learn only from what they show: in generated markets, and on `letters`.

    python -m benchmarks.bandits [--seeds N] [--only NAME] [--plot FILE]

Vowpal Wabbit gets the best of several settings for each problem, chosen on the first seed.
"""

import argparse
import csv
import gzip
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import vowpalwabbit
from matplotlib import rc_context
from matplotlib.figure import Figure

import occfm
from benchmarks.measure import ROOT, data_folder, print_table
from occfm.features.mapper import Record
from occfm.kernels.arrays import Ints
from occfm_worker.demo.market import REQUESTS_A_ROUND, Market, Tally

ROUNDS = 200
MARKETS: dict[str, dict[str, Any]] = {
    "market": {},
    "rare clicks": {"usual_log_odds": -6.0},
    "one place": {"places": 1},
    "equal quality": {"quality_spread": 0.0},
}
LETTERS = "letters"
EXPLORING, GREEDY, WABBIT = "occfm", "occfm, explore=False", "Vowpal Wabbit"
COLOURS = {EXPLORING: "tab:green", GREEDY: "tab:orange", WABBIT: "tab:blue"}
WABBIT_SETTINGS = [f"--gamma_scale {scale}" for scale in (1, 10, 100, 1000, 10_000)]


class Ranker(Protocol):
    def rank(self, candidates: list[Record], context: Record, places: int) -> Ints: ...

    def learn(self, clicks: list[list[bool]]) -> None:
        """The outcome of each place, for each request since the last call."""


class Ours:
    def __init__(self, *, explore: bool | float) -> None:
        self._model = occfm.OCCFMClassifier(position="place")
        self._explore = explore
        self._seeds = itertools.count()
        self._shown: list[Record] = []

    def rank(self, candidates: list[Record], context: Record, places: int) -> Ints:
        order = self._model.rerank(candidates, context, places, self._explore, next(self._seeds)).order
        self._shown += [{**context, **candidates[index], "place": place} for place, index in enumerate(order)]
        return order

    def learn(self, clicks: list[list[bool]]) -> None:
        self._model.partial_fit(self._shown, np.concatenate(clicks))
        self._shown = []


class Wabbit:
    """SquareCB over each place in turn, with a weight for each pair of a context's and an item's feature."""

    def __init__(self, settings: str) -> None:
        self._workspace = vowpalwabbit.Workspace(
            f"--ccb_explore_adf --squarecb -q CI -b 22 --quiet {settings}"
        )
        self._decisions: list[tuple[list[str], list[tuple[int, float]]]] = []

    def rank(self, candidates: list[Record], context: Record, places: int) -> Ints:
        lines = [f"ccb shared |C {_features(context)}"]
        lines += [f"ccb action |I {_features(candidate)}" for candidate in candidates]
        picks = [place[0] for place in self._workspace.predict(lines + places * ["ccb slot |"])]
        self._decisions.append((lines, picks))
        return np.array([index for index, _ in picks])

    def learn(self, clicks: list[list[bool]]) -> None:
        for (lines, picks), clicked in zip(self._decisions, clicks, strict=True):
            costs = [-int(click) for click in clicked]
            outcomes = [f"ccb slot {i}:{cost}:{p} |" for (i, p), cost in zip(picks, costs, strict=True)]
            self._workspace.learn(lines + outcomes)
        self._decisions = []


def _features(record: Record) -> str:
    return " ".join(value if isinstance(value, str) else f"{name}:{value}" for name, value in record.items())


class Run(NamedTuple):
    clicks: Ints
    """By round."""
    best_new_tried: float | None = None


def play_market(ranker: Ranker, market: Market) -> Run:
    """Clicks are learned when their round ends."""
    tally = Tally(market)
    for number in range(market.rounds):
        clicks = []
        for request in market.requests(number):
            order = ranker.rank(request.candidates, request.context, market.places)
            clicks.append(tally.show(number, request, order).tolist())
        ranker.learn(clicks)
    tried, best_new = tally.best_new_tried
    return Run(tally.clicks, tried / best_new if market.quality_spread else None)


def play_letters(ranker: Ranker, seed: int) -> Run:
    """The 26 letters are the candidates, and the right one is a click, which is learned at once.

    The rows and the candidates are shuffled. The numbers are standardised, which Vowpal Wabbit needs.
    """
    with gzip.open(data_folder() / "letters.csv.gz", "rt") as file:
        header, *rows = csv.reader(file)
    numbers = np.array([row[1:] for row in rows], float)
    numbers = ((numbers - numbers.mean(axis=0)) / numbers.std(axis=0)).round(3)
    letters: list[Record] = [{"letter": letter} for letter in sorted({row[0] for row in rows})]
    random = np.random.default_rng(seed)
    clicks = []
    for row in random.permutation(len(rows)):
        candidates = [letters[index] for index in random.permutation(len(letters))]
        (index,) = ranker.rank(candidates, dict(zip(header[1:], numbers[row].tolist(), strict=True)), 1)
        clicks.append(candidates[index]["letter"] == rows[row][0])
        ranker.learn([clicks[-1:]])
    return Run(np.reshape(clicks, (-1, REQUESTS_A_ROUND)).sum(axis=1))


def play(problem: str, ranker: Ranker, seed: int) -> Run:
    if problem == LETTERS:
        return play_letters(ranker, seed)
    return play_market(ranker, Market(ROUNDS, seed, **MARKETS[problem]))


def compare(problem: str, seeds: int) -> tuple[dict[str, list[Run]], str]:
    """Each ranker's runs, and the settings that Vowpal Wabbit got."""
    trials = {settings: play(problem, Wabbit(settings), 0) for settings in WABBIT_SETTINGS}
    best = max(trials, key=lambda settings: trials[settings].clicks.sum())
    ours: dict[str, Callable[[], Ranker]] = {
        EXPLORING: lambda: Ours(explore=True),
        GREEDY: lambda: Ours(explore=False),
    }
    runs = {name: [play(problem, new(), seed) for seed in range(seeds)] for name, new in ours.items()}
    runs[WABBIT] = [trials[best], *(play(problem, Wabbit(best), seed) for seed in range(1, seeds))]
    return runs, best


def plot(results: dict[str, dict[str, list[Run]]], path: Path) -> None:
    figure = Figure(figsize=(10, 5.6), layout="constrained")
    panels = figure.subplots(2, 3).ravel()
    for panel, (problem, runs) in zip(panels, results.items(), strict=False):
        for name, colour in COLOURS.items():
            clicks = np.mean([run.clicks for run in runs[name]], axis=0)
            curve = clicks.reshape(10, -1).mean(axis=1) / REQUESTS_A_ROUND
            thousands = (np.arange(10) + 0.5) / 10 * len(clicks) * REQUESTS_A_ROUND / 1000
            panel.plot(thousands, curve, "o-", markersize=3, color=colour, label=name)
        panel.set(title=problem, xlabel="requests, thousands", ylabel="clicks a request", ylim=0)
        panel.spines[["top", "right"]].set_visible(False)
    for panel in panels[len(results) :]:
        panel.axis("off")
    panels[-1].legend(*panels[0].get_legend_handles_labels(), frameon=False, loc="center")
    with rc_context({"svg.hashsalt": "occfm", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})


def _cell(runs: Sequence[Run]) -> str:
    clicks = f"{np.mean([run.clicks.sum() for run in runs]):,.0f}"
    tried = [run.best_new_tried for run in runs if run.best_new_tried is not None]
    return f"{clicks} ({np.mean(tried):.0%})" if tried else clicks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3, help="how many runs to average over")
    parser.add_argument("--only", choices=[*MARKETS, LETTERS], help="one problem, with no plot")
    parser.add_argument("--plot", type=Path, default=ROOT / "docs/images/bandits.svg")
    arguments = parser.parse_args()
    results, table = {}, []
    for problem in [arguments.only] if arguments.only else [*MARKETS, LETTERS]:
        runs, settings = compare(problem, arguments.seeds)
        results[problem] = runs
        ours, theirs = (sum(run.clicks.sum() for run in runs[name]) for name in (EXPLORING, WABBIT))
        table.append([problem, *(_cell(runs[name]) for name in COLOURS), f"{ours / theirs:.2f}", settings])
    print("Clicks and, in brackets, the share of the best new products that were shown ten times or more\n")
    print_table(("Problem", *COLOURS, "Ratio", "Its settings"), table)
    if not arguments.only:
        plot(results, arguments.plot)


if __name__ == "__main__":
    main()
