"""Puts the report together. The templates escape every value, so users' text stays text."""

import math
from collections.abc import Sequence

import jinja2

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
from occfm_worker.backtest.measures.evaluation import Evaluation, Evaluations
from occfm_worker.backtest.report import charts
from occfm_worker.backtest.report.structure import ModelStructure
from occfm_worker.backtest.result import (
    CONSTANT,
    INCUMBENT,
    LIST_MEASURES,
    MEASURES,
    BacktestResult,
    Difference,
    ratio,
)
from occfm_worker.backtest.source import SourceInfo, flat_settings
from occfm_worker.backtest.verdict import left_out_of, verdict_of
from occfm_worker.settings.engine import LINEAR, MODEL, EngineSettings
from occfm_worker.wording import printable

_OTHER_COLOURS = 6
_OUTCOMES = {
    "matched": "Events that met their label",
    "negative": "Negatives: no label within the window",
    "expired": "Events that got no label",
    "early_label": "Labels that came before their event",
    "unmatched_label": "Labels with no event in the window",
    "late_label": "Labels that came too late",
    "duplicate_label": "Repeated labels",
    "duplicate_event": "Repeated events",
    "late_event": "Events that came after their own window",
    "silenced": "Events left out during an outage of the labels",
    "shed_event": "Events left out near labels.max_pending",
    "shed_label": "Labels left out near labels.max_pending",
    "not_shown": "Candidates that were not shown",
}


def render_report(
    result: BacktestResult,
    evaluations: Evaluations,
    info: SourceInfo,
    structure: ModelStructure,
    settings: EngineSettings,
) -> str:
    """The HTML of the report on a judged result."""
    evaluation = evaluations.judged
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("occfm_worker.backtest.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"figure": figure, "signed": signed, "span": span, "printable": printable}
    templates.filters["count"] = "{:,}".format
    return templates.get_template("page.html.j2").render(
        result=result,
        info=info,
        structure=structure,
        verdict=verdict_of(result),
        left_out=left_out_of(result),
        tiles=_tiles(result),
        columns=MEASURES[result.task],
        unit="estimate" if result.task == "regression" else "log-odds",
        styles=_styles(evaluation.names),
        largest_gap=_largest_gap,
        list_table=list_table,
        earnings_table=earnings_table,
        list_note=list_note,
        list_measures=LIST_MEASURES,
        regret_rows=regret_rows(result),
        segments=[segment_table(result, name) for name in result.statistics.segments],
        means=_means(evaluation),
        match_rate=_match_rate(result),
        outcomes=_outcomes(result),
        size=_size(result),
        settings=flat_settings(settings),
        charts={
            "loss": charts.loss_chart(evaluation, info.real_times),
            "regret": charts.regret_chart(evaluations.every),
            "calibration": charts.calibration_chart(evaluation),
            "delays": None if info.delay else charts.delay_chart(result.statistics),
            "spectrum": charts.spectrum_chart(structure.eigenvalues),
        },
    )


def _tiles(result: BacktestResult) -> dict[str, str]:
    model = result.measures[MODEL]
    tiles = {title: figure(getattr(model, key)) for key, title in MEASURES[result.task].items()}
    if result.lists and result.lists.rivals:
        tiles[LIST_MEASURES["group_auc"]] = figure(result.lists.estimates[MODEL]["group_auc"].mean)
    return tiles | {"examples": f"{model.examples:,}", "events": f"{result.statistics.events:,}"}


def _styles(names: Sequence[str]) -> dict[str, str]:
    """The CSS class that colours each candidate's lines."""
    challengers = [name for name in names if name not in (MODEL, LINEAR)]
    styles = {name: f"other-{place % _OTHER_COLOURS}" for place, name in enumerate(challengers)}
    styles |= {name: name for name in (MODEL, LINEAR, INCUMBENT)}
    return styles | {CONSTANT: "guide", charts.IDEAL: "guide"}


def _largest_gap(pairs: Sequence[Difference]) -> float:
    """The scale on which a table draws these differences with their intervals. It is never zero."""
    sizes = [abs(value) for pair in pairs for value in (pair.difference, *(pair.interval or ()))]
    return max(filter(math.isfinite, sizes), default=0.0) or 1.0


def _means(evaluation: Evaluation) -> dict[str, float | None]:
    """The mean label, and the mean prediction of the model and of the linear baseline."""
    sums = evaluation.overall.sums
    weight, model_sum, label_sum = sums.histogram(evaluation.names.index(MODEL)).sum(axis=0)
    _, linear_sum, _ = sums.histogram(evaluation.names.index(LINEAR)).sum(axis=0)
    return {
        "label": ratio(label_sum, weight),
        MODEL: ratio(model_sum, weight),
        LINEAR: ratio(linear_sum, weight),
    }


def _match_rate(result: BacktestResult) -> str:
    statistics = result.statistics
    closed = statistics.events - statistics.open_events - statistics.join["not_shown"]
    if not closed:
        return "No event's window closed."
    rate = statistics.join["matched"] / closed
    return f"{rate:.1%} of events met a label, not counting those still open at the end."


def _outcomes(result: BacktestResult) -> dict[str, int]:
    counts = {_OUTCOMES.get(name, name): count for name, count in result.statistics.join.items() if count}
    return counts | {
        "Events still open at the end": result.statistics.open_events,
        "Dead letters": result.dead_letters,
    }


def _size(result: BacktestResult) -> dict[str, str]:
    model = result.statistics.model
    return {
        "Features (evicted)": f"{model.features:,} ({model.evictions:,})",
        "Factors": f"{model.rank:,}",
        "Nuclear norm, at most (radius)": f"{model.nuclear_norm:,.5g} ({model.radius:,.5g})",
    }
