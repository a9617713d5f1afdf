"""What `occfm demo --ranking` shows: each ranker's clicks as they come, and then what to make of them."""

import math
from contextlib import ExitStack

import numpy as np
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from occfm_worker.commands.demo.display import CURVE_WIDTH, bars_for, show_start, starting_spinner
from occfm_worker.commands.terminal import plain
from occfm_worker.demo.market import REQUESTS_A_ROUND, Tally
from occfm_worker.demo.ranking import EXPLORING, GREEDY, RankingDemo

_STYLES = {EXPLORING: "green", GREEDY: "yellow"}
_BARS = CURVE_WIDTH // 2


class RankingDisplay(ExitStack):
    """A context that shows the clicks so far. Without a terminal, it prints four lines."""

    def __init__(self, console: Console, demo: RankingDemo) -> None:
        super().__init__()
        self._console = console
        self._demo = demo
        self._quarters = 0
        self._spinner = starting_spinner(console)

    def __enter__(self) -> "RankingDisplay":
        market = self._demo.market
        self._console.print(plain("occfm demo: two real workers rank a generated shop's products", "bold"))
        plan = (
            f"Each of {market.rounds * REQUESTS_A_ROUND:,} requests shows {market.places} of "
            f"{market.candidates} products, and new products keep coming. Each ranker logs what it showed to "
            "a mock Kafka broker. Its worker learns from that, and publishes the model that ranks next."
        )
        self._console.print(plain(plan), "", sep="\n")
        show_start(self, self._console, self._view)
        return self

    def update(self) -> None:
        """Takes note of a round."""
        demo = self._demo
        quarters = 4 * demo.rounds // demo.market.rounds
        if not self._console.is_terminal and quarters > self._quarters:
            self._quarters = quarters
            clicks = ", ".join(f"{name} {sum(demo.clicks(name)):,}" for name in _STYLES)
            self._console.print(plain(f"{demo.rounds / demo.market.rounds:4.0%}  Clicks: {clicks}"))

    def print_outcome(self, console: Console) -> None:
        """Prints the table, and how to read it."""
        demo = self._demo
        if not demo.rounds:
            return
        exploring, greedy = (sum(demo.clicks(name)) for name in _STYLES)
        words = (
            f"The ranker that explores earned {exploring:,} clicks, against {greedy:,} for the greedy one, "
            "which always shows its best scores and so learns nothing of what it passes over. The last "
            "column takes the best tenth of the new products, and counts those that were shown at least "
            f"{Tally.FAIR_TRIAL} times."
        )
        next_step = "Next: docs/guides/ranking.md builds this loop on your own topics."
        console.print(Group(self._table(), "", plain(words), "", plain(next_step)))

    def _view(self) -> RenderableType:
        demo = self._demo
        if not demo.rounds:
            return self._spinner
        return Group(plain(f"Round {demo.rounds:,} of {demo.market.rounds:,}"), self._table())

    def _table(self) -> Table:
        demo = self._demo
        rounds = demo.rounds
        clicks = np.array([tally.clicks[:rounds] for tally in demo.tallies.values()])
        stretches = np.array_split(
            clicks, min(rounds, math.ceil(_BARS * rounds / demo.market.rounds)), axis=1
        )
        curves = np.column_stack([stretch.mean(axis=1) for stretch in stretches])
        table = Table("Ranker", "Clicks over time", box=None, pad_edge=False)
        for heading in ("clicks", "best new products"):
            table.add_column(heading, justify="right")
        rows = zip(demo.tallies.items(), bars_for(curves, self._console), clicks.sum(axis=1), strict=True)
        for (name, tally), bars, total in rows:
            tried, best_new = tally.best_new_tried
            drawn = Text(bars, _STYLES.get(name, "bright_black"))
            table.add_row(name, drawn, f"{total:,}", f"{tried} of {best_new}")
        return table
