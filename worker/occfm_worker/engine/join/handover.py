"""Passes over a whole queue of the join: what it holds, and moving its entries to other shards' queues."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from occfm.kernels.arrays import Bools, Ints
from occfm_worker.engine.join.chunks import RecordArray
from occfm_worker.engine.join.open_events.payloads import Payloads, void_snapshots
from occfm_worker.engine.join.open_events.pending import Pending
from occfm_worker.engine.join.open_events.table import CENSORED, EARLY_LABEL
from occfm_worker.engine.join.rules.outages import censor

_ENTRIES_AT_ONCE = 1 << 15
"""Bounds the memory of a pass over all entries."""


class Waiting(NamedTuple):
    """The join's entries, oldest first. Each array has the shape (entries,)."""

    id_hash: Ints
    time_ms: Ints
    is_label: Bools
    is_open: Bools
    """Whether it is an event that has no outcome yet."""


class Portion(NamedTuple):
    """Some entries of another join."""

    pending: Pending
    outages: Ints
    """That join's outages of the labels."""
    positions: Ints
    """Rising, from the head of its queue."""


def waiting_in(pending: Pending) -> Waiting:
    """A summary of every entry, from which resharding decides where each belongs."""
    id_hash = np.empty(len(pending), np.int64)
    time_ms = np.empty(len(pending), np.int64)
    kinds = np.empty(len(pending), np.int8)
    for positions, entries in _entries_in_parts(pending):
        id_hash[positions] = entries["id_hash"]
        time_ms[positions] = entries["time_ms"]
        kinds[positions] = entries["kind"]
    return Waiting(id_hash, time_ms, is_label=kinds == EARLY_LABEL, is_open=kinds <= CENSORED)


def count_open_events(pending: Pending) -> int:
    """How many of the entries are events that have no outcome yet."""
    return sum(
        int(np.count_nonzero(entries["kind"] <= CENSORED)) for _, entries in _entries_in_parts(pending)
    )


def fill_from(portions: Sequence[Portion], pending: Pending) -> None:
    """Add copies of these entries to a new queue, in the order of time."""
    times_ms = [np.maximum.accumulate(waiting_in(each.pending).time_ms[each.positions]) for each in portions]
    # The portions' entries are numbered end to end, and `order` has those numbers in the order of time.
    order = np.argsort(np.concatenate(times_ms), kind="stable")
    spans = list(itertools.pairwise(np.cumsum([0, *map(len, times_ms)])))
    for first in range(0, len(order), _ENTRIES_AT_ONCE):
        wanted = order[first : first + _ENTRIES_AT_ONCE]
        copies = []
        for portion, (start, stop) in zip(portions, spans, strict=True):
            own = wanted[(start <= wanted) & (wanted < stop)] - start
            copies.append(_copy_of(portion._replace(positions=portion.positions[own])))
        stored, amendments, payloads = zip(*copies, strict=True)
        by_time = np.argsort(np.argsort(wanted))  # The copies are in the order of their numbers.
        pending.extend(
            np.concatenate(stored)[by_time],
            np.concatenate(amendments)[by_time],
            Payloads.concat(payloads).take(by_time),
        )


def _copy_of(portion: Portion) -> tuple[RecordArray, RecordArray, Payloads]:
    """The arguments of `Pending.extend` for another join, to which the portion's snapshots mean nothing."""
    pending = portion.pending
    serials = pending.entries.head + portion.positions
    stored = pending.entries.stored(serials)
    amendments = pending.entries.amendments(serials)
    censor(amendments, stored["time_ms"], portion.outages)
    snapshots = void_snapshots(len(serials), pending.snapshot_bytes)
    return stored, amendments, pending.payloads(serials)._replace(snapshots=snapshots)


def _entries_in_parts(pending: Pending) -> Iterator[tuple[slice, RecordArray]]:
    """Copies of all entries, a part at a time, each part with its positions in the queue."""
    entries = pending.entries
    for first in range(0, len(entries), _ENTRIES_AT_ONCE):
        stop = min(first + _ENTRIES_AT_ONCE, len(entries))
        yield slice(first, stop), entries.of(entries.head + np.arange(first, stop))
