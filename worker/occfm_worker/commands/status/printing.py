"""The result of `occfm status`, as one screen."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table

from occfm_worker.commands.terminal import plain, table_console, text_table
from occfm_worker.monitoring.figures import duration
from occfm_worker.wording import UNKNOWN, figure

_LOSS_HEADINGS = {"log_loss": "Log loss", "rmse": "RMSE"}


@contextmanager
def status_printer(*, watch: bool, as_json: bool) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Gives the function that shows a report. In a terminal, a watch draws each over the one before."""
    console = table_console()
    if as_json:
        yield lambda report: print(json.dumps(report), flush=True)
    elif watch and console.is_terminal:
        # Redrawing counts lines, so it needs the terminal's true width.
        with Live(console=Console(), auto_refresh=False) as live:
            yield lambda report: live.update(_screen(report), refresh=True)
    else:
        yield lambda report: console.print(Group(_screen(report), "") if watch else _screen(report))


def _screen(report: dict[str, Any]) -> Group:
    parts: list[RenderableType] = []
    if report["shards"]:
        parts += [_shards_table(report["shards"]), "", _accuracy_table(report), ""]
    if report["challengers"]:
        parts += [_challengers_table(report["challengers"]), ""]
    parts += [plain(problem, "yellow") for problem in report["problems"]]
    parts.append(plain(report["verdict"], "bold green" if report["healthy"] else "bold red"))
    return Group(*parts)


def _shards_table(shards: list[dict[str, Any]]) -> Table:
    rows = [
        [
            shard["shard"],
            f"{shard['state']}, frozen" if shard["frozen"] else shard["state"],
            figure(shard["lag_records"], ","),
            duration(shard["lag_s"]),
            figure(shard["events_per_s"], ",.1f"),
            figure(shard["labelled"], ".1%"),
            figure(shard["dead_letters"], ","),
            shard["guard"] or UNKNOWN,
            UNKNOWN if shard["checkpoint_age_s"] is None else f"{duration(shard['checkpoint_age_s'])} ago",
        ]
        for shard in shards
    ]
    headings = [
        "Shard",
        "State",
        "Lag",
        "Behind",
        "Events/s",
        "Labelled",
        "Dead letters",
        "Guard",
        "Checkpoint",
    ]
    return text_table(headings, rows)


def _accuracy_table(report: dict[str, Any]) -> Table:
    periods = {"Since the start": report["lifetime"]}
    if report["period_s"] is not None:
        periods = {f"Last {duration(report['period_s'])}": report["recent"]} | periods
    rows = [
        [
            name,
            f"{figures['examples']:,}",
            *(figure(loss, "#.4g") for loss in figures["loss"].values()),
            figure(figures["calibration"], ".2f"),
        ]
        for name, figures in periods.items()
    ]
    return text_table(
        ["", "Examples", _LOSS_HEADINGS[report["loss"]], "Linear", "Constant", "Calibration"], rows
    )


def _challengers_table(challengers: dict[str, dict[str, Any]]) -> Table:
    rows = [
        [name, f"{figures['examples']:,}", figure(figures["relative"], "+.2%"), figures["finding"]]
        for name, figures in challengers.items()
    ]
    return text_table(["Challenger", "Examples", "Loss against the model's", "It is"], rows)
