"""Follows the flow of labels on each partition, so that a stalled one is not taken for a run of negatives.

A *path* is a partition of labels. The join cannot know which an event's label will take, so a window closes
only when every path has had a label after its end. A path that has had none is in one of three situations:

    a gap      no longer than chance explains. Windows wait for its next label
    silent     a longer one, while events flowed. Windows wait while the queue has room, and are then
               censored. If the labels resume at the time where they stopped, they were only held up
    quiet      events have stopped too. Windows wait the longer, the more labels were still due

The first row stands for all labels together. It notices an outage sooner where each path has few labels.
"""

import numpy as np

from occfm.kernels.arrays import Bools, Record, unsigned
from occfm.kernels.jit import kernel
from occfm_worker.engine.join.chunks import RecordArray
from occfm_worker.engine.join.rules.outages import record_outage
from occfm_worker.engine.join.rules.state import JoinRules, JoinState
from occfm_worker.engine.records import FOREVER

PATH = np.dtype(
    [
        ("partition", "i8"),
        ("status", "i8"),
        ("began_ms", "i8"),  # When it last ceased to be dormant,
        ("labels", "i8"),  # and how many labels it has had since.
        ("last_label_ms", "i8"),
        ("flow_ms", "i8"),  # `progress.flow_ms` at that time.
        ("gap_sum_ms", "f8"),  # Fading sums over its gaps between labels, as far as events flowed in them.
        ("gap_square_sum", "f8"),
        ("usual_gap_ms", "f8"),
        ("recent_gap_ms", "f8"),  # The mean of its last few gaps, whether or not events flowed.
    ]
)
"""Checkpoints store these under their names."""

DORMANT, TENTATIVE, WATCHED = range(3)
"""A path's `status`. Windows do not wait for a dormant one. A tentative one has had too few labels to be
missed, so silence makes it dormant. The silence of a watched one is an outage."""

ALL = 0
NO_PATH = -1
"""Rows: that of all labels together, and none."""

USUAL_GAPS_IN_A_SILENCE = 15

_GAP_MEMORY = 0.99
_RECENT_GAPS = 4
_LABELS_TO_WATCH = 20
_SPARSEST_WATCHED = 10
"""A path with long gaps is watched only if it has at least a tenth of an even part of the labels."""
_IDLES_TO_GIVE_UP = 300
"""A path is out of use once events have flowed for so many times `labels.idle` without a label on it."""
_NEGLIGIBLE = 0.01
"""An outage that can have lost less than this fraction of a window's labels censors few events."""
_NEVER_MS = FOREVER // 2


@kernel(inline=True)
def silence_limit_ms(path: Record, rules: JoinRules) -> int:
    """The longest gap between a path's labels that may be chance: `idle_ms`, or more where they are rare."""
    return max(rules.idle_ms, int(rules.usual_gaps_in_a_silence * path.usual_gap_ms))


@kernel(inline=True)
def is_silent(path: Record, progress: Record, rules: JoinRules, now_ms: int) -> bool:
    """Whether a path's gap is too long by now, and events flowed for enough of it that labels were due."""
    limit_ms = silence_limit_ms(path, rules)
    return bool(now_ms - path.last_label_ms > limit_ms and 2 * (progress.flow_ms - path.flow_ms) > limit_ms)


@kernel
def silent_rows(paths: RecordArray, progress: Record, rules: JoinRules, found: Bools) -> None:
    """Mark in `found` the paths that are silent at the watermark, and so not by mere lag."""
    for row in range(len(paths)):
        found[row] = is_silent(paths[row], progress, rules, progress.watermark_ms)


@kernel(inline=True)
def flowing_until_ms(join: JoinState) -> int:
    """How far the labels may be taken for complete. A gap that is longer than usual may be an outage."""
    everyone = join.paths[ALL]
    until_ms: int = everyone.last_label_ms + int(everyone.usual_gap_ms)
    slowest = join.paths[unsigned(join.cursor.slowest_path)]
    if slowest.status == WATCHED:
        until_ms = min(until_ms, slowest.last_label_ms + int(slowest.usual_gap_ms))
    return until_ms


@kernel(inline=True)
def awaited_path(join: JoinState, rules: JoinRules, end_ms: int, until_ms: int) -> int:
    """The row of a path for which a window that ends at `end_ms` must wait at `until_ms`, or `NO_PATH`."""
    paths = join.paths
    row: int = join.cursor.slowest_path
    if end_ms <= paths[unsigned(row)].last_label_ms:
        return NO_PATH
    if until_ms <= _waits_until_ms(paths, row, join.progress, join.window, rules, end_ms):
        return row
    for row in range(len(paths)):
        if until_ms <= _waits_until_ms(paths, row, join.progress, join.window, rules, end_ms):
            return row
    return NO_PATH


@kernel
def closes_at_ms(paths: RecordArray, progress: Record, window: Record, rules: JoinRules, end_ms: int) -> int:
    """When an open event's window that ends at `end_ms` can close, if no more records come."""
    last_ms = end_ms
    for row in range(len(paths)):
        last_ms = max(last_ms, _waits_until_ms(paths, row, progress, window, rules, end_ms))
    return last_ms + 1


@kernel(inline=True)
def _waits_until_ms(
    paths: RecordArray, row: int, progress: Record, window: Record, rules: JoinRules, end_ms: int
) -> int:
    """Until when a window that ends at `end_ms` waits for a path, if no more records come."""
    path = paths[unsigned(row)]
    if rules.awaits_positives:
        is_awaited = row == ALL or path.status != DORMANT
    else:  # A label that misses its event is only lost, so it takes a firm expectation to wait for one.
        is_awaited = row != ALL and path.status == WATCHED
    if not is_awaited or end_ms <= path.last_label_ms:
        return 0

    limit_ms = silence_limit_ms(path, rules)
    end_of_gap_ms: int = path.last_label_ms + limit_ms
    unlabelled_flow_ms = progress.flow_ms - path.flow_ms
    if 2 * unlabelled_flow_ms > limit_ms:
        return end_of_gap_ms if path.status == TENTATIVE else _NEVER_MS
    age_at_last_label_ms = path.last_label_ms - (end_ms - rules.window_ms)
    if not path.labels or age_at_last_label_ms > 2 * window.longest_delay_ms:
        return end_of_gap_ms

    # When traffic really ends, labels go on after the last event, and peter out. In a stall they break off.
    quiet_since_ms = max(path.last_label_ms, progress.last_event_ms)
    tail_ms = max(path.last_label_ms - progress.last_event_ms, 0)
    gap_ms = max(path.recent_gap_ms, 1.0)
    in_flight = min(max(window.long_delay_ms / 2 - tail_ms, 0) / gap_ms, path.labels)
    overdue = min(min(unlabelled_flow_ms, quiet_since_ms - path.last_label_ms) / gap_ms, path.labels)
    # Chance explains a few overdue labels. Those in flight are sure to be lost if this is a stall.
    limits = max((1 + in_flight) ** 2, overdue)
    return int(min(quiet_since_ms + limits * limit_ms, _NEVER_MS))


@kernel(inline=True)
def note_event(progress: Record, rules: JoinRules, merge_ms: int) -> None:
    """Count the time since the last event as a time in which events flowed."""
    if merge_ms > progress.last_event_ms:
        # A pause in all traffic is no outage of the labels, so a long one counts only in part.
        progress.flow_ms += min(merge_ms - progress.last_event_ms, rules.idle_ms // 8 + 1)
        progress.last_event_ms = merge_ms


@kernel(inline=True)
def note_label(join: JoinState, rules: JoinRules, row: int, merge_ms: int, label: float) -> None:
    """End the gap since the last label, of all and of the path in this row. A silence was an outage."""
    progress = join.progress
    everyone = join.paths[ALL]
    if rules.awaits_positives and is_silent(everyone, progress, rules, merge_ms):
        record_outage(join, everyone.last_label_ms - rules.window_ms, merge_ms)
    _end_gap(everyone, progress, rules, merge_ms)
    # A 0 may come from another producer than the positives, and says nothing of those.
    if row == ALL or (rules.awaits_positives and label <= 0):
        return

    path = join.paths[unsigned(row)]
    if path.status != DORMANT and is_silent(path, progress, rules, merge_ms):
        _end_silence(join, rules, path, merge_ms)
    if path.status == DORMANT:
        _begin(path, progress, merge_ms)
        find_slowest(join.paths, join.cursor)
    _end_gap(path, progress, rules, merge_ms)
    if path.status == TENTATIVE and _is_milestone(path.labels):
        _take_over(join.paths, join.cursor, path)
    _judge(path, everyone, rules.idle_ms, join.cursor.live_paths)
    if row == join.cursor.slowest_path:
        find_slowest(join.paths, join.cursor)


@kernel(inline=True)
def drop_silent_paths(join: JoinState, rules: JoinRules, until_ms: int) -> None:
    """Stop waiting for the slowest paths if they are silent, and tentative or out of use."""
    progress = join.progress
    while join.cursor.slowest_path != ALL:
        path = join.paths[unsigned(join.cursor.slowest_path)]
        if not is_silent(path, progress, rules, until_ms):
            return
        if path.status == WATCHED and progress.flow_ms - path.flow_ms <= _IDLES_TO_GIVE_UP * rules.idle_ms:
            return
        _end_silence(join, rules, path, progress.last_event_ms + 1)
        path.status = DORMANT
        find_slowest(join.paths, join.cursor)


@kernel
def find_slowest(paths: RecordArray, cursor: Record) -> None:
    """Bring the cursor's `live_paths` and `slowest_path` up to date. With no live path, that is `ALL`."""
    live = 0
    slowest = ALL
    slowest_ms = FOREVER
    for row in range(ALL + 1, len(paths)):
        if paths[row].status != DORMANT:
            live += 1
            if paths[row].last_label_ms < slowest_ms:
                slowest = row
                slowest_ms = paths[row].last_label_ms
    cursor.live_paths = live
    cursor.slowest_path = slowest


@kernel(inline=True)
def _end_silence(join: JoinState, rules: JoinRules, path: Record, end_ms: int) -> None:
    """A path has been silent up to this time, and its labels from then are lost or have later times."""
    if path.status == TENTATIVE:
        path.status = DORMANT
    elif rules.awaits_positives:
        part_of_labels = min(join.paths[ALL].usual_gap_ms / max(path.usual_gap_ms, 1e-9), 1.0)
        silence_ms = end_ms - path.last_label_ms
        is_negligible = part_of_labels * silence_ms < _NEGLIGIBLE * rules.window_ms
        # Then only the windows that end in the silence are censored, and not all that overlap it.
        before_ms = end_ms - rules.window_ms if is_negligible else end_ms
        record_outage(join, path.last_label_ms - rules.window_ms, before_ms)


@kernel(inline=True)
def _begin(path: Record, progress: Record, merge_ms: int) -> None:
    path.status = TENTATIVE
    path.began_ms = merge_ms
    path.labels = 0
    path.last_label_ms = merge_ms
    path.flow_ms = progress.flow_ms
    path.gap_sum_ms = 0.0
    path.gap_square_sum = 0.0


@kernel(inline=True)
def _end_gap(path: Record, progress: Record, rules: JoinRules, merge_ms: int) -> None:
    gap_ms = merge_ms - path.last_label_ms
    unlabelled_flow_ms = progress.flow_ms - path.flow_ms
    # An outage counts only in part: the next one must show too, and a lasting fall in the rate must not.
    counted_ms = float(min(gap_ms, unlabelled_flow_ms, silence_limit_ms(path, rules)))
    if counted_ms > 0:
        path.gap_sum_ms = _GAP_MEMORY * path.gap_sum_ms + counted_ms
        path.gap_square_sum = _GAP_MEMORY * path.gap_square_sum + counted_ms**2
    # Σg² / Σg is the gap in which a random moment lies. Unlike the mean, bursts of labels do not shrink it.
    path.usual_gap_ms = path.gap_square_sum / max(path.gap_sum_ms, 1.0)
    path.recent_gap_ms += (max(gap_ms, 0) - path.recent_gap_ms) / min(max(path.labels, 1), _RECENT_GAPS)

    path.labels += 1
    path.last_label_ms = max(path.last_label_ms, merge_ms)
    events_ahead_ms = max(0, progress.last_event_ms - path.last_label_ms)
    path.flow_ms = progress.flow_ms - min(unlabelled_flow_ms, events_ahead_ms)


@kernel(inline=True)
def _judge(path: Record, everyone: Record, idle_ms: int, live_paths: int) -> None:
    """Watch a path that has had labels for a while, unless they are so rare that waiting would cost much."""
    even_gap_ms = live_paths * everyone.usual_gap_ms
    shard_age_ms = path.last_label_ms - everyone.began_ms
    has_lasted = path.last_label_ms - path.began_ms >= min(idle_ms, shard_age_ms // 2)
    is_rare = path.usual_gap_ms > max(idle_ms, _SPARSEST_WATCHED * even_gap_ms)
    if path.labels >= _LABELS_TO_WATCH and has_lasted and not is_rare:
        path.status = WATCHED
    else:
        path.status = TENTATIVE
        path.usual_gap_ms = even_gap_ms if is_rare else max(path.usual_gap_ms, even_gap_ms)


@kernel(inline=True)
def _is_milestone(labels: int) -> bool:
    """Whether a count of labels is `_LABELS_TO_WATCH` times a power of two."""
    multiple = labels // _LABELS_TO_WATCH
    return labels % _LABELS_TO_WATCH == 0 and multiple & (multiple - 1) == 0


@kernel
def _take_over(paths: RecordArray, cursor: Record, successor: Record) -> None:
    """Make the paths dormant that stopped just as this one began, and whose labels it has enough to replace.

    A producer of labels without keys moves from partition to partition like that, and one may change topics.
    """
    for row in range(ALL + 1, len(paths)):
        path = paths[row]
        gap_ms = max(path.usual_gap_ms, 1.0)
        stopped_then = abs(path.last_label_ms - successor.began_ms) <= USUAL_GAPS_IN_A_SILENCE * gap_ms
        is_overdue = successor.last_label_ms - path.last_label_ms > 5 * gap_ms
        if path.status == WATCHED and stopped_then and is_overdue and successor.usual_gap_ms <= 3 * gap_ms:
            path.status = DORMANT
    find_slowest(paths, cursor)
