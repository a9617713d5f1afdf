"""A sparse symmetric matrix that sums gradients ½ ℓ′ x̂x̂ᵀ.

Place 0 of a vector is x̂'s constant 1, and place r + 1 is the feature in row r of the table.
"""

from typing import NamedTuple

import numpy as np

from occfm.features.example import Example
from occfm.features.slots import Slots, fill_slots, place_in, put, slot_of
from occfm.features.table import UNSEEN, Moves
from occfm.kernels.arrays import Floats, Ints, Keys
from occfm.kernels.jit import kernel
from occfm.storage.checked import array_in, require_within
from occfm.storage.state import State

_SHIFT = np.uint64(32)
_LOW_HALF = np.uint64(2**32 - 1)
_FIRST_CAPACITY = 1024


class TooManyPairs(ValueError):
    """The data is too wide for a solver that keeps a number for each pair of features."""

    def __init__(self, solver: str, most: int) -> None:
        super().__init__(
            f"the solver {solver!r} needs more than max_pairs = {most:,} pairs of features for this data: "
            "use the solver 'adaptive', which keeps no pairs, or raise max_pairs"
        )


class PairEntries(NamedTuple):
    """The lower triangle, in the order in which its entries first appeared."""

    places: Keys
    """The row in the high half of the bits, and the column in the low half."""
    values: Floats
    slots: Slots
    """A hash table over `places`."""
    filled: Ints


class PairSums:
    """Owns the entries, and grows them up to `most`. Each has a value of the given shape."""

    def __init__(self, most: int, shape: tuple[int, ...] = ()) -> None:
        self._most = most
        self._fill(np.zeros(0, np.uint64), np.zeros((0, *shape)))

    @property
    def count(self) -> int:
        return int(self.entries.filled[0])

    def reserve(self, features: int) -> bool:
        """Make room for an example with this many features, or say that it might not fit."""
        needed = self.count + pairs_among(features)
        if needed > self._most:
            return False
        if needed > len(self.entries.places):
            self._fill(*self._in_use(), needed)
        return True

    def grow_to_limit(self) -> None:
        if len(self.entries.places) < self._most:
            self._fill(*self._in_use(), self._most)

    def clear(self) -> None:
        self.entries.filled[0] = 0
        self.entries.slots[:] = 0

    def dense(self, size: int) -> Floats:
        rows, columns = self.coordinates()
        matrix = np.zeros((size, size))
        matrix[rows, columns] = matrix[columns, rows] = self._in_use()[1]
        return matrix

    def move(self, moves: Ints) -> None:
        """Renumber the places, dropping those that move to a negative one."""
        rows, columns = (moves[places] for places in self.coordinates())
        high, low = np.maximum(rows, columns), np.minimum(rows, columns)
        self._fill((high << 32 | low)[low >= 0].astype(np.uint64), self._in_use()[1][low >= 0])

    def state(self) -> State:
        places, values = self._in_use()
        return State({}, {"places": places, "values": values})

    def take_up(self, state: State, size: int) -> None:
        """From what `state` gave, for a matrix of this side."""
        places = array_in(state, "places", np.uint64, (None,))
        values = array_in(state, "values", np.float64, (len(places), *self.entries.values.shape[1:]))
        self._adopt(places, values, len(places))
        require_within("places", self.coordinates(), 0, size)

    def _in_use(self) -> tuple[Keys, Floats]:
        return self.entries.places[: self.count], self.entries.values[: self.count]

    def coordinates(self) -> tuple[Ints, Ints]:
        places = self._in_use()[0].view(np.int64)
        return places >> 32, places & int(_LOW_HALF)

    def _fill(self, places: Keys, values: Floats, needed: int = 0) -> None:
        count = len(places)
        capacity = max(min(max(2 * count, needed, _FIRST_CAPACITY), self._most), count)
        more_places, more_values = np.zeros(capacity, np.uint64), np.zeros((capacity, *values.shape[1:]))
        more_places[:count], more_values[:count] = places, values
        self._adopt(more_places, more_values, count)

    def _adopt(self, places: Keys, values: Floats, count: int) -> None:
        slots = np.zeros(1 << (3 * len(places) // 2).bit_length(), np.uint32)
        self.entries = PairEntries(places, values, slots, np.array([count]))
        fill_slots(slots, places, 0, count)


def moved_places(moves: Moves) -> Ints:
    """Where each place goes when the table's rows move. Negative for one that is lost."""
    rows = moves.of(np.arange(moves.before))
    return np.append(0, np.where(rows == UNSEEN, -1, rows + 1))


@kernel(inline=True)
def place_of(row: int, column: int) -> np.uint64:
    return np.uint64(max(row, column)) << _SHIFT | np.uint64(min(row, column))


@kernel
def pairs_among(features: int) -> int:
    return (features + 1) * (features + 2) // 2


@kernel
def add_outer(entries: PairEntries, example: Example, factor: float) -> None:
    """Add factor · x̂x̂ᵀ. The caller has made sure that there is room."""
    for first in range(example.size[0] + 1):
        row, x = (example.rows[first - 1] + 1, example.values[first - 1]) if first else (0, 1.0)
        for second in range(first + 1):
            column, y = (example.rows[second - 1] + 1, example.values[second - 1]) if second else (0, 1.0)
            place = place_of(row, column)
            slot = slot_of(entries.slots, entries.places, place)
            if entries.slots[slot] == 0:
                entries.places[entries.filled[0]], entries.values[entries.filled[0]] = place, 0.0
                put(entries.slots, slot, place, entries.filled[0])
                entries.filled[0] += 1
            entries.values[place_in(entries.slots, slot)] += factor * x * y


@kernel
def multiply(entries: PairEntries, vector: Floats, product: Floats) -> None:
    """Add the matrix times `vector` to `product`."""
    for entry in range(entries.filled[0]):
        row, column = entries.places[entry] >> _SHIFT, entries.places[entry] & _LOW_HALF
        value = entries.values[entry]
        product[row] += value * vector[column]
        if row != column:
            product[column] += value * vector[row]
