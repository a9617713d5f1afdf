"""Counts how often each field is present, and so tells a zero from a missing number.

To a solver a zero is no feature at all. Where a number is always there, that loses nothing, and keeps wide
tables of mostly zeros sparse. Once a field has been absent it is **optional**, and from then on each of its
zeros becomes a category of its own, its **zero marker**.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from occfm.features.keys import NUMERIC, kind_of, zero_key
from occfm.features.rows import Rows
from occfm.kernels.arrays import Floats32, Ints, Keys, unsigned
from occfm.kernels.jit import kernel

_COUNTS = np.dtype(
    [
        ("tag", "u4"),
        ("marks_zeros", "?"),
        # Set from outside, as when another shard has missed the field.
        ("is_optional", "?"),
        # How many events have had the field, and the numbers of the first and of the last, from one.
        ("present", "i8"),
        ("first", "i8"),
        ("last", "i8"),
    ],
    align=True,
)
_FREE = -1


class Presence:
    """The counts of a signature's fields, each of which is known by the hash of its name."""

    def __init__(self) -> None:
        self.events = 0
        self._places: dict[int, int] = {}
        self._counts = np.zeros(16, _COUNTS)
        self._slots: Ints | None = None
        """A hash table from a tag to its place in `_counts`. It is made when it is next needed."""

    @property
    def optional_count(self) -> int:
        """How many fields are optional."""
        counts = self._counts[: len(self._places)]
        return int(np.count_nonzero(counts["is_optional"] | (counts["present"] < self.events)))

    def watch(self, name_hash: int, counted_hash: int, *, marks_zeros: bool) -> None:
        """Count a field as present whenever the features of the name with `counted_hash` are."""
        place = self._places.setdefault(name_hash, len(self._places))
        if place == len(self._counts):
            self._counts = np.concatenate([self._counts, np.zeros_like(self._counts)])
        self._counts["tag"][place] = counted_hash & 0xFFFFFFFF
        self._counts["marks_zeros"][place] = marks_zeros
        self._slots = None

    def forget(self, name_hash: int) -> None:
        """Stop counting a field."""
        place = self._places.pop(name_hash)
        self._counts = np.append(np.delete(self._counts, place), np.zeros(1, _COUNTS))
        self._places = {each: place for place, each in enumerate(self._places)}
        self._slots = None

    def is_optional(self, name_hash: int) -> bool:
        """Whether some event has lacked the field."""
        counts = self._counts[self._places[name_hash]]
        return bool(counts["is_optional"] or counts["present"] < self.events)

    def make_optional(self, name_hash: int) -> None:
        """Mark the field's zeros from now on, whatever the counts say."""
        self._counts["is_optional"][self._places[name_hash]] = True

    def is_usual(self, name_hash: int) -> bool:
        """Whether most events have had the field, since the first that did and among at least a few."""
        present, first = self.counts_of(name_hash)
        events_since = max(self.events - first + 1, min(self.events, 100))
        return 2 * present > events_since

    def counts_of(self, name_hash: int) -> tuple[int, int]:
        """How many events have had the field, and the number of the first."""
        counts = self._counts[self._places[name_hash]]
        return int(counts["present"]), int(counts["first"])

    def set_counts(self, name_hash: int, present: int, first: int) -> None:
        """Restore what `counts_of` gave."""
        counts = self._counts[self._places[name_hash]]
        counts["present"] = present
        counts["first"] = first

    def saved(self) -> tuple[int, NDArray[Any]]:
        """The counts as they are now, for `go_back_to`."""
        return self.events, self._counts[: len(self._places)].copy()

    def go_back_to(self, saved: tuple[int, NDArray[Any]]) -> None:
        """Forget the events since `saved`. The fields must be those of that time."""
        self.events, counts = saved
        self._counts[: len(counts)] = counts

    def observe(self, rows: Rows) -> Rows:
        """Count these events one after another, and mark each one's zeros by the events before it."""
        if not self._places:  # Such events, as those of an older release, say nothing of any field.
            return rows
        marked = self._marked(rows, is_counting=True)
        self.events += rows.size
        return marked

    def mark(self, rows: Rows) -> Rows:
        """The rows with the zeros of optional numbers marked. It changes nothing, so threads may share it."""
        return self._marked(rows, is_counting=False)

    def _marked(self, rows: Rows, is_counting: bool) -> Rows:
        if not self._places:
            return rows
        if self._slots is None:
            self._slots = self._new_slots()
        places = np.empty(rows.bounds[-1] - rows.bounds[0], np.int64)
        count = _find_zeros(self._slots, self._counts, self.events, rows, is_counting, places)
        if count == 0:
            return rows
        keys, values = rows.keys.copy(), rows.values.copy()
        _mark_zeros(places[:count], keys, values)
        return rows._replace(keys=keys, values=values)

    def _new_slots(self) -> Ints:
        slots = np.full(4 << len(self._places).bit_length(), _FREE, np.int64)
        for place, tag in enumerate(self._counts["tag"][: len(self._places)].tolist()):
            slot = tag % len(slots)
            while slots[slot] != _FREE:
                slot = (slot + 1) % len(slots)
            slots[slot] = place
        return slots


def warm_up_marking(rows: Rows) -> None:
    """Load or compile the kernels, which a signature may first need in the middle of a step or a request."""
    presence = Presence()
    presence.watch(0, 0, marks_zeros=True)
    presence.mark(rows)
    _mark_zeros(np.zeros(1, np.int64), np.zeros(1, np.uint64), np.zeros(1, np.float32))


@kernel
def _find_zeros(
    slots: Ints, counts: NDArray[Any], events: int, rows: Rows, is_counting: bool, places: Ints
) -> int:
    """List the places in `rows` of the zeros to mark, and return how many there are."""
    found = 0
    for row in range(len(rows.bounds) - 1):
        event = events + 1 + row * is_counting
        for at in range(unsigned(rows.bounds[row]), unsigned(rows.bounds[row + 1])):
            is_zero = rows.values[at] == 0.0 and kind_of(rows.keys[at]) == NUMERIC
            if not (is_counting or is_zero):
                continue
            place = _place_of(slots, counts, rows.tags[at])
            if place == _FREE:
                continue
            field = counts[unsigned(place)]
            is_counted = is_counting and field.last == event
            has_been_absent = field.present - is_counted < event - 1
            if is_zero and field.marks_zeros and (field.is_optional or has_been_absent):
                places[unsigned(found)] = at
                found += 1
            if is_counting and not is_counted:
                if field.present == 0:
                    field.first = event
                field.present += 1
                field.last = event
    return found


@kernel(inline=True)
def _place_of(slots: Ints, counts: NDArray[Any], tag: np.uint32) -> int:
    mask = len(slots) - 1
    slot = np.int64(tag) & mask
    while slots[unsigned(slot)] != _FREE and counts[unsigned(slots[unsigned(slot)])].tag != tag:
        slot = (slot + 1) & mask
    return int(slots[unsigned(slot)])


@kernel
def _mark_zeros(places: Ints, keys: Keys, values: Floats32) -> None:
    for at in places:
        keys[at] = zero_key(keys[at])
        values[at] = 1.0
