"""Finds records that are stamped ahead of their partition, before they can move time for all.

A partition's time is the running maximum of its records' times, so one stamp that is ahead would close every
window up to it. When a record jumps ahead by more than a tolerance, its *neighbours*, the records after it,
therefore vote. If they go on from where time was, its clock is wrong, and it is *retimed* to theirs. If they
follow the jump, time did pass.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np

from occfm.kernels.arrays import Floats, Ints
from occfm.kernels.jit import kernel
from occfm_worker.engine.records import FOREVER, Events, Labels, Predictions, StepInput
from occfm_worker.formats.journal import Span, Spans
from occfm_worker.settings.engine import LabelSettings
from occfm_worker.settings.section import millis

R = TypeVar("R", Events, Labels)

_MOST_NEIGHBOURS = 4000
_MOST_NEIGHBOURS_IN_STEPS = 0.1
"""Wide records have fewer neighbours, since all of those are in memory while a record waits for them."""
_FEWEST_TO_CONFIRM = 30
_NEAR_VOTES = 3
_VOTES_TO_RETIME = 4
"""A neighbour that goes straight on from the partition's time outvotes three that follow the jump. So a wrong
clock may have most of the records, and it still takes two neighbours: one alone may merely be late."""


class TimeLimits(NamedTuple):
    """What decides whether a jump in time is believed."""

    tolerance_ms: int
    """A jump of up to this much always is."""
    now_ms: int
    """No record can be from later than this."""
    trusted_ms: int
    """A jump up to here is accepted without waiting for more neighbours."""


def tolerance_ms(settings: LabelSettings) -> int:
    """The largest jump that is never questioned. A wrong clock can close a window this much too soon."""
    return max(1000, millis(settings.least_window) // 50)


def correct_times(times_ms: Ints, step_fractions: Floats, reached_ms: int, limits: TimeLimits) -> int:
    """Correct, in place, the times of a partition's next records. Its time so far is `reached_ms`.

    `step_fractions` has the fraction of a step that each record fills. Returns how many records are settled:
    the next one has to wait for more neighbours. Which neighbours a record has depends on the log alone, so a
    backtest's result does not vary with its fetches.
    """
    earliest_from_ms = np.minimum.accumulate(times_ms[::-1])[::-1].copy()
    return _correct(times_ms, _neighbour_stops(step_fractions), earliest_from_ms, reached_ms, limits)


def _neighbour_stops(step_fractions: Floats) -> Ints:
    """For each record, the position after its last neighbour. It may lie beyond those that have come."""
    scale = 2**32  # Whole numbers add up alike from any start, and floats do not.
    filled = np.cumsum(np.ceil(step_fractions * scale).astype(np.int64))
    by_size = np.searchsorted(filled, filled + int(_MOST_NEIGHBOURS_IN_STEPS * scale)) + 1
    by_count = np.arange(len(step_fractions)) + 1 + _MOST_NEIGHBOURS
    return np.minimum(by_size, by_count)


@kernel
def fill_if_steady(
    merge_ms: Ints, settled_ms: Ints, times_ms: Ints, reached_ms: int, tolerance_ms: int
) -> bool:
    """Fill in the merge times of `times_ms`, unless one jumps ahead. The first few are `settled_ms`."""
    for at in range(len(times_ms)):
        if at < len(settled_ms):
            merge_ms[at] = settled_ms[at]
            continue
        if times_ms[at] - reached_ms > tolerance_ms:
            return False
        reached_ms = max(reached_ms, times_ms[at])
        merge_ms[at] = reached_ms
    return True


@kernel
def _correct(
    times_ms: Ints, neighbour_stops: Ints, earliest_from_ms: Ints, reached_ms: int, limits: TimeLimits
) -> int:
    """No record from i on is before `earliest_from_ms[i]`, which spares a vote where none could object."""
    for at in range(len(times_ms)):
        time_ms = times_ms[at]
        latest_possible_ms = max(reached_ms, limits.now_ms)
        if time_ms > latest_possible_ms + limits.tolerance_ms:
            time_ms = latest_possible_ms
        if time_ms > reached_ms + limits.tolerance_ms:
            voted_ms = time_ms
            if earliest_from_ms[at] < time_ms - limits.tolerance_ms:
                neighbours_ms = times_ms[at + 1 : neighbour_stops[at]]
                voted_ms = _vote(neighbours_ms, time_ms, reached_ms, limits.tolerance_ms)
            lacks_neighbours = neighbour_stops[at] > len(times_ms)
            if voted_ms == time_ms and lacks_neighbours and time_ms > limits.trusted_ms:
                return at
            time_ms = voted_ms
        times_ms[at] = time_ms
        reached_ms = max(reached_ms, time_ms)
    return len(times_ms)


@kernel
def _vote(neighbours_ms: Ints, jump_ms: int, reached_ms: int, tolerance_ms: int) -> int:
    """The time for a record that jumps: its own, or, if enough stay behind, that of the first to do so."""
    votes = 0
    first_behind_ms = jump_ms
    for time_ms in neighbours_ms:
        if time_ms >= jump_ms - tolerance_ms:
            votes -= 1
        elif time_ms >= reached_ms - tolerance_ms:  # An older one is late either way, and says nothing.
            is_near = time_ms - reached_ms < jump_ms - time_ms
            votes += _NEAR_VOTES if is_near else 1
            if first_behind_ms == jump_ms:
                first_behind_ms = time_ms
            if votes >= _VOTES_TO_RETIME:
                return first_behind_ms
    return jump_ms


def confirmed_ms(merge_ms: Ints, reached_ms: int, limits: TimeLimits) -> int:
    """How far newly settled records take a partition, leaving out a jump among the very last of its log."""
    if limits.trusted_ms < FOREVER:
        return int(merge_ms[-1])
    last_ms = np.concatenate([[reached_ms], merge_ms])[-_FEWEST_TO_CONFIRM - 1 :]
    jumps = np.flatnonzero(np.diff(last_ms) > limits.tolerance_ms)
    if not len(jumps):
        return int(last_ms[-1])
    # Where jumps are the rule, all but the last have been confirmed by the next.
    before_last_jump_ms = int(last_ms[jumps[-1]])
    return before_last_jump_ms or int(last_ms[-1])  # A partition's first record jumps from zero.


def retimed(inputs: StepInput, spans: Spans) -> StepInput:
    """The records of a step, with the times that the engine is to use."""
    return inputs._replace(
        events=_retimed(inputs.events, spans["features"]),
        labels=_retimed(inputs.labels, spans.get("labels", {})),
    )


def _retimed(partitions: dict[int, R], spans: Mapping[int, Span]) -> dict[int, R]:
    corrected = dict(partitions)
    for number, records in partitions.items():
        span = spans.get(number)
        # After an accepted gap the records may not be those that were corrected.
        if span and span.retimed and len(records) == span.accepted:
            positions, corrected_ms = np.array(span.retimed).T
            times_ms = records.time_ms.copy()
            times_ms[positions] = corrected_ms
            corrected[number] = replace(records, time_ms=times_ms)
    return corrected


def as_stamped(predictions: Predictions, events: Mapping[int, Events], spans: Spans) -> Predictions:
    """The predictions with the times that their events came with, in place of the corrected ones."""
    stamps_ms: dict[tuple[bytes, int], int] = {}  # By id and corrected time.
    for number, span in spans["features"].items():
        if span.retimed and len(events.get(number, ())) == span.accepted:
            ids = events[number].ids.tolist()
            for position, corrected_ms in span.retimed:
                stamps_ms[ids[position], corrected_ms] = events[number].time_ms[position]
    if not stamps_ms:
        return predictions
    predicted = zip(predictions.ids.tolist(), predictions.time_ms.tolist(), strict=True)
    times_ms = [stamps_ms.get((event_id, time_ms), time_ms) for event_id, time_ms in predicted]
    return replace(predictions, time_ms=np.array(times_ms, np.int64))
