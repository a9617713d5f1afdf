"""The queue of events, early labels and remembered ids that wait out their window."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from occfm.features.rows import Rows, rows_in
from occfm.kernels.arrays import Bools, Bytes, Floats, Floats32, Ints, Keys
from occfm.kernels.jit import kernel
from occfm.storage.checked import array_in, require, require_within
from occfm.storage.state import State
from occfm_worker.engine import id_index
from occfm_worker.engine.delays import STAGES
from occfm_worker.engine.records import Tags
from occfm_worker.engine.tags import TaggedRows, concat_tagged, tags_in

OPEN, CLICKED, BLIND, SETTLED, EARLY = range(5)
"""An entry's kind: an event that awaits its label; one that has it, and awaits the end of its window; one
whose window overlaps an outage of the labels; an id kept only to spot repeats; a label with no event yet."""

_ENTRY_OF_FORMAT_1 = np.dtype(
    [
        ("id_hash", np.int64),
        ("time_ms", np.int64),
        ("number", np.int64),
        ("delay_ms", np.int64),
        ("label", np.float64),
        ("weight", np.float64),
        ("kind", np.int8),
    ]
)
ENTRY = np.dtype([*_ENTRY_OF_FORMAT_1.descr, ("label_weight", "f8"), ("stages", "i1"), ("taught", "i1")])
"""A label's weight is kept apart until the event settles, since a positive may yet replace that label.
Learning early notes how many stages of its window an entry has passed, and what it has been taught as."""
UNTAUGHT, AS_NEGATIVE, AS_POSITIVE = range(3)
Entries = NDArray[Any]

_NO_SCORE = np.finfo(np.float64).max
"""Stands for NaN, which no checkpoint may hold."""

_VALUES_BETWEEN_SWEEPS = 2**20


class ArrayQueue:
    """An array that grows at the back and is consumed from the front."""

    def __init__(self, items: NDArray[Any]) -> None:
        self._buffer = items
        self._start, self._stop = 0, len(items)

    @property
    def items(self) -> NDArray[Any]:
        return self._buffer[self._start : self._stop]

    def with_room(self, extra: int) -> NDArray[Any]:
        """The items, then `extra` unset places that `grow` can claim."""
        size = self._stop - self._start
        if self._stop + extra > len(self._buffer):
            _flat_bytes(self._buffer[:size])[:] = _flat_bytes(self.items)
            self._start, self._stop = 0, size
            # Slack pays for the sliding: less would slide too often, and more would waste memory.
            least, ample = size + size // 10 + 2 * extra, size + size // 6 + 2 * extra + 4096
            if not least <= len(self._buffer) <= 4 * ample:
                self._resize(ample)
        return self._buffer[self._start : self._stop + extra]

    def _resize(self, capacity: int) -> None:
        shape = (capacity, *self._buffer.shape[1:])
        try:
            self._buffer.resize(shape)  # In place, so that the items are never in memory twice.
        except ValueError:  # It has views, or is one.
            items, self._buffer = self.items, np.empty(shape, self._buffer.dtype)
            self._buffer[: len(items)] = items

    def grow(self, count: int) -> None:
        self._stop += count

    def append(self, items: NDArray[Any]) -> None:
        self.with_room(len(items))[self._stop - self._start :] = items
        self.grow(len(items))

    def drop(self, count: int) -> None:
        self._start += count

    def truncate(self, size: int) -> None:
        self._stop = self._start + size


def _flat_bytes(items: NDArray[Any]) -> NDArray[np.uint8]:
    # numpy moves overlapping one-dimensional bytes in place; for other shapes it makes a copy first.
    return items.reshape(-1).view(np.uint8)


class Pending:
    """Entry i has its features in row i, what was predicted for it in `scores[i]`, and each
    learner's receipt for it in row i of that learner's table.

    An entry's serial number is its place plus the count of entries that have left the queue.
    Once an entry will not be learned from any more, its row may be emptied.
    """

    def __init__(self, score_columns: int, receipt_bytes: Sequence[int]) -> None:
        self.entries = ArrayQueue(np.empty(0, ENTRY))
        self.first_serial = 0
        self.index = id_index.new_index(0)
        self._scores = ArrayQueue(np.empty((0, score_columns)))
        self._receipts = [ArrayQueue(np.empty((0, size), np.uint8)) for size in receipt_bytes]
        self._bounds = ArrayQueue(np.zeros(1, np.int64))
        self._keys = ArrayQueue(np.empty(0, np.uint64))
        self._values = ArrayQueue(np.empty(0, np.float32))
        self._tags = ArrayQueue(np.empty(0, np.uint32))
        self._values_after_sweep = 0

    def __len__(self) -> int:
        return len(self.entries.items)

    @property
    def learners(self) -> int:
        return len(self._receipts)

    @property
    def held_features(self) -> int:
        return len(self._keys.items)

    def with_room(self, extra: int) -> Entries:
        if not id_index.has_room(self.index, len(self) + extra):
            self._index_afresh(len(self) + extra)
        return self.entries.with_room(extra)

    def _index_afresh(self, room: int) -> None:
        self.index = id_index.new_index(room)
        id_index.put_all(self.index, self.entries.items["id_hash"].copy(), self.first_serial)

    def admit(self, count: int, places: Ints, features: TaggedRows) -> None:
        """Claim `count` entries that the join has filled in. Those at `places` (rising) have features."""
        lengths = np.zeros(count, np.int64)
        lengths[places - len(self)] = np.diff(features.rows.bounds)
        span = slice(features.rows.bounds[0], features.rows.bounds[-1])
        self._bounds.append(self._bounds.items[-1] + np.cumsum(lengths))
        self._keys.append(features.rows.keys[span])
        self._values.append(features.rows.values[span])
        self._tags.append(features.tags[span])
        for queue in (self._scores, *self._receipts):
            queue.append(np.zeros((count, queue.items.shape[1]), queue.items.dtype))
        self.entries.grow(count)

    def take_over(self, sources: Sequence[tuple["Pending", Ints]]) -> None:
        """Replace the entries by those at these rising places of other queues, with void receipts."""
        self.drop(len(self))
        parts = [source.entries.items[places] for source, places in sources]
        times_ms = np.concatenate([np.maximum.accumulate(part["time_ms"]) for part in parts])
        order, every = np.argsort(times_ms, kind="stable"), np.arange(len(times_ms))
        features = concat_tagged([source.features(places) for source, places in sources])
        self.entries.with_room(len(order))[:] = np.concatenate(parts)[order]
        self.admit(len(order), every, features.take(order))
        self.remember_scores(every, np.concatenate([source.scores(at) for source, at in sources])[order])
        self._index_afresh(len(self))

    def features(self, places: Ints) -> TaggedRows:
        bounds = self._bounds.items
        # Each row's two ends, as rows 0, 2, 4, ... of a ragged array, to shift no more bounds than needed.
        ends = np.column_stack([bounds[places], bounds[places + 1]]).reshape(-1) - bounds[0]
        rows = TaggedRows(Rows(ends, self._keys.items, self._values.items), self._tags.items)
        return rows.take(np.arange(0, len(ends), 2))

    def forget(self, chosen: Callable[[Keys, Tags], Bools]) -> None:
        """Solvers take a zero for an absent feature."""
        self._values.items[chosen(self._keys.items, self._tags.items)] = 0

    def regroup(
        self, score_columns: Sequence[int], receipts: Sequence[int | None], sizes: Sequence[int]
    ) -> None:
        """Each column and learner takes over from the one that is named. With None, its receipts are void."""
        self._scores = ArrayQueue(np.take(self._scores.items, score_columns, axis=1))
        self._receipts = [
            ArrayQueue(
                np.zeros((len(self), size), np.uint8) if source is None else self.receipts(source).copy()
            )
            for source, size in zip(receipts, sizes, strict=True)
        ]

    def receipts(self, learner: int) -> Bytes:
        return self._receipts[learner].items

    def remember_scores(self, places: Ints, scores: Floats) -> None:
        self._scores.items[places] = np.where(np.isnan(scores), _NO_SCORE, scores)

    def scores(self, places: Ints) -> Floats:
        scores = self._scores.items[places]
        return np.where(scores == _NO_SCORE, np.nan, scores)

    def drop(self, count: int) -> None:
        values = int(self._bounds.items[count] - self._bounds.items[0])
        for queue in (self.entries, self._scores, self._bounds, *self._receipts):
            queue.drop(count)
        for queue in (self._keys, self._values, self._tags):
            queue.drop(values)
        self.first_serial += count
        if len(self._keys.items) > 2 * self._values_after_sweep + _VALUES_BETWEEN_SWEEPS:
            self._sweep()

    def _sweep(self) -> None:
        """Labels mostly come long before the window ends, and from then on only the id is needed."""
        features = (self._keys, self._values, self._tags)
        kept = _keep_unlearned(self.entries.items, self._bounds.items, *(queue.items for queue in features))
        for queue in features:
            queue.truncate(kept)
        self._values_after_sweep = kept

    def state(self) -> State:
        self._sweep()  # Also makes the state independent of when earlier sweeps ran.
        return State(
            {},
            {
                "entries": _flat_bytes(self.entries.items),
                "scores": self._scores.items,
                **{f"receipts/{learner}": queue.items for learner, queue in enumerate(self._receipts)},
                "bounds": self._bounds.items,
                "keys": self._keys.items,
                "values": self._values.items,
                "tags": self._tags.items,
            },
        )

    def restore(self, state: State) -> None:
        """Format 1 has no receipts, so its open events get void ones."""
        scores = array_in(state, "scores", np.float64, (None, self._scores.items.shape[1]))
        count, self._scores = len(scores), ArrayQueue(scores)
        self.entries = ArrayQueue(_entries_in(state, count))
        require_within("kind", self.entries.items["kind"], OPEN, EARLY + 1)
        require_within("stages", self.entries.items["stages"], 0, STAGES + 1)
        rows = rows_in(state, count)
        require(rows.bounds[0] == 0 and rows.bounds[-1] == len(rows.keys), "the open events' rows have gaps")
        self._bounds = ArrayQueue(rows.bounds)
        self._keys, self._values = ArrayQueue(rows.keys), ArrayQueue(rows.values)
        receipts = [np.zeros((count, queue.items.shape[1]), np.uint8) for queue in self._receipts]
        if state.version > 1:
            receipts = [
                array_in(state, f"receipts/{n}", np.uint8, each.shape) for n, each in enumerate(receipts)
            ]
        self._tags = ArrayQueue(tags_in(state, rows.keys))
        self._receipts = [ArrayQueue(table) for table in receipts]
        self._index_afresh(len(self))


def _entries_in(state: State, count: int) -> Entries:
    layout = ENTRY if state.version > 1 else _ENTRY_OF_FORMAT_1
    stored = array_in(state, "entries", np.uint8, (count * layout.itemsize,)).view(layout)
    if layout == ENTRY:
        return stored
    entries = np.zeros(count, ENTRY)
    entries[list(layout.names or ())] = stored
    entries["label_weight"] = 1.0
    return entries


@kernel
def _keep_unlearned(entries: Entries, bounds: Ints, keys: Keys, values: Floats32, tags: Tags) -> int:
    """Pack the rows of open entries at the front, in place, and return how many values they have."""
    first = bounds[0]
    start = kept = bounds[0] = 0
    for place in range(len(entries)):
        stop = bounds[place + 1] - first
        if entries[place].kind <= CLICKED:
            for offset in range(stop - start if kept < start else 0):
                keys[kept + offset], values[kept + offset] = keys[start + offset], values[start + offset]
                tags[kept + offset] = tags[start + offset]
            kept += stop - start
        start, bounds[place + 1] = stop, kept
    return int(kept)
