"""The guard's watch on labels and losses, which it judges against the predictions that were made for them."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from occfm.kernels.arrays import Floats, Ints
from occfm.kernels.jit import kernel
from occfm.solvers.losses import probabilities
from occfm_worker.engine.monitors.foresight import FORESIGHT, add_outcome, close_foresight
from occfm_worker.engine.monitors.inversion import INVERSION, add_pair, close_inversion
from occfm_worker.engine.monitors.jumps import (
    BLOCK,
    FALLS,
    NEVER,
    RISES,
    SIGNAL,
    Alarm,
    add_value,
    alarm_of,
    clear_alarms,
    close_block,
    learn_jump,
    start_afresh,
)
from occfm_worker.engine.records import BASELINE, MODEL, Examples

# Outcomes are watched in blocks of three sizes. The longer ones see rare positives stop.
_BLOCKS = (BLOCK, 16 * BLOCK, 256 * BLOCK)
_LABEL, _MODEL_LOSS, _BASELINE_LOSS = range(3)
"""The signals. The baseline is slower than the model to learn a bug, and so to hide it."""
_OWN, _LATEST = range(2)
"""What a label is judged against: the prediction for its own event, and those for the latest events.

Positives often come sooner than negatives, so after a launch the new positives arrive among old negatives,
and only the latest predictions account for them."""
_DIRECTIONS = (FALLS, RISES)
_SIGNS = (-1.0, 1.0)

_LATEST_EVENTS = 16
_MOST_SURPRISE = 7.0
"""A log-likelihood ratio, for the shortest blocks. Longer ones give chance more tries, and get more."""
_MOST_FORESEEN_ODDS = 10.0
"""No change of the odds by a larger factor is excused. A model can follow one so fast that it seems to have
foreseen it."""
_LARGEST_VALUE = 1e100

_STREAM = np.dtype([("latest_mean", "f8"), ("only_positives", "i8")])
"""The mean prediction for the latest events, and 1 until the first negative has come."""


class Arrays(NamedTuple):
    """The state of an `OutcomeWatch`. Checkpoints store each one's bytes under its name here."""

    outcomes: NDArray[Any]
    """Shape (block sizes, signals), of `SIGNAL`."""
    foresight: NDArray[Any]
    """Shape (block sizes, `_OWN` and `_LATEST`, directions), of `FORESIGHT`."""
    inversion: NDArray[Any]
    stream: NDArray[Any]


class Rules(NamedTuple):
    """How the outcomes of a step are to be judged."""

    classification: bool
    format_2: bool
    """The step was journaled by format 2, where every jump was an alarm, and nothing else was."""


class Scored(NamedTuple):
    """The model's scores for a step's events, and how its examples fall between those."""

    scores: Floats
    """Shape (events,)."""
    events_before: Ints
    """Shape (examples,): how many of the events had been scored when each outcome became known."""


class OutcomeWatch:
    """Raises alarms for jumps of the labels or the loss that the model did not foresee, and for inversion."""

    def __init__(self, classification: bool) -> None:
        self._classification = classification
        self.arrays = Arrays(
            np.zeros((len(_BLOCKS), 3), SIGNAL),
            np.zeros((len(_BLOCKS), 2, len(_DIRECTIONS)), FORESIGHT),
            np.zeros(1, INVERSION),
            np.zeros(1, _STREAM),
        )
        self.arrays.stream["only_positives"] = classification

    @property
    def tripped(self) -> bool:
        return bool(self.arrays.outcomes["alarm_at"].any() or self.arrays.inversion["alarm_at"].any())

    def see(
        self, scored: Scored, examples: Examples, losses: Floats, first_number: int, rules: Rules
    ) -> None:
        """Watch a step's examples, the first of which has this number.

        `losses` has the shape (examples, 2): the model's and the baseline's.
        """
        own = self._predictions(examples.scores[:, MODEL])
        latest = np.empty(len(own))
        of_events = self._predictions(scored.scores)
        _fill_latest(self.arrays.stream, of_events, scored.events_before, latest)
        values = np.fmin(np.column_stack([examples.label, losses]), _LARGEST_VALUE)
        predictions = np.column_stack([own, latest])
        _see_examples(
            self.arrays, rules, values, predictions, _finite(examples.scores[:, BASELINE]), first_number
        )

    def alarms(self) -> Iterator[tuple[str, Alarm]]:
        """Each alarm, after the name of what it is about."""
        label = "the rate of positives" if self._classification else "the mean label"
        for scale, column in np.argwhere(self.arrays.outcomes["alarm_at"]).tolist():
            signal = self.arrays.outcomes[scale, column]
            subject = label if column == _LABEL else "the loss"
            cause = f"{subject} went from {signal['before']:.3g} to {signal['after']:.3g}"
            yield subject, alarm_of(signal, cause, "examples", _BLOCKS[scale])
        inversion = self.arrays.inversion[0]
        if inversion["alarm_at"]:
            cause = (
                "the labels may be inverted: their correlation with the predictions was "
                f"{inversion['before']:.2f}, and is negative"
            )
            # The block in which the labels turned may still have looked sound.
            yield "inversion", Alarm(cause, "examples", int(inversion["good_until"]) - BLOCK)

    def acknowledge(self) -> None:
        """Clear the alarms. What has happened so far is known, so the blocks that hold it do not count."""
        clear_alarms(self.arrays.outcomes)
        for name in ("predicted", "run", "highest_run", "carried_run", "surprises"):
            self.arrays.foresight[name] = 0
        inversion = self.arrays.inversion
        inversion[inversion["alarm_at"] != 0] = 0

    def expect_other_losses(self) -> None:
        """Learn anew what losses are usual, since the model has been changed on purpose."""
        start_afresh(self.arrays.outcomes[:, _MODEL_LOSS:])

    def _predictions(self, scores: Floats) -> Floats:
        return _finite(probabilities(scores) if self._classification else scores)


def _finite(values: Floats) -> Floats:
    """A learner may diverge, and what is stored must stay finite."""
    return np.fmax(np.fmin(values, _LARGEST_VALUE), -_LARGEST_VALUE)


@kernel
def _fill_latest(streams: NDArray[Any], predictions: Floats, events_before: Ints, latest: Floats) -> None:
    """Give each example the mean prediction for the events that were scored just before its label came."""
    stream = streams[0]
    example = 0
    for event in range(len(predictions) + 1):
        while example < len(latest) and events_before[example] <= event:
            latest[example] = stream.latest_mean
            example += 1
        if event < len(predictions):
            stream.latest_mean += (predictions[event] - stream.latest_mean) / _LATEST_EVENTS


@kernel
def _see_examples(
    arrays: Arrays,
    rules: Rules,
    values: Floats,
    predictions: Floats,
    baseline_scores: Floats,
    first_number: int,
) -> None:
    """`values` has the shape (examples, signals), and `predictions` (examples, `_OWN` and `_LATEST`)."""
    signals = arrays.outcomes
    foresight = arrays.foresight
    stream = arrays.stream[0]
    inversion = arrays.inversion[0]
    for example in range(len(values)):
        label = values[example, _LABEL]
        # If negatives come later than positives, the first labels say nothing of what is usual.
        if stream.only_positives and label == 1.0 and not rules.format_2:
            continue
        stream.only_positives = 0
        for column in range(values.shape[1]):
            add_value(signals[0, column], values[example, column])
        for scale in range(len(_BLOCKS)):
            for source in (_OWN, _LATEST):
                add_outcome(foresight[scale, source, 0], _SIGNS[0], label, predictions[example, source])
                add_outcome(foresight[scale, source, 1], _SIGNS[1], label, predictions[example, source])
        add_pair(inversion, label, baseline_scores[example])
        seen = first_number + example + 1
        if seen % BLOCK == 0:
            _close_blocks(arrays, rules, seen)


@kernel
def _close_blocks(arrays: Arrays, rules: Rules, seen: int) -> None:
    """Add the shortest blocks, which are full, to the longer ones, and close each that is full."""
    signals = arrays.outcomes
    for scale in range(1, len(_BLOCKS)):
        for column in range(signals.shape[1]):
            longer = signals[scale, column]
            longer.count += signals[0, column].count
            longer.sum += signals[0, column].sum
            longer.square += signals[0, column].square
    for scale in range(len(_BLOCKS)):
        if seen % _BLOCKS[scale] == 0:
            _close_scale(signals[scale], arrays.foresight[scale], _BLOCKS[scale], rules, seen)
    close_inversion(arrays.inversion[0], not rules.format_2, seen)


@kernel
def _close_scale(signals: NDArray[Any], foresight: NDArray[Any], block: int, rules: Rules, seen: int) -> None:
    """Close the blocks of one size. `signals` and `foresight` are those of that size."""
    labels = signals[_LABEL]
    least_jumps = _least_jumps(labels, block, rules.classification)
    foreseen = _foreseen_directions(foresight, labels, block, rules.classification)
    if rules.format_2 or (rules.classification and _is_drastic(labels)):
        foreseen = NEVER

    jump = close_block(labels, least_jumps[0], least_jumps[1], (FALLS | RISES) & ~foreseen, seen)
    if jump and not rules.format_2:
        learn_jump(labels, jump)
    for column in (_MODEL_LOSS, _BASELINE_LOSS):
        loss = signals[column]
        # Other labels bring another loss, so it is no fault while the model foresees them.
        close_block(loss, 0.25 * loss.level, 0.25 * loss.level, NEVER if foreseen else RISES, seen)
        if jump and foreseen:
            loss.level = loss.held[0] = loss.held[1]
    _set_tolerances(foresight, labels, block, rules.classification)


@kernel(inline=True)
def _is_drastic(labels: Any) -> bool:
    """Whether the odds of a positive in the block that is filling are far from the usual ones."""
    rate = labels.sum / labels.count
    now = rate * (1.0 - labels.level)
    usual = labels.level * (1.0 - rate)
    return bool(max(now, usual) > _MOST_FORESEEN_ODDS * min(now, usual))


@kernel(inline=True)
def _least_jumps(labels: Any, block: int, classification: bool) -> tuple[float, float]:
    """The least fall and rise that count: the odds halve or double, or half a standard deviation."""
    level = labels.level
    if classification:
        return level - level / (2.0 - level), 2.0 * level / (1.0 + level) - level
    half_a_deviation = 0.5 * math.sqrt(labels.noise * block)
    return half_a_deviation, half_a_deviation


@kernel(inline=True)
def _foreseen_directions(foresight: NDArray[Any], labels: Any, block: int, classification: bool) -> int:
    """Close the blocks of `foresight`. Returns the flags of the directions that the model has foreseen."""
    foreseen = NEVER
    most_log_ratio = _MOST_SURPRISE + math.log(block / BLOCK)
    least_jumps = _least_jumps(labels, block, classification)
    for direction in range(len(_DIRECTIONS)):
        sign = _SIGNS[direction]
        least_jump = least_jumps[direction]
        # Chance errors are those of the labels after the jump: more positives bring larger ones.
        new_level = labels.level + sign * least_jump
        variance = new_level * (1.0 - new_level) if classification else labels.noise * block
        most_surprise = most_log_ratio * variance / least_jump if least_jump > 0.0 else 0.0
        for source in (_OWN, _LATEST):
            if close_foresight(foresight[source, direction], sign, labels, least_jump, most_surprise):
                foreseen |= _DIRECTIONS[direction]
    return foreseen


@kernel(inline=True)
def _set_tolerances(foresight: NDArray[Any], labels: Any, block: int, classification: bool) -> None:
    """For the next block, errors of half a least jump are tolerated."""
    least_jumps = _least_jumps(labels, block, classification)
    for direction in range(len(_DIRECTIONS)):
        for source in (_OWN, _LATEST):
            foresight[source, direction].level = labels.level
            foresight[source, direction].tolerance = 0.5 * least_jumps[direction]
