"""A row for each feature key, with growth and eviction. Kernels use it through `example.py`."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from occfm.features.scaling import SCALE, SCALE_FIELDS
from occfm.features.slots import Slots, fill_slots, move_keys, place_in, put, slot_of, slots_for
from occfm.kernels.arrays import Ints, Keys, capacity_for, enlarged
from occfm.kernels.jit import kernel
from occfm.storage.checked import array_in, count_in, require
from occfm.storage.state import State

COUNT, ROOM, LIMIT, CLOCK, EVICTIONS = range(5)
"""The parts of `Index.counters`: rows in use, rows that fit now, `max_features`, examples learned, and rows
evicted."""

UNSEEN = -1
"""The row of a feature that the table does not have."""

_SMALLEST_CAPACITY = 4096
_MOST_ROWS = 2**31 - 1
_STRETCH = 1 << 18
"""The most rows that one call of `make_room` works on, so that a large table causes no long pause."""
_EVICTED_AT_ONCE = 1 / 16
"""The fraction of a stretch that is evicted."""
_GROWTH_A_STRETCH = 1 / 16
"""The table grows by this fraction of a stretch while one stretch is rehashed into larger slots."""
_FULLEST = 9 / 16
"""The hash table's highest load. A larger one is begun at a half, and is ready before this."""


class Index(NamedTuple):
    """The table as kernels see it. Rows 0 to `counters[COUNT]` are in use."""

    slots: Slots
    keys: Keys
    used: Ints
    """The clock when each row was last learned from."""
    scales: NDArray[np.void]
    """A `SCALE` record for each row."""
    counters: Ints


class RowMoves(NamedTuple):
    """How rows are renumbered when some leave: the last rows move into the gaps."""

    before: int
    """The count of rows before the move."""
    gone: Ints
    movers: Ints
    gaps: Ints
    """The row `movers[i]` becomes the row `gaps[i]`."""

    @classmethod
    def without(cls, gone: Ints, count: int) -> Self:
        """The moves that remove the rows `gone`, which must be sorted, from `count` rows."""
        left = count - len(gone)
        stays = np.ones(len(gone), bool)
        stays[gone[gone >= left] - left] = False
        return cls(count, gone, left + np.flatnonzero(stays), gone[gone < left])

    @property
    def after(self) -> int:
        """The count of rows after the move."""
        return self.before - len(self.gone)

    def of(self, rows: NDArray[Any]) -> Ints:
        """The new numbers of these rows, with `UNSEEN` for those that leave."""
        renumbered = rows.astype(np.int64)
        renumbered[np.isin(rows, self.gone, kind="table")] = UNSEEN
        is_mover = renumbered >= self.after
        renumbered[is_mover] = self.gaps[np.searchsorted(self.movers, renumbered[is_mover])]
        return renumbered

    def apply(self, array: NDArray[Any]) -> None:
        """Move an array's rows, and zero those that are freed."""
        array[self.gaps] = array[self.movers]
        array[self.after : self.before] = 0


ColumnLayouts = Mapping[str, tuple[DTypeLike, tuple[int, ...]]]
"""The names of arrays that have a row for each feature, each with its type and the shape of one row."""


class FeatureTable:
    """The features that a model knows, and its arrays that have one row for each.

    A new feature's rows are zero. `make_room` may replace `index` and the arrays in `columns`, so do not hold
    on to them across it.
    """

    def __init__(self, max_features: int, columns: ColumnLayouts) -> None:
        self.columns = {name: np.zeros((0, *shape), dtype) for name, (dtype, shape) in columns.items()}
        self.index = Index(
            slots=slots_for(1),
            keys=np.zeros(0, np.uint64),
            used=np.zeros(0, np.int64),
            scales=np.zeros(0, SCALE),
            counters=np.zeros(5, np.int64),
        )
        self.index.counters[LIMIT] = min(max_features, _MOST_ROWS)
        self._larger: Iterator[Slots | None] | None = None
        """The rehashing into larger slots, while that is under way."""

    @property
    def count(self) -> int:
        """The count of features, which is that of the rows in use."""
        return int(self.index.counters[COUNT])

    @property
    def limit(self) -> int:
        """The most features that the table holds."""
        return int(self.index.counters[LIMIT])

    @property
    def clock(self) -> int:
        """The count of examples learned."""
        return int(self.index.counters[CLOCK])

    @property
    def evictions(self) -> int:
        """The count of features evicted so far."""
        return int(self.index.counters[EVICTIONS])

    @property
    def keys(self) -> Keys:
        """A view of the key of each row in use."""
        return self.index.keys[: self.count]

    def column(self, name: str) -> NDArray[Any]:
        """A view of one array's rows in use."""
        return self.columns[name][: self.count]

    def rows_of(self, keys: Keys) -> Ints:
        """Each key's row, or `UNSEEN`."""
        rows = np.empty(len(keys), np.int64)
        _find_all(self.index, keys, rows)
        return rows

    def has(self, key: int) -> bool:
        """Whether one key has a row."""
        return bool(self.rows_of(np.array([key], np.uint64))[0] != UNSEEN)

    def make_room(self, rows: Ints, release: Callable[[RowMoves], None] | None = None) -> RowMoves | None:
        """Make room for the `UNSEEN` among `rows`, keeping the others.

        If that evicts features, some rows move. `release` is told how, while they are all still in place.
        """
        fresh = int(np.count_nonzero(rows == UNSEEN))
        moves = None
        if self.count + fresh > self.limit:
            moves = RowMoves.without(self._unused_for_longest(fresh, rows[rows != UNSEEN]), self.count)
            if release:
                release(moves)
            self._evict(moves)
        needed = self.count + fresh
        if needed > len(self.index.keys):
            self._resize(needed)
        self.index.counters[ROOM] = min(self._grow_slots(needed), len(self.index.keys), self.limit)
        return moves

    def remove(self, keys: Keys, release: Callable[[RowMoves], None] | None = None) -> RowMoves | None:
        """Evict these features, if it has them. `release` and the result are as in `make_room`."""
        rows = np.unique(self.rows_of(keys))
        rows = rows[rows != UNSEEN]
        if not len(rows):
            return None
        moves = RowMoves.without(rows, self.count)
        if release:
            release(moves)
        self._evict(moves)
        return moves

    def add_column(self, name: str, like: NDArray[Any]) -> None:
        """Add an array to `columns`, which starts as a copy of `like`."""
        self.columns[name] = enlarged(like, self.count, len(self.index.keys))

    def state(self) -> State:
        """What `load_state` takes. Its arrays are views of live memory."""
        count, index = self.count, self.index
        arrays = {f"columns/{name}": self.column(name) for name in self.columns}
        scales = index.scales[:count].view(np.float64).reshape(count, SCALE_FIELDS)
        return State(
            {"clock": self.clock, "evictions": self.evictions},
            {"keys": self.keys, "used": index.used[:count], "scales": scales, **arrays},
        )

    def load_state(self, state: State) -> None:
        """Fill an empty table from a stored one. Rows past `max_features` go at the next `make_room`."""
        keys = array_in(state, "keys", np.uint64, (None,))
        count = len(keys)
        used = array_in(state, "used", np.int64, (count,))
        scales = array_in(state, "scales", np.float64, (count, SCALE_FIELDS)).reshape(-1).view(SCALE)
        self.columns = {
            name: array_in(state, f"columns/{name}", like.dtype, (count, *like.shape[1:]))
            for name, like in self.columns.items()
        }
        counters = self.index.counters
        counters[COUNT] = count
        counters[CLOCK] = count_in(state, "clock")
        counters[EVICTIONS] = count_in(state, "evictions")
        self.index = Index(slots_for(max(count, _SMALLEST_CAPACITY)), keys, used, scales, counters)
        fill_slots(self.index.slots, keys, 0, count)
        require(np.count_nonzero(self.index.slots) == count, "a feature has two rows")

    def _unused_for_longest(self, fresh: int, kept: Ints) -> Ints:
        """The rows to evict, in order, so that `fresh` new features fit. The rows `kept` are spared.

        Many go at once, to spread the cost. In a large table the candidates are every nth row, and each
        eviction looks at the next such set.
        """
        batch = int(min(self.limit, _STRETCH) * _EVICTED_AT_ONCE)
        wanted = self.count - self.limit + max(fresh, batch)
        candidates = max(int(wanted / _EVICTED_AT_ONCE) + len(kept), _STRETCH)
        stride = max(self.count // candidates, 1)
        first = self.evictions // int(_STRETCH * _EVICTED_AT_ONCE) % stride
        last_used = self.index.used[first : self.count : stride].copy()
        spared = kept[kept % stride == first] // stride
        last_used[spared] = np.iinfo(np.int64).max

        count = min(wanted, len(last_used) - len(spared))
        threshold = np.partition(last_used, count - 1)[count - 1]
        is_evicted = last_used < threshold
        ties = np.flatnonzero(last_used == threshold)
        is_evicted[ties[: count - np.count_nonzero(is_evicted)]] = True
        return first + stride * np.flatnonzero(is_evicted)

    def _evict(self, moves: RowMoves) -> None:
        self._larger = None  # Rows that were already rehashed are about to move.
        index = self.index
        old_rows = np.append(moves.gone, moves.movers)
        new_rows = np.append(np.full(len(moves.gone), UNSEEN), moves.gaps)
        move_keys(index.slots, index.keys, old_rows, new_rows)
        for array in (index.keys, index.used, *self.columns.values()):
            moves.apply(array)
        # Categories have no scales, and pages that stay unwritten cost no memory.
        scales = index.scales
        has_scale = scales["count"][moves.movers] > 0
        scales[moves.gone[scales["count"][moves.gone] > 0]] = 0
        scales[moves.gaps[has_scale]] = scales[moves.movers[has_scale]]
        scales[moves.movers[has_scale]] = 0
        index.counters[COUNT] = moves.after
        index.counters[EVICTIONS] += len(moves.gone)

    def _resize(self, needed: int) -> None:
        slots, *arrays, counters = self.index
        widest = max(a.itemsize * math.prod(a.shape[1:]) for a in (*arrays, *self.columns.values()))
        capacity = capacity_for(needed, widest, self.limit)
        keys, used, scales = (enlarged(array, self.count, capacity) for array in arrays)
        self.index = Index(slots, keys, used, scales, counters)
        self.columns = {name: enlarged(array, self.count, capacity) for name, array in self.columns.items()}

    def _grow_slots(self, needed: int) -> int:
        """Go on rehashing into larger slots if that is due. Returns the rows that fit until the next call."""
        size = len(self.index.slots)
        if self.limit <= _FULLEST * size:
            return self.limit
        if 2 * needed <= size:
            return size // 2
        self._larger = self._larger or self._fill_in_stretches(slots_for(max(needed, _SMALLEST_CAPACITY)))
        room = needed + int(_STRETCH * _GROWTH_A_STRETCH)
        larger = next(self._larger)
        if larger is None and room <= _FULLEST * size:
            return room
        while larger is None:  # The present slots would overflow, so the rest cannot wait.
            larger = next(self._larger)
        self.index = self.index._replace(slots=larger)
        self._larger = None
        return self._grow_slots(needed)

    def _fill_in_stretches(self, slots: Slots) -> Iterator[Slots | None]:
        """Rehash every key into these slots. Yields None after each stretch, and at last the slots."""
        for start in range(0, len(slots), 8 * _STRETCH):
            slots[start : start + 8 * _STRETCH] = 0  # Or the first keys would fault every page in at once.
            yield None
        start = 0
        while self.count - start > _STRETCH:
            fill_slots(slots, self.index.keys, start, start + _STRETCH)
            start += _STRETCH
            yield None
        fill_slots(slots, self.index.keys, start, self.count)
        yield slots


@kernel(inline=True)
def row_of(index: Index, key: np.uint64) -> int:
    """The key's row, or `UNSEEN`."""
    return place_in(index.slots, slot_of(index.slots, index.keys, key))


@kernel
def insert(index: Index, key: np.uint64) -> int:
    """Give a new key the next row. The caller has made sure that there is room."""
    row: int = index.counters[COUNT]
    put(index.slots, slot_of(index.slots, index.keys, key), key, row)
    index.keys[row] = key
    index.counters[COUNT] = row + 1
    return row


@kernel
def _find_all(index: Index, keys: Keys, rows: Ints) -> None:
    for at in range(len(keys)):
        rows[at] = row_of(index, keys[at])
