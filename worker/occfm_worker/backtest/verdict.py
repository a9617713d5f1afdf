"""The answer to "should we ship this?", in words."""

from collections.abc import Sequence
from typing import NamedTuple

from occfm_worker.backtest.formatting import signed, span
from occfm_worker.backtest.measures.bootstrap import FEWEST_EXAMPLES, FEWEST_LISTS
from occfm_worker.backtest.result import (
    CONSTANT,
    INCUMBENT,
    LIST_MEASURES,
    BacktestResult,
    Conclusion,
    Difference,
    Gain,
)
from occfm_worker.settings.engine import LINEAR

_ONE_CLASS = "All examples are of one class: see the warning."
_TITLES = {LINEAR: "the linear baseline", CONSTANT: "the best constant", INCUMBENT: "the incumbent"}
_HEADLINES: dict[Conclusion, str] = {
    "better": "The model beats {}",
    "worse": "The model loses to {}",
    "undecided": "No clear difference from {}",
}


class Verdict(NamedTuple):
    """A backtest's conclusion, as a headline and the sentences that support it."""

    finding: Conclusion
    headline: str
    evidence: str


def verdict_of(result: BacktestResult) -> Verdict:
    """Judges the model against the incumbent or, with none, against the stronger baseline.

    A ranker is judged by its AUC within lists, since knowing the position is enough to lower the loss.
    """
    rivals = _rivals_of(result)
    if result.one_class:
        return Verdict("undecided", "Nothing to judge", _ONE_CLASS)
    if not rivals and result.left_out:
        return Verdict("undecided", "Nothing to judge", "Every event was scored before the first label came.")
    if not rivals:
        return Verdict("undecided", "Nothing to judge", "No event has a known outcome.")

    pair = rivals.get(INCUMBENT) or max(rivals[LINEAR], rivals[CONSTANT], key=_shortfall)
    headline = _HEADLINES[pair.finding].format(_title_of(pair.second))
    evidence = _evidence_of(pair, result.loss_name)
    by_lists = isinstance(pair, Gain)
    stronger = [
        rival
        for name, rival in rivals.items()
        if rival.finding == "worse"
        and rival is not pair
        and (by_lists or name not in result.helped_by_position)
    ]
    if stronger:
        best = max(stronger, key=_shortfall)
        evidence += f" It is beaten by {_title_of(best.second)}, by {_shortfall(best):.4g}."
    if by_lists and pair.second == INCUMBENT and result.lists and result.lists.holds_position:
        evidence += (
            " If the incumbent chose the positions, that favours it: its first choices were seen most."
        )
    if result.several_types:
        # Telling the types apart is easy, and looks like skill.
        caveat = f"{headline}, but on records that seem to be of several types: see the warning."
        return Verdict("undecided", "In doubt", f"{caveat} {evidence}")
    return Verdict(pair.finding, headline, evidence)


def gate_failures(result: BacktestResult, names: Sequence[str]) -> list[str]:
    """A sentence for each candidate of `--fail-if-worse-than` that the model is worse than.

    A worse figure fails even inside its interval, and so does a comparison that could not be made.
    """
    if names and result.one_class:
        return [_ONE_CLASS]
    rivals = _rivals_of(result)
    failures = []
    for name in names:
        if name not in rivals:
            failures.append(f"No example has both a label and a score from {_title_of(name)}.")
        elif not _shortfall(rivals[name]) <= 0:  # NaN fails too.
            evidence = _evidence_of(rivals[name], result.loss_name)
            failures.append(f"The model is worse than {_title_of(name)}. {evidence}")
    return failures


def left_out_of(result: BacktestResult) -> str:
    """The sentence that says how many predictions came too early to be judged."""
    count = result.left_out or 0
    subject = "1 prediction was" if count == 1 else f"{count:,} predictions were"
    return f"{subject} made before the first label was learned, and left out of all but the regret."


def _rivals_of(result: BacktestResult) -> dict[str, Difference]:
    """The model against each other candidate, in the measure that decides."""
    pairs = result.lists.rivals if result.lists and result.lists.decides else result.rivals
    return {pair.second: pair for pair in pairs}


def _shortfall(pair: Difference) -> float:
    """By how much the first candidate is worse."""
    return -pair.difference if isinstance(pair, Gain) else pair.difference


def _evidence_of(pair: Difference, loss_name: str) -> str:
    name, needed = loss_name, f"{FEWEST_EXAMPLES} examples"
    if isinstance(pair, Gain):
        name, needed = LIST_MEASURES["group_auc"], f"{FEWEST_LISTS} lists"
    size = f"{abs(pair.difference):.4g}" if pair.relative is None else f"{abs(pair.relative):.2%}"
    direction = "lower" if pair.difference < 0 else "higher"
    change = "the same" if pair.difference == 0 else f"{size} {direction}"
    if pair.interval is None:
        return f"Its {name} is {change}, but an interval needs {needed}."
    return f"Its {name} is {change} ({signed(pair.difference)}, 95% interval {span(pair.interval)})."


def _title_of(candidate: str) -> str:
    return _TITLES.get(candidate, candidate)
