"""A result's numbers and tables as text, for the terminal and the report alike."""

from occfm_worker.backtest.earnings import OffPolicyResult
from occfm_worker.backtest.result import LIST_MEASURES, BacktestResult, Estimate, ListResult
from occfm_worker.settings.engine import MODEL


def figure(value: float | None, sign: str = "") -> str:
    """A number with four decimals where they suit its size, and significant digits elsewhere."""
    if value is None:
        return "–"
    size = abs(value)
    if size == 0 or 1e-3 <= size < 1e3:
        return f"{value:{sign}.4f}"
    if 1e-5 <= size < 1e-3:
        return f"{value:{sign}.6f}"
    if 1e3 <= size < 1e10:
        return f"{value:{sign},.1f}"
    return f"{value:{sign}.3g}"


def signed(value: float) -> str:
    """A `figure` that shows its sign even when it is positive."""
    return figure(value, "+")


def span(interval: tuple[float, float] | None) -> str:
    """An interval, as in "-0.0100 to +0.0200"."""
    if interval is None:
        return "–"
    low, high = interval
    return f"{signed(low)} to {signed(high)}"


def segment_table(
    result: BacktestResult, name: str, most: int | None = None
) -> tuple[list[str], list[list[str]]]:
    """The headings and rows for one feature of `--by`, with a row for each of its `most` worst values."""
    has_calibration = result.task == "classification"
    headings = [f"By {name}", "weight", result.loss_name, "predicted", "observed"]
    if has_calibration:
        headings.append("calibration")
    headings.append("bias, s.e.")

    segments = result.segments[name]
    rows = []
    for segment in segments[:most]:
        figures: list[float | None] = [segment.loss, segment.predicted, segment.observed]
        if has_calibration:
            figures.append(segment.calibration)
        rows.append([segment.value, f"{segment.weight:,.0f}", *map(figure, figures), f"{segment.bias:+.1f}"])
    if len(rows) < len(segments):
        rows.append([f"{len(segments) - len(rows)} more in --json"])
    return headings, rows


def list_table(lists: ListResult) -> tuple[list[str], list[list[str]]]:
    """The headings and a row for each candidate. Each measure has half the width of its interval."""
    rows = [
        [name, f"{lists.measured[name]:,}", *(_with_margin(estimates.get(key)) for key in LIST_MEASURES)]
        for name, estimates in lists.estimates.items()
    ]
    return ["Candidate", "lists", *LIST_MEASURES.values()], rows


def list_note(lists: ListResult) -> str:
    """The sentences that say which lists were measured, and how."""
    held = " Every item is scored as if it were shown first." if lists.holds_position else ""
    return (
        f"{lists.measured[MODEL]:,} of {lists.lists:,} lists have items with different outcomes, and are "
        f"measured, with 95% intervals over lists.{held}"
    )


def earnings_table(result: OffPolicyResult) -> tuple[list[str], list[list[str]]]:
    """The headings, a row for each ranker, and one for what the log's own ranker earned."""
    rows = [
        [
            name,
            "cannot tell" if earnings.cannot_tell else figure(earnings.estimate),
            " to ".join(map(figure, earnings.interval)),
            f"{earnings.effective_sample_size:,.0f}",
            f"{earnings.support:.0%}",
        ]
        for name, earnings in result.earnings.items()
    ]
    rows.append(["as logged", figure(result.logged), "", "", ""])
    return ["Ranked by", "earns a list", "95% interval", "effective sample", "support"], rows


def _with_margin(estimate: Estimate | None) -> str:
    if estimate is None or estimate.interval is None:
        return figure(estimate.mean if estimate else None)
    low, high = estimate.interval
    return f"{figure(estimate.mean)} ± {(high - low) / 2:.4f}"


def regret_rows(result: BacktestResult) -> list[list[str]]:
    """For each comparator: its name, the regret's sum, and the regret per example."""
    weight = result.statistics.weight
    rows = []
    for name, total in result.regret.items():
        total_text = f"{total:+,.1f}"
        if name == "hindsight" and result.hindsight_error:
            total_text += f" ± {result.hindsight_error:,.1f}"
        rows.append([name.replace("_", ", "), total_text, signed(total / weight) if weight else "–"])
    return rows
