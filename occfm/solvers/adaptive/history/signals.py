"""An event's history, as **signals** z, and the feature that they make: spread · w·z.

Up to six fields are **tracked**, and up to six pairs of those. Each of the twelve gives an event one key in
the table, and each key these signals:

| Signal | Ids | Pairs |
|---|---|---|
| The logarithm of its visits | yes | |
| The logarithm of a count of its visits that fades within a few hundred events | yes | |
| The logarithm of the events since its last visit | yes | yes |
| The mean error of its predictions | yes | yes |
| The latest errors, which fade with each label and with time | yes | yes |

Each signal is standardised, and is zero where the event lacks the field. A **visit** is a run of events in a
row that have the key, so the items of one list all get the same signals for their user.
"""

from typing import NamedTuple

import numpy as np

from occfm.features.example import FIRST_CATEGORY
from occfm.features.rows import Rows
from occfm.kernels.arrays import Floats32, Keys, Record, aligned_zeros, unsigned
from occfm.kernels.jit import kernel
from occfm.kernels.lanes import LANES, larger, load, root, rough_log2, smaller, splat, store, total
from occfm.kernels.prefetch import prefetch
from occfm.solvers.adaptive.history.entries import (
    ABSENT,
    MOST_COUNTED,
    Entries,
    age,
    bucket_of,
    pair_key,
    short_id,
    way_of,
    weakest_way,
)
from occfm.storage.checked import require_within

IDS = 6
KEYS = 2 * IDS
"""An event's keys are those of its tracked fields, and then those of the pairs."""
NOT_TRACKED = -1

VISITS, BURST, GAP, MEAN_ERROR, RECENT_ERROR, SIGNALS = 0, 6, 12, 24, 36, 48
"""Where each kind of signal begins. Key k has the signal `GAP + k`, and so on."""
KEY_OF_SIGNAL = np.concatenate([np.arange(count) for count in (IDS, IDS, KEYS, KEYS, KEYS)])
VECTORS = SIGNALS // LANES
_LOGARITHMIC_VECTORS = MEAN_ERROR // LANES

HISTORY = np.dtype(
    [
        ("weights", "f4", (VECTORS, LANES)),
        # Each signal's running mean and variance, and the count of events that those are over.
        ("means", "f4", (VECTORS, LANES)),
        ("variances", "f4", (VECTORS, LANES)),
        ("counts", "f4", (VECTORS, LANES)),
        # The tags of the tracked fields, and for each pair the places of its two fields among those.
        ("tags", "i8", (IDS,)),
        ("pairs", "i8", (KEYS - IDS, 2)),
        ("is_tracking", "i8"),
        # The count of events seen.
        ("clock", "i8"),
        # The latest event's keys, and how long each had been idle when its present visit began.
        ("latest_keys", "u8", (KEYS,)),
        ("latest_gaps", "f4", (KEYS,)),
        # The typical error of a regression, which is the unit of the entries' errors. A classifier's is 1.
        ("spread", "f8"),
        # The count of entries that have been added to empty places.
        ("filled", "i8"),
    ]
)

STEPS_IN_A_DEVIATION = 32.0
"""Signals are rounded to such steps, and held within ±127 of them, so that a byte can keep one."""

_ROUNDER = 1.5 * 2.0**23
"""A float32 of this size has no bits below the point, so adding it rounds to a whole number."""
_NEVER_SEEN = 1e6
"""The gap before a first visit."""
_BURST_LENGTH = 500.0
_ERROR_LIFE = 300.0
"""In events: the latest errors count half when they are this old."""
_MEMORY = 2500.0
_LEAST_VARIANCE = 1e-6
_LARGEST_VALUE = 1e38


class Signals(NamedTuple):
    """Scratch space for the history of one event."""

    keys: Keys
    """(`KEYS`,): zero where the event has none."""
    raw: Floats32
    """(`SIGNALS`,): as they are read, before any logarithm."""
    deviations: Floats32
    """(`SIGNALS`,): from their means. While they are read, it holds 1 where the event has the key, or 0."""
    z: Floats32
    """(`SIGNALS`,): standardised."""


def new_signals() -> Signals:
    """Scratch space for `read_signals`."""
    return Signals(np.zeros(KEYS, np.uint64), *aligned_zeros((3, SIGNALS), np.float32))


def start_history(history: Record) -> None:
    """Make a new history track nothing."""
    history["tags"] = history["pairs"] = NOT_TRACKED
    history["spread"] = 1.0


def check_history(history: Record) -> None:
    """Raise `CorruptFile` unless kernels can use a restored record."""
    require_within("pairs", history["pairs"], NOT_TRACKED, IDS)
    require_within("clock", history["clock"], 0, 2**62)


@kernel(inline=True)
def find_keys(history: Record, entries: Entries, rows: Rows, row: int, keys: Keys) -> None:
    """Fill `keys` for one row."""
    for key in range(IDS):
        keys[key] = 0
    complete_keys(history, entries, rows, row, keys)


@kernel(inline=True)
def complete_keys(history: Record, entries: Entries, rows: Rows, row: int, keys: Keys) -> None:
    """Add a row's ids to the `keys` of its context, and make the pairs.

    Their entries begin to come into the cache, so do other work before `read_signals`.
    """
    _add_ids(history, rows, row, keys)
    for pair in range(KEYS - IDS):
        first, second = history.pairs[pair, 0], history.pairs[pair, 1]
        is_tracked = first != NOT_TRACKED
        keys[IDS + pair] = pair_key(keys[first], keys[second]) if is_tracked else np.uint64(0)
    for key in range(KEYS):
        if keys[key]:
            prefetch(entries, bucket_of(entries, keys[key]), 0)


@kernel(inline=True)
def _add_ids(history: Record, rows: Rows, row: int, keys: Keys) -> None:
    """Of several values of one field, that with the largest `short_id` counts."""
    for at in range(unsigned(rows.bounds[unsigned(row)]), unsigned(rows.bounds[unsigned(row + 1)])):
        # Which field comes next cannot be foreseen, so nothing here branches.
        is_id = (rows.keys[at] >= FIRST_CATEGORY) & (rows.values[at] != 0.0)
        its_id = short_id(rows.keys[at]) * np.uint64(is_id)
        tag = np.int64(rows.tags[at])
        place = is_tracked = 0
        for key in range(IDS):
            matches = int(history.tags[key] == tag)
            place = max(place, key * matches)
            is_tracked |= matches
        keys[unsigned(place)] = max(keys[unsigned(place)], its_id * np.uint64(is_tracked))


@kernel(inline=True)
def read_signals(history: Record, entries: Entries, signals: Signals) -> None:
    """Fill the signals from their keys, as if this were the stream's next event. Nothing else changes."""
    for vector in range(VECTORS):
        store(signals.deviations, vector * LANES, splat(0.0))
    for key in range(KEYS):
        if signals.keys[key]:
            _read_entry(history, entries, signals, key)
    for vector in range(VECTORS):
        at = vector * LANES
        mean = load(history.means, vector)
        raw = load(signals.raw, at)
        if vector < _LOGARITHMIC_VECTORS:
            raw = rough_log2(raw)
        deviation = (raw - mean) * load(signals.deviations, at)
        store(signals.deviations, at, deviation)
        scale = root(load(history.variances, vector) + _LEAST_VARIANCE)
        steps = smaller(larger(deviation * STEPS_IN_A_DEVIATION / scale, -127.0), 127.0)
        store(signals.z, at, (steps + _ROUNDER - _ROUNDER) * (1.0 / STEPS_IN_A_DEVIATION))


@kernel(inline=True)
def _read_entry(history: Record, entries: Entries, signals: Signals, key: int) -> None:
    clock = history.clock + 1
    visits = burst = 1.0
    gap = _NEVER_SEEN
    mean_error = recent_error = 0.0
    bucket = bucket_of(entries, signals.keys[key])
    way = way_of(entries, bucket, signals.keys[key])
    if way != ABSENT:
        entry = entries[bucket, unsigned(way)]
        if signals.keys[key] == history.latest_keys[key]:
            gap, visits, burst = history.latest_gaps[key], entry.visits, entry.burst
        else:
            gap = age(clock, entry.seen_at)
            visits = min(entry.visits + 1.0, MOST_COUNTED)
            burst = entry.burst * _burst_kept(gap) + 1.0
        mean_error = entry.mean_error
        recent_error = entry.recent_error * _ERROR_LIFE / (_ERROR_LIFE + age(clock, entry.labelled_at))
    _set_signal(signals, GAP + key, gap)
    _set_signal(signals, MEAN_ERROR + key, mean_error)
    _set_signal(signals, RECENT_ERROR + key, recent_error)
    if key < IDS:
        _set_signal(signals, VISITS + key, visits)
        _set_signal(signals, BURST + key, burst)


@kernel(inline=True)
def _set_signal(signals: Signals, signal: int, value: float) -> None:
    signals.raw[unsigned(signal)] = value
    signals.deviations[unsigned(signal)] = 1.0


@kernel(inline=True)
def _burst_kept(gap: float) -> float:
    """Close to exp(−4 gap / `_BURST_LENGTH`), and quicker."""
    kept = _BURST_LENGTH / (_BURST_LENGTH + gap)
    kept *= kept
    return kept * kept


@kernel(inline=True)
def correction(history: Record, z: Floats32) -> float:
    """w·z: what the signals would add to a score, in units of the spread."""
    sums = splat(0.0)
    for vector in range(VECTORS):
        sums += load(history.weights, vector) * load(z, vector * LANES)
    return float(total(sums))


@kernel(inline=True)
def feature_value(history: Record, z: Floats32) -> float:
    """The correction in the score's own unit. Like any feature's value, it is a float32."""
    value = history.spread * correction(history, z)
    return float(np.float32(max(-_LARGEST_VALUE, min(value, _LARGEST_VALUE))))


@kernel(inline=True)
def record_event(history: Record, entries: Entries, signals: Signals) -> None:
    """Count the event whose signals were just read."""
    history.clock += 1
    for key in range(KEYS):
        if signals.keys[key]:
            _record_visit(history, entries, signals, key)
            history.latest_gaps[key] = signals.raw[GAP + key]
        history.latest_keys[key] = signals.keys[key]
    for vector in range(VECTORS):
        count = smaller(load(history.counts, vector) + 1.0, _MEMORY)
        rate = 1.0 / count
        step = load(signals.deviations, vector * LANES) * rate
        variance = load(history.variances, vector)
        store(history.counts, vector, count)
        store(history.means, vector, load(history.means, vector) + step)
        store(history.variances, vector, variance + (count - 1.0) * step * step - variance * rate)


@kernel(inline=True)
def _record_visit(history: Record, entries: Entries, signals: Signals, key: int) -> None:
    bucket = bucket_of(entries, signals.keys[key])
    way = way_of(entries, bucket, signals.keys[key])
    is_new = way == ABSENT
    entry = entries[bucket, unsigned(weakest_way(entries, bucket, history.clock) if is_new else way)]
    if is_new:
        history.filled += entry.key == 0
        entry.key = signals.keys[key]
        entry.labelled_at = history.clock
        entry.visits = entry.labels = 0
        entry.burst = entry.mean_error = entry.recent_error = 0.0
    if is_new or signals.keys[key] != history.latest_keys[key]:
        entry.visits += entry.visits < MOST_COUNTED
        entry.burst = signals.raw[BURST + key] if key < IDS else 1.0
    entry.seen_at = history.clock
