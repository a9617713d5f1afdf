"""The rules by which labels meet their events, one record at a time. docs/guarantees.md has the table.

Nothing here depends on a score, so the join can plan a whole step before any learner runs.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from occfm.kernels.arrays import Floats, Ints, Record
from occfm.kernels.jit import kernel
from occfm_worker.engine import id_index
from occfm_worker.engine.delays import ENDS, STAGES, note_positive
from occfm_worker.engine.pending import (
    AS_NEGATIVE,
    AS_POSITIVE,
    BLIND,
    CLICKED,
    EARLY,
    OPEN,
    SETTLED,
    UNTAUGHT,
    Entries,
)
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

CURSOR = np.dtype([(name, np.int64) for name in ("head", "tail", "first_serial", "turns", "lessons")])

LESSON = np.dtype(
    [
        ("place", "i8"),
        ("label", "f8"),
        ("weight", "f8"),
        ("unseen", "f8"),
        ("before", "i1"),
        ("is_final", "?"),
    ]
)
"""A turn on a waiting event, which had been taught as `before`. The final one goes with its outcome."""

NEAR_THE_CAP = 0.8
_GAP_MEMORY = 0.99
USUAL_GAPS_IN_A_SILENCE = 15


class JoinRules(NamedTuple):
    mode: int
    window_ms: int
    idle_ms: int
    max_pending: int
    learns_early: bool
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
    delays: Record
    stage_heads: Ints
    """For each stage, a serial number before which all entries have passed it. It only saves searching."""
    places: Ints
    """For each event, its entry."""
    turns: Ints
    """An event's position, to score it; or the count of events plus a position in `lessons`, to learn."""
    lessons: NDArray[Any]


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
        if rules.learns_early:
            _teach_early(join, rules, now, at, min(merge_ms, labels_until_ms))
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
    """The longest gap between labels that may be chance: `idle_ms`, or more where labels are rare."""
    return max(idle_ms, int(USUAL_GAPS_IN_A_SILENCE * _usual_gap_ms(now)))


@kernel(inline=True)
def _usual_gap_ms(now: Record) -> float:
    """Σg² / Σg: the gap in which a random moment lies. Unlike the mean, bursts of labels do not shrink it."""
    return float(now.gap_square_sum / max(now.gap_sum_ms, 1.0))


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
            if rules.learns_early:
                _pass_stages(join.delays, entry, STAGES)
            _settle(join, now, at, at.head)
        elif entry.kind == OPEN:
            join.counts[Join.EXPIRED.value] += 1
            now.open_events -= 1
        id_index.remove(join.index_, entry.id_hash, at.first_serial + at.head)
        at.head += 1


@kernel(internal=True)
def _teach_early(join: JoinState, rules: JoinRules, now: Record, at: Record, until_ms: int) -> None:
    """Bring each open event to the end of the last stage that it has lived through, the oldest first.

    A positive is taught at the end of the stage that it came in. Each event also draws a delay from the
    positives' distribution, and is taught as a negative if it is open at that age. So both classes are
    equally late, and come mixed as their events did. docs/slow-conversions.md has the argument.
    """
    # A longer gap may be an outage, whose open events must not pass for negatives.
    until_ms = min(until_ms, now.last_label_ms + int(_usual_gap_ms(now)))
    if not join.delays.is_known:
        join.delays.events_before_known = now.events + 1
    place = at.head
    for stage in range(STAGES - 2, -1, -1):
        place = max(place, join.stage_heads[stage] - at.first_serial)
        while place < at.tail:
            entry = join.entries[place]
            if entry.stages <= stage:
                if until_ms - entry.time_ms <= ENDS[stage] * rules.window_ms:
                    break
                _teach_at(join, at, place, stage)
            place += 1
        join.stage_heads[stage] = at.first_serial + place


@kernel(inline=True)
def _teach_at(join: JoinState, at: Record, place: int, stage: int) -> None:
    entry, delays = join.entries[place], join.delays
    if _pass_stages(delays, entry, stage + 1):
        _add_lesson(join, at, place, entry.label, entry.weight * entry.label_weight, 0.0)
    elif entry.kind <= CLICKED and entry.taught == UNTAUGHT and _draw(entry.id_hash) < delays.arrived[stage]:
        # A learner's odds count each positive by its label's weight, and the share still to come must not.
        unseen = (1.0 - delays.arrived[stage]) / max(delays.mean_label_weight, 1e-6)
        weight = entry.weight if entry.label > 0 else entry.weight * entry.label_weight
        _add_lesson(join, at, place, 0.0, weight, unseen)


@kernel(internal=True)
def _pass_stages(delays: Record, entry: Record, stages: int) -> bool:
    """Count an entry in the delays up to so many stages, and say whether a positive is new among those."""
    passed, entry.stages = entry.stages, stages
    if entry.kind > CLICKED:
        return False
    for stage in range(passed, stages):
        delays.events[stage] += 1.0
    age_ms = int(ENDS[stages - 1] * delays.window_ms)
    if entry.label <= 0 or entry.delay_ms > age_ms or entry.taught == AS_POSITIVE:
        return False
    note_positive(delays, entry.delay_ms, entry.label * entry.label_weight, entry.time_ms + age_ms)
    return True


@kernel(inline=True)
def _draw(id_hash: int) -> float:
    """In [0, 1). The odd factor decouples it from the draws that admit events and sample negatives."""
    return float((np.uint64(id_hash) * np.uint64(0xD1342543DE82EF95) >> np.uint64(11)) * 2.0**-53)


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
    is_news = entry.taught == UNTAUGHT or (entry.taught == AS_NEGATIVE and entry.label > 0)
    _add_lesson(join, at, place, entry.label, entry.weight if is_news else 0.0, 0.0)


@kernel(internal=True)
def _add_lesson(join: JoinState, at: Record, place: int, label: float, weight: float, unseen: float) -> None:
    entry, lesson = join.entries[place], join.lessons[at.lessons]
    lesson.place, lesson.label, lesson.weight, lesson.unseen = place, label, weight, unseen
    lesson.before, lesson.is_final = entry.taught, entry.kind == SETTLED
    entry.taught = AS_POSITIVE if label > 0 else AS_NEGATIVE
    join.turns[at.turns] = len(join.places) + at.lessons
    at.turns += 1
    at.lessons += 1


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
    entry.label_weight, entry.stages, entry.taught = 1.0, 0, UNTAUGHT
    entry.kind, entry.label, entry.delay_ms, entry.number = OPEN, 0.0, NO_DELAY, 0
    id_index.put(join.index_, id_hash, at.first_serial + place)
    at.tail += 1
    return place
