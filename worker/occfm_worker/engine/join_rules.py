"""The rules by which labels meet their events, one record at a time. docs/guarantees.md has the table.

Nothing here depends on a score, so the join can plan a whole step before any learner runs.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from occfm.kernels.arrays import Floats, Ints, Record
from occfm.kernels.jit import kernel
from occfm_worker.engine.delays import ENDS, STAGES, note_positive
from occfm_worker.engine.entries import (
    ABSENT,
    AS_NEGATIVE,
    AS_POSITIVE,
    BLIND,
    CLICKED,
    EARLY,
    NO_DELAY,
    OPEN,
    SETTLED,
    UNTAUGHT,
    Table,
    dequeue,
    drop_answer,
    enqueue,
    fetch,
    find,
    set_answer,
    slot_of,
)
from occfm_worker.engine.statistics import Join

EXPLICIT, IMPLICIT, INLINE = range(3)
SHED, REPEATED = -1, -2
"""In place of an event's entry, when it has none."""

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

CURSOR = np.dtype(
    [(name, np.int64) for name in ("event", "label", "turns", "lessons", "closed", "changes", "outages")]
)
"""How far a step has got."""

LESSON = np.dtype(
    [
        *((name, "i8") for name in ("serial", "id_hash", "time_ms", "delay_ms")),
        *((name, "f8") for name in ("label", "label_weight", "weight", "unseen")),
        ("before", "i1"),
        ("is_final", "?"),
    ],
    align=True,
)
"""A turn on a waiting event, which had been taught as `before`. The final one goes with its outcome.
Both weights are still to be multiplied by the event's own."""

STOP, AFTER, BEFORE = range(3)
"""An outage's columns: it blinds the open events before a serial number whose times lie between two."""

_CLOSED_IN_A_LESSON = 20
"""So many windows that teach nothing close in about the time of one that does."""
NEAR_THE_CAP = 0.8
_GAP_MEMORY = 0.99
USUAL_GAPS_IN_A_SILENCE = 15


class JoinRules(NamedTuple):
    mode: int
    window_ms: int
    idle_ms: int
    max_pending: int
    max_lessons: int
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

    table: Table
    counts: Ints
    delays: Record
    stage_heads: Ints
    """For each stage, a serial number before which all entries have passed it."""
    outages: Ints
    serials: Ints
    """For each event, its entry."""
    changes: Ints
    """The entries that a record has changed."""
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
) -> bool:
    """False if it must be called again, with more room for turns and lessons."""
    now, at = progress[0], cursor[0]
    event_count, label_count = len(events.id_hash), len(labels.id_hash)
    while at.event < event_count or at.label < label_count:
        event, label = at.event, at.label
        is_event = label == label_count or (
            event < event_count and events.merge_ms[event] <= labels.merge_ms[label]
        )
        merge_ms = events.merge_ms[event] if is_event else labels.merge_ms[label]
        _advance(now, rules, merge_ms)
        # Not the clock: when labels lag, it is ahead of labels that this step has still to see.
        _close_windows(join, rules, now, at, min(merge_ms, labels_until_ms))
        if rules.learns_early:
            _teach_early(join, rules, now, at, min(merge_ms, labels_until_ms))
        if at.lessons == len(join.lessons):
            return False
        if is_event:
            fetch(join.table, events.id_hash, event)
            _on_event(join, rules, now, at, events, event)
            at.event += 1
        else:
            fetch(join.table, labels.id_hash, label)
            _on_label(join, rules, now, at, labels, label)
            at.label += 1
    _close_windows(join, rules, now, at, min(max(now.clock_ms, quiet_until_ms), labels_until_ms))
    return bool(at.lessons < len(join.lessons))


@kernel(inline=True)
def _is_spent(join: JoinState, rules: JoinRules, at: Record) -> bool:
    work = at.closed // _CLOSED_IN_A_LESSON + (at.lessons if rules.mode == IMPLICIT else 0)
    return bool(at.lessons == len(join.lessons) or work >= rules.max_lessons)


@kernel(inline=True)
def _kind_of(join: JoinState, at: Record, serial: int) -> int:
    """An outage is noted once, since marking each of its events would stop the shard for long."""
    entry = join.table.pool[slot_of(join.table, serial)]
    for outage in range(at.outages - 1 if entry.kind <= CLICKED else -1, -1, -1):
        if serial >= join.outages[outage, STOP]:
            break
        if join.outages[outage, AFTER] < entry.time_ms < join.outages[outage, BEFORE]:
            return BLIND
    return int(entry.kind)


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


@kernel(inline=True)
def _close_windows(join: JoinState, rules: JoinRules, now: Record, at: Record, until_ms: int) -> None:
    table, now.closed_ms = join.table, max(now.closed_ms, until_ms)
    while table.ends.head < table.ends.tail:
        deadline_ms = table.pool[slot_of(table, table.ends.head)].time_ms + rules.window_ms
        if deadline_ms >= until_ms or not _close_oldest(join, rules, now, at, deadline_ms, until_ms):
            return


@kernel
def _close_oldest(
    join: JoinState, rules: JoinRules, now: Record, at: Record, deadline_ms: int, until_ms: int
) -> bool:
    if _is_spent(join, rules, at):
        return False
    serial = join.table.ends.head
    kind = _kind_of(join, at, serial)
    if rules.mode == IMPLICIT and kind <= CLICKED and deadline_ms > now.last_label_ms:
        # The window ends inside a gap between labels. Wait until the gap shows whether it is an outage.
        limit_ms = _limit_ms(now, rules)
        if until_ms - now.last_label_ms <= limit_ms:
            return False
        if is_outage(until_ms - now.last_label_ms, now.unlabelled_flow_ms, limit_ms):
            kind = BLIND
    if kind == EARLY:
        join.counts[Join.UNMATCHED_LABEL.value] += 1
    elif kind == BLIND:
        join.counts[Join.SILENCED.value] += 1
        now.open_events -= 1
    elif kind != SETTLED and rules.mode == IMPLICIT:
        join.counts[Join.MATCHED.value if kind == CLICKED else Join.NEGATIVE.value] += 1
        if rules.learns_early:
            _pass_stages(join, at, serial, STAGES)
        _settle(join, now, at, serial)
    elif kind == OPEN:
        join.counts[Join.EXPIRED.value] += 1
        now.open_events -= 1
    dequeue(join.table)
    at.closed += 1
    return True


@kernel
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
    table = join.table
    serial, tail = table.ends.head, table.ends.tail
    for stage in range(STAGES - 2, -1, -1):
        serial = max(serial, join.stage_heads[stage])
        while serial < tail:
            entry = table.pool[slot_of(table, serial)]
            if entry.stages <= stage:
                if until_ms - entry.time_ms <= ENDS[stage] * rules.window_ms:
                    break
                if _is_spent(join, rules, at):
                    join.stage_heads[stage] = serial
                    return
                _teach_at(join, at, serial, stage)
            serial += 1
        join.stage_heads[stage] = serial


@kernel(inline=True)
def _teach_at(join: JoinState, at: Record, serial: int, stage: int) -> None:
    entry, delays = join.table.pool[slot_of(join.table, serial)], join.delays
    answer = join.table.answers[entry.answer]
    if _pass_stages(join, at, serial, stage + 1):
        _add_lesson(join, at, serial, answer.label, answer.weight, 0.0)
    elif (
        entry.taught == UNTAUGHT
        and _draw(entry.id_hash) < delays.arrived[stage]
        and _kind_of(join, at, serial) <= CLICKED
    ):
        # A learner's odds count each positive by its label's weight, and the share still to come must not.
        unseen = (1.0 - delays.arrived[stage]) / max(delays.mean_label_weight, 1e-6)
        _add_lesson(join, at, serial, 0.0, 1.0 if answer.label > 0 else answer.weight, unseen)


@kernel(inline=True)
def _pass_stages(join: JoinState, at: Record, serial: int, stages: int) -> bool:
    """Count an entry in the delays up to so many stages, and say whether a positive is new among those."""
    entry, delays = join.table.pool[slot_of(join.table, serial)], join.delays
    passed, entry.stages = entry.stages, stages
    if _kind_of(join, at, serial) > CLICKED:
        return False
    for stage in range(passed, stages):
        delays.events[stage] += 1.0
    age_ms, answer = int(ENDS[stages - 1] * delays.window_ms), join.table.answers[entry.answer]
    if answer.label <= 0 or answer.delay_ms > age_ms or entry.taught == AS_POSITIVE:
        return False
    note_positive(delays, answer.delay_ms, answer.label * answer.weight, entry.time_ms + age_ms)
    return True


@kernel(inline=True)
def _draw(id_hash: int) -> float:
    """In [0, 1). The odd factor decouples it from the draws that admit events and sample negatives."""
    return float((np.uint64(id_hash) * np.uint64(0xD1342543DE82EF95) >> np.uint64(11)) * 2.0**-53)


@kernel(inline=True)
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

    table, found = join.table, find(join.table, id_hash)
    join.serials[event] = SHED
    if found != ABSENT and table.pool[slot_of(table, found)].kind != EARLY:
        join.counts[Join.DUPLICATE_EVENT.value] += 1
        join.serials[event] = REPEATED
        return
    if rules.mode == IMPLICIT and time_ms + rules.window_ms < now.closed_ms:
        join.counts[Join.LATE_EVENT.value] += 1
        return
    now.offered += 1
    # An event whose label already waits gets no favour: in implicit mode that would oversample positives.
    if not _admits(rules, now, table.ends, id_hash):
        if rules.mode != INLINE:
            join.counts[Join.SHED_EVENT.value] += 1
        return
    serial = join.serials[event] = enqueue(table, id_hash, time_ms)
    if rules.mode == INLINE:
        table.pool[slot_of(table, serial)].kind = SETTLED
        return
    now.open_events += 1
    if found != ABSENT:
        early = table.pool[slot_of(table, found)]
        label, weight = table.answers[early.answer].label, table.answers[early.answer].weight
        early.kind = SETTLED
        drop_answer(table, early)
        _note_change(join, at, found)
        _attach(join, rules, now, at, serial, early.time_ms, label, weight)


@kernel(inline=True)
def _on_label(
    join: JoinState, rules: JoinRules, now: Record, at: Record, labels: Arrivals, place: int
) -> None:
    id_hash, time_ms = labels.id_hash[place], labels.time_ms[place]
    label, weight = labels.label[place], labels.weight[place]
    _end_gap(join, rules, now, at, labels.merge_ms[place])
    table, serial = join.table, find(join.table, id_hash)
    if serial == ABSENT:
        if _admits(rules, now, table.ends, id_hash):
            now.offered += 1
            entry = table.pool[slot_of(table, enqueue(table, id_hash, time_ms))]
            entry.kind = EARLY
            set_answer(table, entry, label, weight, NO_DELAY)
            join.counts[Join.EARLY_LABEL.value] += 1
        else:
            join.counts[Join.SHED_LABEL.value] += 1
        return
    entry, kind = table.pool[slot_of(table, serial)], _kind_of(join, at, serial)
    wins = rules.mode == IMPLICIT and not rules.format_1 and table.answers[entry.answer].label <= 0 < label
    if kind == OPEN or (wins and kind == CLICKED):
        _attach(join, rules, now, at, serial, time_ms, label, weight)
        _note_change(join, at, serial)
    elif wins and kind == EARLY:
        set_answer(table, entry, label, weight, NO_DELAY)
        _note_change(join, at, serial)
    elif kind != BLIND:
        join.counts[Join.DUPLICATE_LABEL.value] += 1


@kernel(inline=True)
def _note_change(join: JoinState, at: Record, serial: int) -> None:
    join.changes[at.changes] = serial
    at.changes += 1


@kernel(inline=True)
def _end_gap(join: JoinState, rules: JoinRules, now: Record, at: Record, merge_ms: int) -> None:
    """A label ends the gap since the last one. If that was an outage, distrust the windows over it."""
    gap_ms, limit_ms = merge_ms - now.last_label_ms, _limit_ms(now, rules)
    if rules.mode == IMPLICIT and is_outage(gap_ms, now.unlabelled_flow_ms, limit_ms):
        outage = join.outages[at.outages]
        outage[STOP], outage[BEFORE] = join.table.ends.tail, merge_ms
        outage[AFTER] = now.last_label_ms - rules.window_ms
        at.outages += 1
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
    serial: int,
    time_ms: int,
    label: float,
    weight: float,
) -> None:
    entry = join.table.pool[slot_of(join.table, serial)]
    if time_ms - entry.time_ms > rules.window_ms:
        join.counts[Join.LATE_LABEL.value] += 1
        return
    set_answer(join.table, entry, label, weight, time_ms - entry.time_ms)
    if rules.mode == IMPLICIT:
        entry.kind = CLICKED
    else:
        join.counts[Join.MATCHED.value] += 1
        _settle(join, now, at, serial)


@kernel(inline=True)
def _settle(join: JoinState, now: Record, at: Record, serial: int) -> None:
    entry = join.table.pool[slot_of(join.table, serial)]
    answer, entry.kind = join.table.answers[entry.answer], SETTLED
    now.open_events -= 1
    is_news = entry.taught == UNTAUGHT or (entry.taught == AS_NEGATIVE and answer.label > 0)
    _add_lesson(join, at, serial, answer.label, answer.weight if is_news else 0.0, 0.0)
    drop_answer(join.table, entry)


@kernel(inline=True)
def _add_lesson(join: JoinState, at: Record, serial: int, label: float, weight: float, unseen: float) -> None:
    entry, lesson = join.table.pool[slot_of(join.table, serial)], join.lessons[at.lessons]
    answer = join.table.answers[entry.answer]
    lesson.serial, lesson.id_hash, lesson.time_ms = serial, entry.id_hash, entry.time_ms
    lesson.label, lesson.weight, lesson.unseen = label, weight, unseen
    lesson.label_weight, lesson.delay_ms = answer.weight, answer.delay_ms
    lesson.before, lesson.is_final = entry.taught, entry.kind == SETTLED
    entry.taught = AS_POSITIVE if label > 0 else AS_NEGATIVE
    join.turns[at.turns] = len(join.serials) + at.lessons
    at.turns += 1
    at.lessons += 1


@kernel(inline=True)
def _admits(rules: JoinRules, now: Record, ends: Record, id_hash: int) -> bool:
    """Sample by id at the rate that keeps the queue near 80% of the cap, and taper to nothing at the cap."""
    steady = NEAR_THE_CAP * rules.max_pending / max(now.offered, 1.0)
    taper = (1 - (ends.tail - ends.head) / rules.max_pending) / (1 - NEAR_THE_CAP)
    return bool((np.uint64(id_hash) >> np.uint64(11)) * 2.0**-53 < min(steady, taper))
