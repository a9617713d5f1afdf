"""Takes a step's events and labels in merge order, and matches them by id."""

import math

import numpy as np

from occfm.kernels.arrays import Record, unsigned
from occfm.kernels.jit import kernel
from occfm_worker.engine.join.open_events.table import (
    ABSENT,
    AS_NEGATIVE,
    AS_POSITIVE,
    CENSORED,
    EARLY_LABEL,
    LABELLED,
    NO_DELAY,
    OPEN,
    SETTLED,
    drop_label,
    enqueue,
    entry_of,
    find,
    label_of,
    prefetch_ids,
    set_label,
)
from occfm_worker.engine.join.rules.closing import close_windows
from occfm_worker.engine.join.rules.corrections import count_positive
from occfm_worker.engine.join.rules.early import learn_early
from occfm_worker.engine.join.rules.lists import hold_next_entry, release_lists
from occfm_worker.engine.join.rules.outages import kind_of
from occfm_worker.engine.join.rules.paths import ALL, find_slowest, note_event, note_label
from occfm_worker.engine.join.rules.schedule import is_full, schedule_scoring, settle
from occfm_worker.engine.join.rules.state import (
    DUPLICATE,
    IMPLICIT,
    INLINE,
    NEAR_THE_CAP,
    NOT_KEPT,
    Arrivals,
    JoinRules,
    JoinState,
)
from occfm_worker.engine.join.rules.window import auto_window_ms, look_up_closed, note_delay, widen_if_due
from occfm_worker.engine.records import FOREVER
from occfm_worker.engine.statistics import JoinOutcome


@kernel
def run_join(
    join: JoinState,
    rules: JoinRules,
    events: Arrivals,
    labels: Arrivals,
    labels_until_ms: int,
    quiet_until_ms: int,
) -> bool:
    """Apply the rules to a step's records, from where `join.cursor` stands. The times are its `Watermarks`.

    Returns whether the step is done. If not, call again with rules that are up to date, and with room for
    more operations and updates.
    """
    cursor = join.cursor
    progress = join.progress
    find_slowest(join.paths, cursor)
    while True:
        # Before the clock moves, as at the end of a step, so that it does not matter where steps are cut.
        if _rules_are_outdated(join, rules, progress.clock_ms):
            return False
        is_at_end = cursor.event == len(events.id_hash) and cursor.label == len(labels.id_hash)
        is_event = not is_at_end and _event_is_next(cursor, events, labels)
        if is_at_end:
            now_ms = max(progress.clock_ms, quiet_until_ms)
        else:
            now_ms = events.merge_ms[cursor.event] if is_event else labels.merge_ms[cursor.label]
            _advance_clock(join, rules, now_ms)
        if _rules_are_outdated(join, rules, now_ms):
            return False

        if progress.held_from != FOREVER:
            release_lists(join, rules, now_ms)

        # Not the clock: when labels lag, it is ahead of labels that this step has still to see.
        until_ms = min(now_ms, labels_until_ms)
        close_windows(join, rules, until_ms)
        if rules.learns_early and not is_at_end:
            learn_early(join, rules, until_ms)
        if is_full(join):
            return False
        if is_at_end:
            return True

        if is_event:
            prefetch_ids(join.table, events.id_hash, cursor.event)
            _on_event(join, rules, events, cursor.event)
            cursor.event += 1
        else:
            prefetch_ids(join.table, labels.id_hash, cursor.label)
            _on_label(join, rules, labels, cursor.label)
            cursor.label += 1


@kernel(inline=True)
def _rules_are_outdated(join: JoinState, rules: JoinRules, now_ms: int) -> bool:
    """Whether the labels call for another window by this time, or for another treatment of a 0."""
    if rules.may_learn_corrections and rules.awaits_positives != bool(join.progress.learns_corrections):
        return True
    if not rules.window_is_auto:
        return False
    widen_if_due(join, now_ms)
    return auto_window_ms(join.window) != rules.window_ms


@kernel(inline=True)
def _event_is_next(cursor: Record, events: Arrivals, labels: Arrivals) -> bool:
    if cursor.label == len(labels.id_hash):
        return True
    if cursor.event == len(events.id_hash):
        return False
    return bool(events.merge_ms[unsigned(cursor.event)] <= labels.merge_ms[unsigned(cursor.label)])


@kernel(inline=True)
def _advance_clock(join: JoinState, rules: JoinRules, merge_ms: int) -> None:
    progress = join.progress
    if progress.clock_ms == 0:
        progress.last_event_ms = merge_ms
        join.paths[ALL].began_ms = merge_ms
        join.paths[ALL].last_label_ms = merge_ms
    if merge_ms > progress.clock_ms:
        progress.offered *= math.exp((progress.clock_ms - merge_ms) / max(rules.window_ms, 1))
        progress.clock_ms = merge_ms


@kernel(inline=True)
def _on_event(join: JoinState, rules: JoinRules, events: Arrivals, event: int) -> None:
    """Every event is scored. If it was shown, it waits for its label, unless a duplicate, late or shed."""
    table = join.table
    progress = join.progress
    at = unsigned(event)
    id_hash = events.id_hash[at]
    time_ms = events.time_ms[at]
    schedule_scoring(join, event)
    # Scores that rest on a guess at the delay are off, and a learner would correct for that too long.
    join.gets_snapshot[at] = not rules.learns_early or progress.events >= join.delays.events_before_known
    progress.events += 1
    note_event(progress, rules, events.merge_ms[at])
    has_lists = len(events.rest_of_list) > 0
    if has_lists:
        hold_next_entry(join, events.rest_of_list[at])

    if len(events.is_shown) and not events.is_shown[at]:
        join.counts[JoinOutcome.NOT_SHOWN.value] += 1
        join.serials[at] = NOT_KEPT
        return
    same_id = find(table, id_hash)
    if same_id != ABSENT and entry_of(table, same_id).kind != EARLY_LABEL:
        join.counts[JoinOutcome.DUPLICATE_EVENT.value] += 1
        join.serials[at] = DUPLICATE
        return
    if rules.awaits_positives and time_ms + rules.window_ms < progress.closed_ms:
        join.counts[JoinOutcome.LATE_EVENT.value] += 1
        join.serials[at] = NOT_KEPT
        return
    progress.offered += 1
    # An event whose label already waits gets no favour: in implicit mode that would oversample positives.
    if not _is_admitted(join, rules, id_hash):
        if rules.mode != INLINE or has_lists:
            join.counts[JoinOutcome.SHED_EVENT.value] += 1
        join.serials[at] = NOT_KEPT
        return

    serial = enqueue(table, id_hash, time_ms)
    join.serials[at] = serial
    if rules.mode == INLINE:
        entry_of(table, serial).kind = SETTLED
        if has_lists:
            _hold_inline_label(join, serial, events.label[at])
        return
    progress.open_events += 1
    if same_id != ABSENT:
        _claim_early_label(join, rules, serial, same_id)
    if rules.judges_paths and rules.awaits_positives and time_ms < progress.censored_ms:
        entry = entry_of(table, serial)  # It has come after the end of an outage that it lies in.
        entry.kind = CENSORED
        drop_label(table, entry)


@kernel(inline=True)
def _hold_inline_label(join: JoinState, serial: int, label: float) -> None:
    if math.isnan(label):
        join.counts[JoinOutcome.EXPIRED.value] += 1
        return
    entry = entry_of(join.table, serial)
    entry.kind = LABELLED
    set_label(join.table, entry, label, 1.0, 0)
    join.progress.open_events += 1


@kernel(inline=True)
def _claim_early_label(join: JoinState, rules: JoinRules, event_serial: int, label_serial: int) -> None:
    label_entry = entry_of(join.table, label_serial)
    held = label_of(join.table, label_entry)
    label, weight = held.label, held.weight
    label_entry.kind = SETTLED
    drop_label(join.table, label_entry)
    _note_change(join, label_serial)
    _match(join, rules, event_serial, label_entry.time_ms, label, weight)


@kernel(inline=True)
def _on_label(join: JoinState, rules: JoinRules, labels: Arrivals, position: int) -> None:
    """A label goes to its open event, or waits for it. A second label counts only as a winning positive."""
    table = join.table
    at = unsigned(position)
    id_hash = labels.id_hash[at]
    time_ms = labels.time_ms[at]
    label = labels.label[at]
    weight = labels.weight[at]
    note_label(join, rules, labels.path[at], labels.merge_ms[at], label)

    serial = find(table, id_hash)
    if serial == ABSENT:
        if rules.window_is_auto:
            look_up_closed(join.window, join.closed_ids, join.progress, id_hash, time_ms, label)
        _hold_early_label(join, rules, id_hash, time_ms, label, weight)
        return
    entry = entry_of(table, serial)
    kind = kind_of(join, serial)
    if rules.may_learn_corrections and label > 0:
        _note_positive(join, serial, time_ms)
    wins = rules.positives_win and label_of(table, entry).label <= 0 < label
    if kind == OPEN or (wins and kind == LABELLED):
        _match(join, rules, serial, time_ms, label, weight)
        _note_change(join, serial)
    elif wins and kind == EARLY_LABEL:
        set_label(table, entry, label, weight, NO_DELAY)
        _note_change(join, serial)
    elif kind != CENSORED:
        join.counts[JoinOutcome.DUPLICATE_LABEL.value] += 1


@kernel(inline=True)
def _note_positive(join: JoinState, serial: int, time_ms: int) -> None:
    """Count an entry's first positive label, as a correction if a 0 came before it."""
    entry = entry_of(join.table, serial)
    if entry.kind == OPEN:
        count_positive(join.progress, False)
    elif entry.kind == LABELLED or entry.kind == EARLY_LABEL:
        if label_of(join.table, entry).label <= 0:
            count_positive(join.progress, True)
    elif entry.kind == SETTLED and entry.learned_as == AS_NEGATIVE:
        count_positive(join.progress, True)
        note_delay(join.window, join.progress, time_ms - entry.time_ms, 1.0, 1.0)
        entry.learned_as = AS_POSITIVE  # It is too late to learn, but a repeat must not count again.
        _note_change(join, serial)


@kernel(inline=True)
def _hold_early_label(
    join: JoinState, rules: JoinRules, id_hash: int, time_ms: int, label: float, weight: float
) -> None:
    if not _is_admitted(join, rules, id_hash):
        join.counts[JoinOutcome.SHED_LABEL.value] += 1
        return
    join.progress.offered += 1
    entry = entry_of(join.table, enqueue(join.table, id_hash, time_ms))
    entry.kind = EARLY_LABEL
    set_label(join.table, entry, label, weight, NO_DELAY)
    join.counts[JoinOutcome.EARLY_LABEL.value] += 1


@kernel(inline=True)
def _match(join: JoinState, rules: JoinRules, serial: int, time_ms: int, label: float, weight: float) -> None:
    """Give an open event a label of this time, unless that is after its window."""
    entry = entry_of(join.table, serial)
    delay_ms = time_ms - entry.time_ms
    if label > 0 or rules.mode != IMPLICIT:
        note_delay(join.window, join.progress, delay_ms, label, 1.0)
    if delay_ms > rules.window_ms:
        join.counts[JoinOutcome.LATE_LABEL.value] += 1
        return
    set_label(join.table, entry, label, weight, delay_ms)
    if rules.awaits_positives:
        entry.kind = LABELLED  # Learning one class sooner than the other would skew calibration.
    elif serial >= join.progress.held_from:
        entry.kind = LABELLED
    else:
        join.counts[JoinOutcome.MATCHED.value] += 1
        settle(join, serial)


@kernel(inline=True)
def _is_admitted(join: JoinState, rules: JoinRules, id_hash: int) -> bool:
    """Sample by id at the rate that keeps the queue near 80% of the cap, and taper to nothing at the cap."""
    steady_rate = NEAR_THE_CAP * rules.max_pending / max(join.progress.offered, 1.0)
    fullness = (join.table.header.tail - join.table.header.head) / rules.max_pending
    tapering_rate = (1 - fullness) / (1 - NEAR_THE_CAP)
    draw = (np.uint64(id_hash) >> np.uint64(11)) * 2.0**-53
    return bool(draw < min(steady_rate, tapering_rate))


@kernel(inline=True)
def _note_change(join: JoinState, serial: int) -> None:
    join.changes[unsigned(join.cursor.changes)] = serial
    join.cursor.changes += 1
