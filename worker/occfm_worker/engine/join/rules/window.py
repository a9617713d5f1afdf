"""Measures how late labels come, and makes a window of `auto` long enough for nearly all of them.

The window that the labels want is half as long again as the delay that 2% of them exceed. So it widens before
the first windows close, if labels keep coming close to their end. Labels that come long after it are
recognised by a small sample of the ids whose windows have closed.

The window follows what is wanted only as the oldest event ages. So a burst of late labels widens it for as
long as the burst lasts, and not by their delay.
"""

import math

import numpy as np

from occfm.kernels.arrays import Bools, Floats, Record, unsigned
from occfm.kernels.jit import kernel
from occfm_worker.engine.join.chunks import RecordArray
from occfm_worker.engine.join.open_events.table import AS_NEGATIVE, entry_of
from occfm_worker.engine.join.rules.state import JoinState
from occfm_worker.settings.engine import SHORTEST_AUTO_WINDOW
from occfm_worker.settings.section import millis

_MINUTE_MS = 60_000
_DAY_MS = 86_400_000
SHORTEST_WINDOW_MS = millis(SHORTEST_AUTO_WINDOW)
LONGEST_WINDOW_MS = 28 * _DAY_MS

_NOTCHES_IN_AN_OCTAVE = 3
_NOTCHES = 95
_NOTCH_MS = 2.0 ** (np.arange(_NOTCHES) / _NOTCHES_IN_AN_OCTAVE)
"""Delays are rounded up to these, of which the last is beyond the longest window."""
_NOTCHES_COUNTED = 9
"""A label speaks for the notches from an eighth of its delay on. A shorter window would not help it."""

WINDOW = np.dtype(
    [
        ("window_ms", "i8"),  # Zero until the window has been chosen or widened.
        ("wanted_ms", "i8"),
        ("needed_ms", "i8"),  # When more than half of the window was last wanted.
        ("long_delay_ms", "i8"),  # The delay that 1% of the labels exceed.
        ("longest_delay_ms", "i8"),
        # Negative and positive labels are counted apart, since the positives may be both rare and slow.
        # For each notch: the labels since the last fit, as an estimate for the stream and as they were seen.
        ("new_weight", "f8", (2, _NOTCHES)),
        ("new_labels", "f8", (2, _NOTCHES)),
        # The same as fading sums, of the labels that speak for each notch. And the weight of all labels.
        ("weight", "f8", (2, _NOTCHES)),
        ("labels", "f8", (2, _NOTCHES)),
        ("total", "f8", (2, _NOTCHES)),
        ("own_labels", "f8", (2, _NOTCHES)),  # A notch that has had no label of its own is never wanted.
        ("labels_seen", "i8"),
        ("until_fit", "i8"),
        ("fitted_flow_ms", "i8"),
        # For each level of the sample: how many windows have closed since it last took an id.
        ("passed", "f8", (4,)),
    ]
)
"""Checkpoints store these under their names."""

CLOSED_ID = np.dtype([("id_hash", "i8"), ("time_ms", "i8"), ("weight", "f4"), ("was_negative", "i4")])
"""An event that closed with no positive. It stands for `weight` such events. Zero marks a free slot."""
_KEPT_MS = SHORTEST_WINDOW_MS * 8 ** np.arange(1, 5)
"""The sample has levels, which keep their ids up to these ages, and so take ever fewer of them."""
_SLOTS = 8192
SAMPLE_SHAPE = (len(_KEPT_MS), _SLOTS)

_LATE_FRACTION = 0.02
_FEWEST_LATE = 3
_MARGIN = 1.5
_WIDENING = 1.25
_FEWEST_LABELS_KEPT = 2000.0
_MOST_BETWEEN_FITS = 1024
_UNNEEDED_MS = 7 * _DAY_MS
"""A window is halved once half of it would have done for this long, and for four windows."""


def window_for(delays_ms: Floats, is_positive: Bools, weights: Floats) -> int:
    """The window that a sample of labels wants, however long. Each stands for `weights` labels."""
    window_ms = SHORTEST_WINDOW_MS
    for chosen in (is_positive, ~is_positive):
        longest_first = np.flatnonzero(chosen)[np.argsort(-delays_ms[chosen])]
        if len(longest_first) >= _FEWEST_LATE:
            later = np.cumsum(weights[longest_first])
            place = max(int(np.searchsorted(later, _LATE_FRACTION * later[-1], "right")), _FEWEST_LATE - 1)
            window_ms = max(window_ms, _covering_ms(float(delays_ms[longest_first[place]])))
    return window_ms


@kernel(inline=True)
def _covering_ms(delay_ms: float) -> int:
    """The window for a delay, in whole minutes."""
    return math.ceil(_MARGIN * delay_ms / _MINUTE_MS) * _MINUTE_MS


@kernel(inline=True)
def auto_window_ms(window: Record) -> int:
    """The window in force, if `labels.window` is `auto`."""
    return int(max(window.window_ms, SHORTEST_WINDOW_MS))


@kernel(inline=True)
def widen_if_due(join: JoinState, now_ms: int) -> None:
    """If the labels want a longer window, widen it just enough to keep the oldest one open at this time."""
    window = join.window
    header = join.table.header
    window_ms = auto_window_ms(window)
    if window.wanted_ms <= window_ms or header.head == header.tail:
        return
    age_ms = now_ms - entry_of(join.table, header.head).time_ms
    if age_ms > window_ms:
        minutes = math.ceil(_WIDENING * min(age_ms, LONGEST_WINDOW_MS) / _MINUTE_MS)
        window.window_ms = min(minutes * _MINUTE_MS, window.wanted_ms)


@kernel(inline=True)
def note_delay(window: Record, progress: Record, delay_ms: int, label: float, weight: float) -> None:
    """Count a label that came so long after its event, and stands for `weight` labels."""
    notch = math.ceil(_NOTCHES_IN_AN_OCTAVE * math.log2(max(delay_ms, 1)))
    at = unsigned(min(notch, _NOTCHES - 1))
    kind = unsigned(1 if label > 0 else 0)
    window.new_weight[kind, at] += weight
    window.new_labels[kind, at] += 1
    window.longest_delay_ms = max(window.longest_delay_ms, delay_ms)
    window.labels_seen += 1
    # Labels that may call for a longer window bring the next fit closer.
    is_telling = _MARGIN * delay_ms > max(window.wanted_ms, SHORTEST_WINDOW_MS)
    window.until_fit -= 64 * math.ceil(weight) if is_telling else 1
    if window.until_fit < 0:
        _fit(window, progress)


@kernel
def _fit(window: Record, progress: Record) -> None:
    """Add the new labels to the fading sums, and find the window that these want."""
    flowed_ms = max(progress.flow_ms - window.fitted_flow_ms, 0)
    late_ms = 0.0
    long_ms = 0.0
    for kind in range(2):
        new_total = 0.0
        for notch in range(_NOTCHES):
            new_total += window.new_weight[kind, notch]
        for notch in range(_NOTCHES):
            _fade(window, kind, notch, flowed_ms)
            window.total[kind, notch] += new_total
            for longer in range(notch, min(notch + _NOTCHES_COUNTED, _NOTCHES)):
                window.weight[kind, notch] += window.new_weight[kind, longer]
                window.labels[kind, notch] += window.new_labels[kind, longer]
            window.own_labels[kind, notch] += window.new_labels[kind, notch]
            window.new_weight[kind, notch] = 0.0
            window.new_labels[kind, notch] = 0.0

            if window.own_labels[kind, notch] < 0.5:
                continue
            fraction = window.weight[kind, notch] / max(window.total[kind, notch], 1.0)
            if fraction > _LATE_FRACTION / 2:
                long_ms = max(long_ms, _NOTCH_MS[notch])
            if fraction > _LATE_FRACTION and round(window.labels[kind, notch]) >= _FEWEST_LATE:
                late_ms = max(late_ms, _NOTCH_MS[notch])
    window.long_delay_ms = min(int(long_ms), window.longest_delay_ms)
    window.wanted_ms = min(max(_covering_ms(late_ms), SHORTEST_WINDOW_MS), LONGEST_WINDOW_MS)
    window.fitted_flow_ms = progress.flow_ms
    window.until_fit = min(window.labels_seen // 16, _MOST_BETWEEN_FITS)
    _narrow_if_due(window, progress.clock_ms)


@kernel(inline=True)
def _fade(window: Record, kind: int, notch: int, flowed_ms: int) -> None:
    """A notch remembers about twice its own delay. So the longer a window, the longer labels must ask for it.

    Only the time in which events flow counts, or the stragglers of a quiet night would pass for all labels.
    """
    total = window.total[kind, notch]
    if total <= _FEWEST_LABELS_KEPT:
        return
    memory_ms = 2 * max(_NOTCH_MS[notch], SHORTEST_WINDOW_MS)
    kept = max(math.exp(-flowed_ms / memory_ms), _FEWEST_LABELS_KEPT / total)
    window.total[kind, notch] *= kept
    window.weight[kind, notch] *= kept
    window.labels[kind, notch] *= kept
    window.own_labels[kind, notch] *= kept


@kernel(inline=True)
def _narrow_if_due(window: Record, now_ms: int) -> None:
    if not window.needed_ms or 2 * window.wanted_ms > window.window_ms:
        window.needed_ms = now_ms
    elif now_ms - window.needed_ms > max(_UNNEEDED_MS, 4 * window.window_ms):
        window.window_ms = window.window_ms // (2 * _MINUTE_MS) * _MINUTE_MS
        window.needed_ms = now_ms


@kernel(inline=True)
def sample_closed(window: Record, closed_ids: RecordArray, progress: Record, entry: Record) -> None:
    """Offer the sample an event that has closed with no positive. Each level takes enough to fill half."""
    window_ms = auto_window_ms(window)
    for level in range(len(_KEPT_MS)):
        kept_ms = _KEPT_MS[level]
        if kept_ms <= window_ms:
            continue
        window.passed[level] += 1
        if window.passed[level] * (_SLOTS // 2) * window_ms < progress.offered * kept_ms:
            continue
        slot = closed_ids[level, _slot_of(entry.id_hash)]
        if not slot.weight or progress.clock_ms - slot.time_ms > kept_ms:
            slot.id_hash = entry.id_hash
            slot.time_ms = entry.time_ms
            slot.weight = window.passed[level]
            slot.was_negative = entry.learned_as == AS_NEGATIVE
            window.passed[level] = 0


@kernel
def look_up_closed(
    window: Record, closed_ids: RecordArray, progress: Record, id_hash: int, time_ms: int, label: float
) -> None:
    """Count the delay of a label that has found no open event, if the sample has its event."""
    shorter_ms = 0
    for level in range(len(_KEPT_MS)):
        slot = closed_ids[level, _slot_of(id_hash)]
        if slot.weight and slot.id_hash == id_hash and (label > 0 or not slot.was_negative):
            delay_ms = time_ms - slot.time_ms
            if shorter_ms < delay_ms <= _KEPT_MS[level]:  # One level counts each delay.
                note_delay(window, progress, delay_ms, label, float(slot.weight))
            slot.weight = 0
        shorter_ms = _KEPT_MS[level]


@kernel(inline=True)
def _slot_of(id_hash: int) -> int:
    slot: int = unsigned(id_hash & (_SLOTS - 1))
    return slot
