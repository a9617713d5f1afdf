"""Feature keys to dense rows, with growth and eviction. Kernels use it through `example.py`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from occfm.features.scaling import SCALE
from occfm.kernels.arrays import Ints, Keys, aligned_zeros
from occfm.kernels.jit import kernel
from occfm.storage.checked import array_in, count_in, require
from occfm.storage.state import State

COUNT, ROOM, LIMIT, CLOCK, EVICTIONS = range(5)
"""Places in `Index.counters`: rows in use, rows that fit now, `max_features`, examples seen, rows lost."""

UNSEEN = -1

_FIRST_CAPACITY = 4096
# Pages that nothing has touched cost no memory, so long strides are free and make copies rare.
_GROWTH = 256
_EVICTED_AT_ONCE = 1 / 16
_MOST_ROWS = 2**31 - 1


class Index(NamedTuple):
    """The table as kernels see it. Rows 0 to `counters[COUNT]` are in use."""

    slots: NDArray[np.int32]
    """Open addressing with linear probing: a row plus one, or zero. At most half are filled."""
    keys: Keys
    used: Ints
    """The clock when each row was last learned from."""
    scales: NDArray[np.void]
    counters: Ints


Columns = Mapping[str, tuple[DTypeLike, tuple[int, ...]]]


class FeatureTable:
    """The features that a model knows, and its arrays that have one row for each.

    `columns` gives each such array's type and the shape of one row. A new feature's rows are zero.
    `make_room` may replace `index` and the arrays in `columns`, so do not hold on to them across it.
    """

    def __init__(self, max_features: int, columns: Columns) -> None:
        self.columns = {name: np.zeros((0, *shape), dtype) for name, (dtype, shape) in columns.items()}
        counters = np.array([0, 0, min(max_features, _MOST_ROWS), 0, 0], np.int64)
        slots, keys, used = np.zeros(2, np.int32), np.zeros(0, np.uint64), np.zeros(0, np.int64)
        self.index = Index(slots, keys, used, np.zeros(0, SCALE), counters)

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

    def make_room(self, rows: Ints) -> Ints | None:
        """Make room for the `UNSEEN` among `rows`, keeping the others.

        If that evicts features, some rows move: the result then gives each old row's new place, or `UNSEEN`.
        """
        fresh = int(np.count_nonzero(rows == UNSEEN))
        moves = self._evict(fresh, rows[rows != UNSEEN]) if self.count + fresh > self.limit else None
        needed = self.count + fresh
        if needed > len(self.index.keys):
            self._resize(min(max(needed, _FIRST_CAPACITY, _GROWTH * self.count), self.limit))
        if moves is not None or 2 * needed > len(self.index.slots):
            self._rehash(needed)
        self.index.counters[ROOM] = min(len(self.index.keys), len(self.index.slots) // 2, self.limit)
        return moves

    def add_column(self, name: str, like: NDArray[Any]) -> None:
        """A further array, which starts as a copy of `like`."""
        self.columns[name] = aligned_zeros((len(self.index.keys), *like.shape[1:]), like.dtype)
        self.columns[name][: self.count] = like[: self.count]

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
        self.index = Index(self.index.slots, keys, used, scales, counters)
        self._rehash(count)
        require(np.count_nonzero(self.index.slots) == count, "a feature has two rows")

    def _evict(self, fresh: int, kept: Ints) -> Ints:
        """Drop the rows unused for longest, many at once to spread the cost. The last rows fill the gaps."""
        count = self.count
        used = self.index.used[:count].copy()
        used[kept] = np.iinfo(np.int64).max
        wanted = count - self.limit + max(fresh, int(self.limit * _EVICTED_AT_ONCE))
        lost = min(wanted, count - len(kept))
        last = np.partition(used, lost - 1)[lost - 1]
        gone = used < last
        gone[np.flatnonzero(used == last)[: lost - np.count_nonzero(gone)]] = True
        left = count - lost
        gaps, movers = np.flatnonzero(gone[:left]), left + np.flatnonzero(~gone[left:])
        for array in (self.index.keys, self.index.used, self.index.scales, *self.columns.values()):
            array[gaps] = array[movers]
            array[left:count] = 0
        self.index.counters[COUNT] = left
        self.index.counters[EVICTIONS] += lost
        moves = np.where(gone, UNSEEN, np.arange(count))
        moves[movers] = gaps
        return moves

    def _resize(self, capacity: int) -> None:
        def resized(array: NDArray[Any]) -> NDArray[Any]:
            larger = aligned_zeros((capacity, *array.shape[1:]), array.dtype)
            larger[: self.count] = array[: self.count]
            return larger

        slots, keys, used, scales, counters = self.index
        self.index = Index(slots, resized(keys), resized(used), resized(scales), counters)
        self.columns = {name: resized(array) for name, array in self.columns.items()}

    def _rehash(self, needed: int) -> None:
        size = 1 << (2 * max(needed, _FIRST_CAPACITY) - 1).bit_length()
        self.index = self.index._replace(slots=np.zeros(size, np.int32))
        _fill_slots(self.index)


@kernel(internal=True)
def home_slot(slots: NDArray[np.int32], key: np.uint64) -> np.uint64:
    # Indexed keys are not hashes, so spread them.
    spread = (key ^ (key >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
    return (spread >> np.uint64(32)) & np.uint64(len(slots) - 1)


@kernel(internal=True)
def slot_of(slots: NDArray[np.int32], keys: Keys, key: np.uint64) -> np.uint64:
    """The slot that holds the key, or the empty one where it belongs."""
    slot = home_slot(slots, key)
    while slots[slot] != 0 and keys[np.uint64(slots[slot] - 1)] != key:
        slot = (slot + np.uint64(1)) & np.uint64(len(slots) - 1)
    return slot


@kernel(inline=True)
def row_of(index: Index, key: np.uint64) -> int:
    """The key's row, or `UNSEEN`."""
    return int(index.slots[slot_of(index.slots, index.keys, key)] - 1)


@kernel(internal=True)
def insert(index: Index, key: np.uint64) -> int:
    """Give a new key the next row. The caller has made sure that there is room."""
    row: int = index.counters[COUNT]
    index.slots[slot_of(index.slots, index.keys, key)] = row + 1
    index.keys[row] = key
    index.counters[COUNT] = row + 1
    return row


@kernel
def _fill_slots(index: Index) -> None:
    for row in range(index.counters[COUNT]):
        index.slots[slot_of(index.slots, index.keys, index.keys[row])] = row + 1


@kernel
def _find_all(index: Index, keys: Keys, rows: Ints) -> None:
    for at in range(len(keys)):
        rows[at] = row_of(index, keys[at])
