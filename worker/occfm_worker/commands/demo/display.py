"""What the demo shows: a live view while it runs, then the result."""

import math
from collections.abc import Callable
from contextlib import ExitStack

import numpy as np
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from occfm.kernels.arrays import Floats
from occfm.solvers.learner import Task
from occfm_worker.backtest.result import MEASURES, BacktestResult
from occfm_worker.commands.backtest.printing import print_result
from occfm_worker.commands.terminal import plain
from occfm_worker.demo.plan import DemoPlan
from occfm_worker.demo.session import DemoResult, Progress
from occfm_worker.settings.engine import LINEAR, MODEL

_BARS = "▁▂▃▄▅▆▇█"
_ASCII_BARS = "_.-=+*#@"
CURVE_WIDTH = 40
_LEAST_EXAMPLES_A_BAR = 500
_STYLES = {MODEL: "green", LINEAR: "bright_black"}
_STARTING = "Starting the worker. The first run compiles its kernels, which takes about half a minute."


def print_plan(plan: DemoPlan, console: Console) -> None:
    """Says what the demo is about to run on."""
    route = "Events go through it as Avro."
    if plan.settings.labels.mode != "inline" and plan.label_delay is not None:
        route += f" Labels come {plan.label_delay:,} events late."
    console.print(plain("occfm demo: the real worker, on a mock Kafka broker inside this process", "bold"))
    for line in (*plan.description, route, ""):
        console.print(plain(line))


def starting_spinner(console: Console) -> Spinner:
    """What a live view shows until the worker has started."""
    return Spinner("dots" if console.encoding.startswith("utf") else "line", _STARTING)


def show_start(stack: ExitStack, console: Console, view: Callable[[], RenderableType]) -> None:
    """Shows a live view until `stack` closes. Without a terminal, it says that the worker is starting."""
    if console.is_terminal:
        stack.enter_context(Live(console=console, get_renderable=view, transient=True, refresh_per_second=8))
    else:
        console.print(_STARTING, soft_wrap=True)


def bars_for(curves: Floats, console: Console) -> list[str]:
    """Each row of `curves` as a row of bars, all on one scale."""
    bars = _BARS if console.encoding.startswith("utf") else _ASCII_BARS
    levels = np.rint(np.interp(curves, (curves.min(), curves.max()), (0, len(bars) - 1))).astype(int)
    return ["".join(bars[height] for height in heights) for heights in levels]


class Display(ExitStack):
    """A context that shows live progress and loss curves. Without a terminal, it prints four lines."""

    def __init__(self, console: Console, task: Task) -> None:
        super().__init__()
        self._console = console
        self._task = task
        self._loss_name = next(iter(MEASURES[task].values()))
        self._sums = [(0.0, 0.0, 0.0)]
        """After each step: the examples' weight, the model's loss and the linear baseline's."""
        self._latest: Progress | None = None
        self._quarters = 0
        self._spinner = starting_spinner(console)

    def __enter__(self) -> "Display":
        show_start(self, self._console, self._view)
        return self

    def update(self, progress: Progress) -> None:
        """Takes note of the worker's latest step."""
        self._latest = progress
        statistics = progress.statistics
        last_weight, _, _ = self._sums[-1]
        if statistics.weight > last_weight:
            self._sums.append((statistics.weight, statistics.loss[MODEL], statistics.loss[LINEAR]))
        quarters = int(4 * progress.fraction)
        if not self._console.is_terminal and quarters > self._quarters:
            self._quarters = quarters
            self._console.print(plain(f"{progress.fraction:4.0%}  {_counts(progress)}"))

    def print_outcome(self, outcome: DemoResult, console: Console, true_loss: float | None) -> None:
        """Prints the curves, the tables of a backtest, and how to read them."""
        result = outcome.result
        if curves := self._curves():
            console.print(Group(curves, ""))
        print_result(result, console)
        console.print(plain(f"{outcome.predictions:,} predictions were read back from their topic."))
        console.print()
        if interpretation := self._interpretation(result, true_loss):
            console.print(plain(interpretation), "", sep="\n")
        if outcome.checkpoint:
            console.print(plain(f"Checkpoint: {outcome.checkpoint}"), soft_wrap=True)
        console.print(
            plain("Next: `occfm backtest --data FILE` on your data, or `occfm run` on your topics.")
        )

    def _interpretation(self, result: BacktestResult, true_loss: float | None) -> str | None:
        model, linear = result.measures[MODEL].loss, result.measures[LINEAR].loss
        if model is None or not linear:
            return None
        gain = 1 - model / linear
        direction = "below" if gain > 0 else "above"
        standing = "level with" if abs(gain) < 5e-4 else f"{abs(gain):.1%} {direction}"
        best = ""
        if true_loss is not None:
            best = f" The true chances behind the clicks would score {true_loss:.4f}."
        return (
            f"Each event was scored before its label was known. The model's {self._loss_name} is "
            f"{standing} that of a linear model, which cannot learn "
            f"interactions.{best} Regret is the model's loss less a rival's, so below zero it is ahead. "
            "The rival `hindsight` is the final model, had it been there from the start."
        )

    def _view(self) -> RenderableType:
        progress = self._latest
        if progress is None:
            return self._spinner
        bar = Table.grid(padding=(0, 1))
        bar.add_row(ProgressBar(1.0, progress.fraction, width=CURVE_WIDTH + 7), f"{progress.fraction:.0%}")
        return Group(bar, plain(_counts(progress)), "", self._curves() or "")

    def _curves(self) -> Group | None:
        """The two losses along the stream as rows of bars, on one scale."""
        curves = self._losses_by_bar()
        if curves is None or not np.isfinite(curves).all():
            return None
        rows = bars_for(curves, self._console)
        table = Table.grid(padding=(0, 1))
        for (name, style), curve, bars in zip(_STYLES.items(), curves, rows, strict=True):
            table.add_row(name, Text(bars, style), f"{curve[0]:.3f} at first, {curve[-1]:.3f} lately")
        title = f"{self._loss_name[0].upper()}{self._loss_name[1:]} along the stream"
        return Group(Text(title, "bold"), table)

    def _losses_by_bar(self) -> Floats | None:
        """The model's and the baseline's loss, in the shape (2, bars). None until there are three bars."""
        weights, *loss_sums = np.array(self._sums).T
        fraction = self._latest.fraction if self._latest else 0.0
        steps = len(weights) - 1
        bars = min(math.ceil(CURVE_WIDTH * fraction), steps, int(weights[-1] / _LEAST_EXAMPLES_A_BAR))
        if bars < 3:
            return None
        edges = np.linspace(0, weights[-1], bars + 1)
        weight_of_a_bar = edges[1]
        sums = np.array([np.diff(np.interp(edges, weights, total)) for total in loss_sums])
        means: Floats = sums / weight_of_a_bar
        return np.sqrt(means.clip(0)) if self._task == "regression" else means


def _counts(progress: Progress) -> str:
    statistics = progress.statistics
    return (
        f"{statistics.events:,} scored, {statistics.learned:,} learned, "
        f"{statistics.model.features:,} features, {progress.events_per_second:,.0f} events/s"
    )
