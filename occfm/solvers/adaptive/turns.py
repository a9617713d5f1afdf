"""The loop over turns. It hands back to Python for rare work: growing the table, linear steps, restarts."""

from typing import NamedTuple

from occfm.features.example import Captured, Example, admit, capture, gather, has_room
from occfm.features.rows import Rows
from occfm.features.table import Index
from occfm.kernels.arrays import Floats
from occfm.kernels.jit import kernel
from occfm.kernels.lanes import larger, load, magnitude
from occfm.kernels.prefetch import prefetch
from occfm.solvers.adaptive.dense_covariance import update_covariance
from occfm.solvers.adaptive.drift import detect_drift
from occfm.solvers.adaptive.members import LossTerms, fetch_cell, refine, score_members
from occfm.solvers.adaptive.mix import publish, update_mix, weighted_sum
from occfm.solvers.adaptive.model import Model, Scratch
from occfm.solvers.adaptive.target import (
    derivatives,
    derivatives_of_one,
    observe_error,
    observe_label,
    precision,
    standard_label,
    unit_is_stale,
)
from occfm.solvers.adaptive.window import Window, remember
from occfm.solvers.learner import Turns
from occfm.solvers.look_ahead import fetch_likely_row, fetch_slots, is_worth_looking_ahead

FINISHED, NEEDS_ROOM, NEEDS_UPKEEP = range(3)

# Within these, the sums stay well inside float32.
_LIGHTEST, _HEAVIEST = 1e-20, 1e6
_LONGEST_STEP = 12.0
"""In log-odds. A confident mistake has almost no curvature, and a plain Newton step would have no end."""
_SURPRISE = 0.25
"""The share of a logistic example's evidence that is its squared gradient, and not its curvature."""
_WIDTH_MEMORY = 65536


class Work(NamedTuple):
    """One call's input, scratch space and output."""

    rows: Rows
    turns: Turns
    prescaled: bool
    example: Example
    scratch: Scratch
    captured: Captured
    scores: Floats


@kernel
def take_turns(model: Model, index: Index, window: Window, work: Work, first: int) -> tuple[int, int]:
    """Take turns from `first` on. Returns the next turn to take, and the reason for stopping."""
    rows, turns, prescaled, example, scratch, captured, scores = work
    for turn in range(first, len(turns.row)):
        if is_worth_looking_ahead(index, turns, turn):
            _look_ahead(model, index, rows, turns.row[turn + 1], turns.row[turn + 2])
        size = gather(index, rows, turns.row[turn], example, prescaled)
        learning = turns.weight[turn] > 0.0
        if learning and not has_room(index, example, size):
            return turn, NEEDS_ROOM
        score_members(model, scratch, example, size)
        scores[turn] = model.mix.offset + weighted_sum(model.mix.published, scratch.scores)
        if turns.capture[turn]:
            capture(captured, example, size)
        if learning:
            admit(index, example, size)
            weight = max(_LIGHTEST, min(turns.weight[turn], _HEAVIEST))
            label = observe_label(model.target, turns.label[turn], weight)
            remember(window, example, size, label, weight)
            alarm = _learn(model, scratch, example, size, standard_label(model.target, label), weight)
            publish(model)
            if alarm or model.target.count >= model.drift.due or unit_is_stale(model.target):
                return turn + 1, NEEDS_UPKEEP
    return len(turns.row), FINISHED


@kernel(inline=True)
def _learn(model: Model, scratch: Scratch, example: Example, size: int, label: float, weight: float) -> bool:
    """Learn from a standard label, given today's scores in `scratch`. Says whether a test has fired."""
    members, target = model.members, model.target
    width = 0.0
    for at in range(size):
        width += example.values[at] * example.values[at]
    members.width += (max(width, 1.0) - members.width) / min(target.count, _WIDTH_MEMORY)

    gradient, curvature = derivatives(target, load(scratch.scores), label)
    mix_gradient, mix_curvature = derivatives_of_one(
        target, weighted_sum(model.mix.weights, scratch.scores), label
    )
    observe_error(target, mix_gradient)
    weight *= precision(target)
    evidence, mix_evidence = curvature, mix_curvature
    if target.logistic:
        evidence += (gradient * gradient - curvature) * _SURPRISE
        curvature = larger(curvature, magnitude(gradient) * (1.0 / _LONGEST_STEP))
        mix_curvature = max(mix_curvature, abs(mix_gradient) * (1.0 / _LONGEST_STEP))
    update_mix(model.mix, scratch.scores, mix_gradient * weight, mix_curvature * weight)
    spread = refine(
        model, scratch, example, size, LossTerms(gradient * weight, curvature * weight, evidence * weight)
    )
    update_covariance(model.dense, spread, mix_evidence * weight)
    return detect_drift(model.drift, target, gradient, mix_gradient, label)


@kernel(inline=True)
def _look_ahead(model: Model, index: Index, rows: Rows, next_row: int, row_after: int) -> None:
    fetch_slots(index, rows, row_after)
    for at in range(rows.bounds[next_row], rows.bounds[next_row + 1]):
        row = fetch_likely_row(index, rows.keys[at])
        if row >= 0:
            prefetch(model.dense_slots, row, 0)
            fetch_cell(model, row)
