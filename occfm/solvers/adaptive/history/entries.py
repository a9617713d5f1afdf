"""The table of history: for an id, or a pair of ids, how often and how lately it was seen, and its errors.

It is a cache, of shape (buckets, 2). Each bucket fills one cache line, and a newcomer to a full bucket takes
the place of the entry that is seen less. The table doubles as it fills, up to a limit.

Time is a count of events, so a replay repeats it. It is kept in 32 bits, which wrap.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from occfm.kernels.arrays import Bools, Keys, Record, aligned_zeros, unsigned
from occfm.kernels.jit import kernel
from occfm.storage.checked import array_in, require
from occfm.storage.state import State

ENTRY = np.dtype(
    [
        # The `short_id`s of a pair, the smaller in the low half. An id alone has that half. Zero is empty.
        ("key", "u8"),
        ("seen_at", "u4"),
        ("labelled_at", "u4"),
        # Both counts stop at `MOST_COUNTED`.
        ("visits", "u2"),
        ("labels", "u2"),
        # A count of the visits that fades quickly.
        ("burst", "f4"),
        # The errors of the predictions: their mean, and a sum that fades with each label.
        ("mean_error", "f4"),
        ("recent_error", "f4"),
    ]
)

Entries = NDArray[Any]
"""(buckets, `WAYS`) records of the type `ENTRY`. The count of buckets is a power of two."""

WORDS = ENTRY.itemsize // 8
WAYS = 2
ABSENT = -1
MOST_COUNTED = 2**16 - 1

_FIRST_BUCKETS = 256
_LOW_HALF = np.uint64(2**32 - 1)
_HALF = np.uint64(32)
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


def new_entries(buckets: int = _FIRST_BUCKETS) -> Entries:
    """An empty table."""
    return aligned_zeros((buckets, WAYS), ENTRY)


def words_of(entries: Entries) -> Keys:
    """A view of the table as it is stored and sent, of shape (entries, words). The first word is the key."""
    return entries.view(np.uint64).reshape(-1, WORDS)


def entries_in(state: State, name: str) -> Entries:
    """The table whose `words_of` are stored under this name. Raises `CorruptFile` if they are unsound."""
    words = array_in(state, name, np.uint64, (None, WORDS))
    entries = new_entries(checked_buckets(len(words)))
    words_of(entries)[:] = words
    return entries


def checked_buckets(entry_count: int) -> int:
    """The buckets of a stored table with this many entries. Raises `CorruptFile` if there is none such."""
    require(WAYS <= entry_count <= 2**31 and entry_count.bit_count() == 1, "its history has no possible size")
    return entry_count // WAYS


def resized(entries: Entries, buckets: int, clock: int) -> Entries:
    """A table of this many buckets, with as many of the entries as fit."""
    new = new_entries(buckets)
    take_in(new, entries.reshape(-1), clock)
    return new


def involving(history_keys: Keys, keys: Keys) -> Bools:
    """Which keys of the history are of these features, or of a pair that one of them is in."""
    ids = keys & _LOW_HALF | np.uint64(1)
    return np.isin(history_keys & _LOW_HALF, ids) | np.isin(history_keys >> _HALF, ids)


@kernel(inline=True)
def fits(buckets: int, max_features: int) -> bool:
    """Whether a model may have a table of this size: at most one entry for each feature that it may have."""
    return buckets <= _FIRST_BUCKETS or buckets * WAYS <= max_features


@kernel(inline=True)
def is_crowded(entries: Entries, filled: int, max_features: int) -> bool:
    """Whether the table is due to double."""
    return 2 * filled > len(entries) * WAYS and fits(2 * len(entries), max_features)


@kernel(inline=True)
def short_id(key: np.uint64) -> np.uint64:
    """32 bits of a feature's key, which are never all zero."""
    return key & _LOW_HALF | np.uint64(1)


@kernel(inline=True)
def pair_key(first: np.uint64, second: np.uint64) -> np.uint64:
    """The key of two `short_id`s in either order, or zero if either is zero."""
    low, high = min(first, second), max(first, second)
    return high << _HALF | low if low else np.uint64(0)


@kernel(inline=True)
def bucket_of(entries: Entries, key: np.uint64) -> np.uint64:
    """The only bucket that can hold this key."""
    return (key ^ key >> _HALF) * _GOLDEN_RATIO >> _HALF & np.uint64(len(entries) - 1)


@kernel(inline=True)
def way_of(entries: Entries, bucket: np.uint64, key: np.uint64) -> int:
    """Where the key is in its bucket, or `ABSENT`."""
    return ABSENT + int(entries[bucket, 0].key == key) + 2 * int(entries[bucket, 1].key == key)


@kernel(inline=True)
def age(clock: int, stamp: np.uint32) -> float:
    """The events since a stamp."""
    return float((clock - np.int64(stamp)) & 0xFFFFFFFF)


@kernel(inline=True)
def weakest_way(entries: Entries, bucket: np.uint64, clock: int) -> int:
    """The entry to give up: an empty one, or the one with fewer visits for the time that it has been idle."""
    first, second = entries[bucket, 0], entries[bucket, 1]
    first_idle, second_idle = age(clock, first.seen_at) + 1.0, age(clock, second.seen_at) + 1.0
    return int(second.visits * first_idle < first.visits * second_idle)


@kernel
def take_in(entries: Entries, newcomers: Entries, clock: int) -> None:
    """Copy in each of these entries, of shape (count,), unless the table's own for its key knows better."""
    for at in range(len(newcomers)):
        newcomer = newcomers[at]
        if newcomer.key == 0:
            continue
        bucket = bucket_of(entries, newcomer.key)
        way = way_of(entries, bucket, newcomer.key)
        if way == ABSENT:
            entries[bucket, unsigned(weakest_way(entries, bucket, clock))] = newcomer
        elif _knows_better(newcomer, entries[bucket, unsigned(way)], clock):
            entries[bucket, unsigned(way)] = newcomer


@kernel(inline=True)
def _knows_better(entry: Record, other: Record, clock: int) -> bool:
    has_seen_more = np.int64(entry.visits) + entry.labels > np.int64(other.visits) + other.labels
    return bool(has_seen_more and age(clock, entry.seen_at) <= age(clock, other.seen_at))
