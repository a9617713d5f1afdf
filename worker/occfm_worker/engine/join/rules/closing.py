"""Closes windows in the order of the queue, once no label can be on its way for them."""

from occfm.kernels.arrays import unsigned
from occfm.kernels.jit import kernel
from occfm_worker.engine.join.open_events.table import (
    AS_POSITIVE,
    CENSORED,
    EARLY_LABEL,
    LABELLED,
    OPEN,
    SETTLED,
    STAGES,
    dequeue,
    entry_of,
)
from occfm_worker.engine.join.rules.early import pass_stages
from occfm_worker.engine.join.rules.outages import kind_of
from occfm_worker.engine.join.rules.paths import (
    ALL,
    NO_PATH,
    awaited_path,
    drop_silent_paths,
    is_silent,
    silence_limit_ms,
)
from occfm_worker.engine.join.rules.schedule import must_stop, settle
from occfm_worker.engine.join.rules.state import IMPLICIT, NEAR_THE_CAP, JoinRules, JoinState
from occfm_worker.engine.join.rules.window import sample_closed
from occfm_worker.engine.records import FOREVER
from occfm_worker.engine.statistics import JoinOutcome

_WINDOWS_HELD = 2
_FEWEST_HELD = 1_000_000
"""To wait for silent labels, the queue may grow to two windows' worth of entries, or else to this many."""

_WAIT = -1
"""In place of the kind as which an entry closes."""


@kernel(inline=True)
def close_windows(join: JoinState, rules: JoinRules, until_ms: int) -> None:
    """Close the windows that end before this time, as far as the labels allow."""
    header = join.table.header
    progress = join.progress
    progress.watermark_ms = max(progress.watermark_ms, until_ms)
    drop_silent_paths(join, rules, until_ms)
    # Events that a stall has held up are not late merely because the wall clock has moved on.
    closed_ms = min(until_ms, progress.clock_ms)
    while header.head < header.tail:
        end_ms = entry_of(join.table, header.head).time_ms + rules.window_ms
        if end_ms >= until_ms or not _close_oldest(join, rules, end_ms, until_ms):
            closed_ms = min(closed_ms, end_ms)
            break
        progress.closed_ms = max(progress.closed_ms, end_ms)
    progress.closed_ms = max(progress.closed_ms, closed_ms if rules.judges_paths else until_ms)


@kernel(inline=True)
def _close_oldest(join: JoinState, rules: JoinRules, end_ms: int, until_ms: int) -> bool:
    """Close the oldest entry's window, which ends at `end_ms`. Returns False if that has to wait."""
    progress = join.progress
    serial = join.table.header.head
    if must_stop(join, rules) or serial >= progress.held_from:
        return False
    kind = kind_of(join, serial)
    if kind <= LABELLED:
        kind = _kind_at_close(join, rules, kind, end_ms, until_ms)
    if kind == _WAIT:
        return False

    if kind <= LABELLED and rules.learns_early:
        pass_stages(join, rules, serial, STAGES)
    if kind == EARLY_LABEL:
        join.counts[JoinOutcome.UNMATCHED_LABEL.value] += 1
    elif kind == CENSORED:
        join.counts[JoinOutcome.SILENCED.value] += 1
        progress.open_events -= 1
    elif kind == OPEN and rules.mode != IMPLICIT:
        join.counts[JoinOutcome.EXPIRED.value] += 1
        progress.open_events -= 1
    elif kind != SETTLED:
        outcome = JoinOutcome.MATCHED.value if kind == LABELLED else JoinOutcome.NEGATIVE.value
        join.counts[unsigned(outcome)] += 1
        settle(join, serial)

    entry = entry_of(join.table, serial)
    if rules.window_is_auto and kind not in (CENSORED, EARLY_LABEL) and entry.learned_as != AS_POSITIVE:
        sample_closed(join.window, join.closed_ids, progress, entry)
    dequeue(join.table)
    join.cursor.closed += 1
    return True


@kernel(inline=True)
def _kind_at_close(join: JoinState, rules: JoinRules, kind: int, end_ms: int, until_ms: int) -> int:
    """The kind as which an open event closes: its own, or `CENSORED`. `_WAIT` if its label may yet come."""
    progress = join.progress
    if not rules.judges_paths:
        everyone = join.paths[ALL]
        if not rules.awaits_positives or end_ms <= everyone.last_label_ms:
            return kind
        if until_ms - everyone.last_label_ms <= silence_limit_ms(everyone, rules):
            return _WAIT
        return CENSORED if is_silent(everyone, progress, rules, until_ms) else kind

    row = awaited_path(join, rules, end_ms, until_ms)
    if row == NO_PATH:
        return kind
    if _has_room_to_wait(join, rules, until_ms) or not is_silent(join.paths[row], progress, rules, until_ms):
        return _WAIT
    return CENSORED if rules.awaits_positives else kind


@kernel(inline=True)
def _has_room_to_wait(join: JoinState, rules: JoinRules, until_ms: int) -> bool:
    held = join.table.header.tail - join.table.header.head
    room = min(max(_WINDOWS_HELD * join.progress.offered, _FEWEST_HELD), NEAR_THE_CAP * rules.max_pending)
    return bool(held < room and until_ms < FOREVER)
