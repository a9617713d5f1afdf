"""The rules by which labels meet their events, one record at a time. docs/guarantees.md has the table.

Nothing here depends on a score, so the join can plan a whole step before any learner runs.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from occfm.kernels.arrays import Floats, Ints
from occfm.kernels.jit import kernel
from occfm_worker.engine import id_index
from occfm_worker.engine.pending import BLIND, CLICKED, EARLY, OPEN, SETTLED, Entries
from occfm_worker.engine.statistics import Join

EXPLICIT, IMPLICIT, INLINE = range(3)
SHED, REPEATED = -1, -2
"""In place of an event's entry, when it has none."""
NO_DELAY = -(2**62)

PROGRESS = np.dtype(
    [
        ("events", np.int64),
        ("open_events", np.int64),
        ("clock_ms", np.int64),
        ("closed_ms", np.int64),
        ("last_event_ms", np.int64),
        ("last_label_ms", np.int64),
        ("unlabelled_flow_ms", np.int64),
        ("offered", np.float64),
        ("gap_sum_ms", np.float64),
        ("gap_square_sum", np.float64),
    ]
)
"""`unlabelled_flow_ms` is how long events have flowed since the last label. `offered` counts what asked
for a place in about the last window. The sums are over recent gaps between labels."""

CURSOR = np.dtype([(name, np.int64) for name in ("head", "tail", "first_serial", "turns", "examples")])

NEAR_THE_CAP = 0.8
_GAP_MEMORY = 0.99
USUAL_GAPS_IN_A_SILENCE = 15


class JoinRules(NamedTuple):
    mode: int
    window_ms: int
    idle_ms: int
    max_pending: int
    format_1: bool
    """Follow the rules of that journal format: a fixed silence limit, and the first label always stands."""


class Arrivals(NamedTuple):
    id_hash: Ints
    time_ms: Ints
    merge_ms: Ints
    label: Floats
    weight: Floats


class JoinState(NamedTuple):
    """The join's state, and the plan that it writes."""

    entries: Entries
    index_: Ints
    counts: Ints
    places: Ints
    """For each event, its entry."""
    turns: Ints
    """An event's position, to score it; or the count of events plus a position in `examples`, to learn."""
    examples: Ints
    """Entries whose outcome is known."""


Record = Any
"""One element of a structured array, which numba passes by reference."""


@kernel
def run_join(
    join: JoinState,
    rules: JoinRules,
    progress: NDArray[Any],
    cursor: NDArray[Any],
    events: Arrivals,
    labels: Arrivals,
    labels_until_ms: int,
    quiet_until_ms: int,
) -> None:
    now, at = progress[0], cursor[0]
    event = label = len(events.id_hash) * 0  # A literal would make numba compile each callee twice.
    event_count, label_count = len(events.id_hash), len(labels.id_hash)
    while event < event_count or label < label_count:
        is_event = label == label_count or (
            event < event_count and events.merge_ms[event] <= labels.merge_ms[label]
        )
        merge_ms = events.merge_ms[event] if is_event else labels.merge_ms[label]
        _advance(now, rules, merge_ms)
        # Not the clock: when labels lag, it is ahead of labels that this step has still to see.
        _close_windows(join, rules, now, at, min(merge_ms, labels_until_ms))
        if is_event:
            id_index.fetch(join.index_, events.id_hash, event)
            _on_event(join, rules, now, at, events, event)
            event += 1
        else:
            id_index.fetch(join.index_, labels.id_hash, label)
            _on_label(join, rules, now, at, labels, label)
            label += 1
    _close_windows(join, rules, now, at, min(max(now.clock_ms, quiet_until_ms), labels_until_ms))


@kernel
def silence_limit_ms(now: Record, idle_ms: int) -> int:
    """The longest gap between labels that may be chance: `idle_ms`, or more where labels are rare.

    Σg² / Σg is the length of the gap in which a random moment lies. Unlike the mean gap, it does not shrink
    when labels come in bursts.
    """
    usual_ms = now.gap_square_sum / max(now.gap_sum_ms, 1.0)
    return max(idle_ms, int(USUAL_GAPS_IN_A_SILENCE * usual_ms))


@kernel
def _limit_ms(now: Record, rules: JoinRules) -> int:
    return rules.idle_ms if rules.format_1 else silence_limit_ms(now, rules.idle_ms)


@kernel
def is_outage(gap_ms: int, flow_ms: int, idle_ms: int) -> bool:
    """Whether a gap between labels is too long, and events flowed for enough of it that labels were due."""
    return gap_ms > idle_ms and 2 * flow_ms > idle_ms


@kernel
def _advance(now: Record, rules: JoinRules, merge_ms: int) -> None:
    if now.clock_ms == 0:
        now.last_event_ms = now.last_label_ms = merge_ms
    if merge_ms > now.clock_ms:
        now.offered *= math.exp((now.clock_ms - merge_ms) / max(rules.window_ms, 1))
        now.clock_ms = merge_ms


@kernel
def _close_windows(join: JoinState, rules: JoinRules, now: Record, at: Record, until_ms: int) -> None:
    now.closed_ms = max(now.closed_ms, until_ms)
    while at.head < at.tail:
        entry = join.entries[at.head]
        deadline_ms = entry.time_ms + rules.window_ms
        if deadline_ms >= until_ms:
            return
        if rules.mode == IMPLICIT and entry.kind <= CLICKED and deadline_ms > now.last_label_ms:
            # The window ends inside a gap between labels. Wait until the gap shows whether it is an outage.
            limit_ms = _limit_ms(now, rules)
            if until_ms - now.last_label_ms <= limit_ms:
                return
            if is_outage(until_ms - now.last_label_ms, now.unlabelled_flow_ms, limit_ms):
                entry.kind = BLIND
        if entry.kind == EARLY:
            join.counts[Join.UNMATCHED_LABEL.value] += 1
        elif entry.kind == BLIND:
            join.counts[Join.SILENCED.value] += 1
            now.open_events -= 1
        elif entry.kind != SETTLED and rules.mode == IMPLICIT:
            join.counts[Join.MATCHED.value if entry.kind == CLICKED else Join.NEGATIVE.value] += 1
            _settle(join, now, at, at.head)
        elif entry.kind == OPEN:
            join.counts[Join.EXPIRED.value] += 1
            now.open_events -= 1
        id_index.remove(join.index_, entry.id_hash, at.first_serial + at.head)
        at.head += 1


@kernel
def _on_event(
    join: JoinState, rules: JoinRules, now: Record, at: Record, events: Arrivals, event: int
) -> None:
    id_hash, time_ms, merge_ms = events.id_hash[event], events.time_ms[event], events.merge_ms[event]
    join.turns[at.turns] = event
    at.turns += 1
    now.events += 1
    if merge_ms > now.last_event_ms:
        # A pause in all traffic is no outage of the labels, so a long gap counts only in part.
        now.unlabelled_flow_ms += min(merge_ms - now.last_event_ms, rules.idle_ms // 8 + 1)
        now.last_event_ms = merge_ms

    serial = id_index.find(join.index_, id_hash)
    join.places[event] = SHED
    if serial != id_index.ABSENT and join.entries[serial - at.first_serial].kind != EARLY:
        join.counts[Join.DUPLICATE_EVENT.value] += 1
        join.places[event] = REPEATED
        return
    if rules.mode == IMPLICIT and time_ms + rules.window_ms < now.closed_ms:
        join.counts[Join.LATE_EVENT.value] += 1
        return
    now.offered += 1
    # An event whose label already waits gets no favour: in implicit mode that would oversample positives.
    if not _admits(rules, now, at, id_hash):
        if rules.mode != INLINE:
            join.counts[Join.SHED_EVENT.value] += 1
        return
    place = join.places[event] = _enqueue(join, at, id_hash, time_ms, events.weight[event])
    join.entries[place].number = now.events - 1
    if rules.mode == INLINE:
        join.entries[place].kind = SETTLED
        return
    now.open_events += 1
    if serial != id_index.ABSENT:
        early = join.entries[serial - at.first_serial]
        early.kind = SETTLED
        _attach(join, rules, now, at, place, early.time_ms, early.label, early.weight)


@kernel
def _on_label(
    join: JoinState, rules: JoinRules, now: Record, at: Record, labels: Arrivals, label: int
) -> None:
    id_hash, time_ms = labels.id_hash[label], labels.time_ms[label]
    _end_gap(join, rules, now, at, labels.merge_ms[label])
    serial = id_index.find(join.index_, id_hash)
    if serial == id_index.ABSENT:
        if _admits(rules, now, at, id_hash):
            now.offered += 1
            entry = join.entries[_enqueue(join, at, id_hash, time_ms, labels.weight[label])]
            entry.kind = EARLY
            entry.label = labels.label[label]
            join.counts[Join.EARLY_LABEL.value] += 1
        else:
            join.counts[Join.SHED_LABEL.value] += 1
        return
    place = serial - at.first_serial
    entry = join.entries[place]
    wins = rules.mode == IMPLICIT and not rules.format_1 and entry.label <= 0 < labels.label[label]
    if entry.kind == OPEN or (wins and entry.kind == CLICKED):
        _attach(join, rules, now, at, place, time_ms, labels.label[label], labels.weight[label])
    elif wins and entry.kind == EARLY:
        entry.label, entry.weight = labels.label[label], labels.weight[label]
    elif entry.kind != BLIND:
        join.counts[Join.DUPLICATE_LABEL.value] += 1


@kernel
def _end_gap(join: JoinState, rules: JoinRules, now: Record, at: Record, merge_ms: int) -> None:
    """A label ends the gap since the last one. If that was an outage, distrust the windows over it."""
    gap_ms, limit_ms = merge_ms - now.last_label_ms, _limit_ms(now, rules)
    if rules.mode == IMPLICIT and is_outage(gap_ms, now.unlabelled_flow_ms, limit_ms):
        for place in range(at.head, at.tail):
            entry = join.entries[place]
            if entry.kind <= CLICKED and now.last_label_ms - rules.window_ms < entry.time_ms < merge_ms:
                entry.kind = BLIND
    # An outage counts only in part: the next one must show too, and a lasting fall in the rate must not.
    flow_ms = float(min(gap_ms, now.unlabelled_flow_ms, limit_ms))
    if flow_ms > 0:
        now.gap_sum_ms = _GAP_MEMORY * now.gap_sum_ms + flow_ms
        now.gap_square_sum = _GAP_MEMORY * now.gap_square_sum + flow_ms**2
    now.last_label_ms = max(now.last_label_ms, merge_ms)
    now.unlabelled_flow_ms = min(now.unlabelled_flow_ms, max(0, now.last_event_ms - now.last_label_ms))


@kernel
def _attach(
    join: JoinState,
    rules: JoinRules,
    now: Record,
    at: Record,
    place: int,
    time_ms: int,
    label: float,
    weight: float,
) -> None:
    entry = join.entries[place]
    if time_ms - entry.time_ms > rules.window_ms:
        join.counts[Join.LATE_LABEL.value] += 1
        return
    entry.label, entry.label_weight = label, weight
    entry.delay_ms = time_ms - entry.time_ms
    if rules.mode == IMPLICIT:
        entry.kind = CLICKED
    else:
        join.counts[Join.MATCHED.value] += 1
        _settle(join, now, at, place)


@kernel
def _settle(join: JoinState, now: Record, at: Record, place: int) -> None:
    entry = join.entries[place]
    entry.kind = SETTLED
    entry.weight *= entry.label_weight
    now.open_events -= 1
    join.turns[at.turns] = len(join.places) + at.examples
    join.examples[at.examples] = place
    at.turns += 1
    at.examples += 1


@kernel
def _admits(rules: JoinRules, now: Record, at: Record, id_hash: int) -> bool:
    """Sample by id at the rate that keeps the queue near 80% of the cap, and taper to nothing at the cap."""
    steady = NEAR_THE_CAP * rules.max_pending / max(now.offered, 1.0)
    taper = (1 - (at.tail - at.head) / rules.max_pending) / (1 - NEAR_THE_CAP)
    return bool((np.uint64(id_hash) >> np.uint64(11)) * 2.0**-53 < min(steady, taper))


@kernel
def _enqueue(join: JoinState, at: Record, id_hash: int, time_ms: int, weight: float) -> int:
    place: int = at.tail
    entry = join.entries[place]
    entry.id_hash, entry.time_ms, entry.weight = id_hash, time_ms, weight
    entry.label_weight = 1.0
    entry.kind, entry.label, entry.delay_ms, entry.number = OPEN, 0.0, NO_DELAY, 0
    id_index.put(join.index_, id_hash, at.first_serial + place)
    at.tail += 1
    return place
