"""A uniform sample of fixed size from a stream of examples."""

from collections.abc import Callable
from typing import Self

import numpy as np

from occfm.features.keys import mix
from occfm.features.rows import Rows, concat_rows, rows_in, rows_of
from occfm.kernels.arrays import Floats, Ints
from occfm.kernels.jit import kernel
from occfm.storage.checked import array_in, count_in, require
from occfm.storage.state import State

_MOST_PARTS = 256


class Reservoir:
    """Vitter's algorithm R, with a hash of each example's position in place of a random draw.

    So the sample is a function of the stream alone, and what will enter it is known in advance. Each
    example is a row of features, with `columns` numbers such as its label.
    """

    def __init__(self, capacity: int, columns: int) -> None:
        self.seen = 0
        self._numbers = np.zeros((capacity, columns))
        # Rows differ in length, so newcomers are appended to `_parts`, which hold `_stored` rows in all.
        # `_sources` says which of those is in each slot, and `sample` drops the others.
        self._parts = [rows_of([])]
        self._stored = 0
        self._sources = np.zeros(capacity, np.int64)

    def slots(self, count: int) -> Ints:
        """The slot that each of the next `count` examples takes, or -1."""
        slots = np.empty(count, np.int64)
        _choose_slots(self.seen, len(self._sources), slots)
        return slots

    def add(self, slots: Ints, rows: Rows, numbers: Floats) -> None:
        """Pass over `len(slots)` examples, given the rows and numbers of just those that take a slot."""
        self.seen += len(slots)
        if rows.size == 0:
            return
        _fill_slots(slots[slots >= 0], self._stored, numbers, self._sources, self._numbers)
        self._parts.append(concat_rows([rows]))
        self._stored += rows.size
        if self._stored > 2 * len(self._sources) or len(self._parts) > _MOST_PARTS:
            self.sample()

    def sample(self) -> tuple[Rows, Floats]:
        """The rows held and their numbers, of shape (rows, columns), in the order of the slots."""
        size = min(self.seen, len(self._sources))
        if len(self._parts) > 1:
            self._parts = [concat_rows(self._parts).take(self._sources[:size])]
            self._stored = size
            self._sources[:size] = np.arange(size)
        return self._parts[0], self._numbers[:size]

    def edit(self, edited: Callable[[Rows], Rows]) -> None:
        """Replace the rows that are held by as many others."""
        rows, _ = self.sample()
        self._parts = [edited(rows)]

    def state(self) -> State:
        """What `restore` takes."""
        rows, numbers = self.sample()
        return State(
            {"seen": self.seen, "capacity": len(self._sources)}, {**rows.state().arrays, "numbers": numbers}
        )

    @classmethod
    def restore(cls, state: State) -> Self:
        """Go on from a `state()`. Raises `CorruptFile` if it is unsound."""
        numbers = array_in(state, "numbers", np.float64, (None, None))
        size, columns = numbers.shape
        reservoir = cls(count_in(state, "capacity"), columns)
        reservoir.seen = count_in(state, "seen")
        require(size == min(reservoir.seen, len(reservoir._sources)), "the sample has the wrong size")
        reservoir._numbers[:size] = numbers
        reservoir._parts = [rows_in(state, size)]
        reservoir._stored = size
        reservoir._sources[:size] = np.arange(size)
        return reservoir


@kernel
def _fill_slots(slots: Ints, first_source: int, numbers: Floats, sources: Ints, held: Floats) -> None:
    """Fill the slots in order, so that of two examples with one slot, the later stays."""
    for at in range(len(slots)):
        sources[slots[at]] = first_source + at
        for column in range(held.shape[1]):
            held[slots[at], column] = numbers[at, column]


@kernel
def _choose_slots(seen: int, capacity: int, slots: Ints) -> None:
    for offset in range(len(slots)):
        position = seen + offset
        slot = position
        if position >= capacity:
            slot = int(np.int64(mix(np.uint64(position)) % np.uint64(position + 1)))
        slots[offset] = slot if slot < capacity else -1
