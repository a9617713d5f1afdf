"""A result as tables for the terminal."""

from collections.abc import Iterator, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from occfm_worker.commands.backtest.result import MEASURES, Result
from occfm_worker.commands.backtest.verdict import figure, left_out_of, signed, span, verdict_of
from occfm_worker.settings.engine import MODEL
from occfm_worker.settings.section import rough_duration

_COLOURS = {"better": "green", "worse": "red", "undecided": "yellow"}
_SEGMENT_ROWS = 15


def print_result(result: Result, console: Console) -> None:
    tables = [_measures(result), *([_differences(result)] if result.differences else []), _regret(result)]
    for name in result.statistics.segments:
        (title, *headings), rows = segment_table(result, name, _SEGMENT_ROWS)
        tables.append(table := _table(["Value", *headings], rows, bold=""))
        table.title, table.title_justify = plain(title, "bold"), "left"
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


def plain(text: str, style: str = "") -> Text:
    """Text that neither rich nor the terminal can take for markup or a control sequence."""
    return Text(printable(text), style)


def printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]], bold: str = MODEL) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column(plain(headings[0]), overflow="fold")
    for heading in headings[1:]:
        table.add_column(heading, justify="right", no_wrap=True)
    for row in rows:
        table.add_row(*map(plain, row), style="bold" if bold and row[0] == bold else "")
    return table


def _measures(result: Result) -> Table:
    known = result.measures[MODEL]
    shown = {key: title for key, title in MEASURES[result.task].items() if getattr(known, key) is not None}
    if result.auc_is_recent and "auc" in shown:
        shown["auc"] = "recent AUC"
    rows = [
        [name, f"{measures.examples:,}", *(figure(getattr(measures, key)) for key in shown)]
        for name, measures in result.measures.items()
    ]
    return _table(["Candidate", "examples", *shown.values()], rows)


def _differences(result: Result) -> Table:
    rows = [
        [pair.second, signed(pair.difference), span(pair.interval), pair.finding] for pair in result.rivals
    ]
    return _table(["Model against", f"{result.loss_name} gap", "95% interval", "model is"], rows)


def _regret(result: Result) -> Table:
    return _table(["Regret against", "sum", "per example"], regret_rows(result))


def segment_table(result: Result, name: str, most: int | None = None) -> tuple[list[str], list[list[str]]]:
    """Its headings and rows."""
    segments, has_ratio = result.segments[name], result.task == "classification"
    rows = [
        [
            row.value,
            f"{row.weight:,.0f}",
            *map(figure, (row.loss, row.predicted, row.observed, *[row.calibration] * has_ratio)),
            f"{row.bias:+.1f}",
        ]
        for row in segments[:most]
    ]
    rows += [[f"{len(segments) - len(rows)} more in --json"]] * (len(rows) < len(segments))
    return [
        f"By {name}",
        "weight",
        result.loss_name,
        "predicted",
        "observed",
        *["calibration"] * has_ratio,
        "bias, s.e.",
    ], rows


def regret_rows(result: Result) -> list[list[str]]:
    weight, rows = result.statistics.weight, []
    for name, total in result.regret.items():
        error = f" ± {result.hindsight_error:,.1f}" if name == "hindsight" and result.hindsight_error else ""
        rows.append(
            [name.replace("_", ", "), f"{total:+,.1f}{error}", signed(total / weight) if weight else "–"]
        )
    return rows


def _counts(result: Result) -> Iterator[str]:
    statistics = result.statistics
    compiling = f", plus {result.compile_seconds:.1f} s to load kernels" if result.compile_seconds else ""
    yield (
        f"{statistics.events:,} events, {statistics.learned:,} learned, {result.dead_letters:,} dead "
        f"letters, in {result.seconds:.1f} s ({result.events_per_second:,.0f} events/s){compiling}."
    )
    if result.left_out is not None:
        yield left_out_of(result)
    if statistics.open_events:
        yield f"{statistics.open_events:,} events were still open at the end, and count in no measure."
    if delays := statistics.learned_delay_s:
        half, most = (rough_duration(1000 * delays[share]) for share in (0.5, 0.9))
        yield f"The delay that was learned: half of the positives come within {half}, and 90% within {most}."
    outcomes = [f"{count:,} {name.replace('_', ' ')}" for name, count in statistics.join.items() if count]
    if sum(statistics.join.values()) > statistics.join.get("matched", 0):
        yield f"Join: {', '.join(outcomes)}."
