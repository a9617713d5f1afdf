"""A result as tables for the terminal."""

from collections.abc import Iterator, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from occfm_worker.backtest.formatting import (
    earnings_table,
    figure,
    list_note,
    list_table,
    regret_rows,
    segment_table,
    signed,
    span,
)
from occfm_worker.backtest.result import MEASURES, BacktestResult, Difference
from occfm_worker.backtest.verdict import left_out_of, verdict_of
from occfm_worker.commands.terminal import plain
from occfm_worker.settings.engine import MODEL
from occfm_worker.settings.section import rough_duration

_COLOURS = {"better": "green", "worse": "red", "undecided": "yellow"}
_SEGMENT_ROWS = 15


def print_result(result: BacktestResult, console: Console) -> None:
    """Prints the tables, the counts, the warnings and the verdict."""
    tables = [_measures(result)]
    if result.differences:
        tables.append(_differences(result.rivals, f"{result.loss_name} gap"))
    if result.lists and result.lists.rivals:
        tables.append(_table(*list_table(result.lists)))
        tables.append(_differences(result.lists.rivals, "AUC gap within lists"))
    if result.off_policy and result.off_policy.earnings:
        tables.append(_table(*earnings_table(result.off_policy)))
    tables.append(_regret(result))
    tables += [_segments(result, name) for name in result.statistics.segments]
    for table in tables:
        console.print(table)
        console.print()
    for line in _counts(result):
        console.print(plain(line), soft_wrap=True)
    for warning in result.warnings:
        console.print(plain(f"Warning: {warning}", "yellow"), soft_wrap=True)
    if result.differences or result.left_out:
        verdict = verdict_of(result)
        headline = plain(f"{verdict.headline}. ", f"bold {_COLOURS[verdict.finding]}")
        console.print(Text.assemble("\n", headline, plain(verdict.evidence)), soft_wrap=True)


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]], bold_row: str | None = MODEL) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column(plain(headings[0]), overflow="fold")
    for heading in headings[1:]:
        table.add_column(heading, justify="right", no_wrap=True)
    for row in rows:
        table.add_row(*map(plain, row), style="bold" if row[0] == bold_row else "")
    return table


def _measures(result: BacktestResult) -> Table:
    model = result.measures[MODEL]
    shown = {key: title for key, title in MEASURES[result.task].items() if getattr(model, key) is not None}
    if result.auc_is_recent and "auc" in shown:
        shown["auc"] = "recent AUC"
    rows = [
        [name, f"{measures.examples:,}", *(figure(getattr(measures, key)) for key in shown)]
        for name, measures in result.measures.items()
    ]
    return _table(["Candidate", "examples", *shown.values()], rows)


def _differences(rivals: Sequence[Difference], heading: str) -> Table:
    rows = [[pair.second, signed(pair.difference), span(pair.interval), pair.finding] for pair in rivals]
    return _table(["Model against", heading, "95% interval", "model is"], rows)


def _regret(result: BacktestResult) -> Table:
    return _table(["Regret against", "sum", "per example"], regret_rows(result))


def _segments(result: BacktestResult, name: str) -> Table:
    (title, *headings), rows = segment_table(result, name, _SEGMENT_ROWS)
    table = _table(["Value", *headings], rows, bold_row=None)
    table.title = plain(title, "bold")
    table.title_justify = "left"
    return table


def _counts(result: BacktestResult) -> Iterator[str]:
    statistics = result.statistics
    compiling = f", plus {result.compile_seconds:.1f} s to load kernels" if result.compile_seconds else ""
    yield (
        f"{statistics.events:,} events, {statistics.learned:,} learned, {result.dead_letters:,} dead "
        f"letters, in {result.seconds:.1f} s ({result.events_per_second:,.0f} events/s){compiling}."
    )
    yield from result.notes
    if result.left_out is not None:
        yield left_out_of(result)
    if result.lists and result.lists.rivals:
        yield list_note(result.lists)
    if result.off_policy:
        yield from result.off_policy.sentences()
    if statistics.open_events:
        yield f"{statistics.open_events:,} events were still open at the end, and count in no measure."
    if delays := statistics.learned_delay_s:
        half, most = (rough_duration(1000 * delays[quantile]) for quantile in (0.5, 0.9))
        yield f"The delay that was learned: half of the positives come within {half}, and 90% within {most}."
    outcomes = [f"{count:,} {name.replace('_', ' ')}" for name, count in statistics.join.items() if count]
    if sum(statistics.join.values()) > statistics.join.get("matched", 0):
        yield f"Join: {', '.join(outcomes)}."
