"""Feature keys to dense rows, with growth and eviction. Kernels use it through `example.py`."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from occfm.features.scaling import SCALE
from occfm.features.slots import Slots, fill_slots, move_keys, place_in, put, slot_of, slots_for
from occfm.kernels.arrays import Ints, Keys, capacity_for, enlarged
from occfm.kernels.jit import kernel
from occfm.storage.checked import array_in, count_in, require
from occfm.storage.state import State

COUNT, ROOM, LIMIT, CLOCK, EVICTIONS = range(5)
"""Places in `Index.counters`: rows in use, rows that fit now, `max_features`, examples seen, rows lost."""

UNSEEN = -1

_FEWEST_SLOTS_FOR = 4096
_MOST_ROWS = 2**31 - 1
_STRETCH = 1 << 18
"""The rows that one call of `make_room` works on, so that it is as quick in a large table as in this."""
_EVICTED_AT_ONCE = _GROWTH_A_STRETCH = 1 / 16
_FULLEST = 9 / 16
"""Of the slots. Larger ones are begun at a half, and are ready before this."""


class Index(NamedTuple):
    """The table as kernels see it. Rows 0 to `counters[COUNT]` are in use."""

    slots: Slots
    keys: Keys
    used: Ints
    """The clock when each row was last learned from."""
    scales: NDArray[np.void]
    counters: Ints


class Moves(NamedTuple):
    """Rows that leave, and the last rows, which fill their gaps."""

    before: int
    """The count of rows."""
    gone: Ints
    movers: Ints
    gaps: Ints

    @classmethod
    def without(cls, gone: Ints, count: int) -> Self:
        """`gone` must rise."""
        left = count - len(gone)
        stays = np.ones(len(gone), bool)
        stays[gone[gone >= left] - left] = False
        return cls(count, gone, left + np.flatnonzero(stays), gone[gone < left])

    @property
    def after(self) -> int:
        return self.before - len(self.gone)

    def of(self, rows: NDArray[Any]) -> Ints:
        """Their new places, or `UNSEEN`."""
        places = rows.astype(np.int64)
        places[np.isin(rows, self.gone, kind="table")] = UNSEEN
        moved = places >= self.after
        places[moved] = self.gaps[np.searchsorted(self.movers, places[moved])]
        return places

    def apply(self, array: NDArray[Any]) -> None:
        array[self.gaps] = array[self.movers]
        array[self.after : self.before] = 0


Columns = Mapping[str, tuple[DTypeLike, tuple[int, ...]]]


class FeatureTable:
    """The features that a model knows, and its arrays that have one row for each.

    `columns` gives each such array's type and the shape of one row. A new feature's rows are zero.
    `make_room` may replace `index` and the arrays in `columns`, so do not hold on to them across it.
    """

    def __init__(self, max_features: int, columns: Columns) -> None:
        self.columns = {name: np.zeros((0, *shape), dtype) for name, (dtype, shape) in columns.items()}
        counters = np.array([0, 0, min(max_features, _MOST_ROWS), 0, 0], np.int64)
        slots, keys, used = slots_for(1), np.zeros(0, np.uint64), np.zeros(0, np.int64)
        self.index = Index(slots, keys, used, np.zeros(0, SCALE), counters)
        self._larger: Iterator[Slots | None] | None = None
        """The work of filling larger slots."""

    @property
    def count(self) -> int:
        return int(self.index.counters[COUNT])

    @property
    def limit(self) -> int:
        return int(self.index.counters[LIMIT])

    @property
    def evictions(self) -> int:
        return int(self.index.counters[EVICTIONS])

    @property
    def keys(self) -> Keys:
        return self.index.keys[: self.count]

    def column(self, name: str) -> NDArray[Any]:
        """A view of the rows in use."""
        return self.columns[name][: self.count]

    def rows_of(self, keys: Keys) -> Ints:
        """Each key's row, or `UNSEEN`."""
        rows = np.empty(len(keys), np.int64)
        _find_all(self.index, keys, rows)
        return rows

    def make_room(self, rows: Ints, release: Callable[[Moves], None] | None = None) -> Moves | None:
        """Make room for the `UNSEEN` among `rows`, keeping the others.

        If that evicts features, some rows move. `release` is told how, while they are all still in place.
        """
        fresh, moves = int(np.count_nonzero(rows == UNSEEN)), None
        if self.count + fresh > self.limit:
            moves = Moves.without(self._unused_for_longest(fresh, rows[rows != UNSEEN]), self.count)
            if release:
                release(moves)
            self._evict(moves)
        needed = self.count + fresh
        if needed > len(self.index.keys):
            self._resize(needed)
        self.index.counters[ROOM] = min(self._grow_slots(needed), len(self.index.keys), self.limit)
        return moves

    def add_column(self, name: str, like: NDArray[Any]) -> None:
        """A further array, which starts as a copy of `like`."""
        self.columns[name] = enlarged(like, self.count, len(self.index.keys))

    def state(self) -> State:
        count, index = self.count, self.index
        arrays = {f"columns/{name}": self.column(name) for name in self.columns}
        scales = index.scales[:count].view(np.float64).reshape(count, SCALE.itemsize // 8)
        return State(
            {"clock": int(index.counters[CLOCK]), "evictions": self.evictions},
            {"keys": self.keys, "used": index.used[:count], "scales": scales, **arrays},
        )

    def take_up(self, state: State) -> None:
        """Fill an empty table. Rows past `max_features` go at the next new feature."""
        keys = array_in(state, "keys", np.uint64, (None,))
        count, counters = len(keys), self.index.counters
        used = array_in(state, "used", np.int64, (count,))
        scales = array_in(state, "scales", np.float64, (count, SCALE.itemsize // 8)).reshape(-1).view(SCALE)
        self.columns = {
            name: array_in(state, f"columns/{name}", like.dtype, (count, *like.shape[1:]))
            for name, like in self.columns.items()
        }
        counters[[COUNT, CLOCK, EVICTIONS]] = count, count_in(state, "clock"), count_in(state, "evictions")
        self.index = Index(slots_for(max(count, _FEWEST_SLOTS_FOR)), keys, used, scales, counters)
        fill_slots(self.index.slots, keys, 0, count)
        require(np.count_nonzero(self.index.slots) == count, "a feature has two rows")

    def _unused_for_longest(self, fresh: int, kept: Ints) -> Ints:
        """Many at once, to spread the cost. In a large table they are chosen among every nth row, in turn."""
        wanted = self.count - self.limit + max(fresh, int(min(self.limit, _STRETCH) * _EVICTED_AT_ONCE))
        stride = max(self.count // max(int(wanted / _EVICTED_AT_ONCE) + len(kept), _STRETCH), 1)
        first = self.evictions // int(_STRETCH * _EVICTED_AT_ONCE) % stride
        used, kept = self.index.used[first : self.count : stride].copy(), kept[kept % stride == first]
        used[kept // stride] = np.iinfo(np.int64).max
        lost = min(wanted, len(used) - len(kept))
        last = np.partition(used, lost - 1)[lost - 1]
        gone = used < last
        gone[np.flatnonzero(used == last)[: lost - np.count_nonzero(gone)]] = True
        return first + stride * np.flatnonzero(gone)

    def _evict(self, moves: Moves) -> None:
        index, self._larger = self.index, None
        places = np.append(np.full(len(moves.gone), UNSEEN), moves.gaps)
        move_keys(index.slots, index.keys, np.append(moves.gone, moves.movers), places)
        for array in (index.keys, index.used, *self.columns.values()):
            moves.apply(array)
        # Categories have no scales, and pages that stay unwritten cost no memory.
        has_scale, scales = index.scales["count"], index.scales
        numbers = has_scale[moves.movers] > 0
        scales[moves.gone[has_scale[moves.gone] > 0]] = 0
        scales[moves.gaps[numbers]] = scales[moves.movers[numbers]]
        scales[moves.movers[numbers]] = 0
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
        """Go on filling larger ones if they are due. Returns the rows that fit until the next call."""
        size = len(self.index.slots)
        if self.limit <= _FULLEST * size:
            return self.limit
        if 2 * needed <= size:
            return size // 2
        self._larger = self._larger or self._fill_in_stretches(slots_for(max(needed, _FEWEST_SLOTS_FOR)))
        room = needed + int(_STRETCH * _GROWTH_A_STRETCH)
        while (larger := next(self._larger)) is None:
            if room <= _FULLEST * size:
                return room
        self.index, self._larger = self.index._replace(slots=larger), None
        return self._grow_slots(needed)

    def _fill_in_stretches(self, slots: Slots) -> Iterator[Slots | None]:
        """None after each stretch, and at last the slots."""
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
